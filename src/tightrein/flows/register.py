"""`Register`: what an app must remember from one run to the next, such as the items that it has sent."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..durations import Duration, seconds
from ..errors import ConfigError
from ..gate.frames import current
from ..journal.database import Connection
from ..journal.store import Location, Store, open_store
from ..jsontext import to_text
from .steps import frame_for

_KEYS_A_STATEMENT = 200
_LONGEST_KEY = 512
_PUT = "INSERT INTO registers VALUES (?, ?, ?, ?, ?) ON CONFLICT (scope, name, key) DO"
_REPLACE = "UPDATE SET value = excluded.value, at = excluded.at"


@dataclass(frozen=True)
class Register:
    """JSON values by key, kept in the journal and so shared by all workers. Its methods block: call them in a step.

        mine = [key for key, by in Register("sent").claim(dict.fromkeys(keys, run_id)).items() if by == run_id]

    Inside a run it has that run's journal and scope. A dry run has an empty one of its own.
    """

    name: str
    scope: str | None = None
    journal: Location = None

    def get(self, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """The values of those keys that have one. By default all, oldest first."""
        store, place = self._place()
        wanted = None if keys is None else _listed(keys)
        return store.database.read(lambda db: _read(db, place, wanted)) if store.database.exists() else {}

    def claim(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Sets the keys that have no value, in one transaction, and returns what every one of the keys now has."""
        return self._write(values, "NOTHING")

    def put(self, values: Mapping[str, object], *, expecting: object = ...) -> dict[str, Any]:
        """Sets the keys, or only those that now have the value `expecting`. Returns what every one of them now has."""
        return self._write(values, _REPLACE, expecting)

    def hold(self, key: str) -> bool:
        """Takes a key for this run, unless it has a value or a run that is at work holds it. `put` ends the hold.

        So what a run held when it failed, stopped, parked, was cancelled or died is free for the next. If it is resumed
        it is not told so: a hold saves work, and only an id or `claim` keeps an effect from happening twice.
        """
        (store, place), root = self._place(), frame_for("Register.hold()").gate.line[-1].row

        def take(db: Connection) -> bool:
            db.lock(f"register {place}")
            value = _read(db, place, [_checked(key)]).get(key, mine := {"held_by": root.id})
            if not (isinstance(value, dict) and value.keys() == mine.keys()):
                return False
            if value != mine and (holder := store.find(db, root.scope, value["held_by"])) and store.is_live(holder):
                return False
            db.execute(f"{_PUT} {_REPLACE}", (*place, key, to_text(mine), time.time()))
            return True

        return store.database.write(take)

    def drop(self, keys: Iterable[str] = (), *, older_than: Duration | None = None) -> None:
        """Removes these keys, and any that were last set longer ago than `older_than`."""
        store, place = self._place()
        rows = [(*place, key) for key in _listed(keys)]
        before = None if older_than is None else seconds(older_than, "older_than=")

        def remove(db: Connection) -> None:
            db.lock(f"register {place}")
            db.executemany("DELETE FROM registers WHERE scope = ? AND name = ? AND key = ?", rows)
            if before:
                sql = "DELETE FROM registers WHERE scope = ? AND name = ? AND at < ?"
                db.execute(sql, (*place, time.time() - before))

        store.database.write(remove)

    def _write(self, values: Mapping[str, object], on_conflict: str, expecting: object = ...) -> dict[str, Any]:
        (store, place), now = self._place(), time.time()
        texts = {_checked(key): to_text([value])[1:-1] for key, value in values.items()}
        if expecting is not ...:
            [expecting] = json.loads(to_text([expecting]))  # as it would be read back

        def write(db: Connection) -> dict[str, Any]:
            db.lock(f"register {place}")
            keys = [*texts]
            if expecting is not ...:
                keys = [key for key, value in _read(db, place, keys).items() if value == expecting]
            db.executemany(f"{_PUT} {on_conflict}", [(*place, key, texts[key], now) for key in keys])
            return _read(db, place, [*texts])

        return store.database.write(write)

    def _place(self) -> tuple[Store, tuple[str, str]]:
        if frame := current.get():
            return frame.gate.store, (frame.gate.row.scope, _checked(self.name))
        return open_store(self.journal), (self.scope or "", _checked(self.name))


def _listed(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):  # or each of its letters would be a key
        raise ConfigError(f"A register takes a list of keys. Write [{keys!r:.80}].")
    return [*map(_checked, keys)]


def _checked(key: str) -> str:
    if not (isinstance(key, str) and 0 < len(key) <= _LONGEST_KEY and key.isprintable()):
        raise ConfigError(f"A register's key is 1 to {_LONGEST_KEY} printable characters, not {key!r:.80}. Hash it.")
    return key


def _read(db: Connection, place: tuple[str, str], keys: list[str] | None) -> dict[str, Any]:
    sql = "SELECT key, value FROM registers WHERE scope = ? AND name = ?"
    if keys is None:
        return {key: json.loads(value) for key, value in db.execute(f"{sql} ORDER BY at, key", place).fetchall()}
    found, rest = dict[str, str](), iter(keys)
    while part := [*islice(rest, _KEYS_A_STATEMENT)]:
        found.update(db.execute(f"{sql} AND key IN ({', '.join('?' * len(part))})", (*place, *part)).fetchall())
    return {key: json.loads(found[key]) for key in keys if key in found}
