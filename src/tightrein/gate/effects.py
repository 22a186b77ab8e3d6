"""A tool call as the gate takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ToolError
from ..journal.entries import Ending, Invocation
from ..jsontext import to_text
from ..masking import describe
from .call import Call

SAFE_TO_RERUN = ("read", "idempotent")


class Unusable(Exception):
    """The tool ran, but its result failed its check."""


class Action(NamedTuple):
    """One of a tool's functions, with its arguments bound."""

    function: Callable[[Call], Any]
    is_async: bool


class Caching(NamedTuple):
    code: str  # a hash
    seconds: float
    needs_scope: bool


@dataclass(slots=True)
class ToolEffect:
    """A validated call. `run` and `fallback` give the result as `Content`."""

    call: Invocation
    run: Action
    timeout: float
    approve: bool | Action
    require: Action | None
    fallback: Action | None
    repeat: bool
    ends: Ending | None
    cache: Caching | None = None
    keep: Callable[[str], str] | None = None  # from a result's text to `ToolResult.kept`
    read_back: Callable[[str], object] | None = None  # an explicit step has one; it raises ValueError on a misfit
    module: str = ""  # that of a declared tool's function


def words(error: BaseException) -> str:
    return (to_text(str(error)) or "Refused.") if isinstance(error, ToolError | Unusable) else describe(error)
