"""One attempt at a model call: reserve its worst case, record that, send it, settle."""

import logging
import time
from functools import partial
from typing import Protocol

from ..errors import ProviderError, RunFailed
from ..journal.entries import ModelIntent, ModelResult
from ..messages import Reply
from ..money import Money, Price, Usage
from .budget import Fit
from .gate import Gate, Halt
from .record import Request
from .reservations import fit_all

log = logging.getLogger("tightrein")


class ModelCall(Protocol):
    """A request that is ready to send, but for its output cap."""

    name: str
    timeout: float
    retries: int
    role: str
    text: str  # its one message, where the run's entries do not add up to it
    without: tuple[str, ...]  # the optional fields that the last request left out

    @property
    def terms(self) -> tuple[str, str]:
        """The digest and the body of its row in the openings table."""

    @property
    def window(self) -> int: ...

    @property
    def streamed(self) -> bool: ...

    @property
    def digest(self) -> int: ...

    @property
    def input_bound(self) -> int:
        """The most input tokens that the request can be billed for."""

    @property
    def cap(self) -> int:
        """The output cap that the call would have if money were no object."""

    @property
    def reported_input(self) -> int | None:
        """The input tokens that the last request's stream had reported when it stopped."""

    def price(self, input_tokens: int, start: float, end: float) -> Price | None:
        """The dearest price that applies to a request of that size between those times."""

    async def send(self, cap: int) -> tuple[Reply, Usage | None]: ...


def fit(gate: Gate, call: ModelCall, *, hold_back: bool, settled: bool = True) -> tuple[Fit, Price | None]:
    """How the call fits once calls in flight have `settled`. `hold_back` keeps the wrap-up's share out of it."""
    now, bound = time.time(), call.input_bound
    price = call.price(bound, now, now + call.timeout)
    if price is None and any(each.limits.needs_price for each in gate.line):
        raise RunFailed(
            f'No price is known for "{call.name}", so a cost budget cannot hold. '
            "Pass Model(..., price=Price(input=..., output=...))."
        )
    return fit_all(gate, bound, call.cap, price, hold_back=hold_back, settled=settled), price


def _is_clear(gate: Gate, call: ModelCall, hold_back: bool) -> bool:
    """False while calls in flight are all that stands between this one and a higher cap."""
    now = fit(gate, call, hold_back=hold_back, settled=False)[0]
    return not now.limit or now.cap >= fit(gate, call, hold_back=hold_back)[0].cap


async def send_once(gate: Gate, step: str, call: ModelCall, *, hold_back: bool) -> Request | ProviderError | str:
    """The request that was answered, the provider's error, or the name of the budget field that left no room."""
    gate.check()
    while gate.flights.intents and not _is_clear(gate, call, hold_back):
        await gate.off_the_clock("a reservation", gate.flights.until(lambda: _is_clear(gate, call, hold_back)))
    (cap, limit), price = fit(gate, call, hold_back=hold_back, settled=False)
    if not cap:
        return limit
    opening, body = call.terms
    worst, text = _worst_case(call.input_bound, cap, price), call.text and _unless_recorded(gate, step, call.text)
    intent = ModelIntent(step, call.name, *worst, limit, opening, call.role, call.streamed, text, call.window)
    keep = None if opening in gate.openings else partial(gate.store.keep_opening, digest=opening, body=body)
    gate.append(intent)
    gate.flights.intents[gate] = intent
    try:
        await gate.commit(synced=True, beside=keep)
        gate.openings.add(opening)
        return await _send(gate, call, intent) or gate.record.requests[step][-1]
    finally:
        gate.flights.land(gate)


def _unless_recorded(gate: Gate, step: str, text: str) -> str:
    earlier = (request.intent.text for request in reversed(gate.record.requests.get(step, ())))
    return "" if text == next(filter(None, earlier), "") else text


def _worst_case(input: int, cap: int, price: Price | None) -> tuple[Usage, Money | None]:
    usage = Usage(input, cap, requests=1, estimated=1)
    if price is None:
        return usage, None
    per_input, per_output = price.dearest
    return usage, Money.of(input * per_input + cap * per_output, price.input.currency)


async def _send(gate: Gate, call: ModelCall, intent: ModelIntent) -> ProviderError | None:
    if reason := gate.halted:
        gate.append(ModelResult(intent.step, Usage(), error=f"Not sent: {reason}."))
        raise Halt(reason)
    try:
        reply, usage = await gate.within(call.timeout, call.send(intent.usage.output_tokens))
    except Halt as halt:
        why = f"Cut short: {halt.reason}."
        gate.append(ModelResult(intent.step, *_bill(call, intent, None), None, why, call.digest, call.without))
        raise
    except TimeoutError:
        late = f'"{call.name}" gave no reply within {call.timeout:g} s. Model(..., timeout=) sets that deadline.'
        error = ProviderError(late, transient=True, billed=True)
    except ProviderError as caught:
        error = caught
    else:
        gate.append(ModelResult(intent.step, *_bill(call, intent, usage), reply, "", call.digest, call.without))
        return None
    usage, cost = _bill(call, intent, error.usage) if error.billed else (Usage(), None)
    cause = "outage" if error.transient or (error.status or 0) >= 500 else error.reason
    gate.append(ModelResult(intent.step, usage, cost, None, str(error), call.digest, call.without, cause))
    return error


def _bill(call: ModelCall, intent: ModelIntent, usage: Usage | None) -> tuple[Usage, Money | None]:
    if usage is None:
        if not (input := call.reported_input):
            return intent.usage, intent.cost
        # The provider may have written on, unseen, so the output stays at its cap.
        return _worst_case(input, intent.usage.output_tokens, call.price(input, intent.at, time.time()))
    if usage.total_tokens > intent.usage.total_tokens:
        log.warning(
            '"%s" billed %d tokens where %d were reserved: it ignores the output cap, or adds hidden input.',
            *(call.name, usage.total_tokens, intent.usage.total_tokens),
        )
    price = call.price(usage.input_tokens, intent.at, time.time())
    return usage, price.of(usage) if price else None
