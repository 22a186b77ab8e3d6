"""`each`: a bounded parallel map, in which one bad item does not sink the rest."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, overload

from ..agent.runnable import Runnable
from ..errors import ConfigError, JournalError, NoOutput, RunFailed
from ..gate.lanes import Lane, lane
from ..gate.places import place
from ..journal.entries import Dropped
from ..tools.declare import declared_within, is_async
from .steps import frame_for, step
from .waits import ask, sleep

T = TypeVar("T")
R = TypeVar("R")

_FATAL = ("key", "credit", "config", "diverged")


@overload
async def each(function: Runnable[T, R], items: Iterable[T], *, limit: int = 8) -> list[R | Exception]: ...
@overload
async def each(function: Callable[[T], Awaitable[R]], items: Iterable[T], *, limit: int = 8) -> list[R | Exception]: ...
@overload
async def each(function: Callable[[T], R], items: Iterable[T], *, limit: int = 8) -> list[R | Exception]: ...
async def each(function: Any, items: Iterable[Any], *, limit: int = 8) -> list[Any]:
    """Calls a tool, an agent or a function of steps on every item, `limit` at a time.

    Returns each item's value or its exception, in order. An item that waits for a person gives its place to the next.
    """
    frame = frame_for("each()")
    check_count("each(limit=)", limit, 1)
    check_runnable("each()", function)
    if isinstance(items, str | bytes | set | frozenset):
        raise ConfigError(f"each() takes items in an order that a resume repeats. Give a list, not {items!r:.80}.")
    items, slots = list(items), asyncio.Semaphore(limit)
    results: list[Any] = []
    fatal: list[Exception] = []

    async def one(position: int) -> None:
        lane.set(part := Lane(frame, slots))
        try:
            results[position] = await perform(function, items[position])
        except Exception as error:
            results[position] = error
            fatal.extend([error] if is_fatal(error) else [])
        finally:
            part.close()

    async with asyncio.TaskGroup() as group:
        for position in range(len(items)):
            await slots.acquire()
            # An item that began before a resume is always replayed, since a new write may be waiting for it.
            ends = (fatal or frame.starved) and not frame.replaying
            item = f"{frame.prefix}each-{place(frame)}-{position}"
            recorded = frame.gate.stand_in.dropped(frame.gate, item) if frame.gate.stand_in else None
            if ends if recorded is None else recorded:
                frame.gate.append(Dropped(item))
                break
            results.append(None)
            group.create_task(one(position))
    if fatal:
        raise fatal[0] from ExceptionGroup("Other items", fatal[1:]) if fatal[1:] else None  # a resume retries them all
    return results + [NoOutput("The budget ran out before this item began.") for _ in items[len(results) :]]


async def perform(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An `async def` or a lambda is part of the workflow's body. Anything else is one step."""
    inner = getattr(function, "func", function)
    in_body = getattr(inner, "__name__", "") == "<lambda>" or inner in (step, ask, sleep) or is_async(function)
    if isinstance(function, Runnable) or declared_within(function) or not in_body:
        return await step(function, *args, **kwargs)
    value = function(*args, **kwargs)
    return await value if inspect.isawaitable(value) else value


def is_fatal(error: Exception) -> bool:
    """Whether the set-up is at fault, and not the input, so that going on would hide it."""
    return isinstance(error, JournalError) or (isinstance(error, RunFailed) and error.reason in _FATAL)


def check_count(setting: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise ConfigError(f"{setting} must be a whole number, {least} or more, not {value!r:.80}.")


def check_runnable(setting: str, function: object) -> None:
    if not (callable(function) or isinstance(function, Runnable)):
        raise ConfigError(f"{setting} takes a function, a tool or an agent, not {function!r:.80}.")
