"""The user's own code around a run: guards, the answer's validator, and `finish`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..errors import Block, HandOff, RunFailed, ToolError
from ..gate.attempt import Attempt, Finish
from ..gate.gate import Gate
from ..gate.run import Run
from ..journal.entries import Ended
from ..jsontext import read, to_text
from ..masking import describe, mask
from ..tools.declare import is_async
from .output import Output

Guard = Callable[[str], object]

_SECONDS = 60


@dataclass(frozen=True)
class Checks:
    output: Output | None
    validate: Callable[[Any], object] | None
    input_guards: Sequence[Guard]
    output_guards: Sequence[Guard]
    finish: Callable[[Run[Any]], object] | None

    @property
    def held(self) -> frozenset[str]:
        """The kinds of delta that a stream must hold back."""
        if self.output_guards or self.finish:
            return frozenset(["text", "reasoning"])
        return frozenset(["text"] if self.output else [])

    async def before(self, gate: Gate) -> Ended | None:
        """How the run ends if a guard refuses its input. An input that a model has seen has passed already."""
        return None if gate.record.requests else await _guard(gate, self.input_guards, gate.record.started.input)

    async def answer(self, gate: Gate, text: str, more: Sequence[Callable[[Any], object]]) -> Ended | str:
        """The end of a run that has this answer, or what is wrong with it, in words for the model."""
        try:
            json = self.output.find(text) if self.output else ""
        except ValueError as error:
            return f"Your answer does not fit the schema. {error}. Give it again, as one JSON object and nothing else."
        for check in filter(None, [self.validate, *more]):
            verdict, refusal = await _call(gate, check, self.output.value(json) if self.output else text)
            if isinstance(refusal, ValueError | ToolError) or verdict is False:
                why = "It failed a check" if refusal is None else mask(to_text(str(refusal))).rstrip(".")
                return f"Your answer was refused. {why}. Give a corrected one."
            _fail_on("validate=" if check is self.validate else "check=", refusal)
        return Ended("done", text=json or text, output=json)

    async def after(self, gate: Gate, ended: Ended) -> Ended:
        if ended.status == "waiting":
            return ended
        if self.finish:
            text, error = await _call(gate, self.finish, self.typed(gate.preview(ended)))
            _fail_on("finish=", error)
            ended = replace(ended, text=to_text(text)) if text else ended
        if self.output_guards:
            # A typed answer's strings too, since JSON escapes can hide a word and `finish` can hide them all.
            strings = "\n".join(_strings(read(ended.output))) if ended.output else ""
            for text in filter(None, dict.fromkeys([gate.preview(ended).text, strings])):
                if refused := await _guard(gate, self.output_guards, text):
                    return refused
        return ended

    def typed(self, run: Run[Any]) -> Run[Any]:
        run._parse = self.output.value if self.output else None
        return run


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings(list(item) if isinstance(item, tuple) else item)
    else:
        yield to_text(value)


async def _guard(gate: Gate, guards: Sequence[Guard], text: str) -> Ended | None:
    for guard in guards:
        verdict, error = await _call(gate, guard, text)
        if isinstance(error, HandOff):
            why = to_text(str(error)) or "A guard passed this to a person."
            return Ended("handed_off", why, why)
        if not isinstance(error, Block):
            _fail_on("guard", error)
        # Guards fail closed: only None and True let the text through.
        if error is not None or not (verdict is None or verdict is True):
            why = str(error) if error is not None else verdict if isinstance(verdict, str) else ""
            return Ended("stopped", "guard", to_text(why) or "A guard blocked this.")
    return None


async def _call(gate: Gate, function: Callable[[Any], object], argument: object) -> Finish:
    """Runs even when the run is out of time, since a stopped run's text must be checked too."""
    await gate.commit(synced=False)
    return await Attempt(partial(function, argument), is_async(function)).finish_within(_SECONDS)


def _fail_on(name: str, error: BaseException | None) -> None:
    if error is not None:
        raise RunFailed(f"The agent's {name} raised {describe(error)}") from error
