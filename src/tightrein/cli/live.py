"""Advancing a run from a terminal: its steps as they happen, and the questions that it parks on."""

import asyncio
import contextlib
import getpass
import sys
from dataclasses import replace
from typing import Any

from rich.text import Text

from ..agent.agent import Agent
from ..agent.blocking import block
from ..errors import AlreadyDecided, RunNotFound
from ..gate.claims import Claim
from ..gate.pending import Pending
from ..gate.record import Record
from ..gate.run import Run, load_run
from ..journal.store import Store
from . import render

_REFRESH_SECONDS = 0.1


class Watcher:
    """Prints each step and call once. It reads only the journal, so what it shows is already safe there."""

    def __init__(self, store: Store, claim: Claim) -> None:
        self._store, self._claim = store, claim
        self._shown: set[object] = set()
        self._record, self._entries = Record(()), 0

    async def skip_the_past(self) -> None:
        with contextlib.suppress(RunNotFound):
            self._shown.update(key for key, _ in _lines(await load_run(self._store, self._claim.scope, self._claim.id)))

    async def follow(self, advancing: "asyncio.Task[Run[Any]]") -> Run[Any]:
        try:
            while not advancing.done():
                await asyncio.wait([advancing], timeout=_REFRESH_SECONDS)
                await self._refresh()
        except BaseException:
            advancing.cancel()
            await asyncio.gather(advancing, return_exceptions=True)
            raise
        return advancing.result()

    async def _refresh(self) -> None:
        store, claim = self._store, self._claim
        row = await store.commits.submit(lambda db: store.find(db, claim.scope, claim.id))
        if row and (bodies := await store.commits.submit(lambda db: store.bodies(db, row.key, self._entries))):
            self._entries += len(bodies)
            for entry in store.decode(bodies):
                self._record.add(entry)
            for key, line in _lines(Run(store, row, self._record), self._shown):
                self._shown.add(key)
                render.err.print(line)


def _lines(run: Run[Any], shown: set[object] | frozenset[object] = frozenset()) -> list[tuple[object, Text]]:
    lines: list[tuple[object, Text]] = []
    for step in run.steps:
        if step.answered and step.key not in shown:
            lines.append((step.key, render.step_line(step)))
        for call in step.calls:
            if call.result is not None and call.key not in shown:
                lines.append((call.key, Text("  ").append(render.call_line(call))))
        if step.note and (step.key, "note") not in shown:
            lines.append(((step.key, "note"), Text(f"  {step.note}", "yellow")))
    return lines


async def _advance(agent: Agent[Any], store: Store, claim: Claim) -> Run[Any]:
    watcher = Watcher(store, claim)
    await watcher.skip_the_past()
    return await watcher.follow(asyncio.create_task(agent._runner.advance(store, claim)))


def _quietly(agent: Agent[Any], store: Store, claim: Claim) -> Run[Any]:
    with contextlib.redirect_stdout(sys.stderr):  # what tools print is progress, not the answer
        return block(_advance(agent, store, claim))


def advance(agent: Agent[Any], store: Store, claim: Claim) -> Run[Any]:
    """Runs until the run ends, or waits for something that nobody at this terminal decides."""
    run = _quietly(agent, store, claim)
    while run.status == "waiting" and sys.stdin.isatty() and sys.stderr.isatty() and all(map(_ask, run.pending)):
        run = _quietly(agent, store, replace(claim, budget=None))
    return run


def _ask(pending: Pending) -> bool:
    """False if the person leaves it for later."""
    render.say(str(pending), "bold yellow")
    try:
        if pending.kind == "approval":
            if (yes := _choose("Approve? [y]es, [n]o, or Enter for later: ")) is None:
                return False
            pending.approve(by=user()) if yes else pending.reject(prompt("Reason: "), by=user())
        else:
            if (yes := _choose("Did it happen? [y]es, [n]o (run it again), or Enter for later: ")) is None:
                return False
            pending.resolve(prompt("Its result: "), by=user()) if yes else pending.retry(by=user())
    except EOFError:
        return False
    except AlreadyDecided as error:
        render.say(str(error))
    return True


def _choose(question: str) -> bool | None:
    answers = {"y": True, "yes": True, "是": True, "n": False, "no": False, "否": False, "": None}
    while (answer := prompt(question).lower()) not in answers:
        pass
    return answers[answer]


def prompt(question: str) -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        return input(question).strip()  # line editing needs to know the prompt
    print(question if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
    return input().strip()


def user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None
