"""`@workflow`: a plain async function whose steps are journaled."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property
from typing import Any, Concatenate, Protocol, TypeVar, overload

from ..agent.driver import Driver
from ..agent.runnable import Runnable
from ..errors import Block, ConfigError, HandOff, NoOutput, RunFailed, StepFailed
from ..gate.attempt import Attempt, Finish
from ..gate.budget import Budget
from ..gate.call import Call
from ..gate.frames import Frame, Parked, Starved, current, diverged
from ..gate.gate import Gate, Halt
from ..gate.places import tracking
from ..gate.rates import Rate, start_limit
from ..gate.run import Run
from ..gate.tries import call_for
from ..images import Content
from ..journal.entries import Asked, Ended, Reopened
from ..journal.store import Location
from ..jsontext import to_text
from ..masking import describe
from ..tools.parameters import hints_of
from .steps import frame_for
from .values import Codec, codec, result_codec

In = TypeVar("In")
Out = TypeVar("Out")

_UNWIND_SECONDS = 5
_RAISED = "It raised, and may have had its effect first. Declare its effect to have it run again unasked."


class Workflow(Runnable[In, Out]):
    """Make one with `@workflow`. It is run, resumed and cancelled as an agent is."""

    def __init__(
        self,
        function: Callable[Concatenate[In, ...], Awaitable[Out]],
        *,
        name: str | None = None,
        description: str | None = None,
        budget: Budget | None = None,
        rate: Rate | None = None,
        journal: Location = None,
    ) -> None:
        self.name = name or getattr(function, "__name__", "workflow")
        if not inspect.iscoroutinefunction(function):
            raise ConfigError(f"The workflow {self.name!r} must be an `async def` function. Give options by name.")
        self._parameters = list(inspect.signature(function).parameters)
        if len(self._parameters) not in (1, 2):
            raise ConfigError(f"The workflow {self.name!r} must take one input, and may take a `Call` after it.")
        if not isinstance(budget, Budget | None):
            raise ConfigError(f"The workflow {self.name!r} has budget={budget!r:.80}. Give a Budget.")
        self.function, self.budget, self.journal = function, budget or Budget(), journal
        self.description = description or inspect.getdoc(function) or ""
        rate = start_limit(rate, f"the workflow {self.name!r}")
        self._driver = Driver(
            self._work, self.budget, lambda text: self._output.load(text), is_workflow=True, rate=rate
        )
        with contextlib.suppress(NameError):  # a postponed annotation may name a local, which is seen only now
            self._input, self._output  # noqa: B018

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    @cached_property
    def _input_type(self) -> Any:
        hints = hints_of(self.function)
        for extra in self._parameters[1:]:
            if getattr(hints.get(extra), "__origin__", hints.get(extra)) is not Call:
                raise ConfigError(
                    f"The workflow {self.name!r} takes one input. Put {extra!r} in it, or make it a `Call`."
                )
        return hints.get(self._parameters[0], Any)

    @property
    def _usual_input(self) -> object:
        default = inspect.signature(self.function).parameters[self._parameters[0]].default
        return None if default is inspect.Parameter.empty else default

    @cached_property
    def _input(self) -> Codec:
        return codec(self._input_type, f"The input of {self.name}")

    @cached_property
    def _output(self) -> Codec:
        return result_codec(self.function, self.name)

    def _content(self, input: object) -> Content:
        try:
            try:
                text = self._input.dump(input)
            except ValueError:
                if not isinstance(input, str):
                    raise
                text = self._input.dump(self._input.load(input))  # JSON, as from the command line
            # Text is recorded as it is, unless it would read back as something else.
            return Content(input if isinstance(input, str) and self._reads_back(input) else text)
        except ValueError as error:
            raise ConfigError(f"The input does not fit the workflow {self.name!r}: {error}") from None

    def _reads_back(self, text: str) -> bool:
        return bool(text.strip()) and text == to_text(text) and self._input.load(text) == text

    async def _work(self, gate: Gate, turns: list[Run[Any]], feed: object) -> Ended:
        input, more = self._input.load(gate.record.started.input), [call_for(gate, "") for _ in self._parameters[1:]]
        current.set(frame := Frame(gate, "", f"the workflow {self.name!r}", reentrant=True))
        value, error = await _run_body(frame, lambda: self.function(input, *more))
        if ending := frame.ending:
            if isinstance(ending, Parked):
                return Ended("waiting")
            if isinstance(ending, Starved) or (isinstance(ending, Halt) and ending.reason == "time"):
                return Ended("stopped", ending.reason)
            raise ending
        if frame.starved:
            return Ended("stopped", frame.starved, "" if value is None else _text(value))
        if isinstance(value, Run):  # it ends as that child did
            try:
                value = value.output
            except NoOutput as unfinished:
                error = unfinished
        if error is not None:
            return _ended_by(gate, error)
        if (left := frame.left_waiting()) and left.call:
            raise diverged(gate, left.call, "It ends without it.")
        try:
            output = self._output.dump(value)
        except ValueError as misfit:
            raise RunFailed(f"What {self.name} returned does not fit its annotation: {misfit}") from None
        return Ended("done", text=_text(value, output), output=output)


async def _run_body(frame: Frame, function: Callable[[], Awaitable[object]]) -> Finish:
    """Returns once the body and its steps have ended."""
    gate, finish = frame.gate, Finish()
    frame.tasks, frame.unawaited = set(), {}
    with tracking(gate.loop):
        body = Attempt(function, True)
        frame.unwind = body.abandon
        try:
            finish = await gate.within(None, body.wait())
        except Halt as halt:
            frame.end(halt)
            await body.finish_within(_UNWIND_SECONDS)
        finally:
            frame.close()
        if frame.ending and frame.tasks:
            await asyncio.wait(frame.tasks, timeout=_UNWIND_SECONDS)
        await gate.settle()
    unstarted = [each for each in frame.unawaited.values() if inspect.getcoroutinestate(each[0]) == "CORO_CREATED"]
    for work, _ in unstarted:
        work.close()
    if unstarted and ("coroutine" in str(finish.error) or not (finish.error or _gave_up(gate))):
        return Finish(error=ConfigError(f"In {frame.owner}, {unstarted[0][1]} never ran. Put `await` before it."))
    return finish


def _gave_up(gate: Gate) -> bool:
    """Whether a step failed or was cancelled, which may have kept others from starting."""
    results = (state.result for state in gate.record.calls.values())
    return bool(gate.record.dropped) or any(result and result.outcome != "ok" for result in results)


def _text(value: object, json: str = "") -> str:
    """A value's own `.text` if it has one, or else its JSON."""
    text = value if isinstance(value, str) else getattr(value, "text", None)
    if isinstance(text, str) and (text or text is value):
        return to_text(text)
    return json or to_text(value, lambda each: each.text if isinstance(each, Run) else None)


def _ended_by(gate: Gate, error: BaseException) -> Ended:
    """How an exception ends the run. A resume tries again the steps whose failure the body did not get over."""
    causes = list(_causes(error))
    for key in dict.fromkeys(filter(None, (_step_of(gate, cause) for cause in causes))):
        _reopen(gate, key)
    first = next(cause for cause in causes if not isinstance(cause, BaseExceptionGroup))
    if isinstance(first, HandOff):
        why = to_text(str(first)) or "The workflow passed this to a person."
        return Ended("handed_off", why, why)
    if isinstance(first, Block):
        return Ended("stopped", first.reason, to_text(str(first)) or "The workflow blocked this.")
    if isinstance(first, NoOutput) and first.run and first.run.status in ("stopped", "handed_off"):
        return Ended(first.run.status, first.run.reason or "", first.run.text)
    if isinstance(first, RunFailed):
        raise first
    failure = RunFailed(str(first) if isinstance(first, StepFailed | ConfigError) else describe(first))
    failure.reason = "config" if isinstance(first, ConfigError) else "error"
    raise failure from error


def _causes(error: BaseException | None, depth: int = 0) -> Iterator[BaseException]:
    if error is not None and depth < 20:
        yield error
        for inner in (*getattr(error, "exceptions", ()), error.__cause__):
            yield from _causes(inner, depth + 1)


def _step_of(gate: Gate, error: BaseException) -> str:
    if isinstance(error, RunFailed | NoOutput) and (run := getattr(error, "run", None)):
        return run._record.started.step if run._row.parent == gate.row.key else ""
    return error.step if isinstance(error, StepFailed) and not error.rejected else ""


def _reopen(gate: Gate, key: str) -> None:
    state = gate.record.calls.get(key)
    if not (state and state.result):
        return
    ran = state.call and state.call.effect in ("plain", "write") and state.result.outcome == "failed"
    gate.append(Reopened(key))
    if ran and state.call:
        gate.append(Asked(key, len(state.intents), state.call, _RAISED))
    inner = [each.result for each in gate.record.under.get(f"{key}/", ()) if each.result]
    if inner and (last := max(reversed(inner), key=lambda result: result.at)).outcome in ("error", "failed"):
        _reopen(gate, last.step)


def this_call() -> Call[Any]:
    """The `Call` of the run that this code is in: its deps, id, scope, session and the user's messages."""
    frame = frame_for("this_call()")
    return call_for(frame.gate, frame.prefix.removesuffix("/"))


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate[In, ...], Awaitable[Run[Out]]], /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[In, ...], Awaitable[Out]], /) -> Workflow[In, Out]: ...


@overload
def workflow(function: Callable[Concatenate[In, ...], Awaitable[Run[Out]]], /) -> Workflow[In, Out]: ...
@overload
def workflow(function: Callable[Concatenate[In, ...], Awaitable[Out]], /) -> Workflow[In, Out]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    description: str | None = None,
    budget: Budget | None = None,
    rate: Rate | None = None,
    journal: Location = None,
) -> _Decorator: ...
def workflow(function: Any = None, /, **options: Any) -> Any:
    """Makes a workflow of an async function of one input.

        @workflow(budget=Budget(cost="¥1"))
        async def refund_flow(order_id: str) -> str:
            order = await step(look_up, order_id)
            return await step(refund, order_id, order["amount"])

    The body is rerun on resume, so clocks, randomness and I/O belong in steps. Raise `HandOff` to end with a person.
    """
    return Workflow(function, **options) if function is not None else lambda given: Workflow(given, **options)
