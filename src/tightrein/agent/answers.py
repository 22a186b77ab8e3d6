"""The answer cache: a task that was answered lately, by reads alone, is not paid for again."""

from collections.abc import Awaitable, Callable

from ..gate.cache import look_up
from ..gate.gate import Gate, Halt
from ..gate.record import CallState, total
from ..journal.entries import Ended, Saved
from ..jsontext import to_text
from .setup import Setup

_MEASURE = "answer cache"


async def cached_answer(gate: Gate, setup: Setup, seconds: float, work: Callable[[], Awaitable[Ended]]) -> Ended:
    """How the run ends, after its checks: as an identical one did, or by `work`."""
    record, started, checks = gate.record, gate.record.started, setup.checks
    if gate.stand_in and (cached := gate.stand_in.cached(gate)):
        return cached
    if gate.row.session or record.requests or gate.deps is not None:
        return await checks.after(gate, await work())
    key = to_text(["answer", gate.row.agent, setup.identity, started.input, started.images, record.recalled])
    try:
        async with look_up(gate, "", key, seconds) as lookup:
            match lookup.found:
                case [Ended() as first, Saved() as paid] if _fits(setup, first):
                    if all(saved.measure != _MEASURE for saved in record.saved):  # or it was interrupted after a hit
                        reason = f"The same task was answered {lookup.age} ago."
                        gate.append(Saved("", _MEASURE, reason, paid.tokens, paid.cost))
                    return await checks.after(gate, Ended("done", text=first.text, output=first.output))
            ended = await checks.after(gate, answer := await work())
            calls = (state for each in record.family() for state in each.calls.values())
            if ended.status == "done" and all(map(_only_read, calls)):
                usage, cost = total(record.all_requests())
                lookup.keep = [answer, Saved("", _MEASURE, "", usage.total_tokens, cost)]
            return ended
    except Halt as halt:  # while it waited for the run that is making the same answer
        if halt.reason != "time":
            raise
        return await checks.after(gate, Ended("stopped", "time"))


def _fits(setup: Setup, ended: Ended) -> bool:
    """An output type's own validators are no part of its schema, and so of the key."""
    try:
        if setup.checks.output:
            setup.checks.output.value(ended.output or ended.text)
    except ValueError:
        return False
    return True


def _only_read(state: CallState) -> bool:
    """A second try may have been a fallback's, and an approval holds for one run alone."""
    succeeded = state.result and state.result.outcome == "ok" and len(state.intents) <= 1
    return bool(succeeded and state.call and state.call.effect in ("read", "child") and not state.asked)
