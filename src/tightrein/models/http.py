"""HTTP to a model's server."""

import asyncio
import io
import ipaddress
import os
import urllib.request
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
from yarl import URL

from ..errors import BadKey, ProviderError
from ..masking import describe
from .failures import failure
from .transport import refuse_if_switched_off

# The gate sets each request's total deadline. This only tells "never connected", which is free, from "no reply".
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=15)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError, ValueError)
_LARGEST_WRITE = 1 << 20  # above it, aiohttp wants a body that it can send in pieces
_LARGEST_REPLY = 64 << 20

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


class Endpoint:
    window: int | None = None

    def __init__(self, name: str, base_url: str, api_key: str | None, key_variable: str) -> None:
        base = URL(base_url)
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base.with_path(f"{path}/chat/completions", keep_query=True)
        self._name, self._api_key, self._key_variable = name, api_key, key_variable
        self._where = f'"{name}" at {base.origin()}'
        self._proxy = _proxy_for(base)
        escaped = (pair.partition("=")[2] for pair in base.raw_query_string.split("&"))
        self._secrets = [value for value in (*base.query.values(), *escaped) if len(value) >= 8]
        self._secrets += [url.password for url in (base, self._proxy) if url and url.password]

    def prepare(self) -> None:
        return None

    async def post(self, body: bytes) -> bytes:
        refuse_if_switched_off(self._name)
        key = self._key()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = io.BytesIO(body) if len(body) > _LARGEST_WRITE else body
        session, status = await _session(), 0
        try:
            # A redirect would carry the prompt to an address that the user did not name.
            async with session.post(
                self._url, data=data, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                status, reply = response.status, bytearray()
                async for piece in response.content.iter_any():
                    reply += piece
                    if len(reply) > _LARGEST_REPLY:
                        raise ProviderError(f"{self._where} sent a reply of over 64 MB.", billed=status == 200)
        except (aiohttp.ClientError, OSError, ValueError) as caught:
            error = ProviderError(
                f"The request to {self._where} failed: {describe(caught, [key, *self._secrets])}",
                transient=not isinstance(caught, ValueError | aiohttp.ClientSSLError),
                billed=status in (0, 200) and not isinstance(caught, _NEVER_SENT),
            )
        else:
            if status == 200 and b'"choices"' in reply:
                return bytes(reply)
            error = failure(self._where, status, bytes(reply), response.headers, [key, *self._secrets])
        raise error  # outside the handler, so that no chained exception shows the URL

    def _key(self) -> str:
        key = (self._api_key or os.environ.get(self._key_variable, "")).strip()
        if not key and self._key_variable:
            raise BadKey(f'"{self._name}" needs a key. Set {self._key_variable}, or pass Model(..., api_key=).')
        if not (key.isascii() and key.isprintable()):
            raise BadKey(f'The key for "{self._name}" holds a line break or a non-ASCII character. Copy it again.')
        return key


def _proxy_for(url: URL) -> URL | None:
    host = url.host or ""
    try:
        address = ipaddress.ip_address(host)
        loopback = address.is_loopback or address.is_unspecified  # servers print 0.0.0.0, and people paste it
    except ValueError:
        loopback = host == "localhost" or host.endswith(".localhost")
    if loopback or urllib.request.proxy_bypass(host) or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None


async def _session() -> aiohttp.ClientSession:
    """One pool of connections for each event loop."""
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar())
        _sessions[loop] = session, _close_with_loop(loop, session)
        await anext(_sessions[loop][1])
    return _sessions[loop][0]


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
) -> AsyncGenerator[None, Any]:
    # A loop closes its async generators as it shuts down, and offers no other hook for that moment.
    try:
        yield
    finally:
        del _sessions[loop]
        await session.close()
