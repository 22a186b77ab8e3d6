"""A run as users see it: a snapshot, read from its entries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, cast

import msgspec
from typing_extensions import TypeVar

from ..errors import NoOutput, RunNotFound
from ..journal.database import Connection
from ..journal.entries import Status
from ..journal.store import Row, Store, Tree
from ..jsontext import to_text
from ..messages import Reply, ToolCall
from ..money import Money, Usage
from .pending import Pending
from .record import CallState, Record, fold, total

Out = TypeVar("Out", default=str, covariant=True)


@dataclass(frozen=True)
class ToolStep:
    """A call that the model asked for.

    `status` is `ok`, `error` (nothing happened), `failed` (it ran, and raised), `rejected`, `cancelled`,
    `repeat` (answered from the journal), `waiting`, `running`, `unknown` or `skipped` (not reached).
    """

    key: str
    tool: str
    arguments: dict[str, Any]
    status: str
    result: str | None
    seconds: float
    decided_by: str | None


@dataclass(frozen=True)
class Step:
    """One model call with its retries, and the tool calls that it asked for."""

    key: str
    model: str
    answered: bool
    text: str
    calls: tuple[ToolStep, ...]
    usage: Usage
    cost: Money | None
    seconds: float
    errors: tuple[str, ...]
    note: str  # what the model was told afterwards, such as a loop warning


@dataclass(frozen=True)
class Saving:
    """A choice that was made to cut the bill. `cost` is negative if it cost more, and None if it is not known."""

    step: str
    measure: str
    reason: str
    tokens: int
    cost: Money | None


class Run(Generic[Out]):
    """The state of a run when it was returned. Running out of budget is a status here, not an exception."""

    def __init__(self, store: Store, row: Row, record: Record) -> None:
        self._store, self._row, self._record = store, row, record
        self.id = row.id
        self.agent = row.agent
        self.scope = row.scope or None
        self.session = record.imported.session if record.imported else row.session
        self.status: Status = row.status
        self.input = record.started.input
        self._parse: Callable[[str], object] | None = None
        self.said: tuple[str, ...] = (self.input,)  # for `finish`, the whole session's inputs
        self._ended = record.ended if record.ended and record.ended.status == row.status else None
        self.reason = (self._ended.reason or None) if self._ended else None

    @property
    def output(self) -> Out:
        """The answer. Raises `NoOutput`, naming the reason, unless the run is done."""
        if self.status != "done":
            why = f" (reason: {self.reason})" if self.reason else ""
            error = NoOutput(f"Run {self.id!r} is {self.status}{why}, so it has no output. See .text for what it has.")
            error.run = self
            raise error
        if self._parse is None:
            return cast(Out, self.text)
        try:
            return cast(Out, self._parse((self._ended.output or self._ended.text) if self._ended else ""))
        except ValueError as error:
            raise NoOutput(f"The answer of run {self.id!r} does not fit its output type: {error}") from None

    @property
    def text(self) -> str:
        """Never empty: the answer, the best partial one, or what is awaited."""
        if self.status == "waiting":
            return "\n".join(map(str, self.pending)) or "Decided, and waiting to be resumed."
        said = self._ended.text if self._ended else ""
        if said and (self.reason != "cap" or "\n\n" in said):  # a cap's sentence follows any partial answer
            return said
        if self.status == "stopped" and not said and (partial := self._record.partial_answer()):
            return partial
        why = f" ({self.reason})" if self.reason and self.reason != self.status else ""
        calls = [call for call in self.calls if call.status not in ("skipped", "repeat")]
        lines = [f"- {c.tool}({to_text(c.arguments)[:200]}): {c.status}. {(c.result or '')[:200]}" for c in calls]
        if len(lines) > 20:
            lines[:-20] = [f"- ({len(lines) - 20} earlier calls)"]
        done = "\n".join(["Done so far:", *map(str.rstrip, lines)]) if lines else "No tool was run."
        return f"{said or f'The run is {self.status}{why}.'} {done}"

    @property
    def usage(self) -> Usage:
        return self._total[0]

    @property
    def cost(self) -> Money | None:
        """What the model calls cost, its children's included, or None where a price is unknown."""
        return self._total[1]

    @cached_property
    def pending(self) -> list[Pending]:
        """What it and its children wait for."""
        return list(self._pending(""))

    def _pending(self, path: str) -> Iterator[Pending]:
        if self.status not in ("cancelled", "done", "handed_off"):
            for state in self._record.calls.values():
                if asked := state.undecided:
                    yield Pending(self._store, self._row, asked, path)
                elif not state.result and (child := self._record.children.get(state.step)):
                    yield from Run(self._store, *child)._pending(f"{path}{state.step}/")

    @cached_property
    def children(self) -> list["Run[Any]"]:
        return [Run(self._store, *child) for child in self._record.children.values()]

    @cached_property
    def calls(self) -> list[ToolStep]:
        """The calls that the model asked for, or the steps that the workflow took."""
        if self._record.requests:
            return [call for step in self.steps for call in step.calls]
        return [self.call(key) for key in self._record.calls]

    @property
    def path(self) -> list[str]:
        """The nodes that a graph has entered, in order."""
        calls = (state.call for state in self._record.under.get("", ()))
        return [call.tool for call in calls if call and call.effect == "node"]

    def call(self, key: str) -> ToolStep:
        turn, _, position = key.partition(".")
        if position.isdigit() and turn in self._record.requests:
            return self.step(turn).calls[int(position) - 1]
        made = self._record.calls[key].call
        return self._tool_step(key, ToolCall("", made.tool if made else key.rpartition("/")[2].rsplit("-", 2)[0], "{}"))

    @cached_property
    def steps(self) -> list[Step]:
        return [self.step(key) for key in self._record.requests]

    @property
    def savings(self) -> list[Saving]:
        saved = (each for record in self._record.family() for each in record.saved)
        return [Saving(each.step, each.measure, each.reason, each.tokens, each.cost) for each in saved]

    @cached_property
    def _total(self) -> tuple[Usage, Money | None]:
        return total(self._record.all_requests())

    def step(self, key: str) -> Step:
        requests = self._record.requests[key]
        last, told = requests[-1].result, self._record.told.get(key)
        reply = last.reply if last else None
        text, calls = (reply or Reply()).text, (reply or Reply()).calls
        return Step(
            key,
            requests[-1].intent.model,
            reply is not None,
            text,
            tuple(self._tool_step(f"{key}.{position}", call) for position, call in enumerate(calls, 1)),
            *total(requests),
            seconds=sum(request.result.at - request.intent.at for request in requests if request.result),
            errors=tuple(request.result.error for request in requests if request.result and request.result.error),
            note=told.note if told else "",
        )

    def _tool_step(self, key: str, call: ToolCall) -> ToolStep:
        state = self._record.calls.get(key) or CallState(key)
        result, asked = state.result, state.asked.get(len(state.intents))
        status: str
        if result:
            status = "repeat" if result.repeat_of else result.outcome
        elif child := self._record.children.get(key):
            status = child[0].status
        elif state.intents and any(each.undecided for each in self._inside(key)):
            status = "waiting"
        elif state.intents:
            live = not asked and self._store.is_live(self._row)
            harmless = state.intents[-1].call.effect in ("read", "node")
            status = "running" if live else "cancelled" if harmless else "unknown"
        else:
            status = "waiting" if asked and self.status != "cancelled" else "skipped"
        return ToolStep(
            key,
            call.name,
            state.call.arguments if state.call else msgspec.json.decode(call.arguments),
            status,
            result.text if result else None,
            seconds=result.at - state.intents[-1].at if result and state.intents else 0.0,
            decided_by=next((decided.by for decided in reversed(state.decided.values())), None),
        )

    def _inside(self, key: str) -> Iterator[CallState]:
        for state in self._record.under.get(f"{key}/", ()):
            child = self._record.children.get(state.step)
            yield from (each for record in child[1].family() for each in record.calls.values()) if child else [state]
            yield from self._inside(state.step)

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r}, reason={self.reason!r}, text={self.text[:80]!r})"


def fetch(store: Store, db: Connection, scope: str, id: str) -> Tree:
    row = store.find(db, scope, id)
    return store.tree(db, row) if row else []


def read_run(store: Store, scope: str, id: str) -> Run[Any]:
    """Reads a run on the calling thread."""
    found = store.database.read(lambda db: fetch(store, db, scope, id)) if store.database.exists() else None
    if not found:
        if store.database.exists() and store.database.read(lambda db: store.was_pruned(db, scope, id)):
            raise RunNotFound(f"Run {id!r} was pruned from the journal {store.path}.")
        raise store.missing(scope, id)
    return Run(store, found[0][0], fold(store, found))


async def load_run(store: Store, scope: str, id: str) -> Run[Any]:
    """Reads a run off the event loop, after all that this loop has appended."""
    found = await store.commits.submit(lambda db: fetch(store, db, scope, id)) if store.database.exists() else None
    if not found:
        raise store.missing(scope, id)
    return Run(store, found[0][0], fold(store, found))
