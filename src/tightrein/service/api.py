"""The HTTP application."""

import importlib.util
from importlib.metadata import version

from fastapi import FastAPI

from ..journal.tokens import digest
from . import listing, runs
from .access import admin_token
from .door import REFUSALS, Door, refusal
from .host import Host
from .shapes import Problem


def build(host: Host) -> FastAPI:
    # FastAPI's own pages for the schema load their scripts from a CDN.
    app = FastAPI(
        title="tightrein", version=version("tightrein"), docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.state.host, app.state.admin = host, digest(admin_token(host.settings.public_url))
    app.add_middleware(Door, max_body=host.settings.max_body)
    for kind in REFUSALS:
        app.add_exception_handler(kind, refusal)
    for module in (runs, listing):
        app.include_router(module.router, responses={"4XX": {"model": Problem}, 503: {"model": Problem}})
    if importlib.util.find_spec(f"{__package__}.console"):
        app.include_router(importlib.import_module(f"{__package__}.console").router)
    return app
