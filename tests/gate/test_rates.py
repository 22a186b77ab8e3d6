import asyncio
import logging
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import pytest
from loopback import Raw, says
from served import serving, until

from tightrein import (
    END,
    Agent,
    Budget,
    ConfigError,
    Fallback,
    Graph,
    Model,
    OutOfCredit,
    ProviderError,
    Rate,
    RunFailed,
    ask,
    load_yaml,
    workflow,
)
from tightrein.insight.dry import Dry, dry_run
from tightrein.journal import buckets
from tightrein.journal.store import open_store
from tightrein.testing import replay

SLOW_DOWN = Raw(429, {"error": {"message": "slow down"}})
CALLER = """
import sys
from tightrein import Agent, Model, Price, Rate, RunFailed
rate = Rate(requests=sys.argv[2] or None, wait=1)
agent = Agent(Model("test-model", base_url=sys.argv[1], price=Price(1, 2), window=100_000, rate=rate))
for line in sys.stdin:
    try:
        print(agent.run(line).status, flush=True)
    except RunFailed as failure:
        print(failure.reason, flush=True)
"""


def caller(server, requests=""):
    command = [sys.executable, "-c", CALLER, server.url, requests]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def together(runnable, inputs):
    async def run():
        return await asyncio.gather(*(runnable.arun(each) for each in inputs))

    return asyncio.run(run())


def fails(runnable, input="Go.", **options):
    with pytest.raises(RunFailed) as failure:
        runnable.run(input, **options)
    assert (failure.value.reason, failure.value.run.status, failure.value.run.reason) == ("rate", "failed", "rate")
    return failure.value


def rows(sql="SELECT * FROM buckets"):
    return open_store().database.read(lambda db: db.execute(sql).fetchall())


@dataclass
class Note:
    text: str


async def echo(text: str) -> str:
    return text


@pytest.mark.parametrize(
    ("make", "words"),
    [
        *(
            (lambda text=text: Rate(requests=text), "600/min")
            for text in (600, "600", "0/s", "1/0s", "1/week", "1,5/s")
        ),
        (lambda: Rate(wait="soon"), "length of time"),
        (lambda: Model("deepseek:x", rate="600/min"), "rate must be like Rate"),
        (lambda: Model("deepseek:x", rate=Rate(starts="1/s")), "Starts are an Agent's"),
        (lambda: Agent("deepseek:x", rate=Rate(requests="1/s")), "are a Model's"),
        (lambda: workflow(rate="1/s")(echo), "the workflow 'echo'"),
    ],
)
def test_a_wrong_rate_is_named(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_requests_are_spread_out_in_order_and_off_the_clock(serve, each_journal):
    server, began = serve(lambda _: "ok"), time.monotonic()
    agent = Agent(server.model(rate=Rate(requests="2/s")), budget=Budget(seconds=2))
    runs = together(agent, "abcdefg")
    sent = [next(run._record.all_requests()).intent.at for run in runs]
    assert [run.status for run in runs] == ["done"] * 7 and sent == sorted(sent)
    assert server.times[-1] - began >= 2.75


def test_processes_share_a_limit(serve, each_journal):
    server = serve(lambda _: "ok")
    callers = [caller(server, "1/h") for _ in range(2)]
    said = [each.communicate("Go.\n")[0].strip() for each in callers]
    assert (said, len(server.requests)) == (["done", "rate"], 1)


def test_a_bucket_is_a_models_at_an_address_and_holds_no_key(serve):
    first, second, rate = serve(lambda _: "ok"), serve(lambda _: "ok"), Rate(requests="1/h", wait=0.1)
    for model in (first.model(rate=rate, api_key="SECRET"), first.model("b", rate=rate), second.model(rate=rate)):
        assert Agent(model).run("Go.").status == "done"
    fails(Agent(first.model(rate=rate, base_url=f"{first.url}/?key=SECRET")))
    assert len(rows()) == 3 and "SECRET" not in str(rows())


def test_tokens_are_corrected_by_the_reported_usage(serve, each_journal):
    server = serve([*[says("ok", usage=(1, 1))] * 3, says("ok", usage=(400, 100))])
    agent = Agent(server.model(rate=Rate(tokens="2,000/day", wait=0.5)))  # a burst of 100, which one estimate is above
    assert [agent.run("Go.").status for _ in range(4)] == ["done"] * 4
    fails(agent)


def test_a_run_that_waited_too_long_has_spent_nothing_and_can_be_resumed(serve):
    server = serve(lambda _: "ok")
    agent = Agent(server.model(rate=Rate(requests="1/h", wait=0.2)))
    agent.run("Go.")
    failure = fails(agent, id="r")
    assert "within 0.2 s" in str(failure) and "Rate(wait=)" in str(failure) and failure.run.usage.requests == 0
    assert Agent(server.model(rate=Rate(requests="100/s"))).resume("r").output == "ok"


def test_waiters_ask_the_journal_nothing_and_a_cancel_or_an_interrupt_ends_the_wait(serve, monkeypatch):
    agent, asked, take = Agent(serve(["ok"]).model(rate=Rate(requests="1/h"))), [], buckets.take
    agent.run("Go.")
    monkeypatch.setattr(buckets, "take", lambda db, **named: asked.append(1) or take(db, **named))

    async def main():
        tasks = [asyncio.create_task(agent.arun("Go.", id=str(n))) for n in range(50)]
        await asyncio.to_thread(until, lambda: asked)
        await asyncio.sleep(0.5)
        assert (await agent.aget("7")).cost == 0 and len(asked) < 5
        await agent.acancel("7")
        assert (await tasks[7]).status == "cancelled"
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert agent.get("8").reason == "interrupted"


def test_a_429_uses_up_no_retry_is_logged_once_and_replays(serve, caplog, each_journal):
    agent = Agent(serve([*[SLOW_DOWN] * 5, "ok"]).model(retries=0))
    with caplog.at_level(logging.WARNING, "tightrein"):
        assert agent.run("Go.", id="r").output == "ok"
    assert len(caplog.records) == 1 and "slow down" in caplog.text
    assert replay(agent, "r").diff == ""


def test_endless_429s_are_asked_ever_less_often_until_the_longest_wait(serve):
    server = serve(lambda _: SLOW_DOWN)
    failure = fails(Agent(server.model(rate=Rate(wait=2))))
    assert isinstance(failure, ProviderError) and failure.status == 429 and "slow down" in str(failure)
    assert len(server.requests) <= 10


def test_no_credit_is_no_rate_limit(serve):
    server = serve(lambda _: Raw(429, {"error": {"code": "insufficient_quota"}}))
    with pytest.raises(OutOfCredit):
        Agent(server.model()).run("Go.")
    assert (len(server.requests), rows()) == (1, [])


def test_another_process_learns_of_a_retry_after(serve, each_journal):
    refusals = []
    server = serve(lambda _: refusals.pop() if refusals else "ok")
    with caller(server) as other:

        def outcome():
            other.stdin.write("Go.\n")
            return other.stdout.readline().strip()

        assert (outcome(), rows()) == ("done", [])
        refusals.append(Raw(429, b"slow down", {"Retry-After": "50"}))
        fails(Agent(server.model(rate=Rate(wait=1))))
        until(lambda: outcome() == "rate", 30)


def test_a_learnt_pace_goes_away_after_a_quiet_time(serve, monkeypatch):
    agent = Agent(serve([SLOW_DOWN, "a", "b", "c"]).model())
    agent.run("Go.")
    monkeypatch.setattr(buckets, "_QUIET_SECONDS", 0)
    agent.run("Go.")
    monkeypatch.delattr(buckets, "take")
    assert agent.run("Go.").output == "c"


def test_a_storm_is_paced_and_nothing_fails(serve):
    lock, accepted = threading.Lock(), []

    def provider(_):
        with lock:
            if len(accepted) >= 20 and time.monotonic() - accepted[-20] < 0.5:
                return SLOW_DOWN
            accepted.append(time.monotonic())
            return "ok"

    (server := serve(provider)).socket.listen(200)
    assert {run.status for run in together(Agent(server.model()), ["Go."] * 120)} == {"done"}
    assert len(server.requests) < 120 * 3


def test_a_fallback_takes_what_the_first_model_has_no_room_for(serve):
    first = serve(lambda _: "first").model("a", rate=Rate(requests="1/h"))
    agent = Agent(Fallback(first, serve(lambda _: "second").model("b")))
    assert [agent.run("Go.", id=id).output for id in "xy"] == ["first", "second"]
    assert replay(agent, "y").diff == ""


def test_a_start_limit_holds_for_first_starts_only(each_journal):
    @workflow(rate=Rate(starts="1/h", wait=0.5))
    async def survey(_: str) -> str:
        return await ask("Why?")

    survey.run("Go.", id="first").pending[0].answer("Because.")
    assert "may start 1/h" in str(fails(survey, id="second"))
    assert survey.resume("first").output == "Because."
    assert workflow(name="survey")(echo).resume("second").output == "Go."


def test_agents_and_graphs_have_start_limits_by_name_which_a_dry_run_skips(serve):
    rate, model = Rate(starts="1/h", wait=0.1), serve(lambda _: "ok").model()
    graph = Graph(Note, {"only": lambda _: None}, {"only": END}, start="only", rate=rate)
    for runnable in (Agent(model, name="a", rate=rate), Agent(model, name="b", rate=rate), graph):
        assert runnable.run({"text": "Go."}).status == "done"
        fails(runnable, {"text": "Go."})
    with dry_run(Dry({})):
        assert [graph.run({"text": "Go."}).status for _ in range(2)] == ["done"] * 2


def test_a_queued_run_and_its_child_outwait_their_start_limits():
    child = workflow(rate=Rate(starts="2/s", wait=0.01))(echo)

    @workflow(rate=Rate(starts="4/s", wait=0.01))
    async def parent(text: str) -> str:
        return (await child.arun(text)).output

    with serving(parent) as host:
        for id in "abcd":
            host.call(host.submit(parent._claim("Go.", id, None, None, None, None)))
        until(lambda: all(parent.get(id).status in ("done", "failed") for id in "abcd"))
    assert [parent.get(id).status for id in "abcd"] == ["done"] * 4


@pytest.mark.parametrize("place", ["model", "agent", "graph"])
def test_a_file_sets_rates(serve, folder, place):
    rates = dict.fromkeys(["model", "agent", "graph"], "")
    rates[place] = f", rate: {{{'requests' if place == 'model' else 'starts'}: 1/h, wait: 100ms}}"
    text = f"""
model: {{name: m, base_url: "{serve(lambda _: "ok").url}", window: 100000{rates["model"]}}}
agents: {{helper: {{instructions: Help.{rates["agent"]}}}}}
graph: {{nodes: {{only: {{agent: helper, next: END}}}}{rates["graph"]}}}
"""
    (path := folder / "app.yaml").write_text(text)
    app = load_yaml(path)["app"]
    assert app.run("Go.").status == "done"
    fails(app)
    path.write_text(text.replace("1/h", "often"))
    with pytest.raises(ConfigError, match=r"(?s)app\.yaml.*600/min"):
        load_yaml(path)
