"""A run's entries and its model's deltas as events, and the iterators that hand them over."""

import asyncio
import queue
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from dataclasses import replace
from typing import Any, TypeAlias

from ..events import Event, Finished, Reasoning, Replied, Text, ToolCalled, ToolReturned, Waiting, Withdrawn
from ..gate.gate import Gate
from ..gate.run import Run
from ..journal.entries import Entry, ModelResult, Told, ToolResult, is_aside
from .blocking import Background

Emit: TypeAlias = Callable[[Event], object]
Advance: TypeAlias = Callable[[Emit], Coroutine[Any, Any, Run[Any]]]


class Feed:
    """`held` names the kinds of delta that must not be shown before code has checked or rewritten the answer."""

    def __init__(self, emit: Emit, held: frozenset[str]) -> None:
        self._emit, self._held = emit, held
        self._text: list[str] = []
        self._reasoned = False

    def delta(self, kind: str, text: str) -> None:
        if kind in self._held:
            return
        if kind == "text":
            self._text.append(text)
            self._emit(Text(text))
        else:
            self._reasoned = True
            self._emit(Reasoning(text))

    def committed(self, gate: Gate, entry: Entry) -> None:
        run: Run[Any] = Run(gate.store, gate.row, gate.record)
        within = tuple(each.record.started.step for each in reversed(gate.line[:-1]))
        if isinstance(entry, ToolResult):
            self._emit(ToolReturned(**vars(run.call(entry.step)), within=within))
        elif isinstance(entry, ModelResult) and entry.reply:
            step = run.step(entry.step)
            held = "text" in self._held or gate.checks_text
            self._emit(Replied(**vars(replace(step, text="") if held else step), within=within))
            if step.calls and entry.step.isdigit() and not gate.parent:
                self._text, self._reasoned = [], False
                for call in step.calls:
                    self._emit(ToolCalled(call.key, call.tool, call.arguments))
        elif gate.parent:
            pass  # a child's text is not streamed, so there is none to withdraw
        elif isinstance(entry, ModelResult) and not is_aside(entry.step):
            self._withdraw(entry.error)
        elif isinstance(entry, Told):
            self._withdraw(entry.note)

    def ended(self, run: Run[Any]) -> None:
        for pending in run.pending:
            self._emit(Waiting(pending))
        if run.status in ("done", "stopped", "handed_off") and "".join(self._text).strip() != run.text:
            if self._text:
                self._withdraw("The run ends with another text.")
            self._emit(Text(run.text))
        self._emit(Finished(run))

    def _withdraw(self, reason: str) -> None:
        if self._text or self._reasoned:
            self._text, self._reasoned = [], False
            self._emit(Withdrawn(reason))


async def events(advance: Advance) -> AsyncGenerator[Event, None]:
    ready: deque[Event] = deque()
    loop = asyncio.get_running_loop()
    more: asyncio.Future[None] = loop.create_future()

    def wake(_: object = None) -> None:
        if not more.done():
            more.set_result(None)

    def emit(event: Event) -> None:
        ready.append(event)
        wake()

    task = loop.create_task(advance(emit))
    task.add_done_callback(wake)
    try:
        while ready or not task.done():
            if ready:
                yield ready.popleft()
            else:
                more = loop.create_future()
                await more
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def blocking_events(advance: Advance) -> Generator[Event, None, None]:
    ready: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    with Background(advance(ready.put), lambda: ready.put(None)) as work:
        while event := ready.get():
            yield event
        work.result()
