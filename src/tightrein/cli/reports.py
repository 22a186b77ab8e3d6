"""The commands that add up a journal, project its bill, and prune it."""

import math
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..agent.runnable import scope_key
from ..durations import seconds
from ..errors import ConfigError, JournalError
from ..journal.store import Store, open_store
from ..jsontext import to_text
from ..models.providers import HOSTED
from ..money import Money, Price
from . import render
from .files import writing
from .options import Db, Json

Since = Annotated[str | None, typer.Option(help="A length of time such as 7d, or a local date such as 2027-01-31.")]
Only = Annotated[str | None, typer.Option(help="Only this scope's runs. Without it, every scope's.")]
Currency = Annotated[str | None, typer.Option(help="USD or CNY. By default the billed one, or USD if both are.")]


def report(
    since: Since = None,
    scope: Only = None,
    currency: Currency = None,
    top: Annotated[int | None, typer.Option(min=1, help="Rows in a table: 10, or 100 in JSON and HTML.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a page with charts to this file.")] = None,
    audit: Annotated[Path | None, typer.Option(help="List every write in this .csv or .json file instead.")] = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Add up cost, tokens, success and latency by agent, model, tool, step, scope and day."""
    from ..insight import audit as writes, report as sums, report_page, report_tables

    start, scope, store = _moment(since, "--since "), _only(scope), _journal(db)
    if audit:
        if audit.suffix.lower() not in (".csv", ".json") or html or json:
            raise ConfigError("--audit takes a .csv or .json file, and goes without --html or --json.")
        as_csv = audit.suffix.lower() == ".csv"
        with writing(audit, "w", "utf-8-sig" if as_csv else "utf-8") as file:  # Excel needs the mark
            count = writes.audit(store, file, as_csv=as_csv, since=start, scope=scope)
        render.say(f"Wrote {audit}. Writes listed: {count:,}.")
        return
    top = top or (100 if json or html else 10)
    found = sums.report(store, since=start, scope=scope, currency=_currency(currency), top=top)
    period = f"since {datetime.fromtimestamp(start):%Y-%m-%d %H:%M}" if start else "of all time"
    title = f"Runs {period}" + f", in scope {scope}" * bool(scope)
    if html:
        with writing(html, "w", "utf-8") as file:
            file.write(report_page.page(found, title))
        render.say(f"Wrote {html}.")
    if json:
        print(to_text(found))
    elif not html:
        totals = ", ".join(f"{k} {v}" for k, v in report_tables.cells(found, found["currency"]).items() if v)
        _print(title, f"Total: {totals}", *report_tables.remarks(found))
        for rows in report_tables.tables(found).values():
            _table(rows)


def estimate(
    per_day: Annotated[float, typer.Option(help="How many runs a day.")],
    model: Annotated[list[str] | None, typer.Option(help="NAME, or NAME=INPUT,OUTPUT[,CACHED]. Repeat it.")] = None,
    agent: Annotated[str | None, typer.Option(help="Go by this agent's or workflow's runs alone.")] = None,
    since: Since = None,
    scope: Only = None,
    steps: Annotated[int | None, typer.Option(min=1, max=10_000, help="With no runs: model calls a run.")] = None,
    prompt: Annotated[int | None, typer.Option(min=1, help="With --steps: tokens in the first request.")] = None,
    reply: Annotated[int, typer.Option(min=0, help="With --steps: tokens in each reply.")] = 150,
    result: Annotated[int, typer.Option(min=0, help="With --steps: tokens in each step's tool results.")] = 500,
    cache_hit: Annotated[float, typer.Option(help="With --steps: the share of the last request found cached.")] = 0.9,
    peak: Annotated[float, typer.Option(help="The busiest minute, as a multiple of the mean.")] = 5,
    currency: Currency = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Project the bill and the request rate, from recorded runs or from steps and tokens."""
    from ..insight import estimate as bills
    from ..insight.report_tables import money

    if not (0 < per_day < 1e12 and 1 <= peak < math.inf and 0 <= cache_hit <= 1):
        raise ConfigError("--per-day must be above 0, --peak at least 1, and --cache-hit from 0 to 1.")
    if bool(steps) != bool(prompt) or (steps and (agent or since or scope)):
        raise ConfigError("Give both --steps and --prompt, or else choose runs with --agent, --since, --scope.")
    if steps and prompt:
        sample = bills.reckoned(steps=steps, prompt=prompt, reply=reply, result=result, cache_hit=cache_hit)
        model = model or [f"{each.name}:{each.default_model}" for each in HOSTED]
    else:
        sample = bills.recorded(open_store(db), agent=agent, scope=_only(scope), since=_moment(since, "--since "))
    prices = dict(map(_priced, model or ()))
    found = bills.estimate(sample, prices, per_day=per_day, peak=peak, currency=_currency(currency))
    if json:
        print(to_text(found))
        return
    rate = "{requests:,.1f} requests and {tokens:,.0f} tokens".format_map
    basis = f"replies of {reply:,} tokens, results of {result:,}, {cache_hit:.0%} cache hits"
    _print(
        f"A run: {rate(found['per_run'])} ({basis if steps else f'the mean of {sample.runs:,} recorded'})",
        f"A minute, at {per_day:,.10g} runs a day: {rate(found['per_minute'])}",
        f"At a peak of {peak:g} times that: {rate(found['per_minute_at_peak'])}",
        *[f"Left out of the bill: calls with no usage report, {n:,}" for n in [found["calls_without_usage"]] if n],
    )
    titles = {"per_run": "a run", "per_day": "a day", "per_month": "30 days", "per_month_uncached": "with no cache"}
    unit = found["currency"]
    _table([{"model": m["name"]} | {title: money(m[k], unit) for k, title in titles.items()} for m in found["models"]])


def prune(
    older_than: Annotated[str, typer.Option(help="A length of time such as 90d, or a local date such as 2027-01-31.")],
    resumable: Annotated[bool, typer.Option("--resumable", help="Stopped and failed runs too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    scope: Only = None,
    db: Db = None,
) -> None:
    """Delete old finished runs and free their space. Their ids do not run again."""
    from ..insight.prune import prune

    if re.fullmatch(r" *[\d.]+ *m *", older_than):
        raise ConfigError(f"--older-than {older_than} is minutes, not months. Write days, as in 180d, or else 0h30m.")
    before, store = _moment(older_than, "--older-than "), _journal(db)
    size = _size(store)
    counts = prune(store, before, scope=_only(scope), resumable=resumable, dry_run=dry_run)
    _print(f"{'Would delete' if dry_run else 'Deleted'}: runs {counts['runs']:,}, entries {counts['entries']:,}.")
    for reason, words in (
        ("unfinished", "live, waiting or crashed"),
        ("resumable", "stopped or failed, which --resumable deletes"),
        ("recent", "active since then"),
    ):
        if counts[reason]:
            _print(f"Kept {counts[reason]:,}: they or their sessions are {words}.")
    if not dry_run:
        _print(f"The journal went from {size} to {_size(store)}.")


def _size(store: Store) -> str:
    return f"{store.database.size() / 1e6:,.1f} MB"


def _journal(db: str | None) -> Store:
    if not (store := open_store(db)).database.exists():
        raise JournalError(f"There is no journal at {store.path}. Name it with --db or TIGHTREIN_DB.")
    return store


def _only(scope: str | None) -> str | None:
    return None if scope is None else scope_key(scope)


def _currency(name: str | None) -> str | None:
    return name and Money(f"1 {name}").currency


def _moment(text: str | None, option: str) -> float:
    if text is None:
        return 0
    try:
        moment = datetime.fromisoformat(text).timestamp()
    except ValueError:
        try:
            moment = time.time() - seconds(text)
        except ConfigError:
            raise ConfigError(f"{option}{text!r} must be a length of time such as 7d, or a date: 2027-01-31.") from None
    if moment > time.time():
        raise ConfigError(f"{option}{text} is in the future.")
    return max(moment, 0)


def _priced(text: str) -> tuple[str, Price | None]:
    name, given, rates = text.partition("=")
    if given and not 1 <= rates.count(",") <= 3:
        raise ConfigError(f"--model {text} must be NAME=INPUT,OUTPUT[,CACHED[,CACHE_WRITE]], per million tokens.")
    if not given and ":" not in name:
        raise ConfigError(f"--model {name} needs its provider, as `models` lists it, or a price: {name}=0.3,1.2")
    return name, Price(*rates.split(",")) if given else None


def _print(*lines: str) -> None:
    render.out.print(Text(render.safe("\n".join(lines))), soft_wrap=True)


def _table(rows: list[dict[str, str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for position, title in enumerate(rows[0]):
        table.add_column(title, justify="right" if position else "left", overflow="fold", max_width=40)
    for row in rows:
        table.add_row(*(Text(render.safe(cell)) for cell in row.values()))
    Console(width=200).print("", table)  # a figure that is folded to fit cannot be read
