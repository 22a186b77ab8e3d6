"""Signed word to the caller of a run, at an address that the service's operator has allowed."""

import re

from ..errors import ConfigError
from .settings import Settings

# Narrower than what a URL may be, so that no parser can find another host in it.
_HOST = r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?"
_URL = re.compile(rf"(https?)://{_HOST}(?:[/?][!-\[\]-~]{{0,2000}})?", re.IGNORECASE | re.ASCII)


def check(url: str, settings: Settings) -> None:
    """Raises `ConfigError` unless a webhook may go there. The URL may hold a secret, so no error shows it."""
    if not (parts := _URL.fullmatch(url)):
        raise ConfigError("A webhook must be an http or https URL in ASCII, with no user name, space or backslash.")
    host, usual = parts[2].lower(), 443 if parts[1].lower() == "https" else 80
    port, allowed = int(parts[3] or usual), {each.lower() for each in settings.webhook_hosts}
    if f"{host}:{port}" not in allowed and not (port == usual and host in allowed):
        wanted = host[:255] if port == usual else f"{host[:255]}:{port}"
        raise ConfigError(f"Webhooks may not go to {wanted}. The service allows it with --webhook-host {wanted}.")
