"""The chat-completions wire format."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from ..errors import ContentFiltered, ContextOverflow, ProviderError
from ..messages import Message, Reply, Result, ToolCall, ToolSpec
from ..money import Usage
from .providers import Provider
from .replies import checked_call, split_thinking

_Count = Annotated[int, msgspec.Meta(ge=0)] | None


class _Details(Struct):
    cached_tokens: _Count = None
    cache_write_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    reasoning_tokens: _Count = None


class _Usage(Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    prompt_cache_hit_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    extra_content: Any = None


class _Part(Struct):
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Message | None = None  # a filtered reply may have none
    finish_reason: str | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


encode = msgspec.json.Encoder().encode
_DECODER = msgspec.json.Decoder(_Completion)
_NO_DETAILS = _Details()
# Failures that arrive under status 200, as a finish reason.
_FAILED: dict[str | None, type[ProviderError]] = {
    "content_filter": ContentFiltered,
    "sensitive": ContentFiltered,
    "refusal": ContentFiltered,
    "model_context_window_exceeded": ContextOverflow,
    **dict.fromkeys(["insufficient_system_resource", "aborted", "abort", "network_error", "error"], ProviderError),
}


def tools_field(tools: Sequence[ToolSpec]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": spec} for spec in tools]


def system_message(instructions: str) -> bytes:
    return encode({"role": "system", "content": instructions})


def message(item: Message, provider: Provider) -> bytes:
    if isinstance(item, Result):
        return encode({"role": "tool", "tool_call_id": item.call.id, "content": item.text})
    if not isinstance(item, Reply):
        return encode({"role": "user", "content": item.text})
    fields: dict[str, Any] = {"role": "assistant", "content": item.text or ("" if item.calls else "(no reply)")}
    if item.reasoning is not None or provider.always_reasoning:
        fields["reasoning_content"] = item.reasoning or ""
    if item.calls:
        fields["tool_calls"] = [_call_field(call) for call in item.calls]
    return encode(fields)


def _call_field(call: ToolCall) -> dict[str, Any]:
    field = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return field if call.extra is None else field | {"extra_content": call.extra}


def parse(body: bytes, name: str) -> tuple[Reply, Usage | None]:
    try:
        completion = _decode(body)
    except (ValueError, RecursionError) as error:
        unreadable = f'The reply of "{name}" is not a chat completion: {error}.'
        raise ProviderError(unreadable, status=200, transient=True, billed=True) from None
    usage, choice = _usage(completion.usage), completion.choices[0]
    if kind := _FAILED.get(choice.finish_reason):
        ended = f'"{name}" broke off its reply, with the finish reason {choice.finish_reason}.'
        raise kind(ended, status=200, transient=kind is ProviderError, billed=True, usage=usage)
    said, cut = choice.message or _Message(), choice.finish_reason in ("length", "max_tokens")
    text = "".join(part.text for part in said.content) if isinstance(said.content, list) else said.content
    text, thinking = split_thinking(text or said.refusal or "")
    listed = said.tool_calls or []
    calls = tuple(
        checked_call(
            call.id, call.function.name, call.function.arguments, cut and call is listed[-1], call.extra_content
        )
        for call in listed
    )
    reasoning = said.reasoning_content if said.reasoning_content is not None else said.reasoning or thinking
    return Reply(text, calls, reasoning, cut), usage


def _decode(body: bytes) -> _Completion:
    try:
        return _DECODER.decode(body)
    except ValueError:
        # A paid reply is not thrown away for half a character, or for a usage report that cannot be read.
        whole = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        fields = json.loads(whole.encode(errors="replace"))
    try:
        return msgspec.convert(fields, _Completion, strict=False)
    except msgspec.ValidationError:
        return msgspec.convert(fields | {"usage": None} if isinstance(fields, dict) else fields, _Completion)


def _usage(usage: _Usage | None) -> Usage | None:
    if usage is None or not usage.prompt_tokens or usage.completion_tokens is None:
        return None
    details = usage.prompt_tokens_details or _NO_DETAILS
    return Usage(
        usage.prompt_tokens,
        # Some servers leave thinking out of `completion_tokens`, but bill it.
        max(usage.completion_tokens, (usage.total_tokens or 0) - usage.prompt_tokens),
        details.cached_tokens or usage.prompt_cache_hit_tokens or 0,
        details.cache_write_tokens or details.cache_creation_input_tokens or 0,
        (usage.completion_tokens_details or _NO_DETAILS).reasoning_tokens or 0,
        requests=1,
    )
