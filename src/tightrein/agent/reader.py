"""The built-in tool that reads what a handle names. It is offered from the moment that a handle is in view."""

import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple

from ..errors import ToolError
from ..gate.record import Record
from ..tools.declare import tool

_HANDLE = re.compile(r"(\w+/)?(\d+)\.(\d+)(a?)")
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
    state = named and record and record.calls.get(f"{named[2]}.{named[3]}")
    if not (named and record and state and state.result):
        raise ToolError(f"Nothing has the handle {handle!r:.80}. Copy one from the conversation.")
    text, images = state.result.text, record.pictured(state.result.images)
    if named[4] and (request := record.answer(named[2])) and request.result and request.result.reply:
        text, images = request.result.reply.calls[int(named[3]) - 1].arguments, ()
    start, room = max(start if start >= 0 else len(text) + start, 0), max(page - 200, 200)
    if find:
        return _places(text, find, start, room)
    part = text[start : start + room].encode()[:room].decode(errors="ignore")
    end = start + len(part)
    more = f"Go on with start={end}." if end < len(text) else "That is the end."
    shown = f"{part}\n[Characters {min(start, end)} to {end} of {len(text)}. {more}]"
    return [shown, *images] if images and not start else shown


def _places(text: str, find: str, start: int, room: int) -> str:
    pattern, places, end = re.compile(re.escape(find), re.IGNORECASE), [], start
    for match in pattern.finditer(text, start):
        if match.end() <= end and places:
            continue
        begin, end = max(match.start() - _AROUND, 0), match.end() + _AROUND
        place = f"[From character {begin}] {text[begin:end]}"
        if (room := room - len(place.encode()) - 1) < 0 and places:
            return "\n".join([*places, f"[There are more. Go on with start={match.start()}.]"])
        places.append(place)
    return "\n".join(places) or f"It does not contain {find!r:.100}" + (f" after character {start}." if start else ".")
