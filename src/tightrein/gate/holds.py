"""A model call's reservation against the standing caps. All that share a commit share one pass over the balances."""

import asyncio
import json
import logging
import random
import secrets
import time
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..errors import ConfigError, JournalError
from ..journal.balances import Books, Limit, add, limits_over, read_rules
from ..journal.database import Connection
from ..journal.spending import catch_up
from ..journal.store import Store
from ..money import Money, Price
from .budget import Budget, Limits, worst_cost

if TYPE_CHECKING:
    from .gate import Gate

REFUSED = "room under a cap for step "  # as the cause of a `Waited`, it lets a replay refuse that step too

log = logging.getLogger("tightrein")
_rounds: WeakKeyDictionary[object, dict["Hold", Money | None]] = WeakKeyDictionary()  # by commit


class Hold:
    """`cap` is the output cap that was granted, `bound_by` the limit that lowered it."""

    def __init__(self, gate: "Gate", input: int, wanted: int, price: Price | None) -> None:
        self.id, self.lease, self.store = secrets.token_hex(12), gate.lease, gate.store
        self.scope, self.agents = gate.row.scope, [each.row.agent for each in gate.line]
        self.input, self.wanted, self.price = input, wanted, price
        self.at, self.cap, self.must_wait = 0.0, 0, False
        self.bound_by: Limit | None = None
        self.error: Exception | None = None

    async def take(self, gate: "Gate") -> None:
        """Must be followed by `settle`, however it ends."""
        await self._ask()
        if self.must_wait:
            await gate.off_the_clock("a reservation", self._outlast_others())

    def settle(self, bill: Money | None) -> None:
        """In the commit of what was just appended."""
        self._join(bill or Money())

    async def _ask(self) -> None:
        self.at = round(time.time(), 3)
        await self._join(None)
        if self.error:
            raise self.error

    async def _outlast_others(self) -> None:
        pause = 0.02
        while self.must_wait:
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            await self._ask()
            pause = min(pause * 1.5, 1)

    def _join(self, bill: Money | None) -> "asyncio.Future[Any]":
        commits = self.store.commits
        bills = _rounds.setdefault(commits._batch(), {})
        work = None if bills else partial(_round, self.store, bills)
        bills[self] = bill
        (done := commits.submit(work)).add_done_callback(_log_alerts)
        return asyncio.shield(done) if bill is None else done

    def _decide(self, books: Books, limits: list[Limit]) -> None:
        self.cap, self.bound_by = self._fit(books, limits, settled=False)
        self.must_wait = self.cap < self.wanted and self.cap < self._fit(books, limits, settled=True)[0]

    def _fit(self, books: Books, limits: list[Limit], *, settled: bool) -> tuple[int, Limit | None]:
        if self.price is None:
            return (0, limits[0]) if limits else (self.wanted, None)
        fits: list[tuple[int, Limit | None]] = [(self.wanted, None)]
        for limit in limits if any(self.price.dearest) else ():  # a free call passes no cap
            units = books.settled(limit.account) if settled else books.units[limit.account]
            fit = Limits(Budget(limit.amount)).fit(units, 0, self.input, self.wanted, self.price, hold_back=False)
            fits.append((fit.cap, limit))
        return min(fits, key=lambda fit: fit[0])


def _round(store: Store, bills: dict[Hold, Money | None], db: Connection) -> list[str]:
    """Settles the holds that have a bill, and then grants the others. Gives the alerts."""
    db.lock("caps")
    books, rules = Books(db, store.leases), read_rules(db, {hold.scope for hold in bills})
    # Those that are only asked for go too: this may be the retry of a commit that did arrive.
    sql = f"DELETE FROM holds WHERE id IN ({', '.join('?' * len(bills))}) RETURNING id, cost, accounts"
    rows = db.execute(sql, [hold.id for hold in bills]).fetchall()
    ended = {id: (Money(cost), [*map(tuple, json.loads(accounts))]) for id, cost, accounts in rows}
    try:
        over = {hold: [*limits_over(rules, hold.scope, hold.agents, hold.at)] for hold in bills}
        catch_up(books, {hold.lease.key for hold in bills})
        books.load([each.account for limits in over.values() for each in limits], *(to for _, to in ended.values()))
        for hold in (hold for hold in bills if hold.id in ended):
            add(books.units, ended[hold.id][1], -ended[hold.id][0], bills[hold] or Money())
        for limit in {each for limits in over.values() for each in limits}:
            books.alert(limit)
        for hold in (hold for hold, bill in bills.items() if bill is None):
            hold._decide(books, [each for each in over[hold] if each.amount is not None])
            if hold.cap and hold.price and not hold.must_wait:
                worst = worst_cost(hold.input, hold.cap, hold.price)
                books.hold(hold.id, hold.lease, hold.at, worst, [each.account for each in over[hold]])
        books.save()
    except (ConfigError, JournalError) as error:  # a time zone, the rate setting or an entry; other runs go on
        for hold in bills:
            hold.error = error
        return []
    return books.alerts


def alert_of_stop(store: Store, limit: Limit) -> None:
    def alert(db: Connection) -> list[str]:
        db.lock("caps")
        (books := Books(db, store.leases)).load([limit.account])
        books.alert(limit, stopped=True)
        books.save()
        return books.alerts

    store.commits.submit(alert).add_done_callback(_log_alerts)


def _log_alerts(commit: "asyncio.Future[Any]") -> None:
    for text in (not commit.exception() and commit.result()) or ():
        log.warning("%s", text)
