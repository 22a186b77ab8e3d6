"""A tool call's way through the gate: answered from the journal, parked for a person, or recorded and then done."""

import asyncio
import logging
import math
from functools import partial

from msgspec.structs import replace

from ..errors import ToolError
from ..images import Content
from ..journal.entries import Asked, Invocation, Saved, ToolIntent, ToolResult
from ..jsontext import to_text
from ..masking import describe
from . import pictures
from .attempt import Finish
from .cache import Lookup, look_up
from .effects import SAFE_TO_RERUN, Action, ToolEffect, Unusable, words
from .frames import Frame, Parked, Starved, current, diverged, refuse_if_barred
from .gate import Gate
from .retries import backoff, is_transient
from .stand_in import decide
from .states import CallState, Writes
from .tries import Overdue, call_for, close_call, overdue, try_once

_TRIES = 3
_CRASHED = "The process ended while it ran, or is stalled and may still carry it out. Check before you retry."

log = logging.getLogger("tightrein")


async def call_tool(gate: Gate, step: str, effect: ToolEffect | str) -> ToolResult | None:
    """Returns the call's result, or None if it waits for a person. A string is why the call cannot be made."""
    state = gate.record.calls.get(step)
    if state and state.result:
        return state.result
    try:
        if isinstance(effect, str) or effect.call.effect != "write" or not (gate.parent or gate.record.children):
            return await _call(gate, step, state, effect)
        async with gate.turnstiles.setdefault(effect.call.identity, asyncio.Lock()):  # a sibling may ask for it too
            return await _call(gate, step, state, effect)
    except Parked:
        return None


async def _call(gate: Gate, step: str, state: CallState | None, effect: ToolEffect | str) -> ToolResult | None:
    if not isinstance(effect, str) and effect.call.effect != "read":
        refuse_if_barred(gate)
    if state and state.call and (state.intents or state.asked):
        return await _take_up(gate, state, state.call, effect)
    if isinstance(effect, str):
        return close_call(gate, step, effect, "error")
    if earlier := _repeat_of(gate, effect):
        log.warning("%s was asked for again and not run. Declare it with repeat=True to allow that.", effect.call.tool)
        own = gate.record.calls.get(earlier.step)
        source, images = (earlier.step, earlier.images) if own and own.result is earlier else ("another run", ())
        result = ToolResult(step, earlier.text, earlier.outcome, source, images=images, kept=earlier.kept)
        gate.append(result)
        return result
    if refusal := await _refusal(gate, step, effect):
        gate.append(result := ToolResult(step, refusal, "error", refused=effect.call if effect.read_back else None))
        return result
    if not await _ask(gate, step, effect):
        return await _obtain(gate, step, effect)
    return await _take_up(gate, gate.record.calls[step], effect.call, effect) if gate.stand_in else None


async def ask_ahead(gate: Gate, step: str, effect: ToolEffect) -> None:
    """Asks for the approval of a call that stands behind a parked one, so that a person sees both at once."""
    asked = {state.call.identity for state in gate.record.calls.values() if state.call and not state.result}
    fresh = step not in gate.record.calls and effect.call.identity not in asked and not _repeat_of(gate, effect)
    if fresh and effect.approve and not await _refusal(gate, step, effect):
        await _ask(gate, step, effect)


async def _take_up(gate: Gate, state: CallState, call: Invocation, effect: ToolEffect | str) -> ToolResult | None:
    """Continues a call that an earlier owner parked or began. What was recorded outranks today's code."""
    step, tries = state.step, len(state.intents)
    await decide(gate, step)
    decided = state.decided.get(tries)
    if decided and decided.verdict == "rejected":
        return close_call(
            gate, step, f"A person rejected this call, so it was not run. {decided.text}".strip(), "rejected"
        )
    if decided and decided.verdict in ("resolved", "refused"):
        if decided.verdict == "resolved" and not isinstance(effect, str):
            return _resolve(gate, state, decided.text, effect)
        return close_call(gate, step, decided.text, "ok" if decided.verdict == "resolved" else "error")
    if isinstance(effect, str) or effect.call.identity != call.identity:
        now = effect if isinstance(effect, str) else f"It now validates as {to_text(effect.call.arguments)}."
        raise diverged(gate, call, now)
    rerun = tries and call.effect in SAFE_TO_RERUN and effect.call.effect in SAFE_TO_RERUN
    if not decided and not rerun:
        if tries not in state.asked:
            gate.append(Asked(step, tries, call, _CRASHED))
        return None
    # Days may have passed since the approval was asked for.
    if not tries and (refusal := await _refusal(gate, step, effect)):
        return close_call(gate, step, refusal, "error")
    return await _obtain(gate, step, effect)


def _resolve(gate: Gate, state: CallState, text: str, effect: ToolEffect) -> ToolResult | None:
    """Takes a person's word for the result, or asks again if a step could not return it."""
    try:
        if effect.read_back:
            effect.read_back(text)
    except ValueError as misfit:
        # A try takes one decision, so another is recorded, though it is not made.
        gate.append(ToolIntent(state.step, effect.call))
        note = f"It was resolved with a result that does not fit its annotation, so resolve it again. {misfit}"
        gate.append(Asked(state.step, len(state.intents), effect.call, note[:1_000]))
        return None
    return _succeed(gate, state.step, Content(text), effect)


def _repeat_of(gate: Gate, effect: ToolEffect) -> ToolResult | None:
    """The recorded result that answers for this call, if it must not run again."""
    call, record = effect.call, gate.record
    if effect.repeat or not (earlier := _like(gate, call)):
        return None
    if not earlier.result:
        return ToolResult("", "The same call is waiting for a person, in another part of this task.", "error")
    if earlier.result.outcome == "rejected":
        return earlier.result
    if call.effect == "write":
        return earlier.result if _writes(gate).last[call.tool][1] == call.identity else None
    return earlier.result if call.effect == "plain" and record.last_begun == earlier.step else None


def _like(gate: Gate, call: Invocation) -> CallState | None:
    """The last identical call that ran or was rejected. A write may be anywhere under the root, and may wait."""
    if call.effect != "write":
        return gate.record.last_like.get(call.identity)
    alike = _writes(gate).alike.get(call.identity, {}).values()
    counted = (each for each in alike if not each.result or each.result.outcome in ("ok", "failed", "rejected"))
    return max(counted, key=lambda each: each.result.at if each.result else math.inf, default=None)


def _writes(gate: Gate) -> Writes:
    """Those under the root. Dry runs that share one only for its budget each have their own."""
    return next(each for each in reversed(gate.line) if each.stand_in is gate.stand_in).record.writes


async def _refusal(gate: Gate, step: str, effect: ToolEffect) -> str:
    if gate.stand_in and (refusal := await gate.stand_in.refusal(gate, step, effect)) is not None:
        return refusal
    if effect.require is None:
        return ""
    verdict, error = await _consult(gate, step, effect, effect.require)
    if error is not None:
        return words(error)
    # A rule written as a predicate must not wave every call through.
    return "The call does not meet what this tool requires, so it was not run." if verdict is False else ""


async def _ask(gate: Gate, step: str, effect: ToolEffect) -> bool:
    """Records a request for approval, if the call needs one."""
    call, note = effect.call, ""
    if call.effect == "write" and not effect.repeat and _like(gate, call):
        note = "The same call has already run once."
    elif isinstance(effect.approve, Action):
        verdict, error = await _consult(gate, step, effect, effect.approve)
        if verdict is False:
            return False
        note = f"Its approve= rule raised {describe(error)}" if error is not None else ""
    elif not effect.approve:
        return False
    gate.append(Asked(step, 0, call, note))
    return True


async def _consult(gate: Gate, step: str, effect: ToolEffect, rule: Action) -> Finish:
    await gate.commit(synced=False)  # the paid reply is safe before any of the user's code runs
    # An agent that a rule runs is a child. After an approval the rule is asked anew, so it is another one.
    prefix = f"{step}/{'again' if step in gate.record.calls else 'rules'}/"
    outer = current.set(frame := Frame(gate, prefix, f"a rule of {effect.call.tool!r}", reentrant=False))
    try:
        finish = await gate.attempt(partial(rule.function, call_for(gate, step)), rule.is_async, effect.timeout)
    finally:
        frame.close()
        current.reset(outer)
    if frame.ending or frame.starved:
        raise frame.ending or Starved(frame.starved)
    return finish


async def _obtain(gate: Gate, step: str, effect: ToolEffect) -> ToolResult | None:
    """The result of a call that has passed its rules: from the cache, or else from the tool."""
    cache, call = effect.cache, effect.call
    if gate.stand_in and (given := await gate.stand_in.result(gate, step, effect)):
        gate.check()
        if given.outcome == "ok":
            given = replace(given, ends=effect.ends, kept=effect.keep(given.text) if effect.keep else "")
        gate.append(ToolIntent(step, call))
        gate.append(given)
        await pictures.load(gate.store, [gate.record])
        return given
    if cache is None:
        return await _perform(gate, step, effect)
    if cache.needs_scope and not gate.row.scope:
        log.warning("%s takes a Call, so its result may be one user's, and is not cached. Pass scope=.", call.tool)
        return await _perform(gate, step, effect)
    async with look_up(gate, step, f"tool {call.tool} {cache.code} {call.identity}", cache.seconds) as lookup:
        match lookup.found:
            case [ToolResult(text=text, images=images)]:
                kept = effect.keep(text) if effect.keep else ""
                result = ToolResult(step, text, ends=effect.ends, images=images, kept=kept, cached=call)
                gate.append(Saved(step, "tool cache", f"{call.tool} gave this result {lookup.age} ago."))
                gate.append(result)
                await pictures.load(gate.store, [gate.record])
                return result
        return await _perform(gate, step, effect, lookup)


async def _perform(gate: Gate, step: str, effect: ToolEffect, lookup: Lookup | None = None) -> ToolResult | None:
    call, earlier = effect.call, gate.record.last_like.get(effect.call.identity)
    key_of = ""
    if (state := gate.record.calls.get(step)) and state.intents:
        key_of = state.intents[-1].key_of
    elif call.effect == "idempotent" and earlier and earlier.result and earlier.result.outcome == "failed":
        # That call may have landed, so the model's own retry must carry its key.
        key_of = earlier.intents[-1].key_of or earlier.step
    context = call_for(gate, key_of or step)
    tries = 0
    while True:
        value, error = await try_once(gate, ToolIntent(step, call, key_of), effect, effect.run, context)
        tries += 1
        if error is None:  # not its truth: an exception with a length can be false
            result = _succeed(gate, step, value, effect)
            if lookup:
                lookup.keep = [ToolResult("", result.text, images=result.images)]
            return result
        again = call.effect in SAFE_TO_RERUN and is_transient(error) and context.key not in overdue
        if not again or tries == _TRIES:
            break
        await gate.within(None, asyncio.sleep(backoff(tries, 0.2)))
    ran = isinstance(error, Unusable) and call.effect != "read"
    if not isinstance(error, ToolError) and not ran:
        log.warning("%s failed: %s", call.tool, describe(error))
        if call.effect == "write" or (call.effect == "plain" and isinstance(error, Overdue)):
            note = str(error) if isinstance(error, Overdue) else f"It raised {describe(error)}"
            gate.append(Asked(step, len(gate.record.calls[step].intents), call, note))
            return None
        if effect.fallback:
            spare = call_for(gate, key_of or step, "fallback")
            value, last = await try_once(gate, ToolIntent(step, call, key_of), effect, effect.fallback, spare)
            if last is None:
                return _succeed(gate, step, value, effect)
    # The first function's failure stands: it may have had its effect, whatever a fallback says.
    # A ToolError speaks for its own try alone, and an earlier try of an idempotent call may have landed.
    retried = call.effect == "idempotent" and not gate.stand_in and (key_of or len(gate.record.calls[step].intents) > 1)
    return close_call(gate, step, words(error), "error" if isinstance(error, ToolError) and not retried else "failed")


def _succeed(gate: Gate, step: str, content: Content, effect: ToolEffect) -> ToolResult:
    images = pictures.name(content.images)
    kept = effect.keep(content.text) if effect.keep else ""
    result = ToolResult(step, content.text, ends=effect.ends, images=(*images,), kept=kept)
    gate.record.images |= images
    gate.append(result, partial(gate.store.keep_images, images=images) if images else None)
    return result
