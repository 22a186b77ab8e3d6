"""A step's arguments, as they are recorded. An object may hold a key, or be used up by a look at it."""

import dataclasses
import datetime
import enum
import re
import uuid
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import msgspec

from ..masking import names_a_credential

_SCALARS = (str, int, float, type(None), bytes, Decimal, enum.Enum, uuid.UUID, PurePath)
_VALUES = (*_SCALARS, datetime.date, datetime.time, datetime.timedelta)
_LISTS = (list, tuple, deque, set, frozenset)
_LONGEST = 2_000


def is_data(value: object, within: tuple[int, ...] = ()) -> bool:
    """Whether it is plain values all the way down."""
    if isinstance(value, _VALUES):
        return True
    parts = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, _LISTS) else None
    return parts is not None and id(value) not in within and all(is_data(part, (*within, id(value))) for part in parts)


def is_value(value: object) -> bool:
    """Whether it can equal another object, as a client or a file cannot."""
    return any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For a person to read. Plain values are shown, and any other object is only named."""
    texts = {key: msgspec.json.encode(value, enc_hook=str) for key, value in _shown(arguments, ()).items()}
    return {
        key: msgspec.json.decode(text) if len(text) <= _LONGEST else f"{text[:_LONGEST].decode(errors='ignore')}…"
        for key, text in texts.items()
    }


def _shown(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, _VALUES):
        return value
    if not isinstance(value, (dict, *_LISTS)) or id(value) in within or hasattr(value, "_fields"):
        return f"<{type(value).__name__}>"
    within = (*within, id(value))
    if isinstance(value, dict):
        return {str(_shown(k, within)): "***" if names_a_credential(k) else _shown(v, within) for k, v in value.items()}
    return [_shown(item, within) for item in value]


def essence(value: Any, within: tuple[int, ...] = ()) -> Any:
    """What tells one call from another. A client's state or a changed key does not."""
    if isinstance(value, _VALUES):
        return value
    name = type(value).__name__
    if id(value) in within or hasattr(value, "get_secret_value"):
        return name
    within = (*within, id(value))
    if isinstance(value, _LISTS):
        items = [essence(item, within) for item in value]
        return frozenset(map(repr, items)) if isinstance(value, set | frozenset) else items
    if isinstance(value, dict):
        return {repr(essence(k, within)): essence(v, within) for k, v in value.items() if not names_a_credential(k)}
    if hasattr(value, "__qualname__"):  # a function or a class
        return str(value.__qualname__)
    if not is_value(value) or isinstance(value, Mapping):
        return name
    if hasattr(value, "model_dump"):
        return [name, essence(dict(iter(value)), within)]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        return [name, essence(fields, within)]
    return [name, re.sub(r" at 0x[0-9a-f]+", "", repr(value))]
