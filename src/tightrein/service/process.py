"""One process of a service, from its start to its drain."""

import asyncio
import contextlib
import faulthandler
import logging
import signal
import socket
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from ..journal import notices, queue
from ..journal.sqlite import Sqlite
from . import local_queue
from .host import Host
from .schedules import keep_time
from .worker import Worker

if TYPE_CHECKING:
    import uvicorn

_HUNG_SECONDS = 300.0

log = logging.getLogger("tightrein")


async def work(host: Host, listener: socket.socket | None = None, stop: asyncio.Event | None = None) -> None:
    """Advances runs, and answers HTTP on `listener`, until `stop` is set: by default, by SIGTERM or Ctrl-C."""
    worker, watchers = Worker(host), [] if stop else [asyncio.create_task(_exit_if_hung())]
    stop = stop or _on_signal()
    if isinstance(host.store.database, Sqlite):
        deliver = local_queue.deliver
    else:
        from . import fleet

        deliver = fleet.deliver
    for agent in host.runnables:
        set_to = partial(notices.set_expiry, agent=agent, seconds=host.settings.expire or 0)
        await asyncio.to_thread(host.store.database.write, set_to)
    for agent, count in (await asyncio.to_thread(host.store.database.read, queue.depth)).items():
        if agent not in host.runnables:
            log.warning(
                "%r is not served here, and has %d queued runs. Serve it elsewhere, or cancel them.", agent, count
            )
    server = _server(host) if listener else None
    serving = [asyncio.create_task(server.serve([listener]))] if server and listener else []
    tasks = [asyncio.create_task(each) for each in (deliver(worker), keep_time(host), stop.wait())]
    try:
        done, _ = await asyncio.wait([*tasks, *serving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        host.draining = True
        for task in tasks:
            task.cancel()
        await worker.drain()
        if server:
            server.should_exit = True
        # Not for ever: a library that swallows its cancellation gets another as the loop closes.
        await asyncio.wait([asyncio.gather(*tasks, *serving, return_exceptions=True)], timeout=5)
        for task in watchers:
            task.cancel()
    for task in done:
        task.result()


async def _exit_if_hung() -> None:
    """A thread renews the leases, so code that blocks the event loop would keep all its runs for ever."""
    try:
        while True:
            faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True, file=2)
            await asyncio.sleep(_HUNG_SECONDS / 30)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _on_signal() -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def caught() -> None:
        stop.set()
        for number in (signal.SIGTERM, signal.SIGINT):  # a second one ends the process at once, as a crash would
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, caught)
    return stop


def _server(host: Host) -> "uvicorn.Server":
    import uvicorn

    from .api import build

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield  # it goes on answering while the worker drains

    options = {"log_level": "warning", "access_log": False, "server_header": False, "timeout_graceful_shutdown": 2}
    return Server(uvicorn.Config(build(host), **options))  # type: ignore[arg-type]
