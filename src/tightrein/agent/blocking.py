"""Blocking calls run on one event loop in the background, so they work whether or not the caller has a loop."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[tuple[int, int], asyncio.AbstractEventLoop] = {}
_here = threading.local()


def block(work: Coroutine[Any, Any, T]) -> T:
    # An async tool that makes a blocking call holds up its own loop, so that call goes one loop deeper.
    loop = _loop(getattr(_here, "depth", 0))
    started: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
    finished = threading.Event()

    def start() -> None:
        task = loop.create_task(work)
        task.add_done_callback(lambda _: finished.set())
        started.set_result(task)

    loop.call_soon_threadsafe(start)  # carries the caller's context variables
    try:
        finished.wait()
    except KeyboardInterrupt:
        loop.call_soon_threadsafe(started.result().cancel)
        finished.wait()  # for a running write; a second Ctrl-C leaves at once
        raise
    return started.result().result()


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
