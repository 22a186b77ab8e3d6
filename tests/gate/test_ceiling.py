"""Spend never passes a budget, and a budget is not left mostly unused."""

import functools
import itertools
import json
import math
import os
import random
import statistics
from fractions import Fraction

import pytest
from hypothesis import given, settings, strategies as st
from loopback import Loopback, Raw, calls, says

from tightrein import Agent, Budget, Money, Price, RunFailed, tool

YUAN = Fraction("7.25")
# Input, output, cached and cache-write, in dollars per million tokens.
RATES = [
    ("0.14", "0.28", "0.014", "0.14"),
    ("0.25", "2", "0.025", "0.25"),
    ("1", "5", "0.1", "1.25"),
    ("3", "15", "0.3", "6"),
    ("5", "25", "0.5", "6.25"),
    ("15", "75", "1.5", "18.75"),
]


class Provider(Loopback):
    """Never stops calling tools, and keeps its own bill.

    A greedy one counts a token for each byte, and bills input at the dearest rate and the whole output cap.
    A realistic one counts a token for four bytes, and bills what it has seen before at the cached rate.
    """

    def __init__(self, rates, greedy, faults=()):
        super().__init__(self.reply)
        self.rates, self.greedy, self.faults = [Fraction(rate) / 10**6 for rate in rates], greedy, iter(faults)
        self.bill, self.tokens, self.seen = 0, 0, ""

    def respond(self, request, size):
        self.size = size
        return super().respond(request, size)

    def reply(self, request):
        fault = next(self.faults, None)
        if fault == "refusal":
            return Raw(503, {"error": {"message": "busy"}})
        input, output = (self.size, request["max_tokens"]) if self.greedy else (self.size // 4, 30)
        sent = json.dumps([request.get("tools"), request["messages"]], separators=(",", ":"))
        cached = min(len(os.path.commonprefix([sent, self.seen])) // 4, input) * (not self.greedy)  # noqa: RUF071
        output, self.seen = min(output, request["max_tokens"]), sent
        self.bill += (input - cached) * self.rates[3] + cached * self.rates[2] + output * self.rates[1]
        self.tokens += input + output
        if fault == "garbage":
            return Raw(200, b'{"choices": [{"mess')
        details = {"cached_tokens": cached, "cache_write_tokens": input - cached}
        usage = {"prompt_tokens": input, "completion_tokens": output, "prompt_tokens_details": details}
        asked = [("page", {"n": len(self.requests)})] if "tools" in request else []
        return says(None if asked else "So far.", *asked, usage={"other": 0} if fault == "no usage" else usage)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        assert self.objections == []


def pager(size, letter="x"):
    @tool(effect="read")
    async def page(n: int):
        """One page of the catalogue."""
        return f"{n} {letter * size}"

    return page


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("tightrein.gate.model_calls.backoff", lambda *_: 0)


@settings(max_examples=100)
@given(
    rates=st.sampled_from(RATES),
    billed_in=st.sampled_from("$¥"),
    ceiling=st.none() | st.tuples(st.sampled_from("$¥"), st.integers(0, 600)),
    tokens=st.none() | st.integers(0, 60_000),
    size=st.sampled_from([0, 100, 3_000, 60_000]),
    letter=st.sampled_from(["x", "件", "😀", '"', "\x01"]),
    cap=st.sampled_from([None, 20, 300]),
    faults=st.lists(st.sampled_from([None, "refusal", "garbage", "no usage"]), max_size=8),
)
def test_no_run_passes_its_ceiling_when_billed_the_most(rates, billed_in, ceiling, tokens, size, letter, cap, faults):
    cost = ceiling and f"{ceiling[0]}{ceiling[1] / 1000}"
    with Provider(rates, greedy=True, faults=faults) as provider:
        model = provider.model(price=Price(*(billed_in + rate for rate in rates)), max_tokens=cap, retries=8)
        agent = Agent(model, tools=[pager(size, letter)], budget=Budget(cost, tokens, steps=15), journal=":memory:")
        run = agent.resume(agent.run(f"Read it all. {letter * 50}").id)  # a resume must find no new money
    assert run.status == "stopped"
    assert provider.tokens <= run.usage.total_tokens <= (math.inf if tokens is None else tokens)
    assert provider.bill <= Fraction(run.cost.amount)
    assert run.usage.estimated or provider.bill == Fraction(run.cost.amount)
    if ceiling or tokens is None:
        symbol, thousandths = ceiling or ("$", 1000)
        worth = {"$": YUAN, "¥": 1}
        assert Fraction(run.cost.amount) * worth[billed_in] <= Fraction(thousandths, 1000) * worth[symbol]


@functools.cache
def shares_used(kind):
    """The share of its ceiling that an endless run spent, by input price, result size and ceiling."""
    seeded, shares = random.Random(1), {}
    for rates, size in itertools.product(RATES, (100, 2_000, 60_000)):
        rates = (*rates[:2], rates[0], rates[0]) if kind == "realistic" else rates
        # The larger ceilings grow with the price, which keeps the cheap runs to some hundred steps.
        for ceiling in (0.05, *(round(0.051 + seeded.random() * float(rates[0]) * k, 3) for k in (0.005, 0.03))):
            with Provider(rates, greedy=kind == "greedy") as provider:
                agent = Agent(provider.model(price=Price(*rates)), tools=[pager(size)], journal=":memory:")
                run = agent.run("Read it all.", budget=Budget(ceiling, steps=math.inf))
            assert (run.status, run.reason) == ("stopped", "cost")
            shares[rates[0], size, ceiling] = provider.bill / Fraction(str(ceiling))
    print(f"{kind}: least {float(min(shares.values())):.3f}, median {float(statistics.median(shares.values())):.3f}")
    return shares


@pytest.mark.parametrize("kind", ["greedy", "realistic", "realistic with a cache"])
def test_an_endless_run_uses_at_least_half_of_its_ceiling(kind):
    assert {case: float(share) for case, share in shares_used(kind).items() if not 0.5 <= share <= 1} == {}


@pytest.mark.parametrize("kind", ["greedy", "realistic"])
def test_the_median_endless_run_uses_seven_tenths_of_its_ceiling(kind):
    """A cache discount cannot be counted on beforehand, so with one a run stops earlier."""
    assert statistics.median(shares_used(kind).values()) >= 0.7


def test_a_long_transcript_leaves_the_wrap_up_room_to_answer():
    for tokens in range(50_000, 60_000, 1_000):
        with Provider(RATES[0], greedy=False) as provider:
            run = Agent(provider.model(), tools=[pager(9_000)]).run("Read.", budget=Budget(tokens=tokens))
        assert (run.text, provider.requests[-1]["max_tokens"] >= 500) == ("So far.", True)


def test_row_13_the_step_limit_ends_the_loop_even_if_the_model_ignores_that_tools_are_off(serve):
    server = serve(lambda _: calls("page", n=len(server.requests)))
    run = Agent(server.model(), tools=[pager(5)], budget=Budget(steps=4)).run("Read.")
    assert ["tools" in request for request in server.requests] == [True, True, True, False]
    assert [call.status for step in run.steps for call in step.calls] == ["ok", "ok", "ok", "skipped"]
    assert (run.status, run.reason) == ("stopped", "steps")
    assert 'page({"n":3})' in run.text


def test_row_15_no_request_is_sent_that_could_pass_the_cost_cap():
    with Provider(("1", "100", "1", "1"), greedy=True) as provider:
        model = provider.model(price=Price(1, 100), max_tokens=3_000)
        run = Agent(model, tools=[pager(5)], budget=Budget(cost=1)).run("Read.")
    caps = [request["max_tokens"] for request in provider.requests]
    assert caps[:3] == [3_000] * 3 and all(cap < 3_000 for cap in caps[3:])
    assert 0.9 < provider.bill <= 1
    assert (run.status, run.reason, run.text) == ("stopped", "cost", "So far.")


def test_row_16_a_huge_result_is_stored_whole_and_never_sent_whole():
    with Provider(RATES[0], greedy=True) as provider:
        agent = Agent(provider.model(max_tokens=100), tools=[pager(200_000)], budget=Budget(tokens=10_000, steps=20))
        run = agent.run("Read.")
    assert provider.tokens <= 10_000
    assert "excerpt of 200,002 bytes" in provider.results(1)[0]
    assert (run.reason, len(run.steps[0].calls[0].result)) == ("tokens", 200_002)


def test_a_result_that_no_cut_could_fit_is_whole_when_the_run_resumes_with_more(serve):
    server = serve([says(None, ("page", {"n": 1}), usage=(900, 900)), "So far.", "Done."])
    agent = Agent(server.model(), tools=[pager(5_000)])
    assert agent.run("Read.", id="r", budget=Budget(tokens=3_000)).reason == "tokens"
    assert agent.resume("r", budget=Budget(tokens=50_000)).output == "Done."
    assert server.results() == ["1 " + "x" * 5_000]


def test_a_budget_too_small_for_any_call_sends_nothing_and_still_has_text(serve):
    server = serve([])
    run = Agent(server.model(), tools=[pager(5)], budget=Budget(cost="0.00001")).run("Read.")
    assert (run.status, run.reason, run.cost, server.requests) == ("stopped", "cost", 0, [])
    assert "No tool was run" in run.text


def test_a_refused_request_is_free_and_one_without_usage_is_charged_at_its_reservation(serve):
    server = serve([Raw(503), says("Hello.", usage={"other": 0})])
    run = Agent(server.model(max_tokens=500)).run("Hi.")
    assert (run.usage.requests, run.usage.estimated, run.usage.output_tokens) == (1, 1, 500)
    assert run.usage.input_tokens >= len(json.dumps(server.requests[1], separators=(",", ":")))
    assert run.cost == Money("0.000001") * (run.usage.input_tokens + 2 * 500)


def test_an_unknown_price_is_never_zero(serve):
    server = serve(["Hello."])
    agent = Agent(server.model("no-such-model", price=None))
    with pytest.raises(RunFailed, match="price="):
        agent.run("Hi.", budget=Budget(cost=1))
    assert server.requests == []
    run = agent.run("Hi.")
    assert (run.output, run.cost) == ("Hello.", None)
