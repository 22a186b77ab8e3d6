"""Today's code, run against a recorded run."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import msgspec

from ..agent.blocking import block
from ..agent.runnable import Runnable, scope_key
from ..errors import ConfigError, RunFailed
from ..gate import pictures
from ..gate.budget import Budget
from ..gate.claims import Claim
from ..gate.effects import ToolEffect
from ..gate.gate import Gate
from ..gate.run import Run, load_run
from ..journal.database import Connection
from ..journal.entries import Asked, Decided, Ended, Opened, Started, ToolResult
from ..journal.store import Location, Row, Store, open_store
from ..jsontext import to_text
from ..money import Money
from .differences import between, outline, said
from .dry import Dry, dry_run, is_own
from .tape import Log, Tape


@dataclass(frozen=True)
class Replayed:
    """`diff` is empty if nothing differs. `missing` lists a live replay's calls that the recording lacks."""

    diff: str
    run: Run[Any]
    cost: Money | None
    missing: tuple[str, ...] = ()


def replay(
    target: Runnable[Any, Any],
    id: str,
    *,
    scope: str | None = None,
    journal: Location = None,
    deps: object = None,
    live: bool = False,
    budget: Budget | None = None,
) -> Replayed:
    """Runs the target against the recorded answers of run `id`, with no request and no effect.

        assert replay(agent, "ticket-42").diff == ""

    With `live` the model is real, under `budget`, and tools still come from the recording.
    """
    if budget and not live:
        raise ConfigError("A replay that is not live spends nothing, so it takes no budget.")
    return block(_replay(target, open_store(journal or target.journal), scope_key(scope), id, deps, live, budget))


async def _replay(
    target: Runnable[Any, Any], store: Store, scope: str, id: str, deps: object, live: bool, budget: Budget | None
) -> Replayed:
    claim = Claim(target.name, id, scope, deps=deps)
    root = await load_run(store, scope, id)
    if root._row.parent:
        raise ConfigError(f"Run {id!r} is a child, and is replayed with its root. Give that run's id.")
    if root.agent != target.name:
        raise ConfigError(f"Run {id!r} is a run of {root.agent!r}, not of {target.name!r}. Give that as the target.")
    if store.is_live(root._row):
        raise ConfigError(f"Run {id!r} is still going on. Replay it once it has ended or is waiting.")
    runs = {id: root} | {row.id: Run(store, row, r) for e in root._record.family() for row, r in e.children.values()}
    bodies = sorted(store.database.read(lambda db: [e for run in runs.values() for e in _entries(db, run._row)]))
    log: Log = [(run, store.decode([body])[0]) for _, run, body in bodies]
    opens = [n for n, (run, entry) in enumerate(log) if run == id and isinstance(entry, Opened)]
    if not opens:
        raise ConfigError(f"Run {id!r} never began, so there is nothing to replay.")
    await pictures.load(store, list(root._record.family()))
    started, stand_in = root._record.started, _Live(runs) if live else Tape(runs)
    own = Budget(**msgspec.structs.asdict(started.budget)) if started.budget else None
    images = root._record.pictured(started.images)
    first = replace(
        claim, input=root.input, session=root.session, images=images, budget=budget.over(own) if budget else own
    )
    with dry_run(stand_in) as scratch:
        for start, end in [(opens[0], len(log))] if live else pairwise([*opens, len(log)]):
            for run, (seq, _, _) in _first_turns(runs, log[start:end], bodies[start:end]):
                await scratch.commits.submit(partial(_copy_session, store, runs, run._row, seq))
            for run in runs.values():
                held = {picture: image for picture, image in run._record.images.items() if image}
                await scratch.commits.submit(partial(scratch.keep_images, images=held))
            if isinstance(stand_in, Tape):
                stand_in.load(id, log[start:end])
            limits = Budget(*(getattr(log[start][1], name) for name in ("cost", "tokens", "steps", "seconds")))
            try:
                now = await target._advance(first if start == opens[0] else replace(claim, budget=limits))
            except RunFailed as failure:
                now = failure.run
            if isinstance(stand_in, Tape):
                stand_in.finish(now)
                if stand_in.diff:
                    break
    if isinstance(stand_in, Tape):
        lacks = "\nThe run had deps=, which are not recorded. From Python, pass them to replay()."
        return Replayed(stand_in.diff and stand_in.diff + lacks * (started.deps and deps is None), now, Money())
    was, new = ("\n".join(outline(run)) for run in (root, now))
    return Replayed("" if was == new else between(id, "", was, new), now, now.cost, (*stand_in.missing,))


def _entries(db: Connection, row: Row) -> list[tuple[int, str, str]]:
    return [(seq, row.id, body) for seq, body in db.execute("SELECT seq, body FROM entries WHERE run = ?", (row.key,))]


def _first_turns(runs: dict[str, Run[Any]], log: Log, bodies: list[tuple[int, str, str]]) -> list[Any]:
    """The first run to be opened in each session."""
    opened = [(runs[id], body) for (id, entry), body in zip(log, bodies, strict=True) if isinstance(entry, Opened)]
    return list({run.session: (run, body) for run, body in reversed(opened) if run.session}.values())


def _copy_session(store: Store, runs: dict[str, Run[Any]], row: Row, before: int, scratch: Connection) -> None:
    """Puts the session's other turns in the scratch journal, as they stood at entry `before`."""

    def copy(db: Connection) -> None:
        for other in store.turns_before(db, row._replace(turn=2**31 - 1)):
            bodies = [body for seq, _, body in sorted(_entries(db, other)) if seq < before]
            entries = store.decode(bodies)
            if other.id in runs or not (ends := [each for each in entries if isinstance(each, Ended)]):
                continue
            turn = next((each.turn for each in reversed(entries) if isinstance(each, Opened)), other.turn)
            # A negative key is never given to a new run.
            copied = other._replace(key=-other.key, turn=turn, status=ends[-1].status, owner=None, parent=None)
            copied = copied._replace(session=runs[row.id].session)  # an imported session is stored under another name
            scratch.execute(f"REPLACE INTO runs VALUES ({', '.join('?' * len(copied))})", copied)
            scratch.execute("DELETE FROM entries WHERE run = ?", (copied.key,))
            scratch.executemany("INSERT INTO entries (run, body) VALUES (?, ?)", [(copied.key, b) for b in bodies])
            for picture in (picture for entry in entries for picture in getattr(entry, "images", ())):
                if data := store.image(db, picture):
                    scratch.execute("REPLACE INTO images VALUES (?, ?)", (picture.digest, data))

    store.database.read(copy)


class _Live(Dry):
    """Answers a call as the recording answered the same one, wherever in the run that was."""

    def __init__(self, runs: dict[str, Run[Any]]) -> None:
        super().__init__()
        self._runs, self.missing = runs, list[str]()
        self._results: defaultdict[str, list[ToolResult]] = defaultdict(list)
        for run in runs.values():
            for key, state in run._record.calls.items():
                if state.result and not state.result.repeat_of and state.result.outcome != "cancelled":
                    self._results[_key((call := run.call(key)).tool, call.arguments)].append(state.result)

    def _take(self, tool: str, arguments: dict[str, Any]) -> ToolResult | None:
        results = self._results[_key(tool, arguments)]
        return results.pop(0) if len(results) > 1 else next(iter(results), None)

    async def refusal(self, gate: Gate, step: str, effect: ToolEffect) -> str:
        return ""

    async def result(self, gate: Gate, step: str, effect: ToolEffect) -> ToolResult | None:
        if is_own(effect):
            return None
        if found := self._take(effect.call.tool, effect.call.arguments):
            return ToolResult(step, found.text, found.outcome, images=found.images)
        self.missing.append(said(effect.call))
        return ToolResult(step, "This call is not in the recording, so it was not run.", "error")

    async def decide(self, gate: Gate, asked: Asked) -> Decided | None:
        call = asked.call
        if call.effect == "question":
            found = None if asked.note else self._take(call.tool, call.arguments)
            return Decided(asked.step, 0, "answered", text=found.text) if found else None
        states = (state for run in self._runs.values() for state in run._record.calls.values())
        like = (state.decided.get(0) for state in states if state.call and state.call.identity == call.identity)
        if (decided := next(filter(None, like), None)) and decided.verdict == "rejected":
            return msgspec.structs.replace(decided, step=asked.step)
        # What nobody had decided by the end of the recording is still waited for.
        waits = (p for run in self._runs.values() for p in run.pending if p.tool == call.tool)
        if any(each.kind == "timer" or each.arguments == call.arguments for each in waits):
            return None
        return await super().decide(gate, asked)

    def started(self, id: str, started: Started) -> Started:
        run = self._runs.get(id)
        return msgspec.structs.replace(started, nonce=run._record.started.nonce) if run else started

    def recalled(self, gate: Gate) -> tuple[str, ...]:
        alike = [self._runs.get(gate.row.id), *(run for run in self._runs.values() if run.agent == gate.row.agent)]
        return next((run._record.recalled or () for run in alike if run), ())


def _key(tool: str, arguments: dict[str, Any]) -> str:
    return to_text([tool, sorted(arguments.items())])
