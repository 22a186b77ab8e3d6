"""`McpServer`: the allowed tools of an MCP server, as ordinary declared tools."""

import asyncio
import os
import re
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack
from urllib.parse import urlsplit

from ..errors import ConfigError, ToolError
from ..gate.effects import Unusable
from ..masking import mask
from ..messages import Image
from .declare import Tool
from .mcp_content import content_of

if TYPE_CHECKING:
    from mcp.types import Tool as Listed

    from .mcp_link import Link


class McpOptions(TypedDict, total=False):
    effects: Mapping[str, Literal["read", "idempotent", "write"]]
    trust_hints: bool
    prefix: str
    timeout: float


class McpServer:
    """Make one with `McpServer.stdio` or `McpServer.http`. It connects on entry, or when `.tools` is first read.

    Args:
        allow: The server's names for the only tools that an agent gets.
        effects: The effect of a tool, by the server's name for it. The rest are writes that need approval.
        trust_hints: Takes the server's word that a tool is read-only.
        prefix: Goes before each name, to tell two servers' tools apart.
        timeout: Seconds for one call, and for connecting. The default is 60.
    """

    def __init__(self, label: str, target: dict[str, Any], allow: Iterable[str], options: McpOptions) -> None:
        self._label, self._target, self._options = label, target, options
        self.cache_identity = target  # the same in every process, unlike its connections
        self._allow = () if isinstance(allow, str) else tuple(dict.fromkeys(allow))
        self._timeout = options.get("timeout", 60.0)
        given: dict[str, str] = target.get("env") or target.get("headers") or {}
        self._secrets = [word for value in given.values() for word in str(value).split() if len(word) >= 8]
        self._lock = threading.Lock()
        self._links: list[Link] = []
        self._tools: dict[str, Tool[..., Any]] | None = None
        self._closed = False
        if not self._allow:
            raise ConfigError(f"{self!r} needs a list of the tools that an agent may use: allow=['name', ...].")
        if unknown := options.keys() - McpOptions.__optional_keys__:
            raise ConfigError(f"{self!r} has no option {', '.join(sorted(unknown))}.")
        if stray := options.get("effects", {}).keys() - set(self._allow):
            raise ConfigError(f"effects= of {self!r} names {', '.join(sorted(stray))}. Add that to allow=, or drop it.")
        if not (isinstance(self._timeout, int | float) and self._timeout > 0):
            raise ConfigError(f"{self!r} has timeout={self._timeout!r}. Give a positive number of seconds.")
        if find_spec("mcp") is None:
            raise ConfigError('MCP needs the extra "mcp": pip install ".[mcp]" in the checkout.')

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        allow: Iterable[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[McpOptions],
    ) -> Self:
        """A server run as a child process. It gets `env`, and of our environment only PATH, HOME and the like."""
        if isinstance(args, str):
            raise ConfigError(f"The arguments of an MCP server are a list: {args.split()!r}.")
        target = {
            "command": os.fspath(command),
            "args": [os.fspath(each) for each in args],
            "env": dict(env or {}),
            "cwd": os.path.abspath(cwd or "."),  # a restart must not depend on where we are by then
        }
        return cls(os.fspath(command), target, allow, options)

    @classmethod
    def http(
        cls, url: str, *, allow: Iterable[str], headers: Mapping[str, str] | None = None, **options: Unpack[McpOptions]
    ) -> Self:
        """A server reached over streamable HTTP."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError("The address of an MCP server must start with http:// or https:// and name a host.")
        # The rest of an address often holds a token.
        return cls(parts.netloc.rpartition("@")[2], {"url": url, "headers": dict(headers or {})}, allow, options)

    @property
    def tools(self) -> tuple[Tool[..., Any], ...]:
        """In the order of `allow`, and as the server first described them."""
        return tuple(self._declared().values())

    def __getitem__(self, name: str) -> Tool[..., Any]:
        """One tool, by the server's name for it, to set rules around: `tool(server["git_add"], approve=False)`."""
        if name not in self._allow:
            raise ConfigError(f"{name!r} is not in allow= of {self!r}, which has: {', '.join(self._allow)}.")
        return self._declared()[name]

    def close(self) -> None:
        """Disconnects for good, and returns once a child process has ended."""
        with self._lock:
            self._closed = True
        for link in self._links:
            link.end()
            link.join()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        try:
            self._declared()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.__enter__)
        except asyncio.CancelledError:
            await self.aclose()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"McpServer({self._label!r})"

    def _link(self) -> "Link":
        from .mcp_link import Link, Unsent

        with self._lock:
            if self._closed:
                raise Unsent("It has been closed. Keep it open for as long as agents use its tools.")
            if not self._links or not self._links[-1].usable:
                self._links = [*(link for link in self._links if link.running), Link(self._target, self._timeout)]
            return self._links[-1]

    def _declared(self) -> dict[str, Tool[..., Any]]:
        if self._tools is not None:
            return self._tools
        try:
            link = self._link()
            listed = {each.name: each for each in link.listed.result()}
        except ConnectionError as error:
            raise ConfigError(f"{self!r} cannot be reached. {mask(str(error), self._secrets)}") from None
        try:
            if missing := [name for name in self._allow if name not in listed]:
                raise ConfigError(
                    f"{self!r} has no tool {', '.join(missing)}. Choose allow= from: {', '.join(listed) or 'none'}."
                )
            names = _portable(self._allow, self._options.get("prefix", ""))
            tools = {name: self._declare(listed[name], names[name]) for name in self._allow}
        except ConfigError:
            link.end()
            link.join()
            raise
        with self._lock:
            self._tools = self._tools or tools
            return self._tools

    def _declare(self, listed: "Listed", name: str) -> Tool[..., Any]:
        from .mcp_link import Unsent

        read_only = self._options.get("trust_hints") and listed.annotations and listed.annotations.read_only_hint
        effect = self._options.get("effects", {}).get(listed.name, "read" if read_only else "write")
        schema = listed.input_schema
        # Validation fills in defaults, but many servers list a default of null and refuse to be sent it.
        unset = {
            key
            for key, field in schema.get("properties", {}).items()
            if isinstance(field, dict) and field.get("default", ...) is None and key not in schema.get("required", ())
        }

        async def call(**arguments: Any) -> str | list[str | Image]:
            sent = {key: value for key, value in arguments.items() if value is not None or key not in unset}
            try:
                result = await self._link().call(listed.name, sent)
            except Unsent as error:
                why = f"The call was not run: {self!r} cannot be reached. {mask(str(error), self._secrets)}"
                # Other effects are retried, and an earlier try of theirs may have landed.
                raise (ToolError if effect == "write" else ConnectionError)(why) from None
            text, images = content_of(result)
            if result.is_error:
                # Not a ToolError, which promises that nothing happened: a tool can fail halfway.
                caution = "" if effect == "read" else " The call may have had some of its effect."
                raise Unusable(f"The server reported an error.{caution} {mask(text, self._secrets)}")
            return [*([text] if text else []), *images] if images else text

        description = listed.description or listed.title or ""
        return Tool(
            call,
            {"name": name, "description": description, "schema": schema, "effect": effect, "timeout": self._timeout},
        )


def _portable(names: Sequence[str], prefix: str) -> dict[str, str]:
    """Names that every provider accepts. One that is too long, or would clash, ends in a hash of the original."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])|^$", "_", prefix + name) for name in names}
    taken = list(plain.values())
    return {
        name: new
        if len(new) <= 64 and (new == prefix + name or taken.count(new) == 1)
        else f"{new[:55]}_{zlib.crc32(name.encode()):08x}"
        for name, new in plain.items()
    }
