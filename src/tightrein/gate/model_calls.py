"""A model call's way through the gate: as many attempts as it takes, and the waits between them."""

import asyncio
import logging

from ..errors import ProviderError
from .gate import Gate
from .model_attempt import ModelCall, send_once
from .record import Request
from .retries import backoff

_LONGEST_WAIT = 120

log = logging.getLogger("tightrein")


async def call_model(gate: Gate, step: str, call: ModelCall, *, hold_back: bool) -> Request | str:
    """Returns the request that was answered, or the name of the budget field that left no room for one."""
    if gate.stand_in and (answer := await gate.stand_in.reply(gate, step, call, hold_back)):
        return answer
    tries = 0
    while isinstance(error := await send_once(gate, step, call, hold_back=hold_back), ProviderError):
        tries += 1
        if not error.transient or tries > call.retries or (error.retry_after or 0) > _LONGEST_WAIT:
            raise error
        wait = (error.retry_after or 0) + backoff(tries, 0.5)
        log.warning("%s Trying again in %.1f s.", error, wait)
        if error.status == 429:
            await gate.off_the_clock("rate limit", asyncio.sleep(wait))
        else:
            await gate.within(None, asyncio.sleep(wait))
    return error
