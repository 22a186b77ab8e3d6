"""Typed answers: the schema that the model is given, and finding the value in what it wrote."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError
from ..jsontext import read, to_text
from ..tools.schemas import coerce, misfits, tidy

_THINKING = re.compile(r"\A.*</(?:think|thinking|reasoning)>", re.DOTALL)
_STILL_THINKING = re.compile(r"<(?:think|thinking|reasoning)>")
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
        self.is_choice = "enum" in self._own or self._own.get("type") == "boolean"
        self.schema = self._own
        if self._wrapped:  # providers constrain only objects
            inner = dict(self._own)
            definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
            self.schema = {"type": "object", "properties": {"value": inner}, "required": ["value"], **definitions}

    def value(self, json: str) -> Any:
        return self._adapter.validate_json(json)

    def find(self, text: str) -> str:
        """The answer's JSON. Raises ValueError, in words for the model, unless the text holds exactly one."""
        # Every candidate must fit, or a draft could win over a final answer that is wrong.
        found = {self._checked(candidate) for candidate in self._candidates(text)}
        if len(found) != 1:
            raise ValueError("It holds several answers" if found else "It is not JSON")
        return found.pop()

    def _candidates(self, text: str) -> list[Any]:
        for whole in (text, text := _THINKING.sub("", text).strip()):
            with contextlib.suppress(ValueError):
                return [read(whole)]
        if _STILL_THINKING.search(text):
            return []
        if parts := list(_spans(text)):
            try:
                return [read(part) for part in parts]
            except ValueError as error:
                raise ValueError(f"It is not JSON ({error})") from None
        bare = self._wrapped and not _BRACKET.search(text.replace('"', ""))
        return [text.lstrip("*` \n").rstrip("*`.。 \n")] if bare else []  # a literal or a number

    def _checked(self, candidate: Any) -> str:
        import pydantic

        if self._wrapped and isinstance(candidate, dict) and list(candidate) == ["value"]:
            candidate = candidate["value"]
        fields = self._own.get("properties")
        if fields and isinstance(candidate, dict) and candidate and not candidate.keys() & fields.keys():
            raise ValueError(f"It has none of the fields {', '.join(fields)}")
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
    """The outermost objects, and the lists that are set apart: "[2]" inside a sentence is a citation."""
    depth = start = position = 0
    while match := _BRACKET.search(text, position):
        position = match.end()
        if match[0] == '"':
            end = _STRING_END.match(text, position) if depth else match
            position = end.end() if end else len(text)
        elif match[0] in "{[｛［":
            start, depth = start if depth else match.start(), depth + 1
        elif depth and not (depth := depth - 1):
            before = text[max(start - 20, 0) : start].rstrip(" \t")
            if text[start] in "{｛" or not before or before.endswith(("\n", ":", "：", "```", "```json")):
                yield text[start:position]
    if depth:
        raise ValueError("It is not JSON: a bracket is never closed")
