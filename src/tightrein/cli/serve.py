"""`serve` and `worker`."""

import asyncio
import contextlib
import logging
import socket
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ..durations import seconds
from ..errors import ConfigError
from ..journal.store import open_store
from ..service.settings import Settings
from . import render, targets
from .options import Db, Target, start_telemetry

if TYPE_CHECKING:
    from ..service.host import Host


def _option(name: str, help: str, least: int | None = None) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=help, envvar=f"TIGHTREIN_{name}", min=least)
    return option


Slots = Annotated[int, _option("SLOTS", "How many runs this process advances at once.", 0)]
Drain = Annotated[float, _option("DRAIN", "Seconds that its runs are given to end, after SIGTERM.", 0)]
Hosts = Annotated[list[str] | None, _option("WEBHOOK_HOST", "A host[:port] that webhooks may go to. Repeatable.")]
Notify = Annotated[list[str] | None, _option("NOTIFY", "A channel's URL, told of pendings and caps. Repeatable.")]
Expire = Annotated[str | None, _option("EXPIRE", "Reject an approval that is undecided after this long, such as 24h.")]
PublicUrl = Annotated[str, _option("PUBLIC_URL", "Where people reach the console, for links in notices.")]


def serve(
    target: Target,
    port: Annotated[int, _option("PORT", "0 takes any free port.", 0)] = 8000,
    host: Annotated[str, _option("HOST", "The address to listen on. 0.0.0.0 is every network.")] = "127.0.0.1",
    slots: Slots = Settings.slots,
    drain: Drain = Settings.drain,
    max_queue: Annotated[int, _option("MAX_QUEUE", "Past this many queued runs, answer 429.", 1)] = Settings.max_queue,
    max_body: Annotated[int, _option("MAX_BODY", "Past this many bytes, answer 413.", 1)] = Settings.max_body,
    webhook_host: Hosts = None,
    notify: Notify = None,
    expire: Expire = None,
    public_url: PublicUrl = "",
    db: Db = None,
) -> None:
    """Serve a target's agents and workflows over HTTP, with a worker and the console."""
    from ..service.access import admin_token
    from ..service.process import work

    words = (*(webhook_host or ()),), (*(notify or ()),), _expiry(expire), public_url
    served = _host(target, db, Settings(slots, drain, max_queue, max_body, *words))
    with _listen(host, port) as listener:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        if not public_url and host in ("127.0.0.1", "::1", "localhost"):
            served.settings = replace(served.settings, public_url=address)
        admin_token(public_url or address)
        render.say(f"Serving {', '.join(served.runnables)} at {address}")
        asyncio.run(work(served, listener))


def worker(
    target: Target,
    slots: Slots = Settings.slots,
    drain: Drain = Settings.drain,
    webhook_host: Hosts = None,
    notify: Notify = None,
    expire: Expire = None,
    public_url: PublicUrl = "",
    db: Db = None,
) -> None:
    """Advance a target's queued runs, due timers and schedules, without HTTP."""
    from ..service.process import work

    words = (*(webhook_host or ()),), (*(notify or ()),), _expiry(expire), public_url
    served = _host(target, db, Settings(slots, drain, Settings.max_queue, Settings.max_body, *words))
    render.say(f"Working on {', '.join(served.runnables)} with {slots} slots")
    asyncio.run(work(served))


def _expiry(text: str | None) -> float | None:
    return seconds(text, "--expire: ") if text else None


def _host(target: str, db: Db, settings: Settings) -> "Host":
    from ..gate import caps
    from ..service import notices
    from ..service.host import Host

    notices.check(settings)
    with contextlib.redirect_stdout(sys.stderr):
        found, declared = targets.load_all(target)
    stores = {open_store(db or runnable.journal) for runnable, _ in found.values()}
    if len(stores) > 1:
        paths = " and ".join(sorted(store.path for store in stores))
        raise ConfigError(f"A service has one journal, but {target} uses {paths}. Choose one with --db.")
    start_telemetry()
    log = logging.getLogger("tightrein")
    log.handlers[:] = [handler := logging.StreamHandler()]
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    (store := stores.pop()).database.write(lambda _: None)  # so that a journal that cannot be used stops it now
    caps.declare(store, [each for each in declared if isinstance(each, caps.Cap)])
    runnables = {name: runnable for name, (runnable, _) in found.items()}
    return Host(store, runnables, settings, declared, {name: spelling for name, (_, spelling) in found.items()})


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host} port {port}: {error}. Choose another with --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener
