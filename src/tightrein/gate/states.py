"""What the entries of one model call, or of one tool call, add up to."""

from dataclasses import dataclass, field

from ..journal.entries import Asked, Decided, Invocation, ModelIntent, ModelResult, ToolIntent, ToolResult

CHANGES = ("write", "plain", "idempotent")  # the effects that may change something


@dataclass(slots=True)
class Request:
    """One attempt at a model call."""

    intent: ModelIntent
    result: ModelResult | None = None

    @property
    def charge(self) -> ModelIntent | ModelResult:
        return self.result or self.intent


@dataclass(slots=True, eq=False)
class CallState:
    """All that the journal knows of one tool call."""

    step: str
    call: Invocation | None = None
    intents: list[ToolIntent] = field(default_factory=list)
    asked: dict[int, Asked] = field(default_factory=dict)  # by the number of tries before it
    decided: dict[int, Decided] = field(default_factory=dict)
    result: ToolResult | None = None

    @property
    def undecided(self) -> Asked | None:
        tries = len(self.intents)
        return None if self.result or tries in self.decided else self.asked.get(tries)

    @property
    def may_have_written(self) -> bool:
        """Whether the call has had an effect, or was put to a person as one."""
        if not (self.call and self.call.effect in CHANGES and (self.intents or self.asked)):
            return False
        if self.result:
            return self.result.outcome in ("ok", "failed")
        decided = self.decided.get(len(self.intents))
        return not decided or decided.verdict not in ("rejected", "retried", "refused")


class Writes:
    """The calls that change something, in a run and all below it. A call's key is its run's nonce and its step."""

    def __init__(self) -> None:
        self.alike: dict[str, dict[tuple[str, str], CallState]] = {}  # declared writes, by identity
        self.last: dict[str, tuple[float, str]] = {}  # by tool, when a declared write last ran, and its identity
        self.unfinished: set[tuple[str, str]] = set()
        self.finished_at = 0.0

    def note(self, key: tuple[str, str], call: Invocation, state: CallState) -> None:
        result = state.result
        if result and state.intents:
            self.unfinished.discard(key)
            self.finished_at = max(self.finished_at, result.at)
        elif state.intents:
            self.unfinished.add(key)
        if call.effect == "write":
            self.alike.setdefault(call.identity, {})[key] = state
            if result and result.outcome in ("ok", "failed") and result.at >= self.last.get(call.tool, (0, ""))[0]:
                self.last[call.tool] = result.at, call.identity
