"""The SQLite file: creating it, refusing one that cannot be trusted, and its transactions."""

import contextlib
import functools
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..errors import JournalError
from .database import Appended, Connection, databases
from .schema import FORMAT, TABLES, check_format

T = TypeVar("T")

MEMORY = ":memory:"
_APPLICATION = 0x5452_4E31
_BUSY_SECONDS = 30
_CHECKPOINT_PAGES = 1000  # SQLite's default
_ROWS_A_STATEMENT = 100
_CHECKED_BYTES = 32 << 20  # a larger file would slow every start; its pages are checked as they are read
_ADVICE = {
    "FULL": "The disk is full. Free some space, then resume.",
    "IOERR": "The disk may be full or failing. Mend that, then resume.",
    "BUSY": f"Another process has held its lock for {_BUSY_SECONDS} s.",
    "CORRUPT": "It is corrupt, and was left as it is. Restore it from a backup, or set TIGHTREIN_DB to a new file.",
    "NOTADB": "It is corrupt or not a journal, and was left as it is. Restore it, or set TIGHTREIN_DB to a new file.",
}
_NOT_WRITABLE = "Make the file and its folder writable, or set TIGHTREIN_DB to a path that is."

log = logging.getLogger("tightrein")
_forking: "dict[int, list[Sqlite]]" = {}  # by thread, since two may fork at once


@functools.cache
def _append_sql(count: int) -> str:
    return f"""
        INSERT INTO entries (run, body)
        WITH new (run, epoch, intent, body) AS (VALUES {", ".join(["(?, ?, ?, ?)"] * count)})
        SELECT new.run, new.body FROM new CROSS JOIN runs
        WHERE runs.key = new.run AND runs.epoch = new.epoch AND NOT (new.intent AND runs.status = 'cancelled')"""


class _Connection(sqlite3.Connection):
    def lock(self, name: str) -> None:
        """A writer already has the whole file."""

    def lock_trees(self, *keys: int) -> None:
        """Likewise."""

    def append(self, rows: list[Appended]) -> int:
        added = 0
        for start in range(0, len(rows), _ROWS_A_STATEMENT):
            part = rows[start : start + _ROWS_A_STATEMENT]
            added += self.execute(_append_sql(len(part)), [value for row in part for value in row]).rowcount
        return added


class Sqlite:
    """One lazy connection, used by one thread at a time. Once it is open, a second one takes the reads."""

    def __init__(self, path: str, cache_kb: int = 2000) -> None:
        self.path, self._cache_kb = path, cache_kb
        self._reader: Sqlite | None = None
        self._lock = threading.RLock()
        self._connection: _Connection | None = None
        self._synced: bool | None = None
        self._waits: bool | None = True
        self._inode = 0
        self._retired = False
        databases.add(self)

    def exists(self) -> bool:
        return self.path == MEMORY or os.path.exists(self.path)

    def replaced(self) -> bool:
        """Whether the open file was deleted or swapped, so that whatever is written to it would be lost."""
        try:
            return bool(self._inode) and os.stat(self.path).st_ino != self._inode
        except OSError:
            return True

    def read(self, work: Callable[[Connection], T], *, brief: bool = False) -> T:
        if brief or not self._inode:
            return self._transact("BEGIN", work, self._synced)
        if not (reader := self._reader):
            # Each commit empties its cache, and each thread that fills it again keeps that memory.
            reader = Sqlite(self.path, cache_kb=256)
            reader._inode, reader._retired, self._reader = self._inode, self._retired, reader
        return reader.read(work, brief=True)

    def write(self, work: Callable[[Connection], T], *, synced: bool = True) -> T:
        """A transaction that is not synced survives the process but not the machine."""
        if synced:
            self._refuse_if_gone()
        return self._transact("BEGIN IMMEDIATE", work, synced)

    def try_write(self, sql: str, values: list[object]) -> int | None:
        """One statement, not synced, that waits for no lock or checkpoint. Gives its changes, or None."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if (db := self._connection) is None or db.in_transaction:
                return None
            self._set_up(db, synced=False, waits=False)
            before = db.total_changes
            db.execute(sql, values)
            return db.total_changes - before
        except sqlite3.Error:
            return None  # `write` waits, or says what is wrong
        finally:
            self._lock.release()

    def _set_up(self, db: _Connection, synced: bool | None, waits: bool) -> None:
        if synced is not None and synced != self._synced:
            db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._synced = synced
        if waits != self._waits:
            self._waits = None
            db.execute(f"PRAGMA busy_timeout = {int(_BUSY_SECONDS * 1000) * waits}")
            db.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES * waits}")
            self._waits = waits

    def _transact(self, begin: str, work: Callable[[Connection], T], synced: bool | None) -> T:
        with self._lock:
            try:
                db = self._connection or self._connect()
                self._set_up(db, synced, waits=True)
                with db:
                    db.execute(begin)
                    return work(db)
            except (sqlite3.Error, OSError) as error:
                code = getattr(error, "sqlite_errorname", "_FULL" if "space" in str(error) else "_").split("_")[1]
                advice = _ADVICE.get(code, _NOT_WRITABLE)
                raise JournalError(f"The journal {self.path} cannot be used: {error}. {advice}") from error

    def _connect(self) -> _Connection:
        self._refuse_if_gone()
        if not self.exists():
            _create_file(Path(self.path))
        db = sqlite3.connect(
            self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, factory=_Connection
        )
        try:
            if self._is_empty(db):
                self._create_tables(db)
            elif self._is_checked() and _one(db, "PRAGMA quick_check(1)") != "ok":
                raise JournalError(f"The journal {self.path} fails SQLite's check. {_ADVICE['CORRUPT']}")
            db.execute(f"PRAGMA cache_size = -{self._cache_kb}")
            self._inode = 0 if self.path == MEMORY else os.stat(self.path).st_ino
        except BaseException:
            db.close()
            raise
        self._connection, self._synced, self._waits = db, None, True
        return db

    def _is_checked(self) -> bool:
        return not self._inode and os.path.getsize(self.path) <= _CHECKED_BYTES

    def _refuse_if_gone(self) -> None:
        # Entries in a deleted file are lost, and in a new one the keys of these runs would name others.
        if self._retired or (self._inode and self.replaced()):
            raise JournalError(f"The journal {self.path} was deleted or replaced while it was in use.")

    def _is_empty(self, db: _Connection) -> bool:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION:
            raise JournalError(f"{self.path} is another program's database. Give the journal a file of its own.")
        check_format(self.path, version)
        return not tables

    def _create_tables(self, db: _Connection) -> None:
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that `prune` can shrink a file that is in use
                db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # This pragma ignores the busy timeout when two processes create the file together.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._is_empty(db):
                for statement in (
                    *TABLES,
                    f"PRAGMA application_id = {_APPLICATION}",
                    f"PRAGMA user_version = {FORMAT}",
                ):
                    db.execute(statement)
                log.log(logging.DEBUG if self.path == MEMORY else logging.INFO, "Created the journal %s", self.path)

    def size(self) -> int:
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self.read(lambda db: db.execute(sql).fetchone()[0]))

    def shrink(self) -> bool:
        def free(db: Connection) -> bool:
            pages, until = db.execute("PRAGMA freelist_count").fetchone()[0], time.monotonic() + 0.05
            while pages and time.monotonic() < until:
                db.execute("PRAGMA incremental_vacuum(1)").fetchall()
                pages -= 1
            return bool(pages and db.execute("PRAGMA auto_vacuum").fetchone()[0])

        if not (more := self.write(free, synced=False)):
            # The file shrinks only once the log is moved into it. This waits for nobody.
            self._transact("PRAGMA wal_checkpoint(PASSIVE)", lambda _: None, None)
        return more

    def retire(self) -> None:
        """Closes for good."""
        self._retired = True
        if self._reader:
            self._reader.retire()
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._connection and (self._retired or self.path != MEMORY):
                self._connection.close()
                self._connection = None


def _one(db: _Connection, sql: str) -> object:
    return db.execute(sql).fetchone()[0]


def _create_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent.name == ".tightrein":
        (path.parent / ".gitignore").write_text("*\n")
    # Only a new file is opened: closing a handle on one that SQLite has open would drop its locks.
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _before_fork() -> None:
    # A child that inherits a connection believes it holds the parent's file locks, which can lose commits.
    for database in [each for each in list(databases) if isinstance(each, Sqlite)]:
        database._lock.acquire()
        _forking.setdefault(threading.get_ident(), []).append(database)
        database.close()


def _after_fork() -> None:
    for database in _forking.pop(threading.get_ident(), ()):
        database._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
