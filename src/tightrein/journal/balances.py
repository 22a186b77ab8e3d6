"""Standing caps, and what was spent against them. Amounts are text, since they do not fit a database's integer."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple
from zoneinfo import ZoneInfo

from ..errors import ConfigError
from ..money import Money
from .database import Connection
from .leases import Lease, Leases

TABLES = (
    """CREATE TABLE caps (
        agent TEXT NOT NULL, scope TEXT NOT NULL, each_scope INTEGER NOT NULL, daily TEXT, monthly TEXT,
        zone TEXT NOT NULL, alert REAL NOT NULL, PRIMARY KEY (scope, agent, each_scope))""",
    # A balance takes in its holds, so those are read only near a limit, and a dead owner's needs no clearing up.
    """CREATE TABLE balances (
        agent TEXT NOT NULL, scope TEXT NOT NULL, zone TEXT NOT NULL, period TEXT NOT NULL,
        units TEXT NOT NULL, alerted TEXT NOT NULL, dollars REAL NOT NULL, PRIMARY KEY (period, agent, zone, scope))""",
    """CREATE TABLE holds (
        id TEXT PRIMARY KEY, run INTEGER NOT NULL, epoch INTEGER NOT NULL, at REAL NOT NULL,
        cost TEXT NOT NULL, accounts TEXT NOT NULL)""",
    # Runs that were at work when the first cap was set. They hold nothing, so their entries are read instead.
    "CREATE TABLE unheld (run INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, upto INTEGER NOT NULL)",
    "CREATE TABLE alerts (at REAL NOT NULL, text TEXT NOT NULL)",
)
_KEPT = timedelta(days=62)
_A_STATEMENT = 200

Account = tuple[str, str, str, str]  # agent, scope, zone and period; "" is every agent, or every scope
Sums = dict[Account, dict[str, int]]  # units by currency


def moment(at: float, zone: str) -> datetime:
    try:
        return datetime.fromtimestamp(at, UTC if zone == "UTC" else ZoneInfo(zone))
    except (KeyError, ValueError, OSError, TypeError):
        raise ConfigError(f'Cap(zone={zone!r:.80}) is no time zone known here. Write "Asia/Shanghai", say.') from None


class Limit(NamedTuple):
    """A cap as it bears on one scope in one period. With no `amount`, spend is counted but not limited."""

    account: Account
    amount: Money | None
    alert: float

    @property
    def kind(self) -> str:
        return "daily" if self.account[3].count("-") == 2 else "monthly"

    @property
    def name(self) -> str:
        named = [f"{kind} {name!r}" for kind, name in zip(("agent", "scope"), self.account, strict=False) if name]
        return " in ".join(named) or "the journal"

    @property
    def resets(self) -> datetime:
        first = datetime.fromisoformat(f"{self.account[3]}-01"[:10])
        day = first + timedelta(1) if self.kind == "daily" else (first + timedelta(31)).replace(day=1)
        return day.replace(tzinfo=moment(0, self.account[2]).tzinfo)

    def sentence(self, what: str) -> str:
        when = f"{self.resets:%Y-%m-%d %H:%M} {self.account[2]}"
        return f"The {self.kind} cap of {self.amount} on {self.name} {what}. It resets at {when}."


class Rule(NamedTuple):
    """A row of `caps`."""

    agent: str
    scope: str
    each_scope: int
    daily: str | None
    monthly: str | None
    zone: str
    alert: float

    def limits(self, scope: str, at: float) -> list[Limit]:
        day, whose = moment(at, self.zone).date().isoformat(), scope if self.each_scope else self.scope
        return [
            Limit((self.agent, whose, self.zone, period), Money(amount) if amount else None, self.alert)
            for period, amount in ((day, self.daily), (day[:7], self.monthly))
        ]


def limits_over(rules: Sequence[Rule], scope: str, agents: Iterable[str], at: float) -> Iterator[Limit]:
    names, named = {"", *agents}, {rule.agent for rule in rules if rule.scope == scope}
    for rule in rules:
        if rule.agent in names and (scope if rule.each_scope else rule.scope in ("", scope)):
            overridden = rule.each_scope and rule.agent in named  # it still counts, in case that one is removed
            yield from (each._replace(amount=None) if overridden else each for each in rule.limits(scope, at))


def read_rules(db: Connection, scopes: Iterable[str] | None = None) -> list[Rule]:
    values = [] if scopes is None else [*{"", *scopes}]
    where = f"WHERE scope IN ({', '.join('?' * len(values))})" if values else ""
    return [Rule(*row) for row in db.execute(f"SELECT * FROM caps {where} ORDER BY 2, 1, 3", values).fetchall()]


def add(sums: Sums, accounts: Iterable[Account], *costs: Money) -> None:
    for units in (sums.setdefault(account, {}) for account in {*accounts}):
        for cost in filter(None, costs):
            units[cost.currency] = units.get(cost.currency, 0) + cost.units


def worth(units: dict[str, int], currency: str) -> int:
    """Converting the negative rounds up."""
    return -sum(Money.of(-amount, billed).to(currency).units for billed, amount in units.items())


class Books:
    """The balances as one transaction sees them. A writer locks "caps" first, and ends with `save`."""

    def __init__(self, db: Connection, leases: Leases | None = None) -> None:
        self.db, self._leases = db, leases
        self.units: Sums = {}  # spent and held together
        self._fresh: Sums = {}
        self._holds: list[tuple[object, ...]] = []
        self.alerts: list[str] = []
        self._alerted: dict[Account, list[str]] = {}
        self._stored: dict[Account, tuple[str, str]] = {}

    def load(self, *accounts: Iterable[Account]) -> None:
        new = [*{each for group in accounts for each in group} - self.units.keys()]
        for start in range(0, len(new), _A_STATEMENT):
            part = new[start : start + _A_STATEMENT]
            where = " OR ".join(["(agent = ? AND scope = ? AND zone = ? AND period = ?)"] * len(part))
            rows = self.db.execute(f"SELECT * FROM balances WHERE {where}", [word for key in part for word in key])
            self._stored |= {row[:4]: row[4:6] for row in rows.fetchall()}
        for account in new:
            self.units[account], self._alerted[account] = map(json.loads, self._stored.get(account, ("{}", "[]")))

    def is_live(self, key: int, owner: str | None, expires: float) -> bool:
        return self._leases.is_live(key, owner, expires) if self._leases else bool(owner) and expires >= time.time()

    def hold(self, id: str, lease: Lease, at: float, cost: Money, accounts: list[Account]) -> None:
        self._holds.append((id, lease.key, lease.epoch, at, str(cost), json.dumps(accounts)))
        add(self.units, accounts, cost)
        add(self._fresh, accounts, cost)

    @cached_property
    def flying(self) -> Sums:
        """What live owners hold. Any other hold counts as spent."""
        held: Sums = {}
        sql = """SELECT key, owner, expires, cost, accounts FROM holds JOIN runs ON key = run
            WHERE runs.epoch = holds.epoch AND owner IS NOT NULL"""
        for key, owner, expires, cost, accounts in self.db.execute(sql).fetchall():
            if self.is_live(key, owner, expires):
                add(held, map(tuple, json.loads(accounts)), Money(cost))
        return held

    def settled(self, account: Account) -> dict[str, int]:
        held, fresh = self.flying.get(account, {}), self._fresh.get(account, {})
        return {name: units - held.get(name, 0) - fresh.get(name, 0) for name, units in self.units[account].items()}

    def alert(self, limit: Limit, *, stopped: bool = False) -> None:
        """Once for each period and amount: at the threshold, and when the first run is stopped."""
        mark, alerted = f"{'stop' if stopped else limit.alert} {limit.amount}", self._alerted[limit.account]
        if limit.amount is None or mark in alerted:
            return
        currency, threshold = limit.amount.currency, max((limit.amount * limit.alert).units, 1)
        if stopped or worth(self.units[limit.account], currency) >= threshold:
            spent = Money.of(worth(self.settled(limit.account), currency), currency)
            if stopped or spent.units >= threshold:
                alerted.append(mark)
                what = "has stopped a run" if stopped else f"has reached its {limit.alert * 100:g}% mark"
                self.alerts.append(limit.sentence(f"{what}, with {Money(f'{spent:.6f}')} spent"))

    def save(self) -> None:
        db, now = self.db, time.time()
        texts = {key: (json.dumps(units), json.dumps(self._alerted[key])) for key, units in self.units.items()}
        changed = [key for key, text in texts.items() if text != self._stored.get(key, ("{}", "[]"))]
        if changed:
            db.executemany(
                """INSERT INTO balances VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (period, agent, zone, scope)
                DO UPDATE SET units = excluded.units, alerted = excluded.alerted, dollars = excluded.dollars""",
                [(*key, *texts[key], worth(self.units[key], "USD") / 1e18) for key in changed],
            )
        if self._holds:
            db.executemany("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?)", self._holds)
        if self.alerts:
            db.executemany("INSERT INTO alerts VALUES (?, ?)", [(now, text) for text in self.alerts])
        if any(key not in self._stored for key in changed):  # a period has turned
            old = moment(now, "UTC") - _KEPT
            db.execute("DELETE FROM balances WHERE period < ?", (f"{old:%Y-%m}",))
            for table in ("holds", "alerts"):
                db.execute(f"DELETE FROM {table} WHERE at < ?", (old.timestamp(),))
