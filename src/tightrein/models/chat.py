"""The chat-completions wire format."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec

from ..errors import ConfigError
from ..messages import Image, Message, Reply, Result, ToolCall, ToolSpec
from ..money import Usage
from .chat_replies import ChatParser, ChatReader
from .providers import Provider
from .schemas import fitted
from .wire import OnDelta, Reader

JSON_OBJECT = {"response_format": {"type": "json_object"}}

_encode = msgspec.json.Encoder().encode


class ChatWire:
    path = "/chat/completions"
    list_field = "messages"

    def __init__(self, name: str, model_id: str, provider: Provider) -> None:
        self._id, self._provider, self._origin = model_id, provider, f"{provider.name}:{model_id}"
        self._parser = ChatParser(name, self._origin)
        self.stream_fields: dict[str, Any] = {"stream": True, **provider.stream_fields}

    def opening(self, instructions: str, tools: Sequence[ToolSpec]) -> tuple[dict[str, Any], list[bytes]]:
        provider = self._provider
        fields: dict[str, Any] = {"model": self._id, **provider.fields}
        if tools:
            names = {self._sent_name(spec.name): spec.name for spec in tools}
            if len(names) < len(tools):
                raise ConfigError(f"{provider.name} needs tool names of {provider.shortest_tool_name} letters or more.")
            self._parser.real_names = {sent: real for sent, real in names.items() if sent != real}
            specs = (ToolSpec(self._sent_name(t.name), t.description, fitted(t.parameters, provider)) for t in tools)
            fields |= {"tools": [{"type": "function", "function": spec} for spec in specs], **provider.tool_fields}
        return fields, [_encode({"role": "system", "content": instructions})] if instructions else []

    def constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        if self._provider.json_mode == "json_object":
            return JSON_OBJECT
        named = {"name": "reply", "schema": fitted(schema, self._provider)}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def encode(self, messages: Sequence[Message]) -> list[bytes]:
        items: list[bytes] = []
        shown: list[dict[str, Any]] = []  # a tool message holds only text, and nothing may come between two of them
        for message in messages:
            if isinstance(message, Result):
                text = message.text or ("(see the images)" if message.images else "")
                items.append(_encode({"role": "tool", "tool_call_id": message.call.id, "content": text}))
                if message.images:
                    shown += _parts(f"Images in the result of tool call {message.call.id}:", message.images)
                continue
            if shown:
                items.append(_user(shown))
                shown = []
            if isinstance(message, Reply):
                items.append(_encode(self._assistant(message)))
            else:
                items.append(_user(_parts(message.text, message.images) if message.images else message.text))
        return [*items, _user(shown)] if shown else items

    def parse(self, body: bytes) -> tuple[Reply, Usage | None]:
        return self._parser.parse(body)

    def reader(self, on_delta: OnDelta) -> Reader:
        return ChatReader(self._parser, on_delta, omits_finish=self._provider.omits_finish)

    def _assistant(self, reply: Reply) -> dict[str, Any]:
        provider, own = self._provider, reply.origin in ("", self._origin)
        fields: dict[str, Any] = {"role": "assistant", "content": reply.text or ("" if reply.calls else "(no reply)")}
        reasoning = reply.reasoning if own else None
        if not reasoning and provider.no_reasoning is not None:
            reasoning = provider.no_reasoning
        if reasoning is not None and provider.reasoning_field:
            fields[provider.reasoning_field] = reasoning
        if own and isinstance(reply.native, dict):  # the same model may have been reached over another wire
            fields |= {
                key: reply.native[key] for key in ("reasoning_details", "encrypted_content") if key in reply.native
            }
        if reply.calls:
            # Of several calls in one reply, only the first is signed.
            signed = own and (provider.no_signature is None or any(call.extra for call in reply.calls))
            fields["tool_calls"] = [
                self._call(call, call.extra if signed else provider.no_signature) for call in reply.calls
            ]
        return fields

    def _call(self, call: ToolCall, extra: Any) -> dict[str, Any]:
        function = {"name": self._sent_name(call.name), "arguments": call.arguments}
        field = {"id": call.id, "type": "function", "function": function}
        return field if extra is None else field | {"extra_content": extra}

    def _sent_name(self, name: str) -> str:
        return name.ljust(self._provider.shortest_tool_name, "_")


def _user(content: str | list[dict[str, Any]]) -> bytes:
    return _encode({"role": "user", "content": content})


def _parts(text: str, images: Sequence[Image]) -> list[dict[str, Any]]:
    urls = (f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}" for image in images)
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}] if text else []
    return parts + [{"type": "image_url", "image_url": {"url": url}} for url in urls]
