"""A model call's way through the gate: as many attempts as it takes, and the waits before and between them."""

import asyncio
import logging
import time
from typing import Protocol

from ..errors import ProviderError
from .gate import Gate
from .model_attempt import ModelCall, fit, send_once
from .rates import Line, Rate, line_for
from .record import Request
from .retries import backoff

_LONGEST_WAIT = 120
_WAIT_WITH_A_SPARE = 1.0

log = logging.getLogger("tightrein")


class RatedCall(ModelCall, Protocol):
    rate: Rate
    bucket: str
    spare: bool  # whether another provider could take it

    @property
    def tokens(self) -> int:
        """An estimate of its input."""


async def call_model(gate: Gate, step: str, call: RatedCall, *, hold_back: bool) -> Request | str:
    """Returns the request that was answered, or the name of the budget field that left no room for one."""
    if gate.stand_in and (answer := await gate.stand_in.reply(gate, step, call, hold_back)):
        return answer
    line, came = line_for(gate.store, call.bucket), time.time()
    longest = min(call.rate._seconds, _WAIT_WITH_A_SPARE) if call.spare else call.rate._seconds
    until, tries, refusals, refusal = came + longest, 0, 0, None
    while True:
        if (line.paced or call.rate._limits) and fit(gate, call, hold_back=hold_back)[0].cap:
            tokens = max(call.tokens + min(round(line.excess), call.cap), 1)
            if not (grant := await line.wait(gate, call.rate, tokens, came, until)):
                raise _gave_up(call, longest, refusal)
            sent, counted = grant.at, grant.paced
            error = await _send_counted(gate, step, call, hold_back, line, tokens)
        else:
            line.look(gate.store)
            sent, counted = time.time(), False
            error = await send_once(gate, step, call, hold_back=hold_back)
        if not isinstance(error, ProviderError):
            return error
        if error.status == 429 and error.transient:
            refusal, refusals, wait = error, refusals + 1, error.retry_after or 0
            await line.slow(gate, error, sent, counted, refusals)
            if call.spare:
                raise error
            if time.time() + wait > until:
                raise _gave_up(call, longest, error)
            if wait:
                await gate.off_the_clock("rate limit", asyncio.sleep(wait))
            continue
        tries += 1
        if not error.transient or tries > call.retries or (error.retry_after or 0) > _LONGEST_WAIT:
            raise error
        wait = (error.retry_after or 0) + backoff(tries, 0.5)
        log.warning("%s Trying again in %.1f s.", error, wait)
        await gate.within(None, asyncio.sleep(wait))
        until += time.time() - sent  # that was no wait for a rate limit


async def _send_counted(
    gate: Gate, step: str, call: RatedCall, hold_back: bool, line: Line, taken: int
) -> Request | ProviderError | str:
    """`send_once`, after which the tokens that were `taken` are put right by the usage."""
    outcome = await send_once(gate, step, call, hold_back=hold_back)
    if limit := call.rate._limits.get("tokens"):
        usage = None if isinstance(outcome, str) else gate.record.requests[step][-1].charge.usage
        if not (usage and usage.estimated):
            used = min(usage.total_tokens, 10**9) if usage else 0
            line.excess += (used - call.tokens - line.excess) / 10 if used else 0
            await line.correct(gate, limit, used - taken)
    return outcome


def _gave_up(call: RatedCall, longest: float, refusal: ProviderError | None) -> ProviderError:
    error = ProviderError(
        f'The rate limit of "{call.name}" leaves no room for this call within {longest:g} s. '
        f"Resume the run later, or allow longer with Model(..., rate=Rate(wait=)). {refusal or ''}".strip(),
        status=refusal.status if refusal else None,
        transient=True,
        retry_after=refusal.retry_after if refusal else None,
    )
    error.reason = "rate"
    return error
