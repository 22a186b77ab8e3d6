"""An owner's hold on a run: its entries, its clock, and the point past which no effect may start.

`model_calls.py` and `tool_calls.py` take each kind of effect through it.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from ..journal.database import Connection
from ..journal.entries import (
    Decided,
    Ended,
    Entry,
    Invocation,
    ModelIntent,
    Opened,
    ToolIntent,
    ToolResult,
    Waited,
    encode,
)
from ..journal.leases import Lease
from ..journal.store import Row, Store
from .attempt import Attempt, Finish
from .budget import Budget, Limits
from .holds import alert_of_stop
from .record import Record
from .reservations import Flights
from .run import Run, load_run
from .stand_in import StandIn, standing
from .tally import keep, tally

T = TypeVar("T")


class Halt(Exception):
    """No further effect may start: the run is out of `time`, `cancelled`, `interrupted`, or `lost` to another owner."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Gate:
    def __init__(
        self, store: Store, row: Row, lease: Lease, record: Record, deps: object, parent: "Gate | None"
    ) -> None:
        self.store, self.row, self.lease, self.record, self.deps = store, row, lease, record, deps
        self.said: tuple[str, ...] = (record.started.input,)
        self.parent = parent
        self.stand_in: StandIn | None = standing.get() or (parent.stand_in if parent else None)
        self._above = parent.line if parent else ()
        self.flights: Flights = parent.flights if parent else Flights()
        self.turnstiles: dict[str, asyncio.Lock] = parent.turnstiles if parent else {}  # for writes, by identity
        self.is_workflow = False
        self.in_workflow = False  # itself or one above it
        self.checks_text = False  # whether code must see a reply before a stream does
        self.wraps_up = False  # whether a last call must be left room for
        self.bound_by: Gate | None = None  # whose budget last lowered a call's cap
        self.capped = False  # once it has reserved against caps it goes on doing so, since nothing else counts it
        self.limits = Limits(Budget())
        self.uncommitted: list[Decided] = []  # what writes gave, in case the journal no longer takes our entries
        self.on_commit: Callable[[Gate, Entry], None] | None = None
        self.openings: set[str] = set()  # those that this owner has put in the journal
        self._safe = 0  # how many have left `uncommitted`
        self._halt = ""
        self._deadline = float("inf")
        self._windows: set[asyncio.Timeout] = set()
        self._children: set[Gate] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.loop = asyncio.get_running_loop()
        if parent:
            parent.record.adopt(row, record)
            parent._children.add(self)
            store.leases.idle.add(parent.lease)
        lease.on_change = self._lease_changed

    @property
    def line(self) -> tuple["Gate", ...]:
        """This run and those above it, up to the root. Keeping it would be a cycle, which holds memory for long."""
        return self, *self._above

    def open(self, budget: Budget, *, is_workflow: bool) -> None:
        """Starts the run's clock."""
        self.is_workflow = is_workflow
        self.in_workflow = is_workflow or bool(self.parent and self.parent.in_workflow)
        self.append(
            Opened(budget.cost, budget.tokens, budget.steps, budget.seconds, self.row.turn if self.row.session else 0)
        )
        self.limits = Limits(budget, self.record.had_defaults, is_root=not self.parent, is_workflow=is_workflow)
        if not (self.stand_in and self.stand_in.offline):  # a replay runs out of time where its recording did
            self._deadline = time.monotonic() + self.limits.seconds - self.record.seconds

    def append(self, entry: Entry, beside: Callable[[Connection], None] | None = None) -> None:
        """Adds an entry, which is committed with whatever follows it at once. `beside` shares its transaction."""
        self.record.add(entry)
        if self.stand_in:
            self.stand_in.saw(self, entry)
        self.store.commits.append(self.lease, encode(entry), intent=isinstance(entry, (ModelIntent, ToolIntent)))
        if beside or self.on_commit:
            self.store.commits.submit(beside).add_done_callback(partial(self._committed, entry))

    def _committed(self, entry: Entry, commit: "asyncio.Future[None]") -> None:
        if not (commit.exception() or self.lease.failure or self.lease.lost) and self.on_commit:
            self.on_commit(self, entry)

    async def commit(self, *, synced: bool, beside: Callable[[Connection], None] | None = None) -> None:
        """Waits until all that was appended is in the journal. `beside` shares its transaction."""
        covered = self._safe + len(self.uncommitted)
        await self.store.commits.submit(beside, synced=synced)
        if self.lease.failure:
            raise self.lease.failure
        if covered > self._safe and not self.lease.lost:
            del self.uncommitted[: covered - self._safe]
            self._safe = covered

    def commit_here(self) -> bool:
        """`commit`, not synced and at once, if no other run could share it. False if it is still to be done."""
        return self.store.leases.count <= 1 and self.store.commits.commit_here(self.lease)

    @property
    def halted(self) -> str:
        """Why no effect may start, or ""."""
        lease = self.lease
        if lease.lost or lease.cancelled:
            return "lost" if lease.lost else "cancelled"
        own = self._halt or ("time" if time.monotonic() >= self._deadline else "")
        return own or (self.parent.halted if self.parent else "")

    def check(self) -> None:
        if reason := self.halted:
            raise Halt(reason)

    def interrupt(self, reason: str = "") -> None:
        """Ends every wait that may be cut short. A running write is not among them."""
        self._halt = self._halt or reason
        for window in self._windows:
            if not window.expired():
                window.reschedule(0)
        for child in self._children:
            child.interrupt()

    async def within(self, seconds: float | None, work: Awaitable[T]) -> T:
        """Awaits work that may be cut short: by a halt, with `Halt`, or after `seconds`, with `TimeoutError`."""
        # A timer may fire a hair early, and the halt must be visible by then.
        left = 0 if self.halted else min([each._deadline for each in self.line]) - time.monotonic() + 0.002
        try:
            async with asyncio.timeout(left if seconds is None else min(seconds, left)) as window:
                self._windows.add(window)
                try:
                    return await work
                finally:
                    self._windows.remove(window)
        except TimeoutError:
            self.check()
            raise

    async def off_the_clock(self, cause: str, work: Awaitable[T]) -> T:
        """Awaits work whose time does not count against the budget."""
        left, self._deadline = self._deadline - time.monotonic(), time.monotonic() + 1e9
        try:
            return await self.within(None, work)
        finally:
            self._deadline = time.monotonic() + left
            self.append(Waited(cause))

    async def attempt(self, function: Callable[[], Any], is_async: bool, seconds: float) -> Finish:
        """Runs a user's function that has no effect."""
        return await self.within(None, Attempt(function, is_async).finish_within(seconds))

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Starts work that the run will not end before."""
        task = self.loop.create_task(work, context=copy_context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def settle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def abandon(self, step: str, call: Invocation) -> None:
        """Closes a step that waits where nothing can come back for it."""
        if child := self.record.children.get(step):
            await self.store.commits.submit(lambda db: self.store.cancel(db, child[0].scope, child[0].id))
        if call.effect == "child" or not self.record.calls[step].intents:  # an unknown outcome stays in view
            self.append(ToolResult(step, "It could not wait here.", "cancelled"))

    def preview(self, ended: Ended) -> Run[Any]:
        """The run as it will be once it has ended this way."""
        self.record.ended = ended
        run: Run[Any] = Run(self.store, self.row._replace(status=ended.status, owner=None), self.record)
        run.said = self.said
        return run

    def starved_by(self, reason: str) -> "Gate | None":
        """The run above, if it is that one's budget which stops this one. A cap stops all up to the root."""
        if reason == "cap":
            return self._above[-1] if self._above else None
        return self.bound_by if reason in ("cost", "tokens") and self.bound_by is not self else None

    async def close(self, ended: Ended) -> Run[Any]:
        store, lease = self.store, self.lease
        if (ended.status, ended.reason) == ("stopped", "cap"):
            ended = self._naming_the_cap(ended)
        if self.stand_in:
            self.stand_in.saw(self, ended)
        if self.parent:
            self.record.starved = self.starved_by(ended.reason) if ended.status == "stopped" else None
        # Nothing will come back for a child that still waits, and it would hold up its session.
        children = self.record.children.values() if ended.status in ("done", "handed_off") else ()
        left = [row for row, _ in children if row.status == "waiting"]
        figures = tally(self.record, ended)

        def release(db: Connection) -> bool:
            kept = not lease.failure and store.release(db, lease, ended)
            if kept:
                keep(db, lease.key, figures)
            for row in left if kept else ():
                store.cancel(db, row.scope, row.id)
            for decided in self.uncommitted if lease.lost else ():
                store.finish_late(db, lease.key, decided)
            return kept and not left

        current = await store.commits.submit(release, synced=True)
        if lease.failure:
            raise lease.failure
        return self.preview(ended) if current else await load_run(store, self.row.scope, self.row.id)

    def _naming_the_cap(self, ended: Ended) -> Ended:
        if (limit := self.flights.capped_by) and not self.parent:
            alert_of_stop(self.store, limit)
        said = limit.sentence("is reached") if limit else "A cap left no room for the rest."
        return replace(ended, text=f"{ended.text.removesuffix(said).strip()}\n\n{said}".strip())

    def leave(self) -> None:
        """The owner's last act, however the run ended."""
        self.store.leases.drop(self.lease)
        if parent := self.parent:
            parent._children.discard(self)
            if not parent._children:
                self.store.leases.idle.discard(parent.lease)

    def _lease_changed(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.interrupt)
