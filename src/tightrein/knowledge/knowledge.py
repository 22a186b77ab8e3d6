"""`Knowledge`: documents that code or an agent can search."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..errors import ConfigError, ProviderError
from ..tools.declare import tool
from .embeddings import Embeddings
from .files import walk

Location: TypeAlias = str | os.PathLike[str]

_FEW = 200  # files that are looked over before every search
_LONGEST_QUERY = 2_000
_NOTHING = "The documents do not say: nothing relevant was found. Try other words, or say so. Do not guess."

log = logging.getLogger("tightrein")


@dataclass(frozen=True)
class Hit:
    """A passage, its file, the headings above it, and its page if it is from a PDF. Scores compare within a search."""

    text: str
    source: str
    score: float
    heading: str = ""
    page: int | None = None

    def __str__(self) -> str:
        where = filter(None, [self.source, self.page and f"page {self.page}", self.heading])
        return f"[{', '.join(map(str, where))}]\n{self.text}"


class Knowledge:
    """Text, Markdown, HTML, PDF and Word files, indexed now and kept up to date. In `tools=` it is a search tool.

        hits = Knowledge("docs/").search("How long does a refund take?")

    Args:
        path: A file, a folder, or a list of them.
        name: The tool's name.
        description: Tells the model what the documents are about.
        index: The index's file. By default one under `.tightrein/`.
        floor: The share of a query, weighted by rarity, that a passage must hold. Raise it for more empty results.
        embeddings: An `Embeddings`, or the name of its model, to search by meaning too.
    """

    def __init__(
        self,
        path: Location | Iterable[Location],
        *,
        name: str = "search_documents",
        description: str = "Search the documents. Gives the most relevant passages, each under its source.",
        index: Location | None = None,
        floor: float = 0.24,
        embeddings: Embeddings | str | None = None,
    ) -> None:
        from .index import Index
        from .vectors import Vectors

        given = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
        if not given or not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in given):
            raise ConfigError(f"Knowledge({path!r}) names no documents. Give a file, a folder, or a list of them.")
        if not (isinstance(floor, int | float) and 0 <= floor <= 1):
            raise ConfigError(f"Knowledge(floor={floor!r}) must be from 0 to 1.")
        self._roots = {os.path.abspath(os.path.expanduser(each)): Path(each) for each in given}
        for root in self._roots:
            if not os.path.exists(root):
                raise ConfigError(f"There are no documents at {root}. Give a file or a folder that exists.")
        # As `__wrapped__`, it makes this object count as that tool wherever tools are taken.
        self.tool = self.__wrapped__ = tool(self.__call__, effect="read", name=name, description=description)
        self.embeddings = embeddings if isinstance(embeddings, Embeddings | None) else Embeddings(embeddings)
        self.index = self._place(index)
        self.unread: dict[str, str] = {}
        self._index, self._floor = Index(self.index, self._roots), floor
        self._vectors = Vectors(self._index, self.embeddings) if self.embeddings else None
        self._walking: dict[int, threading.Lock] = defaultdict(threading.Lock)  # by process, as a fork may copy it held
        self._files, self._due = 0, 0.0
        self._refresh(retry=True)
        if self._vectors:
            self._vectors.fill()

    def search(self, query: str, k: int = 3) -> list[Hit]:
        """Up to `k` passages, best first. The list is empty if nothing is relevant."""
        if not isinstance(query, str) or type(k) is not int or not 0 < k <= 10_000:
            raise ConfigError(f"search() takes a string and a k from 1 to 10,000, not {query!r:.50} and {k!r}.")
        query = query[:_LONGEST_QUERY].encode(errors="replace").decode()
        if self._files <= _FEW or not self.index.exists():
            self.refresh()
        elif time.monotonic() > self._due and self._walking[os.getpid()].acquire(blocking=False):
            threading.Thread(target=self._refresh_behind, name="tightrein-documents", daemon=True).start()
        for _ in range(3):
            found = self._find(query, k)
            # A large folder is looked over only now and then, but text that has left a file must not be quoted.
            if self._files <= _FEW or not self._changed({path for path, _ in found}):
                break
            self._refresh()
        return [hit for _, hit in found]

    def refresh(self) -> list[str]:
        """Takes in what has changed, now. Returns the files that were indexed again or dropped."""
        changed = self._refresh()
        try:
            if self._vectors:
                self._vectors.fill()
        except ProviderError as error:
            log.warning("New text is found by keywords alone for now. %s", error)
        return changed

    def __call__(self, query: str) -> str:
        """Searches as the model does.

        Args:
            query: A question or keywords, in the documents' language.
        """
        if hits := self.search(query):
            return "\n\n".join(map(str, hits))
        return f"{_NOTHING} Files that could not be read in full: {len(self.unread)}." if self.unread else _NOTHING

    @property
    def cache_identity(self) -> object:
        """Stands for this object in a cache's key: the same documents and settings are equal in every process."""
        contents = sorted((self._source(path), known[1]) for path, known in self._index.stamps().items())
        return contents, self._floor, self.embeddings and (self.embeddings.encoder.name, self.embeddings.floor)

    def __repr__(self) -> str:
        return f"Knowledge({[str(given) for given in self._roots.values()]})"

    def _find(self, query: str, k: int) -> list[tuple[str, Hit]]:
        from .keywords import ranked

        with self._index.open() as db:
            db.execute("BEGIN")  # one view of the index, whoever writes meanwhile
            scores = ranked(db, query, k, self._floor)
            if self._vectors and query.strip():
                scores = self._vectors.fuse(db, query, k, scores)
            found = []
            for id in sorted(scores, key=lambda id: (-scores[id], id))[:k]:
                path, text, *where = db.execute(
                    "SELECT path, text, heading, page FROM chunks WHERE id = ?", [id]
                ).fetchone()
                found.append((os.fsdecode(path), Hit(text, self._source(os.fsdecode(path)), scores[id], *where)))
            return found

    def _changed(self, paths: set[str]) -> list[str]:
        return self._index.update(self._index.stamps(paths), walk(filter(os.path.lexists, paths)))

    def _refresh(self, retry: bool = False) -> list[str]:
        started = time.thread_time()
        known, found = self._index.stamps(), walk(self._roots)
        pause = max(2, 50 * (time.thread_time() - started))  # so that looking takes a small share of one core
        changed = self._index.update(known, found, retry=retry)
        unread = {self._source(path): why for path, why in self._index.problems().items()}
        for source, why in sorted(unread.items() - self.unread.items()):
            log.warning("%s %s", source, why)
        if retry and not found:
            log.warning("%r holds no files.", self)
        self.unread, self._files, self._due = unread, len(found), time.monotonic() + pause
        return sorted(map(self._source, changed))

    def _refresh_behind(self) -> None:
        try:
            self.refresh()
        except ConfigError as error:
            log.warning("%r could not be brought up to date. %s", self, error)
        finally:
            self._walking[os.getpid()].release()

    def _source(self, path: str) -> str:
        """The path, beginning as the user wrote it."""
        root = next(root for root in self._roots if Path(path).is_relative_to(root))
        return os.fsencode(self._roots[root] / Path(path).relative_to(root)).decode(errors="backslashreplace")

    def _place(self, index: Location | None) -> Path:
        from .index import digest

        name = f"{digest(os.fsencode(repr(sorted(self._roots)))).hex()}.db"
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tightrein", "documents", name)
        here = Path(".tightrein", "documents", name)
        writable = os.access(next(filter(os.path.exists, here.parents), "."), os.W_OK)
        for place in [index] if index else [here, cache] if writable else [cache]:
            file = Path(place).expanduser().resolve()
            if not any(file.is_relative_to(os.path.realpath(root)) for root in self._roots):
                return file
        raise ConfigError(f"The index {file} would lie among the documents. Pass index= a file elsewhere.")
