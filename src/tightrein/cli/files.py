"""The files that commands write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..errors import ConfigError


def refuse_journal(path: Path) -> None:
    database = Path(str(path).removesuffix("-wal").removesuffix("-shm"))
    if database.is_file() and os.access(database, os.R_OK):
        with database.open("rb") as file:
            if file.read(15) == b"SQLite format 3":
                raise ConfigError(f"{path} is the journal itself, or another database. Name another file.")


@contextmanager
def writing(path: Path, mode: str, encoding: str | None = None, access: int = 0o600) -> Iterator[IO[Any]]:
    """By default a new file is its owner's alone, as the journal is."""
    refuse_journal(path)
    try:
        with open(path, mode, encoding=encoding, newline=encoding and "", opener=partial(os.open, mode=access)) as file:
            yield file
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
