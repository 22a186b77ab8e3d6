import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from tightrein import END, Agent, Budget, Graph, Memory, Price, Run, RunFailed, ask, sleep, step, tool, workflow
from tightrein.insight.dry import Dry, dry_run
from tightrein.testing import ScriptedModel, call

ran: list[str] = []


@pytest.fixture(autouse=True)
def nothing_has_run() -> None:
    ran.clear()


@tool(effect="write")
def pay(order: str) -> str:
    ran.append("pay")
    return "paid"


@tool(effect="idempotent")
def put(order: str) -> None:
    ran.append("put")


def plain(order: str) -> None:
    ran.append("plain")


@tool(effect="read", fallback=plain, cache="1h")
def look(order: str) -> str:
    ran.append("look")
    raise ValueError("down")


class LetsAllRun(Dry):
    async def result(self, *_: object) -> None:
        return None


@pytest.mark.parametrize(
    ("stand_in", "reads", "status"), [(Dry(), 1, "ok"), (Dry(reads=False), 0, "ok"), (LetsAllRun(), 1, "error")]
)
def test_only_a_read_runs_whatever_the_stand_in_says(stand_in: Dry, reads: int, status: str) -> None:
    script: list[Any] = [[call(name, order="A") for name in ("pay", "put", "plain", "look")], "Sorted."]
    clerk = Agent(ScriptedModel(script), name="clerk", tools=[pay, put, plain, look])
    with dry_run(stand_in):
        run = Agent(ScriptedModel([call("clerk", input="go"), "Done."]), tools=[clerk]).run("go")
        Memory().add("city", "Chengdu", scope="u1")
    assert (run.status, run.calls[0].result, ran) == ("done", "Sorted.", ["look"] * reads)
    assert [each.status for each in run.children[0].calls[:3]] == [status] * 3
    assert not Path(".tightrein").exists()


def test_a_workflow_gets_its_results_and_decisions_and_does_not_park() -> None:
    @workflow
    async def flow(order: str) -> list[Any]:
        await sleep("3d")
        return [await step(pay, order), await step(plain, order), await step(look, order), await ask("How many?", int)]

    with dry_run(Dry({"look": lambda call: call.arguments["order"]}, answer=3)):
        assert flow.run("7").output == ["Done.", None, "7", 3]
    with dry_run(Dry(approve=False)), pytest.raises(RunFailed, match="rejected"):
        flow.run("7")
    assert not ran


@dataclass
class State:
    order: str


inner = Agent(ScriptedModel(lambda _: call("put", order="A")), tools=[put])


@pytest.mark.parametrize(
    "node",
    [
        lambda state: put(state.order),
        lambda state: asyncio.to_thread(put, state.order),
        lambda state: ThreadPoolExecutor().submit(pay, state.order).result(),
        lambda state: ThreadPoolExecutor().submit(inner.run, state.order).result(),
    ],
)
def test_a_direct_call_is_refused_from_any_thread(node: Any) -> None:
    with dry_run(Dry()), pytest.raises(RunFailed, match="dry run"):
        Graph(State, {"tool": put, "node": node}, {"tool": "node", "node": END}, start="tool").run(State("A"))
    assert not ran
    assert pay("A") == "paid"


def test_dry_runs_share_a_budget_but_not_their_writes() -> None:
    model = ScriptedModel(
        lambda request: "ok" if len(request["messages"]) > 2 else call("pay", order="A"), price=Price(1, 1)
    )
    agent, runs = Agent(model, tools=[pay]), list[Run[str]]()

    @workflow(budget=Budget(cost=1))
    async def cases(_: str) -> None:
        for number in range(2):
            with dry_run(Dry({"pay": f"receipt {number}"})):
                runs.append(await agent.arun("pay"))

    with dry_run(Dry()):
        total = cases.run("go").cost
    assert [run.calls[0].result for run in runs] == ["receipt 0", "receipt 1"]
    assert total
    assert float(total) == pytest.approx(sum(float(run.cost or 0) for run in runs))
