"""`retrying`: more tries and a fallback, for as long as the journal shows that they are safe."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

from ..agent.runnable import Runnable
from ..durations import Duration, seconds
from ..errors import Block, ConfigError, Diverged, HandOff, JournalError, NoOutput
from ..gate.lanes import Lane, lane
from ..gate.record import CallState, Record
from ..tools.declare import declared_within
from .parallel import check_count, check_runnable, perform
from .steps import frame_for
from .waits import sleep

P = ParamSpec("P")
R = TypeVar("R")
In = TypeVar("In")

_FINAL = (Block, HandOff, ConfigError, Diverged, JournalError)


@overload
def retrying(
    function: Runnable[In, R], *, tries: int = 3, wait: Duration = 1, fallback: object = None
) -> Callable[[In], Awaitable[R]]: ...
@overload
def retrying(
    function: Callable[P, Awaitable[R]], *, tries: int = 3, wait: Duration = 1, fallback: object = None
) -> Callable[P, Awaitable[R]]: ...
@overload
def retrying(
    function: Callable[P, R], *, tries: int = 3, wait: Duration = 1, fallback: object = None
) -> Callable[P, Awaitable[R]]: ...
def retrying(function: Any, *, tries: int = 3, wait: Duration = 1, fallback: object = None) -> Any:
    """A tool, an agent or a function of steps, tried again when it fails: `await retrying(fetch, tries=5)(url)`.

    `wait` doubles after each try, and survives the process. `fallback` gets the same arguments once the tries are
    spent. Neither follows a try that may have written, or in which a person rejected a call.
    """
    check_count("retrying(tries=)", tries, 1)
    check_runnable("retrying()", function)
    check_runnable("retrying(fallback=)", function if fallback is None else fallback)
    pause = 0 if wait == 0 else seconds(wait, "retrying(wait=): ")
    same_key = getattr(declared_within(function), "effect", "") == "idempotent"  # the gate keeps a failed call's key

    async def tried(*args: Any, **kwargs: Any) -> Any:
        frame = frame_for("retrying()")
        record = frame.gate.record
        taken: list[str] = []
        for number in range(1, tries + 1):
            outer = lane.set(part := Lane(frame))
            try:
                return await perform(function, *args, **kwargs)
            except Exception as error:
                await part.settle()
                taken += part.steps
                wrote = any(record.may_have_written(record.calls[key]) for key in taken if key in record.calls)
                refused = _is_final(error) or any(map(was_rejected, calls_within(record, taken)))
                if refused or frame.starved or (wrote and not same_key):
                    raise
                if number == tries and (wrote or fallback is None):
                    raise
                part.abandoned = True  # or a late branch of this try could write beside the next
            finally:
                lane.reset(outer)
            if number < tries and pause:
                await sleep(pause * 2 ** (number - 1))
        return await perform(fallback, *args, **kwargs)

    return tried


def _is_final(error: Exception) -> bool:
    """A guard's refusal and a hand-off are decisions, which another try or another agent must not get round."""
    if isinstance(error, ExceptionGroup):
        return any(map(_is_final, error.exceptions))
    if isinstance(error, NoOutput) and (run := error.run):
        return run.status != "stopped" or run.reason in ("guard", "rejected")
    return isinstance(error, _FINAL)


def calls_within(record: Record, keys: Iterable[str]) -> Iterator[CallState]:
    """These steps, and every call inside them or their children."""
    for state in filter(None, map(record.calls.get, keys)):
        yield state
        if child := record.children.get(state.step):
            yield from calls_within(child[1], (each.step for each in child[1].under.get("", ())))
        yield from calls_within(record, (each.step for each in record.under.get(f"{state.step}/", ())))


def was_rejected(state: CallState) -> bool:
    return bool(state.result and state.result.outcome == "rejected")
