"""Reads a provider's JSON into structs, and names the ways in which a reply under status 200 can fail."""

import json
from typing import Annotated, Any, TypeVar, cast

import msgspec

from ..errors import ProviderError
from ..money import Usage

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)] | None


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes, name: str) -> T:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        pass
    kind = cast(type[T], decoder.type)
    try:
        # A paid reply is not thrown away for half a character, or for a usage report that cannot be read.
        whole = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False).encode(errors="replace")
        try:
            return msgspec.convert(json.loads(whole), kind, strict=False)
        except msgspec.ValidationError:
            return msgspec.convert(_without_usage(json.loads(whole)), kind)
    except (ValueError, RecursionError) as error:
        unreadable = f'The reply of "{name}" cannot be read: {error}.'
        raise ProviderError(unreadable, status=200, transient=True, billed=True) from None


def decode_event(decoder: "msgspec.json.Decoder[T]", data: bytes, name: str) -> T | None:
    """None for the empty events and the "[DONE]" that gateways add."""
    return None if data.strip() in (b"", b"[DONE]") else decode(decoder, data, name)


def _without_usage(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    inner = {key: _without_usage(fields[key]) for key in ("response", "message") if key in fields}  # of an event
    return fields | inner | {"usage": None}


def broke_off(name: str, why: str, usage: Usage | None, kind: type[ProviderError] = ProviderError) -> ProviderError:
    ended = f'"{name}" broke off its reply: {why}.'
    return kind(ended, status=200, transient=kind is ProviderError, billed=True, usage=usage)
