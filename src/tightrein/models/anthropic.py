"""Anthropic's Messages wire format."""

import re
from collections.abc import Sequence
from math import inf
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..errors import ContentFiltered, ContextOverflow, ProviderError
from ..messages import Image, Message, Reply, Result, ToolSpec
from ..money import Usage
from .decoding import Count, broke_off, decode, decode_event
from .providers import Provider
from .replay import CALL, SEALED, TEXT, Part, accepted, layout, native
from .replies import checked_call
from .strict import Subset, fitted
from .wire import OnDelta, Reader, StreamFailed


class _Details(Struct, gc=False):
    thinking_tokens: Count = None


class _Usage(Struct):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens_details: _Details | None = None


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    data: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None


class _Message(Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Delta(Struct, gc=False):
    text: str = ""
    thinking: str = ""
    partial_json: str = ""
    signature: str = ""
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None  # a gateway's error may have its words here
    usage: _Usage | None = None
    error: Any = None


_encode = msgspec.json.Encoder().encode
_MESSAGE, _EVENT = msgspec.json.Decoder(_Message), msgspec.json.Decoder(_Event)
_STRICT = Subset(frozenset(), recursion=False, optional=24, unions=16, properties=inf, choices=inf, depth=inf)
_FAILED: dict[str | None, type[ProviderError]] = {
    "refusal": ContentFiltered,
    "model_context_window_exceeded": ContextOverflow,
}
_OFF_SCHEMA = "Your output did not keep to its schema, so it was not used. Write it again."
# The stop reasons that leave a reply to read, each with the flaw of a reply that has no calls.
_STOPS: dict[str | None, str] = {
    **dict.fromkeys(["end_turn", "tool_use", "stop_sequence", "max_tokens"], ""),
    "pause_turn": "Your turn was paused before it ended. Go on.",
    "schema_enforcement_failed": _OFF_SCHEMA,
}
# From these versions on, a thinking block holds only after the very prefix that it was written after.
_BINDS_FROM = {"opus": (5, 5), "sonnet": (5, 5), "haiku": (5, 5), "fable": (5, 1), "mythos": (5, 2)}
_VERSION = re.compile(r"claude-([a-z]+)-(\d+)(?:-(\d\d?)\b)?")


class AnthropicWire:
    path = "/messages"
    list_field = "messages"

    def __init__(self, name: str, model_id: str, provider: Provider) -> None:
        self.name, self._id, self._origin = name, model_id, f"{provider.name}:{model_id}"
        self.stream_fields: dict[str, Any] = {"stream": True}
        named = _VERSION.match(model_id)
        family, version = (named[1], (int(named[2]), int(named[3] or 0))) if named else ("", (0, 0))
        # Older models refuse adaptive thinking, and other servers are not sent the beta header that binding needs.
        self._binds = provider.name == "anthropic" and family in _BINDS_FROM and version >= _BINDS_FROM[family]
        self._constrains = version >= (4, 5)

    def opening(self, instructions: str, tools: Sequence[ToolSpec]) -> tuple[dict[str, Any], list[bytes]]:
        fields: dict[str, Any] = {"model": self._id, "cache_control": {"type": "ephemeral"}}
        if self._binds:
            # Without this, new instructions, other tools or a shortened history would end a conversation with a 400.
            binding = {"prefix_mismatch_behavior": "drop_block"}
            fields["thinking"] = {"type": "adaptive", "display": "summarized", "block_binding": binding}
        if instructions.strip():
            fields["system"] = instructions
        if tools:
            fields["tools"] = [
                {"name": spec.name, "description": spec.description, "input_schema": spec.parameters} for spec in tools
            ]
        return fields, []

    def constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        fit = fitted(schema, _STRICT) if self._constrains else None
        return {"output_config": {"format": {"type": "json_schema", "schema": fit}}} if fit else {}

    def encode(self, messages: Sequence[Message]) -> list[bytes]:
        turns: list[dict[str, Any]] = []
        results: list[dict[str, Any]] = []
        for message in messages:
            if isinstance(message, Result):
                if not results:
                    turns.append({"role": "user", "content": results})
                results.append(_result(message))
                continue
            results = []
            if isinstance(message, Reply):
                turns.append({"role": "assistant", "content": self._replayed(message)})
            else:
                turns.append({"role": "user", "content": _content(message.text, message.images) or "(empty)"})
        return [_encode(turn) for turn in turns]

    def _replayed(self, reply: Reply) -> list[Any]:
        blocks: list[Any] = []
        for kind, value, _ in layout(reply, self._origin):
            if kind == CALL:
                id, name = accepted(value.id), accepted(value.name)
                blocks.append({"type": "tool_use", "id": id, "name": name, "input": Raw(value.arguments)})
            elif kind == SEALED:
                blocks.append(Raw(value))
            elif value.strip():
                blocks.append({"type": "text", "text": value})
        return blocks

    def parse(self, body: bytes) -> tuple[Reply, Usage | None]:
        message = decode(_MESSAGE, body, self.name)
        if message.content is None:
            raise StreamFailed(body)
        return self.read(message.content, message.stop_reason, _usage(message.usage))

    def reader(self, on_delta: OnDelta) -> Reader:
        return _Reader(self, on_delta)

    def read(self, blocks: list[_Block], stop: str | None, usage: Usage | None) -> tuple[Reply, Usage | None]:
        if stop not in _STOPS:
            raise broke_off(self.name, f"the stop reason is {stop!s:.80}", usage, _FAILED.get(stop, ProviderError))
        text, thoughts, calls, cut = "", [], [], stop == "max_tokens"
        parts: list[Part] = []
        for block in blocks:
            if block.type == "text":
                text += block.text
                parts.append([TEXT, len(block.text)])
            elif block.type == "tool_use":
                call = checked_call(block.id, block.name, block.input, cut and block is blocks[-1])
                off_schema = stop == "schema_enforcement_failed"
                calls.append(msgspec.structs.replace(call, flaw=_OFF_SCHEMA) if off_schema else call)
                parts.append([CALL])
            elif block.type == "thinking":
                thoughts += [block.thinking] * bool(block.thinking)
                if block.signature:  # a block that was cut off has none, and would be refused
                    sealed = {"type": block.type, "thinking": block.thinking, "signature": block.signature}
                    parts.append([SEALED, _encode(sealed).decode()])
            elif block.type == "redacted_thinking":
                parts.append([SEALED, _encode({"type": block.type, "data": block.data}).decode()])
        while parts and parts[-1][0] == SEALED:
            parts.pop()  # a turn may not end in thinking
        kept = native(text, parts) if any(part[0] == SEALED for part in parts) else None
        flaw = "" if calls else _STOPS[stop]
        return Reply(text, tuple(calls), "\n\n".join(thoughts) or None, cut, flaw, kept, self._origin), usage


class _Reader:
    def __init__(self, wire: AnthropicWire, on_delta: OnDelta) -> None:
        self._wire, self._on_delta = wire, on_delta
        self._blocks: dict[int, _Block] = {}
        self._pieces: dict[int, list[str]] = {}
        self._usage = _Usage()
        self._stop: str | None = None

    @property
    def input_tokens(self) -> int | None:
        usage = _usage(msgspec.structs.replace(self._usage, output_tokens=0))
        return usage.input_tokens if usage else None

    def feed(self, data: bytes) -> None:
        if (event := decode_event(_EVENT, data, self._wire.name)) is None:
            return
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta is not None:
            if (pieces := self._pieces.get(event.index)) is None:
                raise broke_off(self._wire.name, "the stream skipped the start of a block", None)
            if delta.text:
                pieces.append(delta.text)
                self._on_delta("text", delta.text)
            elif delta.thinking:
                pieces.append(delta.thinking)
                self._on_delta("reasoning", delta.thinking)
            elif delta.signature:
                self._blocks[event.index].signature = delta.signature
            else:
                pieces.append(delta.partial_json)
        elif kind == "content_block_start" and (block := event.content_block):
            self._blocks[event.index], self._pieces[event.index] = block, [block.text or block.thinking]
            if block.text or block.thinking:
                self._on_delta("text" if block.text else "reasoning", block.text or block.thinking)
        elif kind == "message_start" and isinstance(event.message, _Message):
            # Its output count is only a start. If no later one comes, the usage is unknown.
            self._usage = msgspec.structs.replace(event.message.usage or self._usage, output_tokens=None)
        elif kind == "message_delta":
            self._stop = (delta.stop_reason if delta else None) or self._stop
            for field in _Usage.__struct_fields__:
                if (total := getattr(event.usage, field, None)) is not None:
                    setattr(self._usage, field, total)  # the counts are running totals
        elif kind == "error" or event.error:
            raise StreamFailed(data)

    def finish(self) -> tuple[Reply, Usage | None]:
        if self._stop is None:
            raise broke_off(self._wire.name, "the stream ended early", None)
        for index, block in self._blocks.items():
            block.text = block.thinking = whole = "".join(self._pieces[index])  # its type says which one is read
            block.input = whole or block.input
        return self._wire.read(list(self._blocks.values()), self._stop, _usage(self._usage))


def _result(result: Result) -> dict[str, Any]:
    block: dict[str, Any] = {"type": "tool_result", "tool_use_id": accepted(result.call.id)}
    if content := _content(result.text, result.images):
        block["content"] = content
    return block


def _content(text: str, images: Sequence[Image]) -> str | list[dict[str, Any]]:
    """Empty if there is nothing to send: a text block of white space alone is refused."""
    if not images:
        return "" if text.isspace() else text
    blocks: list[dict[str, Any]] = [
        {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.data}}
        for image in images  # msgspec writes bytes in base64
    ]
    return [*blocks, {"type": "text", "text": text}] if text.strip() else blocks


def _usage(usage: _Usage | None) -> Usage | None:
    if usage is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    total = usage.input_tokens + read + written  # `input_tokens` is only what the cache had no part in
    thinking = usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else 0
    return Usage(total, usage.output_tokens, read, written, thinking or 0, requests=1) if total else None
