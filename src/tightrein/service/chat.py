"""OpenAI's chat completions, with an agent as the model."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from ..agent.agent import Agent
from ..agent.runnable import Runnable
from ..errors import JournalError, RunNotFound, SessionBusy
from ..events import Event, Reasoning, Text, ToolCalled, Withdrawn
from ..gate.run import Run
from ..journal.store import Row
from ..models.model import Model
from .access import Caller, Served, Submitter, Within, read
from .chat_turns import AT_WORK, Message, Turn, answer
from .door import openai_error
from .events import Stack, stream
from .host import Host
from .runs import load, served
from .shapes import public_text

router = APIRouter(prefix="/v1")

_WITHDRAWN = "\n\n[The text above is withdrawn.]\n\n"


class Chat(BaseModel):
    """Other fields, such as `temperature` and `tools`, are the agent's to set, and are ignored."""

    model: str
    messages: list[Message] = Field(min_length=1)
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None


@router.get("/models")
async def list_models(host: Served, _: Caller) -> dict[str, Any]:
    models = [{"id": name, "object": "model", "created": 0, "owned_by": "tightrein"} for name in host.runnables]
    return {"object": "list", "data": models}


@router.post("/chat/completions")
async def complete_chat(
    request: Request,
    host: Served,
    caller: Submitter,
    scope: Within,
    stack: Stack,
    chat: Chat,
    idempotency_key: Annotated[str, Header()] = "",
    x_stainless_retry_count: Annotated[int, Header()] = 0,
) -> Response:
    """Runs the agent that `model` names on the last message, as the next turn of the conversation."""
    runnable, heard, news = served(host, chat.model), list[Event](), asyncio.Event()
    turn = Turn(host, runnable, scope or "", [caller.name, chat.user], chat.messages)
    row, id, session = await read(host, partial(turn.place, idempotency_key, x_stainless_retry_count > 0))

    def hear(event: Event) -> None:
        heard.append(event)
        news.set()

    if not row:
        claim = await asyncio.to_thread(turn.claim, id, session)
        if chat.stream and _is_final(runnable) and host.listeners.setdefault((claim.scope, id), hear) is hear:
            stack.callback(host.listeners.pop, (claim.scope, id))
        try:
            row = (await host.submit(claim))[0]._row
        except SessionBusy as busy:
            row = busy.run._row
    outcomes = await stack.enter_async_context(contextlib.aclosing(_follow(request, row, heard, news)))
    head = {"id": row.id, "created": int(row.created), "model": chat.model}
    if chat.stream:
        return stream(_chunks(host, head, outcomes, heard, bool((chat.stream_options or {}).get("include_usage"))))
    while not isinstance(run := await anext(outcomes), Run):
        if await request.is_disconnected():  # the run goes on, for a retry to find
            return Response(status_code=499)
    if run.status == "failed":
        return JSONResponse(openai_error(502, answer(host, run)), 502, {"X-Should-Retry": "false"})
    choice = {"index": 0, "message": {"role": "assistant", "content": answer(host, run)}, "finish_reason": _finish(run)}
    return JSONResponse({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(run)})


def _is_final(runnable: Runnable[Any, Any]) -> bool:
    """The protocol cannot take text back, so text that a check or a dearer model may replace is not sent early."""
    if not isinstance(runnable, Agent) or public_text(runnable):
        return False
    return isinstance(runnable.model, Model) and not runnable._setup.checks.validate


async def _follow(
    request: Request, row: Row, heard: list[Event], news: asyncio.Event
) -> AsyncGenerator[Run[Any] | bool, None]:
    """Yields whether a keep-alive is due each time that there may be news, and at last the run, parked or ended."""
    host: Host = request.app.state.host
    async with contextlib.aclosing(request.app.state.watch.changes(row.key, news)) as changes:
        async for late in changes:
            if late or not heard or not isinstance(heard[-1], Text | Reasoning):  # a delta costs no read
                now = await read(host, lambda db: host.store.at(db, row.key))
                if not (now and now.status in AT_WORK) and (run := await load(host, row)).status not in AT_WORK:
                    while heard:
                        yield False
                    yield run
            yield late


async def _chunks(
    host: Host, head: dict[str, Any], outcomes: AsyncIterator[Run[Any] | bool], heard: list[Event], usage: bool
) -> AsyncIterator[bytes]:
    def chunk(finish: str | None = None, **delta: str) -> bytes:
        return _data({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    head, sent = head | {"object": "chat.completion.chunk"}, ""  # since the last call or withdrawal
    yield chunk(role="assistant", content="")
    try:
        while not isinstance(run := await anext(outcomes), Run):
            text = ""
            for event in heard:
                if isinstance(event, Text):
                    text, sent = text + event.text, sent + event.text
                elif sent and isinstance(event, ToolCalled | Withdrawn):
                    text, sent = text + (_WITHDRAWN if isinstance(event, Withdrawn) else "\n\n"), ""
            heard.clear()
            if text or run:
                yield chunk(content=text) if text else b": keep-alive\n\n"
    except (JournalError, RunNotFound):
        yield _data(openai_error(503, "The run cannot be read just now. Send the same request again."))
        return
    if run.status == "failed":
        yield _data(openai_error(502, answer(host, run)))
        return
    if rest := _rest(answer(host, run), sent.lstrip()):
        yield chunk(content=rest)
    yield chunk(_finish(run))
    yield _data({**head, "choices": [], "usage": _usage(run)}) * usage + b"data: [DONE]\n\n"


def _rest(whole: str, sent: str) -> str:
    return whole[len(sent) :] if whole.startswith(sent) else "" if sent.strip() == whole else _WITHDRAWN + whole


def _data(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def _finish(run: Run[Any]) -> str:
    return "stop" if run.status != "stopped" else "content_filter" if run.reason == "guard" else "length"


def _usage(run: Run[Any]) -> dict[str, object]:
    used = run.usage
    counts = {"prompt_tokens": used.input_tokens, "completion_tokens": used.output_tokens}
    return {**counts, "total_tokens": used.total_tokens, "prompt_tokens_details": {"cached_tokens": used.cached_tokens}}
