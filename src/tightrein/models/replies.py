"""Makes sense of what a model wrote, whatever wire it came over."""

import re
from collections.abc import Container, Set
from typing import Any

import msgspec

from ..jsontext import read, to_text
from ..messages import Reply, ToolCall

_CUT = "Your output was cut off by the output cap in the middle of this call, so it was not run. Make it shorter."
CALL_STARTS: tuple[str, ...] = ("{", "[", "```", "<tool_call>")
_THINKING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)


def split_thinking(text: str) -> tuple[str, str | None]:
    match = _THINKING.match(text)
    return (text[match.end() :], match[1].strip() or None) if match else (text, None)


def checked_call(id: str | None, name: str | None, arguments: Any, cut: bool, extra: Any = None) -> ToolCall:
    """A call whose arguments are a JSON object, so that it can be sent back even when it cannot be run."""
    id, name = id or "", name or "unnamed"
    if cut:
        return ToolCall(id, name, "{}", _CUT, extra)
    value = arguments
    try:
        for _ in range(3):  # some servers encode them twice
            if isinstance(value, str):
                value = read(value) if value.strip() else None
        if not isinstance(value, dict | None):
            raise ValueError("they are not an object")
    except ValueError as error:
        flaw = (
            f"The call was not run, because its arguments are not a JSON object ({error}): {to_text(arguments)[:300]}"
        )
        return ToolCall(id, name, "{}", flaw, extra)
    return ToolCall(id, name, to_text(value or {}), extra=extra)


def written_calls(reply: Reply, tools: Container[str]) -> Reply:
    """Finds calls in a reply whose whole content is one or more calls to listed tools, written as text."""
    text = reply.text.strip()
    if reply.calls or reply.cut or not text.startswith(CALL_STARTS):
        return reply
    try:
        found = _tagged(text) if text.startswith("<") else read(text)
    except ValueError:
        return reply
    calls = []
    for item in found if isinstance(found, list) else [found]:
        if isinstance(item, dict) and set(item) - {"type", "id"} == {"function"}:
            item = item["function"]  # the wire format, copied out
        keys = set(item) - {"type", "id"} if isinstance(item, dict) else set()
        if keys not in ({"name", "arguments"}, {"name", "parameters"}) or str(item["name"]) not in tools:
            return reply
        calls.append(checked_call(None, item["name"], item.get("arguments", item.get("parameters")), cut=False))
    return msgspec.structs.replace(reply, text="", calls=tuple(calls)) if calls else reply


def _tagged(text: str) -> list[Any]:
    *parts, rest = (part.strip() for part in text.split("</tool_call>"))
    if rest or not all(part.startswith("<tool_call>") for part in parts):
        raise ValueError("there is more than calls")
    return [read(part.removeprefix("<tool_call>")) for part in parts]


def with_ids(reply: Reply, turn: int, used: Set[str]) -> Reply:
    """Gives each call an id of its own, where the server gave none or one that the conversation already has."""
    ids = {call.id for call in reply.calls}
    if "" not in ids and len(ids) == len(reply.calls) and ids.isdisjoint(used):
        return reply
    calls = (msgspec.structs.replace(call, id=f"call_{turn}_{n}") for n, call in enumerate(reply.calls, 1))
    return msgspec.structs.replace(reply, calls=tuple(calls))
