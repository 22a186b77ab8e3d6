"""The seam below the wire format, and the switch that closes it in tests."""

import os
from collections.abc import Awaitable
from typing import Protocol

from ..errors import ProviderError

SWITCH = "TIGHTREIN_NO_REQUESTS"


class Transport(Protocol):
    """Carries a chat-completions request to a server, a model in this process, or a script."""

    window: int | None

    def prepare(self) -> Awaitable[None] | None:
        """Whatever must be awaited before the first request, such as a download."""

    async def post(self, body: bytes) -> bytes:
        """Returns the body of a successful reply, or raises `ProviderError`."""


def refuse_if_switched_off(name: str) -> None:
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        raise ProviderError(
            f'A request to "{name}" was refused, because real requests are switched off ({SWITCH}). '
            "Give the agent a tightrein.testing.ScriptedModel."
        )
