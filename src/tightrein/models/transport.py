"""The seam below the wire format, and the switch that closes it in tests."""

import os
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

from ..errors import ProviderError

SWITCH = "TIGHTREIN_NO_REQUESTS"
Feed: TypeAlias = Callable[[bytes], None]


class Transport(Protocol):
    """Carries a request to a server, a model in this process, or a script."""

    window: int | None

    def prepare(self) -> Awaitable[None] | None:
        """Whatever must be awaited before the first request, such as a download."""

    async def post(self, body: bytes, feed: Feed | None = None) -> bytes:
        """Returns the body of a successful reply, or b"" if it was streamed to `feed`. Raises `ProviderError`.

        What `feed` raises passes through.
        """

    def broke_off(self, body: bytes) -> ProviderError:
        """The error for a failure that was reported inside a reply."""
        return ProviderError("The model broke off its reply.", transient=True, billed=True)

    async def describe(self) -> dict[str, Any]:
        """What the server says about itself, where it does."""
        return {}


def refuse_if_switched_off(name: str) -> None:
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        raise ProviderError(
            f'A request to "{name}" was refused, because real requests are switched off ({SWITCH}). '
            "Give the agent a tightrein.testing.ScriptedModel."
        )
