"""A growing request. Each message is encoded once, and the bound on its tokens is kept as it grows."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..errors import ProviderError
from ..messages import Message, Reply, ToolSpec
from ..money import Price, Usage
from . import chat
from .model import Model
from .replies import with_ids, written_calls
from .text_mode import TextMode

# Tokens that a chat template adds beyond the bytes that we send.
_MESSAGE_FRAMING, _REQUEST_FRAMING, _TOOLS_FRAMING = 8, 64, 512
_UNKNOWN_FIELD = (
    r"(?i)unsupported|not support|unknown|unrecogni[sz]ed|unexpected|extra|not (permitted|allowed)|deprecated"
    r"|same time|both|不支持"
)
_ABOUT_SIZE = r"(?i)too (large|small)|\brange|at (most|least)|(less|greater) than|exceed"


class Mark(NamedTuple):
    messages: int
    digest: int
    input_bound: int


class Opening:
    """The part of a request that is the same in every run of an agent."""

    def __init__(self, model: Model, instructions: str, tools: Sequence[ToolSpec], language_of: str = "") -> None:
        self.model, self.tools = model, frozenset(spec.name for spec in tools)
        self.text_mode: TextMode | None = None
        self.format = b""
        fields: dict[str, Any] = {"model": model.id}
        if model.temperature is not None:
            fields["temperature"] = model.temperature
        if model.uses_text:
            self.text_mode = TextMode(tools, language_of, as_json=model.provider.json_schema and bool(tools))
            if tools:
                instructions = f"{instructions}\n\n{self.text_mode.guide()}".strip()
            if tools and model.provider.json_schema:
                schema = {"type": "json_schema", "json_schema": {"name": "step", "schema": self.text_mode.schema()}}
                self.format = b',"response_format":' + chat.encode(schema)
        elif tools:
            fields["tools"] = chat.tools_field(tools)
        self.head = chat.encode(fields)[:-1] + b',"messages":['
        self.messages = [chat.system_message(instructions)] if instructions else []
        sent = b"".join([self.head, *self.messages, self.format])
        self.mark = Mark(
            len(self.messages), zlib.crc32(sent), len(sent) + _REQUEST_FRAMING + _TOOLS_FRAMING * bool(tools)
        )


class Prompt:
    def __init__(self, opening: Opening, messages: Iterable[Message] = ()) -> None:
        self._opening, self._model = opening, opening.model
        self._messages = list(opening.messages)
        _, self.digest, self.input_bound = opening.mark
        self.name, self.retries = self._model.name, self._model.retries
        self.timeout = self._model.timeout or self._model.provider.timeout
        self.extend(messages)

    def extend(self, messages: Iterable[Message]) -> None:
        text_mode, provider = self._opening.text_mode, self._model.provider
        for message in messages:
            encoded = chat.message(text_mode.lower(message) if text_mode else message, provider)
            self._messages.append(encoded)
            self.digest = zlib.crc32(encoded, self.digest)
            self.input_bound += len(encoded) + _MESSAGE_FRAMING  # no token is shorter than a byte

    def counted(self, digest: int, usage: Usage) -> None:
        """Takes the provider's own count in place of the bound, if it counted exactly this prompt."""
        if digest == self.digest and not usage.estimated:
            self.input_bound = usage.input_tokens + _REQUEST_FRAMING

    def mark(self) -> Mark:
        return Mark(len(self._messages), self.digest, self.input_bound)

    def rewind(self, mark: Mark) -> None:
        count, self.digest, self.input_bound = mark
        del self._messages[count:]

    @property
    def cap(self) -> int:
        model = self._model
        cap, window = model.max_tokens or model.provider.default_cap, model.known_window
        if window is None:
            return model.max_tokens or min(cap, 4_096)
        # Some servers refuse input plus cap above the window. The bound is loose, so it never takes the cap to nothing.
        return min(cap, max(window - self.input_bound, window // 16, 1))

    def price(self, input_tokens: int, start: float, end: float) -> Price | None:
        return self._model.price_of(input_tokens, start, end)

    async def send(self, cap: int) -> tuple[Reply, Usage | None]:
        opening, model = self._opening, self._model
        while True:
            optional = {name: b',"%s":%d' % (name.encode(), cap) for name in model.provider.cap_parameters}
            if opening.format:
                optional["response_format"] = opening.format
            optional = {name: field for name, field in optional.items() if name not in model.refused}
            try:
                body = b"".join([opening.head, b",".join(self._messages), b"]", *optional.values(), b"}"])
                reply, usage = chat.parse(await model.transport.post(body), self.name)
                break
            except ProviderError as error:
                if not (field := _turned_down(error, list(optional))):
                    raise
                if model.refused | {field} >= set(model.provider.cap_parameters):
                    raise  # another run has dropped the other cap meanwhile
                model.refused.add(field)  # a refusal is free, so the same reservation covers the next request
        if opening.text_mode:
            reply = opening.text_mode.lift(reply)
        elif opening.tools:
            reply = written_calls(reply, opening.tools)
        return with_ids(reply, len(self._messages)), usage


def _turned_down(error: ProviderError, sent: list[str]) -> str:
    """The optional field that the server objects to, if the request can do without it. One cap always stays."""
    if type(error) is not ProviderError or error.status not in (400, 422):
        return ""
    said = str(error)
    if "response_format" in sent and re.search("response_format|json_schema|grammar", said):
        return "response_format"
    caps = [name for name in sent if name != "response_format"]
    # An objection to the value drops nothing: the server may ignore the other cap, and then none would hold.
    if len(caps) < 2 or not re.search(_UNKNOWN_FIELD, said) or re.search(_ABOUT_SIZE, said):
        return ""
    # In "X is not supported, use Y", the first one named is the one refused.
    return min((name for name in caps if name in said), key=said.index, default="")
