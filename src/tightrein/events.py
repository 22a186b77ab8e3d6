"""What `Agent.stream` and `Agent.astream` yield.

The `Text` since the last `ToolCalled` or `Withdrawn` adds up to the text that the run ends with.
Every other event but `Reasoning` is in the journal by the time that it arrives.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from .gate.pending import Pending
from .gate.run import Run, Step, ToolStep

__all__ = ["Event", "Finished", "Reasoning", "Replied", "Text", "ToolCalled", "ToolReturned", "Waiting", "Withdrawn"]


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Withdrawn:
    """Discard the text and reasoning since the last `ToolCalled` or `Withdrawn`."""

    reason: str


@dataclass(frozen=True)
class Replied(Step):
    """A model call was answered, at this cost."""

    within: tuple[str, ...] = ()  # for a child's, the step that leads to it in each run above


@dataclass(frozen=True)
class ToolCalled:
    """The model asked for a call. It has yet to pass validation and approval."""

    key: str
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolReturned(ToolStep):
    """A call has its result."""

    within: tuple[str, ...] = ()


@dataclass(frozen=True)
class Waiting:
    pending: Pending


@dataclass(frozen=True)
class Finished:
    """Always the last event."""

    run: Run[Any]


Event: TypeAlias = Text | Reasoning | Withdrawn | Replied | ToolCalled | ToolReturned | Waiting | Finished
