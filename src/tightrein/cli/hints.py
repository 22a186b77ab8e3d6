"""The commands that continue a run, written so that they work as printed."""

import shlex
import shutil
import sys
from functools import partial
from typing import Any

from ..gate.run import Run, read_run
from ..journal.store import Store, open_store
from . import render

_MOST_CHAINED = 5
_BUDGET_FIELDS = {"cost": "cost", "tokens": "tokens", "steps": "steps", "time": "seconds"}
_DECISIONS = {"approval": ["approve"], "unknown": ["resolve", "RESULT"], "question": ["answer", "VALUE"]}


def program() -> list[str]:
    """As it was started."""
    if sys.argv[0].endswith("__main__.py"):
        return [sys.executable, "-m", "tightrein"]
    return ["tightrein" if sys.argv[0] == shutil.which("tightrein") else sys.argv[0]]


def command(verb: str, store: Store, scope: str | None, *words: str, **options: str | None) -> str:
    options |= {"scope": scope, "db": None if store is open_store() else store.path}
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    dashed = any(word.startswith("-") for word in words)
    return shlex.join([*program(), verb, *([*flags, "--", *words] if dashed else [*words, *flags])])


def tell_how_to_continue(store: Store, run: Run[Any]) -> None:
    run = root_of(run)
    if run.status not in ("waiting", "failed", "stopped"):
        return
    commands = []
    for pending in run.pending:
        if pending.kind in _DECISIONS:
            verb, *value = _DECISIONS[pending.kind]
            # With its step, so that the same line run twice cannot approve a later call.
            commands.append(command(verb, store, run.scope, run.id, *value, step=pending.step))
    due = min((pending.until for pending in run.pending if pending.until), default=None)
    when = f", {render.when_due(due)}" if due and not commands else ""
    if run.reason == "cap":
        when = f", once the cap has reset or is raised (see `{command('cap', store, None)}`)"
    if len(commands) > _MOST_CHAINED:  # one pasted line must not approve more than a person has read
        when = f" with the first of {len(commands)} (at a terminal, resume asks about each)"
        del commands[1:]
    target = [] if run._record.started.target else ["TARGET"]
    field = _BUDGET_FIELDS.get(run.reason or "") if run.status == "stopped" else None
    commands.append(command("resume", store, run.scope, *target, run.id, budget=field and f"{field}=NEW_TOTAL"))
    render.say(f"To continue{when}:\n  {' && '.join(commands)}")


def root_of(run: Run[Any]) -> Run[Any]:
    store = run._store
    root = store.database.read(partial(store.root, key=run._row.key)) if run._row.parent else None
    return read_run(store, root.scope, root.id) if root else run
