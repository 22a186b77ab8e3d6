"""Pages of runs and of pendings, which stay cheap however large the journal and however long its runs."""

import base64
import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, HTTPException, Query

from ..gate.record import fold
from ..gate.run import Run
from ..gate.tally import Tally
from ..journal.database import Connection
from ..journal.entries import Asked, ModelResult, Status
from ..journal.store import Row, Store, Tree
from ..money import Money
from .access import Approver, Served, Within, read
from .shapes import Page, PendingInfo, RunItem, item_of, pending_of

router = APIRouter()
Limit = Annotated[int, Query(ge=1, le=200)]

_SHORT = 200  # characters
_CHUNK, _CHUNKS = 250, 40  # waiting runs in one transaction, and transactions in one request
_ENTRY = "(SELECT substr(body, 1, 1300) FROM entries WHERE run = runs.key {} LIMIT 1)"


def families(keys: Collection[int]) -> str:
    """Begins a query that has `family (root, key)`: these runs, and all below them."""
    return f"""WITH RECURSIVE family (root, key) AS (SELECT key, key FROM runs WHERE key IN ({_among(keys)})
        UNION ALL SELECT family.root, runs.key FROM runs JOIN family ON runs.parent = family.key)"""


def _among(keys: Collection[int]) -> str:
    return ", ".join(map(str, keys)) or "0"


@router.get("/runs")
async def list_runs(
    host: Served,
    scope: Within,
    status: Annotated[list[Status] | None, Query()] = None,
    agent: str | None = None,
    session: str | None = None,
    cursor: str | None = None,
    limit: Limit = 50,
) -> Page[RunItem]:
    """Root runs, newest first. `input` and `reason` are cut to 200 characters."""
    store, statuses = host.store, {*(status or ())}
    equal = {
        name: value for name, value in {"scope": scope, "agent": agent, "session": session}.items() if value is not None
    }
    where = " AND ".join(["parent IS NULL", "key < ?", *(f"{name} = ?" for name in equal)])
    where += f" AND status IN ({', '.join('?' * len(statuses))})" if statuses else ""

    def work(db: Connection) -> Page[RunItem]:
        before = _key_of(store, db, scope, cursor) if cursor else 2**62
        rows = store.rows(db, f"WHERE {where} ORDER BY key DESC LIMIT ?", before, *equal.values(), *statuses, limit + 1)
        return Page(items=_items(store, db, rows[:limit]), cursor=_cursor(rows[limit - 1]) if rows[limit:] else None)

    return await read(host, work)


def _cursor(row: Row) -> str:
    """Not the row's key, which would tell how many runs other scopes have."""
    return base64.urlsafe_b64encode(f"{row.scope}\n{row.id}".encode()).decode().rstrip("=")


def _key_of(store: Store, db: Connection, scope: str | None, cursor: str) -> int:
    try:
        its, id = base64.urlsafe_b64decode(cursor + "==").decode().split("\n")
    except ValueError:
        its = id = ""
    if scope in (None, its) and (its + id).isprintable() and (row := store.find(db, its, id)):
        return row.key
    raise HTTPException(422, "cursor: It is not from this list, or its run was pruned. Begin again without it.")


def _items(store: Store, db: Connection, rows: list[Row]) -> list[RunItem]:
    keys, ended = [row.key for row in rows], _ENTRY.format("""AND body LIKE '{"kind":"ended"%' ORDER BY seq DESC""")
    sql = f"""SELECT key, {_ENTRY.format("ORDER BY seq")},
        CASE WHEN status IN ('queued', 'running', 'waiting', 'done') THEN '' ELSE {ended} END
        FROM runs WHERE key IN ({_among(keys)})"""
    texts = {
        key: (_field(last, "reason") or None, _field(first, "input")) for key, first, last in db.execute(sql).fetchall()
    }
    costs: dict[int, Money | None] = dict.fromkeys(keys, Money())
    for root, cost in _charges(store, db, keys):
        costs[root] = None if cost is None or (so_far := costs[root]) is None else so_far + cost
    return [item_of(row, *texts.get(row.key, (None, "")), costs[row.key]) for row in rows]


def _field(start: str | None, name: str) -> str:
    """A string field's first characters, from the start of an entry that may be cut anywhere."""
    found = re.search(rf'"{name}":("(?:[^"\\]|\\u....|\\[^u]){{0,{_SHORT}}})', start or "")
    return msgspec.json.decode(found[1] + '"', type=str) if found else ""


def _charges(store: Store, db: Connection, keys: list[int]) -> Iterator[tuple[int, Money | None]]:
    """What each model call under these roots cost: from tallies, and from the results that came after them."""
    sql = f"{families(keys)} SELECT root, (SELECT body FROM tallies WHERE run = key) FROM family"
    for root, body in db.execute(sql).fetchall():
        for each in msgspec.json.decode(body, type=Tally).spends if body else ():
            if each.input or each.units:
                yield root, Money.of(each.units, each.currency) if each.currency else None
    sql = f"""{families(keys)} SELECT root, body FROM family CROSS JOIN entries WHERE run = key
        AND seq > coalesce((SELECT upto FROM tallies WHERE run = key), 0) AND body LIKE '{{"kind":"model_result"%'"""
    for root, body in db.execute(sql).fetchall():
        if isinstance(result := store.decode([body])[0], ModelResult) and result.usage.requests:
            yield root, result.cost


@router.get("/pendings")
async def list_pendings(
    host: Served,
    _: Approver,
    scope: Within,
    since: datetime | None = None,
    cursor: str | None = None,
    limit: Limit = 50,
) -> Page[PendingInfo]:
    """What waits for a person, oldest run first. `limit` counts runs. A page may be short, so follow `cursor`."""
    store, items, runs = host.store, list[PendingInfo](), 0
    earliest = since.replace(tzinfo=since.tzinfo or UTC) if since else datetime.fromtimestamp(0, UTC)
    after = await read(host, lambda db: _key_of(store, db, scope, cursor)) if cursor else 0
    for _turn in range(_CHUNKS):
        trees, last = await read(host, partial(_waiting, store, scope, after, limit - runs))
        for tree in trees:
            run: Run[Any] = Run(store, tree[0][0], fold(store, tree))
            asked = [pending_of(run, each) for each in run.pending if not each.until and each.since >= earliest]
            items, runs = items + asked, runs + bool(asked)
        if not last or runs == limit:
            break
        after = last.key
    return Page(items=items, cursor=last and _cursor(last))


def _waiting(store: Store, scope: str | None, after: int, most: int, db: Connection) -> tuple[list[Tree], Row | None]:
    """The next waiting runs that have asked for more than timers, and the last one looked at if more may follow."""
    where = f"WHERE status = 'waiting' AND parent IS NULL AND key > ? {'' if scope is None else 'AND scope = ?'}"
    rows = store.rows(db, f"{where} ORDER BY key LIMIT {_CHUNK}", after, *([] if scope is None else [scope]))
    sql = f"""{families([row.key for row in rows])} SELECT root, body FROM family CROSS JOIN entries
        WHERE entries.run = family.key AND (body LIKE '{{"kind":"asked"%' OR body LIKE '{{"kind":"imported"%')"""
    marks = [(root, store.decode([body])[0]) for root, body in db.execute(sql).fetchall()]
    asked = {root for root, entry in marks if isinstance(entry, Asked) and entry.call.effect != "timer"}
    asked -= {root for root, entry in marks if not isinstance(entry, Asked)}  # a copy is decided in its own journal
    found = [row for row in rows if row.key in asked]
    last = found[most - 1] if found[most:] else rows[-1] if len(rows) == _CHUNK else None
    return [store.tree(db, row) for row in found[:most]], last
