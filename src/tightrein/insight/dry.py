"""Dry runs: the model is real, and no function runs that is not a declared read.

    with dry_run(Dry({"track": {"status": "lost"}}, reads=False)):
        run = await agent.arun("Where is P1?")  # or agent.run(...); a workflow or a graph likewise

All that is run in the block, children too, goes to a scratch journal in memory, and uses no cache. `run.calls` has what
was asked for. A block inside another shares its journal, so dry runs share a budget as children of one workflow:

    @workflow(budget=Budget(cost="$1"))
    async def every_case(_: str) -> None:
        async def one(number: int, case: Case) -> Run[Any]:
            with dry_run(Dry(case.results)):  # one each, so that no case's write is taken for a repeat of another's
                return await agent.arun(case.input, session=f"case-{number}")  # a failed child raises RunFailed
        runs = await asyncio.gather(*(one(*each) for each in enumerate(cases)), return_exceptions=True)

    with dry_run(Dry()):
        total = (await every_case.arun("go", scope=scope)).cost  # children take their root's scope

Workflow bodies, graph nodes that are not tools, guards, `require=` and `approve=` are the user's code, and do run.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from ..errors import ToolError
from ..gate.effects import ToolEffect, words
from ..gate.gate import Gate
from ..gate.stand_in import StandIn, dry_runs, standing
from ..journal.entries import Asked, Decided, Invocation, ToolResult
from ..journal.sqlite import MEMORY
from ..journal.store import Store, scratch
from ..jsontext import to_text

_BY = "the dry run"
_OWN = ("agent.runnable", "agent.reader", "flows.teams", "flows.planner", "flows.verdicts", "tools.ready")


@dataclass(eq=False)
class Dry(StandIn):
    """Timers are due at once. A write with no result here gives "Done.", or None to a step that can return that.

    Args:
        results: By tool or step name: a value, an exception, or a function of the `Invocation` that gives either.
        reads: Whether a read with no result here runs for real. If not, it gives an error.
        approve: The verdict on approvals, or a function of the `Invocation`. None leaves the run waiting.
        answer: Likewise the answer to `ask`, whose `arguments["question"]` has the question.
        facts: What an agent with `memory=` recalls, each as "topic: text".
    """

    results: Mapping[str, object] = field(default_factory=dict)
    reads: bool = True
    approve: bool | Callable[[Invocation], bool | None] | None = True
    answer: object = None
    facts: tuple[str, ...] = ()

    async def result(self, gate: Gate, step: str, effect: ToolEffect) -> ToolResult | None:
        call = effect.call
        if call.tool in self.results:
            value = _given(self.results[call.tool], call)
            if isinstance(value, Exception):
                return ToolResult(step, words(value), "error" if isinstance(value, ToolError) else "failed")
            return ToolResult(step, _text(value, effect))
        if call.effect == "read" and (self.reads or is_own(effect)):
            return None
        if call.effect != "read":
            for text in (_text("Done.", effect), "null"):
                with contextlib.suppress(ValueError):
                    (effect.read_back or str)(text)
                    return ToolResult(step, text)
        return ToolResult(step, f"{call.tool} was not run: this is a dry run, and it has no result for it.", "error")

    async def decide(self, gate: Gate, asked: Asked) -> Decided | None:
        step, call = asked.step, asked.call
        if call.effect == "timer":
            return Decided(step, 0, "answered", _BY)
        if call.effect == "question":
            # A note says that the last answer was refused, as this one would be.
            answer = None if asked.note else _given(self.answer, call)
            return None if answer is None else Decided(step, 0, "answered", _BY, to_text(answer))
        verdict = _given(self.approve, call)
        return None if verdict is None else Decided(step, asked.tries, "approved" if verdict else "rejected", _BY)

    def recalled(self, gate: Gate) -> tuple[str, ...]:
        return self.facts


def is_own(effect: ToolEffect) -> bool:
    """Whether it is one of the runtime's own reads, such as a child or a hand-off, which look at nothing outside."""
    return effect.call.effect == "read" and effect.module.removeprefix("tightrein.") in _OWN


def _text(value: object, effect: ToolEffect) -> str:
    """A step reads JSON back, unless it returns `str`."""
    json = to_text([value])[1:-1]
    with contextlib.suppress(ValueError):
        if not effect.read_back or effect.read_back(json) == json:
            return to_text(value)
    return json


def _given(value: object, call: Invocation) -> object:
    return value(call) if callable(value) else value


@contextlib.contextmanager
def dry_run(stand_in: StandIn) -> Iterator[Store]:
    """Makes every run that starts in the block a dry one. Gives the scratch journal."""
    store = scratch.get() or Store(MEMORY)
    journal, outer = scratch.set(store), standing.set(stand_in)
    dry_runs.add(token := object())
    try:
        yield store
    finally:
        dry_runs.remove(token)
        standing.reset(outer)
        scratch.reset(journal)
