"""A run as the console draws it: its steps in order, the size of each request, and its graph."""

import re
from collections.abc import Iterator
from typing import Any

from ..flows.graph import Graph
from ..flows.graph_edges import Branch, _arrows
from ..gate.record import total
from ..gate.run import Run, ToolStep
from ..insight.requests import request
from ..journal.entries import RULE
from ..jsontext import read, to_text
from ..messages import Message, Reply, Result
from .shapes import pending_of

_CLIP = 1500  # characters of a step's text. `detail` has the rest.
_SHOWN = 50
_ASKED_BY_MODEL = re.compile(r"\d+\.\d+")


def timeline(run: Run[Any], runnable: object, start: int | None) -> dict[str, Any]:
    """The steps from number `start` on: by default, the last few."""
    record, parent = run._record, run._row.parent
    order = [(tries[0].intent.at, key) for key, tries in record.requests.items()]
    order += [(_begun(run, key), key) for prefix in ("", "checks/") for key in _taken(run, prefix)]
    order.sort(key=lambda each: each[0])
    start = start or max(len(order) - _SHOWN, 0) + 1
    above = run._store.database.read(lambda db: run._store.at(db, parent)) if parent else None
    sizes = [(key, asked.result.usage) for key in record.requests if (asked := record.answer(key)) and asked.result]
    return {
        **{name: getattr(run, name) for name in ("id", "scope", "agent", "session", "status", "reason", "input")},
        "text": run.text if run.status in ("done", "stopped", "handed_off", "failed") else "",
        "cost": run.cost,
        "usage": run.usage,
        "budget": record.opened and record.opened.cost,
        "created": run._row.created,
        "seconds": record.seconds,
        "parent": above and above.id,
        "fixed": bool(parent or record.imported),  # it cannot be steered from here
        "pending": [vars(pending_of(run, each)) for each in run.pending],
        "count": len(order),
        "start": start,
        "steps": [
            (_model(run, key) if key in record.requests else _call(run, run.call(key))) | {"at": at}
            for at, key in order[start - 1 :]
        ],
        "context": [
            (key, used.input_tokens, used.cached_tokens) for key, used in sizes if key.isdigit() and used.requests
        ],
        "path": run.path,
        "graph": _shape(runnable) if isinstance(runnable, Graph) else None,
    }


def detail(run: Run[Any], key: str) -> dict[str, Any]:
    """A model call's request and reply, or a tool call's arguments and result, in full."""
    call = run.call(key) if key in run._record.calls else next((each for each in run.calls if each.key == key), None)
    if call:
        return {"arguments": call.arguments, "result": call.result}
    sent = request(run, key)
    messages = [{"role": "instructions", "text": sent.terms.instructions}, *map(_message, sent.messages)]
    reply = sent.attempt.result and sent.attempt.result.reply
    return {
        "messages": [*messages, *([_message(reply) | {"role": "reply"}] if reply else [])],
        "tools": [tool.name for tool in sent.terms.tools],
        "body": sent.body.decode(),
        "exact": sent.exact,
    }


def _message(message: Message) -> dict[str, str]:
    if isinstance(message, Reply):
        calls = (f"{call.name}({call.arguments})" for call in message.calls)
        return {"role": "model", "text": "\n".join(filter(None, [message.text, *calls]))}
    return {"role": "tool" if isinstance(message, Result) else "user", "text": message.text}


def _model(run: Run[Any], key: str) -> dict[str, Any]:
    step = run.step(key)
    calls = [_call(run, call) for call in step.calls]
    return vars(step) | {"text": _clip(step.text), "calls": calls, "rule": step.model == RULE}


def _call(run: Run[Any], call: ToolStep) -> dict[str, Any]:
    state, child = run._record.calls.get(call.key), run._record.children.get(call.key)
    decided = next(reversed(state.decided.values()), None) if state else None
    arguments = {name: _clip(to_text(value)) for name, value in call.arguments.items()}
    effect, result = state and state.call and state.call.effect, call.result
    if effect == "node" and result and call.status == "ok":
        result = _changes(result)
    return vars(call) | {
        "arguments": arguments,
        "result": result and _clip(result),
        "cut": any(len(text) > _CLIP for text in (call.result or "", *arguments.values())),
        "effect": effect,
        "verdict": decided and decided.verdict,
        "child": child and {"id": child[0].id, "cost": total(child[1].all_requests())[1]},
        "calls": [_call(run, run.call(key)) for key in _taken(run, f"{call.key}/")],
    }


def _changes(patch: str) -> str:
    """The fields of a graph's state that a node changed."""
    try:
        ways = read(patch)
    except ValueError:  # an export has masked a number in it
        return patch
    return to_text(fields) if (fields := ways.get("set", {}) | ways.get("in", {})) else ""


def _taken(run: Run[Any], prefix: str) -> Iterator[str]:
    """The steps that code took there, as opposed to the calls that a model asked for."""
    return (state.step for state in run._record.under.get(prefix, ()) if not _ASKED_BY_MODEL.fullmatch(state.step))


def _begun(run: Run[Any], key: str) -> float:
    state = run._record.calls[key]
    entries = (*state.intents, *state.asked.values(), state.result)
    return min((entry.at for entry in entries if entry), default=run._row.created)


def _clip(text: str) -> str:
    return text if len(text) <= _CLIP else f"{text[:_CLIP]}…"


def _shape(graph: Graph[Any]) -> dict[str, Any]:
    branching = [source for source, edge in graph.edges.items() if isinstance(edge, Branch) and graph.fallback]
    return {"start": graph.start, "edges": [*_arrows(graph.edges), *((s, "…", graph.fallback) for s in branching)]}
