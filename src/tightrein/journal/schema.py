"""The journal's tables, in SQLite's types."""

import re

from ..errors import JournalError
from . import balances, buckets, notices, tokens

FORMAT = 1
TABLES = (
    """CREATE TABLE runs (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        scope TEXT NOT NULL, id TEXT NOT NULL, agent TEXT NOT NULL, session TEXT, turn INTEGER,
        status TEXT NOT NULL, created REAL NOT NULL,
        owner TEXT, epoch INTEGER NOT NULL, expires REAL NOT NULL, parent INTEGER,
        served INTEGER NOT NULL DEFAULT 0, due REAL, webhook TEXT,
        deaths INTEGER NOT NULL DEFAULT 0, progress INTEGER NOT NULL DEFAULT 0,
        UNIQUE (scope, id))""",
    "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX runs_by_session ON runs (scope, session, turn) WHERE session IS NOT NULL",
    "CREATE INDEX runs_by_due ON runs (due) WHERE due IS NOT NULL",
    "CREATE INDEX runs_queued ON runs (agent) WHERE due IS NOT NULL AND status = 'queued'",  # without the timers
    "CREATE INDEX runs_at_work ON runs (key) WHERE served = 1 AND owner IS NOT NULL",
    "CREATE INDEX runs_waiting ON runs (key) WHERE status = 'waiting'",
    "CREATE INDEX runs_waiting_by_agent ON runs (agent) WHERE status = 'waiting' AND parent IS NULL",
    "CREATE TABLE entries (seq INTEGER PRIMARY KEY, run INTEGER NOT NULL, once TEXT, body TEXT NOT NULL)",
    "CREATE INDEX entries_by_run ON entries (run /*pg , seq */)",
    "CREATE UNIQUE INDEX entries_once ON entries (run, once) WHERE once IS NOT NULL",
    "CREATE TABLE openings (digest TEXT PRIMARY KEY, body TEXT NOT NULL)",
    "CREATE TABLE tallies (run INTEGER PRIMARY KEY, upto BIGINT NOT NULL, body TEXT NOT NULL)",
    "CREATE TABLE pruned (scope TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (scope, id))",
    "CREATE TABLE images (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    """CREATE TABLE facts (
        scope TEXT NOT NULL, topic TEXT NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL, at REAL NOT NULL, run TEXT,
        PRIMARY KEY (scope, topic))""",
    """CREATE TABLE cache (
        scope TEXT NOT NULL, key TEXT NOT NULL, made REAL NOT NULL, expires REAL NOT NULL, used REAL NOT NULL,
        size INTEGER NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (scope, key))""",
    "CREATE INDEX cache_by_expiry ON cache (expires)",
    """CREATE TABLE cache_makers (
        scope TEXT NOT NULL, key TEXT NOT NULL, run INTEGER NOT NULL, epoch INTEGER NOT NULL, step TEXT NOT NULL,
        PRIMARY KEY (scope, key))""",
    "CREATE TABLE cache_size (at_most BIGINT NOT NULL)",
    "INSERT INTO cache_size VALUES (0)",
    """CREATE TABLE registers (
        scope TEXT NOT NULL, name TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, at REAL NOT NULL,
        PRIMARY KEY (scope, name, key))""",
    *balances.TABLES,
    *buckets.TABLES,
    *notices.TABLES,
    *tokens.TABLES,
)
NAMES = tuple(re.findall(r"CREATE TABLE (\w+)", " ".join(TABLES)))


def check_format(path: str, format: int) -> None:
    if format > FORMAT:
        raise JournalError(
            f"The journal {path} has format {format}, which is newer than this release reads ({FORMAT}). "
            "Upgrade tightrein."
        )
