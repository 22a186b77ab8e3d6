"""What a parked run waits for, and the decisions that a person can make about it."""

import contextlib
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from ..errors import AlreadyDecided, ConfigError
from ..journal.database import Connection
from ..journal.entries import Asked, Decided, Verdict
from ..journal.store import Row, Store
from ..jsontext import read, to_text

_WAYS = {
    "approval": ("an approval", "approve or reject it"),
    "unknown": ("an unknown", "resolve or retry it"),
    "question": ("a question", "answer it"),
    "timer": ("a timer", "resume the run once it is due"),
}
_YES_OR_NO = dict.fromkeys(["yes", "y", "true", "是"], True) | dict.fromkeys(["no", "n", "false", "否"], False)


class Pending:
    """An `approval` that a call needs, a call whose outcome is `unknown`, a `question`, or a `timer`.

    A decision is only recorded. `resume` acts on it. The first one wins; a second raises `AlreadyDecided`.
    """

    def __init__(self, store: Store, row: Row, asked: Asked, path: str) -> None:
        self._store, self._row, self._step, self._tries = store, row, asked.step, asked.tries
        effect = asked.call.effect
        self.kind: Literal["approval", "unknown", "question", "timer"]
        self.kind = effect if effect == "question" or effect == "timer" else "unknown" if asked.tries else "approval"
        self.until = datetime.fromtimestamp(asked.call.arguments["until"], UTC) if effect == "timer" else None
        self.step = path + asked.step
        self.tool = asked.call.tool
        self.arguments: dict[str, Any] = asked.call.arguments
        self.note = asked.note
        self.since = datetime.fromtimestamp(asked.at, UTC)

    def approve(self, *, by: str | None = None) -> None:
        """Lets the call run, with exactly these arguments."""
        self._decide("approval", "approved", by)

    def reject(self, reason: str = "", *, by: str | None = None) -> None:
        """Refuses the call. The model is told the reason."""
        self._decide("approval", "rejected", by, to_text(reason))

    def resolve(self, result: object, *, by: str | None = None) -> None:
        """Says that the call did happen, and gives the result that the model should see."""
        self._decide("unknown", "resolved", by, to_text(result))

    def retry(self, *, by: str | None = None) -> None:
        """Says that the call did not happen, so it may run again.

        Make sure first that the process which began it has ended. One that is only paused may still carry it out.
        """
        self._decide("unknown", "retried", by)

    def answer(self, value: object, *, by: str | None = None) -> None:
        """Answers a question. Raises `ConfigError`, and leaves it open, if the value is not of the kind asked for."""
        import jsonschema

        schema = self.arguments.get("schema", {}) if self.kind == "question" else {}
        readings = [msgspec.json.decode(to_text([value]))[0]]
        if isinstance(value, str):  # as it was typed
            with contextlib.suppress(ValueError):
                readings.append(_YES_OR_NO[word] if (word := value.strip().lower()) in _YES_OR_NO else read(value))
        errors = [
            jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(schema).iter_errors(each))
            for each in readings
        ]
        if None not in errors:
            raise ConfigError(f"That does not answer the question: {errors[-1].message[:300]}.")
        reading = readings[errors.index(None)]
        self._decide("question", "answered", by, reading if schema == {"type": "string"} else to_text([reading])[1:-1])

    def _decide(self, kind: str, verdict: Verdict, by: str | None, text: str = "") -> None:
        if kind != self.kind:
            what, ways = _WAYS[self.kind]
            raise ConfigError(f"The pending call to {self.tool} is {what}, so it cannot be {verdict}: {ways}.")
        decided = Decided(self._step, self._tries, verdict, by and to_text(by), text)
        self._store.database.write(lambda db: self._record(db, decided))

    def _record(self, db: Connection, decided: Decided) -> None:
        store, row = self._store, self._row
        if (now := store.find_locked(db, row.scope, row.id)) is None or now.status == "cancelled":
            raise AlreadyDecided(f"Run {row.id!r} was cancelled, so its call to {self.tool} needs no decision.")
        if any(body.startswith('{"kind":"imported"') for body in store.bodies(db, row.key)):
            raise ConfigError(f"Run {row.id!r} was imported. Decide its call to {self.tool} in its own journal.")
        if not store.decide(db, row.key, decided):
            decisions = (entry for entry in store.decode(store.bodies(db, row.key)) if isinstance(entry, Decided))
            first = next(entry for entry in decisions if (entry.step, entry.tries) == (self._step, self._tries))
            who = f" by {first.by}" if first.by else ""
            raise AlreadyDecided(f"The call to {self.tool} in run {row.id!r} was already {first.verdict}{who}.")

    def __str__(self) -> str:
        if self.until:
            return f"Waiting until {self.until.astimezone():%Y-%m-%d %H:%M:%S %z}."
        if self.kind == "question":
            return f"{self.arguments['question']} {self.note}".rstrip()
        call = f"{self.tool}({to_text(self.arguments)})"
        asked = f"Waiting for approval of {call}." if self.kind == "approval" else f"The outcome of {call} is unknown."
        return f"{asked} {self.note}".rstrip()

    def __repr__(self) -> str:
        return f"Pending(kind={self.kind!r}, tool={self.tool!r}, arguments={self.arguments!r})"
