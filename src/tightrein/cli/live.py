"""Advancing a run from a terminal: its steps as they happen, and the questions that it parks on."""

import contextlib
import copy
import getpass
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from ..agent.runnable import Runnable
from ..agent.streaming import blocking_events
from ..errors import AlreadyDecided, ConfigError
from ..events import Event, Finished, Reasoning, Replied, Text, ToolCalled, ToolReturned, Withdrawn
from ..flows.bars import drawing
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
        self._inside: list[str] = []  # the steps whose headings the last line stands under
        self.answered = False
        # On the console that log lines go to, so that they are printed above it.
        self._bars = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=render.err, transient=True)
        self._turn = threading.RLock()

    @contextlib.contextmanager
    def bar(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """Leaves one line with its count, which is all that a pipe gets."""
        with self._turn:
            self._end_line()
            id = self._bars.add_task(escape(render.safe(label)), total=total)
            task = self._bars.tasks[-1]
            if render.err.is_interactive:
                self._bars.start()
        try:
            yield partial(self._bars.advance, id)
        finally:
            with self._turn:
                self._bars.remove_task(id)
                if not self._bars.tasks:
                    self.clear()
                render.say(f"{label} {task.completed}/{total}")

    def clear(self) -> None:
        """Gives the terminal back, even if a batch was left running."""
        with self._turn:
            if self._bars.live.is_started:
                self._bars.stop()

    def show(self, event: Event) -> None:
        with self._turn:
            if not self._bars.tasks:
                self._show(event)

    def _show(self, event: Event) -> None:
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
            render.err.print(render.indented(render.step_line(event), self._go_under(event.within)))
        elif isinstance(event, ToolReturned):
            *above, own = event.key.split("/")
            depth = self._go_under([*event.within, *above]) + own[0].isdigit() * ("-" not in own)
            render.err.print(render.indented(render.call_line(event), depth))
        elif isinstance(event, ToolCalled | Withdrawn):
            self.answered = False
            if isinstance(event, Withdrawn):
                render.say(f"(That was withdrawn. {event.reason})", "yellow")

    def _go_under(self, keys: Iterable[str]) -> int:
        """Prints the headings that are missing above a line, as after a parallel branch's, and gives its depth."""
        path, depth = [part for key in keys for part in key.split("/")], 0
        for end, part in enumerate(path, 1):
            # A model's call has only a number, and stands under its step.
            name = "" if re.fullmatch(r"[\d.]+", part) else re.sub(r"(-[0-9a-f]{6})?-\d+$", "", part)
            if name and self._inside[:end] != path[:end]:
                render.say(f"{'  ' * depth}{name}:", "bold")
            depth += 1
        self._inside = path
        return depth

    def _end_line(self) -> None:
        if self._writing:
            print(file=self._file if self._writing is Text else sys.stderr, flush=True)
            self._writing = None


def _watch(agent: Runnable[Any, Any], store: Store, claim: Claim, screen: Screen) -> Run[Any]:
    stream = blocking_events(partial(agent._driver.advance, store, claim))
    # What tools print is progress, not the answer.
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(stream):
        token = drawing.set(screen.bar)
        try:
            for event in stream:
                screen.show(event)
        finally:
            drawing.reset(token)
            screen.clear()
    assert isinstance(event, Finished)
    return event.run


def is_attended() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def advance(agent: Runnable[Any, Any], store: Store, claim: Claim, screen: Screen) -> Run[Any]:
    """Runs until the run ends, or waits for something that nobody at this terminal decides."""
    run, later = _watch(agent, store, claim, screen), False
    while run.status == "waiting" and is_attended() and not later:
        open = [pending for pending in run.pending if pending.kind != "timer"]
        decided = 0
        for number, pending in enumerate(open, 1):
            _present(pending, f"({number} of {len(open)}) " * (len(open) > 1))
            if (outcome := _ask(pending, skips=number < len(open))) is None:
                break
            decided += outcome
        if run.pending and not decided:
            break
        later = decided < len(open)  # what was decided is acted on all the same
        run = _watch(agent, store, replace(claim, budget=None), screen)
    return run


def _present(pending: Pending, count: str) -> None:
    """A letter or a diff cannot be read as JSON, so it follows as lines. The bar keeps them from passing for ours."""
    given = pending.arguments if pending.kind == "approval" else {}
    long = {name: text for name, text in given.items() if isinstance(text, str) and "\n" in text}
    short = copy.copy(pending)
    short.arguments = pending.arguments | dict.fromkeys(long, "(below)")
    render.say(count + str(short), "bold yellow")
    for name, text in long.items():
        render.say(f"{name}:\n│ " + text.replace("\n", "\n│ "))


def _ask(pending: Pending, skips: bool) -> bool | None:
    """False if the person skips it, and None if they leave it and the rest for later."""
    try:
        if pending.kind == "question":
            return _answer(pending) or None
        question = "Approve? [y]es, [n]o" if pending.kind == "approval" else "Did it happen? [y]es, [n]o (run it again)"
        if (choice := _choose(f"{question}, {'[s]kip, ' * skips}or Enter for later: ")) in ("", "s"):
            return False if choice else None
        if pending.kind == "approval":
            pending.approve(by=user()) if choice == "y" else pending.reject(prompt("Reason: "), by=user())
        else:
            pending.resolve(prompt("Its result: "), by=user()) if choice == "y" else pending.retry(by=user())
    except EOFError:
        return None
    except AlreadyDecided as error:
        render.say(str(error))
    return True


def _answer(pending: Pending) -> bool:
    while value := prompt(f"Answer{render.wanted(pending)}, or Enter for later: "):
        try:
            pending.answer(value, by=user())
            return True
        except ConfigError as error:
            render.say(str(error), "red")
    return False


def _choose(question: str) -> str:
    answers = {"y": "y", "yes": "y", "是": "y", "n": "n", "no": "n", "否": "n", "s": "s", "skip": "s", "": ""}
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
