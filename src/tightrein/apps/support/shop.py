"""The shop's database, seeded with sample orders, and its rule for when a parcel is lost."""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path
from typing import Literal, NamedTuple

Remedy = Literal["refunded", "reshipped"]

SAMPLE_CUSTOMER = "sample"
LOST_AFTER_DAYS = 7
ZONE = timezone(timedelta(hours=8))  # days are the shop's, wherever the server is

_SCHEMA = (
    "CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, fen INTEGER, in_stock INTEGER)",
    # `day` is an ISO date or time. A sample's is a number of days ago instead, so that it never goes stale.
    "CREATE TABLE scans (order_id TEXT, day TEXT, place TEXT, event TEXT)",
    # One row an order, so no order is made good twice, whatever the ticket.
    "CREATE TABLE remedies (order_id TEXT PRIMARY KEY, kind TEXT, run_id TEXT)",
)
# Order, customer, item, price in fen, in stock, and scans as (days ago, place, event).
_SAMPLES = (
    ("A1001", SAMPLE_CUSTOMER, "electric kettle", 12900, 1, [(14, "Shenzhen", "picked up"), (12, "Wuhan", "sorted")]),
    ("A1002", SAMPLE_CUSTOMER, "wool scarf", 8900, 0, [(20, "Hangzhou", "picked up"), (17, "Nanjing", "sorted")]),
    ("A1003", SAMPLE_CUSTOMER, "desk lamp", 15900, 1, [(2, "Foshan", "picked up"), (0, "Changsha", "sorted")]),
    ("A1004", SAMPLE_CUSTOMER, "headphones", 39900, 1, [(6, "Suzhou", "picked up"), (3, "Chengdu", "delivered")]),
    ("A1005", SAMPLE_CUSTOMER, "tea set", 26800, 1, [(11, "Xiamen", "picked up"), (9, "Nanchang", "sorted")]),
    ("A1006", SAMPLE_CUSTOMER, "mug", 5900, 1, [(5, "Jingdezhen", "picked up"), (2, "Chengdu", "delivered")]),
    ("A1007", SAMPLE_CUSTOMER, "slippers", 7900, 1, [(8, "Yiwu", "picked up"), (5, "Chengdu", "delivered")]),
    ("A1008", SAMPLE_CUSTOMER, "umbrella", 6900, 1, [(33, "Shaoxing", "picked up"), (30, "Chengdu", "delivered")]),
    ("B2001", "other", "backpack", 21900, 1, [(15, "Beijing", "picked up"), (13, "Zhengzhou", "sorted")]),
    ("B2002", "other", "notebook", 2900, 1, [(4, "Ningbo", "picked up"), (1, "Xi'an", "delivered")]),
)


class Scan(NamedTuple):
    day: str
    place: str
    event: str


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    fen: int
    in_stock: bool
    scans: list[Scan]
    remedy: Remedy | None
    remedy_by: str | None  # the run or the call

    @property
    def price(self) -> str:
        return yuan(self.fen)

    @property
    def days_since_scan(self) -> int:
        return (now().date() - date.fromisoformat(self.scans[-1].day)).days

    @property
    def state(self) -> Remedy | Literal["delivered", "lost", "in transit", "not shipped"]:
        if self.remedy or not self.scans:
            return self.remedy or "not shipped"
        if self.scans[-1].event == "delivered":
            return "delivered"
        return "lost" if self.days_since_scan >= LOST_AFTER_DAYS else "in transit"


def now() -> datetime:
    return datetime.now(ZONE)


def yuan(fen: int) -> str:
    return f"¥{fen // 100}.{fen % 100:02}"


@dataclass(frozen=True)
class Shop:
    path: Path

    def find(self, customer: str | None, order_id: str) -> Order | None:
        """One of this customer's orders. Another customer's looks the same as none."""
        with self._connect() as db:
            row = db.execute(
                """SELECT id, item, fen, in_stock, kind, run_id FROM orders LEFT JOIN remedies ON order_id = id
                WHERE id = ? AND customer = ?""",
                (order_id, customer or SAMPLE_CUSTOMER),
            ).fetchone()
            if row is None:
                return None
            rows = db.execute("SELECT day, place, event FROM scans WHERE order_id = ? ORDER BY rowid", (order_id,))
            timed = sorted(((_moment(day), place, event) for day, place, event in rows), key=lambda scan: scan[0])
        id, item, fen, in_stock, remedy, by = row
        scans = [Scan(str(moment.date()), place, event) for moment, place, event in timed]
        return Order(id, item, fen, bool(in_stock), scans, remedy, by)

    def make_good(self, order_id: str, remedy: Remedy, by: str) -> bool:
        """False if the order was already refunded or reshipped."""
        with self._connect() as db:
            sql = "INSERT INTO remedies VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            return bool(db.execute(sql, (order_id, remedy, by)).rowcount)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(self.path, timeout=30)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                _seed(db)
            yield db


def _moment(day: str) -> datetime:
    if day.isdigit() and len(day) < 8:  # eight digits are an ISO date
        return datetime.combine(now().date() - timedelta(int(day)), time(), ZONE)
    moment = datetime.fromisoformat(day)
    return moment.astimezone(ZONE) if moment.tzinfo else moment.replace(tzinfo=ZONE)


def _seed(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        db.execute(statement)
    for *order, scans in _SAMPLES:
        db.execute("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", order)
        db.executemany("INSERT INTO scans VALUES (?, ?, ?, ?)", [(order[0], *scan) for scan in scans])
