"""`start`: a run that another begins, and that then has a life of its own."""

import asyncio
import contextlib
from collections.abc import Coroutine
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..agent.runnable import Runnable
from ..errors import RunFailed, RunNotFound, ToolError
from ..gate.claims import Claim
from ..gate.run import load_run
from ..journal import queue
from ..tools.declare import tool
from .steps import frame_for, noting, step

In = TypeVar("In")


def start(runnable: Runnable[In, Any], input: In, *, id: str) -> Coroutine[Any, Any, bool]:
    """Begins a root run in this run's journal and scope, and returns once it has parked or ended. Await it.

    It is no child: it has its own budget, and is decided, resumed and cancelled alone. If the id is taken, that run
    keeps its input and is taken up where it was cut off, and the result is False.
    """

    async def begun() -> bool:
        claim = runnable._claim(input, id, None, None, None, None)
        return str(await step(_begin, runnable.name, id, _Order(runnable, claim))) != "known"

    return noting(begun, "start()")


class _Order:
    """Opaque to the journal, since the new run records its own input."""

    def __init__(self, runnable: Runnable[Any, Any], claim: Claim) -> None:
        self.runnable, self.claim = runnable, claim


@tool(effect="idempotent", name="start", timeout=86_400)
async def _begin(agent: str, id: str, order: Any) -> str:
    """Starts a run of its own."""
    gate = frame_for("start()").gate
    store, root = gate.store, gate.line[-1]
    source = root.record.started.target.rpartition(":")[0]
    claim = replace(order.claim, scope=root.row.scope, target=source and f"{source}:{agent}")
    if await store.commits.submit(partial(store.was_pruned, scope=claim.scope, id=id)):
        return "known"
    with contextlib.suppress(RunNotFound):
        known = await load_run(store, claim.scope, id)
        if known.agent != agent:
            raise ToolError(f"Run {id!r} belongs to {known.agent}. Use a new id.")
        claim = replace(claim, input=None)
    try:
        run = await asyncio.create_task(order.runnable._driver.advance(store, claim), context=Context())
    except RunFailed as failure:
        raise ToolError(f"Run {id!r} failed: {failure}") from None
    if root.row.served:  # so that a decision sends it back to the workers
        await store.commits.submit(partial(queue.adopt, key=run._row.key))
    return "known" if claim.input is None else "started"
