"""A value's way through the journal: to text, and back by its annotation."""

import contextlib
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ..errors import ConfigError
from ..gate.run import Run
from ..jsontext import to_text
from ..tools.parameters import hints_of
from .arguments import is_value

_STARS = b'"**********"'  # as pydantic writes a secret


class Codec:
    """Text is stored as it is where the type is `str`. All else is JSON."""

    def __init__(self, kind: Any, owner: str) -> None:
        self.is_text, self._is_none, self._adapter = kind is str, kind is type(None), None
        if kind not in (str, Any, object):
            import pydantic

            config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")
            try:
                try:
                    self._adapter = pydantic.TypeAdapter(kind, config=config)
                except pydantic.PydanticUserError:  # a model or a dataclass, which has a configuration of its own
                    self._adapter = pydantic.TypeAdapter(kind)
            except (pydantic.PydanticUserError, TypeError) as error:
                why = str(error).split(". ")[0]
                raise ConfigError(f"{owner} is {kind!r:.80}, which JSON cannot carry: {why}.") from None

    def dump(self, value: object) -> str:
        """Raises ValueError if the value would not come back as its type."""
        if self._adapter:
            value = self._adapter.validate_python(value)
            text = self._adapter.dump_json(value, by_alias=True, round_trip=True)
            back = self._adapter.validate_json(text)
            if _STARS in text and back != value:
                raise ValueError("it holds a secret, which is never recorded. Pass that by deps=")
            return text.decode()
        if self.is_text and not isinstance(value, str):
            raise ValueError(f"it is {type(value).__name__}, where the annotation says str")
        return to_text(value) if self.is_text else _json(value)

    def load(self, text: str) -> Any:
        """A person may have typed the text, so one that is not JSON is tried as a string."""
        if self.is_text or self._is_none:
            return text if self.is_text else None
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


def _json(value: object) -> str:
    """Refuses an object that JSON could only describe: the body would get that text in its place."""
    strangers: list[str] = []

    def label(each: object) -> str | None:
        if isinstance(each, Run):
            return each.text
        has_form = is_value(each) or isinstance(each, Iterable | BaseException)
        if not has_form and not any(hasattr(each, way) for way in ("model_dump", "to_dict", "tolist")):
            strangers.append(type(each).__name__)
        return None

    text = to_text([value], label)[1:-1]
    if strangers:
        raise ValueError(f"JSON cannot carry a {strangers[0]}. Return plain values, or a model or dataclass")
    try:
        msgspec.json.decode(text)
    except ValueError:
        raise ValueError("JSON cannot carry it: it has a cycle, or a key that is neither text nor a number") from None
    return text


@functools.lru_cache(1024)
def _cached(kind: Any, owner: str) -> Codec:
    return Codec(kind, owner)


def codec(kind: Any, owner: str) -> Codec:
    try:
        return _cached(kind, owner)
    except TypeError:  # it cannot be hashed
        return Codec(kind, owner)


def result_codec(function: Callable[..., Any], name: str) -> Codec:
    kind = function if isinstance(function, type) else hints_of(function).get("return", Any)
    if (typing.get_origin(kind) or kind) is Run:  # a child's run stands for its output
        kind = (*typing.get_args(kind), Any)[0]
    return codec(kind, f"The return annotation of {name}")
