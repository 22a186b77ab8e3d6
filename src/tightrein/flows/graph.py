"""`Graph`: a workflow whose shape is data, so that it can be checked and drawn."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import msgspec

from ..agent.runnable import Runnable
from ..errors import ConfigError, Diverged, StepFailed, TightreinError
from ..gate.attempt import Attempt
from ..gate.budget import Budget
from ..gate.frames import Frame, diverged
from ..images import Content
from ..journal.entries import Invocation, Reopened, ToolIntent, ToolResult
from ..journal.store import Location
from ..jsontext import to_text
from ..masking import describe
from ..tools.declare import declared_within, is_async, tool
from . import graph_patches as patches
from .graph_edges import END, Branch, mermaid, mistakes
from .graph_state import StateType
from .steps import frame_for, step
from .workflow import Workflow

S = TypeVar("S")
Node: TypeAlias = Callable[..., object] | Workflow[Any, Any]

_STEPS = 100
_TURN_SECONDS = 0.002


class Graph(Workflow[S | Mapping[str, Any] | str, S]):
    """Named nodes over a typed state. It is run, resumed and nested as any workflow, and its output is the last state.

        Graph(Draft, [write, judge], start="write", edges={
            "write": "judge",
            "judge": Branch(lambda draft: draft.score >= 8, {True: END, False: "write"}),
        })

    A node takes the state, and returns a new one, a dict of changes or None. One that was cut short is entered again,
    as a workflow's body is, so its effects belong in steps. A node can also be a declared tool or a workflow.

    Args:
        state: A pydantic model, a dataclass or a TypedDict.
        nodes: Functions by name, or a list of those that go by their own.
        edges: For each node the next one's name, `END` or a `Branch`.
        fallback: The node that follows when a `Branch` chooses none of its targets.
        budget: Its `steps` counts nodes. The default is 100, or the number of nodes if that is more.
    """

    def __init__(
        self,
        state: type[S],
        nodes: Mapping[str, Node] | Iterable[Node],
        edges: Mapping[str, str | Branch[S]],
        *,
        start: str | None = None,
        fallback: str | None = None,
        name: str = "graph",
        description: str | None = None,
        budget: Budget | None = None,
        journal: Location = None,
    ) -> None:
        self._state = StateType(state, f"The state of the graph {name!r}")
        named = list(nodes.items()) if isinstance(nodes, Mapping) else [(_name(node), node) for node in nodes]
        self.state, self.nodes, self.edges = state, MappingProxyType(dict(named)), MappingProxyType(dict(edges))
        found = [mistake for key, node in named if (mistake := self._mistake(key, node))]
        if found := found or mistakes(self.nodes, self.edges, start, fallback):
            raise ConfigError("\n- ".join([f"The graph {name!r} cannot be built:", *found]))
        self.start, self.fallback = str(start), fallback
        self._bodies = {key: self._body(node) for key, node in named}

        async def walk(_: Any) -> Any:
            return await self._walk(frame_for("A graph"))

        walk.__annotations__ = {"_": state, "return": state}
        if isinstance(budget, Budget | None):
            budget = (budget or Budget()).over(Budget(steps=max(_STEPS, len(named))))
        super().__init__(walk, name=name, description=description, budget=budget, journal=journal)
        self._built = True

    def __setattr__(self, name: str, value: object) -> None:
        if "_built" in vars(self):
            raise AttributeError(f"A graph is checked when it is built, so its {name} cannot be set. Build another.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Graph({self.name!r})"

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart. Conditional edges are dotted."""
        return mermaid(self.nodes, self.edges, self.start, self.fallback)

    def _content(self, input: object) -> Content:
        try:
            return Content(self._state.first(input))
        except ValueError as error:
            raise ConfigError(f"The input does not fit the graph {self.name!r}: {error}") from None

    async def _walk(self, frame: Frame) -> Any:
        """A node's intent is the record of the transition to it, and shares a commit with the result before it."""
        gate, typed = frame.gate, self._state
        visits = list(gate.record.under.get("", ()))
        done = [visit.result.text for visit in visits if visit.result and visit.result.outcome == "ok"]
        call = visits[-1].call if visits else None
        if call and (call.effect != "node" or call.tool not in self.nodes):
            raise Diverged(
                f"Run {gate.row.id!r} is at {call.tool!r}, which is no node now. Resume with the earlier code."
            )
        text, count = typed.replayed(gate.record.started.input, done), len(done)
        try:
            state, was = typed.load(text), patches.parts(text)
        except ValueError as error:
            raise Diverged(f"The recorded state of run {gate.row.id!r} no longer fits its type: {error}") from None
        if count == len(visits):
            call = self._after(call.tool, state) if call else _visit(self.start)
        elif visits[-1].result:
            gate.append(Reopened(visits[-1].step))
        turn = 0.0
        while call:
            if count >= gate.limits.steps:
                frame.starved = "steps"
                break
            count += 1
            key = f"{call.tool.replace('/', '_')[:64]}-{count}"
            gate.check()
            gate.append(ToolIntent(key, call))
            if not gate.commit_here():
                await gate.commit(synced=False)
            elif time.monotonic() > turn:  # nodes that never wait must not keep the event loop to themselves
                await asyncio.sleep(0)
                turn = time.monotonic() + _TURN_SECONDS
            gate.check()
            try:
                returned = await _enter(frame, key, call.tool, self._bodies[call.tool], state)
                if frame.starved:  # it has half an answer, and is entered again once there is more budget
                    return typed.load(text)
                try:
                    state = typed.load(text := typed.after(state, returned))
                except ValueError as error:
                    raise StepFailed(f"What the node {call.tool!r} returned does not fit the state. {error}") from None
            except Exception as error:
                gate.append(ToolResult(key, describe(error), "failed"))
                if isinstance(error, TightreinError | ExceptionGroup):
                    raise
                raise StepFailed(f"The node {call.tool!r} failed. {describe(error)}") from error
            patch = patches.between(was, was := patches.parts(text))
            gate.append(ToolResult(key, msgspec.json.encode(patch).decode()))
            call = self._after(call.tool, state)
        return state

    def _after(self, source: str, state: Any) -> Invocation | None:
        target = edge = self.edges[source]
        if isinstance(edge, Branch):
            try:
                choice = edge.choose(state)
            except TightreinError:
                raise
            except Exception as error:
                raise StepFailed(f"The edge from {source!r} failed. {describe(error)}") from error
            target = edge.target(choice) or ""
            if not target and self.fallback:
                return _visit(self.fallback, instead_of=to_text(choice)[:200])
            if not target:
                raise StepFailed(
                    f"The edge from {source!r} chose {choice!r:.200}, which is none of {list(edge.targets)}. "
                    "Pass fallback= to name the node that takes such a case."
                )
        return None if target == END else _visit(str(target))

    def _body(self, node: Node) -> Callable[[Any], Awaitable[object]]:
        if isinstance(node, Workflow):
            return partial(step, node)
        if not declared_within(node):
            return node if is_async(node) else partial(_on_a_thread, node)  # type: ignore[return-value]
        declared = tool(node)
        if not (wanted := declared.parameters.spec.parameters["properties"].keys()) <= self._state.names:
            return partial(step, declared)
        return lambda state: step(declared, **{k: v for k, v in self._state.fields(state).items() if k in wanted})

    def _mistake(self, name: str, node: Node) -> str:
        if not isinstance(name, str) or not name.strip() or name in (END, "<lambda>") or name != to_text(name):
            return f"{name!r:.80} cannot name a node. Give nodes as a dict, by name."
        if self.nodes[name] is not node:
            return f"Two nodes are named {name!r}. Give nodes as a dict, by name."
        if isinstance(node, Workflow):
            return ""
        if isinstance(node, Runnable) or not callable(node):
            return f"The node {name!r} is {node!r:.80}. Give a function of the state, which may run an agent."
        if declared_within(node):
            wanted = tool(node).parameters.spec.parameters["properties"].keys()
            fits = len(wanted) == 1 or wanted <= self._state.names
            return "" if fits else f"The tool {name!r} must take the state, or fields of it by name."
        try:
            inspect.signature(node).bind(None)
        except TypeError:
            return f"The node {name!r} must take one argument, the state. this_call() gives the run's deps."
        return ""


async def _enter(outer: Frame, key: str, name: str, body: Callable[[Any], Awaitable[object]], state: object) -> object:
    frame = outer.enter(key, f"the node {name!r}")
    try:
        returned = await body(state)
    finally:
        frame.close()
        outer.starved = frame.starved
        if outer.ending:  # whatever the node made of being unwound
            raise asyncio.CancelledError
    if f"{key}/" in outer.gate.record.under and not frame.starved and (left := frame.left_waiting()) and left.call:
        raise diverged(outer.gate, left.call, f"The node {name!r} ends without it.")
    return returned


async def _on_a_thread(function: Callable[[Any], object], state: object) -> object:
    value, error = await Attempt(partial(function, state), False).wait()
    if error is not None:
        raise error
    return value


def _visit(name: str, **arguments: str) -> Invocation:
    return Invocation(name, arguments, "", "node", 0)


def _name(node: object) -> str:
    return getattr(node, "name", None) or getattr(getattr(node, "func", node), "__name__", "")
