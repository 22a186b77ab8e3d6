"""Remarks and verdicts on runs. Each is an entry of its run, so it is exported and pruned with it."""

import secrets
import unicodedata

from ..errors import ConfigError
from ..journal.database import Connection
from ..journal.entries import Noted
from ..journal.store import Row, Store


def keep(store: Store, db: Connection, key: int, note: Noted) -> None:
    # With a value in `once`, notes are found through that small index, and not by reading every entry.
    store._insert(db, key, note, once=f"note {secrets.token_hex(8)}")


def add(store: Store, scope: str, id: str, note: Noted) -> None:
    def write(db: Connection) -> Row | None:
        if row := store.find_locked(db, scope, id):
            keep(store, db, row.key, note)
        return row

    if not (note.text.strip() or note.verdict):
        raise ConfigError("The note is empty. Give its TEXT, or --good or --bad.")
    if not (store.database.exists() and store.database.write(write)):
        raise store.missing(scope, id)


def search(store: Store, text: str, scope: str | None) -> list[tuple[Row, Noted]]:
    """The notes that hold every word of the text, in their own or their author's name, newest first."""
    sql = """SELECT runs.*, body FROM entries JOIN runs ON key = run
        WHERE once IS NOT NULL AND once LIKE 'note %' AND scope = coalesce(?, scope)"""
    rows = store.database.read(lambda db: db.execute(sql, (scope,)).fetchall()) if store.database.exists() else []
    words = _folded(text).split()
    found = [
        (Row(*row), note)
        for *row, body in rows
        if isinstance(note := store.decode([body])[0], Noted)
        and all(word in _folded(f"{note.text} {note.by or ''}") for word in words)
    ]
    return sorted(found, key=lambda each: -each[1].at)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
