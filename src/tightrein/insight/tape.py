"""A recorded run in the order that it happened, and a stand-in that plays it to today's code."""

import asyncio
import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from msgspec.structs import force_setattr, replace

from ..errors import ProviderError
from ..gate.effects import ToolEffect
from ..gate.frames import Parked, Starved, current
from ..gate.gate import Gate, Halt
from ..gate.holds import REFUSED
from ..gate.model_attempt import ModelCall, fit
from ..gate.record import Request
from ..gate.run import Run
from ..gate.stand_in import StandIn, Then
from ..journal.entries import (
    RULE,
    Asked,
    Compacted,
    Decided,
    Dropped,
    Ended,
    Entry,
    Masked,
    ModelIntent,
    ModelResult,
    Opened,
    Recalled,
    Started,
    Told,
    ToolIntent,
    ToolResult,
    Waited,
)
from ..models.prompt import Prompt
from .differences import between, of_request, said
from .dry import is_own

Log: TypeAlias = list[tuple[str, Entry]]  # each with its run's id

_PATIENCE = 1.0  # seconds without progress, after which an answer no longer waits for those recorded before it
_CUTS = ("time", "interrupted", "cancelled", "rate")


@dataclass(eq=False)
class Event:
    run: str
    entry: Any
    played: bool = False
    due: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def step(self) -> str:
        return getattr(self.entry, "step", "")

    @property
    def is_cut(self) -> bool:
        """Whether the run was ended from outside, which no code can be expected to repeat."""
        return isinstance(self.entry, Ended) and self.entry.status != "handed_off" and self.entry.reason in _CUTS

    @property
    def is_owed(self) -> bool:
        return not (self.played or self.is_cut or isinstance(self.entry, Dropped | Told | ToolIntent))


def _counts(entry: Entry) -> bool:
    if isinstance(entry, Asked):
        return not entry.tries  # only the outcome of an unknown matters
    if isinstance(entry, ToolResult):
        return entry.outcome != "cancelled"
    return isinstance(entry, ModelIntent | ModelResult | Started | Dropped | Recalled | Told | Ended)


class Tape(StandIn):
    """`runs` are the recorded ones, by id. Each stretch under one owner is loaded and played in turn."""

    offline = True

    def __init__(self, runs: dict[str, Run[Any]]) -> None:
        self.diff, self._runs = "", runs
        self._ids: dict[int | None, str] = {None: ""} | {run._row.key: id for id, run in runs.items()}
        self._gates: dict[str, Gate] = {}
        attempts = (each.intent for run in runs.values() for each in run._record.all_requests())
        self._windows = {intent.model: intent.window for intent in attempts}

    def load(self, root: str, log: Log) -> None:
        self._began = log[0][1].at
        ends = [n for n, (id, entry) in enumerate(log) if id == root and isinstance(entry, Ended)]
        log = log[: ends[0] + 1] if ends else [*log, (root, Ended("failed", "interrupted"))]  # its owner died
        self._waits = {(id, entry.cause) for id, entry in log if isinstance(entry, Waited)}
        log = [(id, entry) for id, entry in log if _counts(entry) or self._began_and_was_dropped(id, entry)]
        # A child's start is a step of its parent's.
        self._events = [Event(self._parent(id, e) if isinstance(e, Started) else id, e) for id, e in log]
        self._left: defaultdict[tuple[str, str, type], deque[Event]] = defaultdict(deque)
        self._own: defaultdict[str, deque[Event]] = defaultdict(deque)
        for event in self._events:
            self._own[event.run].append(event)
            self._left[event.run, event.step, type(event.entry)].append(event)
        self._head = self._played = 0

    def finish(self, run: Run[Any]) -> None:
        if event := next((each for each in self._events if each.is_owed), None):
            # A run whose owner died just before its end has already ended here.
            now = said(run._record.ended) if run._record.ended and event is self._events[-1] else "nothing"
            if now != said(event.entry):
                self._differ(event.run, event.step, now, event)

    def started(self, id: str, started: Started) -> Started:
        parent = self._parent(id, started)
        if id not in self._runs:
            self._differ(parent, started.step, said(started))
            return started
        self._play(self._next(parent, started.step, Started))
        return replace(started, nonce=self._runs[id]._record.started.nonce)

    def saw(self, gate: Gate, entry: Entry) -> None:
        id, step = gate.row.id, getattr(entry, "step", "")
        if isinstance(entry, Opened):
            self._gates[id] = gate
            self._wind()
        elif isinstance(entry, Masked | Compacted):  # a session's turns order these by their time
            force_setattr(entry, "at", self._events[self._head].entry.at)
        if self.diff or not _counts(entry):
            return
        event, record = self._next(id, step, type(entry)), self._runs[id]._record
        if event and isinstance(entry, Ended) and entry.reason == event.entry.reason == "cap":  # no cap is set here
            parts = entry.text.rpartition("\n\n")[:2], event.entry.text.rpartition("\n\n")[2:]
            force_setattr(entry, "text", "".join(parts[0] + parts[1]))
        if not event:
            if not (gate.halted or isinstance(entry, Dropped | Told)):
                self._differ(id, step, said(entry, gate.record))
        elif isinstance(entry, Ended) and any(each.is_owed and each is not event for each in self._own[id]):
            self._differ(id, step, said(entry))
        elif not event.is_cut and said(entry, record) != said(event.entry, record):
            self._differ(id, step, said(entry, record), event)
        if isinstance(entry, ToolResult) and f"{step}/" in record.under:
            gate.record.last_begun = ""  # other calls came inside this one, so a like call after it is no repeat
        self._play(event)

    async def reply(self, gate: Gate, step: str, call: ModelCall, hold_back: bool) -> Request | str:
        assert isinstance(call, Prompt)
        id = gate.row.id
        while True:
            event = self._next(id, step, ModelIntent)
            await self._wait(gate, self._upcoming(id))  # siblings must first have spent what they had then
            cap, limit = fit(gate, call, hold_back=hold_back)[0]
            if cap and not event and (id, REFUSED + step) in self._waits:
                return "cap"
            if not cap or (step == "m" and not event):
                return limit or "cost"
            if not event or event.entry.model == RULE:
                self._stop(gate, step, f"asks {call.name}")
            # What memory held is not recorded, and the rest of that request has been compared by now.
            if step != "m" and (diff := of_request(self._runs[id], event.entry, call, 0 if limit else cap)):
                self.diff = self.diff or diff
                self._stop(gate, step, "")
            result = await self._attempt(gate, event.entry, call.digest)
            if result.reply:
                return gate.record.requests[step][-1]
            if not result.cause:  # it was cut short
                await self._wait(gate, None)
                raise Halt("time")
            again, outage = self._next(id, step, ModelIntent), result.cause == "outage"
            if not (outage and again and again.entry.opening == event.entry.opening):
                kind = next((k for k in ProviderError.__subclasses__() if k.reason == result.cause), ProviderError)
                raise kind(result.error, transient=outage, billed=True)

    async def _attempt(self, gate: Gate, intent: ModelIntent, digest: int) -> ModelResult:
        gate.append(replace(intent, at=time.time()))
        gate.flights.intents[gate] = intent
        try:
            await self._wait(gate, event := self._next(gate.row.id, intent.step, ModelResult))
        finally:
            gate.flights.land(gate)
        if not event:
            raise Halt("interrupted")
        result: ModelResult = replace(event.entry, at=time.time(), digest=digest)  # an export may have been masked
        gate.append(result)
        return result

    async def refusal(self, gate: Gate, step: str, effect: ToolEffect) -> str:
        """`require=` looks at the world, which has moved on."""
        if not effect.require:
            return ""
        self._pass_over(gate, step)
        state = self._runs[gate.row.id]._record.calls.get(step)
        if state and (state.intents or state.asked or (state.result and state.result.cached)):
            return ""
        return state.result.text if state and state.result else "It is not in the recording."

    async def result(self, gate: Gate, step: str, effect: ToolEffect) -> ToolResult | None:
        gate.check()
        while begun := self._next(gate.row.id, step, ToolIntent):
            self._play(begun)
        if is_own(effect):
            return None
        record = self._runs[gate.row.id]._record
        self._pass_over(gate, step)
        if event := self._next(gate.row.id, step, ToolResult):
            await self._wait(gate, event)
            result: ToolResult = replace(event.entry, at=time.time())
            return result
        if step not in record.calls:
            self._stop(gate, step, said(effect.call))
        if (end := self._upcoming(gate.row.id, Ended)) and end.entry.reason in ("cost", "tokens", "cap"):  # inside it
            above = gate.parent and not self._next(gate.parent.row.id, record.started.step, ToolResult)
            gate.bound_by = gate.line[-1] if above else gate
            raise Starved(end.entry.reason)
        if self._events[-1].entry.status != "waiting" or step in record.dropped:
            await self._wait(gate, None)
        raise Parked

    async def decide(self, gate: Gate, asked: Asked) -> Decided | None:
        if not (event := self._next(gate.row.id, asked.step, ToolResult)):
            return None
        if asked.call.effect in ("question", "timer"):
            await self._wait(gate, event)
            return Decided(asked.step, 0, "answered", text=event.entry.text)
        if event.entry.outcome == "rejected":
            await self._wait(gate, event)
            return self._runs[gate.row.id]._record.calls[asked.step].decided.get(0)
        return Decided(asked.step, asked.tries, "approved")

    async def child_ended(self, gate: Gate, step: str) -> None:
        if event := self._next(gate.row.id, step, ToolResult):
            await self._wait(gate, event)

    def dropped(self, gate: Gate, step: str) -> bool:
        return bool(self._next(gate.row.id, step, Dropped))

    def recalled(self, gate: Gate) -> tuple[str, ...]:
        event = self._upcoming(gate.row.id)
        return event.entry.facts if event and isinstance(event.entry, Recalled) else ()

    def cached(self, gate: Gate) -> Ended | None:
        record = self._runs[gate.row.id]._record
        return record.ended if any(saved.measure == "answer cache" for saved in record.saved) else None

    def then(self, model: str) -> Then:
        frame = current.get()
        event = frame and self._upcoming(frame.gate.row.id, ModelIntent)
        if not event:
            return Then(self._events[-1].entry.at, self._windows.get(model), 0)
        # Another run may have found the outage. A route that passed over its first model recorded why.
        routed = any(saved.step == event.step for saved in self._runs[event.run]._record.saved)
        return Then(event.entry.at, self._windows.get(model), math.inf if routed and event.entry.model != model else 0)

    def _began_and_was_dropped(self, id: str, entry: Entry) -> bool:
        """Its branch must get that far before whatever cancelled it comes."""
        is_tool = isinstance(entry, ToolIntent) and entry.call.effect not in ("child", "node")
        return is_tool and getattr(entry, "step", "") in self._runs[id]._record.dropped

    def _parent(self, id: str, started: Started) -> str:
        known = self._runs.get(id)
        return self._ids[known._row.parent] if known else id.removesuffix(f"/{started.step}")

    def _next(self, run: str, step: str, kind: type) -> Event | None:
        return next((event for event in self._left.get((run, step, kind), ()) if not event.played), None)

    def _upcoming(self, run: str, kind: type = object) -> Event | None:
        left = self._own[run]
        while left and left[0].played:
            left.popleft()
        return next((each for each in left if not each.played and isinstance(each.entry, kind)), None)

    def _pass_over(self, gate: Gate, step: str) -> None:
        """What ran inside a tool is not run again, but what it spent still counts."""
        record = self._runs[gate.row.id]._record
        if not any(f"{step}/{part}" in record.under for part in ("", "rules/", "again/")):
            return
        for key, child in record.children.items():
            if key.startswith(f"{step}/"):
                gate.record.adopt(*child)
        for event in self._events:
            event.played |= f"{event.run}/{event.step}".startswith(f"{gate.row.id}/{step}/")
        self._wind()

    def _play(self, event: Event | None) -> None:
        if event:
            event.played, self._played = True, self._played + 1
            self._wind()

    def _wind(self) -> None:
        """Lets the next answer go, or cuts the runs short that were cut here."""
        for position in range(self._head, len(self._events)):
            if not (event := self._events[position]).played and not event.is_cut:
                self._head = position
                event.due.set()
                return
            if not event.played and event.run in self._gates:
                self._gates[event.run].interrupt("time" if event.entry.reason == "time" else "interrupted")

    async def _wait(self, gate: Gate, event: Event | None) -> None:
        """Until the event's turn, so that races come out as they did. With none, until the run is cut short."""
        due, played = event.due if event else asyncio.Event(), -1
        while not due.is_set() and played != self._played:
            played, head = self._played, self._events[self._head].entry
            timeout = head.at - self._began if isinstance(head, Dropped) else 0  # the body's own takes as long again
            try:
                await gate.within(_PATIENCE + timeout, due.wait())
            except TimeoutError:
                if event and played == self._played:
                    self._head = max(self._head, self._events.index(event))
        gate.check()

    def _differ(self, run: str, step: str, now: str, event: Event | None = None) -> None:
        event = event or self._upcoming(run)
        recorded = said(event.entry, self._runs[run]._record) if event else "nothing"
        recorded += f" at step {event.step}" if event and recorded == now else ""
        self.diff = self.diff or between(run, step or (event.step if event else ""), recorded, now)
        for gate in self._gates.values():
            gate.interrupt("interrupted")

    def _stop(self, gate: Gate, step: str, now: str) -> NoReturn:
        self._differ(gate.row.id, step, now)
        raise Halt("interrupted")
