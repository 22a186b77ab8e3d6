"""One owner at a time: the leases that this process holds, and the thread that keeps them."""

import contextlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from ..errors import JournalError
from .database import KEYS, Connection, Database

LEASE_SECONDS = 8.0
_RENEW_SECONDS = 2.0
_WATCH_SECONDS = 0.25


class Lease:
    """The right to append to a run, for as long as the run's epoch is this one."""

    def __init__(self, key: int, epoch: int, is_child: bool) -> None:
        self.key, self.epoch, self.is_child = key, epoch, is_child
        self.lost = False
        self.cancelled = False
        self.failure: JournalError | None = None  # once an entry is missing, no later one may be written
        self.on_change: Callable[[], object] = lambda: None


class Leases:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._machine = _machine()
        self.owner = f"{self._machine} {os.getpid()} {secrets.token_hex(4)}"
        # Weak, so that a lease lapses if its event loop was abandoned, or the transaction that gave it rolled back.
        self._held: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self.idle: weakref.WeakSet[Lease] = weakref.WeakSet()  # those of runs that wait for a child
        self._lock = threading.Lock()
        self._keeping = False
        self.capped = False  # whether the journal had a cap when this process last looked

    @property
    def count(self) -> int:
        """How many runs might add to a commit."""
        return len(self._held) - len(self.idle)

    def hold(self, key: int, epoch: int, is_child: bool) -> Lease:
        with self._lock:
            lease = self._held[key] = Lease(key, epoch, is_child)
            if not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keep, name="tightrein-leases", daemon=True).start()
        return lease

    def drop(self, lease: Lease) -> None:
        lease.on_change = lambda: None  # so that the run is freed at once, not by the cycle collector
        self.idle.discard(lease)
        with self._lock:
            if self._held.get(lease.key) is lease:
                del self._held[lease.key]

    def is_live(self, key: int, owner: str | None, expires: float) -> bool:
        """Whether the run's owner may still be at work."""
        if owner == self.owner:
            return key in self._held
        if owner is None or expires < time.time():
            return False
        machine, pid, _ = owner.split(" ")
        if machine and machine == self._machine:
            try:
                os.kill(int(pid), 0)
            except OSError as error:
                return not isinstance(error, ProcessLookupError)
        return True

    def notice(self, db: Connection, leases: list[Lease] | None = None) -> None:
        """Tells the holders whose runs were cancelled or taken over. For those given, it holds until the commit."""
        db.lock_trees(*[lease.key for lease in leases or ()])
        if not (leases := self._all() if leases is None else leases):
            return
        sql = f"SELECT key, epoch, status FROM runs WHERE key IN {KEYS}"
        rows = {key: row for key, *row in db.execute(sql, [str([lease.key for lease in leases])]).fetchall()}
        for lease in leases:
            row = rows.get(lease.key)
            state = (row is None or row[0] != lease.epoch, row is not None and row[1] == "cancelled")
            if state != (lease.lost, lease.cancelled):
                lease.lost, lease.cancelled = state
                lease.on_change()

    def _all(self) -> list[Lease]:
        with self._lock:
            return list(self._held.values())

    def renew(self, db: Connection) -> bool:
        """False if a row was passed over. Waiting for one that another process has locked could cost all the leases."""
        ours = f"FROM runs WHERE owner = ? AND key IN {KEYS}"
        values = (self.owner, str([lease.key for lease in self._all() if not lease.lost]))
        sql = f"UPDATE runs SET expires = ? WHERE key IN (SELECT key {ours} /*pg FOR UPDATE SKIP LOCKED */)"
        renewed = db.execute(sql, (time.time() + LEASE_SECONDS, *values)).rowcount
        return bool(renewed == db.execute(f"SELECT count(*) {ours}", values).fetchone()[0])

    def _keep(self) -> None:
        renewed = time.monotonic()
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if not self._held:
                    self._keeping = False
                    return
            # The owner learns of a broken journal from its next append.
            with contextlib.suppress(JournalError):
                if time.monotonic() - renewed >= _RENEW_SECONDS and self._database.write(self.renew, synced=False):
                    renewed = time.monotonic()
                self._database.read(self._watch, brief=True)

    def _watch(self, db: Connection) -> None:
        self.notice(db)
        if not self.capped and any_caps(db):  # another process has set the first
            self.capped = True


def any_caps(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM caps LIMIT 1").fetchall())


def _machine() -> str:
    """Names the space in which process ids mean the same, where the system tells. A dead owner is then seen at once."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
