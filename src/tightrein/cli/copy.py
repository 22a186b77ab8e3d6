"""The command that moves a journal from SQLite to PostgreSQL."""

from functools import partial
from typing import Annotated, Any

import typer

from ..errors import ConfigError, JournalError
from ..journal.database import Connection
from ..journal.sqlite import Sqlite
from ..journal.store import open_store
from . import render


def copy(
    source: Annotated[str, typer.Argument(help="A SQLite journal, such as .tightrein/runs.db.")],
    url: Annotated[str, typer.Argument(help="A postgresql:// URL whose journal is empty or yet to be made.")],
) -> None:
    """Copy a whole SQLite journal to PostgreSQL, where its runs can go on."""
    old, new = open_store(source), open_store(url)
    if not isinstance(old.database, Sqlite) or isinstance(new.database, Sqlite):
        raise ConfigError("copy takes the path of a SQLite journal, and then a postgresql:// URL.")
    if not old.database.exists():
        raise JournalError(f"There is no journal at {old.path}.")

    def send(database: Any, db: Connection) -> dict[str, int]:
        if live := next(filter(old.is_live, old.rows(db, "WHERE owner IS NOT NULL")), None):
            raise JournalError(f"Run {live.id!r} is at work, so nothing was copied. Stop what uses {old.path} first.")
        return dict(database.fill_from(db))

    counts = old.database.write(partial(send, new.database))  # as a writer, so that no run starts meanwhile
    render.say(f"Copied to {new.path}: runs {counts['runs']:,}, entries {counts['entries']:,}.")
    render.say("Now set TIGHTREIN_DB to that URL. A run that is resumed in both journals repeats its writes.")
