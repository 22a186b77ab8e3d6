"""Sends replies back over the wires whose replies are lists of items: Responses and Anthropic's Messages.

`Reply.native` holds the order of a reply's items and what only the provider can read. It repeats neither the text
nor the calls, and it is made of lists and scalars, which come back from the journal exactly as they went in.
"""

import re
import zlib
from hashlib import blake2s
from typing import Any, TypeAlias

from msgspec.structs import replace

from ..messages import Reply

SEALED, TEXT, CALL = "sealed", "text", "call"
# [SEALED, the item as JSON], [TEXT, its length, *labels] or [CALL, *labels]
Part: TypeAlias = list[Any]

_ACCEPTED = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


def native(text: str, parts: list[Part]) -> list[Any]:
    return [_digest(text), parts]


def reworded(reply: Reply, text: str) -> Reply:
    """The reply with another text, and its sealed items still in place."""
    if text == reply.text or not _describes(reply.native, reply):
        return replace(reply, text=text)
    lengths = iter([len(text)])
    parts = [[TEXT, next(lengths, 0), *part[2:]] if part[0] == TEXT else part for part in reply.native[1]]
    return replace(reply, text=text, native=native(text, [part for part in parts if part[:2] != [TEXT, 0]]))


def layout(reply: Reply, origin: str) -> list[tuple[str, Any, list[Any]]]:
    """Each item's kind, its JSON, text or call, and its labels. Never empty, as an empty turn is refused."""
    text, calls = reply.text, reply.calls
    if not calls and not text.strip():
        return [(TEXT, "(no reply)", [])]
    if reply.origin != origin or not _describes(reply.native, reply):
        return [(TEXT, text, [])] * bool(text) + [(CALL, call, []) for call in calls]
    items: list[tuple[str, Any, list[Any]]] = []
    start, remaining = 0, iter(calls)
    for kind, *rest in reply.native[1]:
        if kind == TEXT:
            items.append((kind, text[start : start + rest[0]], rest[1:]))
            start += rest[0]
        else:
            items.append((kind, next(remaining), rest) if kind == CALL else (kind, rest[0], []))
    return items


def _describes(native: Any, reply: Reply) -> bool:
    """False once the runtime has replaced the reply's text, or found calls in it."""
    if not isinstance(native, list) or native[0] != _digest(reply.text):
        return False
    return [part[0] for part in native[1]].count(CALL) == len(reply.calls)


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def accepted(word: str) -> str:
    """A call's id or name in the form that both providers take. Another model's may be like `functions.find:0`."""
    if _ACCEPTED(word):
        return word
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', word[:47])}_{blake2s(word.encode(), digest_size=8).hexdigest()}"
