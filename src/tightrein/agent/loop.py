"""The agent loop. A resumed run goes through it from the top, and the gate answers from the journal."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from itertools import count, groupby
from typing import cast

from ..gate.gate import Gate
from ..gate.model_calls import call_model, fit
from ..gate.record import Request
from ..gate.tool_calls import ToolEffect, ask_ahead, call_tool
from ..journal.entries import Ended, ModelResult, Told, ToolResult
from ..messages import Message, Reply
from ..models.prompt import Opening, Prompt
from ..tools.toolbox import Toolbox
from .checks import Checks
from .history import EXCERPT_BYTES, after_reply, task
from .loops import Loops, Seen
from .streaming import Feed
from .wrap_up import wrap_up

_SMALLEST_EXCERPT = 512
_CUT = "Your reply was cut off by the output cap. Give it again, whole and shorter."
_EMPTY = "Your reply was empty. Call a tool or give your answer."

log = logging.getLogger("tightrein")


class Loop:
    def __init__(
        self, gate: Gate, opening: Opening, instructions: str, toolbox: Toolbox, checks: Checks, feed: Feed | None
    ) -> None:
        self._gate, self._record, self._toolbox, self._checks = gate, gate.record, toolbox, checks
        self._model, self._instructions = opening.model, instructions
        self._past: Sequence[Message | ModelResult] = ()
        self._prompt = Prompt(opening)
        self._prompt.on_delta = feed.delta if feed else None
        self._loops = Loops()
        self._hold_back = bool(toolbox.tools)  # without tools, every call is already the last one

    async def run(self, past: Sequence[Message | ModelResult]) -> Ended:
        self._past, refused = past, False
        self._extend([*past, task(self._record)])
        for turn in count(1):
            step = str(turn)
            request = self._record.answer(step) or await self._ask(step)
            if isinstance(request, str):
                return await self._stop(step, request)
            assert request.result and request.result.reply
            reply = request.result.reply
            self._extend([request.result, reply])
            resumed = step in self._record.stops
            if reply.calls:
                results = await self._call_tools(step, reply)
                if results is None:
                    return Ended("waiting")
                if ended := _ended_by(results):
                    return ended
                alarm, note = self._loops.see(self._seen(reply, results)), ""
            elif reply.cut and not resumed:
                reason = request.intent.limit or "length"
                partial = self._record.partial_answer()
                return Ended("stopped", reason, partial) if partial else await self._stop(str(turn + 1), reason)
            elif note := _CUT if reply.cut else reply.flaw or ("" if reply.text.strip() else _EMPTY):
                results, alarm = [], self._loops.see_unusable()
            else:
                told = self._record.told.get(step)
                verdict = told.note if told else await self._checks.answer(self._gate, reply.text.strip())
                if isinstance(verdict, Ended):
                    return verdict
                if refused and not told and not resumed:  # it has been asked once more already
                    return Ended("stopped", "output", reply.text.strip())
                results, alarm, note, refused = [], None, verdict, True
            if alarm and not note and step not in self._record.told:
                log.warning("Run %r: %s", self._gate.row.id, alarm.note)
            self._tell(step, reply, results, note or (alarm.note if alarm else ""))
            if alarm and alarm.stop and not resumed and not self._record.answer(str(turn + 1)):
                return await self._stop(str(turn + 1), "loop")
        raise AssertionError

    async def _ask(self, step: str) -> Request | str:
        gate = self._gate
        if self._record.answered + self._hold_back >= gate.limits.steps:
            return "steps"
        await self._prepare()
        return await call_model(gate, step, self._prompt, hold_back=self._hold_back)

    async def _prepare(self) -> None:
        self._gate.check()
        if loading := self._model.transport.prepare():
            await self._gate.off_the_clock("loading the model", loading)

    async def _stop(self, step: str, reason: str) -> Ended:
        await self._prepare()
        text = await wrap_up(self._gate, f"{step}w", self._model, self._instructions, self._past, reason)
        return Ended("stopped", reason, text)

    async def _call_tools(self, step: str, reply: Reply) -> list[ToolResult] | None:
        """Makes a reply's calls in order, neighbouring reads together. None means that one waits for a person."""
        gate, calls = self._gate, []
        for position, call in enumerate(reply.calls, 1):
            key = f"{step}.{position}"
            state = self._record.calls.get(key)
            calls.append(
                (key, "" if state and state.result else self._toolbox.bind(call, state.call if state else None))
            )
        results: list[ToolResult] = []
        while waiting := calls[len(results) :]:
            together = next((n for n, (_, effect) in enumerate(waiting) if not _is_read(effect)), len(waiting))
            if together > 1:
                done = await _all(asyncio.create_task(call_tool(gate, *call)) for call in waiting[:together])
            else:
                done = [await call_tool(gate, *waiting[0])]
            if None in done:
                for key, effect in waiting[len(done) :]:
                    if not isinstance(effect, str):
                        await ask_ahead(gate, key, effect)
                return None
            results += filter(None, done)
        return results

    def _seen(self, reply: Reply, results: list[ToolResult]) -> list[Seen]:
        seen = []
        for call, result in zip(reply.calls, results, strict=True):
            declared, made = (
                self._toolbox.tools.get(call.name),
                self._record.calls[result.repeat_of or result.step].call,
            )
            what = None if declared and declared.repeat else (made.identity if made else call.arguments, result.text)
            seen.append(Seen(call.name, what, result.outcome in ("error", "failed")))
        return seen

    def _tell(self, step: str, reply: Reply, results: list[ToolResult], note: str) -> None:
        """Adds the results and the note to the prompt, with results cut to what the window and the budget can take."""
        record, prompt = self._record, self._prompt
        if step in record.told or str(int(step) + 1) in record.requests:
            return prompt.extend(after_reply(record, step, reply, record.told.get(step)))
        longest = max((len(result.text.encode()) for result in results), default=0)
        share = (self._model.known_window or 10**9) // 2 // max(len(results), 1)
        limit = min(EXCERPT_BYTES, max(share, _SMALLEST_EXCERPT), longest)
        mark = prompt.mark()
        while True:
            told = Told(step, note, limit if limit < longest else 0)
            prompt.extend(after_reply(record, step, reply, told))
            if longest <= _SMALLEST_EXCERPT or fit(self._gate, prompt, hold_back=True)[0].cap:
                break
            prompt.rewind(mark)
            if limit <= _SMALLEST_EXCERPT:
                # The run stops whatever is cut, so its wrap-up, and a resume with more budget, get the results whole.
                told = Told(step, note)
                prompt.extend(after_reply(record, step, reply, told))
                break
            limit = max(limit * 2 // 3, _SMALLEST_EXCERPT)
        if told.note or told.excerpt:
            self._gate.append(told)
        return None

    def _extend(self, items: Iterable[Message | ModelResult]) -> None:
        for counts, group in groupby(items, lambda item: isinstance(item, ModelResult)):
            if counts:
                result = cast(ModelResult, next(group))
                self._prompt.counted(result.digest, result.usage)
            else:
                self._prompt.extend(cast(list[Message], list(group)))  # together, since a wire may merge results


def _is_read(effect: ToolEffect | str) -> bool:
    return isinstance(effect, str) or effect.call.effect == "read"


async def _all(started: Iterable[asyncio.Task[ToolResult | None]]) -> list[ToolResult | None]:
    """Lets every read record its own end before an error from one of them is raised."""
    tasks = list(started)
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def _ended_by(results: list[ToolResult]) -> Ended | None:
    final = [result for result in results if result.ends]
    if not final:
        return None
    text = "\n".join(dict.fromkeys(result.text for result in final)).strip()
    handed = next((result for result in final if result.ends == "handed_off"), None)
    return Ended("handed_off", handed.text or "no reason given", text) if handed else Ended("done", text=text)
