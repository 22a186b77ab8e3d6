"""The service's bearer tokens. Only a digest of each is kept. Every function that takes `db` runs in a transaction."""

import hashlib
import time
from typing import Literal, NamedTuple, TypeAlias

from .database import Connection

Role: TypeAlias = Literal["submit", "approve", "admin"]
FIRST = "admin"  # the name of the token that the journal does not hold

TABLES: tuple[str, ...] = (
    """CREATE TABLE tokens (
        name TEXT PRIMARY KEY, role TEXT NOT NULL, scope TEXT, created REAL NOT NULL, digest TEXT NOT NULL UNIQUE)""",
)


class Token(NamedTuple):
    name: str
    role: Role
    scope: str | None = None  # None if it is tied to none
    created: float = 0.0


def digest(secret: str) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def add(db: Connection, token: Token, secret: str) -> bool:
    """False if the name is taken."""
    values = (token.name, token.role, token.scope, time.time(), digest(secret))
    return bool(db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", values).rowcount)


def find(db: Connection, secret: str) -> Token | None:
    rows = db.execute("SELECT name, role, scope, created FROM tokens WHERE digest = ?", (digest(secret),)).fetchall()
    return Token(*rows[0]) if rows else None


def every(db: Connection) -> list[Token]:
    return [Token(*row) for row in db.execute("SELECT name, role, scope, created FROM tokens ORDER BY name").fetchall()]


def revoke(db: Connection, name: str) -> bool:
    return bool(db.execute("DELETE FROM tokens WHERE name = ?", (name,)).rowcount)
