"""The seam for dry runs. Whatever a stand-in says, the gate runs no function that is not a declared read."""

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..errors import ConfigError
from ..journal.entries import Asked, Decided, Ended, Entry, Started, ToolResult
from .places import current

if TYPE_CHECKING:
    from .effects import ToolEffect
    from .gate import Gate
    from .model_attempt import ModelCall
    from .record import Request


class Then(NamedTuple):
    """How a model stood when the run that is being replayed came to it."""

    at: float
    window: int | None
    down_until: float


class StandIn(Protocol):
    """Where a method gives None, the run does as it would without a stand-in."""

    offline: bool = False  # whether `reply` answers every model call, so that no model is loaded

    async def result(self, gate: "Gate", step: str, effect: "ToolEffect") -> ToolResult | None:
        """What a call that has passed its rules gives. None runs a read, and refuses anything else."""

    async def decide(self, gate: "Gate", asked: Asked) -> Decided | None:
        """Stands for a person, or ends a timer."""

    async def refusal(self, gate: "Gate", step: str, effect: "ToolEffect") -> str | None:
        """Stands for `require=`. An empty text lets the call through."""
        return None

    async def reply(self, gate: "Gate", step: str, call: "ModelCall", hold_back: bool) -> "Request | str | None":
        return None

    async def child_ended(self, gate: "Gate", step: str) -> None:
        return None

    def dropped(self, gate: "Gate", step: str) -> bool | None:
        """Whether `each` gave up at this item, which turns on a race."""
        return None

    def started(self, id: str, started: Started) -> Started:
        return started

    def saw(self, gate: "Gate", entry: Entry) -> None:
        return None

    def then(self, model: str) -> Then | None:
        return None

    def recalled(self, gate: "Gate") -> tuple[str, ...]:
        """Stands for long-term memory."""
        return ()

    def cached(self, gate: "Gate") -> Ended | None:
        """Stands for the answer cache."""
        return None


standing: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)
dry_runs: set[object] = set()  # those going on in this process


def then(model: str) -> Then | None:
    return stand_in.then(model) if (stand_in := standing.get()) else None


async def decide(gate: "Gate", step: str) -> None:
    asked = gate.record.calls[step].undecided
    if gate.stand_in and asked and (decided := await gate.stand_in.decide(gate, asked)):
        gate.append(decided)


def refuse_if_stray(name: str) -> None:
    """A plain thread drops the context that marks a run as dry, so it may belong to one."""
    thread = threading.current_thread()
    known = thread is threading.main_thread() or thread.name == "tightrein-loop"
    if dry_runs and not (known or standing.get() or current.get()):
        raise ConfigError(
            f"{name} was called from a plain thread during a dry run, of which it may be a part, so it was not run. "
            "Start the thread with asyncio.to_thread or contextvars.copy_context().run."
        )


def refuse_if_dry(name: str) -> None:
    if standing.get() or ((frame := current.get()) and frame.gate.stand_in):
        raise ConfigError(f'{name} is not declared with effect="read", so a dry run cannot call it.')
    refuse_if_stray(name)
