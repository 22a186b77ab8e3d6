"""Evidence binding: code finds each claim's quote in a recorded result, and the claim's numbers in that quote."""

import asyncio
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ..agent.reader import read_result
from ..gate.record import Record
from ..gate.run import Run, ToolStep
from ..jsontext import to_text
from ..knowledge.terms import is_cjk, terms
from .figures import Reading, missing, reading
from .steps import frame_for
from .verdicts import CHECK

_LEAST_WORDS = 3  # a Chinese character is half of one
_MOST_PLACES = 20  # of a quote in one result


@dataclasses.dataclass(frozen=True)
class Claim:
    """One statement in `text`. `quote` is a passage copied exactly from a tool's result, which bears it out and holds
    all its numbers. `source` is the address or file that the passage is from, or else the tool's name."""

    text: str
    quote: str
    source: str = ""


class Finding(NamedTuple):
    """Either a `problem`, or the `call` whose result bears the claim out."""

    claim: Claim
    problem: str
    call: ToolStep | None = None

    def __bool__(self) -> bool:
        return not self.problem


class _Call(NamedTuple):
    step: ToolStep
    record: Record
    began: float
    ended: float | None  # None unless its result can be cited


def evidence(run: Run[Any], answer: object = None, *, tools: Collection[str] | None = None) -> list[Finding]:
    """Checks each `Claim` anywhere in the run's output, or in `answer`, against its own and its children's results.

    With `tools`, only the results of the tools so named count.
    """
    calls = [call if tools is None or call.step.tool in tools else call._replace(ended=None) for call in _calls(run)]
    return _findings(run.output if answer is None else answer, calls)


async def supported(answer: object) -> None:
    """For `Agent(output=list[Claim], validate=supported)`: refuses an answer with a claim that lacks its evidence."""
    gate = frame_for("supported()").gate
    findings = await asyncio.to_thread(_findings, answer, list(_calls(Run(gate.store, gate.row, gate.record))))
    if problems := [f"Claim {each.claim.text!r:.80}: {each.problem}" for each in findings if each.problem]:
        raise ValueError(" ".join([*problems[:10], "Mend or drop each of these."]))


def _calls(run: Run[Any]) -> Iterator[_Call]:
    record = run._record
    children = [key for key, state in record.calls.items() if state.call and state.call.effect == "child"]
    for key, state in record.calls.items():
        call, result = state.call, state.result
        # The reader and a check only repeat other text, which may be an error's or the model's.
        if call and call.effect not in ("child", "question", "timer") and call.tool not in (read_result.name, CHECK):
            citable = result and result.outcome == "ok" and not any(each.startswith(f"{key}/") for each in children)
            began = state.intents[0].at if state.intents else result.at if result else float("inf")
            yield _Call(run.call(key), record, began, result.at if result and citable else None)
    for child in run.children:
        yield from _calls(child)


def _findings(answer: object, calls: list[_Call]) -> list[Finding]:
    if isinstance(answer, str):
        raise TypeError("Text holds no claims. Give the agent output=list[Claim], or a type with Claim fields.")
    read = functools.cache(reading)

    def bind(claim: Claim) -> Finding:
        quote, problem = read(claim.quote).tokens, "No successful tool result holds its quote. Copy one exactly."
        for place, call in enumerate(calls):
            if call.ended is None:
                continue
            result = read(call.step.result or "")
            for start in _places(quote, result.tokens)[:_MOST_PLACES]:
                written = [read(text).tokens for text in _passed(calls, place, call.ended)]
                problem = _problem(claim, result, range(start, start + len(quote)), written)
                names = (call.step.tool, to_text(call.step.arguments), call.step.result or "")
                source = read(claim.source).tokens
                if not problem and source and not any(_places(source, read(name).tokens) for name in names):
                    problem = f"Its quote is from {call.step.tool}({names[1]:.100}), not from {claim.source!r:.100}."
                if not problem:
                    return Finding(claim, "", call.step)
        return Finding(claim, problem if quote else "It has no quote.")

    return [bind(claim) for claim in _within(answer) if isinstance(claim, Claim)]


def _problem(claim: Claim, result: Reading, span: range, written: list[list[str]]) -> str:
    """Numbers are read from the result, where a quote cannot cut off a digit, a sign or a unit."""
    quote, wanted = result.tokens[span.start : span.stop], [*reading(claim.text).figures.values()]
    if _is_short(quote) and len(quote) < len(result.tokens):
        return "Its quote is too short to show anything. Quote the whole sentence."
    if absent := missing(wanted, [result.figures[n] for n in span if n in result.figures]):
        return f"Its quote does not state {', '.join(figure.written for figure in absent)}."
    return "Its quote only repeats what was passed to a tool." if _is_echo(claim, result, span, written) else ""


def _is_echo(claim: Claim, result: Reading, span: range, written: list[list[str]]) -> bool:
    """A real passage may hold what was searched for, but then it adds something that the claim uses."""
    if any(_places(result.tokens[span.start : span.stop], each) for each in written):
        return True
    echoes = {start + n: each for each in written for start in _places(each, result.tokens) for n in range(len(each))}
    rest, wanted = [n for n in span if n not in echoes], [*reading(claim.text).figures.values()]
    if missing(wanted, [result.figures[n] for n in rest if n in result.figures]) != wanted:
        return False
    in_phrase = any(n in echoes and not _is_short(echoes[n]) for n in span)
    if in_phrase and wanted:
        return True
    # A lone number may be an order's id, of which the result goes on to say something.
    adds = not set(terms(claim.text)).isdisjoint(terms(" ".join(result.tokens[n] for n in rest)))
    return not adds and (in_phrase or any(not isinstance(figure.value, str) for figure in wanted))


def _is_short(tokens: list[str]) -> bool:
    return sum(0.5 if is_cjk(token) else 1 for token in tokens[: 2 * _LEAST_WORDS]) < _LEAST_WORDS


def _places(part: list[str], whole: list[str]) -> list[int]:
    return [n for n, token in enumerate(whole) if token == part[0] and whole[n : n + len(part)] == part] if part else []


def _passed(calls: list[_Call], place: int, ended: float) -> Iterator[str]:
    """The arguments of a call and of all before it: one tool may give back what another was told to keep."""
    for n, call in enumerate(calls):
        if n <= place if call.record is calls[place].record else call.began < ended:
            yield to_text(call.step.arguments)
            yield from (str(each) for each in _within(call.step.arguments) if isinstance(each, str | int | float))


def _within(value: Any) -> Iterator[object]:
    yield value
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _within(item)
    elif dataclasses.is_dataclass(value):
        yield from _within([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "model_fields_set"):
        yield from _within([item for _, item in value])
