"""Reads chat completions, whole or streamed."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from ..errors import ContentFiltered, ContextOverflow, ProviderError
from ..messages import Reply
from ..money import Usage
from .deltas import Thinking
from .replies import checked_call, split_thinking
from .wire import OnDelta, StreamFailed

_Count = Annotated[int, msgspec.Meta(ge=0)] | None


class _Details(Struct, gc=False):
    cached_tokens: _Count = None
    cache_write_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    reasoning_tokens: _Count = None


class _Usage(Struct, gc=False):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    prompt_cache_hit_tokens: _Count = None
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


_decode = msgspec.json.Decoder(_Completion).decode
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
        try:
            completion = _decode(body)
        except (ValueError, RecursionError):
            completion = self.salvage(body)
        if not completion.choices:
            raise self.broken("is not a chat completion: it has no choices")
        choice = completion.choices[0]
        return self.reply(choice.message or _Message(), choice.finish_reason, completion.usage or choice.usage)

    def salvage(self, body: bytes) -> _Completion:
        """A paid reply is not thrown away for half a character, or for a usage report that cannot be read."""
        try:
            whole = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
            fields = json.loads(whole.encode(errors="replace"))
            if isinstance(fields, list) and fields:
                fields = fields[0]  # Gemini wraps its errors
            try:
                return msgspec.convert(fields, _Completion, strict=False)
            except msgspec.ValidationError:
                return msgspec.convert(fields | {"usage": None} if isinstance(fields, dict) else fields, _Completion)
        except (ValueError, RecursionError) as error:
            raise self.broken(f"is not a chat completion: {error}") from None

    def broken(self, how: str) -> ProviderError:
        return ProviderError(f'The reply of "{self.name}" {how}.', status=200, transient=True, billed=True)

    def reply(self, said: _Message, finish: str | None, reported: _Usage | None) -> tuple[Reply, Usage | None]:
        usage = _usage(reported)
        if kind := _FAILED.get(finish):
            ended = f'"{self.name}" broke off its reply, with the finish reason {finish}.'
            raise kind(ended, status=200, transient=kind is ProviderError, billed=True, usage=usage)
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
            chunk = self._parser.salvage(data)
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
            raise self._parser.broken("was cut off: its stream ended without a finish reason")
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
