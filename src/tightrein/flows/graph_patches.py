"""The difference between two JSON values, so that a graph records what a node changed and no more.

A patch is an object. `skip` cuts items from the front of a list, `drop` names the keys or positions that go, `set` and
`in` hold new values and inner patches by key or position, and `add` is what a list or a string gained at its end.
"""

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
        before, after = _LIST.decode(old), _LIST.decode(new)
        skip = before.index(after[0]) if after[0] in before else 0  # a window that slides
        before, gained = before[skip:], after[len(before) - skip :]
        patch = between(_numbered(before), _numbered(after[: len(before)]))
        patch |= {key: value for key, value in (("skip", skip), ("add", gained)) if value}
    else:
        return None
    return patch if len(msgspec.json.encode(patch)) < len(new) else None


def _numbered(items: list[Raw]) -> Parts:
    return {str(position): item for position, item in enumerate(items)}


def apply(value: Any, patch: dict[str, Any]) -> Any:
    """The patched value. A list or an object is changed in place."""
    place = int if isinstance(value, list) else str
    if "skip" in patch:
        del value[: patch["skip"]]
    for key in reversed(patch.get("drop", ())):
        del value[place(key)]
    for key, item in patch.get("set", {}).items():
        value[place(key)] = item
    for key, inner in patch.get("in", {}).items():
        value[place(key)] = apply(value[place(key)], inner)
    if "add" in patch:
        value += patch["add"]
    return value
