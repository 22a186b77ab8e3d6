"""An HTTP request as a tool: what its answer says about its effect, and where a model's text may go in it."""

import re
from collections.abc import Mapping
from typing import Any, Unpack
from urllib.parse import parse_qsl, quote, urlsplit

import aiohttp
from yarl import URL

from ...errors import ConfigError, ToolError
from ...gate.call import Call
from ...jsontext import to_text
from ...masking import describe, mask
from ...models.http import proxy_for
from ...tools.declare import Options, Tool, tool
from .fields import schema_of
from .templates import Reader, Template, filled, hidden, written

_MOST_BYTES, _MOST_REDIRECTS = 1 << 20, 5
_LATE_SECONDS = 300  # how long after its timeout a write's answer can still settle its unknown
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
_FRAMING = ("host", "cookie", "content-length", "transfer-encoding")
_PARTS = ("url", "method", "parameters", "query", "headers", "body", "form", "key_header")


class HttpError(Exception):
    """An answer that does not say that nothing happened. The gate retries by its `status`, where the effect allows."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def http_tool(
    url: str,
    *,
    method: str = "GET",
    parameters: Mapping[str, Any] | None = None,
    query: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    body: dict[str, Any] | list[Any] | None = None,
    form: Mapping[str, str] | None = None,
    key_header: str | None = None,
    **options: Unpack[Options],
) -> Tool[..., Any]:
    """A tool that makes one request. Its arguments are the keys of a YAML file's tool, and the options of `@tool`.

    http_tool("https://shop.example.com/orders/{id}", name="order", parameters={"id": "text"})
    """
    given = zip(_PARTS, (url, method.upper(), parameters, query, headers, body, form, key_header), strict=True)
    spec = {key: dict(part) if isinstance(part, Mapping) else part for key, part in given if part is not None}
    return Request(spec, Reader(secrets=set())).tool(options)


class Request:
    def __init__(self, spec: dict[str, Any], reader: Reader) -> None:
        self.schema = schema_of(spec.get("parameters", {}), reader.at)
        self._method, self._key_header = spec.get("method", "GET"), spec.get("key_header", "Idempotency-Key")
        reader.names, reader.check = self.schema["properties"], _no_fields
        with reader.at(spec, "url"):
            path, _, query = spec["url"].strip().partition("?")
            self._url = reader.template(path)
            self._query = [(key, reader.template(value)) for key, value in parse_qsl(query, keep_blank_values=True)]
            self._refuse_address(spec["url"], [key for key, _ in self._query])
        self._parts = {key: reader.read(spec, key) for key in ("query", "headers", "body", "form") if key in spec}
        self._query += self._parts.pop("query", {}).items()
        for name, value in [*self._parts.get("headers", {}).items(), (self._key_header, Template(("",)))]:
            with reader.at(spec.get("headers", spec), name):
                if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not "".join(value.parts).isprintable():
                    raise ConfigError(f"The header {name!r:.80} needs a name with no spaces, and a value on one line.")
                if name.lower() in _FRAMING and len(value.parts) > 1:
                    raise ConfigError(f"A parameter in the header {name} could change the request. Move it elsewhere.")
        bodies = [key for key in ("body", "form") if key in spec]
        if len(bodies) > (self._method != "GET"):
            with reader.at(spec, bodies[-1]):
                raise ConfigError("A request has a body or a form, not both, and then needs a method such as POST.")
        for name in self.schema["properties"]:
            if name in reader.used:
                continue
            if bodies or name in dict(self._query):
                with reader.at(spec["parameters"], name):
                    raise ConfigError(f'The parameter {name} is sent nowhere. Write "{{{name}}}" where it belongs.')
            if self._method in ("GET", "DELETE"):
                self._query.append((name, Template(("", name, ""))))
            else:
                self._parts.setdefault("body", {})[name] = Template(("", name, ""))
        self._secrets = set() if reader.secrets is None else reader.secrets
        self.cache_identity = self._method, self._url, self._query, self._parts

    def tool(self, options: Options) -> Tool[..., Any]:
        effect = options.get("effect", "read" if self._method == "GET" else "write")
        timeout = options.get("timeout", 60.0)

        async def send(**arguments: Any) -> str:
            return await self._send(arguments, {}, effect, timeout)

        async def send_keyed(_call: Call[Any], **arguments: Any) -> str:
            return await self._send(arguments, {self._key_header: _call.key}, effect, timeout)

        # `require`, so that nobody is asked to approve a call that cannot be sent.
        own: Options = {"effect": effect, "schema": self.schema, "description": "", "name": "request"}
        own |= {"approve": effect == "write" or (effect == "idempotent" and self._method != "GET")}
        own |= {"require": lambda **arguments: self._fill(arguments)}
        return tool(send_keyed if effect == "idempotent" else send, **own | options)

    def _refuse_address(self, url: str, keys: list[str]) -> None:
        start, *rest = self._url.parts
        if rest and not re.match(r"https?://[^/]+/", start):
            raise ConfigError("A parameter could choose the host. Begin the url with https://host/ and put it after.")
        if "#" in url or "{" in "".join(keys):
            raise ConfigError("A url has no # and no parameter as a query's key. Write %23 for a #, and key={name}.")
        try:
            if not (re.match(r"https?://[^/\s]+(/|$)", start) and URL(start).host):
                raise ValueError
        except ValueError:
            raise ConfigError("A url begins with http:// or https:// and a host: https://example.com/path") from None

    def _fill(self, arguments: dict[str, Any]) -> tuple[URL, dict[str, str], dict[str, Any]]:
        scheme, host, *rest = urlsplit(self._url.text(arguments.get, _segment))
        # Already encoded, or the client would undo the escapes that keep a value in its place.
        url = URL(f"{scheme}://{host}").with_path(quote(rest[0], safe="/%:@!$&'()*+,;="), encoded=True)
        url = url.with_query([*_pairs(self._query, arguments), *parse_qsl(rest[1])])
        parts = filled(self._parts, arguments.get)
        headers = {name: written(value) for name, value in parts.get("headers", {}).items()}
        if wrong := [name for name, value in headers.items() if not value.isprintable()]:
            raise ToolError(f"Nothing was sent: a value for the header {wrong[0]} has a line break or the like.")
        if "form" in parts:
            return url, headers, {"data": _pairs(list(self._parts["form"].items()), arguments)}
        return url, headers, {"json": parts.get("body")}

    async def _send(self, arguments: dict[str, Any], key: dict[str, str], effect: str, seconds: float) -> str:
        url, headers, body = self._fill(arguments)
        timeout = aiohttp.ClientTimeout(total=seconds + _LATE_SECONDS, connect=min(15, seconds / 2))
        follows = _MOST_REDIRECTS * (self._method == "GET" and effect == "read")
        try:
            # A connection of its own: a pooled one that had gone stale would leave a write unknown.
            async with aiohttp.ClientSession(
                headers=headers | key, timeout=timeout, proxy=proxy_for(url), middlewares=[_once]
            ) as session:
                while True:
                    async with session.request(self._method, url, allow_redirects=False, **body) as response:
                        status, moved = response.status, _moved(url, response) if follows else None
                        if moved is None:
                            text = hidden(await _text(response), self._secrets)
                            break
                    url, follows = moved, follows - 1
        except (aiohttp.ClientError, OSError, _Cut) as error:
            why = hidden(describe(error.__cause__ or error if isinstance(error, _Cut) else error), self._secrets)
            unsent = isinstance(error, _NEVER_SENT) and effect == "write"
            failure: Exception = ToolError(f"Nothing was sent. {why}") if unsent else ConnectionError(why)
        else:
            if status < 300:
                return text
            moved_on = " It redirects, which only a read follows, and only within its host." * (status < 400)
            said = f"HTTP {status}.{moved_on} {mask(text[:2_000], self._secrets)}".strip()
            # After a 408 or a 499, a proxy may have given up on a server that went on working.
            plain = 400 <= status < 499 and status != 408 and (status != 429 or effect == "write")
            failure = ToolError(said) if plain else HttpError(said, status)
        raise failure  # outside the handler, so that no chained exception shows the URL


class _Cut(Exception):
    pass


async def _once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp would send a PUT or a DELETE again if the connection were cut. Only the gate may retry."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if isinstance(error, _NEVER_SENT):
            raise
        raise _Cut from error


def _moved(url: URL, response: aiohttp.ClientResponse) -> URL | None:
    if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
        return None
    try:
        target = url.join(URL(response.headers["Location"]))
    except ValueError:
        return None
    return target if (target.scheme, target.host, target.port) == (url.scheme, url.host, url.port) else None


async def _text(response: aiohttp.ClientResponse) -> str:
    data = bytearray()
    while len(data) <= _MOST_BYTES and (piece := await response.content.read(1 << 16)):
        data += piece
    try:
        text = data[:_MOST_BYTES].decode(response.charset or "utf-8", "replace").removeprefix("\ufeff")
    except LookupError:
        text = data[:_MOST_BYTES].decode("utf-8", "replace")
    if "\0" in text:
        return f"The response is {response.content_type}, which is not text."
    return f"[Only the first MB of the response was read.]\n{text}" if len(data) > _MOST_BYTES else to_text(text)


def _segment(value: Any) -> str:
    # Escaping is not enough: many servers decode a path before they route it.
    if not (text := written(value)).strip(". ") or re.search(r"[/\\\x00-\x1f]", text):
        raise ToolError(f"Nothing was sent: {text!r:.80} goes in a path, so it cannot be empty, dots, or have a slash.")
    return quote(text, safe="")


def _pairs(templates: list[tuple[str, Any]], arguments: dict[str, Any]) -> list[tuple[str, str]]:
    values = ((key, filled(template, arguments.get)) for key, template in templates)
    spread = ((key, each) for key, value in values for each in (value if isinstance(value, list) else [value]))
    return [(key, written(each)) for key, each in spread if each is not None]


def _no_fields(name: str) -> None:
    if "." in name:
        raise ConfigError(f"A parameter has no fields. Write {{{name.partition('.')[0]}}}.")
