"""A run's limits, and the arithmetic that fits a model call inside them."""

from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ConfigError
from ..money import Amount, Money, Price

_UNLIMITED = 10**15
_OUTPUT_FLOOR = 64  # room for a tool call or a short answer; a reply with less is seldom worth its price
WRAP_UP_INPUT, WRAP_UP_OUTPUT = 4_000, 500
_LEAST_WRAP_UP_INPUT = 500


@dataclass(frozen=True, init=False)
class Budget:
    """Limits on one run: `Budget(cost="¥0.50", steps=8)`. `math.inf` lifts `tokens`, `steps` or `seconds`.

    A field left out comes from the agent's budget, then from the defaults: 20 steps and 600 seconds, and,
    if there is neither a cost nor a token limit, $1 and 1,000,000 tokens. A workflow has no default for
    time, and no steps of its own. A child has no default for cost or tokens: it spends its parents'.
    """

    cost: Money | None
    tokens: int | None
    steps: int | None
    seconds: float | None

    def __init__(
        self,
        cost: "Amount | None" = None,
        tokens: float | None = None,
        steps: float | None = None,
        seconds: float | None = None,
    ) -> None:
        money = None if cost is None else Money(cost)
        if money is not None and money.units < 0:
            raise ConfigError(f"Budget(cost={money}) is negative.")
        object.__setattr__(self, "cost", money)
        for name, value, kind in (("tokens", tokens, int), ("steps", steps, int), ("seconds", seconds, float)):
            if value is not None and (type(value) not in (int, float) or not value >= 0):
                raise ConfigError(f"Budget({name}={value!r}) must be a number, zero or more.")
            object.__setattr__(self, name, None if value is None else kind(min(value, _UNLIMITED)))

    def over(self, other: "Budget | None") -> "Budget":
        """This budget, with its gaps filled from the other."""
        if other is None:
            return self
        return Budget(**{name: vars(other)[name] if value is None else value for name, value in vars(self).items()})


_DOLLAR = Money(1)


class Fit(NamedTuple):
    """The output cap that a call can have, and the budget field that lowered it. A cap of 0 does not fit."""

    cap: int
    limit: str


class Limits:
    """A budget with its defaults filled in. A run that had the default cost keeps it until it is given another."""

    def __init__(
        self, budget: Budget, had_defaults: bool = False, *, is_root: bool = True, is_workflow: bool = False
    ) -> None:
        unset = is_root and budget.cost is None and budget.tokens is None
        self.needs_price = budget.cost is not None
        self.cost = _DOLLAR if budget.cost is None and (unset or (had_defaults and is_root)) else budget.cost
        self.tokens = 1_000_000 if unset else budget.tokens
        self.steps = 20 if budget.steps is None else budget.steps
        self.seconds = (1e9 if is_workflow else 600.0) if budget.seconds is None else budget.seconds

    def share_left(self, spent: dict[str, int], used: int) -> float:
        """Of the money or the tokens, whichever is less."""
        shares = [1 - used / self.tokens] if self.tokens else []
        if self.cost:
            paid = sum(Money.of(units, billed).to(self.cost.currency).units for billed, units in spent.items())
            shares.append(1 - paid / self.cost.units)
        return min(shares, default=1.0)

    def fit(
        self, spent: dict[str, int], used: int, input: int, cap: int, price: Price | None, *, hold_back: bool
    ) -> Fit:
        """Fits the worst case of a call into what is left after `spent` (units by currency) and `used` tokens."""
        floor, limit = min(cap, _OUTPUT_FLOOR), ""
        if self.tokens is not None:
            held = _held(self.tokens, 1, 1) if hold_back else 0
            if (room := self.tokens - used - held - input) < cap:
                cap, limit = room, "tokens"
        if self.cost is not None and price is not None:
            currency = price.input.currency
            per_input, per_output = price.dearest
            ceiling = self.cost.to(currency).units
            held = _held(ceiling, per_input, per_output) if hold_back else 0
            # Converting the negative rounds what was spent up.
            left = ceiling + sum(Money.of(-units, billed).to(currency).units for billed, units in spent.items())
            if (room := left - held - input * per_input) < max(cap, 0) * per_output:
                cap, limit = room // per_output if per_output else 0, "cost"
        return Fit(cap if cap >= floor else 0, limit)


def worst_cost(input: int, cap: int, price: Price) -> Money:
    per_input, per_output = price.dearest
    return Money.of(input * per_input + cap * per_output, price.input.currency)


def _held(ceiling: int, per_input: int, per_output: int) -> int:
    """The wrap-up's share: at most a tenth of the ceiling, and nothing if that could not pay for one."""
    if ceiling // 10 < _LEAST_WRAP_UP_INPUT * per_input + _OUTPUT_FLOOR * per_output:
        return 0
    return min(ceiling // 10, WRAP_UP_INPUT * per_input + WRAP_UP_OUTPUT * per_output)
