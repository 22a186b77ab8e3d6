"""The side tables of what was sent to webhooks and channels, and of each schedule's last tick."""

import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple

from .database import Connection

TABLES: tuple[str, ...] = (
    # `target` is a digest, since a channel's URL is a secret. `due` is the next try, and null once there is none.
    """CREATE TABLE notices (
        run INTEGER NOT NULL, target TEXT NOT NULL, id TEXT NOT NULL, made REAL NOT NULL, due REAL, text TEXT,
        PRIMARY KEY (run, target, id))""",
    "CREATE TABLE ticks (schedule TEXT PRIMARY KEY, tick REAL NOT NULL, run_id TEXT NOT NULL)",
    "CREATE TABLE expiries (agent TEXT PRIMARY KEY, seconds REAL NOT NULL)",  # what its parked runs were visited with
)
ALERTS = 0  # stands for the run of a notice that has none
_SENDING_SECONDS = 60  # for which a sender has a notice to itself
_ALERT_SECONDS = 31 * 86_400  # no cap's period is longer


class Notice(NamedTuple):
    run: int
    target: str
    id: str
    made: float
    due: float | None
    text: str | None  # an alert's; any other is read from its run


def claim(db: Connection, run: int, target: str, ids: Iterable[str]) -> tuple[list[Notice], float | None]:
    """Takes those of the notices that are new or due. Also gives the time when the next of the others is."""
    db.lock(f"notices {run} {target}")
    now, rows = time.time(), db.execute("SELECT * FROM notices WHERE run = ? AND target = ?", (run, target))
    known = {notice.id: notice for notice in map(Notice._make, rows.fetchall())}
    wanted = known.values() if run == ALERTS else [known.get(id, Notice(run, target, id, now, 0, None)) for id in ids]
    taken = [notice for notice in wanted if notice.due is not None and notice.due <= now]
    plan(db, taken, now + _SENDING_SECONDS)
    return taken, min((notice.due for notice in wanted if notice.due and notice.due > now), default=None)


def plan(db: Connection, notices: Iterable[Notice], due: float | None) -> None:
    sql = "INSERT INTO notices VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (run, target, id) DO UPDATE SET due = excluded.due"
    for notice in notices:
        db.execute(sql, tuple(notice._replace(due=due)))


def keep_alerts(db: Connection, texts: Iterable[str], targets: list[str]) -> None:
    now = time.time()
    plan(db, [Notice(ALERTS, each, secrets.token_hex(8), now, now, text) for text in texts for each in targets], now)


def set_expiry(db: Connection, agent: str, seconds: float) -> None:
    """After a change, has the workers look again at the runs that are already parked."""
    sql = """INSERT INTO expiries VALUES (?, ?)
        ON CONFLICT (agent) DO UPDATE SET seconds = excluded.seconds WHERE expiries.seconds != excluded.seconds"""
    if db.execute(sql, (agent, seconds)).rowcount and seconds:
        sql = "UPDATE runs SET due = ? WHERE status = 'waiting' AND parent IS NULL AND agent = ?"
        db.execute(sql, (time.time(), agent))


def tidy(db: Connection) -> None:
    """Forgets the notices of pruned runs, and alerts that are sent or stale."""
    gone = "run != :alerts AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.key = notices.run)"
    sql = f"DELETE FROM notices WHERE ({gone}) OR (run = :alerts AND (due IS NULL OR made < :stale))"
    db.execute(sql, {"alerts": ALERTS, "stale": time.time() - _ALERT_SECONDS})


def last_tick(db: Connection, schedule: str) -> tuple[float, str]:
    """The last tick that was decided, or else the schedule's first start, and the id of its last run. Locks both."""
    db.lock(f"schedule {schedule}")
    db.execute("INSERT INTO ticks VALUES (?, ?, '') ON CONFLICT DO NOTHING", (schedule, time.time()))
    tick, run_id = db.execute("SELECT tick, run_id FROM ticks WHERE schedule = ?", (schedule,)).fetchone()
    return tick, run_id


def mark_tick(db: Connection, schedule: str, tick: float, run_id: str) -> None:
    db.execute("UPDATE ticks SET tick = ?, run_id = ? WHERE schedule = ?", (tick, run_id, schedule))
