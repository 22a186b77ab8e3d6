"""One try of a tool call: its intent, its frame, its timeout, and what becomes of it if it outlives that."""

import asyncio
import contextlib
import hashlib
import os
from functools import partial

from ..errors import JournalError, ToolError
from ..journal.entries import Decided, Outcome, ToolIntent, ToolResult, Verdict
from .attempt import Attempt, Finish
from .call import Call
from .effects import SAFE_TO_RERUN, Action, ToolEffect, Unusable, words
from .frames import Frame, Starved, current
from .gate import Gate, Halt

# Calls that timed out and are still running, by idempotency key. While one lives, it is not begun again.
overdue: dict[str, Attempt] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=overdue.clear)  # their threads stay behind, so they would never end


class Overdue(TimeoutError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"It gave no result within {seconds:g} s, and may still finish.")


async def try_once(gate: Gate, intent: ToolIntent, effect: ToolEffect, action: Action, context: Call) -> Finish:
    """Records the intent and calls the function once."""
    is_read = intent.call.effect == "read"
    if gate.stand_in and not (is_read and action is effect.run):
        return Finish(error=ToolError(f"{intent.call.tool} was not run, since this is a dry run."))
    gate.check()
    gate.append(intent)
    await gate.commit(synced=not is_read)
    # An interruption or the clock does not stop a recorded intent here, or it would be left unknown for nothing.
    if gate.lease.lost or gate.lease.cancelled:
        if len(gate.record.calls[intent.step].intents) == 1:
            close_call(gate, intent.step, "Cancelled before it began.", "cancelled")
        raise Halt(gate.halted)
    frame = Frame(
        gate, f"{intent.step}/", f"the tool {intent.call.tool!r}", reentrant=intent.call.effect in SAFE_TO_RERUN
    )
    attempt = overdue.get(context.key)
    if attempt is None:
        outer = current.set(frame)
        attempt = Attempt(partial(action.function, context), action.is_async)
        current.reset(outer)
    frame.unwind = attempt.abandon
    try:
        finish = await _wait(gate, frame, attempt, effect.timeout, is_read)
    except TimeoutError:
        _leave(gate, intent, context.key, attempt)
        return Finish(error=Overdue(effect.timeout))
    except BaseException:
        if is_read:
            attempt.abandon()
            if gate.lease.cancelled:
                close_call(gate, intent.step, "Cancelled while it ran.", "cancelled")
        raise
    finally:
        frame.close()
    if frame.active:  # or the next try would take a write that is still running for a crashed one
        await frame.settle()
    if frame.ending or (frame.starved and frame.reentrant):
        raise frame.ending or Starved(frame.starved)
    if intent.call.effect not in SAFE_TO_RERUN:
        decided = _late_decision(intent.step, len(gate.record.calls[intent.step].intents), finish)
        gate.uncommitted += [decided] if decided else []
    return finish


async def _wait(gate: Gate, frame: Frame, attempt: Attempt, seconds: float, is_read: bool) -> Finish:
    """The timeout begins again for as long as the tool has steps or children of its own going on."""
    while True:
        ticks = frame.ticks
        try:
            if is_read:
                return await gate.within(seconds, attempt.wait())
            async with asyncio.timeout(seconds):
                return await attempt.wait()
        except TimeoutError:
            if not frame.active and frame.ticks == ticks:
                raise


def _leave(gate: Gate, intent: ToolIntent, key: str, attempt: Attempt) -> None:
    """Stops waiting for a call that timed out. A write goes on, and its late result settles the unknown."""
    store, run, tries = gate.store, gate.row.key, len(gate.record.calls[intent.step].intents)
    rerun = intent.call.effect in SAFE_TO_RERUN
    if rerun and attempt.stoppable:
        attempt.abandon()
        return

    def finished(finish: Finish) -> None:
        if not rerun and (decided := _late_decision(intent.step, tries, finish)):
            with contextlib.suppress(JournalError):  # it stays unknown
                store.database.write(lambda db: store.finish_late(db, run, decided))
        overdue.pop(key, None)

    overdue[key] = attempt
    attempt.on_finish(finished)


def _late_decision(step: str, tries: int, finish: Finish) -> Decided | None:
    """What a finished write says about its own unknown, if it says anything."""
    value, error = finish
    if error is not None and not isinstance(error, ToolError | Unusable):
        return None
    verdict: Verdict = "refused" if isinstance(error, ToolError) else "resolved"
    return Decided(step, tries, verdict, "the tool's late result", value.text if error is None else words(error))


def call_for(gate: Gate, step: str, part: str = "") -> Call:
    key = hashlib.blake2b(f"{gate.record.started.nonce}/{step}/{part}".encode(), digest_size=16).hexdigest()
    return Call(key, gate.deps, gate.row.id, gate.row.scope or None, gate.said, gate.row.session)


def close_call(gate: Gate, step: str, text: str, outcome: Outcome) -> ToolResult:
    result = ToolResult(step, text, outcome)
    gate.append(result)
    return result
