"""Runs a user's function once, where it cannot block the event loop or take the run down with it."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Finish(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Attempt:
    """An async function runs in a task of its own, and a sync one on a daemon thread."""

    def __init__(self, function: Callable[[], Any], is_async: bool) -> None:
        loop = asyncio.get_running_loop()
        self.stoppable = is_async
        self._future: asyncio.Task[Finish] | concurrent.futures.Future[Finish]
        if is_async:
            self._future = loop.create_task(_in_task(function), context=contextvars.copy_context())
        else:
            self._future = concurrent.futures.Future()
            self._future.set_running_or_notify_cancel()
            work = (_in_thread, function, loop, self._future)
            threading.Thread(target=contextvars.copy_context().run, args=work, daemon=True).start()

    def wait(self) -> "asyncio.Future[Finish]":
        """Cancelling the wait leaves the function running."""
        future = self._future
        return asyncio.shield(future) if isinstance(future, asyncio.Task) else asyncio.wrap_future(future)

    async def finish_within(self, seconds: float) -> Finish:
        """For a function that has no effect, and so can be given up on."""
        try:
            async with asyncio.timeout(seconds):
                return await self.wait()
        except TimeoutError:
            return Finish(error=TimeoutError(f"no result after {seconds:g} s"))
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Cancels a task. A thread cannot be stopped, and is left to end by itself."""
        self._future.cancel()

    def on_finish(self, callback: Callable[[Finish], object]) -> None:
        """Calls back off the event loop, even if the loop that started a thread has closed by then."""
        self._future.add_done_callback(lambda done: threading.Thread(target=callback, args=[done.result()]).start())


async def _in_task(function: Callable[[], Any]) -> Finish:
    try:
        return Finish(await function())
    except GeneratorExit:
        raise
    except BaseException as error:  # a SystemExit here would end the loop that other runs share
        return Finish(error=error)


def _in_thread(
    function: Callable[[], Any], loop: asyncio.AbstractEventLoop, future: concurrent.futures.Future[Finish]
) -> None:
    try:
        value = function()
        if inspect.iscoroutine(value):  # a lambda or a decorator around an async function
            finish = asyncio.run_coroutine_threadsafe(_in_task(lambda: value), loop).result()
        else:
            finish = Finish(value)
    except BaseException as error:
        finish = Finish(error=error)
    future.set_result(finish)
