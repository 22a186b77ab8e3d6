import asyncio
from collections import Counter
from functools import partial

import pytest
from loopback import Raw

from tightrein import (
    Agent,
    BadKey,
    Budget,
    Call,
    NoOutput,
    Price,
    RunFailed,
    StepFailed,
    ToolError,
    ask,
    each,
    hand_off,
    retrying,
    step,
    tool,
    vote,
    workflow,
)
from tightrein.testing import ScriptedModel, call


def flow_of(body):
    @workflow
    async def flow(_):
        return await body()

    return flow


class Gauge:
    """Counts the calls that are in it at once."""

    now = most = 0

    async def __call__(self, seconds=0.01):
        self.now += 1
        self.most = max(self.most, self.now)
        await asyncio.sleep(seconds)
        self.now -= 1


def test_results_keep_their_order_and_a_bad_item_is_its_failure():
    gauge = Gauge()

    @tool(effect="read")
    async def invert(n: int) -> float:
        await gauge(0.05 if n == 1 else 0.02)
        return 1 / n

    async def body():
        return [type(r).__name__ if isinstance(r, Exception) else r for r in await each(invert, items, limit=3)]

    items = [1, 0, 2, "四", 4, 4, 5]
    assert flow_of(body).run("go").output == [1, "StepFailed", 0.5, "StepRefused", 0.25, 0.25, 0.2]
    assert gauge.most == 3


def test_it_maps_an_agent_a_plain_function_a_lambda_and_nothing():
    agent = Agent(ScriptedModel(lambda request: f"好的：{request['messages'][-1]['content']}"))

    async def body():
        lengths = await each(len, ["甲乙"])
        return [
            await each(agent, ["甲", "乙"]),
            lengths,
            await each(lambda n: step(pow, n, 2), [3]),
            await each(len, []),
        ]

    run = flow_of(body).run("go")
    assert run.output == [["好的：甲", "好的：乙"], [2], [9], []]
    assert [made.tool for made in run.calls] == ["len", "agent", "agent", "pow"]


@pytest.mark.parametrize("nested", [False, True])
def test_parked_items_give_way_and_the_limit_holds_after_a_resume(nested):
    gauge, done = Gauge(), []

    @tool(effect="write", approve=lambda n: n < 6)
    async def pay(n: int) -> int:
        await gauge()
        done.append(("pay", n))
        return n

    @tool(effect="write", approve=False)
    async def notify(n: int) -> int:
        await gauge()
        done.append(("notify", n))
        return n

    async def item(n):
        return await step(notify, await step(pay, n))

    async def body():
        if not nested:
            return await each(item, range(12), limit=2)
        groups = await each(lambda g: each(item, range(g * 3, g * 3 + 3), limit=1), range(4), limit=2)
        return [n for group in groups for n in group]

    flow = flow_of(body)
    run = flow.run("go")
    assert len(run.pending) == 6 and {n for _, n in done} == set(range(6, 12))
    for pending in run.pending:
        pending.approve()
    assert flow.resume(run.id).output == list(range(12))
    assert len(done) == len(set(done)) == 24 and gauge.most == 2


def test_no_item_begins_once_the_budget_is_spent_and_a_resume_does_the_rest(serve):
    server = serve(lambda request: "ok " * 30)
    agent = Agent(server.model(price=Price(100, 100), max_tokens=64))

    async def body():
        results = await each(agent, [f"第 {n} 条" for n in range(30)], limit=2)
        return f"{sum(isinstance(result, NoOutput) for result in results)} left"

    flow = flow_of(body)
    run = flow.run("go", budget=Budget(cost="$0.15"))
    assert (run.status, run.reason, run.text) == ("stopped", "cost", f"{30 - len(server.requests)} left")
    assert 0 < float(run.cost) <= 0.15 and len(run.children) <= len(server.requests) + 2 < 30
    assert flow.resume(run.id, budget=Budget(cost=1)).output == "0 left" and len(server.requests) == 30


def test_a_bad_key_fails_the_run_and_one_resume_retries_every_item(serve):
    server = serve(lambda request: Raw(401, {"error": {"message": "bad key"}}))
    agent = Agent(server.model())
    flow = flow_of(lambda: each(agent, list("abcdefghij"), limit=3))
    with pytest.raises(RunFailed) as failure:
        flow.run("go", id="t")
    assert isinstance(failure.value, BadKey) and len(server.requests) == 3
    server.script = lambda request: "ok"
    assert flow.resume("t").output == ["ok"] * 10


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda: each(len, ["a"], limit=0), "1 or more"),
        (lambda: each(len, {"a"}), "Give a list"),
        (lambda: each(["a"], len), "takes a function"),
        (lambda: retrying(len, tries=0)("a"), "1 or more"),
        (lambda: retrying(len, wait="soon")("a"), "length of time"),
        (lambda: retrying(len, fallback="none")("a"), "takes a function"),
    ],
)
def test_mistakes_are_named(body, words):
    with pytest.raises(RunFailed, match=words):
        flow_of(body).run("go")


@pytest.fixture
def tried():
    return Counter()


@pytest.fixture
def flaky(tried):
    @tool(effect="read")
    def flaky(name: str, failures: int) -> str:
        tried[name] += 1
        if tried[name] <= failures:
            raise ToolError("忙")
        return name

    return flaky


def test_the_fallback_follows_the_last_try(flaky, tried):
    sturdy = retrying(flaky, wait=0.01, fallback=lambda name, failures: "spare")
    flow = flow_of(lambda: each(lambda n: sturdy(f"n{n}", failures=n), range(4)))
    assert flow.run("go").output == ["n0", "n1", "n2", "spare"]
    assert tried == {"n0": 1, "n1": 2, "n2": 3, "n3": 3}


def test_a_long_back_off_parks_doubles_and_does_not_begin_again(flaky, tried, monkeypatch):
    flow = flow_of(lambda: retrying(flaky, wait="1h")("a", 2))
    first = flow.run("go", id="t").pending[0].until
    assert flow.resume("t").pending[0].until == first and tried["a"] == 1
    monkeypatch.setattr("tightrein.flows.waits.time", type("Clock", (), {"time": lambda: first.timestamp() + 1}))
    assert (flow.resume("t").pending[0].until - first).total_seconds() == pytest.approx(7201) and tried["a"] == 2


@pytest.mark.parametrize("case", ["plain", "function of steps", "agent", "unusable"])
def test_a_try_that_may_have_written_is_the_last(flaky, tried, case):
    @tool(effect="write", approve=False)
    def pay(order: str) -> str:
        tried["pay"] += 1
        return "paid"

    def plain(order):
        tried["pay"] += 1
        raise ConnectionError

    async def steps(order):
        await step(pay, order)
        await step(flaky, order, 1)

    agent = Agent(ScriptedModel(lambda _: call("pay", order="A")), tools=[pay], budget=Budget(steps=2))
    function = {"plain": plain, "function of steps": steps, "agent": agent, "unusable": tool(pay, check=int)}[case]

    async def body():
        try:
            return await retrying(function, wait=0, fallback=lambda _: "spare")("A")
        except (StepFailed, NoOutput):
            return "failed"

    assert flow_of(body).run("go").output == "failed" and tried["pay"] == 1


def test_an_idempotent_call_is_tried_with_one_key_and_has_no_fallback():
    keys = []

    @tool(effect="idempotent")
    def charge(order: str, call: Call) -> str:
        keys.append(call.key)
        raise ValueError("unreadable reply")

    with pytest.raises(RunFailed, match="unreadable"):
        flow_of(lambda: retrying(charge, wait=0, fallback=lambda _: "spare")("A")).run("go")
    assert keys == keys[:1] * 3


@pytest.mark.parametrize("by_agent", [False, True])
def test_a_rejection_is_not_asked_again_or_got_round(by_agent):
    pay = tool(lambda order: "paid", name="pay", effect="write")
    agent = Agent(ScriptedModel(lambda _: call("pay", order="A")), tools=[pay], budget=Budget(steps=2))

    async def body():
        (result,) = await each(retrying(agent if by_agent else pay, wait=0, fallback=lambda _: "spare"), ["A"])
        return type(result).__name__

    flow = flow_of(body)
    flow.run("go", id="t").pending[0].reject("不行")
    run = flow.resume("t")
    assert (run.output, len(run.calls)) == ("NoOutput" if by_agent else "StepRefused", 1)


def test_an_agent_falls_back_to_another_unless_it_handed_off():
    spare = Agent(ScriptedModel(["42"]), name="spare", output=int)
    vague = Agent(ScriptedModel(lambda _: "many"), output=int)
    run = flow_of(lambda: retrying(vague, tries=2, wait=0, fallback=spare)("How many?")).run("go")
    assert (run.output, [child.agent for child in run.children]) == (42, ["agent", "agent", "spare"])
    shy = Agent(ScriptedModel(lambda _: call("hand_off", reason="Not mine.")), tools=[hand_off])
    run = flow_of(lambda: retrying(shy, wait=0, fallback=spare)("How many?")).run("go")
    assert (run.status, len(run.children)) == ("handed_off", 1)


@pytest.mark.parametrize(("in_a_step", "output"), [(True, "StepRefused"), (False, "ok")])
def test_a_branch_that_outlives_a_failed_try_does_not_write_twice(flaky, tried, in_a_step, output):
    pay = tool(lambda: tried.update(["pay"]), name="pay", effect="write", approve=False)

    async def later():
        await (step(tool(asyncio.sleep, effect="read"), 0.3) if in_a_step else asyncio.sleep(0.3))
        await step(pay)

    async def both(name):
        await asyncio.gather(step(flaky, name, 1), later())
        return "ok"

    async def body():
        (result,) = await each(retrying(both, wait=0), ["a"])
        return result if result == "ok" else type(result).__name__

    assert (flow_of(body).run("go").output, tried["pay"]) == (output, 1)


@pytest.mark.parametrize(("function", "answer"), [(ask, "yes"), (partial(ask, output=bool), True)])
def test_each_asks_its_questions_together(function, answer):
    flow = flow_of(lambda: each(function, ["Ship A1?", "Ship A2?"], limit=1))
    run = flow.run("go")
    for pending in run.pending:
        pending.answer("yes")
    assert flow.resume(run.id).output == [answer, answer]


@pytest.mark.parametrize("pattern", ["each", "vote"])
def test_an_unknown_price_is_not_taken_for_a_bad_item_or_a_disagreement(serve, pattern):
    agents = [Agent(serve([]).model(name, price=None), name=name) for name in ("unlisted-a", "unlisted-b")]

    @workflow(budget=Budget(cost=1))
    async def flow(text):
        return await (each(agents[0], [text]) if pattern == "each" else vote(agents, text, default="no"))

    with pytest.raises(RunFailed, match="No price is known"):
        flow.run("go")
