"""Listed prices and windows, looked up by a model's name in genai-prices."""

import functools
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from ..money import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_SLOT = 1_800  # listed prices change on the hour or the half hour


class Listing:
    def __init__(self, provider: str, model: "ModelInfo") -> None:
        self._provider, self._model = provider, model
        self.window = model.context_window
        self._tiers = functools.lru_cache(8)(self._tiers_in)

    def price(self, input_tokens: int, start: float, end: float) -> Price | None:
        """The dearest price for a request of that size between those times."""
        prices = [
            next(price for above, price in self._tiers(slot) if input_tokens > above)
            for slot in range(int(start // _SLOT), int(min(max(start, end), start + 86_400) // _SLOT) + 1)
        ]
        return max((price for price in prices if price), key=lambda price: price.dearest, default=None)

    def _tiers_in(self, slot: int) -> list[tuple[int, Price | None]]:
        """Prices by the input size above which each applies, largest first."""
        when = datetime.fromtimestamp(slot * _SLOT, UTC)
        if self._provider == "deepseek" and when.weekday() >= 5:
            when = when.replace(hour=12)  # weekends are off-peak, which the listing cannot say
        listed = self._model.get_prices(when)
        rates = [getattr(listed, name) for name in _RATES]
        if rates[0] is None or rates[1] is None:
            return [(-1, None)]
        starts = {-1, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))}
        return [(above, Price(*(_rate(rate, above) for rate in rates))) for above in sorted(starts, reverse=True)]


def _rate(rate: Any, above: int) -> Any:
    if rate is None or isinstance(rate, Decimal):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if above >= tier.start), rate.base)


@functools.cache
def look_up(provider: str, name: str) -> Listing | None:
    from genai_prices.data_snapshot import get_snapshot

    # A bare GLM name resolves to a list that has only each model's cheapest tier.
    provider = provider or ("zai" if name.lower().startswith("glm-") else "")
    try:
        found, model = get_snapshot().find_provider_model(name, None, provider or None, None)
    except LookupError:
        return None
    return Listing(found.id, model)
