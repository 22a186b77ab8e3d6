"""An agent's work in a run: guards, memory and the answer cache, around the loop."""

from typing import Any

from ..gate import pictures
from ..gate.gate import Gate, Halt
from ..gate.run import Run
from ..journal.entries import Ended
from ..knowledge.memory import Memory
from ..models.routing import routed
from .answers import cached_answer
from .history import ended_turn
from .loop import Loop
from .remembering import recall, remember
from .setup import Setup
from .streaming import Feed


async def work(
    setup: Setup, memory: Memory | None, cache: float, gate: Gate, turns: list[Run[Any]], feed: Feed | None
) -> Ended:
    gate.wraps_up = bool(setup.toolbox.tools)
    if refused := await setup.checks.before(gate):
        return refused
    await pictures.load(gate.store, [gate.record, *(turn._record for turn in turns)])
    if memory:
        await recall(gate, memory, [fact for turn in turns if ended_turn(turn) for fact in turn._record.recalled or ()])

    async def answer() -> Ended:
        try:
            return await Loop(gate, setup, turns, feed).run()
        except Halt as halt:
            if halt.reason != "time":
                raise
            return Ended("stopped", "time")

    ended = await (cached_answer(gate, setup, cache, answer) if cache else setup.checks.after(gate, await answer()))
    if memory and gate.record.answered:  # a rule's or a cached answer costs nothing, and teaches nothing
        await remember(gate, memory, routed(setup.context.model or setup.route), ended)
    return ended
