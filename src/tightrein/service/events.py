"""A run's entries as server-sent events, read from the journal so that any process can give them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from ..errors import JournalError, RunNotFound
from ..journal.database import Connection
from ..journal.entries import Asked, Ended, Entry, ModelResult, Opened, Started, ToolIntent, ToolResult, is_aside
from ..journal.store import Row, Store
from .access import Found, Served, identify, read
from .host import Host
from .listing import families
from .runs import load
from .shapes import cost_of, info_of, is_guarded

router = APIRouter()

KEEP_ALIVE_SECONDS = 15.0
_POLL_SECONDS = 0.1
_BATCH = 500
# A run's owner writes its entries one after another. These come from others, so they may be committed out of order.
_OTHERS = ('{"kind":"decided"', '{"kind":"noted"', '{"kind":"ended","status":"cancelled"')


class Watch:
    """One query a tick serves all who wait for news of a run."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._waiters: dict[asyncio.Event, int] = {}
        self._task: asyncio.Task[None] | None = None

    async def changes(self, key: int, news: asyncio.Event | None = None) -> AsyncGenerator[bool, None]:
        """Yields at once, and then whenever the run may have changed: True if a keep-alive is due."""
        self._waiters[news := news or asyncio.Event()] = key
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._poll())
        try:
            due = time.monotonic() + KEEP_ALIVE_SECONDS
            while True:
                news.clear()
                if late := time.monotonic() >= due:
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
                yield late
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), due - time.monotonic())
        finally:
            del self._waiters[news]

    async def _poll(self) -> None:
        def marks(keys: set[int], db: Connection) -> dict[int, object]:
            sql = f"""{families(keys)} SELECT root, sum((SELECT max(seq) FROM entries WHERE run = family.key)),
                (SELECT status || coalesce(owner, '') FROM runs WHERE runs.key = root) FROM family GROUP BY root"""
            return {root: mark for root, *mark in db.execute(sql).fetchall()}

        seen: dict[asyncio.Event, object] = {}
        while waiters := dict(self._waiters):
            began = time.monotonic()
            with contextlib.suppress(JournalError):
                now = await read(self._host, partial(marks, {*waiters.values()}))
                for news, key in waiters.items():
                    if seen.get(news, ...) != now.get(key) or self._host.draining:
                        news.set()
                seen = {news: now.get(key) for news, key in waiters.items()}
            await asyncio.sleep(max(_POLL_SECONDS, 5 * (time.monotonic() - began)))


def has_ended(store: Store, row: Row) -> bool:
    """A cancelled run may still be in a write."""
    return row.status not in ("queued", "running", "waiting") and not store.is_live(row)


async def _stack() -> AsyncIterator[contextlib.AsyncExitStack]:
    async with contextlib.AsyncExitStack() as stack:
        yield stack


Stack = Annotated[contextlib.AsyncExitStack, Depends(_stack)]  # closed once the response has ended, however it does


def stream(chunks: AsyncIterator[bytes]) -> Response:
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(chunks, headers=headers, media_type="text/event-stream")


@router.get("/runs/{id}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def run_events(
    request: Request,
    host: Served,
    row: Found,
    stack: Stack,
    last_event_id: Annotated[str, Header(pattern=r"^(\d{1,9}e?)?$")] = "",
) -> Response:
    """What the run and its children do, from the start or after `Last-Event-ID`, until the run has ended."""
    skip = int(last_event_id.rstrip("e") or 0)
    if last_event_id.endswith("e") and has_ended(host.store, row):
        counted = await read(host, lambda db: len(_owners(host.store, row, 0, 2**31, db)[1]))
        if counted <= skip:
            return Response(status_code=204)  # which stops an EventSource from coming back
    return stream(await stack.enter_async_context(contextlib.aclosing(_events(request, host, row, skip))))


def _owners(
    store: Store, root: Row, after: int, most: int, db: Connection
) -> tuple[Row | None, list[tuple[int, str, str, str]]]:
    """The row comes first: if it says that the run has ended, no entry is missing."""
    others = " OR ".join(f"body LIKE '{start}%'" for start in _OTHERS)
    sql = f"""{families([root.key])} SELECT seq, id, agent, body FROM family CROSS JOIN runs CROSS JOIN entries
        WHERE runs.key = family.key AND run = family.key AND seq > ? AND NOT ({others}) ORDER BY seq LIMIT {most}"""
    return store.at(db, root.key), db.execute(sql, (after,)).fetchall()


async def _events(request: Request, host: Host, root: Row, skip: int) -> AsyncGenerator[bytes, None]:
    """An id counts the tree's own entries. Their `seq` would tell how busy other scopes are."""
    store, after, count, tools = host.store, 0, 0, dict[str, dict[str, str]]()
    guarded = is_guarded(host, root)
    typed = guarded or bool(host.runnables[root.agent]._driver.held)
    with contextlib.suppress(HTTPException, JournalError, RunNotFound):  # a client comes back, and is told then
        async with contextlib.aclosing(request.app.state.watch.changes(root.key)) as changes:
            async for late in changes:
                if late:
                    await identify(request)
                    yield b": keep-alive\n\n"
                more = True
                while more:
                    row, found = await read(host, partial(_owners, store, root, after, _BATCH))
                    more, chunks = len(found) == _BATCH, []
                    for after, id, agent, body in found:  # noqa: B007
                        count, event = (
                            count + 1,
                            _event(entry := store.decode([body])[0], typed, tools.setdefault(id, {})),
                        )
                        if event and count > skip:
                            name, fields, words = event
                            fields |= words if id == root.id and not guarded else {}
                            chunks.append(_frame(count, name, {"run": id, "agent": agent, "at": entry.at} | fields))
                    if chunks:
                        yield b"".join(chunks)
                if row and has_ended(store, row) and (run := await load(host, row))._row.epoch == row.epoch:
                    if run.status != row.status:  # it has just been resumed
                        continue
                    yield _frame(f"{count}e", "finished", info_of(host, run).model_dump(mode="json", exclude={"calls"}))
                    return
                if not row or host.draining:
                    return


def _event(entry: Entry, typed: bool, tools: dict[str, str]) -> tuple[str, dict[str, object], dict[str, object]] | None:
    """Its name, its fields, and the fields that hold words, which a guard may yet refuse."""
    if isinstance(entry, ToolIntent | Asked):
        tools[entry.step] = entry.call.tool
    match entry:
        case Started():
            return "started", {"step": entry.step}, {}
        case Opened():
            return "running", {}, {}
        case ModelResult(reply=reply) if reply:
            cost = vars(known) if (known := cost_of(entry.cost)) else None
            words: dict[str, object] = {} if typed or is_aside(entry.step) else {"text": reply.text}
            return "replied", {"step": entry.step, "usage": msgspec.structs.asdict(entry.usage), "cost": cost}, words
        case ToolIntent(call=call):
            return "tool_called", {"step": entry.step, "tool": call.tool}, {"arguments": call.arguments}
        case ToolResult():
            tool = made.tool if (made := entry.cached or entry.refused) else tools.pop(entry.step, None)
            return "tool_returned", {"step": entry.step, "tool": tool, "status": entry.outcome}, {"result": entry.text}
        case Asked(call=call):
            return "asked", {"step": entry.step, "tries": entry.tries, "tool": call.tool}, {"arguments": call.arguments}
        case Ended():
            return "waiting" if entry.status == "waiting" else "ended", {"status": entry.status}, {}
    return None


def _frame(id: object, name: str, data: object) -> bytes:
    return f"id: {id}\nevent: {name}\ndata: ".encode() + msgspec.json.encode(data) + b"\n\n"
