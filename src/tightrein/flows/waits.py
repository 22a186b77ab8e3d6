"""Steps that wait: for a person's answer, or for a time. A parked run holds no task, thread or connection."""

import asyncio
import time
from collections.abc import Coroutine
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, overload

from msgspec.structs import replace

from ..durations import Duration, seconds
from ..gate.frames import refuse_if_barred
from ..gate.stand_in import decide
from ..journal.entries import Asked, Invocation, ToolResult
from ..jsontext import to_text
from ..tools.identity import checksum
from .steps import frame_for, noting
from .values import codec

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

_LONGEST_IN_PROCESS = 5.0  # seconds


@overload
def ask(question: str) -> Coroutine[Any, Any, str]: ...
@overload
def ask(question: str, output: "TypeForm[T]") -> Coroutine[Any, Any, T]: ...
def ask(question: str, output: Any = str) -> Coroutine[Any, Any, Any]:
    """Parks the run until a person answers: `pending.answer(value)`, or `tightrein answer`. Await it."""
    return noting(_ask, "ask()", question, output)


def sleep(until: Duration | datetime) -> Coroutine[Any, Any, None]:
    """Waits for a time such as "3d", or until a moment. Beyond 5 s the run parks, until it is resumed when due."""
    return noting(_sleep, "sleep()", until)


async def _ask(question: str, output: Any) -> Any:
    frame, typed, question, note = frame_for("ask()"), codec(output, "The output of ask()"), to_text(question), ""
    gate = frame.gate

    async def work(key: str, call: Invocation) -> ToolResult | None:
        gate.check()
        if key not in gate.record.calls:
            refuse_if_barred(gate)
            gate.append(Asked(key, 0, call, note))
        await decide(gate, key)
        if decided := gate.record.calls[key].decided.get(0):
            gate.append(ToolResult(key, decided.text))
        return gate.record.calls[key].result

    call = Invocation("ask", {"question": question, "schema": typed.schema}, checksum("ask", question), "question", 0)
    while True:
        try:
            return typed.load((await frame.take(call, work)).text)
        except ValueError as error:  # by a validator that a schema cannot express
            note = f"The last answer was refused: {error}"


async def _sleep(until: Duration | datetime) -> None:
    frame = frame_for("sleep()")
    gate = frame.gate
    due = (
        until.timestamp() if isinstance(until, datetime) else time.time() + (seconds(until, "sleep: ") if until else 0)
    )

    async def work(key: str, call: Invocation) -> ToolResult | None:
        gate.check()
        if key not in gate.record.calls:
            gate.append(Asked(key, 0, replace(call, arguments={"until": due})))
        asked = (state := gate.record.calls[key]).asked[0]
        await decide(gate, key)
        if gate.stand_in and not state.decided:
            return None
        if not state.decided and (end := asked.call.arguments["until"]) > time.time():
            if end - asked.at > _LONGEST_IN_PROCESS + 0.01:
                return None
            await gate.within(None, asyncio.sleep(end - time.time()))
        gate.append(result := ToolResult(key, ""))
        return result

    # Its length is no part of its key: one that is worked out from the clock must not begin again at each resume.
    await frame.take(Invocation("sleep", {}, checksum("sleep", None), "timer", 0), work)
