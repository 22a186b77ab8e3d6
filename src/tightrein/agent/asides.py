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


async def aside(
    gate: Gate, step: str, model: Model, instructions: str, text: str, cap: int, schema: dict[str, Any] | None = None
) -> Reply | None:
    """The reply, recorded or new, or None if the budget has no room or the provider fails. Raises on an overflow."""
    request = gate.record.answer(step)
    if not request:
        await prepare(gate, model)
        prompt = Prompt(Opening(model, instructions, (), text, schema), [User(text)])
        prompt.most = cap
        try:
            answer = await call_model(gate, step, prompt, hold_back=True)
        except ContextOverflow:
            raise
        except ProviderError as error:
            log.warning("Run %r goes on without step %s. %s", gate.row.id, step, error)
            return None
        request = None if isinstance(answer, str) else answer
    return request.result.reply if request and request.result else None


async def prepare(gate: Gate, model: Model) -> None:
    gate.check()
    if loading := model.transport.prepare():
        await gate.off_the_clock("loading the model", loading)
