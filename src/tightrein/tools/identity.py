"""When two calls are the same call: equal validated values, however the model spelled them."""

import dataclasses
import datetime
import enum
import hashlib
import re
from collections.abc import Collection, Mapping, Set
from decimal import Decimal
from typing import Any

from .parameters import Invalid


def identity(tool: str, values: dict[str, Any]) -> str:
    """Also refuses NaN and infinity, which would slip under any limit in an `approve=` rule."""
    return hashlib.blake2b(f"{tool}{_canonical(values)}".encode(), digest_size=12).hexdigest()


def _canonical(value: Any) -> str:
    if value is None or isinstance(value, str | bool | bytes):
        return repr(value)
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value) if isinstance(value, float) else value)
        if not number.is_finite():
            raise Invalid(f"Invalid arguments, so the call was not run. {value} is not a finite number.")
        digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
        return f"{'-' * number.is_signed()}{digits}e{number.adjusted()}" if digits else "0"
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{_canonical(key)}:{_canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, enum.Enum):
        return _canonical(value.value)
    if isinstance(value, Collection):
        items = map(_canonical, value)
        return "[" + ",".join(sorted(items) if isinstance(value, Set) else items) + "]"
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return repr(value.timestamp())
    if hasattr(value, "get_secret_value"):
        return _canonical(value.get_secret_value())
    if hasattr(value, "model_dump"):
        return type(value).__name__ + _canonical(dict(value))
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _canonical({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))  # an address differs from one process to the next
