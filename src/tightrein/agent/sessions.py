"""The turns of a session run one at a time, in arrival order, and each sees those before it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ..errors import SessionBusy
from ..gate.claims import POLL_SECONDS
from ..gate.gate import Gate
from ..gate.record import Record
from ..gate.run import Run, load_run
from ..journal.sqlite import Connection
from ..journal.store import Row


async def earlier_turns(gate: Gate, recover: Callable[[Row], Awaitable[bool]]) -> list[Run[Any]]:
    """Waits for this run's turn. `recover` finishes an earlier turn whose owner died, and says whether it could."""
    store = gate.store
    while ahead := await store.commits.submit(lambda db: store.turn_ahead(db, gate.row)):
        gate.check()
        if store.is_live(ahead):
            await asyncio.sleep(POLL_SECONDS)
        elif ahead.status == "waiting" or not await recover(ahead):
            state = "is waiting for a decision" if ahead.status == "waiting" else "was left unfinished by a crash"
            busy = SessionBusy(f"Run {ahead.id!r} of session {ahead.session!r} {state}. Resume or cancel it first.")
            busy.run = await load_run(store, ahead.scope, ahead.id)
            raise busy

    def begin(db: Connection) -> list[tuple[Row, list[str]]]:
        store.begin_turn(db, gate.lease)
        return [(row, store.bodies(db, row.key)) for row in store.turns_before(db, gate.row)]

    return [Run(store, row, Record(store.decode_run(bodies))) for row, bodies in await store.commits.submit(begin)]
