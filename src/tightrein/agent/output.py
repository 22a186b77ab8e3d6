"""Typed answers: the schema that the model is given, and finding the value in what it wrote."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError
from ..jsontext import read, to_text
from ..tools.schemas import coerce, misfits, tidy

_THINKING = re.compile(r"\A.*</(?:think|thinking|reasoning)>", re.DOTALL)
_FENCED = re.compile(r"```[a-zA-Z]*+(.*?)```", re.DOTALL)
_BRACKET = re.compile(r'[{\[｛［}\]｝］"]')
_STRING_END = re.compile(r'(?:[^"\\]|\\.)*+"', re.DOTALL)


class Output:
    def __init__(self, kind: Any) -> None:
        import pydantic

        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
            self._own = tidy(self._adapter.json_schema())
        except (pydantic.PydanticUserError, TypeError) as error:
            why = str(error).split(". ")[0]
            raise ConfigError(f"Agent(output={kind!r:.80}) must be a type that JSON can carry: {why}.") from None
        self._wrapped = "properties" not in self._own
        self.schema = self._own
        if self._wrapped:  # providers constrain only objects
            inner = dict(self._own)
            definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
            self.schema = {"type": "object", "properties": {"value": inner}, "required": ["value"], **definitions}

    def value(self, json: str) -> Any:
        return self._adapter.validate_json(json)

    def find(self, text: str) -> str:
        """The answer's JSON. Raises ValueError, in words for the model, unless the text holds exactly one."""
        found: list[str] = []
        problems: list[str] = []
        for candidate in self._candidates(text):
            try:
                json = self._checked(candidate)
            except ValueError as error:
                problems.append(str(error))
            else:
                found += [json] * (json not in found)
        if len(found) == 1:
            return found[0]
        raise ValueError("It holds several answers" if found else problems[-1] if problems else "It is not JSON")

    def _candidates(self, text: str) -> list[Any]:
        for whole in (text, text := _THINKING.sub("", text).strip()):
            with contextlib.suppress(ValueError):
                return [read(whole)]
        for parts in (_FENCED.findall(text), _spans(text)):
            values = []
            for part in parts:
                with contextlib.suppress(ValueError):
                    values.append(read(part))
            if values:
                return values
        return [text.strip("*`.。 \n")] if self._wrapped else []  # a literal, written bare

    def _checked(self, candidate: Any) -> str:
        import pydantic

        if self._wrapped and isinstance(candidate, dict) and list(candidate) == ["value"]:
            candidate = candidate["value"]
        # An extra field in an answer does no harm, and is not worth a second call.
        errors = [each for each in misfits(candidate, self._own, self._own) if "boolean" in each[1]]
        for value in () if errors else (candidate, coerce(candidate, self._own)):
            json = to_text([value])[1:-1]
            try:
                self.value(json)
                return json
            except pydantic.ValidationError as error:
                errors = [(each["loc"], each["msg"]) for each in error.errors()]
        raise ValueError("; ".join(f"{'.'.join(map(str, path)) or 'value'}: {why[:300]}" for path, why in errors[:10]))


def _spans(text: str) -> Iterator[str]:
    """The outermost bracketed parts. Nothing inside an unclosed one counts: it is part of a cut answer."""
    depth = start = position = 0
    while match := _BRACKET.search(text, position):
        position = match.end()
        if match[0] == '"':
            if depth and not (end := _STRING_END.match(text, position)):
                return
            position = end.end() if depth and end else position
        elif match[0] in "{[｛［":
            start, depth = start if depth else match.start(), depth + 1
        elif depth and not (depth := depth - 1):
            yield text[start:position]
