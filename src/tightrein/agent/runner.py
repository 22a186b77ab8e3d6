"""Takes a run from its claim to its end, whatever ends it."""

import asyncio
import logging
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ..errors import ConfigError, JournalError, RunConflict, RunFailed, SessionBusy
from ..gate import pictures
from ..gate.budget import Budget
from ..gate.claims import Claim, own
from ..gate.gate import Gate, Halt
from ..gate.run import Run
from ..journal.entries import Ended
from ..journal.store import Row, Store
from ..masking import describe
from ..models.model import Model
from ..models.prompt import Opening
from ..tools.toolbox import Toolbox
from .checks import Checks
from .history import ended_turn
from .loop import Loop
from .sessions import earlier_turns
from .streaming import Emit, Feed

DEFAULT_INSTRUCTIONS = (
    "Do not repeat an action that failed: try another way. Answer as soon as you have enough. "
    "If the material you have does not tell, say so instead of guessing."
)

log = logging.getLogger("tightrein")
_driving: set[asyncio.Task[Any]] = set()  # an event loop holds its tasks only weakly


class Runner:
    def __init__(self, model: Model, instructions: str, toolbox: Toolbox, budget: Budget, checks: Checks) -> None:
        self._model, self._instructions, self._toolbox = model, instructions, toolbox
        self._budget, self.checks = budget, checks

    async def advance(self, store: Store, claim: Claim, emit: Emit | None = None) -> Run[Any]:
        feed = Feed(emit, self.checks.held) if emit else None
        run = self.checks.typed(await self._advance(store, claim, feed))
        if feed:
            feed.ended(run)
        return run

    async def _advance(self, store: Store, claim: Claim, feed: Feed | None) -> Run[Any]:
        while True:
            owned = await own(store, claim)
            if isinstance(owned, Run):
                if owned.status == "failed":
                    raise _carrying(RunFailed(owned.text), owned)
                return owned
            gate, was = owned
            gate.on_commit = feed.committed if feed else None
            # The run has a task of its own, so that cancelling the caller cannot land inside a write.
            task = asyncio.create_task(self._drive(gate, claim, was, feed))
            _driving.add(task)
            task.add_done_callback(_driving.discard)
            try:
                run = await asyncio.shield(task)
            except asyncio.CancelledError:
                gate.interrupt("interrupted")
                await asyncio.wait([task])
                raise
            if not gate.lease.lost:
                return run
            claim = replace(claim, budget=None)

    async def _drive(self, gate: Gate, claim: Claim, was: Row | None, feed: Feed | None) -> Run[Any]:
        store, failure = gate.store, None
        try:
            try:
                ended = await self._work(gate, claim, feed)
            except SessionBusy:
                await store.commits.submit(lambda db: store.withdraw(db, gate.lease, was))
                raise
            except JournalError:
                raise
            except (Halt, asyncio.CancelledError):
                ended = Ended("failed", "interrupted")
            except Exception as error:
                failure = error if isinstance(error, RunFailed) else RunFailed(describe(error))
                if failure is not error:
                    failure.__cause__ = error
                ended = Ended("failed", failure.reason, str(failure))
            run = await gate.close(ended)
        except JournalError:
            if write := gate.last_write:
                log.error("Run %r may not have recorded that step %s gave: %.500s", claim.id, write.step, write.text)
            raise
        finally:
            store.leases.drop(gate.lease)
        if failure and run.status == "failed":
            raise _carrying(failure, run)
        return run

    async def _work(self, gate: Gate, claim: Claim, feed: Feed | None) -> Ended:
        turns = await earlier_turns(gate, partial(self._recover, gate.store, claim)) if gate.row.session else []
        if self.checks.input_guards:
            turns = [turn for turn in turns if turn._record.requests]  # the others' input never passed the guards
        gate.said = (*(turn.input for turn in turns), *gate.said)
        budget = self._budget
        for nearer in (gate.record.budget, claim.budget):
            budget = nearer.over(budget) if nearer else budget
        gate.open(budget)
        if refused := await self.checks.before(gate):
            return refused
        await pictures.load(gate.store, [gate.record, *(turn._record for turn in turns)])
        loop = Loop(gate, self._opening(gate.said[0]), self._instructions, self._toolbox, self.checks, feed)
        try:
            ended = await loop.run([item for turn in turns for item in ended_turn(turn)])
        except Halt as halt:
            if halt.reason != "time":
                raise
            ended = Ended("stopped", "time")
        return await self.checks.after(gate, ended)

    async def _recover(self, store: Store, claim: Claim, crashed: Row) -> bool:
        try:
            await self.advance(store, Claim(claim.agent, crashed.id, crashed.scope, deps=claim.deps))
        except (RunConflict, ConfigError):
            return False  # it is another agent's, or it needs deps
        except RunFailed:
            pass  # it has ended, and this turn may fare better
        return True

    def _opening(self, first_input: str) -> Opening:
        # The text protocol speaks the language of the agent's own instructions, or else the user's.
        if self._model.uses_text and self._instructions in ("", DEFAULT_INSTRUCTIONS):
            return self._opening_in(first_input)
        return self._fixed_opening

    @cached_property
    def _fixed_opening(self) -> Opening:
        return self._opening_in(self._instructions)

    def _opening_in(self, language_of: str) -> Opening:
        schema = self.checks.output.schema if self.checks.output else None
        return Opening(self._model, self._instructions, self._toolbox.specs, language_of, schema)


def _carrying(failure: RunFailed, run: Run[Any]) -> RunFailed:
    failure.run, failure.reason = run, run.reason or failure.reason
    return failure
