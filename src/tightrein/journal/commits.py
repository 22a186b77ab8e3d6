"""Group commit: all that an event loop's runs want written goes into one transaction, on another thread."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import JournalError
from .database import Connection, Database
from .leases import Lease, Leases

T = TypeVar("T")

_GATHER_SECONDS = 0.002
_IDLE_SECONDS = 10
_LONG_SECONDS = 2
_COMMITS_HERE = 128  # in a row; only the thread's commits checkpoint the log


@functools.cache
def _append_all_sql(count: int) -> str:
    """Appends all of one run's entries, or fails on a null: it has another owner, or is cancelled."""
    run = "(SELECT key FROM runs WHERE key = ?1 AND epoch = ?2 AND status != 'cancelled')"
    rows = ", ".join(f"({'?1' if row else run}, ?{row + 3})" for row in range(count))
    return f"INSERT OR ROLLBACK INTO entries (run, body) VALUES {rows}"


class _Batch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.rows: list[tuple[Lease, bool, str]] = []
        self.jobs: list[tuple[Callable[[Connection], Any] | None, asyncio.Future[Any]]] = []
        self.synced = False
        self.timer: asyncio.TimerHandle | None = None


class Commits:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._database, self._leases = database, leases
        self._open: dict[asyncio.AbstractEventLoop, _Batch] = {}
        self._writing: set[asyncio.AbstractEventLoop] = set()
        self._queue: queue.SimpleQueue[_Batch] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = False
        self._here = 0

    def append(self, lease: Lease, body: str, *, intent: bool) -> None:
        """Joins the next commit. A refusal or a failure shows on the lease."""
        self._batch().rows.append((lease, intent, body))

    def submit(self, work: Callable[[Connection], T] | None = None, *, synced: bool = False) -> "asyncio.Future[T]":
        """Does `work` after all that was appended so far. The future is done once both are committed."""
        batch = self._batch()
        batch.synced |= synced
        future: asyncio.Future[T] = batch.loop.create_future()
        batch.jobs.append((work, future))
        if batch.timer and len(batch.jobs) >= self._leases.count:
            self._send(batch)
        return future

    def commit_here(self, lease: Lease) -> bool:
        """Commits a lone run's entries, not synced, without the trip to the thread, which costs more than they do.

        False if that would mean waiting, or they must go by `submit` for another reason.
        """
        batch = self._open.get(loop := asyncio.get_running_loop())
        if not batch or batch.jobs or loop in self._writing or lease.failure or not 0 < len(batch.rows) <= 4:
            return False
        self._here += 1
        if not self._here % _COMMITS_HERE or any(row[0] is not lease for row in batch.rows):
            return False
        sql = _append_all_sql(len(batch.rows))
        if not self._database.try_write(sql, [lease.key, lease.epoch, *[row[2] for row in batch.rows]]):
            return False
        batch.rows.clear()
        return True

    def _batch(self) -> _Batch:
        loop = asyncio.get_running_loop()
        batch = self._open.get(loop)
        if batch is None:
            batch = self._open[loop] = _Batch(loop)
            loop.call_soon(self._offer, batch)
        return batch

    def _offer(self, batch: _Batch) -> None:
        """Sends the batch, after a moment's wait if other live runs might yet share its commit."""
        if not (batch.rows or batch.jobs):  # `commit_here` took them
            del self._open[batch.loop]
        elif len(batch.jobs) >= self._leases.count:
            self._send(batch)
        elif batch.timer is None:
            batch.timer = batch.loop.call_later(_GATHER_SECONDS, self._send, batch)

    def _send(self, batch: _Batch) -> None:
        loop = batch.loop
        if loop in self._writing or self._open.get(loop) is not batch:
            return
        if batch.timer:
            batch.timer.cancel()
        self._writing.add(loop)
        with self._lock:
            self._queue.put(self._open.pop(loop))
            if not self._started:
                self._started = True
                threading.Thread(target=self._serve, name="tightrein-journal", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._commit(self._queue.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._started = False
                        return

    def _commit(self, batch: _Batch) -> None:
        results: list[Any]
        try:
            results = self._database.write(functools.partial(self._write, batch), synced=batch.synced)
        except Exception as error:
            for lease, _, _ in batch.rows:
                lease.failure = JournalError(str(error))
            results = [JournalError(str(error)) for _ in batch.jobs]
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            batch.loop.call_soon_threadsafe(self._finish, batch, results)

    def _write(self, batch: _Batch, db: Connection) -> list[Any]:
        rows = [row for row in batch.rows if not row[0].failure]
        db.lock_trees(*[lease.key for lease, _, _ in rows if lease.is_child])  # an append locks its own run's row
        if rows and db.append([(lease.key, lease.epoch, intent, body) for lease, intent, body in rows]) != len(rows):
            self._leases.notice(db, [row[0] for row in rows])
        results, renewed = [], time.monotonic()
        for work, _ in batch.jobs:
            results.append(work and work(db))
            if work and time.monotonic() - renewed > _LONG_SECONDS:  # a long commit keeps the leases' thread out
                self._leases.renew(db)
                renewed = time.monotonic()
        return results

    def _finish(self, batch: _Batch, results: list[Any]) -> None:
        for (_, future), result in zip(batch.jobs, results, strict=True):
            if not future.done():
                (future.set_exception if isinstance(result, JournalError) else future.set_result)(result)
        self._writing.discard(batch.loop)
        if waiting := self._open.get(batch.loop):
            batch.loop.call_soon(self._send, waiting)
