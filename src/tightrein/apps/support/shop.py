"""The shop's database, seeded with sample orders, and its rule for when a parcel is lost."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Literal, NamedTuple

Remedy = Literal["refunded", "reshipped"]

SAMPLE_CUSTOMER = "sample"
LOST_AFTER_DAYS = 7

_SCHEMA = (
    "CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, fen INTEGER, in_stock INTEGER)",
    "CREATE TABLE scans (order_id TEXT, day TEXT, place TEXT, event TEXT)",
    # One row an order, so no order is made good twice, whatever the ticket.
    "CREATE TABLE remedies (order_id TEXT PRIMARY KEY, kind TEXT, run_id TEXT)",
)
# Order, customer, item, price in fen, in stock, and scans as (days ago, place, event).
_SAMPLES = (
    (
        "A1001",
        SAMPLE_CUSTOMER,
        "electric kettle",
        12900,
        True,
        [(14, "Shenzhen", "picked up"), (12, "Wuhan", "sorted")],
    ),
    ("A1002", SAMPLE_CUSTOMER, "wool scarf", 8900, False, [(20, "Hangzhou", "picked up"), (17, "Nanjing", "sorted")]),
    ("A1003", SAMPLE_CUSTOMER, "desk lamp", 15900, True, [(2, "Foshan", "picked up"), (0, "Changsha", "sorted")]),
    ("A1004", SAMPLE_CUSTOMER, "headphones", 39900, True, [(6, "Suzhou", "picked up"), (3, "Chengdu", "delivered")]),
    ("A1005", SAMPLE_CUSTOMER, "tea set", 26800, True, [(11, "Xiamen", "picked up"), (9, "Nanchang", "sorted")]),
    ("B2001", "other", "backpack", 21900, True, [(15, "Beijing", "picked up"), (13, "Zhengzhou", "sorted")]),
)


class Scan(NamedTuple):
    day: str
    place: str
    event: str


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    price: str
    in_stock: bool
    scans: list[Scan]
    remedy: Remedy | None
    remedy_run: str | None

    @property
    def state(self) -> Remedy | Literal["delivered", "lost", "in transit", "not shipped"]:
        if self.remedy or not self.scans:
            return self.remedy or "not shipped"
        last = self.scans[-1]
        if last.event == "delivered":
            return "delivered"
        return "lost" if (date.today() - date.fromisoformat(last.day)).days >= LOST_AFTER_DAYS else "in transit"


def find(customer: str | None, order_id: str) -> Order | None:
    """One of this customer's orders. Another customer's looks the same as none."""
    with _connect() as db:
        row = db.execute(
            """SELECT id, item, fen, in_stock, kind, run_id FROM orders LEFT JOIN remedies ON order_id = id
            WHERE id = ? AND customer = ?""",
            (order_id, customer or SAMPLE_CUSTOMER),
        ).fetchone()
        if row is None:
            return None
        scans = db.execute("SELECT day, place, event FROM scans WHERE order_id = ? ORDER BY day, rowid", (order_id,))
        id, item, fen, in_stock, remedy, run_id = row
        price = f"¥{fen // 100}.{fen % 100:02}"
        return Order(id, item, price, bool(in_stock), [Scan(*scan) for scan in scans], remedy, run_id)


def make_good(order_id: str, remedy: Remedy, run_id: str) -> bool:
    """False if the order was already refunded or reshipped."""
    with _connect() as db:
        sql = "INSERT INTO remedies VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        return bool(db.execute(sql, (order_id, remedy, run_id)).rowcount)


@contextlib.contextmanager
def _connect() -> Iterator[sqlite3.Connection]:
    path = Path(os.environ.get("TIGHTREIN_SHOP") or ".tightrein/shop.db")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
            _seed(db)
        yield db


def _seed(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        db.execute(statement)
    for *order, scans in _SAMPLES:
        db.execute("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", order)
        rows = [(order[0], str(date.today() - timedelta(ago)), place, event) for ago, place, event in scans]
        db.executemany("INSERT INTO scans VALUES (?, ?, ?, ?)", rows)
