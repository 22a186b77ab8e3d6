import asyncio
import math
import time
from fractions import Fraction

import pytest
from loopback import calls, says

from tightrein import Agent, Budget, Money, Price, RunConflict, tool, workflow
from tightrein.testing import ScriptedModel, call


@tool(effect="read")
async def page(n: int) -> str:
    """One page."""
    return f"{n} {'x' * 2000}"


def endless(request):
    return calls("page", n=time.monotonic_ns()) if "tools" in request else "So far."


def bill(server, input, output):
    return sum(Fraction(u["prompt_tokens"] * input + u["completion_tokens"] * output, 10**6) for u in server.billed)


def test_fifty_endless_children_use_most_of_one_ceiling_and_no_more(serve):
    server = serve(endless)
    server.socket.listen(128)
    child = Agent(server.model(price=Price(3, 15)), tools=[page], budget=Budget(steps=math.inf))

    @workflow(budget=Budget(cost="$0.50"))
    async def flow(_):
        return [run.status for run in await asyncio.gather(*(child.arun(f"Read {n}.") for n in range(50)))]

    run = flow.run("go")
    assert (run.status, run.reason, len(run.children)) == ("stopped", "cost", 50)
    assert 0.35 <= bill(server, 3, 15) == Fraction(run.cost.amount) <= 0.5
    run = flow.resume(run.id, budget=Budget(cost="$0.80"))
    assert 0.65 <= bill(server, 3, 15) == Fraction(flow.get(run.id).cost.amount) <= 0.8


def test_worst_case_holds_do_not_block_affordable_work(serve):
    """Each reserves $1 of a shared $5, and costs a cent."""
    flying, most = [], []

    def reply(request):
        flying.append(request["max_tokens"])
        most.append(sum(flying))
        time.sleep(0.02)
        flying.pop()
        return says("ok", usage=(1, 10))

    server = serve(reply)
    child = Agent(server.model(price=Price(0, 1000), max_tokens=1000))

    @workflow(budget=Budget(cost=5))
    async def flow(_):
        return [run.output for run in await asyncio.gather(*(child.arun(f"Task {n}") for n in range(20)))]

    run = flow.run("go")
    assert run.output == ["ok"] * 20 and run.cost == Money("$0.20")
    assert {request["max_tokens"] for request in server.requests} == {1000} and 1000 < max(most) <= 5000


@pytest.mark.parametrize("how", ["listed", "async tool", "sync tool"])
def test_a_child_keeps_to_its_parents_ceiling(serve, how):
    server = serve(
        lambda r: calls("helper", input="Read.") if '"helper"' in str(r.get("tools")).replace("'", '"') else endless(r)
    )
    model = server.model(price=Price(3, 15))
    child = Agent(model, name="helper", tools=[page], budget=Budget(cost=1, steps=math.inf))

    async def awaited(input: str):
        return (await child.arun(input)).text

    def blocking(input: str):
        return child.run(input).text

    helper = child if how == "listed" else tool(awaited if how == "async tool" else blocking, name="helper")
    run = Agent(model, tools=[helper], budget=Budget(cost="$0.10")).run("Delegate.")
    assert (run.status, run.reason, run.text) == ("stopped", "cost", "So far.")
    assert 0.05 < bill(server, 3, 15) == Fraction(run.cost.amount) <= 0.1


def test_a_childs_approval_is_the_roots_and_two_children_send_one_text():
    sent = []

    @tool(effect="write")
    def text(to: str) -> str:
        """Send a text."""
        sent.append(to)
        return "sent"

    def worker(request):
        return "done" if request["messages"][-1]["role"] == "tool" else call("text", to="Ann")

    child = Agent(ScriptedModel(worker), name="worker", tools=[text])
    lead = Agent(ScriptedModel([call("worker", input="a"), call("worker", input="b"), "ok"]), tools=[child])
    run = lead.run("go")
    assert (run.status, [pending.tool for pending in run.pending]) == ("waiting", ["text"])
    with pytest.raises(RunConflict, match="root"):
        child.resume(run.children[0].id)
    lead.get(run.id).pending[0].approve()
    assert lead.resume(run.id).output == "ok" and sent == ["Ann"]
