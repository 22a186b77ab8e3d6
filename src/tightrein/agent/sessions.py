"""The turns of a session run one at a time, in arrival order, and each sees those before it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from ..errors import SessionBusy
from ..gate import pictures
from ..gate.claims import POLL_SECONDS
from ..gate.gate import Gate
from ..gate.record import Record
from ..gate.run import Run, load_run
from ..journal.database import Connection
from ..journal.entries import Started
from ..journal.store import Row
from .history import handle_prefix


async def earlier_turns(gate: Gate, recover: Callable[[Row], Awaitable[bool]], *, guarded: bool) -> list[Run[Any]]:
    """Waits for this run's turn. `recover` finishes an earlier turn whose owner died, and says whether it could."""
    store = gate.store
    while ahead := await store.commits.submit(lambda db: store.turn_ahead(db, gate.row)):
        gate.check()
        if store.is_live(ahead):
            await asyncio.sleep(POLL_SECONDS)
        elif ahead.status == "waiting" or not await recover(ahead):
            state = "is queued for a worker" if ahead.served else "was left unfinished by a crash"
            state = "is waiting for a decision" if ahead.status == "waiting" else state
            busy = SessionBusy(f"Run {ahead.id!r} of session {ahead.session!r} {state}. Resume or cancel it first.")
            busy.run = await load_run(store, ahead.scope, ahead.id)
            raise busy

    starts, found = await store.commits.submit(partial(_begin, gate))
    firsts = [(store.decode_run([body])[0], asked) for _, body, asked in starts]
    # An input that never passed the guards must not reach a model by way of a later turn.
    gate.said = (
        *(first.input for first, asked in firsts if isinstance(first, Started) and (asked or not guarded)),
        *gate.said,
    )
    turns: list[Run[Any]] = [Run(store, row, Record(store.decode_run(bodies))) for row, bodies in found]
    return in_view(turns, guarded=guarded)


def in_view(turns: list[Run[Any]], *, guarded: bool) -> list[Run[Any]]:
    """Leaves out inputs that never passed this agent's guards, or were refused by another's in the session."""
    turns = [turn for turn in turns if turn._record.requests or not _refused(turn)]
    return [turn for turn in turns if turn._record.requests or not guarded]


def _refused(turn: Run[Any]) -> bool:
    return turn.reason == "guard" or turn.status == "handed_off"


def _begin(gate: Gate, db: Connection) -> tuple[list[tuple[int, str, bool]], list[tuple[Row, list[str]]]]:
    """Reads back only as far as the latest summary leaves anything to send."""
    store, found, first = gate.store, [], 0
    store.begin_turn(db, gate.lease)
    for row in reversed(store.turns_before(db, gate.row)):
        if row.turn < first:
            break
        found.append((row, bodies := store.bodies(db, row.key)))
        if not first and (body := next((b for b in reversed(bodies) if b.startswith('{"kind":"compacted"')), "")):
            first = msgspec.json.decode(body)["turn"]
    return store.starts_before(db, gate.row), found[::-1]


async def record_of(gate: Gate, prefix: str) -> Record | None:
    """The turn of this session that a handle belongs to."""
    store = gate.store
    if not gate.row.session:
        return None if prefix else gate.record
    if prefix == handle_prefix(gate.record.started.nonce):
        return gate.record
    for key, body, _ in reversed(await store.commits.submit(lambda db: store.starts_before(db, gate.row))):
        if isinstance(first := store.decode_run([body])[0], Started) and handle_prefix(first.nonce) == prefix:
            record = Record(store.decode_run(await store.commits.submit(partial(store.bodies, key=key))))
            await pictures.load(store, [record])
            return record
    return None
