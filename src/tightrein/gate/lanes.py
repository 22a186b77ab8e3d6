"""A part of a workflow's body that is watched: which steps it took, and whether it needs the slot that it holds."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .frames import Frame

T = TypeVar("T")

lane: ContextVar["Lane | None"] = ContextVar("lane", default=None)


class Lane:
    """It begins with one of `slots`, lends it out while it only waits, and takes one again before its next step."""

    def __init__(self, frame: "Frame", slots: asyncio.Semaphore | None = None) -> None:
        self.steps: list[str] = []
        self._frame, self._outer, self._slots, self._turn = frame, lane.get(), slots, asyncio.Lock()
        self._holds, self._running, self._waiting = True, 0, 0
        self._changed, self.abandoned = asyncio.Event(), False

    def took(self, frame: "Frame", key: str) -> None:
        if self.abandoned:
            raise asyncio.CancelledError
        if frame is self._frame:  # not a step of a child's
            self.steps.append(key)
        if self._outer:
            self._outer.took(frame, key)

    async def run(self, work: Callable[..., Awaitable[T]], *args: object) -> T:
        self.count(running=1)
        try:
            await self._hold()
            return await work(*args)
        finally:
            self.count(running=-1)

    def count(self, *, running: int = 0, waiting: int = 0) -> None:
        self._running += running
        self._waiting += waiting
        self._changed.set()
        if self._slots and self._holds and self._waiting and not self._running:
            self._holds = False
            self._slots.release()
        if self._outer:
            self._outer.count(running=running, waiting=waiting)

    async def settle(self) -> None:
        """Waits for the branches that `gather` leaves running after one has failed."""
        while True:
            self._changed.clear()
            for _ in range(16):  # a branch whose step has just ended needs a few turns to reach its next
                self._frame.ticks += 1
                await asyncio.sleep(0)
            if not (self._changed.is_set() or self._running or self._waiting):
                return
            await self._changed.wait()

    def close(self) -> None:
        """Gives the slot back for good, once any write that it left running has ended."""
        self._waiting += 1
        self.count()

    async def _hold(self) -> None:
        if self._outer:
            await self._outer._hold()
        async with self._turn:
            if self._slots and not self._holds:
                await self._slots.acquire()
                self._holds = True
