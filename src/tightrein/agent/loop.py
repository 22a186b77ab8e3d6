"""The agent loop. A resumed run goes through it from the top, and the gate answers from the journal."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from ..gate.frames import Starved
from ..gate.gate import Gate
from ..gate.record import Request
from ..gate.run import Run
from ..journal.entries import RULE, Ended, Restarted, Told, ToolResult
from ..models.routing import Role
from .asides import prepare
from .asking import Asker
from .calls import call_tools, ended_by, seen
from .conversation import Conversation
from .loops import Loops
from .reader import Shelf, shelf
from .sessions import record_of
from .setup import Setup
from .streaming import Feed
from .task_state import restart_note
from .wrap_up import wrap_up

_CUT = "Your reply was cut off by the output cap. Give it again, whole and shorter."
_EMPTY = "Your reply was empty. Call a tool or give your answer."

log = logging.getLogger("tightrein")


class Loop:
    def __init__(self, gate: Gate, setup: Setup, past: Sequence[Run[Any]], feed: Feed | None) -> None:
        self._gate, self._record, self._setup = gate, gate.record, setup
        self._conversation = Conversation(gate, past, setup.openings(gate.said[0]))
        self._asker = Asker(gate, setup, self._conversation, feed)
        self._loops = Loops()

    async def run(self) -> Ended:
        try:
            return await self._steps()
        except Starved as starved:
            return await self._stop(str(self._record.answered + 1), starved.reason)
        finally:
            self._asker.policy.close()

    async def _steps(self) -> Ended:
        record, refused = self._record, False
        role: Role = "plan" if self._setup.toolbox.tools else self._setup.role
        for turn in count(1):
            step = str(turn)
            request = record.answer(step) or await self._asker.ask(step, role)
            if isinstance(request, str):
                return await self._stop(step, request)
            assert request.result and request.result.reply
            reply, ruled, told = request.result.reply, request.intent.model == RULE, record.told.get(step)
            resumed, choice = step in record.stops, self._asker.choice(step, role)
            results: list[ToolResult] | None = []
            alarm, note, answer, invalid = None, "", None, ""
            if reply.calls:
                toolbox = self._setup.rule_tools if ruled else self._setup.tools(self._conversation.has_handles)
                if self._conversation.has_handles:
                    shelf.set(
                        Shelf(
                            partial(record_of, self._gate),
                            self._asker.policy.excerpt_bytes(choice.model, len(reply.calls)),
                        )
                    )
                if (results := await call_tools(self._gate, toolbox, step, reply)) is None:
                    return Ended("waiting")
                if ended := ended_by(results):
                    return ended
                alarm = self._loops.see(seen(record, toolbox, reply, results))
                invalid = next((r.text for r in results if r.outcome == "error" and not record.calls[r.step].call), "")
                answer = results[0].text if ruled and results[0].outcome == "ok" else None
            elif reply.cut and not resumed and not (told or (choice.escalates and not request.intent.limit)):
                reason = request.intent.limit or "length"
                begun = record.partial_answer()
                return Ended("stopped", reason, begun) if begun else await self._stop(str(turn + 1), reason)
            elif note := _CUT if reply.cut else reply.flaw or ("" if reply.text.strip() else _EMPTY):
                alarm = self._loops.see_unusable()
            else:
                answer = reply.text.strip()
            if answer is not None:
                verdict = told.note if told else await self._setup.checks.answer(self._gate, answer, choice.checks)
                if isinstance(verdict, Ended):
                    return verdict
                if refused and not (told or resumed or choice.escalates):  # it has been asked once more already
                    return Ended("stopped", "output", answer)
                note = verdict
            note = note or (alarm.note if alarm else "")
            if not told and str(turn + 1) not in record.requests:
                if alarm:
                    log.warning("Run %r: %s", self._gate.row.id, alarm.note)
                told = self._tell(request, role, results or [], note, note or invalid, bool(alarm or answer))
            self._conversation.add(step)
            refused |= answer is not None and not (ruled or (told and told.escalated))
            role = "plan" if alarm and reply.calls else self._setup.role
            if record.restarted and record.restarted.step == step:
                self._loops = Loops()
            elif alarm and alarm.stop and not resumed and not record.answer(str(turn + 1)):
                return await self._stop(str(turn + 1), "loop")
        raise AssertionError

    def _tell(
        self, request: Request, role: Role, results: list[ToolResult], note: str, failure: str, drifted: bool
    ) -> Told | None:
        """Records what the model is told besides its results, and where the route goes after a failure."""
        step, asker = request.intent.step, self._asker
        choice = asker.choice(step, role)
        limit = asker.policy.excerpt_bytes(choice.model, len(results))
        cut = any(len((result.kept or result.text).encode()) > limit for result in results)
        told = Told(step, note, limit * cut, failure[:300] * choice.escalates)
        if told.escalated and not results:
            asker.steering.wasted(choice, request, told.escalated)
        if not (told.note or told.excerpt or told.escalated):
            return None
        self._gate.append(told)
        if drifted and choice.restarts and not choice.escalates:
            self._gate.append(Restarted(step, restart_note(self._conversation.turn, int(step), note)))
            asker.policy.restart()
        return told

    async def _stop(self, step: str, reason: str) -> Ended:
        if self._gate.starved_by(reason):  # what is left is for the root's own last call
            return Ended("stopped", reason)
        model = self._asker.steering.choose("act").model
        await prepare(self._gate, model)
        text = await wrap_up(self._gate, f"{step}w", model, self._setup.instructions, self._conversation, reason)
        self._gate.bound_by = None
        return Ended("stopped", reason, text)
