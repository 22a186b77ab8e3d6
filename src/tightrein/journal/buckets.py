"""Token buckets that all processes share, and the pace that one learns from refusals. All run inside a transaction."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from .database import Connection

TABLES: tuple[str, ...] = ("CREATE TABLE buckets (key TEXT PRIMARY KEY, body TEXT NOT NULL)",)

_FIRST_PACE = 20.0
_HEADROOM = 1.25  # a refusal is free, and capacity that goes unused is lost
_LEAST_PAUSE, _LONGEST_BACKOFF, _LONGEST_PAUSE = 0.1, 15.0, 60.0
_QUIET_SECONDS = 120.0


class Limit(NamedTuple):
    per_second: float
    burst: float  # in seconds


class Grant(NamedTuple):
    calls: int
    at: float
    wait: float  # until there is room for the next
    paced: bool  # whether a learnt pace is in force
    paused_until: float


class _Bucket(msgspec.Struct):
    # By limit, what was owed and when. A call goes if the debt is small, whatever its own size, so none is starved.
    debts: dict[str, tuple[float, float]] = {}
    pace: float = 0  # requests a second, or 0 while the provider refuses none
    learnt: float = 0  # what the provider was seen to take
    refused: float = 0  # when the last round of refusals began
    until: float = 0  # the end of the pause after it
    judged: bool = True  # whether that round has been learnt from
    stalled: float = 0  # since when nothing has got through
    since: float = 0  # the round from which `passed` counts
    passed: int = 0
    passed_before: int = 0  # as of the last round

    def owed(self, name: str, limit: Limit, now: float) -> float:
        debt, at = self.debts.get(name, (0, now))
        return max(debt - max(now - at, 0) * limit.per_second, 0)

    def judge(self) -> None:
        """The provider was full at each round of refusals, so what got through between two is its rate."""
        if not self.since:
            self.since, self.stalled, self.passed = self.refused, self.refused, 0
        elif self.passed <= self.passed_before:
            self.until = max(self.until, self.refused + min((self.refused - self.stalled) / 2, _LONGEST_BACKOFF))
        else:
            self.stalled = self.refused
            if self.passed >= 5 and (seconds := self.refused - self.since) >= 0.5:
                self.learnt = max(self.passed / seconds, (self.learnt or _FIRST_PACE) / 2)  # one count may mislead
                self.since, self.passed = self.refused, 0
        self.pace, self.passed_before, self.judged = self.learnt * _HEADROOM or _FIRST_PACE, self.passed, True
        self.debts.pop("pace", None)  # what a fast pace ran up would take a slow one seconds to pay

    def probe(self) -> None:
        """Raises the pace for a call that goes: fast while nothing is known, and gently near what was learnt."""
        self.passed += 1
        gain = 4 if not self.learnt else 0.1 if self.passed < max(3 * self.learnt, 10) else 0.7
        self.pace += gain * min(self.pace / 5, 1)


@contextmanager
def _changing(db: Connection, key: str) -> Iterator[tuple[_Bucket, float]]:
    db.lock(f"bucket {key}")
    bucket, now = _read(db, key), time.time()
    if now > bucket.until + _QUIET_SECONDS:
        bucket = _Bucket(bucket.debts)
    yield bucket, now
    sql = "INSERT INTO buckets VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET body = excluded.body"
    db.execute(sql, (key, msgspec.json.encode(bucket).decode()))


def _read(db: Connection, key: str) -> _Bucket:
    rows = db.execute("SELECT body FROM buckets WHERE key = ?", (key,)).fetchall()
    return msgspec.json.decode(rows[0][0], type=_Bucket) if rows else _Bucket()


def is_paced(db: Connection, key: str) -> bool:
    return time.time() < _read(db, key).until + _QUIET_SECONDS


def take(db: Connection, key: str, calls: Sequence[tuple[Mapping[str, Limit], int]]) -> Grant:
    """Lets go as many of the calls, in order, as there is room for now. Each comes with its limits and its tokens."""
    with _changing(db, key) as (bucket, now):
        if not bucket.judged and now >= bucket.until:  # by now the refusals of the calls in flight are in
            bucket.judge()
        elif bucket.pace and now > max(bucket.until, bucket.debts.get("pace", (0, 0))[1]) + 1 + 2 / bucket.pace:
            bucket.learnt = bucket.since = 0  # nobody was waiting, so the count would show demand and not supply
        count, wait = 0, max(bucket.until - now, 0)
        pace = {"pace": Limit(bucket.pace, _LEAST_PAUSE)} if bucket.pace else {}
        for own, tokens in () if wait else calls:
            limits = {**own, **pace}
            owed = {name: bucket.owed(name, limit, now) for name, limit in limits.items()}
            wait = max([0, *(owed[name] / limit.per_second - limit.burst for name, limit in limits.items())])
            if wait:
                break
            bucket.debts |= {name: (debt + (tokens if name == "tokens" else 1), now) for name, debt in owed.items()}
            count += 1
            if bucket.pace:
                bucket.probe()
        return Grant(count, now, wait, bool(bucket.pace), bucket.until)


def book(db: Connection, key: str, limit: Limit) -> float:
    """Takes the next turn, however far off, and gives the seconds until it."""
    with _changing(db, key) as (bucket, now):
        owed = bucket.owed("booked", limit, now)
        bucket.debts["booked"] = owed + 1, now
        return owed / limit.per_second - limit.burst


def correct(db: Connection, key: str, limit: Limit, tokens: int) -> None:
    """Takes more tokens, or gives some back."""
    with _changing(db, key) as (bucket, now):
        bucket.debts["tokens"] = max(bucket.owed("tokens", limit, now) + tokens, 0), now


def slow(db: Connection, key: str, sent: float, counted: bool, pause: float, tries: int) -> None:
    """Notes a refusal. Those of calls that were already on their way at an earlier one belong to its round."""
    with _changing(db, key) as (bucket, now):
        bucket.passed -= counted and sent > bucket.since
        if sent > bucket.refused:
            bucket.refused, bucket.judged, bucket.pace = now, False, bucket.pace or _FIRST_PACE
            # A large request that is refused again and again needs the small ones to leave it room.
            pause = max(pause, min(_LEAST_PAUSE * 2 ** min(max(tries - 4, 0), 10), _LONGEST_BACKOFF))
        bucket.until = max(bucket.until, now + min(pause, _LONGEST_PAUSE))
