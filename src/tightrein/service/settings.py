"""How a service is set up. Each field is an option of `tightrein serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    slots: int = 200  # runs that this process advances at once
    drain: float = 20.0  # seconds that they are given to end, after SIGTERM
    max_queue: int = 10_000
    max_body: int = 8 << 20
    webhook_hosts: tuple[str, ...] = ()
    notify: tuple[str, ...] = ()  # channels that hear of pendings and of caps that are nearly spent
    expire: float | None = None  # seconds after which an undecided approval is rejected
    public_url: str = ""  # where people reach the console
