"""The command that runs today's code against a recorded run."""

import contextlib
import sys
from typing import Annotated

import typer
from rich.text import Text

from ..jsontext import to_text
from . import render, targets
from .options import Db, Id, Json, Limits, Scope, Target, parse_budget

_STYLES = {"+": "green", "-": "red", "@": "dim"}


def replay(
    target: Target,
    id: Id,
    live: Annotated[
        bool, typer.Option("--live", help="Ask the real model. Tools still come from the recording.")
    ] = False,
    budget: Limits = None,
    scope: Scope = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Run today's code against a run's recorded answers. Exits with 1 if anything differs."""
    from ..insight.replay import replay

    with contextlib.redirect_stdout(sys.stderr):
        found = replay(targets.load(target)[0], id, scope=scope, journal=db, live=live, budget=parse_budget(budget))
    if json:
        cost = None if found.cost is None else float(found.cost)
        figures = {"cost": cost, "currency": None if found.cost is None else found.cost.currency}
        print(to_text({"same": not found.diff, "diff": found.diff, "missing": found.missing, **figures}))
    else:
        lines = (found.diff or f"Run {id!r} replays the same.").split("\n")
        lines += [f"Not in the recording, so not run: {call}" for call in found.missing]
        if live:
            lines.append("Its price is unknown." if found.cost is None else f"It cost {found.cost:.6f}.")
        for line in lines:
            render.out.print(Text(render.safe(line), _STYLES.get(line[:1], "")), soft_wrap=True)
    raise typer.Exit(bool(found.diff))
