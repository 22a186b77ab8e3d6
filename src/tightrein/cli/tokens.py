"""`token create`, `token list` and `token revoke`."""

import secrets
from datetime import datetime
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from ..errors import ConfigError, TightreinError
from ..journal import tokens
from ..journal.store import open_store
from ..jsontext import to_text
from . import render
from .options import Db, Json

app = typer.Typer(help="Make, list and revoke the service's tokens.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="Whose token it is. Decisions are recorded under this name.")]


@app.command()
def create(
    name: Name,
    role: Annotated[tokens.Role, typer.Option(help="What it may do.")],
    scope: Annotated[str | None, typer.Option(help="The only user or tenant that it reaches.")] = None,
    db: Db = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    for what, value in (("The name", name), ("--scope", scope)):
        if value is not None and not (0 < len(value) <= 512 and value.isprintable()):
            raise ConfigError(f"{what} must be 1 to 512 printable characters.")
    token, secret, store = tokens.Token(name, role, scope), f"tr_{secrets.token_urlsafe(32)}", open_store(db)
    if name == tokens.FIRST or not store.database.write(lambda db: tokens.add(db, token, secret)):
        raise ConfigError(f"The name {name!r} is taken. Choose another.")
    render.say(f"Made the token {name!r} in {store.path}. It is shown only this once.")
    print(secret)


@app.command("list")
def list_(json: Json = False, db: Db = None) -> None:
    """List the tokens in the journal, without their secrets."""
    store = open_store(db)
    found = store.database.read(tokens.every) if store.database.exists() else []
    if json:
        print(to_text([each._asdict() for each in found]))
    elif found:
        rows = Table("name", "role", "scope", "made", box=None, pad_edge=False)
        for each in found:
            cells = (each.name, each.role, each.scope or "", f"{datetime.fromtimestamp(each.created):%Y-%m-%d}")
            rows.add_row(*(Text(render.safe(cell)) for cell in cells))
        render.out.print(rows)
    else:
        render.say(f"No tokens are in {store.path}.")


@app.command()
def revoke(name: Name, db: Db = None) -> None:
    """Refuse a token from now on, in every process."""
    database = open_store(db).database
    if not (name.isprintable() and database.exists() and database.write(lambda db: tokens.revoke(db, name))):
        raise TightreinError(f"The journal {database.path} has no token {name!r}. `tightrein token list` lists them.")
    render.say(f"Revoked {name!r}.")
