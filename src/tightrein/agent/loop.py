"""The agent loop. A resumed run goes through it from the top, and the gate answers from the journal."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from ..gate.frames import Starved
from ..gate.gate import Gate
from ..gate.record import Request
from ..gate.run import Run
from ..journal.entries import RULE, Ended, Restarted, Told, ToolResult
from ..messages import Reply
from ..models.routing import Choice, Role
from .asking import Asker
from .calls import call_tools, ended_by, seen
from .conversation import Conversation
from .history import Turn
from .loops import Alarm, Loops
from .reader import Shelf, shelf
from .sessions import record_of
from .setup import Setup
from .streaming import Feed
from .task_state import restart_note
from .wrap_up import wrap_up

_CUT = "Your reply was cut off by the output cap. Give it again, whole and shorter."
_EMPTY = "Your reply was empty. Call a tool or give your answer."

log = logging.getLogger("tightrein")


@dataclass(slots=True)
class _Step:
    """A reply, and what came of it."""

    key: str
    request: Request
    reply: Reply
    choice: Choice
    ruled: bool
    results: Sequence[ToolResult] = ()
    answer: str | None = None  # the text that the run would end with
    note: str = ""  # what is wrong with the reply, in words for the model
    alarm: Alarm | None = None

    @property
    def next(self) -> str:
        return str(int(self.key) + 1)


class Loop:
    def __init__(self, gate: Gate, setup: Setup, past: Sequence[Run[Any]], feed: Feed | None) -> None:
        self._gate, self._record, self._setup = gate, gate.record, setup
        self._conversation = Conversation(Turn(gate.row, gate.record), past, setup.openings(gate.said[0]))
        self._asker = Asker(gate, setup, self._conversation, feed)
        self._loops = Loops()
        self._role: Role = "plan" if setup.toolbox.tools else setup.role
        self._refused = False  # an answer was, so the next wrong one ends the run

    async def run(self) -> Ended:
        try:
            return await self._steps()
        except Starved as starved:
            return await self._stop(str(self._record.answered + 1), starved.reason)
        finally:
            self._asker.policy.close()

    async def _steps(self) -> Ended:
        record, asker = self._record, self._asker
        for key in map(str, count(1)):
            request = record.answer(key) or await asker.ask(key, self._role)
            if isinstance(request, str):
                return await self._stop(key, request)
            assert request.result and request.result.reply
            choice = asker.choice(request, self._role)
            step = _Step(key, request, request.result.reply, choice, ruled=request.intent.model == RULE)
            ended = await (self._act(step) if step.reply.calls else self._read(step))
            if not ended and step.answer is not None:
                ended = await self._check(step, step.answer)
            if ended:
                return ended
            if key not in record.told and step.next not in record.requests:
                self._tell(step)
            if not self._goes_on(step):
                return await self._stop(step.next, "loop")
        raise AssertionError

    async def _act(self, step: _Step) -> Ended | None:
        """Makes a reply's calls."""
        gate, reply, has_handles = self._gate, step.reply, self._conversation.has_handles
        toolbox = self._setup.rule_tools if step.ruled else self._setup.tools(has_handles)
        if has_handles:
            limit = self._asker.policy.excerpt_bytes(step.choice.model, len(reply.calls))
            shelf.set(Shelf(partial(record_of, gate), limit))
        if (results := await call_tools(gate, toolbox, step.key, reply)) is None:
            return Ended("waiting")
        if ended := ended_by(results):
            return ended
        step.results, step.alarm = results, self._loops.see(seen(self._record, toolbox, reply, results))
        if step.ruled and results[0].outcome == "ok":
            step.answer = results[0].text
        return None

    async def _read(self, step: _Step) -> Ended | None:
        """Takes a reply without calls as an answer, unless it is cut or unusable."""
        record, reply, limit = self._record, step.reply, step.request.intent.limit
        passed = step.key in record.stops or step.key in record.told  # an earlier owner has been here
        if reply.cut and not passed and (limit or not step.choice.escalates):
            reason, begun = limit or "length", record.partial_answer()
            return Ended("stopped", reason, begun) if begun else await self._stop(step.next, reason)
        step.note = _CUT if reply.cut else reply.flaw or ("" if reply.text.strip() else _EMPTY)
        if step.note:
            step.alarm = self._loops.see_unusable()
        else:
            step.answer = reply.text.strip()
        return None

    async def _check(self, step: _Step, answer: str) -> Ended | None:
        """Ends the run with an answer that passes, or with one that fails when there is nothing else to try."""
        if told := self._record.told.get(step.key):
            step.note = told.note
            return None
        verdict = await self._setup.checks.answer(self._gate, answer, step.choice.checks)
        if isinstance(verdict, Ended):
            return verdict
        if self._refused and not (step.key in self._record.stops or step.choice.escalates or step.choice.restarts):
            return Ended("stopped", "output", answer)
        step.note = verdict
        return None

    def _tell(self, step: _Step) -> None:
        """Records what the model is told besides its results, and where the route goes after a failure."""
        gate, policy, choice, alarm = self._gate, self._asker.policy, step.choice, step.alarm
        if alarm:
            log.warning("Run %r: %s", gate.row.id, alarm.note)
        note = step.note or (alarm.note if alarm else "")
        restarts = choice.restarts and (alarm is not None or step.answer is not None)
        escalated = self._failure(step, note) if choice.escalates and not restarts else ""
        if step.ruled:
            self._asker.steering.wasted(step.request, "a model had to answer after all")
        limit = policy.excerpt_bytes(choice.model, len(step.results))
        cut = any(len((result.kept or result.text).encode()) > limit for result in step.results)
        if note or cut or escalated:
            gate.append(Told(step.key, note, limit * cut, escalated))
        if restarts:
            gate.append(Restarted(step.key, restart_note(self._conversation.turn, int(step.key), note)))
            policy.restart()

    def _failure(self, step: _Step, note: str) -> str:
        """Why a cascade must go on to its next model, or "". A reply that did nothing is recorded as wasted."""
        invalid = [each.text for each in step.results if each.outcome == "error" and not self._made(each)]
        why = (note or next(iter(invalid), ""))[:300]
        if why and len(invalid) == len(step.results):
            self._asker.steering.wasted(step.request, why)
        return why

    def _made(self, result: ToolResult) -> bool:
        return self._record.calls[result.step].call is not None

    def _goes_on(self, step: _Step) -> bool:
        """Takes the step into the conversation, and says whether another may follow."""
        record, alarm = self._record, step.alarm
        self._conversation.add(step.key)
        if step.ruled:
            return True
        told = record.told.get(step.key)
        escalated = bool(told and told.escalated)
        self._refused = not escalated and (self._refused or step.answer is not None)
        self._role = "plan" if alarm and step.results else self._setup.role
        if escalated or (record.restarted and record.restarted.step == step.key):
            self._loops = Loops()  # the next model does not answer for this one's repeats
            return True
        return not (alarm and alarm.stop) or step.key in record.stops or bool(record.answer(step.next))

    async def _stop(self, key: str, reason: str) -> Ended:
        # What is left is for the root's own last call, or, under a cap, for other runs.
        if reason == "cap" or self._gate.starved_by(reason):
            return Ended("stopped", reason)
        steering, instructions = self._asker.steering, self._setup.instructions
        text = await wrap_up(self._gate, f"{key}w", steering, instructions, self._conversation, reason)
        self._gate.bound_by = None
        return Ended("stopped", reason, text)
