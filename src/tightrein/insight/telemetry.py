"""Follows the runs that this process owns, from a thread of its own that only reads the journal."""

import atexit
import contextlib
import json
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator
from functools import cache
from typing import Any, Self

from ..errors import ConfigError
from ..gate.claims import watchers
from ..gate.stand_in import standing
from ..journal.database import Connection
from ..journal.entries import Ended, Entry, Imported, Noted, Opened
from ..journal.store import TREE, Row, Store, Tree
from ..masking import describe
from .spans import Span, Trace, line

_POLL_SECONDS = 0.5
_CLOSE_SECONDS = 10
_MOST_WAITING = 100_000  # runs; past that a stuck handler loses the oldest, and memory stays bounded

log, runs_log = logging.getLogger("tightrein"), logging.getLogger("tightrein.runs")


class Follower:
    """Reads a root and all below it, and gives what came after the entries in `before`."""

    def __init__(self, store: Store, row: Row, before: Tree) -> None:
        self.store, self.row, self.over = store, row, False
        self._trace, self._seq, self._opened = Trace(), 0, 0
        self._old: Counter[int] = Counter()
        for each, bodies in before:
            # Decisions that were made while the run had no owner are news.
            late = ('{"kind":"decided"', '{"kind":"noted"')
            self._old[each.key] = max(n for n, body in enumerate(bodies, 1) if not body.startswith(late))

    def news(self, *, one_owner: bool) -> Iterator[tuple[Row, Entry] | Span]:
        now, live, found = self.store.database.read(self._read)
        self.over = not (now and live and now.epoch == self.row.epoch)
        for *columns, self._seq, body in found:
            row, [entry] = Row(*columns), self.store.decode([body])
            self._old[row.key] -= 1
            is_new = self._old[row.key] < 0 and not isinstance(entry, Noted | Imported)
            ours = one_owner and is_new and row.key == self.row.key
            self._opened += ours and isinstance(entry, Opened)
            if self._opened > 1:  # another owner's, which tells of its own work
                return
            spans = list(self._trace.add(row, entry))
            if is_new:
                yield row, entry
                yield from spans
            if ours and isinstance(entry, Ended) and entry.status != "cancelled":
                self.over = True
                return
        if now and not live and (now.status == "cancelled" or not one_owner):
            yield from self._trace.finish("cancelled" if now.status == "cancelled" else "crash")

    def _read(self, db: Connection) -> tuple[Row | None, bool, list[tuple[Any, ...]]]:
        now, key = self.store.find(db, self.row.scope, self.row.id), self.row.key
        sql = f"""SELECT runs.*, seq, body FROM runs JOIN entries ON run = key
            WHERE key IN {TREE} AND seq > ? ORDER BY seq"""
        return now, bool(now and self.store.is_live(now)), db.execute(sql, (key, self._seq)).fetchall()


class Telemetry:
    """Exports every run that this process starts or resumes, until it is closed or the process ends.

    Args:
        logs: One line of JSON for each entry, through the logger `tightrein.runs`.
        spans: An OpenTelemetry `TracerProvider`, or True for the global one, or else for the `OTEL_` variables.
        content: Also export inputs, replies, arguments, results and the text of errors.
    """

    def __init__(self, *, logs: bool = False, spans: object = False, content: bool = False) -> None:
        if not (logs or spans):
            raise ConfigError("Telemetry has nothing to export. Pass logs=True, spans=True, or both.")
        self._logs, self._content, self._sender = logs, content, None
        if spans:
            from .otel import Sender

            self._sender = Sender(None if spans is True else spans, content)
        if logs:
            runs_log.setLevel(runs_log.level or logging.INFO)
            if not runs_log.hasHandlers():
                runs_log.addHandler(logging.StreamHandler())
        self._arrivals: deque[tuple[int, Follower]] = deque(maxlen=_MOST_WAITING)
        self._closing, self._warned = threading.Event(), False
        self._threads: dict[int, threading.Thread] = {}  # by process, since a fork leaves the thread behind
        watchers.append(self._watch)
        atexit.register(self.close)

    def close(self) -> None:
        """Exports what has been committed so far, and stops. It waits for 10 s at most."""
        if self._watch in watchers:
            watchers.remove(self._watch)
            atexit.unregister(self.close)
            self._closing.set()
            if thread := self._threads.get(os.getpid()):
                thread.join(_CLOSE_SECONDS)
            elif self._sender:
                self._sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self, store: Store, row: Row, before: Tree) -> None:
        if standing.get():  # a replay or an eval, which would add made-up calls to a real trace
            return
        with self._shielded():
            if (pid := os.getpid()) not in self._threads:
                thread = threading.Thread(target=self._serve, name="tightrein-telemetry", daemon=True)
                if self._threads.setdefault(pid, thread) is thread:
                    thread.start()
            self._arrivals.append((pid, Follower(store, row, before)))

    def _serve(self) -> None:
        following: list[Follower] = []
        closing = False
        while not closing:
            closing = self._closing.wait(_POLL_SECONDS)
            arrived = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
            following += [follower for pid, follower in arrived if pid == os.getpid()]
            following = [follower for follower in following if self._export(follower)]
        if self._sender:
            with self._shielded():
                self._sender.close()

    def _export(self, follower: Follower) -> bool:
        """Whether there may be more."""
        with self._shielded():
            for each in follower.news(one_owner=True):
                with self._shielded():
                    if isinstance(each, Span) and self._sender:
                        self._sender.send(each)
                    elif not isinstance(each, Span) and self._logs:
                        fields = line(*each, self._content)
                        runs_log.info("%s", json.dumps(fields), extra={"tightrein": fields})
            return not follower.over
        return False

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                log.warning("Some telemetry was lost, and runs go on without it: %s", describe(error))


@cache
def from_setting(setting: str) -> Telemetry:
    """What TIGHTREIN_TELEMETRY asks of the command line."""
    words = set(setting.replace(",", " ").lower().split())
    if not words & {"logs", "spans"} or words - {"logs", "spans", "content"}:
        raise ConfigError(f"TIGHTREIN_TELEMETRY={setting} must list logs, spans or both, and may add content.")
    return Telemetry(logs="logs" in words, spans="spans" in words, content="content" in words)
