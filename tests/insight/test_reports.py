import csv
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from decimal import Decimal
from html.parser import HTMLParser
from pathlib import Path

import pytest
from loopback import Raw, calls, delta, says, streams
from PIL import Image
from postgres import in_journal as sql
from terminal import cli
from typer.testing import CliRunner

from tightrein import (
    Agent,
    Budget,
    Cascade,
    ConfigError,
    Context,
    HandOff,
    Price,
    Rules,
    RunConflict,
    RunFailed,
    ToolError,
    image,
    step,
    tool,
    workflow,
)
from tightrein.cli.commands import app

JOURNAL = Path(".tightrein/runs.db")
DAY = 86_400


def command(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def report(*words):
    return json.loads(command("report", "--json", *words))


def rows(found, table):
    return {(row["agent"], row["name"]) if "agent" in row else row["name"]: row for row in found["by"][table]}


def ledger(server, input=1, output=2, cached=1):
    """The provider's own bill."""
    total = Decimal()
    for usage in server.billed:
        hits = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        total += (usage["prompt_tokens"] - hits) * input + hits * cached + usage["completion_tokens"] * output
    return total / 10**6


@pytest.fixture
def ago(monkeypatch):
    @contextmanager
    def shifted(days):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda real=time.time: real() - days * DAY)
            yield

    return shifted


@tool(effect="read", cache="1h")
def track(parcel: str) -> str:
    """Scans."""
    if parcel == "lost":
        raise ToolError("No such parcel.")
    return "in transit"


@tool(effect="write")
def refund(order: str) -> str:
    """Pay back."""
    if order == "broken":
        raise OSError("The line went dead.")
    return "=1+1"


def clerk(request):
    """Calls the tool that the user names, as in "track A1", and then answers."""
    name, _, value = request["messages"][-1]["content"].partition(" ")
    if request["messages"][-1]["role"] == "user" and name in ("track", "refund") and request.get("tools"):
        return says(None, (name, {"parcel" if name == "track" else "order": value}))
    return "Done."


CRASH = """
import os, sys
from tightrein import Agent, Model, Price, tool
die = tool(lambda parcel: os._exit(9), name="track", effect="read")
Agent(Model("test-model", base_url=sys.argv[1], price=Price(1, 2), window=99999), tools=[die]).run("track A", id="dead")
"""


def test_the_total_is_the_providers_ledger_and_tallies_say_what_the_entries_do(serve):
    refusals = [Raw(503)]
    server = serve(lambda request: refusals.pop() if refusals else clerk(request))
    agent = Agent(server.model(), name="clerk", tools=[track, refund])

    def look() -> str:
        """Reports from inside a live run."""
        found = json.loads(cli("report", "--json").stdout)
        return f"{Decimal(found['billed']['USD']) == ledger(server)} {found['statuses']['running']}"

    @workflow
    async def desk(text: str) -> str:
        await agent.arun(text)
        await agent.arun("track lost")
        return await step(look)

    agent.run("track A1", scope="ann")
    agent.run("track A1", scope="ann", session="s")
    agent.run("track lost", budget=Budget(steps=2), id="short")
    agent.run("refund A1", id="paid").pending[0].approve()
    agent.resume("paid")
    agent.run("refund A2", id="waits")
    agent.run("refund A3", id="dropped")
    agent.cancel("dropped")
    Agent(server.model(), name="checked", finish=lambda run: time.sleep(0.01) or run.text).run("Hello")
    Agent(Rules({"hours": "9 to 6."}, otherwise=server.model()), name="ruled").run("hours")
    assert subprocess.run([sys.executable, "-c", CRASH, server.url]).returncode == 9
    assert desk.run("Hello").output == "True 1"

    found = report()
    assert Decimal(found["billed"]["USD"]) == ledger(server)
    assert (found["cost"], found["currency"]) == (float(ledger(server)), "USD")
    assert found["input_tokens"] == sum(usage["prompt_tokens"] for usage in server.billed)
    assert (found["model_calls"], found["model_errors"], found["runs"]) == (len(server.requests), 1, 10)
    assert {status: found["statuses"][status] for status in ("waiting", "crashed", "cancelled")} == dict.fromkeys(
        ("waiting", "crashed", "cancelled"), 1
    )
    for table in ("agent", "model", "step", "scope", "day"):
        assert sum(row["cost"] for row in found["by"][table]) == pytest.approx(found["cost"])
    assert rows(found, "step")["desk", "clerk"]["model_calls"] == 3
    assert rows(found, "step")["desk", "look"]["calls"] == 1
    assert (found["dearest_step"]["agent"], found["dearest_step"]["name"]) == ("clerk", "step 1")
    assert found["most_failing_step"]["name"] == "track"
    assert rows(found, "tool")["track"]["call_cache_hit_rate"] > 0
    assert [each["name"] for each in found["savings"]] == ["rule", "tool cache"]
    assert report("--scope", "ann")["cost"] == rows(found, "scope")["ann"]["cost"] < found["cost"]
    assert len(sql("DELETE FROM tallies RETURNING run")) == 11
    assert report() == found


def test_calls_with_no_usage_report_or_no_price_are_shown_apart(serve):
    server = serve([streams(delta(content="Do")), says("Done.", usage=(100, 10))])
    Agent(server.model(), name="cut").run("Hello")
    Agent(serve(["Done."]).model("house", price=None), name="free").run("Hello", scope="x")
    found = report()
    assert found["cost"] == 0.00012
    assert found["estimated"]["calls"] == 1 and found["estimated"]["cost"] > found["cost"]
    assert (found["unpriced"]["calls"], found["unpriced_models"]) == (1, ["house"])
    assert rows(found, "model")["house"]["cost"] is report("--scope", "x")["cost"] is None
    assert "$0.000120 + ?" in command("report") and "no usage report" in command("report")


def test_a_summary_is_counted_and_an_imported_copy_is_not(serve):
    script = iter([calls("track", parcel=f"A{n}") for n in range(6)] + [calls("refund", order="A")])
    server = serve(lambda request: next(script) if request.get("tools") else '{"summary": "Tracked."}')
    Agent(server.model(), tools=[track, refund], context=Context(every=2)).run("Track them", id="long")
    command("export", "long", "long.json"), command("import", "long.json", "--scope", "copy")
    assert Decimal(report()["billed"]["USD"]) == ledger(server)
    assert [row["model_calls"] > 0 for row in report()["by"]["step"] if row["name"] == "summary"] == [True]
    assert "Deleted: runs 1," in command("prune", "--older-than", "1ms")
    assert sql("SELECT scope, status FROM runs") == [("", "waiting")]


def test_a_call_in_flight_is_an_estimate(serve):
    seen = []
    Agent(serve(lambda _: seen.append(report()) or "Done.").model()).run("Hello")
    assert (seen[0]["cost"], seen[0]["estimated"]["calls"], report()["estimated"]["calls"]) == (0, 1, 0)


def test_currencies_are_added_exactly_and_changed_once(serve, monkeypatch):
    monkeypatch.setenv("TIGHTREIN_CNY_PER_USD", "8")
    server = serve(lambda _: says("Done.", usage=(1000, 0)))
    Agent(server.model(price=Price("¥16000", "¥0")), budget=Budget(cost=999)).run("Hello")
    assert (report()["cost"], report()["currency"]) == (16, "CNY")
    Agent(server.model()).run("Hello")
    assert (report()["cost"], report()["billed"]) == (2.001, {"USD": "0.001", "CNY": "16.00"})
    assert report("--currency", "¥")["cost"] == 16.008


def test_since_goes_by_when_the_money_was_spent(serve, ago):
    server = serve([says(None, ("refund", {"order": "A"}), usage=(500, 0)), says("Done.", usage=(700, 0))])
    agent = Agent(server.model(), tools=[refund])
    with ago(10):
        agent.run("Refund", id="slow").pending[0].approve()
    assert report("--since", "7d")["runs"] == 0
    agent.resume("slow")
    assert report("--since", "7d")["cost"] == 0.0007
    assert [day["cost"] for day in report("--since", "2001-01-01")["by"]["day"]] == [0.0005, 0.0007]
    assert report()["run_seconds"]["p99"] < DAY


def test_rates_percentiles_savings_and_the_row_for_the_rest(serve, monkeypatch):
    late = [0.0]
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + late[0])

    def script(request):
        late[0] += int(request["messages"][-1]["content"])
        return says("Done.", usage={"prompt_tokens": 100, "completion_tokens": 0} | hits)

    def guard(text):
        if text == "0":
            raise HandOff("For a person.")

    hits, server = {"prompt_tokens_details": {"cached_tokens": 25}}, serve(script)
    agent = Agent(Cascade(server.model("small"), server.model("large", price=Price(11, 2))), input_guards=[guard])
    for seconds in range(5):
        agent.run(str(seconds), scope=f"user-{seconds}")
    found = report("--top", "2")
    assert (found["success_rate"], found["hand_offs"], found["model_calls_per_run"]) == (0.8, 1, 0.8)
    assert found["cache_hit_rate"] == 0.25
    assert [int(seconds) for seconds in found["model_seconds"].values()] == [2, 4, 4]
    assert [(each["name"], each["cost"]) for each in found["savings"]] == [("cascade", 0.004)]
    assert [(row["name"], row["runs"]) for row in found["by"]["scope"]][2:] == [("(3 others)", 3)]


def test_names_from_users_and_models_stay_text(serve):
    name = "<img src=x>\x1b[2J[red]"
    Agent(serve([calls(name), "Done."]).model(), name="<b>", tools=[track]).run("Hello", scope="</h1><script>")
    command("report", "--html", "page.html", "--scope", "</h1><script>")
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(Path("page.html").read_text())
    assert "table" in tags and not tags & {"img", "script", "b", "link"}
    assert {name, "<b>", "</h1><script>"} <= set(texts)
    assert "\\x1b[2J[red]" in command("report")


def test_the_audit_lists_every_write_and_who_decided(serve, ago):
    agent = Agent(serve(clerk).model(), tools=[track, refund])

    @workflow
    async def desk(text: str) -> str:
        return (await agent.arun(text)).text

    with ago(10):
        agent.run("refund A0", id="old").pending[0].reject(by="bo")
        agent.resume("old")
    agent.run("track A1")
    desk.run("refund 订单", id="flow").pending[0].approve(by='=HYPERLINK("x")')
    desk.resume("flow")
    agent.run("refund broken", id="torn").pending[0].approve(by="ann")
    agent.resume("torn").pending[0].resolve("paid", by="cy")
    agent.resume("torn")
    agent.run("refund A4", scope="other")
    command("report", "--audit", "a.json")
    listed = json.loads(Path("a.json").read_text())
    assert [[row[key] for key in ("outcome", "approval", "approver", "settled_by")] for row in listed] == [
        ["rejected", "rejected", "bo", ""],
        ["ok", "approved", '=HYPERLINK("x")', ""],
        ["ok", "approved", "ann", "resolved by cy"],
        ["waiting", "undecided", None, ""],
    ]
    command("report", "--audit", "a.csv", "--since", "1d")
    first, *rest = csv.DictReader(Path("a.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (first["approver"], first["result"], len(rest)) == ('\'=HYPERLINK("x")', "'=1+1", 2)
    assert json.loads(first["arguments"]) == {"order": "订单"}


def test_an_estimate_from_steps_or_from_runs_matches_a_real_bill(serve):
    sizes = []

    def caching(request):
        """Counts a token for four bytes, and finds the last request in its cache."""
        turn = sum(message["role"] == "tool" for message in request["messages"])
        sizes.append(len(json.dumps(request)) // 4)
        usage = {"prompt_tokens": sizes[-1], "completion_tokens": 45}
        usage["prompt_tokens_details"] = {"cached_tokens": sizes[-2] if turn else 0}
        return says("Done.", usage=usage) if turn == 5 else says(None, ("read", {"page": turn}), usage=usage)

    server, read = serve(caching), tool(lambda page: f"{page}" * 2000, name="read", effect="read")
    agent = Agent(server.model(price=Price(10, 20, 1)), name="reader", instructions="word " * 800, tools=[read])
    words = ("estimate", "--per-day", "1440", "--json", "--model", "same=10,20,1")
    guess = json.loads(command(*words, "--steps=6", "--prompt=1080", "--reply=45", "--result=510", "--cache-hit=1"))
    assert not JOURNAL.exists()

    @workflow
    async def desk(text: str) -> str:
        return (await agent.arun(text)).text

    desk.run("Read"), desk.run("Read"), Agent(serve(["Hi."]).model()).run("Hello")
    bill = float(ledger(server, 10, 20, 1) / 2)
    assert guess["models"][0]["per_run"] == pytest.approx(bill, rel=0.02)
    assert guess["models"][0]["per_month_uncached"] > 2 * guess["models"][0]["per_month"]
    found = json.loads(command(*words, "--agent", "desk", "--model", "openai:no-such-model", "--peak", "3"))
    assert [each["per_month"] for each in found["models"]] == [pytest.approx(bill * 1440 * 30)] * 2 + [None]
    assert (found["per_minute"]["requests"], found["per_minute_at_peak"]["requests"]) == (6, 18)
    assert found["per_minute"]["tokens"] == sum(sizes) / 2 + 6 * 45
    assert "deepseek:" in command("estimate", "--per-day=10", "--steps=3", "--prompt=900")


def ids():
    return {id for (id,) in sql("SELECT id FROM runs WHERE parent IS NULL")}


@pytest.mark.usefixtures("each_journal")
def test_prune_takes_only_what_is_old_and_finished(serve, ago):
    server = serve(clerk)
    agent = Agent(server.model(), tools=[track, refund])

    @workflow
    async def desk(session: str) -> str:
        return (await agent.arun("Hello", session=session)).text

    with ago(40):
        agent.run("track A1", id="done")
        agent.run("Hello", id="theirs", scope="other")
        desk.run("over", id="family")
        desk.run("goes on", id="has-a-turn")
        agent.run("Hello", id="first-turn", session="chat")
        agent.run("refund A1", id="waiting")
        agent.run("refund A2", id="slow").pending[0].approve()
        assert agent.run("track A2", id="stopped", budget=Budget(tokens=1)).status == "stopped"
        with pytest.raises(RunFailed):
            Agent(serve([]).model()).run("Hello", id="failed")
    agent.resume("slow")
    agent.run("Hello", id="second-turn", session="chat")
    agent.run("Hello", id="joins", session="goes on")
    everything = ids()
    assert "Would delete: runs 4," in command("prune", "--older-than", "30d", "--dry-run")
    command("prune", "--older-than", "30d", "--scope", "other")
    assert everything - ids() == {"theirs"}
    assert "Kept 2: they or their sessions are stopped or failed" in command("prune", "--older-than", "30d")
    assert everything - ids() == {"theirs", "done", "family"}
    command("prune", "--older-than", "30d", "--resumable")
    assert ids() == {"has-a-turn", "first-turn", "waiting", "slow", "second-turn", "joins"}
    for table in ("entries", "tallies"):
        assert sql(f"SELECT * FROM {table} WHERE run NOT IN (SELECT key FROM runs)") == []
    sent = len(server.requests)
    for again in (lambda: agent.run("track A1", id="done"), lambda: agent.resume("stopped")):
        with pytest.raises(RunConflict, match="was pruned"):
            again()
    assert len(server.requests) == sent
    assert agent.run("Hello", id="done", scope="other").status == "done"


@pytest.mark.usefixtures("each_journal")
def test_prune_frees_space_and_shared_rows_beside_a_live_run(serve, ago):
    for name in ("own", "shared", "cached"):
        Image.frombytes("RGB", (400, 400), os.urandom(480_000)).save(f"{name}.png")
    began, finish = threading.Event(), threading.Event()
    hold = tool(lambda: began.set() or finish.wait(30), name="hold", effect="read")
    scan = tool(lambda: image("cached.png"), name="scan", effect="read", cache="90d")
    model = serve([calls("scan"), *["Done."] * 11, calls("hold"), calls("scan"), "Done."]).model()
    with ago(40):
        Agent(model, tools=[scan]).run(["Look", image("own.png"), image("shared.png")])
        for _ in range(10):
            Agent(model, instructions="Old.").run("word " * 40_000)
    agent = Agent(model, tools=[hold, scan])
    live = threading.Thread(target=agent.run, args=[["Look", image("shared.png")]], kwargs={"id": "live"})
    live.start()
    assert began.wait(30)
    before = JOURNAL.exists() and sql("PRAGMA wal_checkpoint") and JOURNAL.stat().st_size  # only a file shrinks
    said = cli("prune", "--older-than", "1ms").stdout
    assert "Deleted: runs 11," in said and "Kept 1" in said
    assert not before or JOURNAL.stat().st_size < before - 2_200_000
    assert sql("SELECT (SELECT count(*) FROM images), (SELECT count(*) FROM openings)") == [(2, 1)]
    finish.set()
    live.join()
    assert [each.measure for each in agent.resume("live").savings] == ["tool cache"]
    assert agent.resume("live").status == "done" and (not before or sql("PRAGMA integrity_check") == [("ok",)])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("report --since 7", "length of time"),
        ("prune --older-than 2999-01-01", "future"),
        ("prune --older-than 6m", "minutes, not months"),
        ("report --audit a.txt", ".csv or .json"),
        ("report --html no/page.html", "cannot be written"),
        pytest.param(f"report --html {JOURNAL}", "the journal itself", marks=pytest.mark.sqlite),
        ("estimate --per-day 0", "above 0"),
        ("estimate --per-day 9 --steps 3", "both --steps and --prompt"),
        ("estimate --per-day 9 --agent nobody", "no such run"),
        ("estimate --per-day 9 --model mine=1", "NAME=INPUT,OUTPUT"),
    ],
)
def test_bad_input_names_its_cause(serve, words, cause):
    Agent(serve(["Done."]).model()).run("Hello")
    with pytest.raises(ConfigError, match=cause):
        command(*words.split())


def test_no_journal_is_made():
    for words in (["report"], ["prune", "--older-than=1d"]):
        assert "There is no journal" in cli(*words).stderr
    assert not JOURNAL.parent.exists()


def test_a_reader_says_that_a_run_was_pruned(serve):
    Agent(serve(["Done."]).model()).run("Hello", id="old")
    cli("prune", "--older-than", "1ms")
    assert "was pruned" in cli("why", "old").stderr
