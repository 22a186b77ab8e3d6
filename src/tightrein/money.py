"""Amounts, prices and token counts. Amounts are integers inside, so no decimal context can round them."""

from __future__ import annotations

import functools
import math
import os
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias

import msgspec

from .errors import ConfigError

Amount: TypeAlias = "Money | Decimal | float | str"

_PLACES = 18
_MILLION = 1_000_000
_SYMBOLS = {"USD": "$", "CNY": "¥"}
_CURRENCIES = {
    **dict.fromkeys(["$", "US$", "USD", "美元"], "USD"),
    **dict.fromkeys(["¥", "CN¥", "CNY", "RMB", "元"], "CNY"),
}
_WRITTEN = re.compile(r"(-?)([^\d\s.,-]*) *([1-9]\d{0,2}(?:,\d{3})+|\d{0,24})(?:\.(\d{1,60}))? *([^\d\s.,]*)")


@functools.total_ordering
class Money:
    """An exact amount in US dollars or yuan: `Money(0.5)`, `Money("$0.50")`, `Money("¥2")`, `Money("2 CNY")`.

    A sum of two currencies takes the left one, at the rate in `TIGHTREIN_CNY_PER_USD`.
    """

    __slots__ = ("currency", "units")
    units: int
    currency: str

    def __new__(cls, value: Amount = 0) -> Money:
        if isinstance(value, Money):
            return value
        if isinstance(value, Decimal | float):
            value = format(Decimal(str(value)), "f")
        match = _WRITTEN.fullmatch(unicodedata.normalize("NFKC", str(value)).strip().upper())
        sign, before, whole, fraction, after = match.groups("") if match else [""] * 5
        named = {_CURRENCIES.get(name, "") for name in (before, after) if name} or {"USD"}
        if not (whole or fraction) or len(named) > 1 or "" in named:
            raise ConfigError(f'{value!r} is not an amount of money. Write 0.5 or "$0.50", "¥2" or "2 CNY".')
        units = int(sign + whole.replace(",", "") + fraction[:_PLACES].ljust(_PLACES, "0"))
        return cls.of(units, named.pop())

    @classmethod
    def of(cls, units: int, currency: str) -> Money:
        """An amount counted in 10^-18 of the currency."""
        money = object.__new__(cls)
        money.units, money.currency = units, currency
        return money

    @property
    def amount(self) -> Decimal:
        return Decimal(self._digits())

    def to(self, currency: str) -> Money:
        """The amount in "USD" or "CNY", rounded down in the 18th place."""
        if currency == self.currency:
            return self
        if currency not in _SYMBOLS:
            raise ConfigError(f'Money is in "USD" or "CNY", not {currency!r}.')
        rate = _yuan_per_dollar()
        return Money.of(math.floor(self.units * rate if currency == "CNY" else self.units / rate), currency)

    def _digits(self) -> str:
        digits = str(abs(self.units)).rjust(_PLACES + 1, "0")
        return f"{'-' * (self.units < 0)}{digits[:-_PLACES]}.{digits[-_PLACES:].rstrip('0').ljust(2, '0')}"

    def _dollars(self) -> Fraction:
        return Fraction(self.units, 10**_PLACES) / (1 if self.currency == "USD" else _yuan_per_dollar())

    def __add__(self, other: Amount) -> Money:
        other = Money(other)
        if not self.units:
            return other if other.units else self
        return Money.of(self.units + other.to(self.currency).units, self.currency)

    __radd__ = __add__

    def __sub__(self, other: Amount) -> Money:
        return self + -Money(other)

    def __rsub__(self, other: Amount) -> Money:
        return Money(other) - self

    def __neg__(self) -> Money:
        return Money.of(-self.units, self.currency)

    def __mul__(self, factor: Decimal | float) -> Money:
        return Money.of(round(self.units * Fraction(str(factor))), self.currency)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Money | Decimal | float | int | str) and self._dollars() == Money(other)._dollars()
        except ConfigError:
            return False

    def __lt__(self, other: Amount) -> bool:
        return self._dollars() < Money(other)._dollars()

    def __hash__(self) -> int:
        return hash(self._dollars())

    def __bool__(self) -> bool:
        return bool(self.units)

    def __float__(self) -> float:
        return float(self._digits())

    def __format__(self, spec: str) -> str:
        """`f"{cost:.4f}"` rounds and keeps the symbol."""
        number = re.fullmatch(r"((?:.?[<>^])?)(\d*)(,?(?:\.\d+)?f)", spec)
        digits = format(self.amount, number[3]) if number else self._digits()
        text = f"{'-' * (self.units < 0)}{_SYMBOLS[self.currency]}{digits.lstrip('-')}"
        return format(text, (number[1] or ">") + number[2] if number else spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return f'Money("{self}")'


def _yuan_per_dollar() -> Fraction:
    setting = os.environ.get("TIGHTREIN_CNY_PER_USD") or "7.25"
    if not re.fullmatch(r"\d+(\.\d+)?", setting) or not (rate := Fraction(setting)):
        raise ConfigError(f"TIGHTREIN_CNY_PER_USD is {setting!r}. Set it to a positive number, such as 7.25.")
    return rate


class Usage(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Token counts. Input includes cached and cache-write tokens; output includes reasoning.

    `estimated` counts the requests that brought no usage report and are charged at their reservation.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    requests: int = 0
    estimated: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(int.__add__, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


@dataclass(frozen=True, init=False)
class Price:
    """What a model charges per million tokens: `Price(0.30, 1.20)`, `Price("¥2", "¥8", cached="¥0.2")`.

    `cached` and `cache_write` default to the input price.
    """

    input: Money
    output: Money
    cached: Money
    cache_write: Money

    def __init__(
        self, input: Amount, output: Amount, cached: Amount | None = None, cache_write: Amount | None = None
    ) -> None:
        given = {"input": input, "output": output, "cached": cached, "cache_write": cache_write}
        rates = {name: Money(input if rate is None else rate) for name, rate in given.items()}
        currencies = {rate.currency for rate in rates.values() if rate} or {rates["input"].currency}
        if len(currencies) > 1:
            raise ConfigError('A Price has one currency, and a bare number is US dollars. Write Price("¥2", "¥8").')
        currency = currencies.pop()
        for name, rate in rates.items():
            if rate.units < 0:
                raise ConfigError(f"Price({name}={rate}) is negative.")
            object.__setattr__(self, name, rate.to(currency))

    def of(self, usage: Usage) -> Money:
        """The bill for this usage."""
        cached = min(usage.cached_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - cached)
        units = (
            (usage.input_tokens - cached - written) * self.input.units
            + cached * self.cached.units
            + written * self.cache_write.units
            + usage.output_tokens * self.output.units
        )
        return Money.of(units // _MILLION, self.input.currency)

    @functools.cached_property
    def dearest(self) -> tuple[int, int]:
        """The most that one input token and one output token can cost, in `Money.units`."""
        input = max(self.input.units, self.cached.units, self.cache_write.units)
        return -(-input // _MILLION), -(-self.output.units // _MILLION)
