"""Advancing a run from a terminal: its steps as they happen, and the questions that it parks on."""

import contextlib
import getpass
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from ..agent.agent import Agent
from ..agent.streaming import blocking_events
from ..errors import AlreadyDecided
from ..events import Event, Finished, Reasoning, Replied, Text, ToolCalled, ToolReturned, Withdrawn
from ..gate.claims import Claim
from ..gate.pending import Pending
from ..gate.run import Run
from ..journal.store import Store
from . import render


class Screen:
    """Shows a run's events. Text streams to standard output only at a terminal: a pipe could not take it back."""

    def __init__(self, json: bool) -> None:
        self._answers = sys.stdout.isatty() and not json
        self._file = sys.stdout if self._answers else sys.stderr
        self._writing: type | None = None
        self.answered = False

    def show(self, event: Event) -> None:
        if isinstance(event, Text | Reasoning):
            if self._writing not in (None, type(event)):
                self._end_line()
            self._writing = type(event)
            if isinstance(event, Text):
                self.answered = self._answers
                print(render.safe(event.text), end="", file=self._file, flush=True)
            else:
                render.say(event.text, "dim italic", end="")
            return
        self._end_line()
        if isinstance(event, Replied):
            render.err.print(render.step_line(event))
        elif isinstance(event, ToolReturned):
            render.err.print(" ", render.call_line(event))
        elif isinstance(event, ToolCalled | Withdrawn):
            self.answered = False
            if isinstance(event, Withdrawn):
                render.say(f"(That was withdrawn. {event.reason})", "yellow")

    def _end_line(self) -> None:
        if self._writing:
            print(file=self._file if self._writing is Text else sys.stderr, flush=True)
            self._writing = None


def _watch(agent: Agent[Any], store: Store, claim: Claim, screen: Screen) -> Run[Any]:
    stream = blocking_events(partial(agent._driver.advance, store, claim))
    # What tools print is progress, not the answer.
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(stream):
        for event in stream:
            screen.show(event)
    assert isinstance(event, Finished)
    return event.run


def advance(agent: Agent[Any], store: Store, claim: Claim, screen: Screen) -> Run[Any]:
    """Runs until the run ends, or waits for something that nobody at this terminal decides."""
    run = _watch(agent, store, claim, screen)
    while run.status == "waiting" and sys.stdin.isatty() and sys.stderr.isatty() and all(map(_ask, run.pending)):
        run = _watch(agent, store, replace(claim, budget=None), screen)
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
