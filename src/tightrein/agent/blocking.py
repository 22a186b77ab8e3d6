"""Blocking calls run on one event loop in the background, so they work whether or not the caller has a loop."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")

_loops: dict[tuple[int, int], asyncio.AbstractEventLoop] = {}
_here = threading.local()


class Background(Generic[T]):
    """Work on the background loop. Leaving the `with` block early cancels it, and waits for a running write."""

    def __init__(self, work: Coroutine[Any, Any, T], on_done: Callable[[], object] = lambda: None) -> None:
        # An async tool that makes a blocking call holds up its own loop, so that call goes one loop deeper.
        self._loop = _loop(getattr(_here, "depth", 0))
        self._task: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
        self._finished = threading.Event()

        def start() -> None:
            task = self._loop.create_task(work)
            task.add_done_callback(lambda _: self._finished.set())
            task.add_done_callback(lambda _: on_done())
            self._task.set_result(task)

        self._loop.call_soon_threadsafe(start)  # carries the caller's context variables

    def result(self) -> T:
        self._finished.wait()
        return self._task.result().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # At interpreter exit the loop's thread is gone, and the run is left as a crash leaves it.
        if not self._finished.is_set() and not sys.is_finalizing():
            self._loop.call_soon_threadsafe(lambda: self._task.result().cancel())
            self._finished.wait()  # a second Ctrl-C leaves at once


def block(work: Coroutine[Any, Any, T]) -> T:
    with Background(work) as background:
        return background.result()


def _loop(depth: int) -> asyncio.AbstractEventLoop:
    key = (os.getpid(), depth)
    if key not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(key, loop) is loop:
            threading.Thread(target=_serve, args=(loop, depth), name="tightrein-loop", daemon=True).start()
        else:
            loop.close()
    return _loops[key]


def _serve(loop: asyncio.AbstractEventLoop, depth: int) -> None:
    _here.depth = depth + 1
    loop.run_forever()


@atexit.register
def _close_connections() -> None:
    for (pid, _), loop in list(_loops.items()):
        if pid == os.getpid():
            with contextlib.suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(2)
