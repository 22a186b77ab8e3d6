"""Word that goes out when a run parks or ends, or a cap is nearly spent. It is tried until it is confirmed."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import quote, urlsplit

from ..errors import AlreadyDecided, ConfigError, JournalError
from ..gate.caps import take_alerts
from ..gate.pending import Pending
from ..gate.run import Run
from ..journal import notices
from ..journal.notices import ALERTS, Notice
from ..masking import describe
from ..tools.channel import Channel
from . import webhooks
from .host import Host
from .settings import Settings

_SOONEST, _LATEST, _GIVE_UP = 1.0, 3600.0, 86_400.0  # seconds: between tries, and after the first
_SLOW, _REST = 3.0, 30.0  # a receiver that takes this long to fail is left alone for that long
_LONGEST_SEND, _ALERT_POLL = 20.0, 1.0
_LISTED = 5  # pendings in one message

_channel = functools.cache(Channel)
_resting: dict[str, float] = {}  # by target, until when

log = logging.getLogger("tightrein")


def check(settings: Settings) -> None:
    """Raises `ConfigError` for settings under which word could not go out."""
    webhooks.check_settings(settings)
    if not re.fullmatch(r"(https?://[^\s/?#@]+[^\s?#]*)?", settings.public_url):
        raise ConfigError("--public-url takes the console's address, such as https://agents.example.com.")
    for position, url in enumerate(settings.notify, 1):
        try:
            _channel(url)
        except ConfigError as error:
            raise ConfigError(f"--notify number {position}: {error}") from None


async def tell(host: Host, run: Run[Any]) -> float | None:
    """Sends what is unsent, and rejects approvals that have expired. Returns when to be called again, if ever."""
    settings, nonce, ended = host.settings, run._record.started.nonce, run._ended
    if not ended or run._record.imported:  # it has just been taken up again
        return None
    waiting = [each for each in run.pending if each.kind != "timer"] if run.status == "waiting" else []
    patience = settings.expire
    deadlines = {each: each.since.timestamp() + patience for each in waiting if patience and each.kind == "approval"}
    if expired := [each for each, deadline in deadlines.items() if deadline <= time.time()]:
        await host.adopt(run)
        for each in expired:
            with contextlib.suppress(AlreadyDecided):
                await asyncio.to_thread(each.reject, "Nobody approved it in time, so it expired.", by="expiry")
        return time.time()
    sends, asked = [], {_digest(nonce, each.step, each._tries): each for each in waiting}
    if run._row.webhook:
        event, target = _digest(nonce, run.status, ended.at), _digest(urlsplit(run._row.webhook).netloc)
        what = f"The webhook of run {run.id!r}"
        sends.append(_try(host, run._row.key, target, [event], what, lambda _: webhooks.send(host, run, event)))

    async def announce(url: str, taken: list[Notice]) -> None:
        await _channel(url).asend(*_message(run, [asked[each.id] for each in taken], settings.public_url))

    for url in dict.fromkeys(settings.notify if asked else ()):
        what = f"The notice of run {run.id!r}"
        sends.append(_try(host, run._row.key, _digest(url), asked, what, functools.partial(announce, url)))
    return min(filter(None, [*await asyncio.gather(*sends), *deadlines.values()]), default=None)


async def pass_on_alerts(host: Host) -> None:
    """Goes on until it is cancelled. Alerts are left in the journal by a process that has no channel."""
    targets, tidied = {_digest(url): url for url in host.settings.notify}, -math.inf

    async def alert(url: str, taken: list[Notice]) -> None:
        await _channel(url).asend("Spending cap", "\n".join(each.text or "" for each in taken))

    while True:
        with contextlib.suppress(JournalError):  # the queue logs an outage
            if time.monotonic() - tidied > _LATEST:
                await asyncio.to_thread(host.store.database.write, notices.tidy, synced=False)
                tidied = time.monotonic()
            if targets:
                await host.store.commits.submit(lambda db: notices.keep_alerts(db, take_alerts(db), [*targets]))
            sends = {target: functools.partial(alert, url) for target, url in targets.items()}
            await asyncio.gather(*(_try(host, ALERTS, to, (), "A cap's alert", send) for to, send in sends.items()))
        await asyncio.sleep(_ALERT_POLL if targets else _LATEST)


async def _try(
    host: Host, run: int, target: str, ids: Iterable[str], what: str, send: Callable[[list[Notice]], Awaitable[None]]
) -> float | None:
    """Sends those of the notices that are due, in one message. Returns when any that is unsent is due next."""
    taken, later = await host.store.commits.submit(lambda db: notices.claim(db, run, target, ids))
    if not taken:
        return later
    began, again = time.time(), None
    try:
        if _resting.get(target, 0) > began:
            raise TimeoutError("Its receiver has just let another message time out.")
        async with asyncio.timeout(_LONGEST_SEND):
            await send(taken)
    except Exception as error:
        if (now := time.time()) - began > _SLOW:
            _resting[target] = now + _REST
        age = now - max(each.made for each in taken)  # waiting as long again doubles the gaps
        again = now + min(max(age, _SOONEST), _LATEST) if age < _GIVE_UP or run == ALERTS else None
        log.warning(
            "%s %s: %s", what, f"is due again in {again - now:.0f} s" if again else "is given up", describe(error)
        )
    await host.store.commits.submit(lambda db: notices.plan(db, taken, again))
    return min(filter(None, (again, later)), default=None)


def _message(run: Run[Any], pending: list[Pending], public_url: str) -> tuple[str, str]:
    # One line each, so that a customer's words cannot pass for the link.
    texts = (" ".join(str(each).split()) for each in pending[:_LISTED])
    lines = [f"- {text[:300]}{'…' * (len(text) > 300)}" for text in texts]
    lines += [f"- and {len(pending) - _LISTED} more"] * (len(pending) > _LISTED)
    lines.append(f"Run {run.id}" + (f" in scope {run.scope}" if run.scope else ""))
    if public_url:
        scope = f"?scope={quote(run.scope, safe='')}" if run.scope else ""
        lines.append(f"{public_url.rstrip('/')}/#/runs/{quote(run.id, safe='')}{scope}")
    return f"{run.agent} is waiting for a person", "\n".join(lines)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
