"""The tool calls of one reply."""

import asyncio
from collections.abc import Iterable

from ..gate.effects import ToolEffect
from ..gate.gate import Gate
from ..gate.record import Record
from ..gate.tool_calls import ask_ahead, call_tool
from ..journal.entries import Ended, ToolResult
from ..messages import Reply
from ..tools.toolbox import Toolbox
from .loops import Seen
from .masks import copies_a_stub

_STUB = "Not run: the arguments hold a [hidden, ...] note, which only stands for earlier text. Write out the real text."


async def call_tools(gate: Gate, toolbox: Toolbox, step: str, reply: Reply) -> list[ToolResult] | None:
    """Makes the calls in order, neighbouring reads together. None means that one waits for a person."""
    calls: list[tuple[str, ToolEffect | str]] = []
    for position, call in enumerate(reply.calls, 1):
        key = f"{step}.{position}"
        state = gate.record.calls.get(key)
        if state and state.result:
            calls.append((key, ""))
        elif copies_a_stub(call, toolbox.tools):
            calls.append((key, _STUB))
        else:
            calls.append((key, toolbox.bind(call, state.call if state else None)))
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


def seen(record: Record, toolbox: Toolbox, reply: Reply, results: list[ToolResult]) -> list[Seen]:
    """The calls as loop detection takes them."""
    calls = []
    for call, result in zip(reply.calls, results, strict=True):
        declared, made = (
            toolbox.tools.get(call.name),
            record.calls.get(result.repeat_of, record.calls[result.step]).call,
        )
        what = None if declared and declared.repeat else (made.identity if made else call.arguments, result.text)
        calls.append(Seen(call.name, what, result.outcome in ("error", "failed")))
    return calls


def ended_by(results: list[ToolResult]) -> Ended | None:
    final = [result for result in results if result.ends]
    if not final:
        return None
    text = "\n".join(dict.fromkeys(result.text for result in final)).strip()
    handed = next((result for result in final if result.ends == "handed_off"), None)
    return Ended("handed_off", handed.text or "no reason given", text) if handed else Ended("done", text=text)


def _is_read(effect: ToolEffect | str) -> bool:
    return isinstance(effect, str) or effect.call.effect == "read"


async def _all(started: Iterable[asyncio.Task[ToolResult | None]]) -> list[ToolResult | None]:
    """Lets every read record its own end before an error from one of them is raised."""
    tasks = list(started)
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
