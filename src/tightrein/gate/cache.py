"""A step's way through the cache: it finds a value, waits for whoever is making it, or makes it."""

import asyncio
import contextlib
import hashlib
import math
import os
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import timedelta

from ..errors import ConfigError
from ..journal.cache import Found, Maker, Slot
from ..journal.database import Connection
from ..journal.entries import Entry, encode
from .claims import POLL_SECONDS
from .gate import Gate
from .record import Record, fold

_MEGABYTES = 100
_PATIENCE = 2  # makers to wait for; if none leaves a value, a queue behind the next would only add up their times

_session_wrote: weakref.WeakKeyDictionary[Gate, float] = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class Lookup:
    """On a hit, `found` holds the entries. On a miss, those put in `keep` are stored."""

    found: list[Entry] = field(default_factory=list)
    age: str = ""
    keep: list[Entry] = field(default_factory=list)


@contextlib.asynccontextmanager
async def look_up(gate: Gate, step: str, key: str, seconds: float) -> AsyncIterator[Lookup]:
    """On a miss, others who want this key wait until the block ends."""
    store, limit, lookup = gate.store, _limit(), Lookup()
    if not limit or gate.stand_in:
        yield lookup
        return
    slot = Slot(gate.row.scope, hashlib.sha256(key.encode()).hexdigest(), seconds, gate.lease, step)
    found = None

    def finish(db: Connection) -> None:
        slot.release(db)
        if lookup.keep:
            slot.put(db, "\n".join(map(encode, lookup.keep)), begun, limit)

    try:
        found = await gate.within(None, _find_or_claim(gate, slot))
        gate.check()
        # Dated from its start, since a write may land while it is made. Cut to the precision of an entry's time.
        begun = math.floor(time.time() * 1000) / 1000
        if found:
            lookup.found = store.decode(found.value.split("\n"))
            lookup.age = str(timedelta(seconds=round(max(begun - found.made, 0))))
        yield lookup
    finally:
        if not found:
            # Not awaited, so that no cancellation can skip it. The run's next commit reports a broken journal.
            store.commits.submit(finish).add_done_callback(lambda done: done.exception())


async def _find_or_claim(gate: Gate, slot: Slot) -> Found | None:
    store, after = gate.store, await _last_write(gate)
    makers: set[Maker] = set()
    while len(makers) <= _PATIENCE:
        seen = await store.commits.submit(lambda db: slot.find(db, after) or slot.claim(db, store.leases))
        if not isinstance(seen, Maker):
            return seen
        makers.add(seen)
        await asyncio.sleep(POLL_SECONDS)
    return None


async def _last_write(gate: Gate) -> float:
    """When the run or its session last changed anything. What was cached before that may no longer be true."""
    store, gate = gate.store, gate.line[-1]
    if (row := gate.row).session and gate not in _session_wrote:
        turns = await store.commits.submit(lambda db: [store.tree(db, t) for t in store.turns_before(db, row)])
        _session_wrote[gate] = max((_wrote(fold(store, tree)) for tree in turns), default=0)
    return max(_wrote(gate.record), _session_wrote.get(gate, 0))


def _wrote(record: Record) -> float:
    if not record.writes.unfinished:
        return record.writes.finished_at
    return max(record.writes.finished_at, record.ended.at) if record.ended else math.inf


def _limit() -> float:
    setting = os.environ.get("TIGHTREIN_CACHE_MB") or _MEGABYTES
    with contextlib.suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return float(setting) * 1e6
    raise ConfigError(f"TIGHTREIN_CACHE_MB={setting!r} must be a number of megabytes, or 0 for no cache.")
