"""The side table of long-term memory. Every function runs inside a transaction."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .database import Connection

Kind: TypeAlias = Literal["preference", "conclusion"]

MOST: dict[Kind, int] = {"preference": 20, "conclusion": 200}  # in one scope

# The row with no topic is not a fact: it dates the scope's last forgetting, and keeps nothing of what was forgotten.
_PUT = """INSERT INTO facts (scope, topic, kind, text, at, run) VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (scope, topic) DO UPDATE
    SET kind = excluded.kind, text = excluded.text, at = excluded.at, run = excluded.run
    WHERE facts.at <= excluded.at"""


@dataclass(frozen=True)
class Fact:
    """`at` is when it was said, which is the start of the run `run`. A fact that code added has no run."""

    topic: str
    kind: Kind
    text: str
    at: float
    run: str | None = None

    def __str__(self) -> str:
        return f"{self.topic}: {self.text}"


def scopes(db: Connection) -> list[str]:
    return [scope for (scope,) in db.execute("SELECT DISTINCT scope FROM facts ORDER BY scope").fetchall()]


def lock(db: Connection, scope: str) -> None:
    """Comes before the reading on which a change rests."""
    db.lock(f"facts {scope}")


def held(db: Connection, scope: str) -> list[Fact]:
    """Newest first."""
    sql = "SELECT topic, kind, text, at, run FROM facts WHERE scope = ? AND topic <> '' ORDER BY at DESC, topic"
    return [Fact(*row) for row in db.execute(sql, (scope,)).fetchall()]


def keep(db: Connection, scope: str, fact: Fact) -> None:
    """Stores the fact unless its topic has a newer one, and lets the oldest of its kind go if there are too many."""
    db.execute(_PUT, (scope, fact.topic, fact.kind, fact.text, fact.at, fact.run))
    db.execute(
        """DELETE FROM facts WHERE scope = :scope AND kind = :kind AND topic NOT IN
        (SELECT topic FROM facts WHERE scope = :scope AND kind = :kind ORDER BY at DESC, topic LIMIT :most)""",
        {"scope": scope, "kind": fact.kind, "most": MOST[fact.kind]},
    )


def drop(db: Connection, scope: str, topic: str, at: float) -> None:
    """Removes a fact, unless it was said after `at`."""
    db.execute("DELETE FROM facts WHERE scope = ? AND topic = ? AND at <= ?", (scope, topic, at))


def mark_forgetting(db: Connection, scope: str, at: float, run: str | None = None) -> None:
    db.execute(_PUT, (scope, "", "forgetting", "", at, run))


def forgot_since(db: Connection, scope: str, at: float, run: str) -> bool:
    """Whether anything was forgotten since this run began, by itself or by another."""
    sql = "SELECT 1 FROM facts WHERE scope = ? AND topic = '' AND (at > ? OR run = ?)"
    return bool(db.execute(sql, (scope, at, run)).fetchall())
