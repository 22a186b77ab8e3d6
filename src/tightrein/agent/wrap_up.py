"""The last call of a stopped run: tools off, and its prompt trimmed until it fits what is left."""

import logging
from collections.abc import Iterator

from ..errors import ProviderError
from ..gate.budget import WRAP_UP_INPUT, WRAP_UP_OUTPUT
from ..gate.gate import Gate, Halt
from ..gate.model_attempt import fit
from ..models.model import Model
from ..models.prompt import Opening, Prompt
from .asides import prepare
from .conversation import Conversation
from .history import excerpt, lines, shortened
from .long_input import unfinished
from .steering import Steering

_NOTE = (
    "This run must stop now ({}), and tools are off. In the user's language, give the best answer that you can from "
    "the above, and say plainly what is not done."
)
_CAUSES = {"loop": "it is going round in circles", "length": "your output was too long"}
_SMALLEST = 300

log = logging.getLogger("tightrein")


async def wrap_up(
    gate: Gate, step: str, via: Steering, instructions: str, conversation: Conversation, reason: str
) -> str:
    """The model's best partial answer, or "" if there is no room for one."""
    if notes := unfinished(gate.record, reason):
        return notes
    request = gate.record.answer(step)
    if not request and gate.record.answered < gate.limits.steps:
        note = _NOTE.format(_CAUSES.get(reason) or f"its budget of {reason} is spent")

        async def prompt_for(model: Model) -> Prompt | None:
            await prepare(gate, model)
            prompts = _ever_shorter(model, instructions, conversation, note)
            return next((prompt for prompt in prompts if _fits(gate, model, prompt)), None)

        try:
            if not isinstance(answer := await via.call(step, "act", prompt_for, hold_back=False), str):
                request = answer
        except ProviderError as error:
            log.warning("The wrap-up failed, so the run lists what it did instead. %s", error)
        except Halt as halt:
            if halt.reason != "time":
                raise
    reply = request and request.result and request.result.reply
    return reply.text.strip() if reply and not reply.calls and not reply.flaw else ""


def _fits(gate: Gate, model: Model, prompt: Prompt) -> bool:
    # A long transcript must not crowd out the answer that it is sent for.
    wanted = min(prompt.cap, WRAP_UP_OUTPUT, prompt.input_bound * WRAP_UP_OUTPUT // WRAP_UP_INPUT)
    return fit(gate, prompt, hold_back=False)[0].cap >= max(wanted, 1) and prompt.input_bound < (
        model.known_window or 10**9
    )


def _ever_shorter(model: Model, instructions: str, conversation: Conversation, note: str) -> Iterator[Prompt]:
    """The conversation as a transcript in one message."""
    blocks, turn = conversation.blocks, conversation.turn
    start = next(index for index, block in enumerate(blocks) if block.turn is turn)
    newest = next((step for step in reversed(turn.record.requests) if step.isdigit() and turn.record.answer(step)), "")
    if newest and int(newest) > blocks[-1].step:  # the reply that stopped the run
        blocks = [*blocks, *filter(None, [turn.step(newest, turn.record.told.get(newest))])]
    earlier, (task, *work) = (
        list(lines(message for block in part for message in block.messages))
        for part in (blocks[:start], blocks[start:])
    )
    size = max(sum(len(text.encode()) for text in (*earlier, task, *work, instructions)) * 2, _SMALLEST)
    while size >= _SMALLEST:
        parts = [_shorten(earlier, size // 2), excerpt(task, size // 2), _shorten(work, size), note]
        opening = Opening(model, excerpt(instructions, size // 2), ())
        yield Prompt.alone(opening, "\n\n".join(filter(None, parts)))
        size = size * 3 // 4


def _shorten(texts: list[str], size: int) -> str:
    return excerpt("\n".join(shortened(texts, size)), size)
