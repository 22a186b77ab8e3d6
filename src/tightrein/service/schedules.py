"""Starting a run at each tick of a schedule."""

from .host import Host


async def keep_time(host: Host) -> None:
    """Goes on until it is cancelled."""
