"""A report as sentences and tables of plain text, for the terminal and the page alike."""

from collections.abc import Callable
from typing import Any

Figures = dict[str, Any]

_RUNS = ("cost", "tokens", "cached", "runs", "success", "hand-offs", "calls a run", "run p50 / p95")
_SHOWN = {
    "agent": _RUNS,
    "model": ("cost", "tokens", "cached", "model calls", "errors", "success", "reply p50 / p95"),
    "tool": ("calls", "failures", "from cache", "p50 / p95"),
    "step": ("cost", "tokens", "model calls", "errors", "calls", "failures", "p50 / p95"),
    "scope": _RUNS,
    "day": _RUNS,
}


def money(amount: float | None, currency: str) -> str:
    if amount is None:
        return "unknown"
    places = 2 if abs(amount) >= 1 or not amount else 6
    return f"{'-' * (amount < 0)}{'$' if currency == 'USD' else '¥'}{abs(amount):,.{places}f}"


def _share(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.1%}"


def _times(seconds: Figures | None) -> str:
    return f"{seconds['p50']:.2f} / {seconds['p95']:.2f} s" if seconds else ""


def name(row: Figures) -> str:
    return f"{row['agent']}: {row['name']}" if "agent" in row else row["name"] or "(none)"


def cells(row: Figures, currency: str, titles: tuple[str, ...] = _RUNS) -> dict[str, str]:
    counts = {key.replace("_", " "): row[key] for key in ("runs", "model_calls", "calls", "failures")}
    counts |= {"hand-offs": row["hand_offs"], "errors": row["model_errors"]}
    counts["tokens"] = row["input_tokens"] + row["output_tokens"]
    found = {title: f"{count:,}" for title, count in counts.items()} | {
        "cost": money(row["cost"], currency) + " + ?" * bool(row["cost"] is not None and row["unpriced"]["calls"]),
        "cached": _share(row["cache_hit_rate"]),
        "success": _share(row["success_rate"]),
        "from cache": _share(row["call_cache_hit_rate"]),
        "calls a run": f"{row['model_calls_per_run']:.1f}" if row["runs"] else "",
        "run p50 / p95": _times(row["run_seconds"]),
        "reply p50 / p95": _times(row["model_seconds"]),
        "p50 / p95": _times(row["call_seconds"] or row["model_seconds"]),
    }
    return {title: found[title] for title in titles}


def remarks(report: Figures) -> list[str]:
    """What the totals leave out, and the steps to look at first."""
    unit, estimated, unpriced = report["currency"], report["estimated"], report["unpriced"]
    said: dict[str, Callable[[Any], str]] = {
        "runs": lambda _: "Runs: " + ", ".join(f"{n:,} {status}" for status, n in report["statuses"].items() if n),
        "dearest_step": lambda row: f"Dearest step: {name(row)}, {money(row['cost'], unit)}",
        "most_failing_step": lambda row: (
            f"Most failing step: {name(row)}, {row['failures'] + row['model_errors']:,} "
            f"of {row['calls'] + row['model_calls']:,} calls"
        ),
    }
    lines = [say(report[key]) for key, say in said.items() if report[key]]
    if estimated["calls"]:
        worst = f"{estimated['tokens']:,} tokens" + f" and {money(estimated['cost'], unit)}" * bool(estimated["cost"])
        lines.append(
            f"Not in the total: calls with no usage report, {estimated['calls']:,}, estimated at up to {worst}"
        )
    if unpriced["calls"]:
        models = ", ".join(report["unpriced_models"])
        lines.append(f"Not in the cost (?): calls with no known price, {unpriced['calls']:,}, to {models}")
    if report["billed"].keys() - {unit}:
        billed = " and ".join(money(float(amount), each) for each, amount in report["billed"].items())
        lines.append(f"Billed as {billed}, and changed at ¥{report['cny_per_usd']:g} to the dollar")
    return lines


def tables(report: Figures) -> dict[str, list[dict[str, str]]]:
    """The tables that have something to say. A row's first cell is its name."""
    unit, made = report["currency"], {}
    for key, titles in _SHOWN.items():
        if key != "scope" or any(row["name"] for row in report["by"][key]):
            made[key] = [{key: name(row)} | cells(row, unit, titles) for row in report["by"][key]]
    made["saving"] = [
        {"saving": row["name"], "saved": money(row["cost"], unit), "tokens": f"{row['tokens']:,}"}
        | {"entries": f"{row['entries']:,}", "with no price": f"{row['unpriced']:,}"}
        for row in report["savings"]
    ]
    return {key: rows for key, rows in made.items() if rows}
