"""Deletes old runs in short transactions, beside the processes that use the journal, and gives their space back."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ..journal.database import Connection
from ..journal.store import Row, Store

T = TypeVar("T")

_HOLD_SECONDS = 0.05  # of work in one transaction
_PAUSE_SECONDS = 0.11  # a writer that waits for the lock tries again at least every 0.1 s
_FINAL = ("done", "handed_off", "cancelled")
_BY_RUN = {"entries": "run", "tallies": "run", "cache_makers": "run", "runs": "key"}
_ALONE = "/*pg LOCK entries, images, openings, cache IN SHARE ROW EXCLUSIVE MODE */"  # as any writer is in SQLite
# The tables of what runs share, and how an entry or a cached value names a row. Inside a string, quotes are escaped.
_SHARED = {"images": re.compile(r'"digest":"(\w+)"'), "openings": re.compile(r'"opening":"(\w+)"')}


def prune(store: Store, before: float, *, scope: str | None, resumable: bool, dry_run: bool) -> Counter[str]:
    """Counts the "runs" and "entries" that went, and under each reason the old root runs that were kept."""
    judged: dict[int, int] = {}  # for each run, the root whose job judged it

    def prune_one(key: int, db: Connection) -> Counter[str]:
        counts: Counter[str] = Counter()
        rows = _locked(store, db, key) if judged.get(key, key) == key else []
        judged.update({row.key: key for row in rows})
        if reason := next(filter(None, (_why_kept(store, db, row, before, resumable) for row in rows)), ""):
            return Counter({reason: sum(not row.parent and row.created < before for row in rows)})
        for row in rows:
            counts["runs"] += 1
            counts["entries"] += db.execute("SELECT count(*) FROM entries WHERE run = ?", (row.key,)).fetchone()[0]
            if not dry_run:
                db.execute("INSERT INTO pruned VALUES (?, ?) ON CONFLICT DO NOTHING", (row.scope, row.id))
                db.lock("cache")
                for table, column in _BY_RUN.items():
                    db.execute(f"DELETE FROM {table} WHERE {column} = ?", (row.key,))
        return counts

    sql = "SELECT key FROM runs WHERE parent IS NULL AND created < ? AND scope = coalesce(?, scope) ORDER BY key"
    old = store.database.read(lambda db: db.execute(sql, (before, scope)).fetchall())
    jobs = [partial(prune_one, key) for (key,) in old]
    if dry_run:
        return sum(map(store.database.read, jobs), Counter())
    # Each run is judged in the transaction that deletes it, so none can be resumed or get a new turn in between.
    counts = sum(_in_turns(store, jobs), Counter[str]())
    deque(_in_turns(store, _unused(store)), 0)
    while store.database.shrink():
        time.sleep(_PAUSE_SECONDS)
    return counts


def _in_turns(store: Store, jobs: Sequence[Callable[[Connection], T]]) -> Iterator[T]:
    def turn(start: int, db: Connection) -> list[T]:
        until, results = time.monotonic() + _HOLD_SECONDS, [jobs[start](db)]
        while start + len(results) < len(jobs) and time.monotonic() < until:
            results.append(jobs[start + len(results)](db))
        return results

    done = 0
    while done < len(jobs):
        time.sleep(done and _PAUSE_SECONDS)
        yield from (results := store.database.write(partial(turn, done), synced=False))
        done += len(results)


def _locked(store: Store, db: Connection, key: int) -> list[Row]:
    """What is bound to a run, read anew until locking it has changed nothing."""
    locked: list[Row] = []
    while (rows := _bound_to(store, db, key)) != locked:
        db.lock_trees(*[row.key for row in rows])
        for row in (locked := rows):
            store.lock_session(db, row.scope, row.session)
    return rows


def _bound_to(store: Store, db: Connection, key: int) -> list[Row]:
    """The runs that stay or go with this one: its family, the turns of their sessions, and so on."""
    found: dict[int, Row] = {}
    sessions, fresh = set(), store.rows(db, "WHERE key = ?", key)
    while fresh:
        if (row := fresh.pop()).key not in found:
            found[row.key] = row
            fresh += store.rows(db, "WHERE parent = ? OR key = ?", row.key, row.parent)
            if row.session is not None and row.session not in sessions:
                sessions.add(row.session)
                fresh += store.rows(db, "WHERE scope = ? AND session = ?", row.scope, row.session)
    return sorted(found.values())


def _why_kept(store: Store, db: Connection, row: Row, before: float, resumable: bool) -> str:
    status = row.status if row.epoch else "done"  # an imported copy never had an owner here, and never goes on
    # A child that was left unfinished goes on only under its root, so the root's status speaks for it.
    if status == "waiting" or store.is_live(row) or (not row.parent and status in ("queued", "running")):
        return "unfinished"
    if not (row.parent or resumable or status in _FINAL):
        return "resumable"
    last = db.execute("SELECT body FROM entries WHERE run = ? ORDER BY seq DESC LIMIT 1", (row.key,)).fetchone()
    return "recent" if last and store.decode(last)[0].at >= before else ""


def _unused(store: Store) -> Sequence[Callable[[Connection], object]]:
    """Jobs that delete the shared rows which nothing names. The long search for names holds no lock."""
    unused: dict[str, set[str]] = {}

    def mark(db: Connection) -> int:
        """An entry before which none is yet to be committed."""
        db.execute(_ALONE)
        # With a margin, since the numbers of a withdrawn turn's entries are given out again.
        return int(db.execute("SELECT coalesce(max(seq), 0) - 100 FROM entries").fetchone()[0])

    upto = store.database.write(mark, synced=False)

    def strike(db: Connection, after: int) -> None:
        sql = """SELECT body FROM entries WHERE seq > ? AND (body LIKE '%"opening":"%' OR body LIKE '%"digest":"%')
            UNION ALL SELECT value FROM cache WHERE value LIKE '%"digest":"%'"""
        for (body,) in db.execute(sql, (after,)):
            for table, name in _SHARED.items():
                unused[table].difference_update(name.findall(body))

    def search(db: Connection) -> None:
        unused.update({table: {digest for (digest,) in db.execute(f"SELECT digest FROM {table}")} for table in _SHARED})
        strike(db, 0)

    def delete(table: str, digest: str, db: Connection) -> None:
        nonlocal upto
        now = mark(db)
        strike(db, upto)  # a run may have come to use it since
        upto = now
        if digest in unused[table]:
            db.execute(f"DELETE FROM {table} WHERE digest = ?", (digest,))

    store.database.read(search)
    return [partial(delete, table, digest) for table, digests in unused.items() for digest in digests]
