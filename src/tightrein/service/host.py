"""What one process serves: its agents, their journal, and the queue of runs that the journal holds."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..agent.runnable import Runnable
from ..agent.streaming import Emit
from ..errors import RunConflict, SessionBusy
from ..gate import pictures
from ..gate.claims import Claim, first_entry, refuse_conflict
from ..gate.rates import time_in_queue
from ..gate.record import Record
from ..gate.run import Run, load_run
from ..journal import queue
from ..journal.database import Connection
from ..journal.store import Row, Store
from .settings import Settings

_DEPTH_SECONDS = (0.5, 0.05)  # for which a count of the queue is trusted: while it has room, and once it is full


class QueueFull(Exception):
    """The task was not stored. It can be sent again later."""


@dataclass
class Host:
    store: Store
    runnables: Mapping[str, Runnable[Any, Any]]  # by name
    settings: Settings = field(default_factory=Settings)
    declared: Sequence[object] = ()  # all that the target holds, such as its schedules and caps
    targets: Mapping[str, str] = field(default_factory=dict)  # by name, what `tightrein resume` would load
    # By scope and id. One that is here when this process takes the run up is given its events as they happen.
    listeners: dict[tuple[str, str], Emit] = field(default_factory=dict)
    live: int = 0  # runs that this process is advancing
    draining: bool = False
    _depth: int = 0
    _counted: float = float("-inf")

    async def submit(self, claim: Claim, webhook: str | None = None) -> tuple[Run[Any], bool]:
        """Stores a task, synced to disk. Returns its run, and False if the same task was there already."""
        store, images = self.store, pictures.name(claim.images)
        started = first_entry(claim, (*images,), self.targets.get(claim.agent, ""))

        def create(db: Connection) -> tuple[Row | None, str]:
            if store.find(db, claim.scope, claim.id):
                return None, "known"
            if store.was_pruned(db, claim.scope, claim.id):
                return None, "pruned"
            if claim.session and (ahead := queue.waiting_turn(store, db, claim.scope, claim.session)):
                return ahead, "busy"
            if self._is_full(db):
                return None, "full"
            wait = time_in_queue(db, claim.agent, self.runnables[claim.agent]._driver.rate)
            row, made = store.submit(db, claim.scope, claim.id, claim.agent, claim.session, started, webhook, wait)
            store.keep_images(db, images if made else {})
            return row, "made" if made else "known"

        row, outcome = await store.commits.submit(create, synced=True)
        if outcome == "pruned":
            raise RunConflict(f"Run {claim.id!r} has ended and was pruned, so it does not run again.")
        if outcome == "full":
            raise QueueFull(f"The queue holds {self.settings.max_queue:,} runs, which is its limit. Try again later.")
        if row and outcome == "busy":
            busy = SessionBusy(f"Run {row.id!r} of session {row.session!r} is waiting. Decide or cancel it first.")
            busy.run = await load_run(store, row.scope, row.id)
            raise busy
        if row and outcome == "made":
            return Run(store, row, Record([started])), True
        refuse_conflict(run := await load_run(store, claim.scope, claim.id), claim)
        return run, False

    def can_advance(self, run: Run[Any]) -> bool:
        """False for a child, a copy, another program's agent, and a run whose deps only its caller has."""
        record = run._record
        return run.agent in self.runnables and not (run._row.parent or record.imported or record.started.deps)

    async def adopt(self, run: Run[Any]) -> None:
        """Call it before deciding one of a root's pendings, so that the decision queues the run wherever it began."""
        if self.can_advance(run) and not run._row.served:
            await self.store.commits.submit(lambda db: queue.adopt(db, run._row.key))

    def _is_full(self, db: Connection) -> bool:
        if time.monotonic() - self._counted > _DEPTH_SECONDS[self._depth >= self.settings.max_queue]:
            self._depth, self._counted = sum(queue.depth(db).values()), time.monotonic()
        self._depth += 1
        return self._depth > self.settings.max_queue
