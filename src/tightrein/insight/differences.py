"""Two runs, entries or requests as lines, and the diff between them."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ..gate.record import Record
from ..gate.run import Run
from ..journal.entries import Asked, Ended, Entry, Invocation, ModelIntent, ModelResult, Started, ToolIntent, ToolResult
from ..jsontext import to_text
from ..models.prompt import Prompt
from .requests import requests

_MOST_LINES = 60
_PIECE = re.compile(r".{1,160}(?:\s|$)|.{1,160}|\n")


def between(run: str, step: str, recorded: str, now: str, what: str = "Run") -> str:
    was, new = ([piece.removesuffix("\n") for piece in _PIECE.findall(text)] for text in (recorded, now))
    if was == new:
        was, new = [repr(recorded)], [repr(now)]
    lines = list(difflib.unified_diff(was, new, "recorded", "now", n=2, lineterm=""))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"({len(lines) - _MOST_LINES} more lines)"]
    return "\n".join([f"{what} {run!r} differs{f' at step {step}' if step else ''}.", *lines])


def said(entry: Entry | Invocation, record: Record | None = None) -> str:
    """All of an entry that a replay must repeat."""
    match entry:
        case Invocation(effect="node" | "timer" | "child"):
            return f"{entry.effect} {entry.tool}"
        case Invocation():
            return f"{entry.tool}({to_text(entry.arguments)})"
        case ToolIntent():
            return said(entry.call)
        case Started():
            return f"runs {entry.step.rpartition('/')[2].rsplit('-', 2)[0]} on:\n{entry.input}"
        case ModelIntent():
            return f"asks {entry.model}"
        case ModelResult(reply=reply) if reply:
            return "\n".join([reply.text, *(f"{call.name}({call.arguments})" for call in reply.calls)])
        case Asked() | ToolResult():
            # A model's call is in its recorded reply, and a default such as a fresh id differs each time.
            state = record.calls.get(entry.step) if record and not entry.step[0].isdigit() else None
            call = said(state.call) if state and state.call else "the call"
            return f"{call}\n" + ("waits" if isinstance(entry, Asked) else f"gives {entry.outcome}: {entry.text}")
        case Ended():
            output = "" if entry.output == entry.text else entry.output
            return "\n".join(filter(None, [f"ends as {entry.status} {entry.reason}".strip(), entry.text, output]))
    return type(entry).__name__.lower()


def of_request(run: Run[Any], intent: ModelIntent, prompt: Prompt, cap: int) -> str:
    """The diff, or "" if this is the recorded request. A `cap` of 0 is the budget's choice, and is not compared."""
    attempts = run._record.requests[intent.step]
    position = next(n for n, attempt in enumerate(attempts) if attempt.intent == intent)
    result, was = attempts[position].result, intent.usage.output_tokens
    cap = cap if cap and not intent.limit else was
    if result and (intent.opening, result.digest, was) == (prompt.terms[0], prompt.digest, cap):
        return ""
    sent = list(requests(run, intent.step))[position]
    recorded, now = (
        "\n".join(
            [
                f"model: {each.name}",
                f"temperature: {each.opening.model.temperature}",
                f"output cap: {most}",
                *_lines(msgspec.json.decode(each.body(dict(list(each.opening.formats.items())[:1])))),
            ]
        )
        for each, most in ((sent.prompt(), was), (prompt, cap))
    )
    return "" if recorded == now else between(run.id, intent.step, recorded, now, "The request of run")


def _lines(value: object, path: str = "") -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _lines(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and value:
        for item in value:
            yield from _lines(item, path)  # with no index, so that one new item does not change all after it
    elif path != "model":
        yield f"{path}: {value}"


def outline(run: Run[Any]) -> Iterator[str]:
    """What a run did, whatever its model said on the way."""
    for key in run._record.calls:
        if child := run._record.children.get(key):
            yield from (f"{child[0].agent}: {line}" for line in outline(Run(run._store, *child)))
        elif (call := run.call(key)).tool != "sleep":
            yield f"{call.tool}({to_text(dict(sorted(call.arguments.items())))})"
    yield f"ends as {run.status} {run.reason or ''}".strip()
    yield run.text if run.status != "waiting" else ""
