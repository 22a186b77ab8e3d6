"""The types of parameters and answers."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal, NotRequired

import pydantic
from typing_extensions import TypedDict

from ...errors import ConfigError
from ...tools.schemas import tidy
from ..graph_edges import nearest

At = Callable[[Any, Any], AbstractContextManager[None]]

_TYPES = {"text": str, "number": float, "integer": int, "boolean": bool}


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ConfigError(
            f"This is not a regular expression: {error}. Put a \\ before a sign meant as it is."
        ) from None


def type_of(field: Any) -> Any:
    """From a type's name, a list of choices or the details."""
    spec = _detailed(field)
    if (name := spec.get("type", "text")) not in _TYPES:
        raise ConfigError(f"There is no type {name!r}. {nearest(name, _TYPES)}")
    limits = {"text": ["choices" if "choices" in spec else "pattern"], "boolean": []}.get(name, ["minimum", "maximum"])
    if stray := spec.keys() & {"choices", "pattern", "minimum", "maximum"} - set(limits):
        raise ConfigError(f"{min(stray)} does not go with {'choices' if 'choices' in limits else name}. Remove one.")
    if name == "integer" and any(isinstance(spec.get(limit), float) for limit in limits):
        raise ConfigError("The minimum and maximum of an integer are whole numbers. Round them, or use type: number.")
    whole = pattern(f"^(?:{pattern(spec['pattern']).pattern})$") if "pattern" in spec else None
    kind: Any = Literal[tuple(spec["choices"])] if "choices" in spec else _TYPES[name]
    kind = Annotated[kind, pydantic.Field(ge=spec.get("minimum"), le=spec.get("maximum"), pattern=whole)]
    kind = Annotated[list[kind] if spec.get("list") else kind, pydantic.Field(description=spec.get("description"))]
    if "default" not in spec:
        return kind
    try:
        pydantic.TypeAdapter(kind).validate_python(spec["default"], strict=True)
    except pydantic.ValidationError as error:
        raise ConfigError(f"The default does not fit. {error.errors()[0]['msg']}. Put text in quotes.") from None
    return Annotated[kind, pydantic.Field(default=spec["default"])]


def record_of(fields: dict[str, Any], at: At) -> Any:
    """A TypedDict, so that its values are plain data."""
    kinds = {}
    for name, field in fields.items():
        with at(fields, name):
            kind = type_of(field)
            kinds[checked_name(name)] = NotRequired[kind] if _detailed(field).get("optional") else kind
    return TypedDict("Fields", kinds)  # type: ignore[operator]


def schema_of(fields: dict[str, Any], at: At) -> dict[str, Any]:
    return described(record_of(fields, at))


def described(kind: Any) -> dict[str, Any]:
    return tidy(pydantic.TypeAdapter(kind).json_schema())


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[^\W\d_]\w*", name):
        raise ConfigError(f"{name!r:.80} cannot be a name. Use letters, digits and _, a letter first.")
    return name


def _detailed(field: Any) -> dict[str, Any]:
    return field if isinstance(field, dict) else {"choices" if isinstance(field, list) else "type": field}
