"""Model calls that keep house for a run, such as a summary. They spend its money and tokens, but not its steps."""

import contextlib
import logging
from functools import partial
from typing import Any

from ..errors import ContextOverflow, ProviderError
from ..gate.gate import Gate
from ..gate.record import Record
from ..jsontext import read
from ..messages import Reply
from ..models.model import Model
from ..models.prompt import Opening, Prompt
from .steering import Steering

log = logging.getLogger("tightrein")


async def needed_aside(
    gate: Gate, step: str, via: Steering, instructions: str, text: str, cap: int, schema: dict[str, Any] | None = None
) -> Reply | str:
    """The reply, recorded or new, or the name of the budget field that left no room for one."""

    async def prompt_for(model: Model) -> Prompt:
        await prepare(gate, model)
        prompt = Prompt.alone(Opening(model, instructions, (), text, schema), text)
        prompt.most = cap
        return prompt

    if reply := recorded(gate.record, step):
        return reply
    answer = await via.call(step, "summarise", prompt_for, hold_back=True, flaw=partial(_flaw, schema))
    return answer if isinstance(answer, str) else recorded(gate.record, step) or answer.intent.limit


def recorded(record: Record, step: str) -> Reply | None:
    """A reply that the budget cut short is none: with more budget, it is asked for again."""
    request = record.answer(step)
    reply = request and request.result and request.result.reply
    return reply if request and reply and not (reply.cut and request.intent.limit) else None


async def aside(
    gate: Gate, step: str, via: Steering, instructions: str, text: str, cap: int, schema: dict[str, Any] | None = None
) -> Reply | None:
    """One that the run can do without: None if the budget has no room or the provider fails. Raises on an overflow."""
    try:
        reply = await needed_aside(gate, step, via, instructions, text, cap, schema)
    except ContextOverflow:
        raise
    except ProviderError as error:
        log.warning("Run %r goes on without step %s. %s", gate.row.id, step, error)
        return None
    return None if isinstance(reply, str) else reply


def _flaw(schema: dict[str, Any] | None, reply: Reply) -> str:
    """Why a cascade should pass this call to its next model, or ""."""
    if reply.cut or not reply.text.strip():
        return "the reply was cut off or empty"
    with contextlib.suppress(ValueError):
        if schema is None or isinstance(read(reply.text), dict):
            return ""
    return "the reply was not a JSON object"


async def prepare(gate: Gate, model: Model) -> None:
    gate.check()
    if not (gate.stand_in and gate.stand_in.offline) and (loading := model.transport.prepare()):
        await gate.off_the_clock("loading the model", loading)
