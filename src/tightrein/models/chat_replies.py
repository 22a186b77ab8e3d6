"""Reads chat completions, whole or streamed."""

from typing import Any

import msgspec
from msgspec import Struct

from ..errors import ContentFiltered, ContextOverflow, ProviderError
from ..messages import Reply
from ..money import Usage
from .decoding import Count, broke_off, decode
from .deltas import Thinking
from .replies import checked_call, split_thinking
from .wire import OnDelta, StreamFailed


class _Details(Struct, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    cache_creation_input_tokens: Count = None
    reasoning_tokens: Count = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    function: _Function | None = None
    id: str | None = None
    index: int | None = None
    extra_content: Any = None


class _Part(Struct, gc=False):
    text: str = ""


class _Message(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    encrypted_content: Any = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct, gc=False):
    message: _Message | None = None  # a filtered reply may have none
    delta: _Message | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None  # Kimi's place for it in a stream
    error: Any = None


class _Completion(Struct, gc=False):
    """A whole reply, or one chunk of a stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Completion)
_decode = _DECODER.decode
_NO_FUNCTION = _Function()
_NO_DETAILS = _Details()
# Failures that arrive under status 200, as a finish reason.
_FAILED: dict[str | None, type[ProviderError]] = {
    "content_filter": ContentFiltered,
    "sensitive": ContentFiltered,
    "refusal": ContentFiltered,
    "model_context_window_exceeded": ContextOverflow,
    **dict.fromkeys(["insufficient_system_resource", "aborted", "abort", "network_error", "error"], ProviderError),
}


class ChatParser:
    def __init__(self, name: str, origin: str) -> None:
        self.name, self._origin = name, origin
        self.real_names: dict[str | None, str] = {}  # of tools that were sent under another

    def parse(self, body: bytes) -> tuple[Reply, Usage | None]:
        completion = decode(_DECODER, body, self.name)
        if not completion.choices:
            raise StreamFailed(body)
        choice = completion.choices[0]
        return self.reply(choice.message or _Message(), choice.finish_reason, completion.usage or choice.usage)

    def reply(self, said: _Message, finish: str | None, reported: _Usage | None) -> tuple[Reply, Usage | None]:
        usage = _usage(reported)
        if kind := _FAILED.get(finish):
            raise broke_off(self.name, f"the finish reason is {finish}", usage, kind)
        text, thinking = split_thinking(_text(said.content) or said.refusal or "")
        cut, listed, calls = finish in ("length", "max_tokens"), said.tool_calls or [], []
        for call in listed:
            function = call.function or _NO_FUNCTION
            name = self.real_names.get(function.name, function.name)
            calls.append(
                checked_call(call.id, name, function.arguments, cut and call is listed[-1], call.extra_content)
            )
        reasoning = said.reasoning_content if said.reasoning_content is not None else said.reasoning or thinking
        native = None
        if said.reasoning_details or said.encrypted_content:
            native = {key: value for key in ("reasoning_details", "encrypted_content") if (value := getattr(said, key))}
        is_bound = reasoning is not None or native or any(call.extra_content for call in listed)
        return Reply(text, tuple(calls), reasoning, cut, "", native, self._origin if is_bound else ""), usage


class ChatReader:
    def __init__(self, parser: ChatParser, on_delta: OnDelta, *, omits_finish: bool) -> None:
        self._parser, self._on_delta, self._omits_finish = parser, on_delta, omits_finish
        self._thinking: Thinking | None = Thinking(on_delta)  # until the text is known to be past any <think> block
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[_Call, _Function, list[Any]]] = []
        self._said = _Message()
        self._finish: str | None = None
        self._usage: _Usage | None = None

    def feed(self, data: bytes) -> None:
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if data == b"[DONE]":
                self._finish = self._finish or ("stop" if self._omits_finish else None)
                return
            if data.startswith(b"[") and b'"error"' in data:  # Gemini wraps its errors in a list
                raise StreamFailed(data) from None
            chunk = decode(_DECODER, data, self._parser.name)
        if chunk.error:
            raise StreamFailed(data)
        if chunk.usage:
            self._usage = chunk.usage  # a running total, never a share
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta:
            if reasoning := delta.reasoning_content or delta.reasoning:
                self._reasoning.append(reasoning)
                self._on_delta("reasoning", reasoning)
            if text := delta.content or delta.refusal:
                if not isinstance(text, str):
                    text = _text(text)
                self._text.append(text)
                if self._thinking is None:
                    self._on_delta("text", text)
                elif self._thinking.feed(text):
                    self._thinking = None
            if delta.tool_calls or delta.reasoning_details or delta.encrypted_content:
                self._keep(delta)
        if choice.finish_reason:
            self._finish = choice.finish_reason
        if choice.usage:
            self._usage = choice.usage
        if choice.error:
            raise StreamFailed(msgspec.json.encode(choice.error))

    @property
    def input_tokens(self) -> int | None:
        return self._usage.prompt_tokens if self._usage else None

    def _keep(self, delta: _Message) -> None:
        for piece in delta.tool_calls or ():
            part = piece.function or _NO_FUNCTION
            call, function, arguments = self._call_of(piece, part)
            # Later pieces may repeat these as empty strings.
            call.id, function.name = call.id or piece.id, function.name or part.name
            call.extra_content = call.extra_content or piece.extra_content
            if part.arguments:
                arguments.append(part.arguments)
        said = self._said
        said.encrypted_content = delta.encrypted_content or said.encrypted_content
        for detail in delta.reasoning_details or ():
            said.reasoning_details = _with_detail(said.reasoning_details or [], detail)

    def _call_of(self, piece: _Call, part: _Function) -> tuple[_Call, _Function, list[Any]]:
        """The call that a piece belongs to. Some servers give no index, and some give every call the same one."""
        for call, function, arguments in reversed(self._calls):
            if piece.index is not None and piece.index != call.index:
                continue
            if piece.id and call.id:
                if piece.id == call.id and not (part.name and part.arguments and _is_whole(arguments)):
                    return call, function, arguments
                if not part.name and piece.index is not None:
                    return call, function, arguments  # a fresh id on every piece
            elif part.name and function.name and (part.name != function.name or _is_whole(arguments)):
                break
            else:
                return call, function, arguments
        function = _Function()
        self._calls.append((_Call(function, index=piece.index), function, []))
        return self._calls[-1]

    def finish(self) -> tuple[Reply, Usage | None]:
        if not self._finish:
            raise broke_off(self._parser.name, "the stream ended early", None)
        if self._thinking:
            self._thinking.close()
        said = self._said
        said.content, said.reasoning_content = "".join(self._text), "".join(self._reasoning) or None
        for _, function, arguments in self._calls:
            function.arguments = _joined(arguments)
        said.tool_calls = [call for call, _, _ in self._calls]
        return self._parser.reply(said, self._finish, self._usage)


def _text(content: str | list[_Part] | None) -> str:
    return "".join(part.text for part in content) if isinstance(content, list) else content or ""


def _joined(arguments: list[Any]) -> Any:
    return "".join(arguments) if all(isinstance(piece, str) for piece in arguments) else arguments[-1]


def _is_whole(arguments: list[Any]) -> bool:
    joined = _joined(arguments)
    try:
        return not isinstance(joined, str) or isinstance(msgspec.json.decode(joined), dict)
    except (ValueError, RecursionError):
        return False


def _with_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> list[dict[str, Any]]:
    """OpenRouter streams a block of reasoning in pieces, and wants it back whole."""
    last = details[-1] if details else {}
    key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(piece.get("type")))
    if not key or any(last.get(label) != piece.get(label) for label in ("type", "index")):
        return [*details, piece]
    text = f"{last.get(key) or ''}{piece.get(key) or ''}"
    last |= {name: value for name, value in piece.items() if value} | {key: text}
    return details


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
