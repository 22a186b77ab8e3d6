"""HTTP to a model's server."""

import asyncio
import io
import ipaddress
import os
import urllib.request
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from ..errors import BadKey, ProviderError
from ..masking import describe
from .apis import ApiFacts
from .failures import failure
from .providers import Provider
from .sse import Events
from .transport import Feed, Transport, refuse_if_switched_off

# The gate sets each request's total deadline. This only tells "never connected", which is free, from "no reply".
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=15)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError, ValueError)
_LARGEST_WRITE = 1 << 20  # a larger request, as with images, goes in pieces, so that other runs get their turn
_LARGEST_REPLY = 64 << 20
_LARGEST_STREAM = 256 << 20  # each token comes in an envelope of its own

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


class Endpoint(Transport):
    window: int | None = None

    def __init__(
        self, name: str, base_url: str, path: str, api_key: str | None, provider: Provider, api: ApiFacts
    ) -> None:
        base, path = URL(base_url), "/" + path.lstrip("/")
        root = base.path.rstrip("/").removesuffix(path)
        self._url = base.with_path(root + path, keep_query=True)
        self._about = base.with_path(root.removesuffix("/v1") + "/props", keep_query=True)
        self._name, self._api_key, self._rules, self._marker = name, api_key, provider.errors, api.marker
        self._key_variable = provider.key_variable if provider.is_at(base_url) else ""
        self._headers = {"Content-Type": "application/json", **api.headers, **provider.headers}
        self._where = f'"{name}" at {base.origin()}'
        self._proxy = proxy_for(base)
        escaped = (pair.partition("=")[2] for pair in base.raw_query_string.split("&"))
        self._secrets = [value for value in (*base.query.values(), *escaped) if len(value) >= 8]
        self._secrets += [url.password for url in (base, self._proxy) if url and url.password]

    def prepare(self) -> None:
        return None

    async def post(self, body: bytes, feed: Feed | None = None) -> bytes:
        refuse_if_switched_off(self._name)
        key = self._key()
        headers = self._headers_with(key)
        data = io.BytesIO(body) if len(body) > _LARGEST_WRITE else body
        session, status = await _session(), 0
        try:
            # A redirect would carry the prompt to an address that the user did not name.
            async with session.post(
                self._url, data=data, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                status = response.status
                reply = await self._read(response, feed if status == 200 else None)
        except (aiohttp.ClientError, OSError, ValueError) as caught:
            error = ProviderError(
                f"The request to {self._where} failed: {describe(caught, [key, *self._secrets])}",
                transient=not isinstance(caught, ValueError | aiohttp.ClientSSLError),
                billed=status == 200 or (status == 0 and not isinstance(caught, _NEVER_SENT)),
            )
        else:
            if reply is None or (status == 200 and self._marker in reply):
                return reply or b""
            error = failure(self._where, status, reply, response.headers, [key, *self._secrets], self._rules)
        raise error  # outside the handler, so that no chained exception shows the URL

    def broke_off(self, body: bytes) -> ProviderError:
        error = failure(self._where, 200, body, {}, [self._key(), *self._secrets], self._rules)
        error.billed = True
        return error

    async def describe(self) -> dict[str, Any]:
        session, headers = await _session(), self._headers_with(self._key())
        try:
            async with (
                asyncio.timeout(5),
                session.get(self._about, headers=headers, proxy=self._proxy, allow_redirects=False) as response,
            ):
                return msgspec.json.decode(await self._read(response, None) or b"", type=dict[str, Any])
        except (aiohttp.ClientError, OSError, ValueError):
            return {}

    async def _read(self, response: aiohttp.ClientResponse, feed: Feed | None) -> bytes | None:
        """The body, or None if it was a stream of events. Its first byte tells which: content types are often wrong."""
        reply, events, size, largest = bytearray(), None, 0, _LARGEST_REPLY
        while piece := await response.content.readany():
            size += len(piece)
            if size > largest:
                too_large = f"{self._where} sent a reply of over {largest >> 20} MB."
                raise ProviderError(too_large, billed=response.status == 200)
            if events:
                events.feed(piece)
            elif feed and (begun := piece.lstrip()):
                if begun[0] in b"{[<":
                    reply += piece
                    feed = None
                else:
                    events, largest = Events(feed), _LARGEST_STREAM
                    events.feed(begun.removeprefix(b"\xef\xbb\xbf"))
            else:
                reply += piece
        if events:
            events.close()
        return None if events else bytes(reply)

    def _headers_with(self, key: str) -> dict[str, str]:
        return self._headers | {"Authorization": f"Bearer {key}"} if key else self._headers

    def _key(self) -> str:
        key = (self._api_key or os.environ.get(self._key_variable, "")).strip()
        if not key and self._key_variable:
            raise BadKey(f'"{self._name}" needs a key. Set {self._key_variable}, or pass Model(..., api_key=).')
        if not (key.isascii() and key.isprintable()):
            raise BadKey(f'The key for "{self._name}" holds a line break or a non-ASCII character. Copy it again.')
        return key


def proxy_for(url: URL) -> URL | None:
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
