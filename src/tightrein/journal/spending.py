"""Spend that no cap saw being reserved, read from the entries: what came before a cap, and what went on past it."""

import json
import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from ..money import Money
from .balances import Books, Rule, Sums, add, limits_over, read_rules
from .database import Connection
from .entries import ModelIntent, ModelResult, decode
from .leases import any_caps
from .store import Store

_PAGE = 5_000
_A_MONTH = 33 * 86_400  # with room for any time zone, and for clocks that differ


class Paid(NamedTuple):
    """A model call. One that is not `settled` costs its reservation."""

    run: int
    seq: int
    at: float
    cost: Money
    settled: bool
    scope: str
    agents: tuple[str, ...]


def _line(db: Connection, key: int | None) -> tuple[str, ...]:
    row = key and db.execute("SELECT agent, parent FROM runs WHERE key = ?", (key,)).fetchone()
    return (row[0], *_line(db, row[1])) if row else ()


def _calls(db: Connection, where: str, values: Any = (), results: dict[int, ModelResult] | None = None) -> list[Paid]:
    """Newest first, so `results` carries over from a later page. An imported run, of epoch 0, was paid elsewhere."""
    results, above, calls = {} if results is None else results, cache(partial(_line, db)), []
    sql = f"""SELECT key, seq, body, scope, agent, parent FROM entries JOIN runs ON key = entries.run
        WHERE {where} AND epoch > 0 AND body LIKE '{{"kind":"model_%' ORDER BY seq DESC"""
    for run, seq, body, scope, agent, parent in db.execute(sql, values).fetchall():
        if isinstance(entry := decode(body, "in use"), ModelResult):
            results[run] = entry
        elif isinstance(entry, ModelIntent):
            result = results.pop(run, None)
            cost = (result or entry).cost or Money()
            calls.append(Paid(run, seq, entry.at, cost, bool(result), scope, (agent, *above(parent))))
    return calls


def _count(sums: Sums, rules: list[Rule], calls: Iterable[Paid]) -> None:
    for call in calls:
        add(sums, (each.account for each in limits_over(rules, call.scope, call.agents, call.at)), call.cost)


def _last_settled(calls: list[Paid]) -> dict[int, int]:
    return {call.run: call.seq for call in reversed(calls) if call.settled}


def catch_up(books: Books, holding: Iterable[int] = (), *, save: bool = True) -> None:
    """Charges the calls of runs that do not know of the caps. Those that are `holding` have now learnt of them."""
    db = books.db
    sql = "SELECT run, unheld.epoch = runs.epoch, owner, expires FROM unheld LEFT JOIN runs ON key = run"
    if not (rows := db.execute(sql).fetchall()):
        return
    over = {run for run, same, *lease in rows if not (same and books.is_live(run, *lease))}
    over |= {*holding} & {row[0] for row in rows}
    calls = _calls(db, "key IN (SELECT run FROM unheld) AND seq > (SELECT upto FROM unheld WHERE unheld.run = key)")
    upto = _last_settled(calls)
    sums: Sums = {}
    due = [call for call in calls if call.run in over or call.seq <= upto.get(call.run, 0)]
    _count(sums, read_rules(db) if due else [], due)
    books.load(sums)
    for account, units in sums.items():
        add(books.units, [account], *(Money.of(amount, currency) for currency, amount in units.items()))
    if save:
        db.executemany("UPDATE unheld SET upto = ? WHERE run = ?", [(seq, run) for run, seq in upto.items()])
        db.executemany("DELETE FROM unheld WHERE run = ?", [(run,) for run in over])


def _earlier(store: Store, last: int) -> Iterator[Paid]:
    """A page at a time, so that leases are renewed in between."""
    results: dict[int, ModelResult] = {}
    while last:
        page = "SELECT min(seq) - 1 FROM (SELECT seq FROM entries WHERE seq <= ? ORDER BY seq DESC LIMIT ?) AS page"
        first = store.database.read(lambda db: db.execute(page, (last, _PAGE)).fetchone()[0]) or 0  # noqa: B023
        read = partial(_calls, where="seq > ? AND seq <= ?", values=(first, last), results=results)
        yield from (calls := store.database.read(read))
        last = 0 if calls and max(call.at for call in calls) < time.time() - _A_MONTH else first


def keep(store: Store, rule: Rule) -> None:
    """Stores a cap, with what its periods have cost. Only runs that are at work are read under the lock."""
    sums: Sums = {}
    if store.database.write(partial(_replace, rule)):
        return
    last, busy = store.database.read(partial(_at_work, store))
    _count(sums, [rule], (call for call in _earlier(store, last) if call.run not in busy))
    store.database.write(partial(_begin, store, rule, sums, last, busy))


def _replace(rule: Rule, db: Connection) -> bool:
    """New amounts need no new count, since both periods are always counted."""
    db.lock("caps")
    sql = """UPDATE caps SET daily = :daily, monthly = :monthly, alert = :alert
        WHERE agent = :agent AND scope = :scope AND each_scope = :each_scope AND zone = :zone"""
    return bool(db.execute(sql, rule._asdict()).rowcount)


def _at_work(store: Store, db: Connection) -> tuple[int, set[int]]:
    last = db.execute("SELECT coalesce(max(seq), 0) FROM entries").fetchone()[0]
    sql = "SELECT key FROM runs WHERE owner IS NOT NULL UNION SELECT run FROM holds UNION SELECT run FROM unheld"
    return last, {key for (key,) in db.execute(sql).fetchall()}


def _begin(store: Store, rule: Rule, earlier: Sums, last: int, busy: set[int], db: Connection) -> None:
    if _replace(rule, db):  # another process has just set it
        return
    keys = ", ".join(map(str, {0, *busy}))
    calls = _calls(db, f"seq IN (SELECT seq FROM entries WHERE run IN ({keys}) OR seq > ?)", (last,))
    holds = db.execute("SELECT holds.id, run, at, cost, scope, accounts FROM holds JOIN runs ON key = run").fetchall()
    if not any_caps(db):
        upto, owned = _last_settled(calls), store.rows(db, "WHERE owner IS NOT NULL")
        held = {hold[1] for hold in holds}
        unaware = [row for row in owned if store.is_live(row) and row.key not in held]
        db.execute("DELETE FROM unheld")
        rows = [(row.key, row.epoch, upto.get(row.key, 0 if row.key in busy else last)) for row in unaware]
        db.executemany("INSERT INTO unheld VALUES (?, ?, ?)", rows)
    upto, flying = dict(db.execute("SELECT run, upto FROM unheld").fetchall()), {hold[1:3] for hold in holds}
    sums, books = {account: dict(units) for account, units in earlier.items()}, Books(db, store.leases)
    calls = [call for call in calls if call.settled or (call.run, call.at) not in flying]
    _count(sums, [rule], (call for call in calls if call.seq <= upto.get(call.run, call.seq)))
    for id, run, at, cost, scope, accounts in holds:
        if new := [each.account for each in limits_over([rule], scope, _line(db, run), at)]:
            add(sums, new, Money(cost))
            db.execute("UPDATE holds SET accounts = ? WHERE id = ?", (json.dumps(json.loads(accounts) + new), id))
    books.load(sums)
    for account, units in sums.items():  # a balance that an earlier cap left remembers runs that were pruned since
        kept = books.units[account]
        kept |= {currency: max(amount, kept.get(currency, 0)) for currency, amount in units.items()}
    books.save()
    db.execute("DELETE FROM caps WHERE agent = ? AND scope = ? AND each_scope = ?", rule[:3])
    db.execute("INSERT INTO caps VALUES (?, ?, ?, ?, ?, ?, ?)", rule)
