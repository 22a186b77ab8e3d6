"""The answer cache: a task that was answered lately, by reads alone, is not paid for again."""

from collections.abc import Awaitable, Callable

from ..gate.cache import look_up
from ..gate.gate import Gate
from ..gate.record import CallState, total
from ..journal.entries import Ended, Saved
from ..jsontext import to_text

_MEASURE = "answer cache"


async def cached_answer(gate: Gate, identity: str, seconds: float, work: Callable[[], Awaitable[Ended]]) -> Ended:
    """How the run ends: as an identical one did, or by `work`. `identity` stands for the agent."""
    record, started = gate.record, gate.record.started
    if gate.row.session or record.requests or (gate.deps is not None and not gate.row.scope):
        return await work()
    key = to_text(["answer", gate.row.agent, identity, started.input, started.images, record.recalled])
    async with look_up(gate, "", key, seconds) as lookup:
        match lookup.found:
            case [Ended() as first, Saved() as paid]:
                if all(saved.measure != _MEASURE for saved in record.saved):  # or it was interrupted after a hit
                    reason = f"The same task was answered {lookup.age} ago."
                    gate.append(Saved("", _MEASURE, reason, paid.tokens, paid.cost))
                return Ended("done", text=first.text, output=first.output)
        ended = await work()
        if ended.status == "done" and all(
            _only_read(state) for each in record.family() for state in each.calls.values()
        ):
            usage, cost = total(record.all_requests())
            lookup.keep = [ended, Saved("", _MEASURE, "", usage.total_tokens, cost)]
        return ended


def _only_read(state: CallState) -> bool:
    """A second try may have been a fallback's, and an approval holds for one run alone."""
    succeeded = state.result and state.result.outcome == "ok" and len(state.intents) <= 1
    return bool(succeeded and state.call and state.call.effect in ("read", "child") and not state.asked)
