"""Where in a body a task stands, so that identical steps of two branches keep their own results on a resume.

A place is a checksum of the task's last step, or of where the task was made. No finishing order changes it.
"""

import asyncio
import contextlib
import zlib
from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .frames import Frame

current: ContextVar["Frame | None"] = ContextVar("frame", default=None)
_place: ContextVar[tuple[object, int]] = ContextVar("place", default=(None, 0))


def place(frame: "Frame") -> int:
    within, checksum = _place.get()
    return checksum if within is frame else 0


def move(frame: "Frame", past: str, start: int = 0) -> None:
    _place.set((frame, zlib.crc32(past.encode(), start)))


class _Factory:
    """Makes tasks as the loop did before. asyncio has no other way to tell which task made another."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.users = inner, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        frame = current.get() if options.get("context") is None else None
        if frame is None or not frame.gate.in_workflow or loop is not frame.gate.loop:
            return self._make(loop, work, options)
        here = place(frame)
        move(frame, "branch", here)
        context = copy_context()
        move(frame, "trunk", here)
        task = context.run(self._make, loop, work, options)
        frame.watch_over(task)
        return task

    def _make(self, loop: asyncio.AbstractEventLoop, work: Any, options: dict[str, Any]) -> Any:
        return self.inner(loop, work, **options) if self.inner else asyncio.Task(work, loop=loop, **options)


@contextlib.contextmanager
def tracking(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Gives each task that a body makes a place of its own."""
    found = loop.get_task_factory()
    factory = found if isinstance(found, _Factory) else _Factory(found)
    factory.users += 1
    loop.set_task_factory(factory)
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.inner)
