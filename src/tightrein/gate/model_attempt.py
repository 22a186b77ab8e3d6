"""One attempt at a model call: reserve its worst case, record that, send it, settle."""

import logging
import time
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from ..errors import ProviderError, RunFailed
from ..journal.entries import ModelIntent, ModelResult, Waited
from ..messages import Reply
from ..money import Money, Price, Usage
from .budget import Fit, worst_cost
from .gate import Gate, Halt
from .holds import REFUSED, Hold
from .record import Request
from .reservations import fit_all

_NO_PRICE = 'No price is known for "{}", so {} cannot hold. Pass Model(..., price=Price(input=..., output=...)).'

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
        raise RunFailed(_NO_PRICE.format(call.name, "a cost budget"))
    return fit_all(gate, bound, call.cap, price, hold_back=hold_back, settled=settled), price


def _is_clear(gate: Gate, call: ModelCall, hold_back: bool) -> bool:
    """False while calls in flight are all that stands between this one and a higher cap."""
    now = fit(gate, call, hold_back=hold_back, settled=False)[0]
    return not now.limit or now.cap >= fit(gate, call, hold_back=hold_back)[0].cap


async def send_once(gate: Gate, step: str, call: ModelCall, *, hold_back: bool) -> Request | ProviderError | str:
    """The request that was answered, the provider's error, or what left no room: a budget's field, or "cap"."""
    while True:
        gate.check()
        while gate.flights.intents and not _is_clear(gate, call, hold_back):
            await gate.off_the_clock("a reservation", gate.flights.until(lambda: _is_clear(gate, call, hold_back)))
        fitted, price = fit(gate, call, hold_back=hold_back, settled=False)
        if not fitted.cap:
            return fitted.limit
        if not (gate.capped or gate.store.leases.capped):
            return await _attempt(gate, call, _intent(gate, step, call, fitted, price))
        if outcome := await _under_caps(gate, step, call, fitted, price, hold_back):
            return outcome


async def _under_caps(
    gate: Gate, step: str, call: ModelCall, fitted: Fit, price: Price | None, hold_back: bool
) -> Request | ProviderError | str:
    """Gives "" if the call must be fitted again: a relative took its room, or the price changed, while it waited."""
    gate.capped, hold = True, Hold(gate, call.input_bound, fitted.cap, price)
    earlier = len(gate.record.requests.get(step, ()))
    try:
        await hold.take(gate)
        if limit := hold.bound_by:
            if price is None:
                raise RunFailed(_NO_PRICE.format(call.name, f"the cap on {limit.name}"))
            gate.flights.capped_by, fitted = limit, Fit(hold.cap, "cap")
        if not hold.cap:
            gate.append(Waited(REFUSED + step))
            return "cap"
        now, price_now = fit(gate, call, hold_back=hold_back, settled=False)
        if now.cap < hold.cap or price_now != price:
            return ""
        return await _attempt(gate, call, replace(_intent(gate, step, call, fitted, price), at=hold.at))
    finally:
        made = gate.record.requests.get(step, [])[earlier:]
        hold.settle(made[0].charge.cost if made else None)


def _intent(gate: Gate, step: str, call: ModelCall, fitted: Fit, price: Price | None) -> ModelIntent:
    worst, opening = _worst_case(call.input_bound, fitted.cap, price), call.terms[0]
    text = call.text and _unless_recorded(gate, step, call.text)
    return ModelIntent(step, call.name, *worst, fitted.limit, opening, call.role, call.streamed, text, call.window)


async def _attempt(gate: Gate, call: ModelCall, intent: ModelIntent) -> Request | ProviderError:
    opening, body = call.terms
    keep = None if opening in gate.openings else partial(gate.store.keep_opening, digest=opening, body=body)
    gate.append(intent)
    gate.flights.intents[gate] = intent
    try:
        await gate.commit(synced=True, beside=keep)
        gate.openings.add(opening)
        return await _send(gate, call, intent) or gate.record.requests[intent.step][-1]
    finally:
        gate.flights.land(gate)


def _unless_recorded(gate: Gate, step: str, text: str) -> str:
    earlier = (request.intent.text for request in reversed(gate.record.requests.get(step, ())))
    return "" if text == next(filter(None, earlier), "") else text


def _worst_case(input: int, cap: int, price: Price | None) -> tuple[Usage, Money | None]:
    return Usage(input, cap, requests=1, estimated=1), worst_cost(input, cap, price) if price else None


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
