"""What a parked run waits for, and the decisions that a person can make about it."""

from typing import Any, Literal

from ..errors import AlreadyDecided, ConfigError
from ..journal.entries import Asked, Decided, Verdict
from ..journal.sqlite import Connection
from ..journal.store import Row, Store
from ..jsontext import to_text


class Pending:
    """An `approval` that a call needs, or a call whose outcome is `unknown`.

    A decision is only recorded. `Agent.resume` acts on it. The first one wins; a second raises `AlreadyDecided`.
    """

    def __init__(self, store: Store, row: Row, asked: Asked) -> None:
        self._store, self._row, self._tries = store, row, asked.tries
        self.kind: Literal["approval", "unknown"] = "unknown" if asked.tries else "approval"
        self.step = asked.step
        self.tool = asked.call.tool
        self.arguments: dict[str, Any] = asked.call.arguments
        self.note = asked.note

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

    def _decide(self, kind: str, verdict: Verdict, by: str | None, text: str = "") -> None:
        if kind != self.kind:
            ways = "approve or reject it" if self.kind == "approval" else "resolve or retry it"
            raise ConfigError(f"The pending call to {self.tool} is an {self.kind}, so it cannot be {verdict}: {ways}.")
        decided = Decided(self.step, self._tries, verdict, by and to_text(by), text)
        self._store.database.write(lambda db: self._record(db, decided))

    def _record(self, db: Connection, decided: Decided) -> None:
        store, row = self._store, self._row
        if (now := store.find(db, row.scope, row.id)) is None or now.status == "cancelled":
            raise AlreadyDecided(f"Run {row.id!r} was cancelled, so its call to {self.tool} needs no decision.")
        if not store.decide(db, row.key, decided):
            decisions = (entry for entry in store.decode(store.bodies(db, row.key)) if isinstance(entry, Decided))
            first = next(entry for entry in decisions if (entry.step, entry.tries) == (self.step, self._tries))
            who = f" by {first.by}" if first.by else ""
            raise AlreadyDecided(f"The call to {self.tool} in run {row.id!r} was already {first.verdict}{who}.")

    def __str__(self) -> str:
        call = f"{self.tool}({to_text(self.arguments)})"
        asked = f"Waiting for approval of {call}." if self.kind == "approval" else f"The outcome of {call} is unknown."
        return f"{asked} {self.note}".rstrip()

    def __repr__(self) -> str:
        return f"Pending(kind={self.kind!r}, tool={self.tool!r}, arguments={self.arguments!r})"
