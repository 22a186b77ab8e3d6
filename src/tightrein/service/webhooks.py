"""Signed word to the caller of a run, at an address that the service's operator has allowed."""

import base64
import contextlib
import os
import re
import time
from typing import Any

import msgspec

from ..errors import ConfigError
from ..gate.run import Run
from ..tools.robots import post, signature
from .host import Host
from .settings import Settings
from .shapes import info_of

# Narrower than what a URL may be, so that no parser can find another host in it.
_HOST = r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?"
_URL = re.compile(rf"(https?)://{_HOST}(?:[/?][!-\[\]-~]{{0,2000}})?", re.IGNORECASE | re.ASCII)
_LONGEST_TEXT, _MOST_PENDINGS = 16_000, 20


def check(url: str, settings: Settings) -> None:
    """Raises `ConfigError` unless a webhook may go there. The URL may hold a secret, so no error shows it."""
    if not (parts := _URL.fullmatch(url)):
        raise ConfigError("A webhook must be an http or https URL in ASCII, with no user name, space or backslash.")
    host, usual = parts[2].lower(), 443 if parts[1].lower() == "https" else 80
    port, allowed = int(parts[3] or usual), {each.lower() for each in settings.webhook_hosts}
    if f"{host}:{port}" not in allowed and not (port == usual and host in allowed):
        wanted = host[:255] if port == usual else f"{host[:255]}:{port}"
        raise ConfigError(f"Webhooks may not go to {wanted}. The service allows it with --webhook-host {wanted}.")


def check_settings(settings: Settings) -> None:
    for host in settings.webhook_hosts:
        if not re.fullmatch(_HOST, host.lower()):
            raise ConfigError("--webhook-host takes a host or host:port, with no scheme, path or wildcard.")
    if settings.webhook_hosts:
        _key()


async def send(host: Host, run: Run[Any], event: str) -> None:
    """Posts what a submit token may read of the run's state, signed as the Standard Webhooks specification says."""
    check(url := run._row.webhook or "", host.settings)
    info = info_of(host, run)
    text, waiting = info.text or "", run.pending if info.pending and run.status == "waiting" else []
    pending = [{"step": p.step, "kind": p.kind, "tool": p.tool, "text": str(p)[:1000]} for p in waiting]
    state = info.model_dump(include={"id", "scope", "agent", "status", "reason", "cost"}) | {
        "text": text[:_LONGEST_TEXT],
        "truncated": len(text) > _LONGEST_TEXT or len(pending) > _MOST_PENDINGS,
        "pending": pending[:_MOST_PENDINGS],
    }
    body, id, now = msgspec.json.encode(state), f"msg_{event}", str(int(time.time()))
    signed = signature(_key(), f"{id}.{now}.".encode() + body)
    headers = {"webhook-id": id, "webhook-timestamp": now, "webhook-signature": f"v1,{signed}"}
    await post("The receiver", url, body, headers)


def _key() -> bytes:
    secret = os.environ.get("TIGHTREIN_WEBHOOK_SECRET", "").strip().removeprefix("whsec_")
    with contextlib.suppress(ValueError):
        if len(key := base64.b64decode(secret + "=" * (-len(secret) % 4), validate=True)) >= 24:
            return key
    raise ConfigError(
        "Webhooks are signed, so TIGHTREIN_WEBHOOK_SECRET must hold 24 bytes or more in base64. "
        'Make one with: echo "whsec_$(openssl rand -base64 32)"'
    )
