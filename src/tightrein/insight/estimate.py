"""Projects a bill and a request rate from what one run takes: as recorded, or as reckoned before any run exists."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..gate.tally import tallies
from ..journal.database import Connection
from ..journal.store import Store
from ..models.model import Model
from ..money import Money, Price, Usage
from .report import ENDINGS, Sum

_MONTH, _MINUTES = 30, 1440


class Sample(NamedTuple):
    """The calls that `runs` runs make, in groups of one size or of a mean size."""

    runs: int
    calls: list[Usage]
    recorded: Sum | None = None


def recorded(store: Store, *, agent: str | None, scope: str | None, since: float) -> Sample:
    """The root runs that began since then and have ended, with all below them."""

    def read(db: Connection) -> Sample:
        runs, keys, total = 0, set(), Sum()
        for row, _, tally in tallies(store, db, scope):
            root = not row.parent and row.status in ENDINGS and row.created >= since and agent in (None, row.agent)
            if root or row.parent in keys:
                runs += root
                keys.add(row.key)
                for spend in tally.spends:
                    total.spend(spend)
        usage = Usage(total.input, total.output, total.cached, total.written, requests=total.model_calls)
        return Sample(runs, [usage], total)

    if not store.database.exists() or not (sample := store.database.read(read)).runs:
        raise ConfigError(
            f"The journal {store.path} has no such run that has ended. Before any run, give --steps and --prompt."
        )
    return sample


def reckoned(*, steps: int, prompt: int, reply: int, result: int, cache_hit: float) -> Sample:
    """Each request holds the one before it, which the provider may have cached, with a reply and a tool's result."""
    sizes = [prompt + step * (reply + result) for step in range(steps)]
    cached = [0, *(round(size * cache_hit) for size in sizes[:-1])]
    return Sample(1, [Usage(size, reply, hit, size - hit, requests=1) for size, hit in zip(sizes, cached, strict=True)])


def estimate(
    sample: Sample, models: Mapping[str, Price | None], *, per_day: float, peak: float, currency: str | None
) -> dict[str, Any]:
    """A model whose price is None has its listed one, at the dearest hour of the next day."""
    now, usage, paid = time.time(), sum(sample.calls, Usage()), sample.recorded
    unit = currency or (paid.currency if paid else "USD")

    def bill(name: str, calls: list[Usage]) -> Money | None:
        total = Money()
        for call in calls:
            price = models[name] or Model(name).price_of(
                call.input_tokens // (call.requests or 1) or 1, now, now + 86_400
            )
            if price is None:
                return None
            total += price.of(call)
        return total

    def line(name: str, cost: Money | None, uncached: Money | None) -> dict[str, Any]:
        daily = per_day / sample.runs
        periods = {"per_run": (cost, 1 / sample.runs), "per_day": (cost, daily), "per_month": (cost, daily * _MONTH)}
        periods["per_month_uncached"] = uncached, daily * _MONTH
        costs = {key: None if of is None else float(of.to(unit) * times) for key, (of, times) in periods.items()}
        return {"name": name, **costs}

    plain = [Usage(call.input_tokens, call.output_tokens, requests=call.requests) for call in sample.calls]
    lines = [line("as recorded", None if paid.unpriced_calls else paid.cost(unit), None)] if paid else []
    lines += [line(name, bill(name, sample.calls), bill(name, plain)) for name in models]
    each_run = {"requests": usage.requests / sample.runs, "tokens": usage.total_tokens / sample.runs}
    return {
        "recorded_runs": sample.runs if paid else 0,
        "calls_without_usage": paid.estimated_calls if paid else 0,
        "runs_per_day": per_day,
        "peak_factor": peak,
        "per_run": each_run,
        "per_minute": {name: count * per_day / _MINUTES for name, count in each_run.items()},
        "per_minute_at_peak": {name: count * per_day / _MINUTES * peak for name, count in each_run.items()},
        "currency": unit,
        "models": lines,
    }
