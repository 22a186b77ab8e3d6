"""What waits for a person. Any number of runs may wait for timers among them, and a page polls this."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from ..gate.record import fold
from ..gate.run import Run
from ..journal.database import Connection
from ..journal.entries import Asked
from ..journal.store import Row
from .access import Approver, Served, Within, read
from .host import Host
from .listing import Limit, cursor_of, families, key_of
from .shapes import Page, PendingInfo, pending_of

router = APIRouter()

_BLOCK = 256  # neighbouring keys
_MOST_READ = 2000  # whole runs, in one request
_WAITING = "FROM runs WHERE status = 'waiting' AND parent IS NULL"


class Inbox:
    """Knows which waiting runs may need a person, a block of keys at a time.

    A run asks for nothing new unless it is taken up, which changes its epoch and its lease. So what is known of a
    block holds for as long as the sums of those do, and its entries are not read again.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._turn = host, asyncio.Lock()
        self._blocks: dict[int, tuple[object, dict[int, str]]] = {}  # the sums, and each such run's scope by its key

    async def runs(self, scope: str | None, after: int) -> AsyncIterator[tuple[Row, list[PendingInfo]]]:
        """Oldest first, each run that had to be read, with what it needs of a person."""
        sql = f"SELECT key / {_BLOCK}, sum(key), sum(epoch), sum(expires) {_WAITING} GROUP BY 1 ORDER BY 1"
        sums = {block: rest for block, *rest in await read(self._host, lambda db: db.execute(sql).fetchall())}
        self._blocks = {block: known for block, known in self._blocks.items() if known[0] == sums.get(block)}
        for block in (each for each in sums if each >= after // _BLOCK):
            async with self._turn:  # so that pages which are opened together share the work
                if not (known := self._blocks.get(block)) or known[0] != sums[block]:
                    known = self._blocks[block] = sums[block], await read(self._host, partial(self._asking, block))
            keys = [key for key, its in known[1].items() if key > after and scope in (None, its)]
            for start in range(0, len(keys), 16):
                for row, needs in await read(self._host, partial(self._needs, keys[start : start + 16])):
                    if row.status == "waiting" and not needs:
                        known[1].pop(row.key, None)
                    yield row, needs

    def _asking(self, block: int, db: Connection) -> dict[int, str]:
        """Those that have ever asked for more than a timer."""
        sql = f"SELECT key, scope {_WAITING} AND key >= ? AND key < ? ORDER BY key"
        scopes = dict(db.execute(sql, (block * _BLOCK, (block + 1) * _BLOCK)).fetchall())
        sql = f"""{families(scopes)} SELECT root, body FROM family CROSS JOIN entries WHERE entries.run = family.key
            AND (body LIKE '{{"kind":"asked"%' OR body LIKE '{{"kind":"imported"%')"""
        marks = [(root, self._host.store.decode([body])[0]) for root, body in db.execute(sql).fetchall()]
        asked = {root for root, entry in marks if isinstance(entry, Asked) and entry.call.effect != "timer"}
        asked -= {root for root, entry in marks if not isinstance(entry, Asked)}  # a copy is decided in its own journal
        return {key: scope for key, scope in scopes.items() if key in asked}

    def _needs(self, keys: list[int], db: Connection) -> list[tuple[Row, list[PendingInfo]]]:
        store, found = self._host.store, []
        for row in store.rows(db, f"WHERE key IN ({', '.join(map(str, keys))}) ORDER BY key"):
            if (tree := store.tree(db, row))[0][1]:  # or it has just been pruned
                run: Run[Any] = Run(store, tree[0][0], fold(store, tree))
                waits = run.pending if run.status == "waiting" else []
                found.append((run._row, [pending_of(run, each) for each in waits if not each.until]))
        return found


@router.get("/pendings")
async def list_pendings(
    request: Request,
    host: Served,
    _: Approver,
    scope: Within,
    since: datetime | None = None,
    cursor: str | None = None,
    limit: Limit = 50,
) -> Page[PendingInfo]:
    """What waits for a person, oldest run first. `limit` counts runs. A page may be short, so follow `cursor`."""
    earliest = since.replace(tzinfo=since.tzinfo or UTC) if since else datetime.fromtimestamp(0, UTC)
    after = await read(host, lambda db: key_of(host.store, db, scope, cursor)) if cursor else 0
    items, rows, listed = list[PendingInfo](), list[Row](), 0
    async for row, needs in request.app.state.inbox.runs(scope, after):
        asked = [each for each in needs if each.since >= earliest]
        if (asked and listed == limit) or len(rows) == _MOST_READ:
            return Page(items=items, cursor=cursor_of(rows[-1]))
        rows.append(row)
        items, listed = items + asked, listed + bool(asked)
    return Page(items=items, cursor=None)
