"""Model calls that keep house for a run, such as a summary. They spend its money and tokens, but not its steps."""

import logging
from typing import Any

from ..errors import ContextOverflow, ProviderError
from ..gate.gate import Gate
from ..gate.model_calls import call_model
from ..messages import Reply, User
from ..models.model import Model
from ..models.prompt import Opening, Prompt

log = logging.getLogger("tightrein")


async def needed_aside(
    gate: Gate, step: str, model: Model, instructions: str, text: str, cap: int, schema: dict[str, Any] | None = None
) -> Reply | str:
    """The reply, recorded or new, or the name of the budget field that left no room for one."""
    request = gate.record.answer(step)
    if not request:
        await prepare(gate, model)
        prompt = Prompt(Opening(model, instructions, (), text, schema), [User(text)])
        prompt.most = cap
        if isinstance(answer := await call_model(gate, step, prompt, hold_back=True), str):
            return answer
        request = answer
    assert request.result and request.result.reply
    return request.result.reply


async def aside(
    gate: Gate, step: str, model: Model, instructions: str, text: str, cap: int, schema: dict[str, Any] | None = None
) -> Reply | None:
    """One that the run can do without: None if the budget has no room or the provider fails. Raises on an overflow."""
    try:
        reply = await needed_aside(gate, step, model, instructions, text, cap, schema)
    except ContextOverflow:
        raise
    except ProviderError as error:
        log.warning("Run %r goes on without step %s. %s", gate.row.id, step, error)
        return None
    return None if isinstance(reply, str) else reply


async def prepare(gate: Gate, model: Model) -> None:
    gate.check()
    if loading := model.transport.prepare():
        await gate.off_the_clock("loading the model", loading)
