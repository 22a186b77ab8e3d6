"""User code that may take steps: a workflow's body, or a tool's. It is rerun on resume, and its steps are not."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from msgspec.structs import replace

from ..errors import ConfigError, Diverged
from ..journal.entries import Dropped, Invocation, ToolResult
from ..jsontext import to_text
from .lanes import lane
from .places import current as current, move, place
from .record import CHANGES, CallState
from .replay import Replay

if TYPE_CHECKING:
    from .gate import Gate

# Gives the step's result, or None if it waits for a person.
Work: TypeAlias = Callable[[str, Invocation], Awaitable[ToolResult | None]]
Waiters: TypeAlias = list[asyncio.Future[None]]

_SETTLE_SECONDS = 0.005
_SETTLE_TURNS = 16  # of the event loop: enough for a result to pass through several gathers
_DIVERGED_SECONDS = 1.0  # a branch may sleep on its way to the write that it recorded

# In a step that began after a child was starved: the reason, and whose budget it was.
_barred: ContextVar["tuple[str, Gate | None] | None"] = ContextVar("barred", default=None)


class Parked(Exception):
    """All that is left waits for a person or a timer."""


class Starved(Exception):
    """A child ran out of a budget that is not its own."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class _Steps:
    """What a frame needs once it has taken a step. Most tools take none."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.running: dict[asyncio.Task[Any], bool] = {}  # with whether it may be cancelled
        self.waiters: dict[asyncio.Future[None], Invocation | None] = {}  # with the call, if it is blocked
        self.dropped: Waiters = []  # the body gave up on these before, and may again
        self.doubtful: Waiters = []  # an identical call was recorded, but from another place
        self.blocked: dict[str, Waiters] = {}  # by name, behind a recorded write that has not been replayed
        self.stuck: BaseException | None = None
        self.watcher: asyncio.Task[None] | None = None


class Frame:
    """`prefix` begins the keys of its steps. Only a frame that is `reentrant` can park."""

    active = 0
    ticks = 0  # rises whenever a step begins or ends
    closed = False
    starved = ""
    unfed = 0  # children that began once it was starved, and were starved too
    ending: BaseException | None = None  # why the body was unwound
    unwind: Callable[[], object] | None = None
    # A workflow's body alone has these: the tasks that it made, and the steps that it has yet to await.
    tasks: set[asyncio.Task[Any]] | None = None
    unawaited: dict[object, tuple[Coroutine[Any, Any, Any], str]] | None = None

    def __init__(self, gate: "Gate", prefix: str, owner: str, *, reentrant: bool) -> None:
        self.gate, self.prefix, self.owner, self.reentrant = gate, prefix, owner, reentrant

    @cached_property
    def _steps(self) -> _Steps:
        return _Steps(Replay(self.gate.record, self.prefix))

    async def take(self, call: Invocation, work: Work) -> ToolResult:
        """A step's result, recorded or new. If the step must park, or the run must end, this never returns."""
        gate = self.gate
        if asyncio.get_running_loop() is not gate.loop:  # a blocking call from a tool's thread
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.take(call, work), gate.loop))
        if self.ending:
            await _unwind()
        if self.closed:
            raise ConfigError(
                f"{call.tool} was called after {self.owner} had ended. Await it there, or, for a run that is no part "
                "of that one, start its task with context=contextvars.Context()."
            )
        self.ticks += 1
        call = replace(call, after=place(self))
        state = await self._recorded(call) if self.replaying else None
        key = state.step if state else self._steps.replay.new_key(call)
        move(self, key)
        if part := lane.get():
            part.took(self, key)
            work = partial(part.run, work)
        try:
            if state and key in gate.record.dropped:
                await self._wait(self._steps.dropped)
            if not (state and state.result):
                return await self._perform(key, call, work)
            if state.result.outcome != "ok":  # it may cancel its siblings, which must first get as far as they did
                await self._let_others_replay()
            return state.result
        except asyncio.CancelledError:
            if not self.closed and key not in gate.record.dropped:
                gate.append(Dropped(key))
            raise

    def enter(self, step: str, owner: str) -> "Frame":
        """Makes a frame for one part of this body the current one. Whatever ends that frame ends this one."""
        current.set(inner := Frame(self.gate, f"{step}/", owner, reentrant=self.reentrant))
        inner.unawaited = self.unawaited
        inner.unwind = lambda: self.end(inner.ending or Parked())
        return inner

    def watch_over(self, task: "asyncio.Task[Any]") -> None:
        if self.tasks is not None and not self.closed:
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    def close(self) -> None:
        """Refuses further steps, and cancels those that are left, but for writes. Unwinding cancels its tasks too."""
        if self.closed:
            return
        self.closed, self.unwind = True, None
        left: list[asyncio.Future[Any] | None] = [*self.tasks] if self.tasks and self.ending else []
        if self.ticks:
            steps = self._steps
            left += [*steps.waiters, steps.watcher, *(task for task, stoppable in steps.running.items() if stoppable)]
        for each in filter(None, left):
            each.cancel()

    async def settle(self) -> None:
        """Waits for the writes that outlived the body."""
        while self.active:
            await asyncio.wait(self._steps.running)

    def end(self, why: BaseException) -> None:
        if not self.closed:
            self.ending = why
            if self.unwind:
                self.unwind()
            self.close()

    @property
    def replaying(self) -> bool:
        """Whether the journal holds steps that the body has not come to yet."""
        return bool(self._steps.replay.unclaimed)

    def left_waiting(self) -> CallState | None:
        """A write that waits for a person or was cut off, and that the body did not come to this time."""
        left = self._steps.replay.unclaimed_writes()
        return next((each for each in left if self.gate.record.leaves_open(each)), None)

    async def _recorded(self, call: Invocation) -> CallState | None:
        """Before a call is taken for new, the other branches replay, since what is unclaimed may be theirs."""
        steps, replay = self._steps, self._steps.replay
        state = replay.claim(call)
        if state is None and call.identity in replay.unclaimed:
            await self._wait(steps.doubtful)
            state = replay.claim(call, anywhere=True)
        while state is None and replay.writes[call.tool]:
            await self._wait(steps.blocked.setdefault(call.tool, []), call)
        if steps.blocked and not replay.writes[call.tool]:
            _wake(steps.blocked.pop(call.tool, []))
        return state

    async def _perform(self, key: str, call: Invocation, work: Work) -> ToolResult:
        gate, steps = self.gate, self._steps
        task = gate.spawn(_outcome(gate, work, key, call, (self.starved, gate.bound_by) if self.starved else None))
        self.active += 1
        steps.running[task] = stoppable = call.effect not in CHANGES
        task.add_done_callback(self._settled)
        try:
            outcome = await asyncio.shield(task)
        except asyncio.CancelledError:
            if stoppable:
                task.cancel()
            raise
        if isinstance(outcome, ToolResult):
            return outcome
        if outcome is None and not self.reentrant:
            await gate.abandon(key, call)
            raise ConfigError(
                f"{call.tool} must wait, but it is inside {self.owner}, which cannot be entered again. "
                'Call it from the workflow itself, or from a tool with effect="read" or "idempotent".'
            )
        # An exception would be swallowed by `gather`, or cancel the siblings in a task group.
        if outcome is None:
            steps.stuck = Parked()
        elif isinstance(outcome, Starved):
            steps.stuck = steps.stuck or outcome
        else:
            self.end(outcome)
        await self._wait([])
        raise AssertionError

    async def _let_others_replay(self) -> None:
        quiet = 0
        while self.replaying and quiet < _SETTLE_TURNS:
            left = self.ticks
            await asyncio.sleep(0)
            quiet = quiet + 1 if left == self.ticks else 0

    async def _wait(self, among: Waiters, call: Invocation | None = None) -> None:
        if self.closed:
            await _unwind()
        waiter = self.gate.loop.create_future()
        among.append(waiter)
        self._steps.waiters[waiter] = call
        self._watch()
        if part := lane.get():
            part.count(waiting=1)
        try:
            await waiter
        finally:
            if part:
                part.count(waiting=-1)
            del self._steps.waiters[waiter]

    def _settled(self, task: "asyncio.Task[Any]") -> None:
        del self._steps.running[task]
        self.active -= 1
        self.ticks += 1
        self._watch()

    def _watch(self) -> None:
        steps = self._steps
        if steps.waiters and not (self.active or self.closed or steps.watcher):
            steps.watcher = self.gate.loop.create_task(self._when_still(), context=Context())

    async def _when_still(self) -> None:
        """Acts once no step is running, and none has begun for a moment."""
        steps, still = self._steps, 0.0
        while steps.waiters and not self.active:
            ticks = self.ticks
            await asyncio.sleep(_SETTLE_SECONDS)
            for _ in range(_SETTLE_TURNS):  # on a busy loop the timer fires before a woken branch has run
                await asyncio.sleep(0)
            still = still + _SETTLE_SECONDS if ticks == self.ticks else 0.0
            if still and steps.waiters and (_wake(steps.dropped) or _wake(steps.doubtful)):
                still = 0.0
            elif still and steps.waiters and (why := self._standstill(still)):
                self.end(why)
        steps.watcher = None

    def _standstill(self, seconds: float) -> BaseException | None:
        """Why the body can go no further, or None if a branch may yet replay the write that blocks another."""
        steps = self._steps
        call = next(filter(None, steps.waiters.values()), None)
        if call is None or (steps.stuck and seconds > _DIVERGED_SECONDS / 10):
            return steps.stuck or Parked()
        if seconds <= _DIVERGED_SECONDS:
            return None
        calls = (state.call for state in steps.replay.unclaimed_writes())
        recorded = next(each for each in calls if each and each.tool == call.tool)
        return diverged(self.gate, recorded, f"It calls {call.tool}({to_text(call.arguments)[:300]}).")


def refuse_if_barred(gate: "Gate") -> None:
    """A step that began after a child was starved may hold half an answer, so nothing under it may write or ask."""
    if barred := _barred.get():
        reason, gate.bound_by = barred
        raise Starved(reason)


def diverged(gate: "Gate", recorded: Invocation, now: str) -> Diverged:
    return Diverged(
        f"Run {gate.row.id!r} recorded the call {recorded.tool}({to_text(recorded.arguments)}), which today's code "
        f"does not make. {now} Resume with the earlier code, or reject the call or cancel the run."
    )


async def _outcome(
    gate: "Gate", work: Work, key: str, call: Invocation, barred: "tuple[str, Gate | None] | None"
) -> ToolResult | Exception | None:
    current.set(None)  # from here on it is the runtime's work, not the body's
    if barred:
        _barred.set(barred)
    if part := lane.get():
        part.count(running=1)  # through the commit too, or a try could be given up between two steps of a branch
    try:
        outcome = await work(key, call)
        # The body may block or die as soon as it has the result, which must not then be taken for unknown.
        if outcome and not gate.commit_here():
            await gate.commit(synced=False)
        return outcome
    except Exception as error:
        return error
    finally:
        if part:
            part.count(running=-1)


async def _unwind() -> NoReturn:
    await asyncio.sleep(0)  # a task that has ended its own frame takes its cancellation here, and not as it returns
    raise asyncio.CancelledError


def _wake(waiters: Waiters) -> bool:
    asleep = [waiter for waiter in waiters if not waiter.done()]
    for waiter in asleep:
        waiter.set_result(None)
    waiters.clear()
    return bool(asleep)
