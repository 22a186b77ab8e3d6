"""A worker's visit to a run. It may come twice, or to two workers at once: the journal decides what is done."""

import asyncio
import contextlib
import contextvars
import logging
import time
from functools import partial
from typing import Any

from ..errors import RunFailed, RunNotFound
from ..gate.claims import Claim
from ..gate.run import Run, load_run
from ..journal import queue
from ..journal.database import Connection
from ..journal.store import Row
from ..masking import describe
from .host import Host
from .notices import tell

_AGAIN_SECONDS = 60.0  # after a visit that came to nothing, or whose worker died

log = logging.getLogger("tightrein")


class Worker:
    def __init__(self, host: Host) -> None:
        self.host, self._store = host, host.store
        self.visits: dict[int, asyncio.Task[None]] = {}  # by the run's key

    def visit(self, key: int) -> "asyncio.Task[None]":
        """The task never raises."""
        task = self.visits[key] = asyncio.create_task(
            self._visit(key, self.visits.get(key)), context=contextvars.Context()
        )
        task.add_done_callback(lambda _: self.visits.get(key) is task and self.visits.pop(key))
        return task

    async def drain(self) -> None:
        """Lets the runs end, and after a time hands back those that have not. A running write finishes."""
        if self.visits:
            log.info("Waiting up to %g s for %d runs.", self.host.settings.drain, len(self.visits))
            await asyncio.wait(self.visits.values(), timeout=self.host.settings.drain)
        for task in self.visits.values():
            task.cancel()
        await asyncio.gather(*self.visits.values(), return_exceptions=True)

    async def _visit(self, key: int, earlier: "asyncio.Task[None] | None") -> None:
        row = None
        try:
            if earlier:
                await earlier
            if row := await self._store.commits.submit(partial(self._look, key)):
                await (self._advance(row) if row.status in ("queued", "running") else self._follow_up(row))
        except Exception as error:
            log.error("Run %r was left for later: %s", row.id if row else key, describe(error))
            with contextlib.suppress(Exception):
                await self._store.commits.submit(partial(self._put_off, key))

    def _look(self, key: int, db: Connection) -> Row | None:
        """The run, if there is work to do on it now."""
        store, later = self._store, time.time() + _AGAIN_SECONDS
        if not (row := store.at(db, key)) or store.is_live(row):
            return None
        if row.status not in ("queued", "running"):
            return queue.postpone(db, row, later) if row.due and row.due <= time.time() else None
        if row.session and row.owner is None:
            store.lock_session(db, row.scope, row.session)
            ahead = store.turn_ahead(db, row)
            if ahead and (ahead.served or ahead.status == "waiting" or store.is_live(ahead)):
                queue.postpone(db, row, later)  # the end of the turn ahead makes it due again
                return None
        return row if row.served else None

    def _put_off(self, key: int, db: Connection) -> None:
        if (row := self._store.at(db, key)) and not self._store.is_live(row):
            queue.put_off(db, row, time.time() + _AGAIN_SECONDS)

    async def _advance(self, row: Row) -> None:
        host, claim = self.host, Claim(row.agent, row.id, row.scope, unasked=True)
        host.live += 1
        try:
            await host.runnables[row.agent]._driver.advance(host.store, claim, host.listeners.get((row.scope, row.id)))
        except RunFailed as failure:
            log.warning("Run %r failed: %s", row.id, failure)
        finally:
            host.live -= 1

    async def _follow_up(self, row: Row) -> None:
        """Of a run that has parked or ended: continues a timer that is due, or sends word, and plans the next visit."""
        try:
            run = await load_run(self._store, row.scope, row.id)
        except RunNotFound:
            return
        timer = _next_timer(run) if self.host.can_advance(run) else None
        if timer and timer <= time.time():
            await self._store.commits.submit(lambda db: self._store.requeue(db, run._row))
            return
        until = min(filter(None, (timer, await tell(self.host, run))), default=None)
        await self._store.commits.submit(lambda db: queue.postpone(db, row, until))


def _next_timer(run: Run[Any]) -> float | None:
    """Leaves out one that the run has been taken up since, or a timer that it cannot reach would spin a worker."""
    opened = run._record.opened.at if run._record.opened else 0
    times = (pending.until.timestamp() for pending in run.pending if pending.until and run.status == "waiting")
    return min((each for each in times if each > opened - 0.001), default=None)
