"""A value's way through the journal: to text, and back by its annotation."""

import contextlib
import functools
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from ..errors import ConfigError
from ..jsontext import to_text
from ..tools.parameters import hints_of


class Codec:
    """Text is stored as it is where the type is `str`. All else is JSON."""

    def __init__(self, kind: Any, owner: str) -> None:
        self.is_text, self._adapter = kind is str, None
        if kind not in (str, Any, object):
            import pydantic

            try:
                self._adapter = pydantic.TypeAdapter(kind)
            except (pydantic.PydanticUserError, TypeError) as error:
                why = str(error).split(". ")[0]
                raise ConfigError(f"{owner} is {kind!r:.80}, which JSON cannot carry: {why}.") from None

    def dump(self, value: object) -> str:
        """Raises ValueError if the value would not come back as its type."""
        if self._adapter:
            text = self._adapter.dump_json(self._adapter.validate_python(value), by_alias=True, round_trip=True)
            self._adapter.validate_json(text)
            return text.decode()
        if self.is_text and not isinstance(value, str):
            raise ValueError(f"it is {type(value).__name__}, where the annotation says str")
        return to_text(value) if self.is_text else to_text([value])[1:-1]

    def load(self, text: str) -> Any:
        """A person may have typed the text, so one that is not JSON is tried as a string."""
        if self.is_text:
            return text
        read = self._adapter.validate_json if self._adapter else msgspec.json.decode
        try:
            return read(text)
        except ValueError:
            with contextlib.suppress(ValueError):
                return read(msgspec.json.encode(text))
            raise

    @property
    def schema(self) -> dict[str, Any]:
        return self._adapter.json_schema() if self._adapter else {"type": "string"} if self.is_text else {}


@functools.lru_cache(1024)
def _cached(kind: Any, owner: str) -> Codec:
    return Codec(kind, owner)


def codec(kind: Any, owner: str) -> Codec:
    return _cached(kind, owner) if isinstance(kind, typing.Hashable) else Codec(kind, owner)


def result_codec(function: Callable[..., Any], name: str) -> Codec:
    kind = function if isinstance(function, type) else hints_of(function).get("return", Any)
    return codec(kind, f"The return annotation of {name}")
