"""From a signature or a JSON Schema to what the model is shown, and from what it sends to what the tool gets."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from tightrein import Agent, Call, ConfigError, tool
from tightrein.testing import ScriptedModel, call


class Box(BaseModel):
    kg: int
    title: str = ""


class Node(BaseModel):
    size: float
    children: list[Node] = []


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = ""


class Ring(BaseModel):
    keys: list[str]
    most: float = math.inf

    @field_validator("keys")
    @classmethod
    def no_skeletons(cls, keys):
        if "skeleton" in keys:
            raise LookupError("no such key")
        return keys


@dataclass
class Point:
    x: float
    y: float = 0


class Speed(enum.StrEnum):
    SLOW = "slow"
    FAST = "fast"


def ask(function, *arguments):
    """Runs a call with each set of arguments, and returns the steps."""
    declared = tool(function)
    model = ScriptedModel([*(call(declared.name, **each) for each in arguments), "ok"])
    return [made for step in Agent(model, tools=[declared]).run("go").steps for made in step.calls]


def shown(function):
    model = ScriptedModel("ok")
    Agent(model, tools=[function]).run("go")
    return model.requests[0]["tools"][0]["function"]


def taking(hint, *default):
    def take(x):
        return repr(x)

    take.__annotations__, take.__defaults__ = {"x": hint}, default
    return take


def given(schema, **options):
    return tool(lambda **values: values, name="given", schema=schema, **options)


def fields(**properties):
    return {"type": "object", "properties": properties}


def test_row_28_postponed_annotations_give_a_schema_and_real_values():
    def pack(box: Box, speed: Literal["slow", "fast"]):
        return repr([box, speed])

    schema = shown(pack)["parameters"]
    assert schema["properties"]["speed"]["enum"] == ["slow", "fast"]
    assert schema["properties"]["box"]["properties"] == {
        "kg": {"type": "integer"},
        "title": {"type": "string", "default": ""},
    }
    assert schema["required"] == ["box", "speed"] and "$defs" not in schema
    assert ask(pack, {"box": {"kg": 2}, "speed": "fast"})[0].result == repr([Box(kg=2), "fast"])


def test_row_28_a_local_class_is_found_after_its_function_has_returned():
    def make():
        class Crate(BaseModel):
            slats: int

        @tool
        def nail(crates: list[Crate]):
            return crates[0].slats

        return nail

    assert ask(make(), {"crates": [{"slats": 4}]})[0].result == "4"


def test_an_annotation_that_cannot_be_resolved_is_named():
    with pytest.raises(ConfigError, match=r"Missing.*TYPE_CHECKING"):
        shown(taking("Missing"))


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    x: The parcel's id.\n\nReturns:\n    Scans.",
        "Parameters\n----------\nx : str\n    The parcel's id.",
        ":param x: The parcel's id.",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_a_docstring_describes_the_tool_and_its_parameters(notes):
    function = taking(str)
    function.__doc__ = f"Tracks a parcel.\n\nNewest first.\n\n{notes}"
    spec = shown(function)
    assert spec["description"] == "Tracks a parcel.\n\nNewest first."
    assert spec["parameters"]["properties"]["x"]["description"] == "The parcel's id."


def test_limits_and_field_defaults_are_shown_and_applied():
    def page(size: Annotated[int, Field(ge=1, le=50)] = 10, tags: list[str] = Field(default_factory=list)):  # noqa: B008
        return [size, tags]

    size = shown(page)["parameters"]["properties"]["size"]
    assert size == {"type": "integer", "minimum": 1, "maximum": 50, "default": 10}
    plain, large = ask(page, {}, {"size": 51})
    assert plain.result == "[10,[]]" and "size: Input should be less than or equal to 50" in large.result


def test_parameters_may_have_names_that_pydantic_reserves():
    def odd(schema: str, json: int, _x: int, model_config: int, title: str):
        return [schema, json, _x, model_config, title]

    assert ask(odd, {"schema": "s", "json": 1, "_x": 2, "model_config": 3, "title": "t"})[0].result == '["s",1,2,3,"t"]'


@pytest.mark.parametrize("hint", [Call, Call[dict], Call | None, Annotated[Call, "note"], "Call[int]"])
def test_the_call_parameter_is_hidden_and_cannot_be_forged(hint):
    assert shown(taking(hint))["parameters"]["properties"] == {}
    real, forged = ask(taking(hint), {}, {"x": {"scope": "admin"}})
    assert real.result.startswith("Call(key=") and forged.status == "error"


def test_methods_partials_and_callable_objects_show_only_what_the_model_may_choose():
    class Shop:
        """Counts stock."""

        count = 7

        def __call__(self, sku: str):
            return f"{sku} {self.count}"

        @tool(effect="read")
        def declared(self, sku: str):
            return self(sku)

    def stock(count, sku: str, tenant):
        return f"{sku} {count + tenant}"

    for function in (tool(Shop(), name="shop"), Shop().declared, Shop().__call__, partial(stock, 3, tenant=4)):
        assert list(shown(function)["parameters"]["properties"]) == ["sku"]
        good, forged = ask(function, {"sku": "K7"}, {"sku": "K7", "tenant": 1})
        assert (good.result, forged.status) == ("K7 7", "error")


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (int, "5", 5),
        (int, 5.0, 5),
        (float, "2.5", 2.5),
        (bool, "true", True),
        (bool | int, True, True),
        (Any, False, False),
        (str, 1001, "1001"),
        (str | None, 1001, "1001"),
        (str, "nan", "nan"),
        (Decimal, 19.99, Decimal("19.99")),
        (Decimal, "7.10", Decimal("7.10")),
        (Literal[1, 2], "2", 2),
        (Speed, "fast", Speed.FAST),
        (date, "2027-01-02", date(2027, 1, 2)),
        (list[int], "[1, 2]", [1, 2]),
        (Iterable[int], [1, 2], [1, 2]),
        (Iterable[int] | None, [1, 2], [1, 2]),
        (tuple[str, int], [1, "2"], ("1", 2)),
        (dict[str, bool], {"field0": True}, {"field0": True}),
        (Box, '{"kg": 2}', Box(kg=2)),
        (Box, {"kg": 2, "title": None}, Box(kg=2)),
        (Point, {"x": 1}, Point(1.0)),
        (Open, {"more": True}, Open(more=True)),
        (Ring, {"keys": ["a"]}, Ring(keys=["a"])),
        (Node, {"size": 1, "children": [{"size": "2"}]}, Node(size=1, children=[Node(size=2)])),
    ],
)
def test_a_value_with_one_reading_reaches_the_tool_as_its_type(hint, sent, received):
    assert ask(taking(hint), {"x": sent})[0].result == repr(received)


@pytest.mark.parametrize(("hint", "default"), [(int, 3), (Decimal, Decimal(3)), (float, math.inf)])
def test_a_value_left_out_or_needlessly_null_is_the_default(hint, default):
    assert [ask(taking(hint, default), sent)[0].result for sent in ({}, {"x": None})] == [repr(default)] * 2


@pytest.mark.parametrize(
    ("hint", "arguments", "told"),
    [
        (int, {}, "x: Field required"),
        (int, {"x": None}, "x: Input should be a valid integer"),
        (int, {"x": 2.5}, "x: Input should be a valid integer"),
        (int, {"x": "true"}, "x: Input should be a valid integer"),
        (int, {"x": True}, "x: Input should be a valid integer"),
        (float | None, {"x": False}, "x: Input should be a valid number"),
        (list[Point], {"x": [{"x": True}]}, "x.0.x: Input should be a valid number"),
        (str, {"x": 1.10}, "x: Input should be a valid string"),
        (Speed, {"x": "warp"}, "x: Input should be 'slow' or 'fast'"),
        (int, {"x": 1, "y": 2}, "y: Extra inputs are not permitted. Its fields are: x."),
        (int, {"x": 1, "field0": 2}, "field0: Extra"),
        (Box, {"x": {"kg": 1, "lb": 2}}, "x.lb: Extra"),
        (list[Point] | None, {"x": [{"x": 1, "z": 2}]}, "x.0.z: Unexpected"),
        (Node, {"x": {"size": 1, "children": [{"size": 1, "age": 2}]}}, "x.children.0.age: Extra"),
        (tuple[Open, Box | None], {"x": [{"lb": 1}, {"kg": 1, "lb": 2}]}, "x.1.lb: Extra"),
        (float, {"x": "NaN"}, "x: Input should be a finite number"),
        (float, {"x": "1e999"}, "x: Input should be a finite number"),
        (float, {"x": "i_nf"}, "x: Input should be a"),
        (float, {"x": "`nan`"}, "x: Input should be a"),
        (float, {"x": "“nan”"}, "x: Input should be a"),
        (list[float], {"x": '［"nan"］'}, "x.0: Input should be a finite number"),
        (list[float], {"x": '/**/["nan"]'}, "x.0: Input should be a finite number"),
        (float, {"x": 10**400}, "x: Input should be a finite number"),
        (Decimal, {"x": "NaN"}, "x: Input should be a finite number"),
        (Annotated[float, Field(alias="from")], {"from": "nan"}, "x: Input should be a finite number"),
        (list[Point], {"x": [{"x": "-inf"}]}, "x.0.x: Input should be a finite number"),
        (list[float], {"x": '["nan"]'}, "x.0: Input should be a finite number"),
        (list[float], {"x": '["1e999"]'}, "x.0: Input should be a finite number"),
        (dict[float, int], {"x": {"nan": 1}}, "Input should be a finite number"),
        (Ring, {"x": {"keys": [], "most": "inf"}}, "x.most: Input should be a finite number"),
        (Ring, {"x": {"keys": ["skeleton"]}}, "LookupError: no such key"),
    ],
)
def test_a_wrong_value_is_refused_with_the_field_and_the_fix(hint, arguments, told):
    [made] = ask(taking(hint), arguments)
    assert made.status == "error" and told in made.result


@pytest.mark.parametrize(
    ("function", "first", "second", "same"),
    [
        (taking(Decimal), {"x": "200.00"}, {"x": 200}, True),
        (taking(Any), {"x": {"a": 1, "b": 2.0}}, {"x": {"b": 2, "a": 1}}, True),
        (taking(set[str]), {"x": ["a", "b"]}, {"x": ["b", "a", "a"]}, True),
        (taking(Speed, "slow"), {}, {"x": "slow"}, True),
        (taking(Box), {"x": {"kg": "1"}}, {"x": {"kg": 1, "title": ""}}, True),
        (taking(Point), {"x": {"x": 1}}, {"x": {"x": 1, "y": -0.0}}, True),
        (taking(datetime), {"x": "2027-01-02T08:00+08:00"}, {"x": "2027-01-02T00:00Z"}, True),
        (given(fields(x={"default": 1})), {}, {"x": 1}, True),
        (taking(Decimal), {"x": 20}, {"x": 200}, False),
        (taking(Decimal), {"x": "1." + "0" * 40 + "1"}, {"x": 1}, False),
        (taking(int), {"x": 5}, {"x": -5}, False),
        (taking(Any), {"x": 1}, {"x": True}, False),
        (taking(Any), {"x": 1}, {"x": "1"}, False),
        (taking(list[str]), {"x": ["a", "b"]}, {"x": ["b", "a"]}, False),
        (taking(list[str]), {"x": ["a,b"]}, {"x": ["a", "b"]}, False),
    ],
)
def test_calls_are_identical_when_their_validated_values_are_equal(function, first, second, same):
    assert [made.status for made in ask(function, first, second)] == ["ok", "repeat" if same else "ok"]


INTEGER = {"type": "integer"}


def test_a_given_schema_is_shown_as_it_is():
    schema = fields(n=INTEGER | {"title": "N", "minimum": 1}) | {"required": ["n"]}
    assert shown(given(schema, description="Counts.")) == {
        "name": "given",
        "description": "Counts.",
        "parameters": schema,
    }


@pytest.mark.parametrize(
    ("schema", "arguments", "status", "told"),
    [
        (fields(n=INTEGER, m={"default": 2}), {"n": "5"}, "ok", '{"m":2,"n":5}'),
        (fields(n=INTEGER), {"n": None}, "ok", "{}"),
        (fields() | {"additionalProperties": True}, {"any": 1}, "ok", '{"any":1}'),
        (fields(bag={"type": "object"}), {"bag": {"a": 1}}, "ok", '{"bag":{"a":1}}'),
        ({"allOf": [fields(a=INTEGER), fields(b=INTEGER)]}, {"a": 1, "b": 2}, "ok", '{"a":1,"b":2}'),
        (Node.model_json_schema(), {"size": 1, "children": [{"size": 2}]}, "ok", '"children":[{"size":2}]'),
        (Node.model_json_schema(), {"size": 1, "children": [{"size": 2, "age": 1}]}, "error", "'age'"),
        (fields(n=INTEGER), {"n": "true"}, "error", "n: 'true' is not of type 'integer'"),
        (fields(n=INTEGER | {"minimum": 1}), {"n": 0}, "error", "n: 0 is less than the minimum of 1"),
        (fields(n=INTEGER) | {"required": ["n"]}, {}, "error", "'n' is a required property"),
        (fields(n=INTEGER), {"m": 1}, "error", "Its fields are: n."),
        (fields(box=fields(kg=INTEGER)), {"box": {"lb": 1}}, "error", "box: Additional properties"),
        (fields(box={"anyOf": [fields(kg=INTEGER), {"type": "null"}]}), {"box": {"lb": 1}}, "error", "box: "),
    ],
)
def test_a_given_schema_coerces_and_refuses_like_a_signature(schema, arguments, status, told):
    [made] = ask(given(schema), arguments)
    assert made.status == status and told in made.result


def test_a_default_from_a_schema_is_fresh_for_each_call():
    def add(n, to):
        to.append(n)
        return to

    declared = tool(add, schema=fields(n=INTEGER, to={"default": []}))
    assert [made.result for made in ask(declared, {"n": 1}, {"n": 2})] == ["[1]", "[2]"]


def test_a_remote_reference_is_not_fetched(serve):
    server, connections = serve([]), []
    server.verify_request = lambda *request: connections.append(request)
    assert ask(given(fields(n={"$ref": f"{server.url}/n.json"})), {"n": 1})[0].status == "error"
    assert connections == []
