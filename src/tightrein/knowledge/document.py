"""`document`: the text of one file."""

import logging
import os
from pathlib import Path

from ..errors import ConfigError

log = logging.getLogger("tightrein")


def document(path: str | os.PathLike[str], data: bytes | None = None) -> str:
    """The text of a text, Markdown, HTML, PDF or Word file. Raises `ConfigError` if it is unreadable or scanned.

    Where only some pages are scanned, the log and a last line of the text name them. With `data`, no file is
    opened, and `path` is only the name that tells the kind.
    """
    from .readers import check, load, read

    file = Path(path).expanduser() if data is None else Path(path)
    try:
        if data is not None:
            check(file, len(data))
        reading = read(file, load(file) if data is None else data)
    except ConfigError as error:
        raise ConfigError(f"{path} {error}") from None
    if reading.gap:
        log.warning("%s %s", path, reading.gap)
    return f"{reading.text}\n\n[This file {reading.gap}]" if reading.gap else reading.text
