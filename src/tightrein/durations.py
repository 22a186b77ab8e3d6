"""A length of time, however it is written."""

import math
import re
from datetime import timedelta
from typing import TypeAlias

from .errors import ConfigError

Duration: TypeAlias = str | float | timedelta

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(r" *(\d+(?:\.\d+)?) *(ms|[smhdw]) *")


def seconds(value: object, setting: str = "") -> float:
    """The seconds in "24h", "1h30m", a number or a timedelta. An error starts with `setting`, such as "cache="."""
    total = 0.0
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    elif isinstance(value, str) and not _PART.sub("", value):
        total = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(value))
    if not 0 < total < math.inf:
        raise ConfigError(
            f'{setting}{value!r:.80} is not a length of time. Write "90s", "15m", "24h", "7d" or "1h30m", '
            "or give a positive number of seconds or a timedelta."
        )
    return float(total)
