"""When two calls are the same call: equal validated values, however the model spelled them."""

import dataclasses
import datetime
import enum
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Set
from decimal import Decimal
from typing import Any

import msgspec

from .parameters import Invalid

_NOT_FINITE = "\0"  # in no other canonical form, since repr escapes it


def identity(tool: str, values: dict[str, Any], sent: str) -> str:
    """Also refuses NaN and infinity from the model, which would slip under any limit in an `approve=` rule."""
    canonical = _canonical(values)
    if _NOT_FINITE in canonical:  # it may be a default, such as limit=math.inf
        given = {key for key, value in msgspec.json.decode(sent).items() if value is not None}
        aliased = not given <= values.keys()
        _refuse_not_finite({key: value for key, value in values.items() if key in given or aliased}, ())
    return _hash(tool + canonical)


def checksum(name: str, value: object) -> str:
    """The identity of a call whose arguments are not a model's."""
    return _hash(name + _canonical(value))


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def _refuse_not_finite(value: Any, path: tuple[object, ...]) -> None:
    if _NOT_FINITE not in _canonical(value):
        return
    parts: Iterable[tuple[object, Any]]
    if isinstance(value, Mapping):
        parts = [*value.items(), *((key, key) for key in value)]
    elif isinstance(value, Collection):
        parts = enumerate(value)
    elif hasattr(value, "model_fields_set"):
        parts = [(key, item) for key, item in value if key in value.model_fields_set]
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        parts = [(f.name, item) for f in fields if (item := getattr(value, f.name)) is not f.default]
    else:
        field = ".".join(map(str, path))
        raise Invalid(f"Invalid arguments, so the call was not run. {field}: Input should be a finite number.")
    for key, item in parts:
        _refuse_not_finite(item, (*path, key))


def _canonical(value: Any) -> str:
    if type(value) is str:
        return repr(value)
    if type(value) is int and 0 < value < 10**18:  # as below, without the cost of a Decimal
        return f"{str(value).rstrip('0')}e{len(str(value)) - 1}"
    if isinstance(value, enum.Enum):
        return _canonical(value.value)
    if value is None or isinstance(value, str | bool | bytes):
        return repr(value)
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value) if isinstance(value, float) else value)
        if not number.is_finite():
            return f"{_NOT_FINITE}{number}"
        digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
        return f"{'-' * number.is_signed()}{digits}e{number.adjusted()}" if digits else "0"
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{_canonical(key)}:{_canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, Collection):
        items = map(_canonical, value)
        return "[" + ",".join(sorted(items) if isinstance(value, Set) else items) + "]"
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return repr(value.timestamp())
    if hasattr(value, "get_secret_value"):
        return _canonical(value.get_secret_value())
    if hasattr(value, "model_dump"):
        return type(value).__name__ + _canonical(dict(iter(value)))  # a field may be called "keys"
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _canonical({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))  # an address differs from one process to the next
