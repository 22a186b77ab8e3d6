"""Entries as log lines and as spans in OpenTelemetry's GenAI conventions. Only listed fields leave unasked."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from ..gate.record import Record, total
from ..journal.entries import (
    RULE,
    Asked,
    Ended,
    Entry,
    ModelIntent,
    ModelResult,
    Opened,
    Started,
    ToolIntent,
    ToolResult,
)
from ..journal.store import Row
from ..jsontext import to_text
from ..messages import Reply
from ..models.providers import PROVIDERS
from ..money import Money

_PLAIN = {"kind", "step", "model", "usage", "limit", "outcome", "repeat_of", "tries", "verdict", "by", "status"}
_PLAIN |= {"cause", "measure", "tokens", "steps", "seconds"}
_PROVIDERS = {"gemini": "gcp.gemini", "xai": "x_ai", "mistral": "mistral_ai", "azure": "azure.ai.openai"}


@dataclass
class Span:
    trace: int
    id: int
    parent: int | None
    name: str
    start: float
    attributes: dict[str, Any]
    content: dict[str, str] = field(default_factory=dict)
    end: float = 0
    error: str = ""  # its type
    message: str = ""  # the error's text, which is content


def line(row: Row, entry: Entry, content: bool) -> dict[str, Any]:
    """An entry as a log record."""
    fields = msgspec.to_builtins(entry, enc_hook=str)
    head = {"time": datetime.fromtimestamp(fields.pop("at"), UTC).isoformat(timespec="milliseconds")}
    about = {"run": row.id, "agent": row.agent, "scope": row.scope or None, "session": row.session}
    fields = {name: value for name, value in fields.items() if content or name in _PLAIN}
    if isinstance(cost := getattr(entry, "cost", None), Money):
        fields |= {"cost": float(cost), "currency": cost.currency}
    if call := getattr(entry, "call", None) or getattr(entry, "cached", None):
        fields |= {"tool": call.tool, "effect": call.effect}
    if isinstance(entry, Ended) and entry.status in ("stopped", "failed"):  # a hand-off's is someone's words
        fields["reason"] = entry.reason
    if isinstance(entry, ModelResult):
        fields["failed"] = bool(entry.error)
    return head | about | fields | about


class Trace:
    """Turns a family's entries, in the order that they were committed, into finished spans.

    Ids come from the entries alone, so every process that owns the run, and every later reading, agrees on them.
    A run has a span for each stretch of work. Those after a resume are children of the first.
    """

    def __init__(self) -> None:
        self.id = 0
        self._records: dict[int | None, Record] = {}
        self._open: dict[tuple[int | None, str], Span] = {}  # by run and step; the run's own step is ""
        self._last: dict[tuple[int | None, str], Span] = {}
        self._counts: Counter[tuple[int, str]] = Counter()
        self._opened: set[int] = set()  # runs whose present stretch has had its `Opened`
        self._at = 0.0

    def add(self, row: Row, entry: Entry) -> Iterator[Span]:
        if isinstance(entry, Started):
            self._records[row.key] = record = Record([entry])
            self.id = self.id or _number(entry.nonce, 16)
            if row.parent in self._records:
                self._records[row.parent].adopt(row, record)
            self._begin_run(row, entry.at)
            return
        if isinstance(entry, Opened) and row.key in self._opened:
            yield from self.finish("crash", row.key)
        self._records[row.key].add(entry)
        if isinstance(entry, Opened | Ended) and (row.key, "") not in self._open:
            self._begin_run(row, entry.at)
        if isinstance(entry, Opened):
            self._opened.add(row.key)
        elif isinstance(entry, Ended):
            yield from self._end_run(row, entry)
        elif isinstance(entry, ModelIntent | ToolIntent):
            if (row.key, entry.step) in self._open:
                yield self._close(row.key, entry.step, entry.at, "retried")
            self._begin_call(row, entry)
        elif isinstance(entry, ModelResult) and (row.key, entry.step) in self._open:
            yield self._answered(row, entry)
        elif isinstance(entry, ToolResult):
            yield from self._returned(row, entry)
        elif isinstance(entry, Asked) and entry.tries and (row.key, entry.step) in self._open:
            yield self._close(row.key, entry.step, entry.at, "unknown", entry.note)
        self._at = entry.at if isinstance(entry, ModelIntent | ModelResult | ToolIntent | ToolResult) else self._at

    def finish(self, error: str, key: int | None = None) -> Iterator[Span]:
        """Closes what an owner left open, in one run or in all."""
        for run, step in [each for each in self._open if key in (None, each[0])]:
            yield self._close(run, step, self._at, error)

    def _begin(self, row: Row, step: str, parent: Span | None, at: float, operation: str, name: str) -> Span:
        self._counts[row.key, step] += 1
        id = _number(f"{self._records[row.key].started.nonce} {step} {self._counts[row.key, step]}", 8)
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.agent.name": row.agent,
            "gen_ai.conversation.id": row.session,
            "tightrein.run.id": row.id,
            "tightrein.scope": row.scope or None,
            "tightrein.step": step or None,
        }
        span = Span(self.id, id, parent.id if parent else None, f"{operation} {name}", at, attributes)
        self._open[row.key, step] = self._last[row.key, step] = span
        return span

    def _around(self, key: int | None, step: str) -> Span | None:
        """The span of the innermost call that the step is inside, or else its run's."""
        while step and (key, step := step.rpartition("/")[0]) not in self._last:
            pass
        return self._last.get((key, step))

    def _begin_run(self, row: Row, at: float) -> None:
        started = self._records[row.key].started
        parent = self._around(row.parent, started.step) or self._last.get((row.key, "/"))
        span = self._begin(row, "", parent, at, "invoke_agent", row.agent)
        span.content["gen_ai.input.messages"] = _messages("user", Reply(started.input))
        self._last.setdefault((row.key, "/"), span)

    def _end_run(self, row: Row, ended: Ended) -> Iterator[Span]:
        record, span = self._records[row.key], self._open[row.key, ""]
        # A write outlives a cancellation, and its result is still to come.
        for key, step in [each for each in self._open if each[0] == row.key and each[1]] * (
            ended.status != "cancelled"
        ):
            yield self._close(key, step, ended.at, "" if ended.status == "waiting" else ended.status)
        if record.calls and not record.requests and not all(key.startswith("checks/") for key in record.calls):
            span.name = f"invoke_workflow {row.agent}"
            span.attributes |= {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": row.agent}
        usage, cost = total(record.all_requests())
        # Not as gen_ai.usage, which a back end would add to that of the calls.
        span.attributes |= {"tightrein.status": ended.status, "tightrein.run.tokens": usage.total_tokens}
        span.attributes |= _cost("tightrein.run.cost", cost)
        if ended.text:
            span.content["gen_ai.output.messages"] = _messages("assistant", Reply(ended.text), "stop")
        self._opened.discard(row.key)
        error = ended.reason or ended.status if ended.status in ("failed", "stopped") else ""
        yield self._close(row.key, "", ended.at, error, ended.text)

    def _begin_call(self, row: Row, intent: ModelIntent | ToolIntent) -> None:
        step, around = intent.step, self._around(row.key, intent.step)
        if isinstance(intent, ToolIntent):
            if (call := intent.call).effect != "child":  # which has its run's span
                span = self._begin(row, step, around, intent.at, "execute_tool", call.tool)
                span.attributes |= {"gen_ai.tool.name": call.tool, "tightrein.effect": call.effect}
                span.content["gen_ai.tool.call.arguments"] = to_text(call.arguments)
        elif intent.model != RULE:
            provider, colon, model = intent.model.partition(":")
            provider, model = (provider, model) if colon and provider in PROVIDERS else ("openai", intent.model)
            span = self._begin(row, step, around, intent.at, "chat", model)
            span.attributes |= {"gen_ai.provider.name": _PROVIDERS.get(provider, provider)}
            span.attributes |= {"gen_ai.request.model": model, "gen_ai.request.max_tokens": intent.usage.output_tokens}
            span.attributes |= _usage(intent)  # the reservation stands if no result comes

    def _answered(self, row: Row, result: ModelResult) -> Span:
        span = self._close(row.key, result.step, result.at, "provider" * bool(result.error), result.error)
        span.attributes |= _usage(result)
        if reply := result.reply:
            reason = "length" if reply.cut else "tool_call" if reply.calls else "stop"
            span.attributes["gen_ai.response.finish_reasons"] = [reason]
            span.content["gen_ai.output.messages"] = _messages("assistant", reply, reason)
        return span

    def _returned(self, row: Row, result: ToolResult) -> Iterator[Span]:
        step, call = result.step, self._records[row.key].calls[result.step].call
        if call and call.effect == "child":
            return
        if (row.key, step) not in self._open:  # it was refused, or answered without running
            # A name that no tool is known to have is the model's own text.
            span = self._begin(row, step, self._around(row.key, step), result.at, "execute_tool", "")
            span.name = f"execute_tool {call.tool}" if call else "execute_tool"
            span.attributes |= {"gen_ai.tool.name": call and call.tool, "tightrein.ran": False}
        span = self._close(row.key, step, result.at, result.outcome * (result.outcome != "ok"), result.text)
        span.content["gen_ai.tool.call.result"] = result.text
        yield span

    def _close(self, key: int | None, step: str, at: float, error: str, message: str = "") -> Span:
        span = self._open.pop((key, step))
        span.end, span.error, span.message = max(at, span.start), error, message
        return span


def _number(text: str, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size).digest())


def _cost(name: str, cost: Money | None) -> dict[str, Any]:
    return {name: None if cost is None else float(cost), f"{name}.currency": None if cost is None else cost.currency}


def _usage(charge: ModelIntent | ModelResult) -> dict[str, Any]:
    usage, cost = charge.usage, charge.cost
    return _cost("tightrein.cost", cost) | {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "tightrein.estimated": bool(usage.estimated),
    }


def _messages(role: str, reply: Reply, finish: str = "") -> str:
    parts = [{"type": "text", "content": reply.text}] * bool(reply.text)
    parts += [
        {"type": "tool_call", "id": each.id, "name": each.name, "arguments": each.arguments} for each in reply.calls
    ]
    return to_text([{"role": role, "parts": parts} | ({"finish_reason": finish} if finish else {})])
