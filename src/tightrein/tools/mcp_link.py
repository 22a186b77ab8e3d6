"""One connection to an MCP server, on a thread and event loop of its own. Importing this loads the SDK.

The SDK's contexts must be left by the task that entered them, innermost first. Keeping each connection in one task is
what lets users call from any loop and close in any order.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections import deque
from typing import Any

import anyio
import mcp
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult, TextContent, Tool

from . import mcp_transports

_PAGES = 1000
_CLOSED = "Connection closed: the MCP server went away before it answered."
_live: set["Link"] = set()


class Unsent(ConnectionError):
    """The call never reached a tool."""


class Link:
    """`target` is a URL and its headers, or the settings of a child process."""

    def __init__(self, target: dict[str, Any], start_timeout: float) -> None:
        self.listed: concurrent.futures.Future[list[Tool]] = concurrent.futures.Future()
        self.listed.set_running_or_notify_cancel()  # so that one caller's timeout does not cancel it for all
        self._target, self._start_timeout, self._pid = target, start_timeout, os.getpid()
        self._said: deque[str] = deque(maxlen=5)
        self._ended = False
        self._posting = threading.Lock()  # nothing is posted to the loop once it has ended
        self._client: mcp.Client | None = None
        self._scope: anyio.CancelScope | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="tightrein-mcp", daemon=True)
        _live.add(self)
        self._thread.start()

    @property
    def usable(self) -> bool:
        return not self._ended and self._pid == os.getpid()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        """Sends the call at most once."""
        await asyncio.wrap_future(self.listed)
        answer: concurrent.futures.Future[CallToolResult] = concurrent.futures.Future()
        with self._posting:
            if self._ended:
                raise Unsent("The connection closed before the call was sent.")
            self._loop.call_soon_threadsafe(self._begin, name, arguments, answer)
        return await asyncio.wrap_future(answer)

    def end(self) -> None:
        """Begins to close, from any thread."""
        if self._pid != os.getpid():
            return  # a forked child leaves its parent's server alone
        with self._posting:
            if not self._ended:
                self._ended = True
                self._loop.call_soon_threadsafe(lambda: self._scope.cancel() if self._scope else None)

    def join(self) -> None:
        if self._pid == os.getpid():
            self._thread.join(15)  # the SDK bounds each step of its shutdown, at under 10 s in all

    def _begin(self, name: str, arguments: dict[str, Any], answer: "concurrent.futures.Future[CallToolResult]") -> None:
        async def send() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # the caller has stopped waiting
                try:
                    answer.set_result(await self._send(name, arguments))
                except Exception as error:
                    answer.set_exception(error)

        def finished(task: asyncio.Task[None]) -> None:
            self._calls.discard(task)
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # it has its answer
                answer.set_exception(ConnectionError(_CLOSED))

        def abandoned(_: object) -> None:
            if answer.cancelled():
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(task.cancel)

        task = self._loop.create_task(send())
        self._calls.add(task)
        task.add_done_callback(finished)
        answer.add_done_callback(abandoned)

    async def _send(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        if self._ended or self._client is None:
            raise Unsent("The connection closed before the call was sent.")
        try:
            # Through the session, since the client's own method may send a call again.
            return await self._client.session.call_tool(name, arguments)
        except SessionNotFoundError:
            self.end()
            raise Unsent("The server has forgotten this session. The next call opens a new one.") from None
        except ConnectionClosedError:
            self.end()
            raise ConnectionError(_CLOSED) from None
        except MCPError as error:
            if error.code not in (INVALID_PARAMS, METHOD_NOT_FOUND):
                raise  # a gateway's 502 arrives like this too, with the tool perhaps still at work
            return CallToolResult(content=[TextContent(type="text", text=error.message)], is_error=True)

    def _serve(self) -> None:
        why = "It was closed."
        try:
            self._loop.run_until_complete(self._hold())
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            why = f"{type(error).__name__}: {error}"
        self.end()
        if not self.listed.done():
            stderr = f" Its last words: {' | '.join(self._said)}" if self._said else ""
            self.listed.set_exception(Unsent(f"{why}{stderr}"))
        self._loop.run_until_complete(self._sweep())
        self._loop.close()
        _live.discard(self)

    async def _hold(self) -> None:
        if "url" in self._target:
            transport = mcp_transports.http(**self._target)
        else:
            transport = mcp_transports.stdio(self._target, self._on_exit, self._said)
        # An output schema is not checked: a mismatch would turn a finished write into an unknown.
        client = mcp.Client(transport, validate_tool_results=False, cache=None)
        with anyio.move_on_after(self._start_timeout) as self._scope:
            if self._ended:
                return
            async with client:
                tools = await _list(client)
                self._scope.deadline, self._client = float("inf"), client
                self.listed.set_result(tools)
                await anyio.sleep_forever()
        if not self._ended:
            raise TimeoutError(f"It listed no tools within {self._start_timeout:g} s. Raise timeout= if it is slow.")

    def _on_exit(self) -> None:
        if self.listed.done():  # before that, the handshake fails by itself, and says more
            self.end()

    async def _sweep(self) -> None:
        """Answers the calls that the connection left behind."""
        await asyncio.sleep(0)
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._loop.shutdown_asyncgens()


async def _list(client: mcp.Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    for _ in range(_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return tools


@atexit.register
def _close_all() -> None:
    links = list(_live)
    for link in links:
        link.end()
    for link in links:
        link.join()
