"""Listed prices and windows, looked up by a model's name in our own table or in genai-prices."""

import functools
import gc
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias

from ..money import Price
from .price_table import TABLES
from .providers import PROVIDERS

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_SLOT = 1_800  # listed prices change on the hour or the half hour

_Tiers: TypeAlias = list[tuple[int, Price | None]]  # by the input size above which each applies, largest first


class Listing:
    def __init__(self, window: int | None, tiers_in: Callable[[int], _Tiers]) -> None:
        self.window, self._tiers = window, functools.lru_cache(8)(tiers_in)

    def price(self, input_tokens: int, start: float, end: float) -> Price | None:
        """The dearest price for a request of that size between those times."""
        first, last = int(start // _SLOT), int(min(max(start, end), start + 86_400) // _SLOT)
        if first == last:
            return self._price_in(first, input_tokens)
        prices = (self._price_in(slot, input_tokens) for slot in range(first, last + 1))
        return max(filter(None, prices), key=lambda price: price.dearest, default=None)

    def _price_in(self, slot: int, input_tokens: int) -> Price | None:
        for above, price in self._tiers(slot):
            if input_tokens > above:
                return price
        return None


def _listed_tiers(provider: str, model: "ModelInfo", slot: int) -> _Tiers:
    when = datetime.fromtimestamp(slot * _SLOT, UTC)
    if provider == "deepseek" and when.weekday() >= 5:
        when = when.replace(hour=12)  # weekends are off-peak, which the listing cannot say
    listed = model.get_prices(when)
    rates = [getattr(listed, name) for name in _RATES]
    if rates[0] is None or rates[1] is None:
        return [(-1, None)]
    starts = {-1, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))}
    return [(above, Price(*(_rate(rate, above) for rate in rates))) for above in sorted(starts, reverse=True)]


def _rate(rate: Any, above: int) -> Any:
    if rate is None or isinstance(rate, Decimal):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if above >= tier.start), rate.base)


def price_list() -> "DataSnapshot":
    # Loading builds tens of thousands of lasting objects, and collecting among them nearly doubles its time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        from genai_prices.data_snapshot import get_snapshot

        return get_snapshot()
    finally:
        if collecting:
            gc.enable()


@functools.cache
def look_up(provider: str, name: str) -> Listing | None:
    """`provider` is the name of a row, or "" for a server that is known only by its address."""
    if entry := TABLES.get(provider or "qwen-intl", {}).get(name.lower()):
        tiers: _Tiers = [(above or -1, Price(*rates)) for above, *rates in reversed(entry[1])]  # type: ignore[arg-type]
        return Listing(entry[0], lambda _: tiers)
    # A bare GLM name resolves to a list that has only each model's cheapest tier.
    listed_as = PROVIDERS[provider].listed_as if provider else "zai" if name.lower().startswith("glm-") else None
    if listed_as == "":
        return None
    try:
        found, model = price_list().find_provider_model(name, None, listed_as, None)
    except LookupError:
        return None
    return Listing(model.context_window, functools.partial(_listed_tiers, found.id, model))
