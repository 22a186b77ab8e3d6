"""User code that may take steps: a workflow's body, or a tool's. It is rerun on resume, and its steps are not."""

import asyncio
import zlib
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec.structs import replace

from ..errors import ConfigError, Diverged
from ..journal.entries import Invocation, ToolResult
from ..jsontext import to_text
from .lanes import lane
from .record import CallState

if TYPE_CHECKING:
    from .gate import Gate

# Gives the step's result, or None if it waits for a person.
Work: TypeAlias = Callable[[str, Invocation], Awaitable[ToolResult | None]]

_SETTLE_SECONDS = 0.005
_DIVERGED_SECONDS = 1.0  # a branch may sleep on its way to the write that it recorded

current: ContextVar["Frame | None"] = ContextVar("frame", default=None)
_previous: ContextVar[int] = ContextVar("previous", default=0)  # a checksum of this task's last step


class Parked(Exception):
    """All that is left waits for a person or a timer."""


class Starved(Exception):
    """A child ran out of a budget that is not its own."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Frame:
    """`prefix` begins the keys of its steps. Only a frame that is `reentrant` can park."""

    active = 0
    ticks = 0  # rises whenever a step begins or ends
    closed = False
    starved = ""
    ending: BaseException | None = None  # why the body was unwound
    unwind: Callable[[], object] | None = None
    _steps: "_Steps | None" = None

    def __init__(self, gate: "Gate", prefix: str, owner: str, *, reentrant: bool) -> None:
        self.gate, self.prefix, self.owner, self.reentrant = gate, prefix, owner, reentrant

    async def take(self, call: Invocation, work: Work) -> ToolResult:
        """A step's result, recorded or new. If the step must park, or the run must end, this never returns."""
        gate = self.gate
        if asyncio.get_running_loop() is not gate.loop:  # a blocking call from a tool's thread
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.take(call, work), gate.loop))
        if self.ending:
            raise asyncio.CancelledError
        if self.closed:
            raise ConfigError(
                f"{call.tool} was called after {self.owner} had ended. Await it there, or, for a run that is no part "
                "of that one, start its task with context=contextvars.Context()."
            )
        steps = self._steps = self._steps or _Steps(self)
        self.ticks += 1
        call = replace(call, after=_previous.get())
        state = steps.claim(call) if steps.unclaimed else None
        if state is None and steps.unclaimed:
            state = await self._out_of_turn(steps, call)
        key = state.step if state else steps.new_key(call)
        _previous.set(zlib.crc32(key.encode()))
        if part := lane.get():
            part.took(self, key)
            work = partial(part.run, work)
        if state and state.result:
            return state.result
        if self.starved and call.effect in ("write", "plain", "idempotent"):
            await self._never(steps, Starved(self.starved))  # it might act on half an answer
        self.active += 1
        task = gate.spawn(_outcome(work, key, call))
        steps.running[task] = stoppable = call.effect not in ("write", "plain", "idempotent")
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
        return await self._never(steps, outcome or Parked())

    def enter(self, step: str, owner: str) -> "Frame":
        """Makes a frame for one part of this body the current one. Whatever ends that frame ends this one."""
        current.set(inner := Frame(self.gate, f"{step}/", owner, reentrant=self.reentrant))
        _previous.set(0)  # the parts before it are not replayed
        inner.unwind = lambda: inner.ending and self.end(inner.ending)
        return inner

    def close(self) -> None:
        """Refuses further steps, and cancels those that are left, but for writes."""
        self.closed = True
        if steps := self._steps:
            for waiter in (*steps.waiters, *(task for task, stoppable in steps.running.items() if stoppable)):
                waiter.cancel()
            if steps.watcher:
                steps.watcher.cancel()

    def end(self, why: BaseException) -> None:
        if not self.closed:
            self.ending = why
            if self.unwind:
                self.unwind()
            self.close()

    @property
    def replaying(self) -> bool:
        """Whether the journal holds steps that the body has not come to yet."""
        return bool(self._steps and self._steps.unclaimed)

    def left_waiting(self) -> CallState | None:
        """A call that a person was asked about, and that the body did not come to this time."""
        steps = self._steps or _Steps(self)
        states = (state for states in steps.unclaimed.values() for state in states)
        return next((state for state in states if state.asked and not state.result and self._wrote(state)), None)

    async def _out_of_turn(self, steps: "_Steps", call: Invocation) -> CallState | None:
        """Lets the other branches replay first, since what is recorded and unclaimed may be theirs."""
        if call.identity in steps.unclaimed:
            await self._wait(steps, steps.doubtful)
            if state := steps.claim(call, anyhow=True):
                return state
        while steps.unreplayed[call.tool]:
            await self._wait(steps, steps.blocked.setdefault(call.tool, []), call)
        return None

    async def _never(self, steps: "_Steps", why: BaseException) -> ToolResult:
        # An exception would be swallowed by `gather`, or cancel the siblings in a task group.
        if isinstance(why, Parked | Starved):
            steps.stuck = why if isinstance(why, Parked) else steps.stuck or why
        else:
            self.end(why)
        await self._wait(steps, [])
        raise AssertionError

    async def _wait(self, steps: "_Steps", among: list[asyncio.Future[None]], call: Invocation | None = None) -> None:
        if self.closed:
            raise asyncio.CancelledError
        waiter = self.gate.loop.create_future()
        among.append(waiter)
        steps.waiters[waiter] = call
        self._watch()
        if part := lane.get():
            part.count(waiting=1)
        try:
            await waiter
        finally:
            if part:
                part.count(waiting=-1)
            del steps.waiters[waiter]

    def _settled(self, task: "asyncio.Task[Any]") -> None:
        assert self._steps
        del self._steps.running[task]
        self.active -= 1
        self.ticks += 1
        self._watch()

    def _watch(self) -> None:
        steps = self._steps
        if steps and steps.waiters and not (self.active or self.closed or steps.watcher):
            steps.watcher = self.gate.loop.create_task(self._when_still(steps))

    async def _when_still(self, steps: "_Steps") -> None:
        """Acts once no step is running, and none has begun for a moment."""
        still = 0.0
        while steps.waiters and not self.active:
            ticks = self.ticks
            await asyncio.sleep(_SETTLE_SECONDS)
            for _ in range(16):  # on a busy loop the timer fires before a woken branch has run
                await asyncio.sleep(0)
            still = still + _SETTLE_SECONDS if ticks == self.ticks else 0.0
            if not still or not steps.waiters:
                continue
            if steps.doubtful:
                _wake(steps.doubtful)
            elif (call := next(filter(None, steps.waiters.values()), None)) is None or (
                steps.stuck and still > _DIVERGED_SECONDS / 10
            ):
                self.end(steps.stuck or Parked())
            elif still > _DIVERGED_SECONDS:
                states = (state for states in steps.unclaimed.values() for state in states if self._wrote(state))
                recorded = next(state.call for state in states if state.call and state.call.tool == call.tool)
                self.end(diverged(self.gate, recorded, f"It calls {call.tool}({to_text(call.arguments)[:300]})."))
        steps.watcher = None

    def _wrote(self, state: CallState) -> bool:
        return self.gate.record.may_have_written(state)


class _Steps:
    """What a frame needs once it has taken a step. Most tools take none."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self.unclaimed: dict[str, deque[CallState]] = {}  # by identity
        self.unreplayed: Counter[str] = Counter()  # the writes among them, by name
        self.running: dict[asyncio.Task[Any], bool] = {}
        self.waiters: dict[asyncio.Future[None], Invocation | None] = {}  # with the call, if it is blocked
        self.doubtful: list[asyncio.Future[None]] = []
        self.blocked: dict[str, list[asyncio.Future[None]]] = {}
        self.stuck: BaseException | None = None
        self.watcher: asyncio.Task[None] | None = None
        self._numbers: Counter[str] = Counter()
        for state in frame.gate.record.under.get(frame.prefix, ()):
            if state.call:
                self.unclaimed.setdefault(state.call.identity, deque()).append(state)
                self.unreplayed[state.call.tool] += frame._wrote(state)

    def claim(self, call: Invocation, *, anyhow: bool = False) -> CallState | None:
        """Of identical recorded calls, the one that followed the same step, so that no two branches swap results."""
        states = self.unclaimed.get(call.identity)
        state = next((each for each in states or () if anyhow or (each.call and each.call.after == call.after)), None)
        if states and state:
            states.remove(state)
            if not states:
                del self.unclaimed[call.identity]
            if self.unreplayed[call.tool] and self._frame._wrote(state):
                self.unreplayed[call.tool] -= 1
                if not self.unreplayed[call.tool]:
                    _wake(self.blocked.get(call.tool, []))
        return state

    def new_key(self, call: Invocation) -> str:
        base = f"{self._frame.prefix}{call.tool.replace('/', '_')[:64]}-{call.identity[:6]}"
        while True:
            self._numbers[base] += 1
            if (key := f"{base}-{self._numbers[base]}") not in self._frame.gate.record.calls:
                return key


def diverged(gate: "Gate", recorded: Invocation, now: str) -> Diverged:
    return Diverged(
        f"Run {gate.row.id!r} recorded the call {recorded.tool}({to_text(recorded.arguments)}), which today's code "
        f"does not make. {now} Resume with the earlier code, or reject the call or cancel the run."
    )


async def _outcome(work: Work, key: str, call: Invocation) -> ToolResult | Exception | None:
    try:
        return await work(key, call)
    except Exception as error:
        return error


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
    waiters.clear()
