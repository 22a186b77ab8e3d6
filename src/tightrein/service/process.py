"""One process of a service, from its start to its drain."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from ..journal import notices
from ..journal.sqlite import Sqlite
from . import local_queue
from .host import Host
from .schedules import keep_time
from .worker import Worker

if TYPE_CHECKING:
    import uvicorn


async def work(host: Host, listener: socket.socket | None = None, stop: asyncio.Event | None = None) -> None:
    """Advances runs, and answers HTTP on `listener`, until `stop` is set: by default, by SIGTERM or Ctrl-C."""
    worker, stop = Worker(host), stop or _on_signal()
    if isinstance(host.store.database, Sqlite):
        deliver = local_queue.deliver
    else:
        from . import fleet

        deliver = fleet.deliver
    for agent in host.runnables:
        set_to = partial(notices.set_expiry, agent=agent, seconds=host.settings.expire or 0)
        await asyncio.to_thread(host.store.database.write, set_to)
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
        await asyncio.gather(*tasks, *serving, return_exceptions=True)
    for task in done:
        task.result()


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
