"""A graph's nodes: what can be one, and how each kind is called."""

import asyncio
import contextlib
import contextvars
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from ..agent.runnable import Runnable
from ..gate.attempt import Finish
from ..gate.frames import Frame, diverged
from ..jsontext import to_text
from ..tools.declare import declared_within, is_async, tool
from .graph_edges import END
from .graph_state import StateType
from .steps import step
from .workflow import Workflow

Node: TypeAlias = Callable[..., object] | Workflow[Any, Any]
Body: TypeAlias = Callable[[Any], Any]


def name_of(node: object) -> str:
    return getattr(node, "name", None) or getattr(getattr(node, "func", node), "__name__", "")


def mistake(name: str, node: Node, typed: StateType) -> str:
    if not isinstance(name, str) or not name.strip() or name in (END, "<lambda>") or name != to_text(name):
        return f"{name!r:.80} cannot name a node. Give nodes as a dict, by name."
    if isinstance(node, Workflow):
        return ""
    if isinstance(node, Runnable) or not callable(node):
        return f"The node {name!r} is {node!r:.80}. Give a function of the state, which may run an agent."
    if declared_within(node):
        wanted = tool(node).parameters.spec.parameters["properties"].keys()
        fits = len(wanted) == 1 or wanted <= typed.names
        return "" if fits else f"The tool {name!r} must take the state, or fields of it by name."
    try:
        inspect.signature(node).bind(None)
    except TypeError:
        return f"The node {name!r} must take one argument, the state. this_call() gives the run's deps."
    return ""


def body_of(node: Node, typed: StateType) -> tuple[Body, bool]:
    """A function of the state, and whether it is async. A tool or a workflow is a step inside its node."""
    if isinstance(node, Workflow):
        return partial(step, node), True
    if not declared_within(node):
        return node, is_async(node)
    declared = tool(node)
    if not (wanted := declared.parameters.spec.parameters["properties"].keys()) <= typed.names:
        return partial(step, declared), True
    return lambda state: step(declared, **{k: v for k, v in typed.fields(state).items() if k in wanted}), True


async def enter(outer: Frame, key: str, name: str, body: Callable[[Any], Awaitable[object]], state: object) -> object:
    """Each node has a frame of its own, so that a resume replays the steps of the last one alone."""
    frame = outer.enter(key, f"the node {name!r}")
    try:
        returned = await body(state)
    finally:
        frame.close()
        outer.starved = frame.starved
        if outer.ending:  # whatever the node made of being unwound
            raise asyncio.CancelledError
    if frame.prefix in outer.gate.record.under and not frame.starved and (left := frame.left_waiting()) and left.call:
        raise diverged(outer.gate, left.call, f"The node {name!r} ends without it.")
    return returned


class Worker:
    """One daemon thread for all the sync nodes of a run: starting one costs more than the rest of a step."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], asyncio.Future[Finish]] | None] | None = None

    async def call(self, function: Body, state: object) -> object:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[self._jobs.get], name="tightrein-nodes", daemon=True).start()
        done: asyncio.Future[Finish] = asyncio.get_running_loop().create_future()
        self._jobs.put((partial(contextvars.copy_context().run, function, state), done))
        value, error = await done
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value  # from a lambda around an async function

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)


def _serve(take: Callable[[], Any]) -> None:
    for job, done in iter(take, None):
        try:
            finish = Finish(job())
        except BaseException as error:
            finish = Finish(error=error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            done.get_loop().call_soon_threadsafe(_settle, done, finish)


def _settle(done: "asyncio.Future[Finish]", finish: Finish) -> None:
    if not done.done():
        done.set_result(finish)
