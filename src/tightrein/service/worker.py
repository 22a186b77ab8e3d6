"""A worker's visit to a run. It may come twice, or to two workers at once: the journal decides what is done."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from functools import partial
from typing import Any

from ..errors import JournalError, RunFailed, RunNotFound
from ..gate.claims import Claim, own
from ..gate.run import Run, load_run
from ..journal import queue
from ..journal.database import Connection
from ..journal.entries import Ended
from ..journal.store import Row
from ..masking import describe
from .host import Host
from .notices import tell

_AGAIN_SECONDS = 60.0  # after a visit that came to nothing, or whose worker died
_SOON_SECONDS = 2.0
_MOST_DEATHS = 5

log = logging.getLogger("tightrein")


class Worker:
    def __init__(self, host: Host) -> None:
        self.host, self._store = host, host.store
        self.visits: dict[int, asyncio.Task[None]] = {}  # by the run's key
        self._wanted: set[int] = set()  # the runs that are yet to be looked at
        self._trials: dict[int, float] = {}  # by a suspect run's key, until when no other may start

    def visit(self, key: int) -> "asyncio.Task[None]":
        """The task never raises. If the run is being visited, that task looks again afterwards."""
        self._wanted.add(key)
        if key not in self.visits:
            self.visits[key] = asyncio.create_task(self._visit(key), context=contextvars.Context())
        return self.visits[key]

    async def drain(self) -> None:
        """Lets the runs end, and after a time hands back those that have not. A running write finishes."""
        if self.visits:
            log.info("Waiting up to %g s for %d runs.", self.host.settings.drain, len(self.visits))
            await asyncio.wait(self.visits.values(), timeout=self.host.settings.drain)
        for task in self.visits.values():
            task.cancel()
        await asyncio.gather(*self.visits.values(), return_exceptions=True)

    async def _visit(self, key: int) -> None:
        try:
            while key in self._wanted and not self.host.draining:
                self._wanted.remove(key)
                await self._once(key)
        finally:
            del self.visits[key]

    async def _once(self, key: int) -> None:
        row = None
        try:
            if row := await self._store.commits.submit(partial(self._look, key)):
                await (self._advance(row) if row.status in ("queued", "running") else self._follow_up(row))
        except Exception as error:
            log.error("Run %r was left for later: %s", row.id if row else key, describe(error))
            if row:  # one that was taken comes back when its lease ends
                with contextlib.suppress(JournalError):
                    await self._store.commits.submit(
                        partial(queue.put_off, row=row, until=time.time() + _AGAIN_SECONDS)
                    )
            await asyncio.sleep(1)  # the journal may still show it as due

    def _look(self, key: int, db: Connection) -> Row | None:
        """The run, if there is work to do on it now."""
        store, later = self._store, time.time() + _AGAIN_SECONDS
        if not (row := store.at(db, key)) or store.is_live(row):
            return None
        if row.status not in ("queued", "running"):
            return queue.postpone(db, row, later) if row.due and row.due <= time.time() else None
        if not row.served:
            queue.postpone(db, row, None)
            return None
        if row.session and row.owner is None:
            store.lock_session(db, row.scope, row.session)
            ahead = store.turn_ahead(db, row)
            if ahead and (ahead.served or ahead.status == "waiting" or store.is_live(ahead)):
                # The end of the turn ahead makes it due again. The death of a script that runs that turn does not.
                watch = not ahead.served and ahead.status != "waiting"
                queue.postpone(db, row, time.time() + _SOON_SECONDS if watch else later)
                return None
        return queue.recover(db, row, time.time() + _SOON_SECONDS) if row.owner or row.deaths else row

    async def _advance(self, row: Row) -> None:
        """Runs that have died twice at one place take turns, until it is clear whose fault that was."""
        host = self.host
        claim = Claim(row.agent, row.id, row.scope, target=host.targets.get(row.agent, ""), unasked=True)
        if row.deaths >= _MOST_DEATHS:
            return await self._give_up(claim)
        if row.deaths >= 2:
            if any(until > time.monotonic() for until in self._trials.values()):
                return None  # it is due again soon
            self._trials[row.key] = time.monotonic() + _SOON_SECONDS if row.deaths == 2 else math.inf
        host.live += 1
        try:
            await host.runnables[row.agent]._driver.advance(host.store, claim, host.listeners.get((row.scope, row.id)))
        except RunFailed as failure:
            log.warning("Run %r failed: %s", row.id, failure)
        finally:
            host.live -= 1
            self._trials.pop(row.key, None)

    async def _give_up(self, claim: Claim) -> None:
        if not isinstance(owned := await own(self._store, claim), Run):
            text = f"Its worker died or hung {_MOST_DEATHS} times at the same place. Mend the code, then resume it."
            log.error("Run %r failed: %s", claim.id, text)
            try:
                await owned[0].close(Ended("failed", "crash", text))
            finally:
                owned[0].leave()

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
