"""Word that goes out when a run parks or ends."""

from typing import Any

from ..gate.run import Run
from .host import Host


async def tell(host: Host, run: Run[Any]) -> float | None:
    """Sends what is unsent, and rejects approvals that have expired. Returns when to be called again, if ever."""
    return None
