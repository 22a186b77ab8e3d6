import asyncio
import threading
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel

from tightrein import (
    Agent,
    Budget,
    ConfigError,
    HandOff,
    Image,
    Memory,
    Price,
    ProviderError,
    RunFailed,
    ask,
    confident,
    self_check,
    step,
    tool,
    vote,
    workflow,
)
from tightrein.testing import ScriptedModel, call

Defect = Literal["crack", "dent"]


class Refund(BaseModel):
    amount: Decimal
    tags: set[str]
    why: str = ""


@tool(effect="read")
def look(n: int) -> str:
    """Looks."""
    return f"Batch {n} has 7 cracks."


@tool(effect="write", approve=False)
def pay(amount: int) -> str:
    """Pays."""
    return "paid"


def saying(*answers, **options):
    return [ScriptedModel(answer, **options) for answer in answers]


def decide(voters, **options):
    return asyncio.run(vote(voters, "Which?", default="other", **options))


@pytest.mark.parametrize(
    ("answers", "quorum", "value"),
    [
        ("crack crack crack", None, "crack"),
        ("crack crack dent", None, "other"),
        ("dent crack crack", 2, "crack"),
        ("crack dent crack dent", 2, "other"),
    ],
)
def test_disagreement_takes_the_default(answers, quorum, value):
    verdict = decide(saying(*answers.split()), quorum=quorum, output=Defect)
    assert (verdict.value, bool(verdict), bool(verdict.reason)) == (value, value != "other", value == "other")


def test_voters_are_asked_at_the_same_time(serve):
    together = threading.Barrier(3, timeout=20)
    server = serve(lambda _: (together.wait(), "yes")[1])
    assert decide([server.model(retries=0)] * 3).value == "yes"


def test_equal_values_agree_however_they_are_spelled():
    spellings = '{"amount": 59, "tags": ["a", "b"]}', '```json\n{"tags": ["b", "a"], "amount": "59.00"}\n```'
    assert decide(saying(*spellings), output=Refund).value == Refund(amount=59, tags={"a", "b"})
    assert decide(saying("Yes.", " ｙｅｓ")) and not decide(saying("-5", "5"))
    reasons = '{"amount": 5, "tags": [], "why": "late"}', '{"amount": 5, "tags": [], "why": "lost"}'
    assert not decide(saying(*reasons), output=Refund)
    assert decide(saying(*reasons), output=Refund, key=lambda refund: refund.amount)


def test_voters_that_fail_or_stop_agree_with_nobody():
    def voters():
        stopped = [Agent(ScriptedModel([call("look", n=1), "yes"]), tools=[look], budget=Budget(steps=2)) for _ in "ab"]
        return [*stopped, *saying(ProviderError("down"), ProviderError("down"), "yes")]

    verdict = decide(voters(), quorum=2)
    assert [run.status for run in verdict.runs] == ["stopped", "stopped", "failed", "failed", "done"]
    assert verdict.runs[0].text == "yes" and verdict.value == "other"
    assert verdict.reason.startswith("1 of 5 agreed") and "failed (provider)" in verdict.reason


def test_a_resumed_vote_asks_nobody_again_and_takes_the_same_branch():
    models = saying([ProviderError("down"), "dent"], ["crack", "dent"], ["dent", "dent"])

    @workflow
    async def flow(text: str):
        verdict = await vote([Agent(model) for model in models], text, default="other", quorum=2)
        await ask("Go on?")
        return [verdict.value, *(run.text for run in verdict.runs[1:])]

    run = flow.run("Which?")
    run.pending[0].answer("yes")
    assert flow.resume(run.id).output == ["other", "crack", "dent"]
    assert [len(model.requests) for model in models] == [1, 1, 1]


def test_a_vote_that_the_budget_cuts_short_is_not_acted_on_and_can_be_finished():
    paid = []
    cheap, dear = (ScriptedModel(lambda _: "yes", price=Price(price, price)) for price in (1, 10_000))

    @workflow(budget=Budget(cost="$0.01"))
    async def flow(text: str):
        verdict = await vote([cheap, dear], text, default="no")
        await step(paid.append, verdict.value)

    run = flow.run("Pay?")
    assert (run.status, run.reason, paid) == ("stopped", "cost", []) and 0 < float(run.cost) <= 0.01
    run = flow.resume(run.id, budget=Budget(cost=100))
    assert (run.status, paid, len(cheap.requests), len(dear.requests)) == ("done", ["yes"], 1, 1)


@workflow
async def unseen(text: str) -> str:
    return text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cache": "1h"}, "cache="),
        ({"model": ScriptedModel("a", temperature=0)}, "temperature"),
        ({"model": "local:some/model"}, "temperature"),
        ({"tools": [pay]}, "'pay'"),
        ({"tools": [look.function]}, 'effect="read"'),
        ({"tools": [Agent(ScriptedModel("a"), name="clerk", tools=[pay])]}, "'pay'"),
        ({"tools": [unseen]}, "cannot tell"),
        ({"memory": Memory()}, "memory="),
    ],
)
def test_samples_that_must_agree_or_could_act_are_refused(options, words):
    model = ScriptedModel("a")
    with pytest.raises(ConfigError, match=words):
        asyncio.run(confident(Agent(**{"model": model, **options}), "Which?", samples=3))
    assert model.requests == []


def test_two_models_may_vote_at_temperature_zero():
    assert decide([ScriptedModel("a", name=name, temperature=0) for name in ("one", "two")])


@pytest.mark.parametrize(("voters", "quorum"), [(1, None), (3, 1), (3, 4), (3, 0.6)])
def test_a_vote_that_cannot_mean_anything_is_refused(voters, quorum):
    with pytest.raises(ConfigError):
        decide(saying(*"a" * voters), quorum=quorum)


@pytest.mark.parametrize(
    ("script", "options", "status"),
    [
        ("aaa", {"samples": 3}, "done"),
        ("aba", {"samples": 3}, "handed_off"),
        ("baa", {"samples": 3, "quorum": 2}, "done"),
        ("aa", {"samples": 2, "check": lambda answer: answer == "b"}, "handed_off"),
        ("a", {"check": lambda answer: answer == "a"}, "done"),
        ("", {"check": lambda answer: True}, "handed_off"),
    ],
)
def test_the_confidence_gate_hands_off(script, options, status):
    agent = Agent(ScriptedModel(list(script)))

    @workflow
    async def flow(text: str):
        return await confident(agent, text, **options)

    run = flow.run("Which?")
    assert run.status == status and (run.text == "a" if status == "done" else "not certain" in run.reason)


def test_one_answer_or_a_score_is_no_ground_for_confidence():
    agent = Agent(ScriptedModel(lambda _: "a"))
    with pytest.raises(ConfigError, match="samples=3"):
        asyncio.run(confident(agent, "Which?"))
    with pytest.raises(TypeError, match=r"0\.1"):
        asyncio.run(confident(agent, "Which?", check=lambda _: 0.1))
    with pytest.raises(HandOff, match="No such order"):
        asyncio.run(confident(agent, "Which?", check=lambda _: "No such order"))


@pytest.mark.parametrize(
    ("script", "value", "passed"),
    [
        (["7 cracks", "[]"], "7 cracks", True),
        (["9 cracks", '["It is 7"]', "7 cracks", "[]"], "7 cracks", True),
        (["9 cracks", '["It is 7"]', "8 cracks", '["Still 7"]'], "8 cracks", False),
        (["9 cracks", "no list", "no list"], "9 cracks", False),
    ],
)
def test_a_self_check_regenerates_once_at_most(script, value, passed):
    model = ScriptedModel([*script, "never asked for"])
    verdict = asyncio.run(self_check(Agent(model), "Count.", "The count is right."))
    assert (verdict.value, verdict.passed, len(model.requests)) == (value, passed, len(script))


def test_the_reviewer_sees_the_results_and_the_second_try_sees_the_faults_and_the_picture():
    model = ScriptedModel([call("look", n=1), "9 cracks", "7 cracks"])
    reviewer, photo = ScriptedModel(['["Miscounted"]', "[]"]), Image(b"photo", "image/png", 8, 8)
    assert asyncio.run(self_check(Agent(model, tools=[look]), ["Count.", photo], "Be exact.", reviewer=reviewer))
    assert all(each in str(reviewer.requests[0]) for each in ("Be exact.", "has 7 cracks", "9 cracks", "image/png"))
    assert all(each in str(model.requests[-1]) for each in ("Count.", "9 cracks", "Miscounted", "image/png"))


def test_a_checks_verdict_is_recorded_and_one_that_raised_is_asked_again():
    model, verdicts = ScriptedModel(["draft", "final"]), [OSError("disk"), ValueError("Too short"), None]

    async def check(answer):
        if error := verdicts.pop(0):
            raise error

    @workflow
    async def flow(text: str):
        verdict = await self_check(Agent(model), text, check)
        await ask("Send?")
        return [verdict.value, verdict.passed]

    with pytest.raises(RunFailed, match="disk"):
        flow.run("Write.", id="a")
    flow.resume("a").pending[0].answer("yes")
    assert flow.resume("a").output == ["final", True] and len(model.requests) == 2


def test_an_agent_that_writes_is_not_run_twice():
    with pytest.raises(ConfigError, match="'pay'"):
        asyncio.run(self_check(Agent(ScriptedModel([]), tools=[pay]), "Pay.", "Be right."))
