"""The cache's side tables: the values, and who is making one now. Each method runs inside a transaction.

They have one lock, since a commit touches many keys in no set order, and any value may push out any other.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from .database import Connection
from .leases import Lease, Leases

_ROW_BYTES = 200  # a row's key, times and indexes, so that tiny values are bounded too


class Found(NamedTuple):
    value: str
    made: float


class Maker(NamedTuple):
    """A step of a run. Its claim rests on the run's lease, so it lapses when the owner does."""

    run: int
    epoch: int
    step: str


@dataclass(frozen=True)
class Slot:
    """One key of the cache, as one step sees it."""

    scope: str
    key: str
    seconds: float
    lease: Lease
    step: str

    def find(self, db: Connection, after: float) -> Found | None:
        """The value, if it was begun after `after` and is within both its own lifetime and this one."""
        db.lock("cache")
        now = time.time()
        rows = db.execute(
            "UPDATE cache SET used = ? WHERE scope = ? AND key = ? AND made > ? AND expires > ? RETURNING value, made",
            (now, self.scope, self.key, max(after, now - self.seconds), now),
        ).fetchall()
        return Found(*rows[0]) if rows else None

    def claim(self, db: Connection, leases: Leases) -> Maker | None:
        """Makes this step the key's maker, or returns the live one that there is."""
        db.lock("cache")
        for run, epoch, step, owner, expires in db.execute(
            """SELECT m.run, m.epoch, m.step, r.owner, r.expires
            FROM cache_makers m JOIN runs r ON r.key = m.run AND r.epoch = m.epoch WHERE m.scope = ? AND m.key = ?""",
            (self.scope, self.key),
        ).fetchall():
            if leases.is_live(run, owner, expires):
                return Maker(run, epoch, step)
        db.execute(
            """INSERT INTO cache_makers VALUES (?, ?, ?, ?, ?)
            ON CONFLICT (scope, key) DO UPDATE SET run = excluded.run, epoch = excluded.epoch, step = excluded.step""",
            self._claim,
        )
        return None

    def release(self, db: Connection) -> None:
        db.lock("cache")
        sql = "DELETE FROM cache_makers WHERE scope = ? AND key = ? AND run = ? AND epoch = ? AND step = ?"
        db.execute(sql, self._claim)

    def put(self, db: Connection, value: str, made: float, limit: float) -> None:
        db.lock("cache")
        now, size = time.time(), len(value.encode()) + _ROW_BYTES
        db.execute("DELETE FROM cache WHERE expires <= ?", (now,))
        # A slow call that began earlier must not replace a newer value.
        db.execute("DELETE FROM cache WHERE scope = ? AND key = ? AND made <= ?", (self.scope, self.key, made))
        if size > limit / 2:
            return
        row = (self.scope, self.key, made, made + self.seconds, now, size, value)
        db.execute("INSERT INTO cache VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", row)
        if (
            db.execute("UPDATE cache_size SET at_most = at_most + ? RETURNING at_most", (size,)).fetchall()[0][0]
            > limit
        ):
            _evict(db, limit * 0.9)  # with room to spare, so that few calls pay for the scan

    @property
    def _claim(self) -> tuple[object, ...]:
        return self.scope, self.key, self.lease.key, self.lease.epoch, self.step


def _evict(db: Connection, room: float) -> None:
    """Keeps the most recently used values that fit."""
    db.execute(
        """DELETE FROM cache WHERE (scope, key) IN (
            SELECT scope, key FROM (
                SELECT scope, key, sum(size) OVER (ORDER BY used DESC, scope, key) AS total FROM cache) AS ranked
            WHERE total > ?)""",
        (room,),
    )
    db.execute("UPDATE cache_size SET at_most = (SELECT coalesce(sum(size), 0) FROM cache)")
