"""What every request passes before it reaches a route: its size, its JSON, and the shape of a refusal."""

import asyncio
import json
import logging
import math
import re
from typing import Any
from urllib.parse import unquote

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import AlreadyDecided, ConfigError, JournalError, RunConflict, RunNotFound, SessionBusy
from .access import identify
from .host import QueueFull

_DEEPEST = 64
_UNFIT = re.compile("[\0\ud800-\udfff]")
_CONFLICTS = (RunConflict, SessionBusy, AlreadyDecided)
REFUSALS = (*_CONFLICTS, ConfigError, QueueFull, HTTPException, RequestValidationError, JournalError, RunNotFound)

log = logging.getLogger("tightrein")


async def refusal(request: Request, error: Exception) -> JSONResponse:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        status, why, headers = error.status_code, error.detail, {**(error.headers or {})}
    elif isinstance(error, RequestValidationError):
        places = ((".".join(map(str, each["loc"][1:] or each["loc"])), each["msg"]) for each in error.errors()[:5])
        status, why = 422, " ".join(f"{place:.80}: {message}." for place, message in places)
    elif isinstance(error, JournalError):  # its words name the journal, which is no caller's business
        log.error("%s", error)
        status, why = 503, "The journal cannot be used just now. Send the same request again later."
    elif isinstance(error, RunNotFound):
        status, why = 404, "The run was pruned."
    else:
        status = 409 if isinstance(error, _CONFLICTS) else 429 if isinstance(error, QueueFull) else 422
        why = str(error)[:2000]
    if status in (429, 503):
        headers["Retry-After"] = "2"
    if not request.scope["path"].startswith("/v1/"):
        return JSONResponse({"detail": why}, status, headers)
    if status == 409:
        headers["X-Should-Retry"] = "false"  # OpenAI's SDKs would
    return JSONResponse(openai_error(status, why), 400 if status == 422 else status, headers)


def openai_error(status: int, why: str) -> dict[str, object]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": why, "type": kind, "param": None, "code": None}}


class Door:
    def __init__(self, app: ASGIApp, max_body: int) -> None:
        self._app, self._max_body = app, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, unread = Request(scope, receive), list[Message]()
        try:
            if b"%00" in scope["raw_path"] + scope["query_string"]:
                raise ConfigError("The URL holds a NUL character.")
            if request.method == "POST":
                request.state.caller = await identify(request)  # first, so that a stranger's body is never read
                unread.append({"type": "http.request", "body": await self._body(request)})
                others = [each for each in scope["headers"] if each[0] != b"content-type"]
                scope["headers"] = [*others, (b"content-type", b"application/json")]  # whatever `curl -d` calls it
        except REFUSALS as error:
            return await (await refusal(request, error))(scope, receive, send)
        except ClientDisconnect:
            return None
        if "/runs/" in scope["path"]:  # a slash in an id stays escaped, until the route has been chosen
            parts = map(unquote, scope["raw_path"].decode("latin-1").split("/"))
            scope["path"] = "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    async def _body(self, request: Request) -> bytes:
        body, chunks, size = bytearray(), request.stream(), int(request.headers.get("content-length", 0))
        while size <= self._max_body and (chunk := await anext(chunks, b"")):
            body += chunk
            size = len(body)
        if size > self._max_body:
            raise HTTPException(413, f"The body is over {self._max_body:,} bytes, which is this service's limit.")
        if size > 20_000:
            await asyncio.to_thread(_check, body)
        elif body:
            _check(body)
        return bytes(body)


def _check(body: bytearray) -> None:
    """Refuses JSON that a journal or a model's API would not take as it is."""
    try:
        level: list[Any] = [json.loads(body.decode(), parse_int=lambda digits: int(digits[:30]))]
    except RecursionError:
        level = []
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    for _ in range(_DEEPEST if level else 0):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                if found := _UNFIT.search(value):
                    raise ConfigError(f"The body holds {'a NUL' if found[0] == chr(0) else 'a lone surrogate'}.")
            elif isinstance(value, list | dict):
                below += (*value, *value.values()) if isinstance(value, dict) else value
            elif value and not (math.isfinite(value) if isinstance(value, float) else abs(value) < 2**63):
                raise ConfigError("The body holds NaN, or a number that does not fit 64 bits. Send it as a string.")
        if not (level := below):
            return
    raise ConfigError(f"The body is nested more than {_DEEPEST} levels deep.")
