"""Pages of runs, which stay cheap however large the journal and however long its runs."""

import base64
import re
from collections.abc import Collection, Iterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Query

from ..gate.tally import Tally
from ..journal.database import Connection
from ..journal.entries import ModelResult, Status
from ..journal.store import Row, Store
from ..money import Money
from .access import Caller, Served, Within, read
from .host import Host
from .shapes import Page, RunItem, item_of

router = APIRouter()
Limit = Annotated[int, Query(ge=1, le=200)]

_SHORT = 200  # characters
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
    caller: Caller,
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
        before = key_of(store, db, scope, cursor) if cursor else 2**62
        rows = store.rows(db, f"WHERE {where} ORDER BY key DESC LIMIT ?", before, *equal.values(), *statuses, limit + 1)
        items = _items(host, db, rows[:limit], caller.role != "submit")
        return Page(items=items, cursor=cursor_of(rows[limit - 1]) if rows[limit:] else None)

    return await read(host, work)


def cursor_of(row: Row) -> str:
    """Not the row's key, which would tell how many runs other scopes have."""
    return base64.urlsafe_b64encode(f"{row.scope}\n{row.id}".encode()).decode().rstrip("=")


def key_of(store: Store, db: Connection, scope: str | None, cursor: str) -> int:
    try:
        its, id = base64.urlsafe_b64decode(cursor + "==").decode().split("\n")
    except ValueError:
        its = id = ""
    if scope in (None, its) and (its + id).isprintable() and (row := store.find(db, its, id)):
        return row.key
    raise HTTPException(422, "cursor: It is not from this list, or its run was pruned. Begin again without it.")


def _items(host: Host, db: Connection, rows: list[Row], whole: bool) -> list[RunItem]:
    keys, ended = [row.key for row in rows], _ENTRY.format("""AND body LIKE '{"kind":"ended"%' ORDER BY seq DESC""")
    sql = f"""SELECT key, {_ENTRY.format("ORDER BY seq")},
        CASE WHEN status IN ('queued', 'running', 'waiting', 'done') THEN '' ELSE {ended} END
        FROM runs WHERE key IN ({_among(keys)})"""
    texts = {
        key: (_field(last, "reason") or None, _field(first, "input")) for key, first, last in db.execute(sql).fetchall()
    }
    costs: dict[int, Money | None] = dict.fromkeys(keys, Money())
    for root, cost in _charges(host.store, db, keys):
        costs[root] = None if cost is None or (so_far := costs[root]) is None else so_far + cost
    return [item_of(host, row, *texts.get(row.key, (None, "")), costs[row.key], whole=whole) for row in rows]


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
