"""Holds JSON to the types of the official SDKs.

Requests are TypedDicts. Pydantic would check their `Iterable` fields lazily and pass unknown keys, so they are walked.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter
from typing_extensions import get_type_hints, is_typeddict


class Refused(Exception):
    """The provider would answer 400, or would quietly do something other than what was meant."""


def require(condition, complaint):
    if not condition:
        raise Refused(complaint)


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def faults(value, kind, extras=(), path="request"):
    """Every way in which `value` is not a `kind`. Keys named in `extras` are the provider's own."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return []
    if origin in (Required, NotRequired, Annotated):
        return faults(value, arguments[0], extras, path)
    if origin in (Union, UnionType):
        tried = [faults(value, each, extras, path) for each in arguments]
        return min(tried, key=lambda found: (bool(found), any(f.startswith(f"{path} is") for f in found), len(found)))
    if origin is Literal:
        fits = value in arguments
    elif is_typeddict(kind):
        if fits := isinstance(value, dict):
            fields = _fields(kind)
            found = [
                f"{path} lacks {key}" for key in fields if get_origin(fields[key]) is Required and key not in value
            ]
            for key, each in value.items():
                if key in fields:
                    found += faults(each, fields[key], extras, f"{path}.{key}")
                elif key not in extras:
                    found.append(f"{path}.{key} is unknown")
            return found
    elif origin and issubclass(origin, Mapping):
        if fits := isinstance(value, dict):
            return [f for key, each in value.items() for f in faults(each, arguments[1], extras, f"{path}.{key}")]
    elif origin and issubclass(origin, Iterable):
        if fits := isinstance(value, list):
            return [f for n, each in enumerate(value) for f in faults(each, arguments[0], extras, f"{path}[{n}]")]
    else:
        fits = type(value) is kind or (kind is float and type(value) is int)
    return [] if fits else [f"{path} is {value!r:.60}, not {kind!s:.80}"]


_adapter = cache(TypeAdapter)


def _unknown(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for each in value:
            yield from _unknown(each)


def checked(reply, kind, extras=()):
    """Returns a server's reply or event, once the SDK has parsed it and found no field beyond `extras`."""
    unknown = set(_unknown(_adapter(kind).validate_python(reply))) - set(extras)
    assert not unknown, f"the test server invented {unknown}"
    return reply
