"""The built-in tool that reads what a handle names. It is offered from the moment that a handle is in view."""

import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple

from ..errors import ToolError
from ..gate.record import Record
from ..images import Content
from ..tools.declare import tool
from .history import EXCERPT_BYTES

_HANDLE = re.compile(r"(\w{1,6}/)?(\d{1,9})\.(\d{1,9})(a?)")
_AROUND = 150  # characters on each side of a match


class Shelf(NamedTuple):
    """`record` takes a handle's prefix. `page` is the bytes that a result can have without being cut in turn."""

    record: Callable[[str], Awaitable[Record | None]]
    page: int


shelf: ContextVar[Shelf] = ContextVar("shelf")


@tool(effect="read")
async def read_result(handle: str, find: str = "", start: int = 0) -> object:
    """Read hidden or cut text by its handle: from character `start`, or only the places that contain `find`."""
    named, (load, page) = _HANDLE.search(handle), shelf.get()
    record = named and await load(named[1] or "")
    if not (named and record and (found := _named(record, named[2], int(named[3]), bool(named[4])))):
        raise ToolError(f"Nothing has the handle {handle!r:.80}. Copy one from the conversation.")
    text, images = found
    start, room = max(start if start >= 0 else len(text) + start, 0), max(min(page, EXCERPT_BYTES) - 200, 200)
    if find:
        return _places(text, find, start, room)
    part = text[start : start + room].encode()[:room].decode(errors="ignore")
    end = start + len(part)
    more = f"Go on with start={end}." if end < len(text) else "That is the end."
    shown = f"{part}\n[Characters {min(start, end)} to {end} of {len(text)}. {more}]"
    return [shown, *images] if images and not start else shown


def _named(record: Record, step: str, position: int, arguments: bool) -> Content | None:
    request, state = record.answer(step), record.calls.get(f"{step}.{position}")
    reply = request and request.result and request.result.reply
    if reply and reply.calls and not position:
        return Content(reply.text, ())
    if not (reply and state and state.result):
        return None
    if arguments:
        return Content(reply.calls[position - 1].arguments, ())
    return Content(state.result.text, record.pictured(state.result.images))


def _places(text: str, find: str, start: int, room: int) -> str:
    pattern, end = re.compile(re.escape(find), re.IGNORECASE), start
    places: list[str] = []
    for match in pattern.finditer(text, start):
        if match.end() <= end and places:
            continue
        begin, end = max(match.start() - _AROUND, 0), match.end() + _AROUND
        place = f"[From character {begin}] {text[begin:end]}"
        if (room := room - len(place.encode()) - 1) < 0 and places:
            return "\n".join([*places, f"[There are more. Go on with start={match.start()}.]"])
        places.append(place)
    return "\n".join(places) or f"It does not contain {find!r:.100}" + (f" after character {start}." if start else ".")
