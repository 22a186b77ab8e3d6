"""Fetching one address within limits, and never a private one unless the caller says so."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from ..errors import ToolError
from ..models.http import proxy_for

_REDIRECTS = 5
_AGENT = {"User-Agent": "Mozilla/5.0 (compatible; tightrein)"}
_HARMLESS = ("user-agent", "accept", "accept-language")  # any other header may be a credential
_GLOBAL_V6, _NAT64 = ipaddress.ip_network("2000::/3"), ipaddress.ip_network("64:ff9b::/96")
_PROTOCOLS = ipaddress.ip_network("192.0.0.0/24")  # older Pythons call most of it global


class Page(NamedTuple):
    url: str  # after redirects, with no user or password
    data: bytes
    content_type: str
    charset: str | None


class WebError(ToolError):
    """A fetch failed. It names the host alone, since a path or a query may hold a secret."""


class _Private(Exception):
    """Not an OSError, after which aiohttp would try the name's other addresses."""


def is_public(address: str) -> bool:
    """Whether this is an IP address of the open internet. It looks nothing up, so a name or an odd spelling is not."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(inner)) if inner else ip.is_global and ip in _GLOBAL_V6
    return ip.is_global and not ip.is_multicast and ip not in _PROTOCOLS


def _public_socket(info: aiohttp.AddrInfoType) -> socket.socket:
    """Sees the very address that is about to be dialled, so no spelling or second DNS answer gets past it."""
    family, kind, protocol, _, address = info
    if not is_public(address[0]):
        raise _Private
    return socket.socket(family, kind, protocol)


async def fetch(
    url: str,
    *,
    private: bool = False,
    allow: Collection[str] = (),
    limit: int = 10_000_000,
    timeout: float = 30,
    headers: Mapping[str, str] | None = None,
    json: Any = None,
) -> Page:
    """GETs an http(s) address, or POSTs `json` to it. Raises `WebError`.

    Args:
        private: Allows any address, and uses the proxy variables. Set it only for an address that the user gave.
            Otherwise no proxy is used, because it would resolve the name where that cannot be checked.
        allow: Each `host:port` that is treated as if `private` were set.
        limit: The most bytes, once decompressed.
        timeout: Seconds in all, with redirects.
    """
    sent, where, allowed = _AGENT | dict(headers or {}), "The address", {each.lower() for each in allow}
    try:
        async with asyncio.timeout(timeout):
            target = URL(url.strip())
            for _ in range(_REDIRECTS + 1):
                if target.scheme not in ("http", "https") or not target.host:
                    raise WebError(f"{where} does not lead to an http:// or https:// address.")
                where = target.host_port_subcomponent or ""
                trusted = private or f"{target.host_subcomponent}:{target.port}" in allowed
                if isinstance(got := await _once(target, trusted, sent, json, limit), Page):
                    return got
                stays = got.scheme == target.scheme and got.host == target.host and got.port == target.port
                if stays or (got.scheme, got.host, got.port, target.port) == ("https", target.host, 443, 80):
                    got = got.with_user(target.user).with_password(target.password) if target.user else got
                else:
                    sent = {name: value for name, value in sent.items() if name.lower() in _HARMLESS}
                target = got
            why = f"redirected more than {_REDIRECTS} times"
    except _Private:
        why = "is a private address, which is refused"
    except TimeoutError:
        why = f"did not answer in full within {timeout:g} s"
    except aiohttp.ClientSSLError:
        why = "has a certificate or TLS setup that cannot be trusted"
    except aiohttp.ClientConnectorDNSError:
        why = "was not found in DNS"
    except ValueError:
        why = "is refused: the URL or a header is not valid"
    except (aiohttp.ClientError, OSError) as error:  # their messages quote the URL
        what = "could not be reached" if isinstance(error, aiohttp.ClientConnectorError) else "sent a broken answer"
        why = f"{what} ({type(error).__name__})"
    raise WebError(f"{where} {why}.")


async def _once(url: URL, trusted: bool, headers: dict[str, str], json: Any, limit: int) -> Page | URL:
    """The page, or where it redirects. Each hop has its own connection, so none inherits another's trust."""
    connector = aiohttp.TCPConnector(socket_factory=None if trusted else _public_socket, happy_eyeballs_delay=None)
    method, proxy, where = "GET" if json is None else "POST", proxy_for(url) if trusted else None, url.host
    async with (
        aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=10)) as session,
        session.request(method, url, headers=headers, json=json, proxy=proxy, allow_redirects=False) as response,
    ):
        if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers and json is None:
            return url.join(URL(response.headers["Location"]))
        if response.status >= 300:
            raise WebError(f"{where} answered HTTP {response.status}.")
        data = bytearray()
        async for chunk in response.content.iter_chunked(1 << 16):
            data += chunk
            if len(data) > limit:
                raise WebError(f"{where} sent more than the limit of {limit:,} bytes.")
        return Page(str(url.with_user(None)), bytes(data), response.content_type, response.charset)
