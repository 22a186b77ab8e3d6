"""What is said to a model and by it, in no provider's format."""

from typing import Any, TypeAlias

from msgspec import Struct


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]


class Image:
    """A picture, for a run's input or a tool's result. Make one with `tightrein.image`."""

    # Not a struct, which an encoder would write out as JSON instead of handing it to us.
    def __init__(self, data: bytes, media_type: str, width: int, height: int) -> None:
        self.data, self.media_type, self.width, self.height = data, media_type, width, height

    def __repr__(self) -> str:
        return f"Image({self.media_type}, {self.width}x{self.height})"


class User(Struct, frozen=True):
    text: str
    images: tuple[Image, ...] = ()


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """`arguments` is always a JSON object. A call with a `flaw` is never run; the flaw is its result."""

    id: str
    name: str
    arguments: str
    flaw: str = ""
    extra: Any = None  # provider fields that must go back verbatim


class Reply(Struct, frozen=True, omit_defaults=True):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    cut: bool = False  # by the output cap
    flaw: str = ""  # why this is neither a call nor an answer, in words for the model
    native: Any = None  # the wire's own form of this reply, where some of it must go back verbatim
    origin: str = ""  # the provider and model that `native` and the calls' `extra` are valid for


class Result(Struct, frozen=True):
    call: ToolCall
    text: str
    images: tuple[Image, ...] = ()


Message: TypeAlias = User | Reply | Result
