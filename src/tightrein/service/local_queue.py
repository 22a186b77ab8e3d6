"""On SQLite a worker takes its runs straight from the journal."""

import asyncio
import contextlib
import logging

from ..errors import JournalError
from ..journal import queue
from ..journal.database import Connection
from .worker import Worker

_POLL_SECONDS = 0.25  # for timers, and for what other processes have queued

log = logging.getLogger("tightrein")


async def deliver(worker: Worker) -> None:
    """Keeps the worker's slots filled until it is cancelled."""
    host, loop, news = worker.host, asyncio.get_running_loop(), asyncio.Event()

    def announce(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(news.set)

    def due(db: Connection) -> list[tuple[int, str, float]]:
        sql, values = queue.due_runs(host.runnables)
        return db.execute(f"{sql} LIMIT {limit}", values).fetchall()

    host.store.announce = announce
    while True:
        news.clear()
        if (free := host.settings.slots - len(worker.visits)) > 0:
            limit = free + len(worker.visits) - host.live  # a visit that has yet to take its run leaves it due
            try:
                found = await host.store.commits.submit(due)
            except JournalError as error:
                log.error("%s", error)
                await asyncio.sleep(5)
                continue
            for key in [*dict.fromkeys(key for key, _, _ in found if key not in worker.visits)][:free]:
                worker.visit(key).add_done_callback(lambda _: news.set())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await news.wait()
