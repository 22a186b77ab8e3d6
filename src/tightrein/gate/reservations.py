"""Fitting a model call into the budgets of its run and all the runs above it."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..journal.balances import Limit
from ..journal.entries import ModelIntent
from ..money import Price
from .budget import Fit

if TYPE_CHECKING:
    from .gate import Gate


class Flights:
    """The calls in flight under one root. Their reservations will mostly come back."""

    def __init__(self) -> None:
        self.intents: dict[Gate, ModelIntent] = {}  # a run makes one call at a time
        self.capped_by: Limit | None = None  # the standing cap that last lowered or refused one
        self._queue = asyncio.Lock()
        self._landed = asyncio.Event()

    def land(self, gate: "Gate") -> None:
        del self.intents[gate]
        self._landed.set()

    async def until(self, clear: Callable[[], bool]) -> None:
        """Waits in a queue, so that a landing wakes one waiter and not all of them."""
        async with self._queue:
            while not clear():
                self._landed.clear()
                await self._landed.wait()


def fit_all(gate: "Gate", input: int, cap: int, price: Price | None, *, hold_back: bool, settled: bool) -> Fit:
    """The tightest fit. `settled` leaves out the calls in flight. Notes in `gate.bound_by` whose budget it is."""
    tightest = Fit(cap, "")
    for each in gate.line:
        spent, tokens = each.record.spent, each.record.tokens
        if each.limits.cost is None and each.limits.tokens is None:
            continue
        if settled and gate.flights.intents:
            spent = dict(spent)
            for flying, intent in gate.flights.intents.items():
                if each in flying.line:
                    tokens -= intent.usage.total_tokens
                    if intent.cost is not None:
                        spent[intent.cost.currency] -= intent.cost.units
        holds = each.parent is None and (hold_back if each is gate else each.wraps_up)
        if (fit := each.limits.fit(spent, tokens, input, cap, price, hold_back=holds)).cap < tightest.cap:
            tightest = fit
            gate.bound_by = each
    return tightest
