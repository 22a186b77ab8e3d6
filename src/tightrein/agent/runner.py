"""Takes a run from its claim to its end, whatever ends it."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import ConfigError, JournalError, RunConflict, RunFailed, SessionBusy
from ..gate import pictures
from ..gate.budget import Budget
from ..gate.claims import Claim, own
from ..gate.gate import Gate, Halt
from ..gate.run import Run
from ..journal.entries import Ended
from ..journal.store import Row, Store
from ..knowledge.memory import Memory
from ..masking import describe
from .answers import cached_answer
from .loop import Loop
from .remembering import recall, remember
from .sessions import earlier_turns
from .setup import Setup
from .streaming import Emit, Feed

log = logging.getLogger("tightrein")
_driving: set[asyncio.Task[Any]] = set()  # an event loop holds its tasks only weakly


class Runner:
    def __init__(self, setup: Setup, budget: Budget, memory: Memory | None, cache: float) -> None:
        self._setup, self.checks, self._budget, self._memory, self._cache = setup, setup.checks, budget, memory, cache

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
        recover, guarded = partial(self._recover, gate.store, claim), bool(self.checks.input_guards)
        turns = await earlier_turns(gate, recover, guarded=guarded) if gate.row.session else []
        budget = self._budget
        for nearer in (gate.record.budget, claim.budget):
            budget = nearer.over(budget) if nearer else budget
        gate.open(budget)
        if refused := await self.checks.before(gate):
            return refused
        await pictures.load(gate.store, [gate.record, *(turn._record for turn in turns)])
        if self._memory:
            await recall(gate, self._memory, [fact for turn in turns for fact in turn._record.recalled or ()])
        work = Loop(gate, self._setup, turns, feed).run
        try:
            ended = await (cached_answer(gate, self._setup.identity, self._cache, work) if self._cache else work())
        except Halt as halt:
            if halt.reason != "time":
                raise
            ended = Ended("stopped", "time")
        ended = await self.checks.after(gate, ended)
        if self._memory and gate.record.answered:  # a rule's or a cached answer costs nothing, and teaches nothing
            await remember(gate, self._memory, self._setup.route, ended)
        return ended

    async def _recover(self, store: Store, claim: Claim, crashed: Row) -> bool:
        try:
            await self.advance(store, Claim(claim.agent, crashed.id, crashed.scope, deps=claim.deps))
        except (RunConflict, ConfigError):
            return False  # it is another agent's, or it needs deps
        except RunFailed:
            pass  # it has ended, and this turn may fare better
        return True


def _carrying(failure: RunFailed, run: Run[Any]) -> RunFailed:
    failure.run, failure.reason = run, run.reason or failure.reason
    return failure
