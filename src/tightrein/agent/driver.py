"""Takes a run from its claim to its end, whatever ends it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import ConfigError, JournalError, RunConflict, RunFailed, SessionBusy
from ..gate.budget import Budget
from ..gate.claims import Claim, own
from ..gate.frames import Frame, current
from ..gate.gate import Gate, Halt
from ..gate.rates import Rate, wait_to_start
from ..gate.run import Run
from ..journal.entries import Ended
from ..journal.store import Row, Store
from ..masking import describe
from .sessions import earlier_turns
from .streaming import Emit, Feed

log = logging.getLogger("tightrein")
_driving: set[asyncio.Task[Any]] = set()  # an event loop holds its tasks only weakly


@dataclass(frozen=True)
class Driver:
    """`work` takes the opened gate and the session's earlier turns. `parse` gives an output from its JSON."""

    work: Callable[[Gate, list[Run[Any]], Feed | None], Awaitable[Ended]]
    budget: Budget
    parse: Callable[[str], object] | None
    held: frozenset[str] = frozenset()
    guarded: bool = False
    is_workflow: bool = False
    rate: Rate | None = None

    def typed(self, run: Run[Any]) -> Run[Any]:
        run._parse = self.parse
        return run

    async def advance(self, store: Store, claim: Claim, emit: Emit | None = None) -> Run[Any]:
        feed = Feed(emit, self.held) if emit else None
        run = self.typed(await self._advance(store, claim, feed))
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
            gate.checks_text = "text" in self.held
            gate.on_commit = feed.committed if feed else gate.parent.on_commit if gate.parent else None
            # The run has a task of its own, so that cancelling the caller cannot land inside a write.
            task = asyncio.create_task(self._drive(gate, claim, was, feed))
            _driving.add(task)
            task.add_done_callback(_driving.discard)
            try:
                run = await asyncio.shield(task)
            except asyncio.CancelledError:
                gate.interrupt("interrupted")
                await asyncio.wait([task])
                task.exception()
                raise
            if not gate.lease.lost:
                return run
            if gate.parent:  # only its root's new owner can have taken it
                raise Halt("lost")
            claim = replace(claim, budget=None)

    async def _drive(self, gate: Gate, claim: Claim, was: Row | None, feed: Feed | None) -> Run[Any]:
        store, failure = gate.store, None
        # So that an agent which a guard or a validator runs is a child too.
        current.set(frame := Frame(gate, "checks/", "a check of the run", reentrant=False))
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
            finally:
                frame.close()
                await gate.settle()
            if failure and (spent := frame.starved or ("time" if frame.ending and gate.halted == "time" else "")):
                failure, ended = None, Ended("stopped", spent, "The budget ran out before a check could finish.")
            run = await gate.close(ended)
        except JournalError:
            for write in gate.uncommitted:
                log.error("Run %r may not have recorded that step %s gave: %.500s", claim.id, write.step, write.text)
            raise
        finally:
            gate.leave()
        if failure and run.status == "failed":
            raise _carrying(failure, run)
        return run

    async def _work(self, gate: Gate, claim: Claim, feed: Feed | None) -> Ended:
        recover = partial(self._recover, gate.store, claim)
        turns = await earlier_turns(gate, recover, guarded=self.guarded) if gate.row.session else []
        if gate.parent:
            gate.said = gate.parent.said  # its own input may be a model's words
        if self.rate and not (gate.record.opened or gate.stand_in):
            await wait_to_start(gate, self.rate)
        budget = self.budget
        for nearer in (gate.record.budget, claim.budget):
            budget = nearer.over(budget) if nearer else budget
        gate.open(budget, is_workflow=self.is_workflow)
        return await self.work(gate, turns, feed)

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
