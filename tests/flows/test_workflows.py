import asyncio
import uuid
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tightrein import Call, ConfigError, Diverged, RunFailed, StepFailed, ToolError, ask, sleep, step, tool, workflow


class Order(BaseModel):
    id: str
    amount: Decimal
    day: date


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(effect="write", approve=lambda amount: amount >= 200)
    def refund(order_id: str, amount: Decimal) -> str:
        """Pay an order back."""
        paid.append((order_id, amount))
        return f"paid {order_id}"

    return refund


def test_a_resume_reruns_the_body_but_no_step_and_sees_the_same_types(refund, paid):
    seen = []

    def look_up(id) -> Order:
        paid.append("looked up")
        return Order(id=id, amount=Decimal("250.10"), day=date(2027, 1, 2))

    @workflow
    async def flow(id: str, call: Call) -> Order:
        seen.append((order := await step(look_up, id), await step(lambda: (1, 2)), call.scope))
        await step(refund, order.id, amount=order.amount)
        return order

    run = flow.run("A1", id="t", scope="ann")
    assert (run.status, run.pending[0].arguments) == ("waiting", {"order_id": "A1", "amount": "250.10"})
    run.pending[0].approve()
    run = flow.resume("t", scope="ann")
    assert seen == [(run.output, [1, 2], "ann")] * 2 and paid == ["looked up", ("A1", Decimal("250.10"))]
    assert [(call.tool, call.status) for call in run.calls] == [("look_up", "ok"), ("<lambda>", "ok"), ("refund", "ok")]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_parked_step_lets_its_siblings_finish(refund, paid, grouped):
    async def slowly(id, amount):
        await step(asyncio.sleep, 0.05)
        return await step(refund, id, amount)

    @workflow
    async def flow(_):
        branches = [step(refund, "A", 500), slowly("B", 1), slowly("C", 300)]
        if not grouped:
            return await asyncio.gather(*branches, return_exceptions=True)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(branch) for branch in branches]
        return [task.result() for task in tasks]

    run = flow.run(None)
    assert paid == [("B", 1)] and len(run.pending) == 2
    for pending in run.pending:
        pending.approve()
    assert flow.resume(run.id).output == ["paid A", "paid B", "paid C"] and len(paid) == 3


def test_identical_steps_of_two_branches_keep_their_own_results(refund):
    async def branch(name, seconds):
        await step(asyncio.sleep, seconds)
        return await step(refund, f"{name} {await step(uuid.uuid4)}", 200)

    @workflow
    async def flow(_):
        return await asyncio.gather(branch("slow", 0.05), branch("fast", 0))

    run = flow.run("go")
    asked = sorted(f"paid {pending.arguments['order_id']}" for pending in run.pending)
    for pending in run.pending:
        pending.approve()
    assert sorted(flow.resume(run.id).output) == asked


def test_a_write_with_other_arguments_after_a_resume_diverges(refund, paid):
    amounts = iter([1, 2])

    @workflow
    async def flow(_):
        await step(refund, "A", next(amounts))
        return await ask("Happy?", bool)

    run = flow.run("go")
    with pytest.raises(Diverged, match=r'refund\(\{"order_id":"A","amount":"1"\}\)'):
        flow.resume(run.id)
    assert paid == [("A", 1)]


def test_a_write_cannot_be_called_directly(refund, paid):
    @workflow
    async def flow(_):
        return refund("A", 1)

    with pytest.raises(RunFailed, match=r"await step\(refund"):
        flow.run("go")
    assert paid == []


def test_a_failure_that_was_caught_stands_and_one_that_ended_the_run_is_tried_again():
    calls = []

    @tool(effect="read")
    def fetch(name: str) -> str:
        """Fails the first time."""
        calls.append(name)
        if calls.count(name) == 1:
            raise ToolError("not yet")
        return name

    @workflow
    async def flow(_):
        try:
            first = await step(fetch, "a")
        except StepFailed as failure:
            first = str(failure)
        return [first, await step(fetch, "b")]

    with pytest.raises(RunFailed, match="not yet"):
        flow.run("go", id="t")
    assert flow.resume("t").output == ["not yet", "b"] and calls == ["a", "b", "b"]


def test_a_question_takes_only_an_answer_of_its_kind_and_a_timer_waits():
    @workflow
    async def flow(_):
        count = await ask("How many?", int)
        await sleep(0.01)
        await sleep("1d")
        return count

    run = flow.run("go")
    assert run.text == "How many?"
    with pytest.raises(ConfigError, match="integer"):
        run.pending[0].answer("many")
    run.pending[0].answer("3")
    first, second = flow.resume(run.id).pending, flow.resume(run.id).pending
    assert first[0].kind == "timer" and first[0].until == second[0].until
