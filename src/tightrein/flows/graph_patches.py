"""The difference between two JSON values, so that a graph records what a node changed and no more.

A patch is an object. `drop` names the keys that go, `set` and `in` hold new values and inner patches by key or place,
`add` is what a list or a string gained at its end, and `splice` holds a list's [start, stop, items], last first.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

_SMALL = 80  # bytes; a patch to less would be no shorter than the value
_OBJECT, _LIST = msgspec.json.Decoder(dict[str, Raw]), msgspec.json.Decoder(list[Raw])

Parts = dict[str, Raw]


def parts(text: bytes | str) -> Parts:
    """An object's members, left as text: that is compared faster than values, and tells 1 from true."""
    return _OBJECT.decode(text)


def between(old: Parts, new: Parts) -> dict[str, Any]:
    patch: dict[str, Any] = {}
    for key, value in new.items():
        if (was := old.get(key)) != value:
            inner = was and len(value) > _SMALL and _inside(bytes(was), bytes(value))
            patch.setdefault("in" if inner else "set", {})[key] = inner or value
    if not old.keys() <= new.keys():
        patch["drop"] = [key for key in old if key not in new]
    return patch


def _inside(old: bytes, new: bytes) -> dict[str, Any] | None:
    """A patch, if there is one that is shorter than the new value."""
    kind, end = new[:1], len(old) - 1
    if old[:1] != kind or end < 2:
        return None
    if new.startswith(old[:end]) and (kind == b'"' or (kind == b"[" and new[end] == ord(","))):
        return {"add": Raw(kind + new[end + (kind == b"[") :])}
    if kind == b"{":
        was, now = parts(old), parts(new)
        if [*filter(now.__contains__, was), *(key for key in now if key not in was)] != [*now]:
            return None  # its keys were put in another order
        patch = between(was, now)
    elif kind == b"[":
        patch = _of_lists(*([*map(bytes, _LIST.decode(text))] for text in (old, new)))
    else:
        return None
    return patch if len(msgspec.json.encode(patch)) < len(new) else None


def _of_lists(old: list[bytes], new: list[bytes]) -> dict[str, Any]:
    """One pass, which keeps each item that comes later in the old list too. What is left may have changed within."""
    places = {item: place for place, item in reversed([*enumerate(old)])}
    was: Parts = {}
    now: Parts = {}
    splices: list[tuple[int, int, list[Raw]]] = []
    start, fresh = 0, list[Raw]()
    for item in [*new, None]:
        stop = len(old) if item is None else start if old[start : start + 1] == [item] else places.get(item, -1)
        if item is not None and stop < start:
            fresh.append(Raw(item))
            continue
        if stop - start == len(fresh):
            for place, value in enumerate(fresh, start):
                was[str(place)], now[str(place)] = Raw(old[place]), value
        else:
            splices.append((start, stop, fresh))
        start, fresh = stop + 1, []
    return between(was, now) | ({"splice": splices[::-1]} if splices else {})


def replay(first: str, patches: Iterable[str]) -> bytes:
    value = msgspec.json.decode(first)
    for patch in patches:
        _apply(value, msgspec.json.decode(patch))
    return msgspec.json.encode(value)


def _apply(value: Any, patch: dict[str, Any]) -> Any:
    """The patched value. A list or an object is changed in place."""
    place = int if isinstance(value, list) else str
    for key in patch.get("drop", ()):
        del value[key]
    for key, item in patch.get("set", {}).items():
        value[place(key)] = item
    for key, inner in patch.get("in", {}).items():
        value[place(key)] = _apply(value[place(key)], inner)
    for start, stop, items in patch.get("splice", ()):
        value[start:stop] = items
    if "add" in patch:
        value += patch["add"]
    return value
