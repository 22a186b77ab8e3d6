"""The two ways to reach an MCP server. Importing this loads the SDK."""

import contextlib
import ipaddress
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TextIO
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

log = logging.getLogger("tightrein.mcp")


@contextlib.asynccontextmanager
async def stdio(settings: dict[str, Any], on_end: Callable[[], None], said: deque[str]) -> AsyncIterator[Any]:
    """Calls `on_end` when the server's output closes, which the SDK would reveal only by failing the next call."""
    sender, receiver = anyio.create_memory_object_stream[Any]()
    with sender, receiver, _stderr(said) as errors:
        async with (
            stdio_client(StdioServerParameters(**settings), errors) as (read, write),
            anyio.create_task_group() as tasks,
        ):

            async def relay() -> None:
                with sender, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in read:
                        await sender.send(message)
                on_end()

            tasks.start_soon(relay)
            try:
                yield receiver, write
            finally:
                tasks.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    # No read timeout: the tool's own applies, and a write's late result settles its unknown.
    timeout = httpx2.Timeout(30, read=None)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=timeout, trust_env=not _is_loopback(url)) as client,
        streamable_http_client(url, http_client=client, max_sse_event_size=32 << 20) as streams,
    ):
        yield streams


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextlib.contextmanager
def _stderr(said: deque[str]) -> Iterator[TextIO]:
    """A pipe for the server's own log, whose last lines say why it would not start."""
    reading, writing = os.pipe()

    def drain() -> None:
        with open(reading, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(2000):
                said.append(line.strip())
                log.debug("%s", line.rstrip())

    thread = threading.Thread(target=drain, name="tightrein-mcp-stderr", daemon=True)
    thread.start()
    try:
        with open(writing, "w", encoding="utf-8") as pipe:
            yield pipe
    finally:
        thread.join(0.2)
