"""The questions asked of a journal and the changes made to it. Methods that take `db` run inside a transaction."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from ..errors import ConfigError, JournalError, RunNotFound
from ..messages import Image
from .commits import Commits
from .database import Again, Connection, Database
from .entries import Decided, Ended, Entry, Picture, Started, Status, decode, encode
from .leases import LEASE_SECONDS, Lease, Leases
from .sqlite import MEMORY, Sqlite

Location: TypeAlias = str | os.PathLike[str] | None

DEFAULT_PATH = os.path.join(".tightrein", "runs.db")
_NEXT_TURN = "(SELECT coalesce(max(turn), 0) + 1 FROM runs WHERE scope = :scope AND session = :session)"
TREE = """(WITH RECURSIVE tree (key) AS (
    SELECT key FROM runs WHERE key = ? UNION ALL SELECT runs.key FROM runs JOIN tree ON runs.parent = tree.key)
    SELECT key FROM tree)"""  # the keys of a run and of all below it


class Row(NamedTuple):
    """A run's place in the journal. No scope is stored as ""."""

    key: int
    scope: str
    id: str
    agent: str
    session: str | None
    turn: int
    status: Status
    created: float
    owner: str | None
    epoch: int
    expires: float
    parent: int | None
    served: int  # 1 once it is the workers' task to see it to its end
    due: float | None  # when a worker should next look at it
    webhook: str | None
    deaths: int  # how many of its owners have died since its last result
    progress: int  # how many results it had when that was counted


Tree: TypeAlias = list[tuple[Row, list[str]]]


class Store:
    def __init__(self, path: str) -> None:
        self.database = _postgres(path) if "://" in path else Sqlite(path)
        self.path = self.database.path
        self.leases = Leases(self.database)
        self.commits = Commits(self.database, self.leases)
        self.announce: Callable[[Connection, Row], None] = lambda db, row: None  # a run is due now

    def at(self, db: Connection, key: int) -> Row | None:
        return next(iter(self.rows(db, "WHERE key = ?", key)), None)

    def root(self, db: Connection, key: int) -> Row | None:
        row = self.at(db, key)
        while row and row.parent:
            row = self.at(db, row.parent)
        return row

    def find(self, db: Connection, scope: str, id: str) -> Row | None:
        return next(iter(self.rows(db, "WHERE scope = ? AND id = ?", scope, id)), None)

    def find_locked(self, db: Connection, scope: str, id: str) -> Row | None:
        """The run, whose tree no other transaction changes until this one ends."""
        if row := self.find(db, scope, id):
            db.lock_trees(row.key)
        return row and self.at(db, row.key)

    def missing(self, scope: str, id: str) -> RunNotFound:
        where = f"in scope {scope!r}" if scope else "without a scope"
        return RunNotFound(f"The journal {self.path} has no run {id!r} {where}. Check the id, scope and journal.")

    def was_pruned(self, db: Connection, scope: str, id: str) -> bool:
        return bool(db.execute("SELECT 1 FROM pruned WHERE scope = ? AND id = ?", (scope, id)).fetchall())

    def recent(self, db: Connection, limit: int, **equal: str | None) -> list[Row]:
        """The newest root runs whose columns have the given values."""
        given = {column: value for column, value in equal.items() if value is not None}
        where = " AND ".join(["parent IS NULL", *(f"{column} = ?" for column in given)])
        return self.rows(db, f"WHERE {where} ORDER BY key DESC LIMIT ?", *given.values(), limit)

    def tree(self, db: Connection, row: Row) -> "Tree":
        """The run and all below it, each after its parent. One statement, so that rows and entries agree."""
        sql = f"SELECT key, seq, body, runs.* FROM runs LEFT JOIN entries ON run = key WHERE key IN {TREE}"
        found = sorted(db.execute(sql, (row.key,)).fetchall())
        runs = [[*entries] for _, entries in itertools.groupby(found, lambda each: each[0])]
        return [(Row(*run[0][3:]), [each[2] for each in run if each[1]]) for run in runs] or [(row, [])]

    def turns_before(self, db: Connection, row: Row) -> list[Row]:
        place = (row.scope, row.session, row.turn)
        return self.rows(db, "WHERE scope = ? AND session = ? AND turn < ? ORDER BY turn", *place)

    def starts_before(self, db: Connection, row: Row) -> list[tuple[int, str, bool]]:
        """Each earlier turn's key and first entry, and whether it got as far as a model."""
        sql = """SELECT key, (SELECT body FROM entries WHERE run = key ORDER BY seq LIMIT 1),
            EXISTS (SELECT 1 FROM entries WHERE run = key AND body LIKE '{"kind":"model_intent"%')
            FROM runs WHERE scope = ? AND session = ? AND turn < ? ORDER BY turn"""
        return db.execute(sql, (row.scope, row.session, row.turn)).fetchall()

    def turn_ahead(self, db: Connection, row: Row) -> Row | None:
        """The first earlier turn of the session that is unfinished. A cancelled one may still be in a write."""
        where = (
            "WHERE scope = ? AND session = ? AND turn < ? AND (status IN ('waiting', 'queued') OR owner IS NOT NULL)"
        )
        rows = self.rows(db, f"{where} ORDER BY turn", row.scope, row.session, row.turn)
        return next((each for each in rows if each.status != "cancelled" or self.is_live(each)), None)

    def is_live(self, row: Row) -> bool:
        return self.leases.is_live(row.key, row.owner, row.expires)

    def bodies(self, db: Connection, key: int, skip: int = 0) -> list[str]:
        """A run's entries, still encoded, so that one unreadable run fails no transaction that it shares."""
        sql = "SELECT body FROM entries WHERE run = ? ORDER BY seq LIMIT 9223372036854775807 OFFSET ?"
        return [body for (body,) in db.execute(sql, (key, skip)).fetchall()]

    def decode(self, bodies: list[str]) -> list[Entry]:
        return [decode(body, self.path) for body in bodies]

    def decode_run(self, bodies: list[str]) -> list[Entry]:
        """Decodes all of a run's entries."""
        entries = self.decode(bodies)
        if not entries or not isinstance(entries[0], Started):
            raise JournalError(f"The journal {self.path} has lost the first entry of a run. Restore it from a backup.")
        return entries

    def image(self, db: Connection, picture: Picture) -> bytes | None:
        rows = db.execute("SELECT data FROM images WHERE digest = ?", (picture.digest,)).fetchall()
        return rows[0][0] if rows else None

    def keep_images(self, db: Connection, images: Mapping[Picture, Image]) -> None:
        for picture, image in images.items():
            db.execute("INSERT INTO images VALUES (?, ?) ON CONFLICT DO NOTHING", (picture.digest, image.data))

    def keep_opening(self, db: Connection, digest: str, body: str) -> None:
        db.execute("INSERT INTO openings VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, body))

    def create(
        self, db: Connection, scope: str, id: str, agent: str, session: str | None, started: Started, parent: int | None
    ) -> tuple[Row, Lease | None]:
        """Makes the run and leases it. If the id is taken, returns that run and no lease."""
        row, made = self._create(db, scope, id, agent, session, started, self._holding(session) | {"parent": parent})
        return row, self.leases.hold(row.key, row.epoch, bool(row.parent)) if made else None

    def submit(
        self,
        db: Connection,
        scope: str,
        id: str,
        agent: str,
        session: str | None,
        started: Started,
        webhook: str | None,
        wait: float,
    ) -> tuple[Row, bool]:
        """Makes the run for a worker to take, after `wait` seconds. If the id is taken, returns that run and False."""
        due = time.time() + wait
        queued = {"status": "queued", "owner": None, "expires": 0, "served": 1, "due": due, "webhook": webhook}
        row, made = self._create(db, scope, id, agent, session, started, queued)
        if made and not wait:
            self.announce(db, row)
        return row, made

    def _create(
        self,
        db: Connection,
        scope: str,
        id: str,
        agent: str,
        session: str | None,
        started: Started,
        state: Mapping[str, object],
    ) -> tuple[Row, bool]:
        if found := self.find(db, scope, id):
            return found, False
        values = {"scope": scope, "id": id, "agent": agent, "session": session, "created": started.at, **state}
        self.lock_session(db, scope, session)
        made = db.execute(
            f"""INSERT INTO runs (turn, epoch, {", ".join(values)}) VALUES ({_NEXT_TURN}, 1, :{", :".join(values)})
            ON CONFLICT DO NOTHING
            RETURNING 0 /*pg + (SELECT count(*) FROM pruned WHERE scope = :scope AND id = :id) */, *""",
            values,
        ).fetchall()
        if not made or made[0][0]:  # another process has just made it, or pruned it
            raise Again
        row = Row(*made[0][1:])
        self._insert(db, row.key, started)
        return row, True

    def take(self, db: Connection, seen: Row, *, serve: bool = False) -> tuple[Row, Lease] | None:
        """Leases a run, unless it changed since it was seen."""
        db.lock_trees(seen.key)
        taken = db.execute(
            f"""UPDATE runs SET status = :status, owner = :owner, expires = :expires, epoch = epoch + 1, due = NULL,
            turn = {self._turn_again(db, seen)}, served = {1 if serve else "served"}
            WHERE key = :key AND epoch = :epoch AND status = :was AND expires = :expired RETURNING *""",
            seen._asdict() | {"was": seen.status, "expired": seen.expires} | self._holding(seen.session),
        ).fetchall()
        if not taken:
            return None
        row = Row(*taken[0])
        # A stalled owner's children must not spend what the new owner takes to be left.
        sql = f"UPDATE runs SET owner = NULL, epoch = epoch + 1 WHERE owner IS NOT NULL AND key > ? AND key IN {TREE}"
        db.execute(sql, (row.key, row.key))
        return row, self.leases.hold(row.key, row.epoch, bool(row.parent))

    def begin_turn(self, db: Connection, lease: Lease) -> None:
        sql = "UPDATE runs SET status = 'running' WHERE key = ? AND epoch = ? AND status = 'queued'"
        db.execute(sql, (lease.key, lease.epoch))

    def release(self, db: Connection, lease: Lease, ended: Ended) -> bool:
        """Ends the owner's work. False if the run was cancelled or taken over first, and so did not end this way."""
        if lease.is_child:
            db.lock_trees(lease.key)
        kept = db.execute(
            """UPDATE runs SET owner = NULL, status = CASE status WHEN 'cancelled' THEN status ELSE ? END
            WHERE key = ? AND epoch = ? RETURNING *""",
            (ended.status, lease.key, lease.epoch),
        ).fetchall()
        if row := Row(*kept[0]) if kept else None:
            self._follow_up(db, row, interrupted=ended.reason == "interrupted")
        if not row or row.status == "cancelled":
            self.leases.notice(db, [lease])
            return False
        self._insert(db, lease.key, ended)
        return True

    def withdraw(self, db: Connection, lease: Lease, was: Row | None) -> None:
        """Undoes `create`, or `take` of the row `was`, for a turn that its session refused before it began."""
        where, values = "WHERE key = ? AND epoch = ? AND status = 'queued'", (lease.key, lease.epoch)
        row = self.at(db, lease.key)
        if was:
            before = (was.owner, was.expires, was.status, was.turn, was.due)
            sql = f"UPDATE runs SET owner = ?, expires = ?, status = ?, turn = ?, due = ? {where}"
            db.execute(sql, (*before, *values))
        elif db.execute(f"DELETE FROM runs {where}", values).rowcount:
            db.execute("DELETE FROM entries WHERE run = ?", (lease.key,))
        if row:
            self._wake_next_turn(db, row)

    def cancel(self, db: Connection, scope: str, id: str) -> None:
        """Cancels a run that has not ended, and all below it."""
        row = self.find_locked(db, scope, id)
        if not row or row.status not in ("queued", "running", "waiting", "failed"):
            return
        for columns in db.execute(
            f"""UPDATE runs SET status = 'cancelled', due = NULL WHERE key IN {TREE}
            AND status IN ('queued', 'running', 'waiting', 'failed') RETURNING *""",
            (row.key,),
        ).fetchall():
            self._insert(db, (each := Row(*columns)).key, Ended("cancelled", "cancelled"))
            self._follow_up(db, each)
        self.leases.notice(db)

    def decide(self, db: Connection, key: int, decided: Decided) -> bool:
        """Records the first decision on a pending, and no other. A served run goes back into the queue."""
        db.lock_trees(key)
        first = self._insert(db, key, decided, once=f"{decided.step}/{decided.tries}")
        if first and (row := self.root(db, key)) and row.served:
            # One that is at work keeps the mark, and is queued as soon as it parks.
            queued = "status = CASE status WHEN 'waiting' THEN 'queued' ELSE status END,"
            self._make_due(db, queued, "key = :key AND status IN ('waiting', 'running', 'queued')", row)
        return first

    def requeue(self, db: Connection, seen: Row) -> bool:
        """Hands a waiting, failed or stopped run to the workers, unless it changed since it was seen."""
        changes = f"status = 'queued', served = 1, turn = {self._turn_again(db, seen)},"
        return self._make_due(db, changes, "key = :key AND epoch = :epoch AND status = :status", seen)

    def _follow_up(self, db: Connection, row: Row, *, interrupted: bool = False) -> None:
        """Leaves word for the workers of a run that has just parked or ended."""
        if row.served and ((row.status == "failed" and interrupted) or (row.status == "waiting" and row.due)):
            self._make_due(db, "status = 'queued',", "key = :key", row)
            return
        if row.webhook or (row.status == "waiting" and not row.parent):  # for its timers, notices and expiries
            self._make_due(db, "", "key = :key", row)
        if row.session and row.status != "waiting":
            self._wake_next_turn(db, row)

    def _wake_next_turn(self, db: Connection, row: Row) -> None:
        self.lock_session(db, row.scope, row.session)
        behind = """SELECT key FROM runs WHERE scope = :scope AND session = :session AND turn > :turn
            AND status = 'queued' AND owner IS NULL AND served = 1 ORDER BY turn LIMIT 1"""
        self._make_due(db, "", f"key = ({behind})", row)

    def _make_due(self, db: Connection, changes: str, where: str, row: Row) -> bool:
        sql = f"UPDATE runs SET {changes} due = :now WHERE {where} RETURNING *"
        changed = [Row(*each) for each in db.execute(sql, row._asdict() | {"now": time.time()}).fetchall()]
        for each in changed:
            self.announce(db, each)
        return bool(changed)

    def _turn_again(self, db: Connection, seen: Row) -> str:
        """A turn that had ended goes to the back of its session."""
        if seen.status not in ("failed", "stopped"):
            return "turn"
        self.lock_session(db, seen.scope, seen.session)
        return _NEXT_TURN

    def lock_session(self, db: Connection, scope: str, session: str | None) -> None:
        if session is not None:
            db.lock(f"session {scope} {session}")

    def finish_late(self, db: Connection, key: int, decided: Decided) -> None:
        """Records what a write came to after its owner had stopped waiting. A success is kept even after a decision."""
        if not self.decide(db, key, decided) and decided.verdict == "resolved":
            self._insert(db, key, decided, once=f"{decided.step}/{decided.tries}/late")

    def _insert(self, db: Connection, key: int, entry: Entry, once: str | None = None) -> bool:
        sql = "INSERT INTO entries (run, once, body) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        return bool(db.execute(sql, (key, once, encode(entry))).rowcount)

    def _holding(self, session: str | None) -> dict[str, object]:
        status = "running" if session is None else "queued"
        return {"status": status, "owner": self.leases.owner, "expires": time.time() + LEASE_SECONDS}

    def rows(self, db: Connection, clause: str, *values: object) -> list[Row]:
        return [Row(*row) for row in db.execute(f"SELECT * FROM runs {clause}", values).fetchall()]


def _postgres(url: str) -> Database:
    try:
        from .postgres import Postgres
    except ImportError as error:
        raise ConfigError('PostgreSQL needs psycopg: pip install ".[postgres]" in the checkout.') from error
    return Postgres(url)


_stores: dict[tuple[int, str], Store] = {}
_opening: dict[int, threading.Lock] = {}
scratch: ContextVar[Store | None] = ContextVar("scratch", default=None)  # in a dry run, it stands for every journal


def open_store(location: Location = None) -> Store:
    """This process's store for `location`, else `TIGHTREIN_DB`, else the default path. Nothing is opened yet."""
    if store := scratch.get():
        return store
    path = os.fspath(location or os.environ.get("TIGHTREIN_DB") or DEFAULT_PATH)
    if url := re.search(r"(\w*)://|(postgres(?:ql)?):/", path):  # a Path drops one of the slashes
        if not path.startswith(("postgresql://", "postgres://")):
            given = "a Path" if url[2] else f"a {url[1]}:// URL"
            raise ConfigError(f'A journal is a SQLite file\'s path, ":memory:" or a postgresql:// string, not {given}.')
    elif path != MEMORY:
        path = os.path.abspath(os.path.expanduser(path))
    pid = os.getpid()
    with _opening.setdefault(pid, threading.Lock()):
        store = _stores.get((pid, path))
        if store is None or store.database.replaced():
            if store:
                store.database.retire()
            store = _stores[pid, path] = Store(path)
        return store
