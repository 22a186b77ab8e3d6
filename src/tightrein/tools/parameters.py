"""A tool's parameters: the JSON Schema that the model sees, and the validation of what it sends."""

import copy
import inspect
import operator
import sys
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from types import FrameType, GenericAlias, SimpleNamespace, UnionType
from typing import Any

import msgspec

from ..errors import ConfigError
from ..gate.call import Call
from ..messages import ToolSpec
from .schemas import allows_extras, coerce, misfits, tidy

_UNIONS = (typing.Union, UnionType)
_RESOLVED = "_tightrein_hints"


class Invalid(Exception):
    """The arguments do not fit. The message is for the model."""


@dataclass(frozen=True)
class Parameters:
    spec: ToolSpec
    checksum: int
    validate: Callable[[str], dict[str, Any]]  # from JSON to values by name, defaults filled
    hidden: tuple[str, ...]  # the parameters that take the `Call`
    accept: Callable[[dict[str, Any]], dict[str, Any] | None]  # likewise from Python's values; None if they misfit
    untyped: frozenset[str]  # the parameters that can hold any object


def parameters_of(
    function: Callable[..., Any], name: str, description: str | None, schema: Mapping[str, Any] | None
) -> Parameters:
    signature = inspect.signature(function)
    source = layers(function)[-1]
    hints = _hints(source, signature)
    hidden = tuple(key for key, hint in hints.items() if _is_call(hint))
    summary, notes = _documentation(inspect.getdoc(source) or "")
    if schema is None:
        # What a partial has fixed is not the model's to change.
        left_out = {*hidden, *fixed_in(function)}
        shown = [parameter for parameter in signature.parameters.values() if parameter.name not in left_out]
        schema, validate, accept = _from_signature(name, shown, hints)
        untyped = frozenset(p.name for p in shown if _holds_anything(hints.get(p.name, Any)))
        for key, field in schema["properties"].items():
            if key in notes:
                field.setdefault("description", notes[key])
    else:
        schema = {"type": "object", **({} if "$ref" in schema else {"properties": {}}), **schema}
        validate, accept, untyped = _from_schema(name, schema, signature, hidden), lambda _: None, frozenset()
    spec = ToolSpec(name, summary if description is None else description, schema)
    return Parameters(spec, zlib.crc32(msgspec.json.encode(schema)), validate, hidden, accept, untyped)


def layers(function: Any) -> list[Any]:
    """A function, then whatever lies under its partials and decorators."""
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return [function] if inner is None else [function, *layers(inner)]


def fixed_in(function: Any) -> dict[str, Any]:
    partials = [layer for layer in reversed(layers(function)) if isinstance(layer, partial)]
    return {key: value for layer in partials for key, value in layer.keywords.items()}


def _is_call(hint: object) -> bool:
    wrapped = typing.get_origin(hint) in (typing.Annotated, *_UNIONS)
    return any(map(_is_call, typing.get_args(hint))) if wrapped else (typing.get_origin(hint) or hint) is Call


def _holds_anything(hint: object) -> bool:
    return hint in (Any, object, list, tuple, set, dict) or any(map(_holds_anything, typing.get_args(hint)))


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of its parameters and its return, as far as Python can tell them."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in
        return {}
    return _hints(layers(function)[-1], signature, returns=signature.return_annotation is not signature.empty)


def _hints(function: object, signature: inspect.Signature, *, returns: bool = False) -> dict[str, Any]:
    annotations = {p.name: p.annotation for p in signature.parameters.values() if p.annotation is not p.empty}
    annotations |= {"return": signature.return_annotation} if returns else {}
    annotations |= {key: hint for key, hint in getattr(function, _RESOLVED, {}).items() if key in annotations}
    holder = SimpleNamespace(__annotations__=annotations)
    module = getattr(function, "__globals__", None) or vars(sys.modules[type(function).__module__])
    try:
        return typing.get_type_hints(holder, module, include_extras=True)
    except NameError:
        # A postponed annotation can name a class that is local to whoever declares the tool.
        local: dict[str, Any] = {}
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            if frame.f_globals is module:
                local = dict(frame.f_locals) | local
        hints = typing.get_type_hints(holder, module, local, include_extras=True)
        if inspect.isfunction(function):
            setattr(function, _RESOLVED, hints)  # it may be declared again once those locals are gone
        return hints


def _eager(hint: Any) -> Any:
    """pydantic makes an `Iterable` a lazy iterator, which recording the call would use up."""
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Iterable:
        return GenericAlias(list, inner or Any)
    if origin is typing.Annotated:
        return origin[_eager(inner[0]), *inner[1:]]
    return reduce(operator.or_, map(_eager, inner)) if origin in _UNIONS and "Iterable" in repr(hint) else hint


def _documentation(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and the notes on each parameter in Google, NumPy or Sphinx style."""
    if "\n" not in docstring:
        return docstring, {}
    import docstring_parser

    parsed = docstring_parser.parse(docstring)
    notes = {param.arg_name: param.description for param in parsed.params if param.description}
    return (parsed.description or "").strip() if notes else docstring, notes


def _from_signature(
    name: str, parameters: list[inspect.Parameter], hints: dict[str, Any]
) -> tuple[dict[str, Any], Callable[[str], dict[str, Any]], Callable[[dict[str, Any]], dict[str, Any] | None]]:
    import pydantic

    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"The tool {name!r} takes {parameter}, but a model passes named arguments only.")
    # Fields get neutral names, so that a parameter may be called "schema", "json" or "_x".
    names = {f"field{position}": parameter.name for position, parameter in enumerate(parameters)}
    fields: dict[str, Any] = {
        field: (_eager(hints.get(p.name, Any)), ... if p.default is p.empty else p.default)
        for field, p in zip(names, parameters, strict=True)
    }
    config = pydantic.ConfigDict(alias_generator=lambda field: names.get(field, field), extra="forbid")
    try:
        model = pydantic.create_model("Arguments", __config__=config, **fields)
        schema = tidy(model.model_json_schema())
    except pydantic.PydanticUserError as error:
        raise ConfigError(
            f"The tool {name!r} has a parameter that JSON cannot carry: {error.message.split('. ')[0]}. "
            "Pass such objects as deps= and read them from a `Call` parameter."
        ) from None
    extra: Any = None if allows_extras(schema) else "forbid"

    def validate(text: str) -> dict[str, Any]:
        # pydantic takes true for 1, skips our neutral names, and cannot forbid extras in only some nested models.
        suspect = extra is None or "true" in text or "false" in text or '"field' in text
        if suspect and (errors := list(misfits(msgspec.json.decode(text), schema, schema))):
            raise _invalid(schema, errors)
        try:
            try:
                values = model.model_validate_json(text, extra=extra)
            except pydantic.ValidationError:
                mended = msgspec.json.encode(coerce(msgspec.json.decode(text), schema))
                values = model.model_validate_json(mended, extra=extra)
        except pydantic.ValidationError as error:
            raise _invalid(schema, [(each["loc"], each["msg"]) for each in error.errors()]) from None
        return {names[field]: value for field, value in vars(values).items()}

    def accept(given: dict[str, Any]) -> dict[str, Any] | None:
        try:
            values = model.model_validate(given, extra=extra)
        except pydantic.ValidationError:
            return None
        return {names[field]: value for field, value in vars(values).items()}

    return schema, validate, accept


def _from_schema(
    name: str, schema: dict[str, Any], signature: inspect.Signature, hidden: tuple[str, ...]
) -> Callable[[str], dict[str, Any]]:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"The schema of the tool {name!r} is wrong at {error.json_path}: {error.message}") from None
    strict: dict[str, Any] = {"properties": {}} | tidy(schema, close=True)
    for p in signature.parameters.values():
        needed = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in hidden
        if needed and p.name not in strict["properties"] and strict.get("additionalProperties") is False:
            raise ConfigError(f"The tool {name!r} needs {p.name!r}, which its schema does not list.")
    validator = kind(strict, registry=referencing.Registry())  # an empty registry fetches no remote $ref
    fields = strict["properties"]
    own = {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty and p.name in fields}
    listed = {key: field["default"] for key, field in fields.items() if isinstance(field, dict) and "default" in field}

    def validate(text: str) -> dict[str, Any]:
        values = msgspec.json.decode(text)
        if not validator.is_valid(values):
            values = coerce(values, strict)
            if errors := list(validator.iter_errors(values)):
                raise _invalid(strict, [(tuple(error.absolute_path), error.message) for error in errors])
        values = own | copy.deepcopy(listed) | values  # a tool may change a list that it is given
        try:
            signature.bind(**dict.fromkeys(hidden), **values)
        except TypeError as error:
            raise _invalid(strict, [((), str(error))]) from None
        return values  # type: ignore[no-any-return]

    return validate


def _invalid(schema: dict[str, Any], errors: list[tuple[tuple[str | int, ...], str]]) -> Invalid:
    lines = [f"{'.'.join(map(str, path)) or 'arguments'}: {message[:300]}" for path, message in errors[:10]]
    fields = ", ".join(schema["properties"]) or "none"
    return Invalid(f"Invalid arguments, so the call was not run. {'; '.join(lines)}. Its fields are: {fields}.")
