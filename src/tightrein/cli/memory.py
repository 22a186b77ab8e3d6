"""The commands that list and forget long-term memory."""

from datetime import datetime
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from ..errors import ConfigError, TightreinError
from ..journal import facts
from ..journal.store import open_store
from ..jsontext import to_text
from ..knowledge.memory import Memory
from . import render
from .options import Db, Json

_MEMORY = Memory(single_user=True)  # so that no --scope means the facts of runs that had none


def memory(
    scope: Annotated[str | None, typer.Option(help="Only this scope's facts.")] = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """List the facts in long-term memory."""
    store = open_store(db)
    scopes: list[str | None] = [scope]
    if scope is None and store.database.exists():
        scopes = [each or None for each in store.database.read(facts.scopes)]
    found = [(each, fact) for each in scopes for fact in _MEMORY.facts(scope=each, journal=db)]
    if json:
        print(to_text([{"scope": each, **vars(fact)} for each, fact in found]))
    elif found:
        rows = Table(box=None, pad_edge=False)
        for title in ("scope", "topic", "kind", "said", "text"):
            rows.add_column(title, overflow="fold")
        for each, fact in found:
            cells = (each or "", fact.topic, fact.kind, f"{datetime.fromtimestamp(fact.at):%Y-%m-%d}", fact.text)
            rows.add_row(*(Text(render.safe(cell)) for cell in cells))
        render.out.print(rows)
    else:
        render.say(f"No such facts are in {store.path}.")


def forget(
    topic: Annotated[str | None, typer.Argument(help="The fact's topic, as `memory` lists it.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every fact of the scope.")] = False,
    scope: Annotated[str | None, typer.Option(help="Whose fact. Without it, one that has no scope.")] = None,
    db: Db = None,
) -> None:
    """Forget a fact. The runs in which it was said are kept."""
    if everything == (topic is not None):
        raise ConfigError("Give a TOPIC or --all, and not both.")
    where = f"in scope {scope!r}" if scope else "without a scope"
    if topic is None:
        count = _MEMORY.forget_all(scope=scope, journal=db)
        render.say(f"Forgot {count} fact{'s' * (count != 1)} {where}.")
    elif _MEMORY.forget(topic, scope=scope, journal=db):
        render.say(f"Forgot {topic!r} {where}.")
    else:
        raise TightreinError(
            f"The journal {open_store(db).path} has no fact on {topic!r} {where}. `tightrein memory` lists them."
        )
