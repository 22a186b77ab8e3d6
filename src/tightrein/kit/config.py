"""An app's one config file: the keys that all apps have, and reading it with errors that name the line."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)

from ..agent.runnable import Runnable
from ..errors import ConfigError
from ..flows.nocode import schema
from ..flows.nocode.source import Source
from ..flows.schedule import Schedule
from ..gate.budget import Budget
from ..gate.rates import Rate
from ..models.model import Model
from ..money import Price

Language: TypeAlias = Literal["en", "zh"]

_PACKAGE = Path(__file__).parents[1]


def _under(base: str) -> AfterValidator:
    def resolve(path: Path, info: ValidationInfo) -> Path:
        return Path((info.context or {}).get(base, ""), path.expanduser()).absolute()

    return AfterValidator(resolve)


def _model(given: Any) -> Model:
    if not isinstance(given, dict):
        return given if isinstance(given, Model) else Model(given)
    made: Any = {key: kind(**given[key]) for key, kind in (("price", Price), ("rate", Rate)) if key in given}
    return Model(**given | made)


Read = Annotated[Path, _under("read")]  # relative to the config file
Written = Annotated[Path, _under("written")]  # likewise, but a bundled sample writes under the current folder
AModel = Annotated[
    Model, PlainValidator(_model), WithJsonSchema({"anyOf": schema.SCHEMA["$defs"]["model"]["anyOf"][:2]})
]
_ABudget = Annotated[
    Budget,
    PlainValidator(lambda given: given if isinstance(given, Budget) else Budget(**given)),
    WithJsonSchema(schema.SCHEMA["properties"]["budget"]),
]


class Section(BaseModel):
    """A group of keys in a config file."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, hide_input_in_errors=True)


class When(Section):
    cron: str
    zone: str = "UTC"
    input: str | None = None


class AppConfig(Section):
    """Subclass it with an app's own keys. In the file, `${NAME}` stands for an environment variable."""

    app: str = ""
    model: AModel | None = None
    cheap_model: AModel | None = None
    budget: _ABudget = Budget()
    language: Literal["auto", "en", "zh"] = "auto"
    schedule: When | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Raises `ConfigError`, naming the line and the fix."""
        whole = cls.model_json_schema()
        source = Source(Path(path), _plain(whole, whole.get("$defs", {})))
        _fill(source, source.root)
        folder = Path(path).absolute().parent
        places = {"read": folder, "written": "" if folder.is_relative_to(_PACKAGE) else folder}
        try:
            return cls.model_validate(source.root, context=places)
        except ValidationError as invalid:
            error, holder, key = invalid.errors()[0], source.root, None
            for part in error["loc"]:
                inner = holder if key is None else holder[key]
                if part in (inner if isinstance(inner, dict) else range(len(inner)) if isinstance(inner, list) else ()):
                    holder, key = inner, part
            with source.at(holder, key):
                why = error["msg"].removeprefix("Value error, ")
                raise ConfigError(f"{key}: {why}" if isinstance(key, str) else why) from None

    def model_at(self, temperature: float, *, cheap: bool = False) -> Model:
        """The file's model, else `Model.from_env()`. A temperature that the file gives outranks this one."""
        model = self.model or Model.from_env()
        model = (self.cheap_model or _cheap_beside(model)) if cheap else model
        return dataclasses.replace(model, temperature=temperature) if model.temperature is None else model

    def language_of(self, *texts: str) -> Language:
        """The file's language, or else Chinese if the first text that has words has Chinese ones."""
        if self.language != "auto":
            return self.language
        worded = next((text for text in texts if re.search(r"[\u4e00-\u9fff]|[A-Za-z]{2}", text)), "")
        return "zh" if re.search(r"[\u4e00-\u9fff]", worded) and not re.search(r"[\u3040-\u30ff]", worded) else "en"

    def schedules(self, app: Runnable[Any, Any]) -> list[Schedule]:
        """What `serve` starts by itself."""
        if not (when := self.schedule):
            return []
        if (input := when.input or app._usual_input) is None:
            raise ConfigError(f"schedule: needs an input: too, for {app.name} to work on.")
        return [Schedule(when.cron, app, input, zone=when.zone)]


def _cheap_beside(model: Model) -> Model:
    """A hosted provider's default model is its cheap one. Another server may have no model but the one named."""
    provider, name = model.provider, os.environ.get("TIGHTREIN_CHEAP_MODEL", "").strip()
    if not name and provider.key_variable and not model.base_url:
        name = f"{provider.name}:{provider.default_model}"
    if name in ("", model.name):
        return model
    if model.base_url:
        return Model(name, base_url=model.base_url, api_key=model.api_key, api=model.api, tool_mode=model.tool_mode)
    other = Model(name)
    return dataclasses.replace(other, api_key=model.api_key) if other.provider.name == provider.name else other


def _plain(given: schema.Schema, named: dict[str, schema.Schema]) -> schema.Schema:
    """Pydantic's schema, in the few forms that `Source` reads."""
    given = {"description": ""} | (named[given["$ref"].rpartition("/")[2]] if "$ref" in given else {}) | given
    given = {key: value for key, value in given.items() if key != "$ref"}
    if "anyOf" in given:
        options = [_plain(each, named) for each in given["anyOf"] if each.get("type") != "null"]
        return given | {"anyOf": [inner for each in options for inner in each.get("anyOf", [each])]}
    inner = {
        key: _plain(given[key], named) for key in ("items", "additionalProperties") if type(given.get(key)) is dict
    }
    if "properties" in given:
        properties = {name: _plain(each, named) for name, each in given["properties"].items()}
        inner |= {"properties": properties, "required": given.get("required", [])}
    return given | inner


def _fill(source: Source, holder: Any) -> None:
    def variable(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1])):
            raise ConfigError(f"The environment variable {found[1]} is not set.")
        source.secrets.add(value)
        return value

    for key in holder if isinstance(holder, dict) else range(len(holder)):
        if isinstance(holder[key], str):
            with source.at(holder, key):
                holder[key] = re.sub(r"\$\{(\w+)\}", variable, holder[key])
        elif isinstance(holder[key], dict | list):
            _fill(source, holder[key])
