"""What the store asks of a back end. SQL is written once, with `?` or `:name` parameters, in the dialect both share.

What stands in a comment that begins `/*pg ` is read by PostgreSQL alone.
"""

import atexit
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Appended: TypeAlias = tuple[int, int, bool, str]  # a run's key and epoch, whether the entry is an intent, and its body

KEYS = "(SELECT value FROM json_each(?))"  # any number of integers, given as one JSON array


class Again(Exception):
    """Has the transaction rolled back and done anew, since it met another writer."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    """Inside a transaction. Other processes may write at the same time, unless a row or a name is locked."""

    def execute(self, sql: str, values: Any = (), /) -> Cursor: ...

    def executemany(self, sql: str, rows: Iterable[Any], /) -> object: ...

    def lock(self, name: str) -> None:
        """Keeps out other writers that lock this name, until the transaction ends. Any order is safe."""

    def lock_trees(self, *keys: int) -> None:
        """Locks the rows of these runs' roots, as all do who add an entry to a tree or change who may.

        So within one tree, entries are committed in the order of their `seq`.
        """

    def append(self, rows: list[Appended]) -> int:
        """Appends only for a run's present owner, and an intent only while the run is not cancelled. Counts them."""


class Database(Protocol):
    path: str  # fit to show: it has no password

    def exists(self) -> bool: ...

    def replaced(self) -> bool: ...

    def read(self, work: Callable[[Connection], T], *, brief: bool = False) -> T:
        """Sees one snapshot, and may be called again. A `brief` one takes its turn with writes, not with reads."""

    def write(self, work: Callable[[Connection], T], *, synced: bool = True) -> T:
        """`work` is called again if its transaction had to be rolled back, so it must bear that."""

    def try_write(self, sql: str, values: list[object]) -> int | None: ...

    def size(self) -> int: ...

    def shrink(self) -> bool:
        """Gives some free space back to the system, and says whether there is more."""

    def retire(self) -> None: ...

    def close(self) -> None: ...


databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


@atexit.register
def close_all() -> None:
    for database in list(databases):
        database.close()
