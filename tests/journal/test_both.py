"""What a journal must do, on SQLite and on PostgreSQL alike."""

import asyncio
import multiprocessing
import os
import threading
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pytest
from in_process import data, said
from loopback import calls
from postgres import in_journal
from terminal import ledger

from tightrein import Agent, AlreadyDecided, Memory, RunConflict, RunNotFound, step, tool, workflow
from tightrein.journal.entries import Started
from tightrein.journal.store import open_store

pytestmark = [pytest.mark.usefixtures("each_journal"), pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def shipping(request):
    return "Done." if request["messages"][-1]["role"] == "tool" else calls("ship")


def ship():
    with open("ledger", "a") as file:
        file.write("shipped\n")
    return "S-1"


def shipper(server, **options):
    return Agent(server.model(), tools=[tool(ship, effect="write", **options)])


def race(*works):
    """What each gave or raised, in forked processes that start together."""
    forks = multiprocessing.get_context("fork")
    start, results = forks.Barrier(len(works)), forks.Queue()

    def one(place):
        start.wait(60)
        try:
            results.put((place, works[place]()))
        except Exception as error:
            results.put((place, repr(error)))

    processes = [forks.Process(target=one, args=[place]) for place in range(len(works))]
    for process in processes:
        process.start()
    found = sorted(results.get(timeout=60) for _ in works)
    for process in processes:
        process.join()
    return [result for _, result in found]


@pytest.mark.parametrize(
    ("result", "sent"),
    [
        ({"blob": b"\xff\xfe\x00"}, '{"blob":"//4A"}'),
        (
            {"avg": float("nan"), "due": Decimal("7.10"), "at": datetime(2027, 1, 2, 3, 4, 5)},
            '{"avg":null,"due":"7.10","at":"2027-01-02T03:04:05"}',
        ),
        ("ab\0cd", "ab\0cd"),
    ],
    ids=["row 25", "row 26", "row 27"],
)
def test_any_result_is_the_same_after_a_resume(serve, result, sent):
    server, looked = serve([calls("look"), calls("ship"), "Done."]), []
    look = tool(lambda: looked.append(1) or result, name="look", effect="read")
    agent = Agent(server.model(), tools=[look, tool(ship, effect="write")])
    agent.run("ab\0cd", id="r").pending[0].approve(by="a\0b")
    run = agent.resume("r")
    assert (run.output, run.input, looked) == ("Done.", "ab\0cd", [1])
    assert server.results(1)[0] == server.results(2)[0] == sent


def test_a_nul_fits_in_a_cached_result_a_note_and_a_fact_and_names_no_run(serve):
    server, looked = serve([calls("look"), "Done."] * 2), []
    look = tool(lambda: looked.append(1) or "ab\0cd", name="look", effect="read", cache="1h")
    agent = Agent(server.model(), tools=[look])
    for id in "ab":
        agent.run("Go.", id=id)
    assert (server.results(), looked) == (["ab\0cd"], [1])
    said("note", "a", "ab\0cd")
    assert [each["text"] for each in data("notes")] == ["ab\0cd"]
    Memory().add("a\0b", "c\0d", scope="s")
    assert [*map(str, Memory().facts(scope="s"))] == ["a b: c d"]
    with pytest.raises(RunNotFound):
        said("show", "a\0")


def test_processes_that_start_together_make_one_journal_and_each_write_once(serve):
    agent = shipper(serve(shipping), approve=False)
    assert race(*[lambda: [agent.run("Go.", id=f"r{n}").output for n in range(8)]] * 3) == [["Done."] * 8] * 3
    assert len(ledger()) == 8


def test_of_two_decisions_one_wins_and_none_follows_a_cancel(serve):
    agent = shipper(serve(shipping))
    runs = [agent.run("Go.", id=f"r{n}") for n in range(30)]

    def approve():
        won = []
        for run in runs:
            try:
                run.pending[0].approve()
                won.append(run.id)
            except AlreadyDecided:
                pass
        return won

    first, second, _ = race(approve, approve, lambda: [agent.cancel(run.id).status for run in runs[::2]])
    assert len(first + second) == len({*first, *second}) and {*first, *second} >= {run.id for run in runs[1::2]}
    for run in runs[::2]:
        last = f"SELECT body FROM entries JOIN runs ON key = run WHERE id = '{run.id}' ORDER BY seq DESC LIMIT 1"
        assert '"cancelled"' in in_journal(last)[0][0]


def test_turns_from_two_processes_each_see_all_before_them(serve):
    agent = Agent(serve(lambda request: str([each["role"] for each in request["messages"]].count("user"))).model())
    first, second = race(*[lambda: [int(agent.run("Hi.", session="s").output) for _ in range(6)]] * 2)
    assert sorted(first + second) == [*range(1, 13)]


def test_two_processes_make_each_cached_result_once(serve):
    look = tool(lambda n: ship(), name="look", effect="read", cache="1h")

    @workflow
    async def flow(_: None) -> int:
        return len([await step(look, n) for n in range(15)])

    assert race(*[lambda: flow.run(None).output] * 2) == [15, 15]
    assert len(ledger()) == 15


def test_a_cancel_from_another_process_reaches_children_that_are_being_made():
    @workflow
    async def child(n: int) -> None:
        await step(tool(ship, effect="write", approve=False))

    @workflow
    async def root(_: None) -> None:
        while True:
            await asyncio.gather(*[child.arun(n) for n in range(4)])

    def cancel():
        while len(ledger()) < 10:
            os.sched_yield()
        return root.cancel("r").status

    assert race(lambda: root.run(None, id="r").status, cancel) == ["cancelled"] * 2
    bodies = [body for (body,) in in_journal("SELECT body FROM entries ORDER BY seq")]
    after = bodies[next(n for n, body in enumerate(bodies) if '"cancelled"' in body) :]
    assert not any(body.startswith(('{"kind":"tool_intent"', '{"kind":"started"')) for body in after)


def test_an_owner_that_was_taken_over_makes_no_write(serve):
    def stall():
        in_journal("UPDATE runs SET epoch = epoch + 1, owner = NULL, status = 'done'")

    tools = [stall, tool(ship, effect="write", approve=False)]
    Agent(serve([calls("stall"), calls("ship"), "Done."]).model(), tools=tools).run("Go.")
    assert ledger() == []


def test_a_long_read_keeps_its_snapshot_and_holds_up_no_run(serve):
    agent = Agent(serve(lambda _: "Hello.").model())
    agent.run("Hi.")

    def read(db):
        before = db.execute("SELECT count(*) FROM runs").fetchone()
        (other := threading.Thread(target=agent.run, args=["Hi."])).start()
        other.join(20)
        return before, in_journal("SELECT count(*) FROM runs")[0], db.execute("SELECT count(*) FROM runs").fetchone()

    assert open_store().database.read(read) == ((1,), (2,), (1,))


def test_many_leases_are_renewed_and_only_the_cancelled_one_is_told():
    store, told = open_store(), threading.Event()
    started = Started("Go.", "salt", False, "", None, (), "")
    leases = store.database.write(
        lambda db: [store.create(db, "", str(n), "a", None, started, None)[1] for n in range(300)]
    )
    leases[7].on_change = told.set
    in_journal("UPDATE runs SET expires = 0, status = CASE id WHEN '7' THEN 'cancelled' ELSE status END")
    assert told.wait(20) and [lease for lease in leases if lease.cancelled or lease.lost] == [leases[7]]
    for _ in range(200):
        if in_journal("SELECT count(*) FROM runs WHERE expires = 0") == [(0,)]:
            return
        threading.Event().wait(0.1)
    pytest.fail("Some leases were not renewed.")


def test_a_long_commit_renews_the_leases_itself(monkeypatch):
    monkeypatch.setattr("tightrein.journal.commits._LONG_SECONDS", -1)
    store, started = open_store(), Started("Go.", "salt", False, "", None, (), "")
    row, _lease = store.database.write(lambda db: store.create(db, "", "r", "a", None, started, None))

    async def commit():
        store.commits.submit(lambda db: db.execute("UPDATE runs SET expires = 0"))
        return await store.commits.submit(lambda db: store.at(db, row.key))

    assert asyncio.run(commit()).expires >= row.expires


def test_the_commands_read_export_import_and_prune(serve):
    agent = shipper(serve(shipping))
    for id in ("old", "parked"):
        agent.run("Go.", id=id, session=id)
    said("approve", "old")
    agent.resume("old")
    assert [(run["id"], run["status"]) for run in data("runs")] == [("parked", "waiting"), ("old", "done")]
    assert "S-1" in said("show", "old") and "Go." in said("show", "old", "--step", "1")
    assert "test-model" in said("report")
    said("report", "--audit", "audit.csv")
    assert Path("audit.csv").read_text().count('"ship"') == 2
    Path("old.json").write_text(said("export", "old"))
    said("import", "old.json", "--scope", "copy")
    assert data("show", "old", "--scope", "copy")["status"] == "done"
    assert "Deleted: runs 2," in said("prune", "--older-than", "0.001s")
    with pytest.raises(RunConflict, match="pruned"):
        agent.run("Go.", id="old", session="old")
    assert agent.resume("parked").status == "waiting"
