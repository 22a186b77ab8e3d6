"""The HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI

from ..journal.tokens import digest
from . import chat, console, events, inbox, listing, metrics, runs
from .access import admin_token
from .door import REFUSALS, Door, refusal
from .figures import Figures
from .host import Host
from .shapes import Problem


def build(host: Host) -> FastAPI:
    # FastAPI's own pages for the schema load their scripts from a CDN.
    app = FastAPI(
        title="tightrein", version=version("tightrein"), docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.state.host, app.state.admin = host, digest(admin_token(host.settings.public_url))
    app.state.watch, app.state.meter = events.Watch(host), metrics.Meter(host)
    app.state.inbox, app.state.figures = inbox.Inbox(host), Figures(host.store)
    app.add_middleware(Door, max_body=host.settings.max_body)
    for kind in REFUSALS:
        app.add_exception_handler(kind, refusal)
    for module in (runs, listing, inbox, events, metrics):
        app.include_router(module.router, responses={"4XX": {"model": Problem}, 503: {"model": Problem}})
    app.include_router(chat.router, responses={"4XX": {"description": "An error, in OpenAI's shape"}})
    app.include_router(console.router)
    return app
