"""The chunks' vectors: made once, kept in the index, and fused with the keyword scores."""

import bisect
import functools
import logging
import os
import sqlite3
import threading
import time
from collections import defaultdict
from typing import Any

from ..errors import ProviderError
from .embeddings import Embeddings
from .encoders import OverBudget
from .index import Index, digest, passage

# Some models call any two texts 0.1 alike, and some 0.8. A query's likeness to these is what "unrelated" scores.
_UNRELATED = (
    "The heron folded a purple ladder beside the accordion, and seven turnips hummed.",
    "Marble elbows seldom whistle at a lukewarm comet, said the velvet wheelbarrow.",
    "苍鹭在手风琴旁边折起一架紫色的梯子，七根萝卜哼了起来。",
    "天鹅绒独轮车说，大理石的胳膊肘很少对着温吞的彗星吹口哨。",
)
_PAUSE = 30  # seconds without the provider after it failed, so that an outage does not slow every search

log = logging.getLogger("tightrein")


class Vectors:
    def __init__(self, index: Index, embeddings: Embeddings) -> None:
        self._index, self._embeddings, self._model = index, embeddings, embeddings.encoder.name
        self._filling: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._filled, self._paused_until = None, 0.0
        self._loaded: tuple[object, list[int], Any, Any] = (None, [], None, None)
        self._query = functools.lru_cache(256)(lambda query: self._encode([query])[0])

    def fill(self) -> None:
        """Embeds the chunks that have no vector, as far as the budget goes, and drops vectors that have no chunk."""
        with self._filling[os.getpid()], self._index.open() as db:
            if (version := _version(db)) == self._filled or time.monotonic() < self._paused_until:
                return
            have = {key for (key,) in db.execute("SELECT digest FROM vectors WHERE model = ?", [self._model])}
            probes = {digest(text.encode()): text for text in _UNRELATED}
            wanted = dict.fromkeys([*probes, *(key for (key,) in db.execute("SELECT digest FROM chunks ORDER BY id"))])
            missing, size = [key for key in wanted if key not in have], self._embeddings.encoder.batch
            for start in range(0, len(missing), size):
                try:
                    self._embed(db, missing[start : start + size], probes)
                except OverBudget as error:
                    log.warning("%d passages are found by keywords alone. %s", len(missing) - start, error)
                    break
            if len(wanted) > len(probes):  # a folder that is away for a moment must not be paid for again
                db.executemany("DELETE FROM vectors WHERE digest = ?", ([key] for key in have - wanted.keys()))
            if missing:
                embeddings = self._embeddings
                cost = "an unknown sum" if embeddings.cost is None else embeddings.cost
                log.info("%r has used %d tokens, costing %s", embeddings, embeddings.usage.input_tokens, cost)
            self._filled = version

    def fuse(self, db: sqlite3.Connection, query: str, k: int, scores: dict[int, float]) -> dict[int, float]:
        """Adds each chunk's likeness to its keyword score, and takes in chunks that are alike enough without one."""
        ids, matrix, unrelated = self._load(db)
        if not ids or time.monotonic() < self._paused_until:
            return scores
        try:
            vector = self._query(query)
            if len(vector) != matrix.shape[1]:
                raise ProviderError(f"The model's vectors have changed size. Delete {self._index.path}.")
        except ProviderError as error:
            log.warning("Searching by keywords alone. %s", error)
            return scores
        chance = min(float((unrelated @ vector).max()), 0.999)
        likeness = (matrix @ vector - chance) / (1 - chance)
        alike = (likeness >= self._embeddings.floor).nonzero()[0]
        places = [*alike[likeness[alike].argsort()[-k:]], *(bisect.bisect_left(ids, id) for id in scores)]
        found = {ids[place]: float(likeness[place]) for place in places if place < len(ids)}
        found = {id: value for id, value in found.items() if id in scores or value >= self._embeddings.floor}
        best = max(scores.values(), default=1)
        return {id: scores.get(id, 0) / best + max(found.get(id, 0), 0) for id in scores | found}

    def _embed(self, db: sqlite3.Connection, keys: list[bytes], probes: dict[bytes, str]) -> None:
        rows = {key: db.execute("SELECT text, heading FROM chunks WHERE digest = ?", [key]).fetchone() for key in keys}
        # A chunk may have gone meanwhile.
        if texts := {key: probes.get(key) or passage(*row) for key, row in rows.items() if row or key in probes}:
            vectors = zip(texts, self._encode(list(texts.values())), strict=True)
            with db:
                db.execute("BEGIN IMMEDIATE")
                made = ((self._model, key, vector.tobytes()) for key, vector in vectors)
                db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?)", made)

    def _encode(self, texts: list[str]) -> Any:
        import numpy

        try:
            vectors = numpy.array(self._embeddings.encoder.encode(texts), numpy.float32)
        except ProviderError as error:
            self._paused_until = time.monotonic() + _PAUSE * error.transient
            raise
        return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

    def _load(self, db: sqlite3.Connection) -> tuple[list[int], Any, Any]:
        import numpy

        version = _version(db), db.execute("SELECT max(rowid) FROM vectors").fetchone()
        if (loaded := self._loaded)[0] != version:
            one = "SELECT vector FROM vectors WHERE model = ? AND digest = ?"
            probes = [row[0] for text in _UNRELATED for row in db.execute(one, [self._model, digest(text.encode())])]
            ids, data = [], bytearray(b"".join(probes))
            every = "SELECT id, vector FROM chunks CROSS JOIN vectors USING (digest) WHERE model = ? ORDER BY id"
            for id, vector in db.execute(every, [self._model]):
                if probes and len(vector) == len(probes[0]):
                    ids.append(id)
                    data += vector
            matrix = numpy.frombuffer(data, numpy.float32).reshape(-1, len(probes[0]) // 4 if probes else 1)
            loaded = self._loaded = version, ids, matrix[len(probes) :], matrix[: len(probes)]
        return loaded[1:]


def _version(db: sqlite3.Connection) -> Any:
    return db.execute("SELECT version FROM about").fetchone()[0]
