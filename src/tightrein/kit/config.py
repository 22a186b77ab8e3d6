"""An app's one config file: the keys that all apps have, and reading it with errors that name the line."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

import yaml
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


def sample(app: str) -> Path:
    """A ready app's bundled config, beside its sample input and cases."""
    return _PACKAGE / "apps" / app / "sample" / f"{app}.yaml"


def _under(base: str) -> AfterValidator:
    def resolve(path: Path, info: ValidationInfo) -> Path:
        return Path((info.context or {}).get(base, ""), os.path.expanduser(path)).absolute()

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

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Raises `ConfigError`, naming the line and the fix."""
        whole = cls.model_json_schema()
        source = _Filled(Path(path), _plain(whole, whole.get("$defs", {})))
        folder = Path(path).absolute().parent
        places = {"read": folder, "written": "" if folder.is_relative_to(_PACKAGE) else folder}
        try:
            return cls.model_validate(source.root, context=places)
        except ValidationError as invalid:
            # Of a union's errors, the deepest is about the form that was meant.
            error, holder, key = max(invalid.errors(), key=lambda each: len(each["loc"])), source.root, None
            for part in error["loc"]:
                inner = holder if key is None else holder[key]
                if part in (inner if isinstance(inner, dict) else range(len(inner)) if isinstance(inner, list) else ()):
                    holder, key = inner, part
            with source.at(holder, key):
                why = error["msg"].removeprefix("Value error, ")
                raise ConfigError(f"{key}: {why}" if isinstance(key, str) else why) from None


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

    def model_at(self, temperature: float, *, cheap: bool = False) -> Model:
        """The file's model, else `Model.from_env()`. A temperature that the file gives outranks this one."""
        model = self.model or Model.from_env()
        model = (self.cheap_model or _cheap_beside(model)) if cheap else model
        if model.temperature is not None or type(model) is not Model:  # a ScriptedModel cannot be made again
            return model
        return dataclasses.replace(model, temperature=temperature)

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


class _Filled(Source):
    """Fills in variables before a value's type is read, so that one can be a number."""

    def _scalar(self, node: yaml.ScalarNode, options: list[schema.Schema], name: str) -> Any:
        def variable(found: re.Match[str]) -> str:
            if found[1]:
                return found[0][1:]
            if not (value := os.environ.get(found[2])):
                raise self._wrong(node, f"The environment variable {found[2]} is not set.")
            self._hide(value)
            return value

        if "writeOnly" in repr(options) and "${" not in node.value:  # a SecretStr that was written out
            self._hide(node.value)
        if (text := re.sub(r"(\$?)\$\{(\w+)\}", variable, node.value)) == node.value:
            return super()._scalar(node, options, name)
        try:
            return super()._scalar(yaml.ScalarNode("", text, node.start_mark, node.end_mark, '"'), options, name)
        except ConfigError:
            raise self._misfit(node, options, name) from None

    def _hide(self, secret: str) -> None:
        """Its beginnings too, since a message may quote a long value in part."""
        for form in (secret, repr(secret)[1:-1]):
            self.secrets.update([form], (form[:length] for length in range(24, 200)))

    def _slip(self, numbers: list[int], slips: dict[str, str]) -> tuple[int, str] | None:
        quote = {r"[\[{,] *(\w+: +)?\$\{": 'Between brackets, put a variable in quotes: "${NAME}".'}
        return super()._slip([*numbers, 1], slips | quote)  # YAML notices a slip in the first line only later

    def _error(self, line: int, message: str) -> ConfigError:
        # To YAML a password that begins with * is an alias, which it would name.
        return super()._error(line, re.sub(r"(undefined alias) '.*?'", r"\1", message))
