"""What a wire format must do. `chat.py`, `responses.py` and `anthropic.py` each hold one."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from ..messages import Message, Reply, ToolSpec
from ..money import Usage

OnDelta: TypeAlias = Callable[[Literal["text", "reasoning"], str], None]


class Reader(Protocol):
    """Puts one streamed reply together."""

    @property
    def input_tokens(self) -> int | None:
        """The input that the stream has reported so far."""

    def feed(self, data: bytes) -> None:
        """Takes the data of one server-sent event. Raises `StreamFailed` on an error event."""

    def finish(self) -> tuple[Reply, Usage | None]:
        """Raises a transient, billed `ProviderError` if the stream ended before the reply did."""


class StreamFailed(Exception):
    """An error arrived inside a stream. `body` is classed like the body of a refusal."""

    def __init__(self, body: bytes) -> None:
        self.body = body


class Wire(Protocol):
    """Made as `Wire(name, model_id, provider)`. `name` is for error messages."""

    path: str  # after the base URL
    list_field: str  # the request field that holds the conversation
    stream_fields: dict[str, Any]  # what a streamed request adds

    def opening(self, instructions: str, tools: Sequence[ToolSpec]) -> tuple[dict[str, Any], list[bytes]]:
        """The request's fields, less its cap and temperature, and the encoded items that begin its list."""

    def constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The fields that hold a reply's text to a JSON Schema whose root is an object, or {} if it cannot be held."""

    def encode(self, messages: Sequence[Message]) -> list[bytes]:
        """Items of the list. The results of one reply always come in one call."""

    def parse(self, body: bytes) -> tuple[Reply, Usage | None]: ...

    def reader(self, on_delta: OnDelta) -> Reader: ...
