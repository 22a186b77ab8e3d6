"""OpenAI's Responses wire format, with nothing stored at the provider."""

from base64 import b64encode
from collections.abc import Sequence
from math import inf
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import ContentFiltered, ContextOverflow, OutOfCredit, ProviderError
from ..messages import Image, Message, Reply, Result, ToolSpec
from ..money import Usage
from .decoding import Count, broke_off, decode, decode_event
from .providers import Provider
from .replay import CALL, SEALED, TEXT, Part, accepted, layout, native
from .replies import checked_call
from .strict import Subset, fitted
from .wire import OnDelta, Reader, StreamFailed


class _Details(Struct, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None


class _Usage(Struct):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Content(Struct, omit_defaults=True, gc=False):
    type: str = ""
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[_Content] | None = None
    summary: list[_Content] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class _Cause(Struct):
    code: str | int | None = None
    reason: str | None = None


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: _Cause | None = None
    incomplete_details: _Cause | None = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int = 0
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_encode = msgspec.json.Encoder().encode
_RESPONSE, _EVENT = msgspec.json.Decoder(_Response), msgspec.json.Decoder(_Event)
_NO_DETAILS, _NO_CAUSE = _Details(), _Cause()
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"})
_STRICT = Subset(_BOUNDS, recursion=True, optional=0, unions=inf, properties=5_000, choices=250, depth=10)
_FAILED: dict[str, type[ProviderError]] = {
    "content_filter": ContentFiltered,
    "invalid_prompt": ContentFiltered,
    "bio_policy": ContentFiltered,
    "misalignment_policy_violation": ContentFiltered,
    "image_content_policy_violation": ContentFiltered,
    "context_length_exceeded": ContextOverflow,
    "insufficient_quota": OutOfCredit,
}


class ResponsesWire:
    path = "/responses"
    list_field = "input"

    def __init__(self, name: str, model_id: str, provider: Provider) -> None:
        self.name, self._id, self._origin = name, model_id, f"{provider.name}:{model_id}"
        self._at_openai = provider.name == "openai"
        self.stream_fields: dict[str, Any] = {"stream": True}

    def opening(self, instructions: str, tools: Sequence[ToolSpec]) -> tuple[dict[str, Any], list[bytes]]:
        fields: dict[str, Any] = {"model": self._id, "store": False}
        if not self._id.startswith(("gpt-3", "gpt-4")):  # these do not reason, and may refuse to be asked
            fields["include"] = ["reasoning.encrypted_content"]
        if self._at_openai:
            fields["service_tier"] = "default"  # a project may be set to a tier at twice the price reserved
        if instructions:
            fields["instructions"] = instructions
        if tools:
            # Strict tools would have to take every optional argument. We check arguments ourselves.
            fields["tools"] = [{"type": "function", **msgspec.structs.asdict(spec), "strict": False} for spec in tools]
        return fields, []

    def constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        if (fit := fitted(schema, _STRICT)) is None:
            return {}
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": fit, "strict": True}}}

    def encode(self, messages: Sequence[Message]) -> list[bytes]:
        items = []
        for message in messages:
            if isinstance(message, Reply):
                items += [_replayed(*item) for item in layout(message, self._origin)]
                continue
            content = _with_images(message.text, message.images) if message.images else message.text
            if isinstance(message, Result):
                item = {"type": "function_call_output", "call_id": accepted(message.call.id), "output": content}
            else:
                item = {"role": "user", "content": content}
            items.append(_encode(item))
        return items

    def parse(self, body: bytes) -> tuple[Reply, Usage | None]:
        response = decode(_RESPONSE, body, self.name)
        if response.output is None and response.status != "failed":
            raise StreamFailed(body)
        return self.read(response)

    def reader(self, on_delta: OnDelta) -> Reader:
        return _Reader(self, on_delta)

    def read(self, response: _Response) -> tuple[Reply, Usage | None]:
        usage, output = _usage(response.usage), response.output or []
        reason = (response.incomplete_details or _NO_CAUSE).reason
        cut = response.status == "incomplete" and reason == "max_output_tokens"
        if response.status not in ("completed", None) and not cut:
            raise self._failure(response, usage)
        # An item's id ties it to the reasoning before it, so they go back together or not at all.
        sealed = all(item.encrypted_content for item in output if item.type == "reasoning")
        text, thoughts, calls = "", [], []
        parts: list[Part] = []
        for item in output:
            id = item.id if sealed else None
            if item.type == "function_call":
                broken = item.status in ("incomplete", "in_progress") or (cut and item is output[-1])
                calls.append(checked_call(item.call_id, item.name, item.arguments, broken))
                parts.append([CALL, id])
            elif item.type == "message":
                said = "".join([part.text or part.refusal or "" for part in item.content or ()])
                text += said
                parts.append([TEXT, len(said), id, item.phase])
            elif item.type == "reasoning":
                thoughts += [part.text for part in item.summary or item.content or () if part.text]
                if sealed:
                    parts.append([SEALED, _reasoning(item)])
        while parts and parts[-1][0] == SEALED:
            parts.pop()  # reasoning that led to no item is refused
        reasoning = "\n\n".join(thoughts) or None
        return Reply(text, tuple(calls), reasoning, cut, "", native(text, parts), self._origin), usage

    def _failure(self, response: _Response, usage: Usage | None) -> ProviderError:
        cause = response.error or response.incomplete_details or _NO_CAUSE
        code = str(cause.code or cause.reason or "no reason given")[:80]
        error = broke_off(self.name, f"{response.status} ({code})", usage, _FAILED.get(code, ProviderError))
        if "image" in code or code == "data_residency_mismatch":
            error.transient = False  # the fault is in the request
        return error


class _Reader:
    input_tokens = None  # usage comes only with the last event

    def __init__(self, wire: ResponsesWire, on_delta: OnDelta) -> None:
        self._wire, self._on_delta = wire, on_delta
        self._done: dict[int, _Item] = {}
        self._response: _Response | None = None

    def feed(self, data: bytes) -> None:
        if (event := decode_event(_EVENT, data, self._wire.name)) is None:
            return
        kind = event.type
        if kind == "response.output_text.delta" or kind == "response.refusal.delta":
            if event.delta:
                self._on_delta("text", event.delta)
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            if event.delta:
                self._on_delta("reasoning", event.delta)
        elif kind == "response.output_item.done" and event.item:
            self._done[event.output_index] = event.item
        elif kind in ("response.completed", "response.incomplete", "response.failed") and event.response:
            self._response = event.response
            self._response.status = kind.removeprefix("response.")
        elif kind == "error" or event.error:
            raise StreamFailed(data)

    def finish(self) -> tuple[Reply, Usage | None]:
        if (response := self._response) is None:
            raise broke_off(self._wire.name, "the stream ended early", None)
        items = dict(enumerate(response.output or ())) | self._done  # only a done item's reasoning is sure to be whole
        response.output = [items[index] for index in sorted(items)]
        return self._wire.read(response)


def _reasoning(item: _Item) -> str:
    fields: dict[str, Any] = {"type": "reasoning", "id": item.id, "summary": item.summary or []}
    if item.content:
        fields["content"] = item.content
    return _encode(fields | {"encrypted_content": item.encrypted_content}).decode()


def _replayed(kind: str, value: Any, labels: list[Any]) -> bytes:
    if kind == SEALED:
        return str.encode(value)
    item: dict[str, Any]
    id = labels[0] if labels else None
    if kind == CALL:
        call_id, name = accepted(value.id), accepted(value.name)
        item = {"type": "function_call", "call_id": call_id, "name": name, "arguments": value.arguments}
    elif id:
        content = [{"type": "output_text", "text": value, "annotations": []}]
        item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
    else:
        item = {"role": "assistant", "content": value}
    if id:
        item["id"] = id
    if kind == TEXT and labels and labels[1]:
        item["phase"] = labels[1]
    return _encode(item)


def _with_images(text: str, images: Sequence[Image]) -> Any:
    urls = (f"data:{image.media_type};base64,{b64encode(image.data).decode()}" for image in images)
    pictures = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    return [{"type": "input_text", "text": text}] * bool(text) + pictures


def _usage(usage: _Usage | None) -> Usage | None:
    if usage is None or not usage.input_tokens or usage.output_tokens is None:
        return None
    details = usage.input_tokens_details or _NO_DETAILS
    return Usage(
        usage.input_tokens,
        usage.output_tokens,
        details.cached_tokens or 0,
        details.cache_write_tokens or 0,
        (usage.output_tokens_details or _NO_DETAILS).reasoning_tokens or 0,
        requests=1,
    )
