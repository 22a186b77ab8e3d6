"""The command that lists, sets and removes standing caps."""

from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from ..errors import ConfigError, TightreinError
from ..gate.caps import Balance, Cap, standing
from ..journal.balances import read_rules
from ..journal.store import open_store
from ..jsontext import to_text
from ..money import Money
from . import render
from .options import Db, Json

_AMOUNTS = ("limit", "spent", "held", "left")


def cap(
    daily: Annotated[str | None, typer.Option(help='Set a cap of this much a day, such as 50 or "¥300".')] = None,
    monthly: Annotated[str | None, typer.Option(help="Set a cap of this much a month.")] = None,
    agent: Annotated[str | None, typer.Option(help="For this agent or workflow, with its children.")] = None,
    scope: Annotated[str | None, typer.Option(help="For this user or tenant.")] = None,
    each_scope: Annotated[bool, typer.Option("--each-scope", help="For each scope on its own.")] = False,
    zone: Annotated[str | None, typer.Option(help="The time zone in which days turn. UTC by default.")] = None,
    alert: Annotated[float | None, typer.Option(help="The share that raises an alert. 0.8 by default.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the cap for this agent and scope.")] = False,
    json: Json = False,
    db: Db = None,
) -> None:
    """List the daily and monthly caps, or set or remove one. What you leave out of a cap stays as it was."""
    store, whose = open_store(db), Cap(agent=agent, scope=scope, each_scope=each_scope)
    given = {"daily": daily, "monthly": monthly, "zone": zone, "alert": alert}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if remove and changes:
        raise ConfigError("--remove takes only --agent, --scope and --each-scope.")
    if remove and not whose.remove(journal=db):
        raise TightreinError(f"The journal {store.path} has no such cap. `tightrein cap` lists them.")
    if changes:
        rules = store.database.read(lambda db: read_rules(db, [scope or ""])) if store.database.exists() else []
        was = next((rule for rule in rules if rule[:3] == whose._rule[:3]), whose._rule)
        Cap(**vars(whose) | {name: getattr(was, name) for name in given} | changes).set(journal=db)
    found = store.database.read(lambda db: standing(db, scope=scope)) if store.database.exists() else []
    found = [each for each in found if agent in (None, each.agent)]
    if json:
        print(to_text([_as_json(each) for each in found]))
    elif found:
        rows = Table(box=None, pad_edge=False)
        for title in ("cap on", "period", *_AMOUNTS, "resets"):
            rows.add_column(title, overflow="fold")
        for each in found:
            amounts = (str(Money(f"{getattr(each, name):.4f}")) for name in _AMOUNTS)
            cells = (each.name, each.period, *amounts, f"{each.resets:%Y-%m-%d} {each.resets.tzinfo}")
            rows.add_row(*(Text(render.safe(cell)) for cell in cells))
        render.out.print(rows)
    else:
        render.say(f"No {'such ' * bool(agent or scope)}caps are in {store.path}.")


def _as_json(balance: Balance) -> dict[str, object]:
    amounts = {name: float(getattr(balance, name)) for name in _AMOUNTS}
    return balance._asdict() | amounts | {"currency": balance.limit.currency, "resets": balance.resets.isoformat()}
