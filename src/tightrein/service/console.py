"""The web console: its files, and the read-only routes that only it needs."""

import asyncio
import zlib
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response

from ..gate.record import fold
from ..gate.run import Run, read_run
from .access import Approver, Caller, Found, Served, Within
from .timeline import detail, timeline

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types, with no policy, make the browser refuse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    found = (files(__package__) / "static").iterdir()
    return {each.name: each.read_bytes() for each in found if each.name.rpartition(".")[2] in _TYPES}


@router.get("/")
async def page(request: Request) -> Response:
    return await static(request, "index.html")


@router.get("/static/{name}")
async def static(request: Request, name: str) -> Response:
    if (body := _files().get(name)) is None:
        raise HTTPException(404, "The console has no such file.")
    headers = _HEADERS | {"ETag": f'"{zlib.crc32(body):x}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(body, 200, headers, _TYPES[name.rpartition(".")[2]])


@router.get("/console/me")
async def me(caller: Caller) -> Response:
    return _json({"name": caller.name, "role": caller.role, "scope": caller.scope})


@router.get("/console/runs/{id}")
def run_timeline(
    host: Served, _: Approver, row: Found, start: Annotated[int | None, Query(ge=1, le=10**9)] = None, seen: str = ""
) -> Response:
    """A run whose `version` is still `seen` is not decoded again."""
    store = host.store
    root, bodies = (tree := store.database.read(lambda db: store.tree(db, row)))[0]
    if not bodies:
        raise store.missing(row.scope, row.id)
    if seen == (version := f"{root.status} {sum(len(entries) for _, entries in tree)}"):
        return _json(None)
    run: Run[Any] = Run(store, root, fold(store, tree))
    return _json(timeline(run, host.runnables.get(row.agent), start) | {"version": version})


@router.get("/console/runs/{id}/step")
def run_step(host: Served, _: Approver, row: Found, key: str = "1") -> Response:
    return _json(detail(read_run(host.store, row.scope, row.id), key))


@router.get("/console/figures")
async def figures(
    request: Request, _: Approver, scope: Within, days: Annotated[int, Query(ge=1, le=90)] = 7
) -> Response:
    kept = request.app.state.figures
    return _json(await kept.report(scope, days) | {"caps": await asyncio.to_thread(kept.caps, scope)})


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value, enc_hook=str), 200, {"Cache-Control": "no-store"}, "application/json")
