"""A run inside another: a step of its parent's, on the parent's journal, scope and budget."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import ConfigError, Diverged, ProviderError, RunFailed, SessionBusy, ToolError
from ..journal.entries import Invocation, ToolIntent, ToolResult
from ..journal.store import Store
from ..jsontext import to_text
from . import pictures
from .claims import POLL_SECONDS, Claim
from .frames import Frame, Starved
from .gate import Gate, Halt
from .run import Run

MOST_DEPTH = 8
_MOST_STARVED = 100  # children begun in vain, after which the body is taken to be looping until one answers


async def run_child(
    frame: Frame,
    claim: Claim,
    advance: Callable[[Store, Claim], Awaitable[Run[Any]]],
    *,
    as_tool: bool = False,
    once: bool = False,
) -> Run[Any]:
    """The child once it has ended. One that is called `as_tool` fails or stops its parent along with itself.

    `once` is for a workflow that a model calls: its steps are never merged, so the call itself must not be repeated.
    """
    gate, late = frame.gate, bool(frame.starved)
    _refuse_mistakes(frame, claim)
    identity = child_identity(claim.agent, claim.input, [*pictures.name(claim.images)], claim.session)

    async def work_once(key: str, call: Invocation) -> ToolResult | None:
        # A lock for each depth, so that they are always taken in one order.
        async with gate.turnstiles.setdefault(f"{len(gate.line)} {identity}", asyncio.Lock()):
            repeat = key not in gate.record.calls and _repeat_of(gate, call)
            return ToolResult(key, repeat, "error") if repeat else await work(key, call)

    async def work(key: str, call: Invocation) -> ToolResult | None:
        gate.check()
        if key not in gate.record.calls:
            gate.append(ToolIntent(key, call))
        id = f"{gate.row.id}/{key}"
        id = id if len(id) <= 400 else f"{id[:360]}~{hashlib.blake2b(id.encode(), digest_size=12).hexdigest()}"
        deps = gate.deps if claim.deps is None else claim.deps
        own = replace(claim, id=id, scope=gate.row.scope, deps=deps, parent=(gate, key))
        try:
            if (run := await _in_turn(gate, key, partial(advance, gate.store, own))) is None:
                return None
        except RunFailed as failure:
            run = failure.run
            if as_tool and run.reason != "interrupted":
                gate.record.adopt(run._row, run._record)
                raise
        gate.record.adopt(run._row, run._record)
        if gate.stand_in:
            await gate.stand_in.child_ended(gate, key)
        if reason := gate.halted or (run.reason == "interrupted" and "interrupted"):
            raise Halt(reason)
        if run.status == "waiting":
            return None
        result = ToolResult(key, run.text[:200], "failed" if run.status == "failed" else "ok")
        if run._record.starved:
            # Not recorded, so that a resume with more budget takes the child up again.
            if not (frame.starved and gate.bound_by in run._record.starved.line):  # the highest budget counts
                frame.starved, gate.bound_by = run.reason or "cost", run._record.starved
            frame.unfed += late
            if as_tool or frame.unfed > _MOST_STARVED:
                raise Starved(frame.starved)
        else:
            gate.append(result)
        return result

    call = Invocation(claim.agent, {"input": (claim.input or "")[:200]}, identity, "child", 0)
    result = await frame.take(call, work_once if once else work)
    if result.outcome == "error":
        raise ToolError(result.text)
    run: Run[Any] = Run(gate.store, *gate.record.children[result.step])
    if run.status == "failed":
        failure = _failure_for(run.reason)(run.text)
        failure.run, failure.reason = run, run.reason or ""
        raise failure
    return run


def child_identity(agent: str, input: str | None, images: list[Any], session: str | None) -> str:
    return hashlib.blake2b(to_text([agent, input, images, session]).encode(), digest_size=12).hexdigest()


def _repeat_of(gate: Gate, call: Invocation) -> str:
    """What to tell the model, if the identical child wrote anywhere under the root, or still may."""
    for record in gate.line[-1].record.family():
        for key, (_, child) in record.children.items():
            if (state := record.calls.get(key)) and state.call and state.call.identity == call.identity:
                if not (state.result or (child.ended and child.ended.status in ("failed", "cancelled"))):
                    return "The same call is under way or waiting, in another part of this task."
                if child.ended and record.may_have_written(state):
                    return f"Not run again: this exact call has already had its effect. It gave: {child.ended.text}"
    return ""


async def _in_turn(gate: Gate, key: str, advance: Callable[[], Awaitable[Run[Any]]]) -> Run[Any] | None:
    """None if the child's session is held by a relative that is parked, so that this one waits with it."""
    for last in (False, True):
        try:
            return await advance()
        except SessionBusy as busy:
            if (child := gate.record.children.get(key)) and child[1].opened is None:
                del gate.record.children[key]  # it was withdrawn
            nonce = busy.run._record.started.nonce
            related = any(record.started.nonce == nonce for record in gate.line[-1].record.family())
            if not related or (last and busy.run.status != "waiting"):
                raise RunFailed(str(busy)) from busy
        if not last:
            await asyncio.sleep(2 * POLL_SECONDS)  # another branch may be about to take that one up
    return None


def refuse_to_block(frame: Frame) -> None:
    """A child runs on its parent's event loop, which a blocking call from that loop would hold up for ever."""
    if asyncio._get_running_loop() is frame.gate.loop:
        raise ConfigError(
            f"A blocking call in {frame.owner}, which is async, would hold up the run that it is part of. "
            "Use `await agent.arun(...)`, or `await asyncio.to_thread(...)` for code that must block."
        )


def _refuse_mistakes(frame: Frame, claim: Claim) -> None:
    gate, name = frame.gate, claim.agent
    if len(gate.line) >= MOST_DEPTH:
        raise ConfigError(f"{name!r} would be more than {MOST_DEPTH} runs deep, which is the limit.")
    if claim.scope not in ("", gate.row.scope):
        raise ConfigError(f"{name!r} runs inside {gate.row.id!r}, so it has that run's scope. Leave scope= out.")
    if claim.session and any(each.row.session == claim.session for each in gate.line):
        raise ConfigError(f"{name!r} would wait for ever for the turn that it is part of. Give it another session.")


def _failure_for(reason: str | None) -> type[RunFailed]:
    kinds: tuple[type[RunFailed], ...] = (Diverged, ProviderError, *ProviderError.__subclasses__())
    return next((kind for kind in kinds if kind.reason == reason), RunFailed)
