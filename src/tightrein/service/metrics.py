"""Health, and figures for Prometheus. All but the live runs are the whole journal's, whichever process is asked."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric

from ..errors import JournalError
from ..gate.caps import standing
from ..journal import queue
from ..journal.database import Connection
from ..journal.entries import Ended, ModelResult
from .access import Caller, Served, read
from .host import Host

router = APIRouter()

_PROBE_SECONDS = 2  # a read waits far longer for a database that is restarting
_STRIDE = 5000  # entries in one transaction
_FAMILIES = {
    "queue_depth": ("agent", "Runs that no worker has taken yet."),
    "live_runs": ("", "Runs that this process is advancing."),
    "waiting_runs": ("agent", "Root runs that wait for a person or a timer."),
    "runs_ended_total": ("agent status", "Root runs that have ended since this process was first scraped."),
    "spend_total": ("agent currency", "What model calls have cost since this process was first scraped."),
    "cap_limit": ("agent period currency", "A standing cap. The agent is empty where it covers the journal."),
    "cap_spent": ("agent period currency", "What has been spent against it in this period."),
}
Figures = Counter[tuple[str, ...]]  # by a family's name and its labels' values


class Meter:
    def __init__(self, host: Host) -> None:
        self._host, self._turn = host, asyncio.Lock()
        self._probe: asyncio.Task[bool] | None = None
        self._marks: tuple[int, int] | None = None  # the last entry at the two scrapes before
        self._settled, self._figures = Figures(), Figures()

    async def is_well(self) -> bool:
        """Probes share one read, so those of a journal that hangs do not use up the threads."""
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._reach())
        done, _ = await asyncio.wait([self._probe], timeout=_PROBE_SECONDS)
        return any(task.result() for task in done)

    async def _reach(self) -> bool:
        with contextlib.suppress(JournalError):
            await read(self._host, _last)
            return not self._host.store.database.replaced()
        return False

    async def scrape(self) -> bytes:
        """Reads only new entries. The newest are read again next time, since writers may commit out of order."""
        async with self._turn:
            last = await read(self._host, _last)
            older, old = self._marks or (last, last)
            settled = self._settled + await self._between(older, old)
            figures = settled + await self._between(old, last)
            figures.update(await read(self._host, self._gauges))
            self._marks, self._settled, self._figures = (old, max(old, last)), settled, figures
            return generate_latest(self)

    async def _between(self, low: int, high: int) -> Figures:
        figures = Figures()
        for start in range(low, high, _STRIDE):
            figures += await read(self._host, partial(self._counts, start, min(start + _STRIDE, high)))
        return figures

    def _counts(self, low: int, high: int, db: Connection) -> Figures:
        sql = """SELECT agent, body FROM entries CROSS JOIN runs WHERE key = run AND seq > ? AND seq <= ?
            AND (body LIKE '{"kind":"model_result"%' OR (body LIKE '{"kind":"ended"%' AND parent IS NULL))"""
        figures = Figures()
        for agent, body in db.execute(sql, (low, high)).fetchall():
            match self._host.store.decode([body])[0]:
                case ModelResult(cost=cost) if cost:
                    figures["spend_total", agent, cost.currency] += cost.units
                case Ended(status=status, reason=reason) if status != "waiting" and reason != "interrupted":
                    figures["runs_ended_total", agent, status] += 1
        return figures

    def _gauges(self, db: Connection) -> dict[tuple[str, ...], int]:
        sql = "SELECT agent, count(*) FROM runs WHERE status = 'waiting' AND parent IS NULL GROUP BY agent"
        figures: dict[tuple[str, ...], int] = {("live_runs",): self._host.live}
        for name, counts in (("queue_depth", queue.depth(db)), ("waiting_runs", dict(db.execute(sql).fetchall()))):
            figures |= {(name, agent): counts.get(agent, 0) for agent in {*counts, *self._host.runnables}}
        for cap in (each for each in standing(db, 0) if not each.scope and "each scope" not in each.name):
            labels = cap.agent, cap.period, cap.limit.currency
            figures |= {("cap_limit", *labels): cap.limit.units, ("cap_spent", *labels): cap.spent.units}
        return figures

    def collect(self) -> Iterator[Metric]:
        for name, (labels, about) in _FAMILIES.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            family = Metric(f"tightrein_{name.removesuffix('_total')}", about, kind)
            for (_, *values), figure in sorted(each for each in self._figures.items() if each[0][0] == name):
                amount = figure / 10**18 if "currency" in labels else figure
                family.add_sample(f"tightrein_{name}", dict(zip(labels.split(), values, strict=True)), amount)
            yield family


def _last(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(seq), 0) FROM entries").fetchone()[0])


@router.get("/healthz")
async def health(request: Request, host: Served) -> dict[str, str]:
    """Takes no token. 503 while the process drains, or cannot reach its journal."""
    if host.draining or not await request.app.state.meter.is_well():
        raise HTTPException(503, "Draining." if host.draining else "The journal cannot be reached.")
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, caller: Caller) -> Response:
    """For a token of any role that is tied to no scope."""
    if caller.scope is not None:
        raise HTTPException(403, "The figures cover every scope, so they take a token that is tied to none.")
    return Response(await request.app.state.meter.scrape(), media_type=CONTENT_TYPE_LATEST)
