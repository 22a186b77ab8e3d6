"""`start`: a run that another begins, and that then has a life of its own."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ..agent.runnable import Runnable
from ..errors import RunFailed, RunNotFound, ToolError
from ..gate.budget import Budget
from ..gate.claims import Claim
from ..gate.gate import Halt
from ..gate.run import Run, load_run, read_run
from ..journal import queue
from ..tools.declare import tool
from .steps import frame_for, noting, step

In = TypeVar("In")

# Its spending would be outside its starter's budget, so a loop of starts would have no ceiling.
_NOTHING = Budget(tokens=0)
runnables: WeakValueDictionary[str, Runnable[Any, Any]] = WeakValueDictionary()  # for a terminal to go on with


def start(runnable: Runnable[In, Any], input: In, *, id: str) -> Coroutine[Any, Any, bool]:
    """Begins a root run in this run's journal and scope, and returns once it has parked or ended. Await it.

    It is no child: it is decided, resumed and cancelled alone, and calls no model unless it is resumed with a budget.
    If the id is taken, that run keeps its input and is taken up where it was cut off, and the result is False.
    """

    async def begun() -> bool:
        runnables[runnable.name] = runnable
        claim = runnable._claim(input, id, None, None, None, None)
        return str(await step(_begin, runnable.name, id, _Order(runnable, claim))) != "known"

    return noting(begun, "start()")


def left_waiting(run: Run[Any]) -> Iterator[Run[Any]]:
    """The runs that it or its children started, and that now wait."""
    calls = (state.call for record in run._record.family() for state in record.calls.values())
    given = (call.arguments for call in calls if call and call.tool == _begin.name)
    for id in dict.fromkeys(each["id"] for each in given if each.keys() == {"agent", "id", "order"}):
        with contextlib.suppress(RunNotFound):
            if (started := read_run(run._store, run._row.scope, id)).status == "waiting":
                yield started


class _Order:
    """Opaque to the journal, since the new run records its own input."""

    def __init__(self, runnable: Runnable[Any, Any], claim: Claim) -> None:
        self.runnable, self.claim = runnable, claim


@tool(effect="idempotent", name="start", timeout=86_400)
async def _begin(agent: str, id: str, order: Any) -> str:
    """Starts a run of its own."""
    gate = (frame := frame_for("start()")).gate
    store, root = gate.store, gate.line[-1]
    if id == root.row.id:
        raise ToolError(f"Run {id!r} would wait for ever for itself. Use a new id.")
    source = root.record.started.target.rpartition(":")[0]
    claim = replace(order.claim, scope=root.row.scope, target=source and f"{source}:{agent}")
    claim, new = replace(claim, budget=_NOTHING, default_cost=True), True
    if await store.commits.submit(partial(store.was_pruned, scope=claim.scope, id=id)):
        return "known"
    with contextlib.suppress(RunNotFound):
        known = await load_run(store, claim.scope, id)
        if known.agent != agent:
            raise ToolError(f"Run {id!r} belongs to {known.agent}. Use a new id.")
        # An earlier try of this very step may have begun it.
        new = known.input == claim.input and len(gate.record.calls[frame.prefix.removesuffix("/")].intents) > 1
        claim = replace(claim, input=None, budget=None)
    try:
        work = asyncio.create_task(order.runnable._driver.advance(store, claim), context=Context())
        run = await gate.within(None, work)
    except Halt as halt:
        frame.end(halt)  # with no result, so that a resume takes the run up
        raise
    except RunFailed as failure:
        raise ToolError(f"Run {id!r} failed: {failure}") from None
    if (run.status, run.reason) == ("stopped", "tokens"):
        raise ToolError(
            f"Run {id!r} has no tokens for its model call. Make the call before start(), or resume it with a budget."
        )
    if root.row.served:  # so that a decision sends it back to the workers
        await store.commits.submit(partial(queue.adopt, key=run._row.key))
    return "started" if new else "known"
