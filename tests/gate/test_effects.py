"""The table of effects: what runs together, what is retried, and what happens once."""

import asyncio
import threading
import time
from decimal import Decimal

import pytest
from loopback import calls, says

from tightrein import Agent, AlreadyDecided, Call, ConfigError, ToolError, hand_off, tool
from tightrein.journal.sqlite import Sqlite

EFFECTS = ["read", "idempotent", "write", "plain"]


def declare(function, effect, **options):
    return tool(function, **({} if effect == "plain" else {"effect": effect}), **{"approve": False, **options})


def statuses(run):
    return [call.status for step in run.steps for call in step.calls]


class NoFaults(Exception):
    """An exception that is false, as one holding a list of errors can be."""

    def __len__(self):
        return 0


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("tightrein.gate.tool_calls.backoff", lambda *_: 0)


def test_neighbouring_reads_run_together_and_answer_in_the_order_asked(serve):
    everyone = threading.Barrier(3, timeout=10)

    def look(n: int):
        everyone.wait()
        return n

    server = serve([says(None, *(("look", {"n": n}) for n in range(3))), "Done."])
    Agent(server.model(), tools=[declare(look, "read")]).run("Go.")
    assert server.results() == ["0", "1", "2"]


@pytest.mark.parametrize("effect", EFFECTS[1:])
def test_other_effects_run_one_at_a_time(serve, effect):
    events = []

    async def act(n: int):
        events.append(n)
        await asyncio.sleep(0.02)
        events.append(n)

    server = serve([says(None, ("act", {"n": 1}), ("look", {"n": 2}), ("act", {"n": 3})), "Done."])
    Agent(server.model(), tools=[declare(act, effect), declare(act, "read", name="look")]).run("Go.")
    assert events == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionError("reset"), [(3, "failed"), (3, "failed"), (1, "unknown"), (1, "failed")]),
        (KeyError("x"), [(1, "failed"), (1, "failed"), (1, "unknown"), (1, "failed")]),
        (SystemExit(1), [(1, "failed"), (1, "failed"), (1, "unknown"), (1, "failed")]),
        (NoFaults(), [(1, "failed"), (1, "failed"), (1, "unknown"), (1, "failed")]),
        (ToolError("No such order."), [(1, "error")] * 4),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("effect", EFFECTS)
def test_only_reads_and_idempotent_calls_are_retried_with_one_key_on_transient_errors(serve, effect, error, expected):
    keys = []

    def act(call: Call):
        keys.append(call.key)
        raise error

    run = Agent(serve([calls("act"), "Done."]).model(), tools=[declare(act, effect)]).run("Go.")
    assert (len(keys), *statuses(run)) == expected[EFFECTS.index(effect)]
    assert len(set(keys)) == 1
    assert run.status == ("waiting" if statuses(run) == ["unknown"] else "done")


def test_the_model_learns_an_errors_type_but_not_its_credentials(serve):
    def act():
        raise ValueError("login failed for password=hunter2222")

    server = serve([calls("act"), "Done."])
    Agent(server.model(), tools=[act]).run("Go.")
    assert server.results() == ["Error: ValueError: login failed for password=***"]


def test_the_models_own_retry_of_a_failed_idempotent_call_carries_its_key(serve):
    keys = []

    def act(call: Call):
        keys.append(call.key)
        if len(keys) < 3:
            raise KeyError

    agent = Agent(serve(([calls("act")] * 4 + ["Done."]) * 2).model(), tools=[declare(act, "idempotent")])
    agent.run("Go.")
    agent.run("Go.")
    assert len(set(keys[:3])) == 1 and len(set(keys)) == 6


@pytest.mark.parametrize(
    ("effect", "options", "asked", "expected"),
    [
        ("read", {}, "a1 a1", "ok ok"),
        ("idempotent", {}, "a1 a1", "ok ok"),
        ("write", {}, "a1 a1", "ok repeat"),
        ("write", {}, "a1 b1 a1", "ok ok repeat"),
        ("write", {}, "a1 a2 a1", "ok ok waiting"),
        ("write", {}, "a1 a0 a1", "ok error repeat"),
        ("write", {}, "a0 a0", "error error"),
        ("write", {"repeat": True}, "a1 a1 a2 a1", "ok ok ok ok"),
        ("plain", {}, "a1 a1", "ok repeat"),
        ("plain", {}, "a1 b1 a1", "ok ok ok"),
        ("plain", {"repeat": True}, "a1 a1", "ok ok"),
    ],
)
@pytest.mark.parametrize("together", [False, True], ids=["in turn", "in one reply"])
def test_an_identical_call_is_treated_as_its_effect_says(serve, effect, options, asked, expected, together):
    ran = []

    def act(n: int):
        if not n:
            raise ToolError("Zero.")
        ran.append(n)

    wanted = [(name, {"n": n}) for name, n in asked.split()]
    server = serve([*([says(None, *wanted)] if together else [says(None, call) for call in wanted]), "Done."])
    tools = [declare(act, effect, name="a", **options), declare(act, "read", name="b")]
    assert statuses(Agent(server.model(), tools=tools).run("Go.")) == expected.split()
    assert len(ran) == expected.count("ok")


def test_a_plain_call_is_not_answered_with_a_result_from_before_other_calls(serve):
    results = iter(["open", "closed", None, "open"])

    def door(n: int):
        if (result := next(results)) is None:
            raise ToolError("Jammed.")
        return result

    run = Agent(serve([*(calls("door", n=n) for n in (1, 2, 1, 1)), "Done."]).model(), tools=[door]).run("Go.")
    assert statuses(run) == ["ok", "ok", "error", "ok"]


def test_a_repeat_is_known_however_it_is_spelled_and_is_said_so(serve, caplog):
    paid = []

    def pay(amount: Decimal, note: str = "none"):
        paid.append(amount)
        return "P-1"

    server = serve([calls("pay", amount=5), calls("pay", note="none", amount="5.00"), "Done."])
    Agent(server.model(), tools=[declare(pay, "write")]).run("Go.")
    assert paid == [5]
    assert all(part in server.results()[1] for part in ("Not run again", "repeat=True", "P-1"))
    assert "repeat=True" in caplog.text


@pytest.mark.parametrize(("decision", "tries", "result"), [("resolve", 1, '{"id":7}'), ("retry", 2, "sent")])
def test_an_unknown_waits_until_a_person_resolves_or_retries_it(serve, decision, tries, result):
    keys = []

    def send(call: Call):
        keys.append(call.key)
        return "sent" if keys[1:] else 1 / 0

    server = serve([calls("send"), calls("send"), "Done."])
    agent = Agent(server.model(), tools=[declare(send, "write")])
    agent.run("Go.", id="r")
    (pending,) = agent.resume("r").pending
    assert (pending.kind, len(keys)) == ("unknown", 1)
    with pytest.raises(ConfigError, match="resolve or retry"):
        pending.approve()
    pending.resolve({"id": 7}, by="ana") if decision == "resolve" else pending.retry(by="ana")
    assert statuses(agent.resume("r")) == ["ok", "repeat"]
    assert (keys, server.results()[0]) == ([keys[0]] * tries, result)


@pytest.mark.parametrize("effect", ["write", "plain"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("refuses", [False, True], ids=["returns", "refuses"])
def test_a_late_result_settles_the_unknown_of_a_call_that_timed_out(serve, effect, is_async, refuses):
    release, starts = threading.Event(), []

    def send():
        starts.append(release.wait(10))
        if refuses:
            raise ToolError("Closed.")
        return "sent"

    async def asend():
        return await asyncio.to_thread(send)

    server = serve([calls("send"), "Done."])
    agent = Agent(server.model(), tools=[declare(asend if is_async else send, effect, name="send", timeout=0.05)])
    (pending,) = agent.run("Go.", id="r").pending
    release.set()
    deadline = time.monotonic() + 10
    while agent.resume("r").status == "waiting" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (starts, server.results()) == ([True], ["Error: Closed." if refuses else "sent"])
    with pytest.raises(AlreadyDecided, match="late result"):
        pending.retry()


def test_a_write_that_is_still_running_is_not_begun_again_even_if_a_person_says_retry(serve):
    release, starts = threading.Event(), []

    def send():
        starts.append(1)
        release.wait(10)

    agent = Agent(serve([calls("send")]).model(), tools=[declare(send, "write", timeout=0.05)])
    agent.run("Go.", id="r").pending[0].retry()
    assert (statuses(agent.resume("r")), starts) == (["unknown"], [1])
    release.set()


@pytest.mark.parametrize("effect", EFFECTS[:2])
@pytest.mark.parametrize(("is_async", "tries"), [(False, 1), (True, 3)], ids=["sync", "async"])
def test_a_timed_out_call_is_retried_only_if_it_could_be_stopped(serve, effect, is_async, tries):
    release, starts = threading.Event(), []

    def slow():
        starts.append(1)
        release.wait(10)

    async def aslow():
        starts.append(1)
        await asyncio.sleep(10)

    server = serve([calls("slow"), "Done."])
    Agent(server.model(), tools=[declare(aslow if is_async else slow, effect, name="slow", timeout=0.05)]).run("Go.")
    release.set()
    assert len(starts) == tries and "no result within 0.05 s" in server.results()[0]


@pytest.mark.parametrize(
    ("error", "spare", "tries", "result"),
    [
        (ConnectionError("down"), lambda city: f"{city}, cached", 3, "Chengdu, cached"),
        (ConnectionError("down"), lambda: 1 / 0, 3, "Error: ConnectionError: down"),
        (ToolError("No such city."), lambda: "cached", 1, "Error: No such city."),
    ],
)
def test_a_fallback_answers_once_the_tries_are_spent(serve, error, spare, tries, result):
    starts = []

    def weather(city: str):
        starts.append(city)
        raise error

    server = serve([calls("weather", city="Chengdu"), "Done."])
    Agent(server.model(), tools=[declare(weather, "read", fallback=spare)]).run("Go.")
    assert (len(starts), server.results()) == (tries, [result])


def test_a_write_whose_result_fails_its_check_has_still_happened(serve):
    send = declare(lambda: "sent", "write", name="send", check=lambda result: 1 / 0)
    run = Agent(serve([calls("send"), calls("send"), "Done."]).model(), tools=[send]).run("Go.")
    assert statuses(run) == ["failed", "repeat"]


def test_a_tool_that_ends_the_run_does_so_only_when_it_succeeds(serve):
    def close(n: int):
        return f"Closed {6 // n}."

    server = serve([calls("close", n=0), calls("close", n=2)])
    run = Agent(server.model(), tools=[tool(close, ends="done")]).run("Go.")
    assert (run.output, len(server.requests)) == ("Closed 3.", 2)


def test_hand_off_ends_the_run_with_its_reason(serve):
    agent = Agent(serve([calls("hand_off", reason="No such order.")]).model(), tools=[hand_off])
    for run in (agent.run("Go.", id="r"), agent.resume("r")):
        assert (run.status, run.reason, run.text) == ("handed_off", "No such order.", "No such order.")


@pytest.mark.parametrize("effect", EFFECTS[1:])
@pytest.mark.sqlite
def test_an_intent_is_synced_to_disk_before_its_call(serve, monkeypatch, effect):
    """A power cut cannot be staged, so this watches SQLite's setting in the commit that adds the intent."""
    write, commits = Sqlite.write, []
    probe = "SELECT *, (SELECT count(*) FROM entries WHERE body LIKE '%tool_intent%') FROM pragma_synchronous"

    def watched(self, work, **options):
        result, seen = write(self, lambda db: (work(db), db.execute(probe).fetchone()), **options)
        commits.append(seen)
        return result

    monkeypatch.setattr(Sqlite, "write", watched)
    server = serve([calls("act"), "Done."])
    act = declare(lambda: [level for level, intents in commits if intents], effect, name="act")
    Agent(server.model(), tools=[act]).run("Go.")
    assert server.results() == ["[2]"]  # FULL
