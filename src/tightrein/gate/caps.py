"""Standing budgets: daily and monthly caps, kept in the journal so that every process obeys them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from ..errors import ConfigError
from ..journal.balances import Books, Limit, Rule, limits_over, moment, read_rules, worth
from ..journal.database import Connection
from ..journal.spending import catch_up, keep
from ..journal.store import Location, Store, open_store
from ..money import Amount, Money


@dataclass(frozen=True, init=False)
class Cap:
    """What may be spent on models in a day or a month: `Cap(daily="$50", monthly="$800").set()`.

    It covers the whole journal, unless it names an `agent` (with its children), a `scope`, or both. `each_scope=True`
    gives every scope this much of its own, except one that has its own cap. Days turn in the time zone `zone`.
    An alert is raised once the share `alert` is spent.
    """

    daily: Money | None
    monthly: Money | None
    agent: str | None
    scope: str | None
    each_scope: bool
    zone: str
    alert: float

    def __init__(
        self,
        *,
        daily: "Amount | None" = None,
        monthly: "Amount | None" = None,
        agent: str | None = None,
        scope: str | None = None,
        each_scope: bool = False,
        zone: str = "UTC",
        alert: float = 0.8,
    ) -> None:
        for name, amount in (("daily", daily), ("monthly", monthly)):
            vars(self)[name] = money = None if amount is None else Money(amount)
            if money is not None and money.units < 0:
                raise ConfigError(f"Cap({name}={money}) is negative.")
        for name, value in (("agent", agent), ("scope", scope)):
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= 512 and value.isprintable()):
                raise ConfigError(f"Cap({name}={value!r:.80}) must be a name of 1 to 512 printable characters.")
        if scope and each_scope:
            raise ConfigError("A Cap is for one scope= or for each_scope=True, not both.")
        if type(alert) not in (int, float) or not 0 < alert <= 1:
            raise ConfigError(f"Cap(alert={alert!r:.80}) must be a share above 0 and at most 1, such as 0.8.")
        moment(0, zone)
        vars(self).update(agent=agent, scope=scope, each_scope=bool(each_scope), zone=zone, alert=float(alert))

    def set(self, *, journal: Location = None) -> None:
        """Stores the cap, in place of any for the same agent and scope. What the period has already cost counts."""
        declare(open_store(journal), [self])

    def remove(self, *, journal: Location = None) -> bool:
        """Removes the cap for this agent and scope, whatever its amounts. False if there was none."""
        database, sql = (
            open_store(journal).database,
            "DELETE FROM caps WHERE agent = ? AND scope = ? AND each_scope = ?",
        )

        def delete(db: Connection) -> bool:
            db.lock("caps")
            return bool(db.execute(sql, self._rule[:3]).rowcount)

        return database.exists() and database.write(delete)

    @property
    def _rule(self) -> Rule:
        daily, monthly = (None if amount is None else str(amount) for amount in (self.daily, self.monthly))
        return Rule(self.agent or "", self.scope or "", int(self.each_scope), daily, monthly, self.zone, self.alert)


class Balance(NamedTuple):
    """A cap in its present period. `agent` and `scope` are "" where it covers all of them."""

    name: str
    period: str  # "daily" or "monthly"
    limit: Money
    spent: Money
    held: Money  # for calls in flight
    agent: str
    scope: str
    resets: datetime

    @property
    def left(self) -> Money:
        return Money.of(max(self.limit.units - self.spent.units - self.held.units, 0), self.limit.currency)


def declare(store: Store, caps: Iterable[Cap]) -> None:
    """Sets these caps, and leaves any others as they are. It blocks, and reads the month's calls for a new one."""
    for cap in caps:
        if cap.daily is None and cap.monthly is None:
            raise ConfigError('A Cap needs an amount to be set: Cap(daily="$50") or Cap(monthly="$800").')
        keep(store, cap._rule)
        store.leases.capped = True


def standing(db: Connection, most: int = 20, *, scope: str | None = None) -> list[Balance]:
    """The caps' balances: of the scopes' own, the `most` that are highest. With `scope`, only those above that one.

    A cap on each scope also gives a blank balance, which is where a new scope starts.
    """
    rules, now, books = read_rules(db, None if scope is None else [scope]), time.time(), Books(db)
    catch_up(books, save=False)
    scopes = {rule.scope for rule in rules} | {account[1] for account in books.units}
    names, blank = {rule.agent for rule in rules}, []
    for rule in (rule for rule in rules if rule.each_scope and scope is None):
        for limit in (each for each in rule.limits("", now) if each.amount is not None):
            agent, _, zone, period = limit.account
            sql = "SELECT scope FROM balances WHERE period = ? AND agent = ? AND zone = ? ORDER BY dollars DESC LIMIT ?"
            scopes.update(each for (each,) in db.execute(sql, (period, agent, zone, most + 1)).fetchall())
            name = f"{limit.name} in each scope" if agent else "each scope"
            blank.append(_balance(name, limit, {}, {}))
    by_scope = {each: [*group] for each, group in groupby(rules, lambda rule: rule.scope)}
    limits = {
        limit: None
        for each in (["", *sorted(scopes - {""})] if scope is None else [scope])
        for limit in limits_over(by_scope.get("", []) + (by_scope.get(each, []) if each else []), each, names, now)
        if limit.amount is not None
    }
    books.load(limit.account for limit in limits)
    found = [
        _balance(each.name, each, books.settled(each.account), books.flying.get(each.account, {})) for each in limits
    ]
    totals: dict[str, Money] = {}
    for each in found:
        totals[each.scope] = max(totals.get(each.scope, Money()), each.spent + each.held)
    highest = sorted(totals.keys() - {""}, key=lambda each: (-totals[each], each))[:most]
    return [each for each in found if not each.scope] + blank + [each for each in found if each.scope in highest]


def _balance(name: str, limit: Limit, spent: dict[str, int], held: dict[str, int]) -> Balance:
    assert limit.amount is not None
    currency = limit.amount.currency
    paid, flying = (Money.of(max(worth(units, currency), 0), currency) for units in (spent, held))
    return Balance(name, limit.kind, limit.amount, paid, flying, *limit.account[:2], limit.resets)


def take_alerts(db: Connection) -> list[str]:
    """The alerts that nobody has taken yet, oldest first. Needs a write transaction."""
    return [text for _, text in sorted(db.execute("DELETE FROM alerts RETURNING at, text").fetchall())]
