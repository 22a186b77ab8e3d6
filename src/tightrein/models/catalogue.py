"""Every hosted model that has a listed price."""

import re
import time

from ..money import Price
from .price_table import TABLES
from .prices import look_up, price_list
from .providers import HOSTED

_NOT_FOR_TEXT = re.compile(
    r"embed|tts|whisper|transcribe|audio|realtime|live|image|moderation|ocr|banana|genie|davinci|:batch", re.IGNORECASE
)
_OWN_MODELS = {"gemini": "gemini-"}  # Google's list also has what only Vertex AI serves


def catalogue() -> list[tuple[str, int | None, Price | None]]:
    """Each model's full name, such as "qwen:qwen4-max", its window, and its price now for a short prompt."""
    listed = {each.id: [m.id.lower() for m in each.models if not m.deprecated] for each in price_list().providers}
    now, rows = time.time(), []
    for provider in HOSTED:
        for name in sorted({*TABLES.get(provider.name, ()), *listed.get(provider.listed_as, ())}):
            usable = name.startswith(_OWN_MODELS.get(provider.name, "")) and not _NOT_FOR_TEXT.search(name)
            usable &= provider.name != "openrouter" or "/" in name  # the list also has aliases that it does not serve
            if usable and (listing := look_up(provider.name, name)):
                rows.append((f"{provider.name}:{name}", listing.window, listing.price(1, now, now)))
    return rows
