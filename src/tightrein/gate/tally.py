"""A run's figures without its text, kept beside its entries so that a report need not read those.

A tally is only ever a short cut. Where one is missing, or an entry came after it, the same function works it out anew.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ..journal.database import Connection
from ..journal.entries import RULE, Ended
from ..journal.store import Row, Store
from .record import CHANGES, Record

_ASIDES = {"w": "wrap-up", "s": "summary", "e": "step summary", "d": "reading", "m": "memory"}
_LAST = "(SELECT max(seq) FROM entries WHERE entries.run = runs.key)"


class Spend(msgspec.Struct, array_like=True, gc=False):
    """One attempt at a model call. `currency` is "" where it was refused, or its price is unknown."""

    at: float
    step: str
    model: str
    currency: str
    units: int
    input: int
    output: int
    cached: int
    written: int
    ms: int | None  # None without a reply
    failed: bool
    estimated: bool


class Use(msgspec.Struct, array_like=True, gc=False):
    """A tool call or a workflow's step that has come to something. `tool` is "" for a child or a node."""

    at: float
    step: str
    tool: str
    ms: int | None  # None if it did not run
    failed: bool
    cached: bool


class Tally(msgspec.Struct, array_like=True, gc=False):
    place: str  # the step of its parent
    last: float
    ms: int
    writes: bool
    spends: list[Spend]
    uses: list[Use]
    savings: list[tuple[float, str, int, str, int]]  # when, the measure, tokens, currency and units


def tally(record: Record, ended: Ended | None) -> Tally:
    spends, uses, writes, names = [], [], False, {}
    for step, requests in record.requests.items():
        label = f"step {step}" if step.isdigit() else _ASIDES.get(step.lstrip("0123456789")[:1], "aside")
        for request in requests:
            intent, result, ms = request.intent, request.result, None
            if result and result.reply:
                ms = _ms(result.at - intent.at)
                for position, asked in enumerate(result.reply.calls, 1):
                    names[f"{step}.{position}"] = asked.name
            if intent.model != RULE:
                at, used, cost = (charge := result or intent).at, charge.usage, charge.cost
                money = ("", 0) if cost is None else (cost.currency, cost.units)
                tokens = used.input_tokens, used.output_tokens, used.cached_tokens, used.cache_write_tokens
                failed = bool(result and result.error)
                spends.append(Spend(at, label, intent.model, *money, *tokens, ms, failed, used.estimated > 0))
    for step, state in record.calls.items():
        call, closed, tries = state.call, state.result, state.intents
        effect = call.effect if call else ""
        writes |= effect in CHANGES
        # A call that waits for a person after a try has an unknown outcome, which counts as a failure.
        if effect not in ("question", "timer") and (end := closed or (tries and state.asked.get(len(tries)))):
            label = names.get(step) or _name(step)
            tool = "" if effect in ("child", "node") else call.tool if call else label
            ms = _ms(end.at - tries[-1].at) if closed and tries else None
            failed = not closed or closed.outcome in ("error", "failed")
            uses.append(Use(end.at, label, tool, ms, failed, bool(closed and closed.cached)))
    savings = [
        (each.at, each.measure, each.tokens, *(("", 0) if each.cost is None else (each.cost.currency, each.cost.units)))
        for each in record.saved
    ]
    times = [each.at for each in (record.started, record.opened, ended) if each]
    last = max(*times, *[each.at for each in spends], *[each.at for each in uses], 0)
    return Tally(_name(record.started.step), last, _ms(record.seconds_by(ended)), writes, spends, uses, savings)


def _ms(seconds: float) -> int:
    """From 0, as clocks are set back, up to the 24 days that four bytes hold."""
    return min(max(round(seconds * 1000), 0), 2**31 - 1)


def _name(step: str) -> str:
    """A key without what differs from run to run: "plan-9f2c1a-1/search-07be11-2" is "plan/search"."""
    return re.sub(r"^\d+\.\d+", "tool", re.sub(r"-[0-9a-f]*-\d+(?=/|$)", "", step)) if step else ""


def keep(db: Connection, key: int, figures: Tally) -> None:
    """Stores a tally, in the transaction that wrote the run's last entry."""
    db.execute(
        f"""INSERT INTO tallies SELECT key, {_LAST}, ? FROM runs WHERE key = ?
        ON CONFLICT (run) DO UPDATE SET upto = excluded.upto, body = excluded.body""",
        (msgspec.json.encode(figures).decode(), key),
    )


def tallies(store: Store, db: Connection, scope: str | None) -> Iterator[tuple[Row, str | None, Tally]]:
    """Each run of a scope, or of all, after its parent, with its parent's agent and its tally. Copies are left out."""
    decode = msgspec.json.Decoder(Tally).decode
    for *columns, above, body in _pages(db, scope):
        row = Row._make(columns)
        if body:
            yield row, above, decode(body)
        elif not (record := Record(store.decode_run(store.bodies(db, row.key)))).imported:
            yield row, above, tally(record, record.ended)


def _pages(db: Connection, scope: str | None) -> Iterator[Any]:
    """A few thousand rows at a time, since PostgreSQL's client holds all of an answer in memory."""
    sql = f"""SELECT runs.*, (SELECT agent FROM runs AS above WHERE above.key = runs.parent),
        (SELECT body FROM tallies WHERE run = runs.key AND upto = {_LAST})
        FROM runs WHERE key > ? AND scope = coalesce(?, scope) ORDER BY key LIMIT 2000"""
    after = -(2**63)
    while page := db.execute(sql, (after, scope)).fetchall():
        yield from page
        after = page[-1][0]
