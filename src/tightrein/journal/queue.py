"""The journal as a queue: a run is in it while its `due` is set. Every function runs inside a transaction."""

import time
from collections.abc import Collection

from .database import Connection
from .store import TREE, Row, Store


def due_runs(agents: Collection[str]) -> tuple[str, dict[str, object]]:
    """The query for the keys and agents of the runs that want a worker: those whose owner died, then by age."""
    names = {f"agent{index}": name for index, name in enumerate(agents)}
    ours = f"agent IN (:{', :'.join(names)})"
    sql = f"""SELECT key, agent, 0 AS since FROM runs
        WHERE served = 1 AND owner IS NOT NULL AND expires < :now AND status IN ('queued', 'running') AND {ours}
        UNION ALL SELECT key, agent, due FROM runs WHERE due <= :now AND (owner IS NULL OR expires < :now) AND {ours}
        ORDER BY since"""
    return sql, {"now": time.time(), **names}


def depth(db: Connection) -> dict[str, int]:
    """By agent, the runs that no worker has taken yet."""
    sql = "SELECT agent, count(*) FROM runs WHERE due IS NOT NULL AND status = 'queued' GROUP BY agent"
    return dict(db.execute(sql).fetchall())


def postpone(db: Connection, row: Row, until: float | None) -> Row | None:
    """Moves a run's next visit, unless someone else has since it was seen."""
    moved = db.execute("UPDATE runs SET due = ? WHERE key = ? AND due = ?", (until, row.key, row.due)).rowcount
    return row._replace(due=until) if moved else None


def adopt(db: Connection, key: int) -> None:
    db.execute("UPDATE runs SET served = 1 WHERE key = ?", (key,))


def waiting_turn(store: Store, db: Connection, scope: str, session: str) -> Row | None:
    return next(iter(store.rows(db, "WHERE scope = ? AND session = ? AND status = 'waiting'", scope, session)), None)


def put_off(db: Connection, row: Row, until: float) -> None:
    """For a run that is not taken up now, unless someone else has taken it since it was seen."""
    db.execute("UPDATE runs SET due = ? WHERE key = ? AND owner IS NULL AND due IS NOT NULL", (until, row.key))


def recover(db: Connection, row: Row, due: float) -> Row | None:
    """Puts a run whose owner died back into the queue, and counts the deaths since its last result."""
    kinds = " OR ".join(f"""body LIKE '{{"kind":"{kind}"%'""" for kind in ("model_result", "tool_result", "ended"))
    [(progress,)] = db.execute(f"SELECT count(*) FROM entries WHERE run IN {TREE} AND ({kinds})", (row.key,)).fetchall()
    deaths = (row.deaths if progress == row.progress else 0) + bool(row.owner)
    found = db.execute(
        """UPDATE runs SET status = 'queued', owner = NULL, epoch = epoch + :died, due = :due, deaths = :deaths,
        progress = :progress WHERE key = :key AND epoch = :epoch AND status = :status AND expires = :expires
        RETURNING *""",
        row._asdict() | {"died": int(bool(row.owner)), "due": due, "deaths": deaths, "progress": progress},
    ).fetchall()
    return Row(*found[0]) if found else None
