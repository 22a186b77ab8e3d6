"""The SQLite file that holds the chunks of some documents, and keeping it level with them."""

import contextlib
import hashlib
import importlib.metadata
import os
import sqlite3
import time
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..errors import ConfigError
from .blocks import Chunk, chunks
from .files import UNSETTLED
from .readers import load, read
from .terms import terms

_FORMAT = 2  # raise it with any change to the readers, the chunks or the terms
_APPLICATION = 0x5452_4B31
_BUSY_SECONDS = 600  # another process may be indexing a large file
_BATCH = 4_000  # chunks in one transaction
_TABLES = {
    "about": "TABLE about (format TEXT, roots BLOB, chunks INTEGER, terms INTEGER, version BLOB)",
    "files": "TABLE files (path BLOB PRIMARY KEY, stamp TEXT, digest BLOB, problem TEXT) WITHOUT ROWID",
    "chunks": "TABLE chunks (id INTEGER PRIMARY KEY, path BLOB, digest BLOB, text TEXT, heading TEXT, page INTEGER)",
    "postings": "VIRTUAL TABLE postings USING fts5(terms, content='', tokenize='ascii')",
    # FTS5 can count a term's chunks only by reading through all of them.
    "counts": "TABLE counts (term TEXT PRIMARY KEY, chunks INTEGER) WITHOUT ROWID",
}

Known: TypeAlias = dict[str, tuple[str, bytes, str]]  # a stamp, a digest and a problem, by path


class _Change(NamedTuple):
    path: bytes
    stamp: str | None  # None for a file that is gone
    digest: bytes = b""
    problem: str = ""
    chunks: list[Chunk] | None = None  # None if the content is what it was


def context(roots: bytes, path: bytes, heading: str) -> str:
    """What a chunk is found by besides its own text: its file's path below the root, and its headings."""
    folders = (os.path.join(root, b"") for root in roots.split(b"\n"))
    name = next((path[len(folder) :] for folder in folders if path.startswith(folder)), os.path.basename(path))
    return f"{os.path.splitext(os.fsdecode(name))[0]}\n{heading}"


def passage(text: str, heading: str) -> str:
    """What is embedded. It leaves out the file's name, so that renaming costs nothing."""
    return f"{heading}\n{text}".strip()


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


class Index:
    def __init__(self, path: Path, roots: Iterable[str]) -> None:
        self.path, self._roots = path, os.fsencode("\n".join(sorted(roots)))
        # Removing a chunk takes the very terms that it was added with.
        self._format = f"{_FORMAT} {importlib.metadata.version('snowballstemmer')} {unicodedata.unidata_version}"

    @contextlib.contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        """A connection for one job, so that none is shared between threads or kept across a fork."""
        try:
            if not self.path.exists():
                self._create_file()
            with contextlib.closing(sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = NORMAL")
                if not self._is_ready(db):
                    self._create_tables(db)
                yield db
        except (sqlite3.Error, OSError) as error:
            raise ConfigError(
                f"The index {self.path} cannot be used: {error}. If it is damaged, delete it and it will be rebuilt. "
                "Or pass index= a file that you can write."
            ) from None

    def stamps(self, only: Iterable[str] | None = None) -> Known:
        """What the index holds of every file, or of `only` some."""
        with self.open() as db:
            one = "SELECT * FROM files WHERE path = ?"
            some = (row for path in only or () for row in db.execute(one, [os.fsencode(path)]))
            return {
                os.fsdecode(row[0]): row[1:] for row in (db.execute("SELECT * FROM files") if only is None else some)
            }

    def update(self, known: Known, found: dict[str, str], *, retry: bool = False) -> list[str]:
        """Brings the index level with the stamps in `found`, and returns the paths that changed.

        `known` must be the older of the two, or a file that another thread has just added would seem to be gone.
        """
        with self.open() as db:
            batch = [_Change(os.fsencode(path), None, chunks=[]) for path in known.keys() - found.keys()]
            changed, size = [], 0
            for path, stamp in found.items():
                old_stamp, old_digest, old_problem = known.get(path, (None, None, ""))
                if stamp != old_stamp or stamp == UNSETTLED or (retry and not old_digest):
                    change = _examine(path, stamp, old_digest, old_problem)
                    if change.chunks is not None or stamp != old_stamp:
                        batch.append(change)
                        size += 1 + len(change.chunks or ())
                if size >= _BATCH:
                    changed += _apply(db, batch)
                    batch, size = [], 0
            return changed + _apply(db, batch) if batch else changed

    def problems(self) -> dict[str, str]:
        with self.open() as db:
            return {
                os.fsdecode(path): why for path, why in db.execute("SELECT path, problem FROM files WHERE problem > ''")
            }

    def _create_file(self) -> None:
        for folder in reversed(self.path.parents[:2]):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.name == ".tightrein":
                (folder / ".gitignore").write_text("*\n")
        # Not `touch`: closing any handle on a file drops the locks that this process's connections hold on it.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))

    def _is_ready(self, db: sqlite3.Connection) -> bool:
        application, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
        ).fetchone()
        if not tables:
            return False
        if application != _APPLICATION:
            raise ConfigError(f"{self.path} is not an index of documents. Give index= a file of its own.")
        format, roots = db.execute("SELECT format, roots FROM about").fetchone()
        if roots != self._roots:
            raise ConfigError(f"{self.path} is the index of {os.fsdecode(roots)!r}. Delete it, or pass another index=.")
        return bool(format == self._format)

    def _create_tables(self, db: sqlite3.Connection) -> None:
        for tries_left in reversed(range(1_000)):
            try:
                db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # This pragma ignores the busy timeout when two processes create the file together.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                    raise
                time.sleep(0.01)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._is_ready(db):
                return
            for name, table in _TABLES.items():
                db.execute(f"DROP TABLE IF EXISTS {name}")
                db.execute(f"CREATE {table}")
            db.execute("CREATE INDEX chunks_by_path ON chunks (path)")
            db.execute("CREATE INDEX chunks_by_digest ON chunks (digest)")
            # Vectors were paid for, so they outlive a change of format.
            db.execute(
                "CREATE TABLE IF NOT EXISTS vectors (model TEXT, digest BLOB, vector BLOB, UNIQUE (model, digest))"
            )
            db.execute("INSERT INTO about VALUES (?, ?, 0, 0, randomblob(8))", [self._format, self._roots])
            db.execute(f"PRAGMA application_id = {_APPLICATION}")


def _examine(path: str, stamp: str, old_digest: bytes | None, old_problem: str) -> _Change:
    change = _Change(os.fsencode(path), stamp)
    try:
        data = load(Path(path))
        change = change._replace(digest=digest(data))
        if change.digest == old_digest:
            return change
        reading = read(Path(path), data)
        return change._replace(problem=reading.gap, chunks=list(chunks(reading.blocks)))
    except ConfigError as error:
        problem = str(error).encode(errors="replace").decode()
        return (
            change
            if (change.digest, problem) == (old_digest, old_problem)
            else change._replace(problem=problem, chunks=[])
        )


def _apply(db: sqlite3.Connection, batch: list[_Change]) -> list[str]:
    changed: list[str] = []
    counts: Counter[str] = Counter()
    (roots,) = db.execute("SELECT roots FROM about").fetchone()

    def post(id: int | None, path: bytes, text: str, heading: str, sign: int) -> None:
        found = terms(f"{context(roots, path, heading)}\n{text}")
        command = "delete" if sign < 0 else None
        db.execute("INSERT INTO postings (postings, rowid, terms) VALUES (?, ?, ?)", [command, id, " ".join(found)])
        db.execute("UPDATE about SET chunks = chunks + ?, terms = terms + ?", [sign, sign * len(found)])
        (counts.subtract if sign < 0 else counts.update)(set(found))
        if len(counts) > 400_000:
            _count(db, counts)

    with db:
        db.execute("BEGIN IMMEDIATE")
        for path, stamp, content, problem, pieces in batch:
            now = db.execute("SELECT digest, problem FROM files WHERE path = ?", [path]).fetchone()
            if pieces is None or (stamp and now == (content, problem)):  # another process may have been quicker
                db.execute("UPDATE files SET stamp = ? WHERE path = ? AND digest = ?", [stamp, path, content])
                continue
            for id, text, heading in db.execute(
                "SELECT id, text, heading FROM chunks WHERE path = ?", [path]
            ).fetchall():
                post(id, path, text, heading, -1)
            db.execute("DELETE FROM chunks WHERE path = ?", [path])
            db.execute("DELETE FROM files WHERE path = ?", [path])
            if stamp:
                db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", [path, stamp, content, problem])
            for text, heading, page in pieces:
                row = [path, digest(passage(text, heading).encode()), text, heading, page]
                post(
                    db.execute("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid, path, text, heading, 1
                )
            changed.append(os.fsdecode(path))
        _count(db, counts)
        if changed:
            db.execute("UPDATE about SET version = randomblob(8)")
    return changed


def _count(db: sqlite3.Connection, counts: Counter[str]) -> None:
    add = "INSERT INTO counts VALUES (?, ?) ON CONFLICT (term) DO UPDATE SET chunks = chunks + excluded.chunks"
    db.executemany(add, sorted(counts.items()))
    db.executemany("DELETE FROM counts WHERE term = ? AND chunks = 0", ([term] for term, n in counts.items() if n <= 0))
    counts.clear()
