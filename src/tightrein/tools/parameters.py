"""A tool's parameters: the JSON Schema that the model sees, and the validation of what it sends."""

import inspect
import sys
import typing
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import msgspec

from ..errors import ConfigError
from ..gate.call import Call
from ..messages import ToolSpec
from .schemas import allows_extras, coerce, tidy


class Invalid(Exception):
    """The arguments do not fit. The message is for the model."""


@dataclass(frozen=True)
class Parameters:
    spec: ToolSpec
    checksum: int
    validate: Callable[[str], dict[str, Any]]  # from JSON to values by name, defaults filled
    hidden: tuple[str, ...]  # the parameters that take the `Call`


def parameters_of(
    function: Callable[..., Any], name: str, description: str | None, schema: Mapping[str, Any] | None
) -> Parameters:
    signature = inspect.signature(function)
    source = inspect.unwrap(getattr(function, "func", function))
    hints = _hints(source, signature)
    hidden = tuple(key for key, hint in hints.items() if _is_call(hint))
    summary, notes = _documentation(inspect.getdoc(source) or "")
    if schema is None:
        # What a partial has fixed is not the model's to change.
        left_out = {*hidden, *getattr(function, "keywords", ())}
        shown = [parameter for parameter in signature.parameters.values() if parameter.name not in left_out]
        schema, validate = _from_signature(name, shown, hints)
        for key, field in schema["properties"].items():
            if key in notes:
                field.setdefault("description", notes[key])
    else:
        schema = {"type": "object", "properties": {}, **schema}
        validate = _from_schema(name, schema, signature, hidden)
    spec = ToolSpec(name, summary if description is None else description, schema)
    return Parameters(spec, zlib.crc32(msgspec.json.encode(schema)), validate, hidden)


def _is_call(hint: object) -> bool:
    wrapped = typing.get_origin(hint) in (typing.Annotated, typing.Union, type(int | None))
    return any(map(_is_call, typing.get_args(hint))) if wrapped else (typing.get_origin(hint) or hint) is Call


def _hints(function: object, signature: inspect.Signature) -> dict[str, Any]:
    annotations = {p.name: p.annotation for p in signature.parameters.values() if p.annotation is not p.empty}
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
        return typing.get_type_hints(holder, module, local, include_extras=True)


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
) -> tuple[dict[str, Any], Callable[[str], dict[str, Any]]]:
    import pydantic

    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"The tool {name!r} takes {parameter}, but a model passes named arguments only.")
    # Fields get neutral names, so that a parameter may be called "schema", "json" or "_x".
    names = {f"field{position}": parameter.name for position, parameter in enumerate(parameters)}
    fields: dict[str, Any] = {
        field: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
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
        try:
            try:
                values = model.model_validate_json(text, extra=extra)
            except pydantic.ValidationError:
                mended = msgspec.json.encode(coerce(msgspec.json.decode(text), schema))
                values = model.model_validate_json(mended, extra=extra)
        except pydantic.ValidationError as error:
            raise _invalid(schema, [(each["loc"], each["msg"]) for each in error.errors()]) from None
        return {names[field]: value for field, value in vars(values).items()}

    return schema, validate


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
    strict = tidy(schema, close=True)
    validator = kind(strict, registry=referencing.Registry())  # an empty registry fetches no remote $ref
    defaults = {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty}
    defaults |= {key: f["default"] for key, f in strict["properties"].items() if isinstance(f, dict) and "default" in f}
    defaults = {key: value for key, value in defaults.items() if key in strict["properties"]}

    def validate(text: str) -> dict[str, Any]:
        values = msgspec.json.decode(text)
        if not validator.is_valid(values):
            values = coerce(values, strict)
            if errors := list(validator.iter_errors(values)):
                raise _invalid(strict, [(tuple(error.absolute_path), error.message) for error in errors])
        try:
            signature.bind(**dict.fromkeys(hidden), **(defaults | values))
        except TypeError as error:
            raise _invalid(strict, [((), str(error))]) from None
        return defaults | values  # type: ignore[no-any-return]

    return validate


def _invalid(schema: dict[str, Any], errors: list[tuple[tuple[str | int, ...], str]]) -> Invalid:
    lines = [f"{'.'.join(map(str, path)) or 'arguments'}: {message[:300]}" for path, message in errors[:10]]
    fields = ", ".join(schema["properties"]) or "none"
    return Invalid(f"Invalid arguments, so the call was not run. {'; '.join(lines)}. Its fields are: {fields}.")
