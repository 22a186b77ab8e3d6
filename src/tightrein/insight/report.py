"""What the runs of a journal cost, and how they fared, from their tallies."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cache, partial
from heapq import nlargest
from itertools import accumulate
from operator import attrgetter
from typing import Any

from ..gate.tally import Spend, Use, tallies
from ..journal.database import Connection
from ..journal.store import Store
from ..money import Money

ENDINGS = ("done", "handed_off", "stopped", "failed", "cancelled")
DIMENSIONS = ("agent", "model", "tool", "step", "scope", "day")
_QUARTER = 900  # every time zone's midnight falls on a quarter of an hour


@dataclass(slots=True)
class Sum:
    """The figures of some model calls, tool calls and runs. Money is in `Money.units` of the billed currency."""

    USD: int = 0
    CNY: int = 0
    estimated_USD: int = 0
    estimated_CNY: int = 0
    input: int = 0
    output: int = 0
    cached: int = 0
    written: int = 0
    model_calls: int = 0
    model_errors: int = 0
    estimated_calls: int = 0
    estimated_tokens: int = 0
    unpriced_calls: int = 0
    unpriced_tokens: int = 0
    calls: int = 0
    failures: int = 0
    hits: int = 0
    statuses: dict[str, int] = field(default_factory=dict)
    model_ms: "array[int]" = field(default_factory=partial(array, "i"))
    call_ms: "array[int]" = field(default_factory=partial(array, "i"))
    run_ms: "array[int]" = field(default_factory=partial(array, "i"))

    def spend(self, each: Spend) -> None:
        self.model_calls += 1
        if each.ms is None:
            self.model_errors += each.failed
        else:
            self.model_ms.append(each.ms)
        if each.estimated:
            self.estimated_calls += 1
            self.estimated_tokens += each.input + each.output
            self.estimated_USD += each.units * (each.currency == "USD")
            self.estimated_CNY += each.units * (each.currency == "CNY")
        else:
            self.input += each.input
            self.output += each.output
            self.cached += each.cached
            self.written += each.written
            if each.currency == "USD":
                self.USD += each.units
            elif each.currency:
                self.CNY += each.units
        if not each.currency and (each.input or each.output):
            self.unpriced_calls += 1
            self.unpriced_tokens += each.input + each.output

    def use(self, each: Use) -> None:
        self.calls += 1
        self.failures += each.failed
        self.hits += each.cached
        if each.ms is not None:
            self.call_ms.append(each.ms)

    def run(self, status: str, ms: int) -> None:
        self.statuses[status] = self.statuses.get(status, 0) + 1
        if status in ENDINGS:
            self.run_ms.append(ms)

    def absorb(self, *others: "Sum") -> None:
        for name in self.__dataclass_fields__:
            own, values = getattr(self, name), map(attrgetter(name), others)
            if isinstance(own, int):
                setattr(self, name, sum(values, own))
            elif isinstance(own, array):
                own.frombytes(b"".join(values))
        for other in others:
            for status, count in other.statuses.items():
                self.statuses[status] = self.statuses.get(status, 0) + count

    @property
    def currency(self) -> str:
        return "CNY" if (self.CNY or self.estimated_CNY) and not self.USD else "USD"

    def cost(self, currency: str) -> Money | None:
        """What the provider reported. An unknown price is not zero, so it is None rather than that."""
        return None if self.unpriced_calls and not (self.USD or self.CNY) else _money(self.USD, self.CNY, currency)

    def figures(self, currency: str) -> dict[str, Any]:
        statuses = {name: self.statuses.get(name, 0) for name in (*ENDINGS, "waiting", "running", "crashed")}
        runs, cost = sum(statuses.values()), self.cost(currency)
        return {
            "cost": None if cost is None else float(cost),
            "input_tokens": self.input,
            "output_tokens": self.output,
            "cached_tokens": self.cached,
            "cache_hit_rate": _ratio(self.cached, self.input),
            "estimated": {
                "calls": self.estimated_calls,
                "tokens": self.estimated_tokens,
                "cost": float(_money(self.estimated_USD, self.estimated_CNY, currency)),
            },
            "unpriced": {"calls": self.unpriced_calls, "tokens": self.unpriced_tokens},
            "runs": runs,
            "statuses": statuses,
            "success_rate": _ratio(statuses["done"], len(self.run_ms)),
            "hand_offs": statuses["handed_off"],
            "run_seconds": _percentiles(self.run_ms),
            "model_calls": self.model_calls,
            "model_calls_per_run": _ratio(self.model_calls, runs),
            "model_errors": self.model_errors,
            "model_seconds": _percentiles(self.model_ms),
            "calls": self.calls,
            "failures": self.failures,
            "call_success_rate": _ratio(self.calls - self.failures, self.calls),
            "call_cache_hit_rate": _ratio(self.hits, self.calls),
            "call_seconds": _percentiles(self.call_ms),
        }


def _money(dollars: int, yuan: int, currency: str) -> Money:
    """Each currency is added up first and changed once, so nothing is lost to rounding on the way."""
    return Money.of(Money.of(dollars, "USD").to(currency).units + Money.of(yuan, "CNY").to(currency).units, currency)


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _percentiles(ms: "array[int]") -> dict[str, float] | None:
    """By nearest rank. Counting first spares sorting millions."""
    values = sorted(counts := Counter(ms))
    ranks = [*accumulate(map(counts.__getitem__, values))]
    return {f"p{p}": values[bisect_left(ranks, len(ms) * p / 100)] / 1000 for p in (50, 95, 99)} if ms else None


class _Sums:
    """One pass. A call is added to its scope, its day and one cell; the other tables are sums of cells."""

    def __init__(self, store: Store, db: Connection, since: float, scope: str | None) -> None:
        self.total, self.saved = Sum(), defaultdict[str, Counter[str]](Counter)
        self.by: dict[str, defaultdict[Any, Sum]] = {name: defaultdict(Sum) for name in DIMENSIONS}
        # By agent, the agent and name of the step, model and tool. "" keeps a cell out of that table.
        cells = defaultdict[tuple[Any, ...], Sum](Sum)
        agents, models, _, _, scopes, days = self.by.values()
        day = cache(lambda quarter: days[date.fromtimestamp(quarter * _QUARTER).isoformat()])
        for row, above, tally in tallies(store, db, scope):
            if tally.last < since:
                continue
            agent, own, today, used = row.agent, scopes[row.scope], day(tally.last // _QUARTER), set()
            # Nearly every run is over within its day, which spares finding the day of each call.
            brief = row.created >= since and day(row.created // _QUARTER) is today
            for spend in tally.spends:
                if brief or spend.at >= since:
                    cells[agent, above or agent, tally.place or spend.step, spend.model, ""].spend(spend)
                    (today if brief else day(spend.at // _QUARTER)).spend(spend)
                    own.spend(spend)
                    used.add(spend.model)
            for use in tally.uses:
                if brief or use.at >= since:
                    cells[agent, agent, use.step, "", use.tool].use(use)
                    (today if brief else day(use.at // _QUARTER)).use(use)
                    own.use(use)
            for at, measure, tokens, currency, units in tally.savings:
                if at >= since:
                    (saved := self.saved[measure])["entries"] += 1
                    saved["tokens"] += tokens
                    saved[currency] += units if currency else 1
            status: str = row.status
            if status in ("running", "queued"):
                status = "running" if store.is_live(row) else "crashed"
            agents[agent].run(status, tally.ms)
            for model in used:
                models[model].run(status, tally.ms)
            if not above:
                for each in (self.total, own, today):
                    each.run(status, tally.ms)
        for (agent, owner, step, model, tool), cell in cells.items():
            self.total.absorb(cell)
            for name, key in (("agent", agent), ("model", model), ("tool", tool), ("step", (owner, step))):
                if key:
                    self.by[name][key].absorb(cell)


def report(
    store: Store, *, since: float = 0, scope: str | None = None, currency: str | None = None, top: int = 100
) -> dict[str, Any]:
    """What was spent from the time `since` on. Each table has every day, or its `top` rows and one for the rest."""
    sums = store.database.read(lambda db: _Sums(store, db, since, scope))
    total = sums.total
    unit = currency or total.currency
    yuan = float(Money("¥1").to("USD"))

    def dear(item: tuple[Any, Sum]) -> tuple[float, ...]:
        return item[1].USD + item[1].CNY * yuan, item[1].input, item[1].failures, item[1].calls

    def line(key: Any, each: Sum) -> dict[str, Any]:
        return ({"agent": key[0], "name": key[1]} if isinstance(key, tuple) else {"name": key}) | each.figures(unit)

    def table(name: str) -> list[dict[str, Any]]:
        rows = sums.by[name]
        if name == "day":
            return [line(*item) for item in sorted(rows.items())]
        kept = dict(nlargest(top + (len(rows) == top + 1), rows.items(), key=dear))
        rest, others = Sum(), len(rows) - len(kept)
        rest.absorb(*(each for key, each in rows.items() if key not in kept))
        last = [line(f"({others:,} others)", rest) | {"rest": True}] if others else []
        return [*(line(*item) for item in kept.items()), *last]

    steps: list[tuple[Any, Sum]] = [*sums.by["step"].items()]
    dearest = max((item for item in steps if item[1].USD or item[1].CNY), key=dear, default=None)
    failing = max(steps, key=lambda item: item[1].failures + item[1].model_errors, default=None)
    return {
        **total.figures(unit),
        "currency": unit,
        "billed": {
            name: f"{Money.of(units, name).amount:f}" for name in ("USD", "CNY") if (units := getattr(total, name))
        },
        "cny_per_usd": float(Money(1).to("CNY")),
        "since": datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds") if since else None,
        "scope": scope,
        "unpriced_models": [name for name, each in sums.by["model"].items() if each.unpriced_calls],
        "dearest_step": dearest and line(*dearest),
        "most_failing_step": line(*failing) if failing and failing[1].failures + failing[1].model_errors else None,
        "savings": [
            {
                "name": name,
                "entries": saved["entries"],
                "tokens": saved["tokens"],
                "cost": None if saved[""] == saved["entries"] else float(_money(saved["USD"], saved["CNY"], unit)),
                "unpriced": saved[""],
            }
            for name, saved in sorted(sums.saved.items())
        ],
        "by": {name: table(name) for name in DIMENSIONS},
    }
