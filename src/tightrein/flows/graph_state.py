"""A graph's state. Each node gets it as its JSON would give it, so that it sees the same with and without a resume."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from typing_extensions import is_typeddict

from ..errors import ConfigError
from . import graph_patches as patches
from .graph_edges import nearest
from .values import codec

_PLAIN = {"str", "int", "bool", "none", "literal", "nullable", "default", "list", "dict", "typed-dict"}
_PLAIN |= {"state", "model-fields", "dataclass-args", "model-field", "dataclass-field", "typed-dict-field"}
_SPECIAL = {"serialization", "post_init", "custom_init", "init_only", "computed_fields"}
_SPECIAL |= {"serialization_alias", "serialization_exclude", "serialization_exclude_if", "validation_alias"}


class StateType:
    """Its methods raise ValueError for a value that does not fit."""

    def __init__(self, kind: Any, owner: str) -> None:
        import pydantic

        self.kind = kind
        if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            required = {name: field.is_required() for name, field in kind.model_fields.items()}
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            unset = dataclasses.MISSING
            required = {f.name: f.default is unset and f.default_factory is unset for f in dataclasses.fields(kind)}
        elif is_typeddict(kind):
            required = {name: name in kind.__required_keys__ for name in kind.__annotations__}
        else:
            raise ConfigError(f"{owner} is {kind!r:.80}. Give a pydantic model, a dataclass or a TypedDict.")
        self._codec = codec(kind, owner)
        self._aliases = self._codec.schema.get("properties", ())  # which an input may use
        adapter: Any = self._codec._adapter  # the one that reads the run's input and output
        self.names = required.keys()
        self._required = [name for name, needed in required.items() if needed]
        self._validator, self._serializer = adapter.validator, adapter.serializer
        self._is_dict = is_typeddict(kind)
        schema: Any = adapter.core_schema
        self._is_plain = _is_plain(schema | {"type": "state"} if schema["type"] in ("model", "dataclass") else schema)

    def first(self, input: object) -> str:
        """The JSON of a run's input: a state, its fields, their JSON, or text for the one field that is required."""
        if isinstance(input, str):
            try:
                input = msgspec.json.decode(input, type=dict)
            except msgspec.DecodeError:
                if len(sole := self._required or list(self.names)[:1]) != 1:
                    raise ValueError(f"Give a JSON object with {', '.join(sole)}.") from None
                input = {sole[0]: input}
        if isinstance(input, Mapping):
            self._refuse_unknown(input, self._aliases)
        text = self._codec.dump(self._validator.validate_python({} if input is None else input, by_name=True))
        patches.parts(text)  # refuses NaN and infinity, which are not JSON
        return text

    def after(self, state: Any, returned: object) -> tuple[Any, patches.Parts]:
        """The state that a node has left, and its JSON. What it changed in place counts too."""
        fields: Mapping[str, Any]
        if isinstance(returned, Mapping):
            self._refuse_unknown(returned)
            fields = {**self.fields(state), **returned}
        elif returned is None or (not self._is_dict and isinstance(returned, self.kind)):
            fields = self.fields(state if returned is None else returned)
        else:
            raise ValueError(f"It is {returned!r:.80}. Return a {self.kind.__name__}, a dict of changes or None.")
        state = self._validator.validate_python(fields, by_name=True, by_alias=False)
        if self._is_plain:  # then that is a whole new copy, and just what its JSON would give
            return state, {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in self.fields(state).items()}
        text = self._serializer.to_json(state, by_alias=True, round_trip=True, warnings=False)
        if b"**********" in text:
            self._codec.dump(state)  # which refuses a secret
        return self.load(text), patches.parts(text)

    def fields(self, state: Any) -> Mapping[str, Any]:
        if self._is_dict:
            self._refuse_unknown(state)
            return state  # type: ignore[no-any-return]
        return {name: getattr(state, name) for name in self.names}

    def load(self, text: bytes) -> Any:
        return self._validator.validate_json(text)

    def _refuse_unknown(self, given: Mapping[str, Any], aliases: Iterable[str] = ()) -> None:
        if not given.keys() <= self.names and (unknown := [key for key in given if key not in (*self.names, *aliases)]):
            raise ValueError(f"{self.kind.__name__} has no field {unknown[0]!r:.80}. {nearest(unknown[0], self.names)}")


def _is_plain(schema: Any) -> bool:
    """Whether a pydantic schema holds only JSON's own types, with no code, aliases or open fields of the user's."""
    fields = schema.get("fields", ())
    inner = [*fields.values()] if isinstance(fields, dict) else [each for each in fields if isinstance(each, dict)]
    inner += [schema[key] for key in ("schema", "items_schema", "keys_schema", "values_schema") if key in schema]
    return (
        schema["type"] in _PLAIN
        and not any(map(schema.get, _SPECIAL))
        and "allow" not in (schema.get("extra_behavior"), schema.get("config", {}).get("extra_fields_behavior"))
        and all(type(value) in (str, int) for value in schema.get("expected", ()))
        and schema.get("keys_schema", {}).get("type", "str") == "str"
        and (schema["type"] not in ("list", "dict") or bool(inner))
        and all(map(_is_plain, inner))
    )
