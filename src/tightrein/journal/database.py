"""What the store asks of a back end. SQL is written once, with `?` or `:name` parameters, in the dialect both share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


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
        """Keeps out other writers that lock this name, until the transaction ends."""


class Database(Protocol):
    path: str  # fit to show: it has no password

    def exists(self) -> bool: ...

    def replaced(self) -> bool: ...

    def read(self, work: Callable[[Connection], T]) -> T: ...

    def write(self, work: Callable[[Connection], T], *, synced: bool = True) -> T:
        """`work` is called again if its transaction had to be rolled back, so it must bear that."""

    def try_write(self, sql: str, values: list[object]) -> int | None: ...

    def checkpoint(self) -> None: ...

    def retire(self) -> None: ...

    def close(self) -> None: ...
