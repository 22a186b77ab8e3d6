"""The figures behind the console's charts. A report reads every run's tally, so each is kept for a while."""

import asyncio
import contextlib
import time
from datetime import date, timedelta
from typing import Any

from ..gate.caps import standing
from ..insight.report import report
from ..journal.sqlite import MEMORY, Sqlite
from ..journal.store import Store

_KEPT = 64
_RESTS = 20  # a report is kept for this many times as long as it took, which bounds its share of the CPU


class Figures:
    def __init__(self, store: Store) -> None:
        self._store, self._one_at_a_time = store, asyncio.Lock()
        self._reports: dict[tuple[str | None, int], tuple[float, dict[str, Any]]] = {}

    async def report(self, scope: str | None, days: int) -> dict[str, Any]:
        if not self._is_fresh(key := (scope, days)):
            async with self._one_at_a_time:
                if not self._is_fresh(key):
                    began = time.monotonic()
                    made = await asyncio.to_thread(self._make, scope, days)
                    self._reports.pop(key, None)
                    self._reports[key] = began + _RESTS * (time.monotonic() - began), made
                    if len(self._reports) > _KEPT:
                        del self._reports[next(iter(self._reports))]
        return self._reports[key][1]

    def _is_fresh(self, key: tuple[str | None, int]) -> bool:
        return key in self._reports and self._reports[key][0] > time.monotonic()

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
        balances = self._store.database.read(lambda db: standing(db, 5 if scope is None else 1000))
        return [
            each._asdict()
            | {"share": each.spent.units / each.limit.units if each.limit else 1, "each": "each scope" in each.name}
            for each in balances
            if scope is None or (scope and each.scope == scope)
        ]
