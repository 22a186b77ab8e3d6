"""The commands that continue a run, written so that they work as printed."""

import shlex
import shutil
import sys
from typing import Any

from ..gate.run import Run
from ..journal.store import Store, open_store
from . import render

_BUDGET_FIELDS = {"cost": "cost", "tokens": "tokens", "steps": "steps", "time": "seconds"}


def command(verb: str, store: Store, scope: str | None, *words: str, **options: str | None) -> str:
    program = [sys.executable, "-m", "tightrein"] if sys.argv[0].endswith("__main__.py") else [sys.argv[0]]
    program = ["tightrein"] if program == [shutil.which("tightrein")] else program
    options |= {"scope": scope, "db": None if store is open_store() else store.path}
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    dashed = any(word.startswith("-") for word in words)
    return shlex.join([*program, verb, *([*flags, "--", *words] if dashed else [*words, *flags])])


def tell_how_to_continue(store: Store, run: Run[Any]) -> None:
    if run.status not in ("waiting", "failed", "stopped"):
        return
    commands = []
    for pending in run.pending:
        verb, result = ("approve", []) if pending.kind == "approval" else ("resolve", ["RESULT"])
        # With its step, so that the same line run twice cannot approve a later call.
        commands.append(command(verb, store, run.scope, run.id, *result, step=pending.step))
    target = [] if run._record.started.target else ["TARGET"]
    field = _BUDGET_FIELDS.get(run.reason or "") if run.status == "stopped" else None
    commands.append(command("resume", store, run.scope, *target, run.id, budget=field and f"{field}=NEW_TOTAL"))
    render.say(f"To continue:\n  {' && '.join(commands)}")
