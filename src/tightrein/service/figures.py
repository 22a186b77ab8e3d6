"""The figures behind the console's charts. A report reads every run's tally, so each is kept for a while."""

import asyncio
import contextlib
import time
from datetime import date, timedelta
from typing import Any, TypeAlias

from ..gate.caps import standing
from ..insight.report import report
from ..journal.sqlite import MEMORY, Sqlite
from ..journal.store import Store

_KEPT = 64
_RESTS = 20  # a report is kept for this many times as long as it took, which bounds its share of the CPU
_PATIENCE = 1.0  # seconds that a new report is waited for, when there is an old one to show

Key: TypeAlias = tuple[str | None, int]  # a scope, and a number of days


class Figures:
    def __init__(self, store: Store) -> None:
        self._store, self._one_at_a_time = store, asyncio.Lock()
        self._reports: dict[Key, tuple[float, dict[str, Any]]] = {}
        self._making: dict[Key, asyncio.Task[dict[str, Any]]] = {}

    async def report(self, scope: str | None, days: int) -> dict[str, Any]:
        until, old = self._reports.get(key := (scope, days), (0, {}))
        if old and until > time.monotonic():
            return old
        if not (task := self._making.get(key)):
            task = self._making[key] = asyncio.create_task(self._renew(key))
            task.add_done_callback(lambda _: self._making.pop(key))
        await asyncio.wait([task], timeout=_PATIENCE if old else None)
        return task.result() if task.done() else old

    async def _renew(self, key: Key) -> dict[str, Any]:
        async with self._one_at_a_time:
            began = time.monotonic()
            made = await asyncio.to_thread(self._make, *key)
        self._reports[key] = began + _RESTS * (time.monotonic() - began), made
        if len(self._reports) > _KEPT:
            del self._reports[next(iter(self._reports))]
        return made

    def _make(self, scope: str | None, days: int) -> dict[str, Any]:
        dates = [date.today() - timedelta(back) for back in reversed(range(days))]
        with contextlib.ExitStack() as stack:
            store = self._store
            if isinstance(store.database, Sqlite) and store.path != MEMORY:  # or all other reads would wait for it
                stack.callback((store := Store(store.path)).database.close)
            found = report(store, since=time.mktime(dates[0].timetuple()), scope=scope, top=8)
        return {"report": found, "days": dates, "at": time.time() // 60 * 60}

    def caps(self, scope: str | None) -> list[dict[str, Any]]:
        """A scope sees its own alone: a wider one would tell what others have spent."""
        balances = self._store.database.read(lambda db: standing(db, 5, scope=scope))
        return [
            each._asdict()
            | {
                "share": each.spent.units / each.limit.units if each.limit else 1,
                "each": each.name.endswith("each scope"),
            }
            for each in balances
            if scope is None or (scope and each.scope == scope)
        ]
