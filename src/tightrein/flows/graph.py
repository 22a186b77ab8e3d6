"""`Graph`: a workflow whose shape is data, so that it can be checked and drawn."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec

from ..errors import Block, ConfigError, Diverged, HandOff, StepFailed, TightreinError
from ..gate.budget import Budget
from ..gate.frames import Frame
from ..gate.gate import Gate, Halt
from ..gate.rates import Rate
from ..images import Content
from ..journal.entries import Invocation, Reopened, ToolIntent, ToolResult
from ..journal.store import Location
from ..jsontext import to_text
from ..masking import describe
from . import graph_patches as patches
from .graph_edges import END, Branch, mermaid, mistakes
from .graph_nodes import Node, Worker, body_of, enter, mistake, name_of
from .graph_state import StateType
from .steps import frame_for
from .workflow import Workflow

S = TypeVar("S")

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
        rate: Rate | None = None,
        journal: Location = None,
    ) -> None:
        self._state = StateType(state, f"The state of the graph {name!r}")
        named = list(nodes.items()) if isinstance(nodes, Mapping) else [(name_of(node), node) for node in nodes]
        self.state, self.nodes, self.edges = state, MappingProxyType(dict(named)), MappingProxyType(dict(edges))
        found = [wrong for key, node in named if (wrong := mistake(key, node, self._state))]
        twice = (key for key, times in Counter(key for key, _ in named).items() if times > 1)
        found += [f"Two nodes are named {key!r}. Give nodes as a dict, by name." for key in twice]
        if found := found or mistakes(self.nodes, self.edges, start, fallback):
            raise ConfigError("\n- ".join([f"The graph {name!r} cannot be built:", *found]))
        self.start, self.fallback = str(start), fallback
        self._bodies = {key: body_of(node, self._state) for key, node in named}

        async def walk(_: Any) -> Any:
            with closing(Worker()) as worker:
                frame = frame_for("A graph")
                try:
                    return await self._walk(frame, worker)
                except Halt as halt:
                    frame.end(halt)
                    await asyncio.sleep(0)  # where it is unwound

        walk.__annotations__ = {"_": state, "return": state}
        if isinstance(budget, Budget | None):
            budget = (budget or Budget()).over(Budget(steps=max(_STEPS, len(named))))
        super().__init__(walk, name=name, description=description, budget=budget, rate=rate, journal=journal)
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

    @property
    def _usual_input(self) -> object:
        return None if self._state._required else "{}"

    def _content(self, input: object) -> Content:
        try:
            return Content(self._state.first(input))
        except ValueError as error:
            raise ConfigError(f"The input does not fit the graph {self.name!r}: {error}") from None

    async def _walk(self, frame: Frame, worker: Worker) -> Any:
        """A node's intent is the record of the transition to it, and shares a commit with the result before it."""
        gate, turn = frame.gate, 0.0
        call, count, state, parts = self._place(gate)
        while call:
            if count >= gate.limits.steps:
                frame.starved = "steps"
                break
            count, name = count + 1, call.tool
            key = f"{name.replace('/', '_')[:64]}-{count}"
            gate.check()
            gate.append(ToolIntent(key, call))
            if not gate.commit_here():
                await gate.commit(synced=False)
            elif time.monotonic() > turn:  # nodes that never wait must not keep the event loop to themselves
                await asyncio.sleep(0)
                turn = time.monotonic() + _TURN_SECONDS
            gate.check()
            body, is_async = self._bodies[name]
            try:
                returned = await enter(frame, key, name, body if is_async else partial(worker.call, body), state)
                if frame.starved:  # it has half an answer, and is entered again once there is more budget
                    return None
                try:
                    was, (state, parts) = parts, self._state.after(state, returned)
                except ValueError as error:
                    raise StepFailed(f"What the node {name!r} returned does not fit the state. {error}") from None
            except Exception as error:
                gate.append(
                    ToolResult(key, describe(error), "error" if isinstance(error, HandOff | Block) else "failed")
                )
                if isinstance(error, TightreinError | ExceptionGroup):
                    raise
                raise StepFailed(f"The node {name!r} failed. {describe(error)}") from error
            gate.append(ToolResult(key, msgspec.json.encode(patches.between(was, parts)).decode()))
            call = self._after(name, state)
        return state

    def _place(self, gate: Gate) -> tuple[Invocation | None, int, Any, patches.Parts]:
        """The node to enter, the number that have finished, and the state that they left."""
        visits, id = gate.record.under.get("", []), gate.row.id
        done = [visit.result.text for visit in visits if visit.result and visit.result.outcome == "ok"]
        call = visits[-1].call if visits else None
        if call and (call.effect != "node" or call.tool not in self.nodes):
            raise Diverged(f"Run {id!r} is at {call.tool!r}, which is no node now. Resume with the earlier code.")
        text = patches.replay(gate.record.started.input, done)
        try:
            state = self._state.load(text)
        except ValueError as error:
            raise Diverged(f"The recorded state of run {id!r} no longer fits its type: {error}") from None
        if len(done) == len(visits):
            call = self._after(call.tool, state) if call else _visit(self.start)
        elif visits[-1].result:
            gate.append(Reopened(visits[-1].step))
        return call, len(done), state, patches.parts(text)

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


def _visit(name: str, **arguments: str) -> Invocation:
    return Invocation(name, arguments, "", "node", 0)
