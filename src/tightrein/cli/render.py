"""Runs as text for a terminal and as JSON. What users and models wrote is never markup or a control sequence."""

import logging
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ..gate.pending import Pending
from ..gate.record import Record, total
from ..gate.run import Run, Saving, Step, ToolStep
from ..journal.entries import Noted
from ..jsontext import to_text
from ..money import Money, Price, Usage

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_COLOURS = {
    **dict.fromkeys(["done", "ok"], "green"),
    **dict.fromkeys(["waiting", "unknown", "stopped", "handed_off", "repeat"], "yellow"),
    **dict.fromkeys(["failed", "error", "rejected"], "red"),
}
_PURPOSES = {"": "step", "w": "wrap-up", "s": "summary", "e": "step summary", "d": "reading", "m": "memory"}
_TITLES = {
    "step": "step {0}",
    "summary": "summary at step {0}",
    "step summary": "summary of step {0}",
    "reading": "reading a part of the input",
    "aside": "aside {0}{1}{2}",
}
# Control characters, and those that reverse the direction of text: either could disguise what is being approved.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def say(text: str, style: str = "", end: str = "\n") -> None:
    err.print(Text(safe(text), style), end=end)


def answer(text: str) -> None:
    """A pipe gets the text exactly."""
    print(safe(text) if sys.stdout.isatty() else text, flush=True)


class Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "dim" if record.levelno < logging.WARNING else "yellow")


def _clip(text: str, width: int | None) -> str:
    if width is None:
        return safe(text)
    line = " ".join(text[: width * 4].split())
    return safe(line if len(line) <= width else f"{line[: width - 1]}…")


def _cost(cost: Money | None, usage: Usage) -> str:
    if cost is None:
        return "price unknown"
    return f"{cost:.{6 if cost else 2}f}" + (" (estimate)" if usage.estimated else "")


def _spend(cost: Money | None, usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    return f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out, {_cost(cost, usage)}"


def _status(status: str) -> Text:
    return Text(status, _COLOURS.get(status, "dim"))


def _parts(key: str) -> list[str]:
    """A step's turn, letter and number: "3s1" is the first summary at turn 3."""
    return [*re.split(r"(\D+)", key, maxsplit=1), "", ""][:3]


def _purpose(step: Step) -> str:
    return _PURPOSES.get(_parts(step.key)[1], "aside")


def _is_aside(step: Step) -> bool:
    return _purpose(step) not in ("step", "wrap-up")


def _count(run: Run[Any]) -> int:
    return sum(not _is_aside(step) for step in run.steps) + len(_taken(run, ""))


def _taken(run: Run[Any], prefix: str) -> list[str]:
    """The keys of the steps that code took there, as opposed to the calls that a model asked for."""
    keys = (state.step for state in run._record.under.get(prefix, ()))
    return [key for key in keys if not re.fullmatch(r"\d+\.\d+", key)]


def indented(line: Text, depth: int) -> Text:
    return Text("\n").join(Text("  " * depth).append(part) for part in line.split())


def when_due(until: datetime) -> str:
    left = (until - datetime.now(UTC)).total_seconds()
    size, unit = next(
        (each for each in ((86400, "days"), (3600, "hours"), (60, "minutes")) if left >= 2 * each[0]), (1, "s")
    )
    return f"in {max(left / size, 1):.0f} {unit}" if left > 0 else "now that it is due"


def wanted(question: Pending) -> str:
    """What kind of answer fits, as an aside."""
    schema = question.arguments["schema"]
    if "enum" in schema:
        return safe(f" ({' / '.join(map(to_text, schema['enum']))})")
    if "properties" in schema:
        return safe(f" (JSON with {', '.join(schema['properties'])})")
    kinds = {
        "boolean": " (yes / no)",
        "integer": " (a whole number)",
        "number": " (a number)",
        "array": " (a JSON list)",
    }
    return kinds.get(str(schema.get("type")), "")


def step_line(step: Step) -> Text:
    title = _TITLES.get(_purpose(step), _purpose(step)).format(*_parts(step.key))
    spent = f"  {_spend(step.cost, step.usage)}, {step.seconds:.1f} s"
    return Text.assemble((title, "dim" if _is_aside(step) else "bold"), (spent, "dim"))


def _saving_line(saving: Saving, width: int | None) -> Text:
    tokens, cost = saving.tokens, saving.cost
    amounts = [f"{abs(tokens):,} tokens {'saved' if tokens > 0 else 'more'}"] if tokens else []
    if cost:
        amounts.append(f"{Money.of(abs(cost.units), cost.currency):.6f} {'saved' if cost.units > 0 else 'more'}")
    line = Text.assemble((safe(saving.measure), "cyan"), safe(f" at step {saving.step}: "), _clip(saving.reason, width))
    return line.append(f"  {', '.join(amounts)}".rstrip(), "dim")


def call_line(call: ToolStep, width: int | None = 100, cost: str = "") -> Text:
    shown, by_code = call.arguments, "-" in call.key
    if by_code and call.tool == "ask" and shown.keys() == {"question", "schema"}:
        shown = {"question": shown["question"]}
    elif by_code and call.tool == "sleep" and isinstance(until := shown.get("until"), float):
        shown = {"until": f"{datetime.fromtimestamp(until).astimezone():%Y-%m-%d %H:%M:%S %z}"}
    arguments = f" {_clip(to_text(shown), width)}" if shown or not by_code else ""
    line = Text.assemble((safe(call.tool), "cyan"), f"{arguments}  ", _status(call.status))
    facts = [
        cost,
        "" if call.result is None else f"{call.seconds:.2f} s",
        call.decided_by and f"decided by {call.decided_by}",
    ]
    line.append(safe(f"  {', '.join(filter(None, facts))}".rstrip()), "dim")
    return line.append(f"\n    {_clip(call.result, width)}", "dim") if call.result else line


def note_line(note: Noted) -> Text:
    about = [f"{datetime.fromtimestamp(note.at):%Y-%m-%d %H:%M}", note.by, note.verdict]
    return Text.assemble((safe(", ".join(filter(None, about))), "dim"), safe(f"  {note.text}".rstrip()))


def note_json(note: Noted) -> dict[str, Any]:
    return {"at": datetime.fromtimestamp(note.at, UTC), "by": note.by, "verdict": note.verdict, "text": note.text}


def summary(run: Run[Any], title: Text | None = None) -> Text:
    reason = f" ({_clip(run.reason, 100)})" if run.reason and run.reason != run.status else ""
    steps = f"{_count(run)} step{'s' * (_count(run) != 1)}"
    facts = f"{reason}, {steps}, {_spend(run.cost, run.usage)}"
    return Text.assemble(title or f"run {run.id}", ": ", _status(run.status), facts)


def tree(run: Run[Any], width: int | None) -> Tree:
    return _fill(Tree(summary(run)), run, width)


def _fill(root: Tree, run: Run[Any], width: int | None) -> Tree:
    facts = {"agent": run.agent, "scope": run.scope, "session": run.session}
    facts["model"] = ", ".join(dict.fromkeys(step.model for step in run.steps))
    if run._row.parent:  # its heading and its root have said the rest
        del facts["agent"], facts["scope"]
    elif _taken(run, ""):
        facts = {"graph" if run.path else "workflow": facts.pop("agent")} | facts
    if known := ", ".join(f"{name} {value}" for name, value in facts.items() if value):
        root.add(Text(safe(known), "dim"))
    root.add(Text.assemble(("input  ", "bold"), _clip(run.input, width)))
    for fact in run._record.recalled or ():
        root.add(Text.assemble(("recalled  ", "bold"), _clip(fact, width)))
    for step in run.steps:
        branch = root.add(step_line(step))
        for error in step.errors:
            branch.add(Text(_clip(error, width), "red"))
        if step.text:
            text = _clip(step.text, width)
            branch.add(Text(f"noted: {text}", "dim") if _is_aside(step) else Text(text))
        for call in step.calls:
            _add_steps(branch.add(Text(f"{call.key} ").append(call_line(call, width))), run, f"{call.key}/", width)
        if step.note:
            branch.add(Text(_clip(step.note, width), "yellow"))
    _add_steps(root, run, "", width)
    if _taken(run, "checks/"):
        _add_steps(root.add(Text("checks", "bold")), run, "checks/", width)
    if run.savings and not run._row.parent:  # a root's take in its children's
        branch = root.add(Text("savings", "bold"))
        for saving in run.savings:
            branch.add(_saving_line(saving, width))
    root.add(Text.assemble(("text  ", "bold"), _clip(run.text, width if run._row.parent else None)))
    for note in run._record.notes:
        root.add(Text.assemble(("note  ", "bold"), note_line(note)))
    if run._record.imported and not run._row.parent:
        root.add(Text("imported, with personal data masked" if run._record.imported.masked else "imported", "dim"))
    return root


def _add_steps(branch: Tree, run: Run[Any], prefix: str, width: int | None) -> None:
    for key in _taken(run, prefix):
        if key in run._record.children:
            child: Run[Any] = Run(run._store, *run._record.children[key])
            _fill(branch.add(summary(child, Text(safe(child.agent), "cyan"))), child, width)
            continue
        usage, cost = total(request for record in _below(run, key) for request in record.all_requests())
        line = call_line(run.call(key), width, _cost(cost, usage) if usage.requests else "")
        _add_steps(branch.add(line), run, f"{key}/", width)


def _below(run: Run[Any], key: str) -> Iterator[Record]:
    """The children that were run inside a step."""
    if key in run._record.children:
        yield run._record.children[key][1]
    for inner in _taken(run, f"{key}/"):
        yield from _below(run, inner)


def table(runs: list[Run[Any]]) -> Table:
    rows = Table(box=None, pad_edge=False)
    scoped = any(run.scope for run in runs)
    for title in ("id", *["scope"] * scoped, "agent", "status", "steps", "cost", "started"):
        rows.add_column(title, overflow="fold", no_wrap=title == "id")
    rows.add_column("input", max_width=40)
    for run in runs:
        started = datetime.fromtimestamp(run._row.created).strftime("%m-%d %H:%M")
        before = (run.id, *[run.scope or ""] * scoped, run.agent)
        after = (str(_count(run)), _cost(run.cost, run.usage), started, _clip(run.input, 30))
        rows.add_row(*(Text(safe(cell)) for cell in before), _status(run.status), *map(Text, after))
    return rows


def price_table(models: list[tuple[str, int | None, Price | None]], currency: str) -> Table:
    rows = Table(box=None, pad_edge=False, caption="Per million tokens, now, for a short prompt.")
    rows.add_column("model", overflow="fold")
    for title in ("window", "input", "output", "cached"):
        rows.add_column(title, justify="right", no_wrap=True)
    for name, window, price in models:
        rates = [f"{rate.to(currency):.3f}" for rate in (price.input, price.output, price.cached)] if price else "???"
        rows.add_row(name, f"{window:,}" if window else "?", *rates)
    return rows


def price_json(name: str, window: int | None, price: Price | None, currency: str) -> dict[str, Any]:
    names = ("input", "output", "cached", "cache_write")
    rates = {rate: float(getattr(price, rate).to(currency)) if price else None for rate in names}
    return {"name": name, "window": window, "currency": currency, **rates}


def as_json(run: Run[Any], *, steps: bool = True) -> dict[str, Any]:
    names = ("id", "agent", "scope", "session", "status", "reason", "input", "text")
    fields = {name: getattr(run, name) for name in names} | _spend_fields(run.cost, run.usage)
    fields["pending"] = [
        {key: getattr(p, key) for key in ("kind", "step", "tool", "arguments", "note", "until")} for p in run.pending
    ]
    if steps:
        fields["notes"], fields["imported"] = [*map(note_json, run._record.notes)], bool(run._record.imported)
        fields["recalled"] = run._record.recalled or ()
        fields["steps"] = [
            vars(step) | {"purpose": _purpose(step)} | _spend_fields(step.cost, step.usage) for step in run.steps
        ]
        taken = (key for prefix in run._record.under for key in _taken(run, prefix))
        fields["calls"], fields["path"] = [vars(run.call(key)) for key in taken], run.path
        fields["children"] = [{"step": child._record.started.step} | as_json(child) for child in run.children]
        fields["savings"] = [vars(saving) | _cost_fields(saving.cost) for saving in run.savings]
    return fields


def _spend_fields(cost: Money | None, usage: Usage) -> dict[str, Any]:
    return _cost_fields(cost) | {"usage": msgspec.structs.asdict(usage)}


def _cost_fields(cost: Money | None) -> dict[str, Any]:
    return {"cost": None, "currency": None} if cost is None else {"cost": float(cost), "currency": cost.currency}
