"""Real processes are killed and paused, and their runs go on elsewhere."""

import itertools
import json
import os
import signal
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest
from loopback import calls, says
from postgres import in_journal

from tightrein import Agent, Budget, Call, SessionBusy, tool
from tightrein.journal.database import close_all
from tightrein.journal.sqlite import Sqlite
from tightrein.journal.store import open_store

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


class Child:
    """Forked, so that it starts warm. Its exit code is 0, 1 after an exception, or minus the signal."""

    def __init__(self, work):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # forking with threads
            self.pid = os.fork()
        self.code = None
        if not self.pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def wait(self):
        if self.code is None:
            self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.code

    def kill(self):
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)
        return self.wait()


@pytest.fixture
def fork():
    children = []
    yield lambda work: children.append(Child(work)) or children[-1]
    for child in children:
        child.kill()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note(line, ledger="ledger"):
    with open(ledger, "a") as file:
        print(line, file=file)


def noted(ledger="ledger"):
    return Path(ledger).read_text().splitlines() if Path(ledger).exists() else []


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def entries(kind, journal=None):
    database = open_store(journal).database
    bodies = (
        database.read(lambda db: db.execute("SELECT body FROM entries ORDER BY seq").fetchall())
        if database.exists()
        else []
    )
    return [entry for (body,) in bodies if (entry := json.loads(body))["kind"] == kind]


def turn(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def around_commits(point):
    """Calls `point` before each transaction is committed, and after."""
    kind = type(open_store().database)
    write = kind.write

    def watched(self, work, **options):
        result = write(self, lambda db: (work(db), point())[0], **options)
        point()
        return result

    kind.write = watched


@pytest.mark.parametrize("session", [None, "chat"])
def test_killed_at_every_point_a_run_repeats_no_write_and_no_recorded_model_call(
    serve, fork, monkeypatch, folder, session, request
):
    script = [
        says(None, ("look", {"n": 1}), ("look", {"n": 2}), ("upsert", {"n": 3})),
        says(None, ("refund", {"n": 4}), ("mail", {"n": 5})),
        says(None, ("ship", {"n": 6}), ("refund", {"n": 4})),
        "Done.",
    ]
    server = serve(lambda request: script[turn(request)])
    countdown, unknowns = iter(()), 0

    def point():
        if next(countdown, 1) == 0:
            die()

    def act(n: int, call: Call):
        point()
        note(f"{n} {call.key}")
        point()
        return f"did {n}"

    effects = {"look": "read", "upsert": "idempotent", "refund": "write"}
    tools = [tool(act, name=name, effect=effect) for name, effect in effects.items()]
    agent = Agent(
        server.model(), tools=[*tools, tool(act, name="mail"), tool(act, name="ship", effect="write", approve=False)]
    )

    def see_through():
        nonlocal unknowns
        while (run := agent.run("Go.", id="r", session=session)).status == "waiting":
            for pending in run.pending:
                n, unknowns = pending.arguments["n"], unknowns + (pending.kind == "unknown")
                if pending.kind == "approval":
                    pending.approve()
                elif any(line.startswith(f"{n} ") for line in noted()):
                    pending.resolve(f"did {n}")
                else:
                    pending.retry()
        return run

    def doomed(points):
        nonlocal countdown
        countdown = itertools.count(points, -1)
        around_commits(point)
        see_through()

    for points in itertools.count():
        (folder / str(points)).mkdir()
        monkeypatch.chdir(folder / str(points))
        if "TIGHTREIN_DB" in os.environ:
            close_all()
            monkeypatch.setenv("TIGHTREIN_DB", request.getfixturevalue("cluster").new_database())
        code = fork(lambda points=points: doomed(points)).wait()
        answered = {int(entry["step"]) - 1 for entry in entries("model_result") if "reply" in entry}
        sent, billed = len(server.requests), len(server.billed)
        run = see_through()
        assert run.output == "Done."
        assert not answered & {turn(request) for request in server.requests[sent:]}
        times = Counter(line.split()[0] for line in noted())
        assert (times["4"], times["5"], times["6"], len(set(noted()))) == (1, 1, 1, 6), f"killed at {points}"
        assert server.results()[:6] == [f"did {n}" for n in range(1, 7)]
        assert run.usage.requests >= billed + len(server.requests[sent:])
        server.billed.clear()
        if code != -signal.SIGKILL:
            break
    print(f"{points} points, {unknowns} unknowns")
    assert code == 0 and points > 30 and unknowns >= 6


@pytest.mark.parametrize(("effect", "lines", "status"), [("write", 1, "waiting"), ("idempotent", 2, "done")])
def test_row_20_only_an_idempotent_tool_runs_again_after_a_kill_and_with_the_same_key(
    serve, fork, effect, lines, status
):
    @tool(effect=effect, approve=False)
    def refund(order: str, call: Call):
        note(call.key)
        return "paid" if noted()[1:] else die()

    agent = Agent(serve([calls("refund", order="R9"), "Done."]).model(), tools=[refund])
    assert fork(lambda: agent.run("Go.", id="r")).wait() == -signal.SIGKILL
    run = agent.resume("r")
    assert (run.status, noted()) == (status, noted()[:1] * lines)
    assert [(p.kind, p.arguments) for p in run.pending] == [("unknown", {"order": "R9"})] * (effect == "write")


def test_row_22_a_step_that_shows_as_complete_is_never_run_again(serve, fork, monkeypatch, folder):
    """The result's commit is delayed by 200 ms. The fifty trials run ten at a time, each with its own journal."""
    server = serve(lambda request: "Done." if turn(request) else calls("ship"))

    @tool(effect="write", approve=False)
    def ship(call: Call):
        note("shipped", call.run_id)
        return "S-1"

    def agent(trial):
        return Agent(server.model(), tools=[ship], journal=f"{trial}.db")

    def doomed(trial):
        write = Sqlite.write
        Sqlite.write = lambda *given, **options: (time.sleep(0.2 * bool(noted(trial))), write(*given, **options))[1]
        agent(trial).run("Go.", id=trial)
        time.sleep(30)

    for first in range(0, 50, 10):
        children = {str(n): fork(lambda n=n: doomed(str(n))) for n in range(first, first + 10)}
        for trial, child in children.items():
            until(lambda trial=trial: noted(trial) and entries("tool_result", f"{trial}.db"))
            assert child.kill() == -signal.SIGKILL
        for trial in children:
            run = agent(trial).resume(trial)
            assert (run.output, noted(trial)) == ("Done.", ["shipped"])
    assert {tuple(server.results(n)) for n in range(len(server.requests))} == {(), ("S-1",)}


def test_a_request_in_flight_at_a_kill_is_charged_at_its_reservation(serve, fork):
    server = serve(lambda _: "Done." if server.requests[1:] else (until(lambda: noted()), "Lost.")[1])
    agent = Agent(server.model(max_tokens=300))
    child = fork(lambda: agent.run("Go.", id="r"))
    until(lambda: server.requests)
    child.kill()
    note("killed")
    run = agent.resume("r")
    assert (run.output, run.usage.requests, run.usage.estimated) == ("Done.", 2, 1)
    assert run.usage.output_tokens > 300


def test_the_callers_budget_holds_when_the_run_dies_with_its_first_entry(serve, fork):
    server = serve(["Done."])
    agent = Agent(server.model())

    def doomed():
        points = itertools.count()
        around_commits(lambda: next(points) and die())
        agent.run("Go.", id="r", budget=Budget(cost="0.000001"))

    assert fork(doomed).wait() == -signal.SIGKILL
    assert (agent.resume("r").reason, server.requests) == ("cost", [])


def stalling(effect):
    @tool(effect=effect, approve=False)
    def work():
        note("began")
        until(lambda: noted()[1:])
        return f"by {os.getpid()}"

    return work


def test_a_second_caller_waits_for_a_live_owner_and_takes_over_when_it_dies(serve, fork):
    agent = Agent(serve([calls("work"), "Done."]).model(), tools=[stalling("read")])
    owner = fork(lambda: agent.run("Go.", id="r"))
    until(noted)
    second = fork(lambda: agent.run("Go.", id="r"))
    time.sleep(0.4)
    assert noted() == ["began"]
    owner.kill()
    assert (second.wait(), agent.resume("r").steps[0].calls[0].result) == (0, f"by {second.pid}")


def test_a_paused_owner_is_replaced_starts_nothing_new_and_reports_the_write_it_was_in(serve, fork):
    server = serve([says(None, ("work", {}), ("mail", {})), "Done."])
    agent = Agent(server.model(), tools=[stalling("write"), tool(lambda: note("mail"), name="mail")])
    owner = fork(lambda: agent.run("Go.", id="r"))
    until(noted)
    os.kill(owner.pid, signal.SIGSTOP)
    (pending,) = agent.resume("r").pending
    assert pending.kind == "unknown" and "may still carry it out" in str(pending)
    note("wake")
    os.kill(owner.pid, signal.SIGCONT)
    assert owner.wait() == 0
    assert (agent.resume("r").output, noted()) == ("Done.", ["began", "wake", "mail"])
    assert (server.results()[0], len(server.requests), len(entries("tool_intent"))) == (f"by {owner.pid}", 2, 2)


def test_row_21_a_slow_tool_on_a_healthy_owner_outlives_its_lease_and_starts_once(serve, fork, monkeypatch):
    for name, seconds in (("store.LEASE", 1.5), ("leases.LEASE", 1.5), ("leases._RENEW", 0.2)):
        monkeypatch.setattr(f"tightrein.journal.{name}_SECONDS", seconds)
    export = tool(lambda: (note("began"), time.sleep(3)), name="export", effect="read")
    agent = Agent(serve([calls("export"), "Done."]).model(), tools=[export])
    fork(lambda: agent.run("Go.", id="r"))
    until(noted)
    assert (agent.run("Go.", id="r").output, noted()) == ("Done.", ["began"])


def test_an_owner_replaced_just_before_it_ends_gives_the_new_owners_answer(serve, fork):
    def finish(run):
        if not noted():
            note("first")
            in_journal("UPDATE runs SET epoch = epoch + 1, owner = NULL")  # what a takeover and a crash leave
        return run.text

    assert Agent(serve(["Done."]).model(), finish=finish).run("Go.").status == "done"


@pytest.mark.parametrize(("effect", "status"), [("read", "cancelled"), ("write", "ok")])
def test_row_23_a_cancel_from_another_process_closes_a_read_and_lets_a_write_finish(serve, fork, effect, status):
    server = serve([says(None, ("work", {}), ("mail", {}))])
    agent = Agent(server.model(), tools=[stalling(effect), tool(lambda: note("mail"), name="mail")])
    owner = fork(lambda: agent.run("Go.", id="r"))
    until(noted)
    assert agent.cancel("r").status == "cancelled"
    if effect == "write":
        note("wake")
    assert owner.wait() == 0
    assert [call.status for call in agent.resume("r").steps[0].calls] in ([status, "skipped"], [status, "cancelled"])
    assert "mail" not in noted() and len(server.requests) == 1


def test_ctrl_c_waits_for_a_write_and_leaves_the_run_resumable(serve, fork):
    server = serve([calls("work"), "Done."])
    agent = Agent(server.model(), tools=[stalling("write")])

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            agent.run("Go.", id="r")

    owner = fork(interrupted)
    until(noted)
    os.kill(owner.pid, signal.SIGINT)
    time.sleep(0.3)
    note("wake")
    assert owner.wait() == 0
    assert [(entry["status"], entry["reason"]) for entry in entries("ended")] == [("failed", "interrupted")]
    assert (agent.resume("r").output, server.results()) == ("Done.", [f"by {owner.pid}"])


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_new_turn_first_finishes_an_earlier_one_that_crashed(serve, fork, effect):
    server = serve([calls("work"), "First.", "Second."])
    agent = Agent(server.model(), tools=[stalling(effect)])
    owner = fork(lambda: agent.run("One.", id="one", session="s"))
    until(noted)
    owner.kill()
    if effect == "write":
        with pytest.raises(SessionBusy) as busy:
            agent.run("Two.", session="s")
        busy.value.run.pending[0].resolve("ok")
        agent.resume("one")
    assert agent.run("Two.", session="s").output == "Second."
    assert [message["content"] for message in server.requests[-1]["messages"][-2:]] == ["First.", "Two."]


@pytest.mark.parametrize("warm", [False, True], ids=["new journal", "journal open before the fork"])
def test_forked_workers_that_race_for_the_same_runs_do_each_once(serve, fork, warm):
    @tool(effect="write", approve=False)
    def ship(call: Call):
        note(call.run_id)

    server = serve(lambda request: "Done." if turn(request) else calls("ship"))
    agent, ids = Agent(server.model(), tools=[ship]), list("abcdef")
    if warm:
        agent.run("Go.", id="a")
    workers = [fork(lambda: [agent.run("Go.", id=id).output for id in ids]) for _ in range(4)]
    assert [agent.run("Go.", id=id).output for id in reversed(ids)] == ["Done."] * 6
    assert ([worker.wait() for worker in workers], sorted(noted()), len(server.requests)) == ([0] * 4, ids, 12)
