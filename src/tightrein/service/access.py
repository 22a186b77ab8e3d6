"""Who is calling, and what that caller may reach. A route takes these as parameters:

async def route(host: Served, caller: Caller): ...         # any token
async def route(caller: Approver, scope: Within): ...      # approve or admin; None means every scope
async def route(row: Found): ...                           # the run that `{id}` and `?scope=` name
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Query, Request, Security
from fastapi.security import HTTPBearer

from ..errors import ConfigError
from ..journal import tokens
from ..journal.database import Connection
from ..journal.store import Row
from ..journal.tokens import Role, Token
from .host import Host

T = TypeVar("T")

_FILE = Path(".tightrein", "token")
_SHORTEST = 16


def admin_token(address: str = "") -> str:
    """`TIGHTREIN_TOKEN`, or else the token in the file, which the first start makes."""
    try:
        if not (given := os.environ.get("TIGHTREIN_TOKEN")) and not _FILE.exists():
            _make_token(address)
        token = (given or _FILE.read_text(errors="replace")).strip()
    except OSError as error:
        raise ConfigError(f"The admin token cannot be kept in {_FILE}: {error}. Set TIGHTREIN_TOKEN.") from None
    if len(token) < _SHORTEST or not (token.isascii() and token.isprintable()):
        where = "TIGHTREIN_TOKEN" if given else _FILE
        raise ConfigError(f"{where} must hold at least {_SHORTEST} ASCII characters. Try `openssl rand -hex 32`.")
    return token


def _make_token(address: str) -> None:
    _FILE.parent.mkdir(mode=0o700, exist_ok=True)
    if not (ignore := _FILE.with_name(".gitignore")).exists():
        ignore.write_text("*\n")
    # Linked into place whole, since two processes may start at once. A temporary file is its owner's alone.
    with tempfile.NamedTemporaryFile("w", dir=_FILE.parent) as file, contextlib.suppress(FileExistsError):
        print(token := secrets.token_urlsafe(32), file=file, flush=True)
        os.link(file.name, _FILE)
        link = f" Open the console at {address.rstrip('/')}/#token={token}" if sys.stderr.isatty() else ""
        print(f"Made an admin token, and kept it in {_FILE.absolute()}.{link}", file=sys.stderr)


async def read(host: Host, work: Callable[[Connection], T]) -> T:
    return await asyncio.to_thread(host.store.database.read, work)


async def identify(request: Request) -> Token:
    """Asks the journal each time, so that revoking a token takes effect at once in every process."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and (secret := secret.strip()):
        if hmac.compare_digest(tokens.digest(secret), request.app.state.admin):
            return Token(tokens.FIRST, "admin")
        if token := await read(request.app.state.host, lambda db: tokens.find(db, secret)):
            return token
    why = "This token is unknown or was revoked." if secret else "Send a token, as `Authorization: Bearer TOKEN`."
    raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})


def demand(caller: Token, role: Role) -> Token:
    """An admin has every role."""
    if caller.role not in (role, "admin"):
        raise HTTPException(403, f"The token {caller.name!r} has the role {caller.role}, and this takes {role}.")
    return caller


def within(caller: Token, scope: str | None) -> str | None:
    """The scope that a request is about. None is all of them, and "" is the runs that have none."""
    if caller.scope is not None and scope not in (None, caller.scope):
        raise HTTPException(403, f"The token {caller.name!r} is tied to the scope {caller.scope!r}.")
    return caller.scope or scope


async def _host(request: Request) -> Host:
    host: Host = request.app.state.host
    return host


async def _caller(request: Request, _: Annotated[object, Security(HTTPBearer(auto_error=False))]) -> Token:
    return getattr(request.state, "caller", None) or await identify(request)


Served = Annotated[Host, Depends(_host)]
Caller = Annotated[Token, Depends(_caller)]


async def _submitter(caller: Caller) -> Token:
    return demand(caller, "submit")


async def _approver(caller: Caller) -> Token:
    return demand(caller, "approve")


async def _within(caller: Caller, scope: str | None = None) -> str | None:
    return within(caller, scope)


Submitter = Annotated[Token, Depends(_submitter)]
Approver = Annotated[Token, Depends(_approver)]
Within = Annotated[str | None, Depends(_within)]
_Exact = Annotated[str | None, Query(alias="id", description='Over the path\'s, for an id such as "..".')]


async def _found(host: Served, caller: Caller, scope: Within, id: str, exact: _Exact = None) -> Row:
    id = exact or unquote(id)
    row = await read(host, lambda db: host.store.find(db, scope or "", id))
    if not row or (row.parent and caller.role == "submit"):  # its root's guards have not passed a child's text
        raise HTTPException(
            404, f"There is no run {id!r:.80} {f'in scope {scope!r:.80}' if scope else 'without a scope'}."
        )
    return row


Found = Annotated[Row, Depends(_found)]
