"""What went wrong in a run, read from its entries with no model call."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..gate.budget import Limits
from ..gate.run import Run, ToolStep

_FIELDS = {"cost": "cost", "tokens": "tokens", "steps": "steps", "time": "seconds"}
_ADVICE = {
    "loop": "Say in the instructions or the tool's description what to try instead. To poll, set @tool(repeat=True).",
    "bad arguments": "Describe the tool's parameters in its docstring, with an example, or use a stronger model.",
    "overflow": "Set Model(window=) to the real size, or lower Context(limit=).",
    "timeout": "Raise it, or make the call faster.",
    "empty result": "Check the arguments and the tool's data. If nothing is wrong, have it return words that say so.",
    "provider": "Mend what the message names. Model(retries=) and Fallback ride out an outage.",
    "guard": "Review input_guards= and output_guards=, or the code that raised Block.",
    "refused answer": "Say in the instructions what output= and validate= ask for, or use a stronger model.",
    "cut reply": "Raise it, or ask for a shorter answer.",
    "crash": "Resume the run. Finished steps are not repeated.",
    "unknown write": "Find out whether it happened, then settle it with `tightrein resolve` and resume.",
    "divergence": "Resume with the earlier code, or reject the call or cancel the run.",
    "tool failure": "Mend the tool, or give it a fallback=.",
    "cap": "Resume the run once the cap has reset, or raise it first with `tightrein cap`.",
    "error": "Mend what the message names, then resume.",
}
_KINDS = {
    **dict.fromkeys(["provider", "key", "credit", "filter"], "provider"),
    **dict.fromkeys(["config", "error"], "error"),
    **dict.fromkeys(_FIELDS, "budget"),
    "output": "refused answer",
    "length": "cut reply",
    "interrupted": "crash",
    "diverged": "divergence",
}
_LATE = re.compile(r"gave no (?:result|reply) within (\S+) s")


@dataclass(frozen=True)
class Finding:
    """`run` may be a child. `value` is what `setting` was, where the journal tells. `ended`: it is why the root did."""

    kind: str
    run: str
    steps: tuple[str, ...]
    what: str
    advice: str = ""
    setting: str = ""
    value: str = ""
    ended: bool = False


def why(run: Run[Any]) -> list[Finding]:
    """The cause of the ending, if it was not a good one, and then what else went wrong."""
    source = _source(run)
    found = [replace(each, ended=each.run == source.id and each.ended) for each in _findings(run, source)]
    if run.status == "waiting":
        found = [replace(each, ended=each.kind == "unknown write") for each in found]
    return sorted(found, key=lambda each: not each.ended)


def _source(run: Run[Any]) -> Run[Any]:
    """The run, or the one below it whose ending it merely passed on."""
    if run.reason == "cap":
        return run
    same = [child for child in run.children if run.reason and (child.reason, child.text) == (run.reason, run.text)]
    source = _source(same[-1]) if same and run.status != "cancelled" and run.reason != "interrupted" else run
    return run if run.reason in _FIELDS and _spent(source)[0] >= _spent(run)[0] else source


def _spent(run: Run[Any]) -> tuple[float, str, str]:
    """Of the limit that is the run's reason: what was left (infinite if it has none), its value, and what was used."""
    record, reason = run._record, run.reason or ""
    if not record.budget:
        return math.inf, "", ""
    is_workflow = not record.requests and bool(record.calls)
    limits = Limits(record.budget, record.had_defaults, is_root=not run._row.parent, is_workflow=is_workflow)
    if reason == "cost" and limits.cost is not None and run.cost is not None:
        paid = run.cost.to(limits.cost.currency)
        return float((limits.cost - paid).to("USD")), f'"{limits.cost}"', f"{paid:.6f}"
    counts = {
        "tokens": (limits.tokens, record.tokens),
        "steps": (None if is_workflow else limits.steps, record.answered),
        "time": (limits.seconds if record.seconds >= limits.seconds * 0.9 else None, round(record.seconds, 2)),
    }
    limit, used = counts.get(reason, (None, 0))
    if limit is None:
        return math.inf, "", ""
    return limit - used, str(limit).removesuffix(".0"), f"{used:,} {_FIELDS[reason]}"


def _findings(run: Run[Any], source: Run[Any]) -> Iterator[Finding]:
    merged: dict[tuple[str, str], Finding] = {}
    for each in _symptoms(run):
        earlier = merged.get(key := (each.kind, each.setting))
        merged[key] = replace(each, steps=tuple(dict.fromkeys(earlier.steps + each.steps))) if earlier else each
    ending = _ending(run, list(merged.values()))
    if ending and (run is source or _is_its_own(ending, run, source)):
        merged.pop((ending.kind, ending.setting), None)
        yield replace(ending, ended=True)
    yield from merged.values()
    for child in run.children:
        yield from _findings(child, source)


def _is_its_own(ending: Finding, run: Run[Any], source: Run[Any]) -> bool:
    """Not so for an ending that came up from a child, or down from a parent's budget, crash or cancellation."""
    if _source(run) is not run or ending.kind in ("crash", "cancelled", "unfinished", "cap"):
        return False
    shared = run.reason == source.reason != "steps" and _spent(run)[0] >= _spent(source)[0]
    return ending.kind != "budget" or (bool(ending.value) and not shared)


def _finding(kind: str, run: Run[Any], steps: list[str], what: str, setting: str = "", value: str = "") -> Finding:
    return Finding(kind, run.id, tuple(steps), what[:500], _ADVICE.get(kind, ""), setting, value)


def _ending(run: Run[Any], symptoms: list[Finding]) -> Finding | None:
    record, reason = run._record, run.reason or ""
    asked = [key for key in record.requests if key.isdigit()]
    last = asked[-1:] or list(record.calls)[-1:]
    if run.status in ("queued", "running") and not run._store.is_live(run._row):
        open = [key for key, state in record.calls.items() if not state.result]
        if record.imported:
            return _finding("unfinished", run, open or last, "It was still running when exported, or had crashed.")
        return _finding("crash", run, open or last, "Its process ended before it did.")
    if run.status in ("cancelled", "handed_off"):
        what = "Someone cancelled it." if run.status == "cancelled" else reason
        return _finding(run.status.replace("handed_off", "hand-off"), run, last, what)
    if run.status not in ("failed", "stopped"):
        return None
    kind = _KINDS.get(reason, reason)
    if kind == "cap" and record.ended:
        return _finding(kind, run, last, record.ended.text.rpartition("\n\n")[2])
    if kind == "budget":
        (_, value, used), field = _spent(run), _FIELDS[reason]
        if not value:
            return _finding(kind, run, last, f"A run above it ran out of {field}. Ask `why` of its root.")
        what = f"It had used {used}" + ("." if reason == "time" else ", and the next call might not have fitted.")
        advice = "Raise it." if run._row.parent else f"Raise it, or resume with --budget {field}=NEW_TOTAL."
        return replace(_finding(kind, run, last, what, f"Budget({field}=)", value), advice=advice)
    timed_out = reason in ("provider", "error") and _LATE.search(run.text)
    shown = [each for each in symptoms if each.kind == ("timeout" if timed_out else kind)]
    if shown and kind != "crash":
        return replace(shown[-1], steps=tuple(dict.fromkeys([*shown[-1].steps, *last * (reason == "output")])))
    if kind == "error":  # a resume would take these up again
        last = [key for key, state in record.calls.items() if state.intents and not state.result] or last
    what = "Its caller was cancelled, or it was interrupted." if kind == "crash" else run.text
    return _finding(kind, run, last, what)


def _symptoms(run: Run[Any]) -> Iterator[Finding]:
    calls = [run.call(key) for key in run._record.calls]
    yield from _of_models(run)
    yield from _of_notes(run, calls)
    yield from _of_tools(run, calls)


def _of_models(run: Run[Any]) -> Iterator[Finding]:
    for step, attempts in run._record.requests.items():
        for attempt in attempts:
            result, cap = attempt.result, str(attempt.intent.usage.output_tokens)
            error = result.error if result else ""
            if not result and (run.status != "running" or attempt is not attempts[-1]):
                yield _finding("crash", run, [step], "A process ended during this request, so its cost is an estimate.")
            elif late := _LATE.search(error):
                yield _finding("timeout", run, [step], error, "Model(timeout=)", late[1])
            elif "not fit the model's window" in error or "cut it to fit" in error:
                yield _finding("overflow", run, [step], error, "Model(window=)")
            elif error and not error.startswith(("Not sent:", "Cut short:")):
                kind = "overflow" if run.reason == "overflow" and step == [*run._record.requests][-1] else "provider"
                yield _finding(kind, run, [step], error, "Model(window=)" * (kind == "overflow"))
            elif result and result.reply and result.reply.cut and step.isdigit() and not attempt.intent.limit:
                yield _finding("cut reply", run, [step], "The output cap cut the reply.", "Model(max_tokens=)", cap)


def _of_notes(run: Run[Any], calls: list[ToolStep]) -> Iterator[Finding]:
    """The loop has already judged these, and what it told the model says how."""
    for step, told in run._record.told.items():
        note, turn = told.note, int(step)
        before = [call for call in calls if call.key.replace(".", "", 1).isdigit() and float(call.key) < turn + 1]
        now = [call for call in before if call.key.startswith(f"{step}.")]
        if note.startswith("You are repeating"):
            made = [(call.tool, call.arguments) for call in before if float(call.key) > turn - 1]
            same = [call for call in before if (call.tool, call.arguments) in made]
            same = [call for call in same if sum(call.arguments == each.arguments for each in same) > 1]
            what = f"It repeated {', '.join(dict.fromkeys(call.tool for call in same))} and got the same results."
            yield _finding("loop", run, [call.key for call in same], what)
        elif now and " has failed in " in note:
            tool = note.partition(" has failed in ")[0]
            failed = [call for call in before if call.tool == tool and call.status != "ok"]
            what = f"{tool} failed again and again: {failed[-1].result if failed else ''}"
            yield _finding("loop", run, [call.key for call in failed], what)
        elif note and not now and not note.startswith("Your reply was cut"):
            yield _finding("refused answer", run, [step], f"The model was told: {note}")


def _of_tools(run: Run[Any], calls: list[ToolStep]) -> Iterator[Finding]:
    empty: dict[str, list[str]] = {}  # by tool, the calls since it last gave something
    for call in calls:
        state, text = run._record.calls[call.key], call.result or ""
        effect = state.call.effect if state.call else ""
        unknown = [asked.note for tries, asked in state.asked.items() if tries and effect not in ("question", "timer")]
        if effect in ("child", "node") or any(key.startswith(f"{call.key}/") for key in run._record.children):
            continue  # what is inside it speaks for itself
        cut_off = call.status == "unknown" and effect != "idempotent" and len(state.intents) not in state.decided
        if cut_off or (unknown and state.undecided):
            yield _finding("unknown write", run, [call.key], f"{call.tool} may have run. {''.join(unknown[-1:])}")
        if late := _LATE.search(" ".join([*unknown, text * (call.status == "failed")])):
            what = f"{call.tool} {late[0]}."
            yield _finding("timeout", run, [call.key], what, f"@tool(timeout=) of {call.tool}", late[1])
        elif call.status == "error" and not state.call and not text.startswith("The call does not meet"):
            if text.startswith(("Invalid arg", "There is no tool", "Not run:")) or _is_flawed(run, call.key):
                yield _finding("bad arguments", run, [call.key], f"{call.tool}: {text}")
        elif call.status == "failed":
            yield _finding("tool failure", run, [call.key], f"{call.tool}: {text}")
        elif call.status == "ok" and effect != "write":
            # A function that is called for its effect gives None, which is recorded as no text.
            if text.strip() in ("[]", "{}") or (effect == "read" and not text.strip()):
                empty.setdefault(call.tool, []).append(call.key)
            else:
                empty.pop(call.tool, None)
    for tool, steps in empty.items():
        # One search that finds nothing is ordinary, unless the run ends on it.
        if len(steps) >= 3 or (steps[-1] == calls[-1].key and run.status not in ("running", "waiting")):
            yield _finding("empty result", run, steps, f"{tool} gave nothing, and was not seen to give more later.")


def _is_flawed(run: Run[Any], key: str) -> bool:
    turn, _, position = key.partition(".")
    reply = (request := run._record.answer(turn)) and request.result and request.result.reply
    return bool(reply and position.isdigit() and reply.calls[int(position) - 1].flaw)
