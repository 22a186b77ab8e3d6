"""`document`: the text of one file."""

import logging
import os
from pathlib import Path

from ..errors import ConfigError

log = logging.getLogger("tightrein")


def document(path: str | os.PathLike[str]) -> str:
    """The text of a text, Markdown, HTML, PDF or Word file. Raises `ConfigError` if it is unreadable or scanned.

    Where only some pages are scanned, the log and a last line of the text name them.
    """
    from .readers import load, read

    file = Path(path).expanduser()
    try:
        reading = read(file, load(file))
    except ConfigError as error:
        raise ConfigError(f"{path} {error}") from None
    if reading.gap:
        log.warning("%s %s", path, reading.gap)
    return f"{reading.text}\n\n[This file {reading.gap}]" if reading.gap else reading.text
