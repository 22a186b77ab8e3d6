"""`Rate`, and the line in which this process's runs wait for a bucket of the journal."""

import asyncio
import contextlib
import contextvars
import hashlib
import heapq
import logging
import math
import random
import re
import time
import weakref
from dataclasses import dataclass, field
from functools import cached_property, partial

from ..durations import Duration, seconds
from ..errors import ConfigError, ProviderError, RunFailed
from ..journal import buckets
from ..journal.buckets import Grant, Limit
from ..journal.database import Connection
from ..journal.store import Store
from .gate import Gate

_RATE = re.compile(r" *(\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,15}(?:\.\d{1,9})?) */ *(\d{0,6}) *([a-z]+) *")
_PERIODS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_PERIODS |= {"h": 3600, "hour": 3600, "d": 86_400, "day": 86_400}
_LEAST_BURST = 0.25  # seconds' worth, so that a waiter who wakes late loses nothing
_LOOK_SECONDS = 1.0
_EARLY_SECONDS = 1.5  # more than a worker may take to see that a run is due

log = logging.getLogger("tightrein")


@dataclass(frozen=True, kw_only=True)
class Rate:
    """Limits that all who share a journal keep to together. Each is written like "600/min", "10/s" or "5/10s".

    Args:
        requests: Of a `Model`.
        tokens: Of a `Model`, read and written.
        starts: Of an agent, workflow or graph: its new runs.
        wait: The longest that one model call, or one start, waits. Then the run fails, and can be resumed.
    """

    requests: str | None = None
    tokens: str | None = None
    starts: str | None = None
    wait: Duration = "10m"

    def __post_init__(self) -> None:
        self._limits, self._seconds  # noqa: B018  (so that a mistake is reported now)

    @cached_property
    def _limits(self) -> dict[str, Limit]:
        given = {"requests": self.requests, "tokens": self.tokens, "starts": self.starts}
        return {name: _limit(name, text) for name, text in given.items() if text is not None}

    @cached_property
    def _seconds(self) -> float:
        return seconds(self.wait, "Rate(wait=): ")


def _limit(name: str, text: object) -> Limit:
    if isinstance(text, str) and (match := _RATE.fullmatch(text)):
        count, period = float(match[1].replace(",", "")), int(match[2] or 1) * _PERIODS.get(match[3], 0)
        if count and period:
            # Spread out, since providers hold a limit for the minute over shorter times too.
            return Limit(count / period, max(period / 20, _LEAST_BURST))
    raise ConfigError(f'Rate({name}={text!r:.80}) must be a count above zero per s, min, h or day, such as "600/min".')


def key_of(*names: object) -> str:
    """A digest, since an address may have a secret in its path."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


@dataclass(order=True)
class _Waiter:
    came: float
    limits: dict[str, Limit] = field(compare=False)
    tokens: int = field(compare=False)
    turn: "asyncio.Future[Grant]" = field(compare=False)
    asked: "asyncio.Future[Grant] | None" = field(default=None, compare=False)


class Line:
    """One task for each event loop asks the journal, for those at the front. The others only sleep."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.paced = False  # whether the provider is known to be refusing calls
        self.paused_until = 0.0
        self.excess = 256.0  # the tokens that calls have lately used beyond the estimate of their input
        self._look_at, self._warn_at = time.monotonic() + _LOOK_SECONDS, 0.0
        self._queues: dict[asyncio.AbstractEventLoop, tuple[list[_Waiter], asyncio.Event, asyncio.Task[None]]] = {}

    def look(self, store: Store) -> None:
        """Learns now and then of other processes' refusals, inside a commit that is being made anyway."""
        if (now := time.monotonic()) > self._look_at:
            self._look_at = now + _LOOK_SECONDS
            store.commits.submit(partial(buckets.is_paced, key=self.key)).add_done_callback(self._looked)

    def _looked(self, found: "asyncio.Future[bool]") -> None:
        self.paced |= not found.exception() and found.result()

    async def wait(self, gate: Gate, rate: Rate, tokens: int, came: float, until: float) -> Grant | None:
        """None if there was no room by `until`. Those who `came` first go first."""
        if self.paused_until > until:
            return None
        if gate.loop not in self._queues:
            task = gate.loop.create_task(self._serve(gate.store, gate.loop), context=contextvars.Context())
            self._queues[gate.loop] = [], asyncio.Event(), task
        waiters, news, _ = self._queues[gate.loop]
        heapq.heappush(waiters, waiter := _Waiter(came, rate._limits, tokens, gate.loop.create_future()))
        if waiters[0] is waiter:
            news.set()
        try:
            await asyncio.wait([waiter.turn], timeout=0.05)  # so short a wait is not worth an entry
            if not waiter.turn.done():
                rest = asyncio.wait([waiter.turn], timeout=max(until - time.time(), 0))
                await (gate.off_the_clock("rate limit", rest) if gate.record.opened else gate.within(None, rest))
            if waiter.asked and not waiter.turn.done():  # a slow journal is not a full bucket
                await asyncio.wait([waiter.asked])
            return waiter.turn.result() if waiter.turn.done() else None
        finally:
            if waiter.turn.cancel() and waiters and waiters[0] is waiter:
                news.set()

    async def _serve(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        waiters, news, _ = self._queues[loop]
        batch = 32  # how many are put to the journal at once
        try:
            while waiters:
                news.clear()
                front = [heapq.heappop(waiters) for _ in range(min(len(waiters), batch))]
                if not (front := [each for each in front if not each.turn.done()]):
                    continue
                calls = [(each.limits, each.tokens) for each in front]
                asked = store.commits.submit(partial(buckets.take, key=self.key, calls=calls))
                for each in front:
                    each.asked = asked
                try:
                    grant = await asked
                except Exception as error:
                    for each in front:
                        if not each.turn.done():
                            each.turn.set_exception(error)
                    continue
                self.paced, self.paused_until, batch = grant.paced, grant.paused_until, 2 * grant.calls + 32
                for place, each in enumerate(front):
                    if place >= grant.calls and not each.turn.done():
                        heapq.heappush(waiters, each)
                    elif not each.turn.done():
                        each.turn.set_result(grant)
                if grant.wait and waiters:
                    # The jitter gives each process its chance, and lets several calls share a transaction.
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(grant.at + grant.wait - time.time() + random.uniform(0, 0.03)):
                            await news.wait()
        finally:
            del self._queues[loop]

    async def correct(self, gate: Gate, limit: Limit, tokens: int) -> None:
        await gate.store.commits.submit(partial(buckets.correct, key=self.key, limit=limit, tokens=tokens))
        if tokens < 0 and (queue := self._queues.get(gate.loop)):
            queue[1].set()

    async def slow(self, gate: Gate, error: ProviderError, sent: float, counted: bool, tries: int) -> None:
        if (now := time.monotonic()) > self._warn_at:
            self._warn_at = now + 60
            log.warning("%s Calls to it are being slowed.", error)
        pause = error.retry_after or 0
        # Whole seconds were rounded up. The refused call waits them out, but the others need not lose the last one.
        pause -= pause >= 1 and pause % 1 == 0
        self.paced = True
        await gate.store.commits.submit(lambda db: buckets.slow(db, self.key, sent, counted, pause, tries))
        self.paced = True  # an answer from before the refusal may have said otherwise


_lines: "weakref.WeakKeyDictionary[Store, dict[str, Line]]" = weakref.WeakKeyDictionary()


def line_for(store: Store, key: str) -> Line:
    lines = _lines.get(store) or _lines.setdefault(store, {})
    return lines.get(key) or lines.setdefault(key, Line(key))


def start_limit(rate: Rate | None, owner: str) -> Rate | None:
    if rate is not None and not (isinstance(rate, Rate) and set(rate._limits) == {"starts"}):
        raise ConfigError(f'The rate of {owner} must be like Rate(starts="10/s"). Requests and tokens are a Model\'s.')
    return rate


def time_in_queue(db: Connection, agent: str, rate: Rate | None) -> float:
    """How long a new task is kept from the workers, so that it holds a slot only for the last of its wait to start."""
    return max(buckets.book(db, key_of(agent), rate._limits["starts"]) - _EARLY_SECONDS, 0) if rate else 0


async def wait_to_start(gate: Gate, rate: Rate) -> None:
    """A run that was accepted into the queue, or a child of one, waits for as long as it takes."""
    until = math.inf if gate.line[-1].row.served else time.time() + rate._seconds
    if not await line_for(gate.store, key_of(gate.row.agent)).wait(gate, rate, 0, gate.row.created, until):
        failure = RunFailed(
            f"{gate.row.agent!r} may start {rate.starts}, and this run's turn did not come within {rate._seconds:g} s. "
            "Resume it later, or raise Rate(starts=) or Rate(wait=)."
        )
        failure.reason = "rate"
        raise failure
