"""Becoming a run's owner: by starting it, or by taking over one that is parked, failed, or whose owner died."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import ConfigError, RunConflict, RunNotFound
from ..journal.database import Connection
from ..journal.entries import Allowance, Picture, Started
from ..journal.leases import Lease, any_caps
from ..journal.store import Row, Store, Tree
from ..messages import Image
from . import pictures
from .budget import Budget
from .gate import Gate
from .record import Record, fold
from .run import Run, load_run
from .stand_in import standing

POLL_SECONDS = 0.05
SAMPLE = "@sample"  # ends the target of a ready app that runs on its bundled config
# Each is told of a root that this process has come to own, with the entries that were there before.
watchers: list[Callable[[Store, Row, Tree], None]] = []


@dataclass(frozen=True)
class Claim:
    """A caller's request to advance a run. One with no input is a resume."""

    agent: str
    id: str
    scope: str
    input: str | None = None
    session: str | None = None
    budget: Budget | None = None
    deps: object = None
    target: str = ""
    images: tuple[Image, ...] = ()
    parent: tuple[Gate, str] | None = None  # and the step in it
    default_cost: bool = False  # it is kept, though a limit on tokens would lift it
    unasked: bool = False  # a worker's, which waits for no other owner and takes up no run that has ended

    def __post_init__(self) -> None:
        for name, value in (("id", self.id), ("scope", self.scope or None), ("session", self.session)):
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= 512 and value.isprintable()):
                raise ConfigError(f"{name}={value!r:.80} must be a string of 1 to 512 printable characters.")
        if not self.agent.isprintable():
            raise ConfigError(f"Agent(name={self.agent!r:.80}) must be printable.")
        if self.input is not None and not self.input.strip():
            raise ConfigError("The input is empty, so there is nothing to ask the model.")
        if not isinstance(self.budget, Budget | None):
            raise ConfigError(f'budget={self.budget!r} must be a Budget, such as Budget(cost="$0.50").')


def first_entry(claim: Claim, images: tuple[Picture, ...], target: str) -> Started:
    budget = Allowance(**vars(claim.budget)) if claim.budget else None
    step, has_deps = claim.parent[1] if claim.parent else "", claim.deps is not None
    return Started(claim.input or "", secrets.token_hex(8), has_deps, target, budget, images, step, claim.default_cost)


async def own(store: Store, claim: Claim) -> tuple[Gate, Row | None] | Run[Any]:
    """Returns the run's gate and its row as it was before, or the run itself if there is nothing left to do."""
    parent = claim.parent[0] if claim.parent else None
    if claim.input is not None:
        images = pictures.name(claim.images)
        started = first_entry(claim, (*images,), claim.target)
        if stand_in := standing.get():
            started = stand_in.started(claim.id, started)

        def create(db: Connection) -> tuple[Row, Lease | None] | None:
            if _is_gone(store, parent, db) or store.was_pruned(db, claim.scope, claim.id):
                return None
            row, lease = store.create(
                db, claim.scope, claim.id, claim.agent, claim.session, started, parent.row.key if parent else None
            )
            if lease:
                store.keep_images(db, images)
                store.leases.capped = any_caps(db)
            return row, lease

        if (made := await store.commits.submit(create)) and made[1]:
            for watch in () if parent else watchers:
                watch(store, made[0], [])
            return Gate(store, made[0], made[1], Record([started]), claim.deps, parent), None
    waited = False
    while True:
        if parent:
            parent.check()
        try:
            run = await load_run(store, claim.scope, claim.id)
        except RunNotFound:
            pruned = partial(store.was_pruned, scope=claim.scope, id=claim.id)
            if store.database.exists() and await store.commits.submit(pruned):
                raise RunConflict(f"Run {claim.id!r} has ended and was pruned, so it does not run again.") from None
            if claim.input is None:
                raise
            return await own(store, claim)  # its session refused it, so its first caller withdrew it
        seen = run._row
        refuse_conflict(run, claim)
        if claim.unasked and (store.is_live(seen) or run.status not in ("queued", "running", "waiting")):
            return run
        if store.is_live(seen):
            await _outlast(store, seen)
            waited = True
            continue
        if not _goes_on(run, claim, waited):
            return run
        if run._record.started.deps and claim.deps is None:
            raise ConfigError(f"Run {run.id!r} was started with deps=, which are not recorded. Pass them again.")
        if taken := await store.commits.submit(partial(_take, store, seen, parent, claim.unasked)):
            row, lease, tree = taken
            for watch in () if parent else watchers:
                watch(store, row, tree)
            return Gate(store, row, lease, fold(store, tree), claim.deps, parent), seen


def _goes_on(run: Run[Any], claim: Claim, waited: bool) -> bool:
    """What the owner that we waited for came to is our answer too, unless its own caller merely went away."""
    if run.status == "failed":
        return not waited or run.reason == "interrupted"
    if run.status == "stopped":
        ran_out = run.reason in ("cost", "tokens", "time", "steps", "cap")
        return ran_out if claim.parent else not waited and claim.input is None
    return run.status in ("queued", "running", "waiting")


def _is_gone(store: Store, parent: Gate | None, db: Connection) -> bool:
    """Whether the parent was cancelled or taken over. That reached only the children that were at work by then."""
    if parent is None:
        return False
    store.leases.notice(db, [parent.lease])
    return parent.lease.lost or parent.lease.cancelled


def _take(store: Store, seen: Row, parent: Gate | None, serve: bool, db: Connection) -> tuple[Row, Lease, Tree] | None:
    taken = None if _is_gone(store, parent, db) else store.take(db, seen, serve=serve)
    if taken:
        store.leases.capped = any_caps(db)
    return taken and (*taken, store.tree(db, taken[0]))


async def _outlast(store: Store, row: Row) -> None:
    """Waits until the run's owner has finished or died."""
    while (now := await store.commits.submit(lambda db: store.find(db, row.scope, row.id))) and store.is_live(now):
        await asyncio.sleep(POLL_SECONDS)


def refuse_conflict(run: Run[Any], claim: Claim) -> None:
    if run._record.imported:
        raise RunConflict(f"Run {run.id!r} was imported, so it can be read and replayed, but not run. Use a new id.")
    if run._row.parent != (claim.parent and claim.parent[0].row.key):
        whose = "a child, and goes on only under its root. Resume that" if run._row.parent else "a root. Use a new id"
        raise RunConflict(f"Run {run.id!r} is {whose}.")
    began, now = (target.rpartition(":")[0] for target in (run._record.started.target, claim.target))
    if began and now and began.endswith(SAMPLE) != now.endswith(SAMPLE):  # or sample data would meet real accounts
        raise RunConflict(
            f"Run {run.id!r} began on {began}, so it cannot go on under {now}. Resume it by its id alone."
        )
    pairs = [("agent", run.agent, claim.agent)]
    if claim.input is not None:
        pairs += [("input", run.input, claim.input), ("session", run.session or "", claim.session or "")]
        if run._record.started.images != tuple(pictures.name(claim.images)):
            raise RunConflict(f"Run {run.id!r} has other images. Use a new id.")
    for name, recorded, given in pairs:
        if recorded != given:
            raise RunConflict(f"Run {run.id!r} has the {name} {recorded!r:.80}, not {given!r:.80}. Use a new id.")
