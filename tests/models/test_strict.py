"""Schemas, as each provider's structured output is sent them."""

from typing import Annotated, Any, Literal, NotRequired

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model
from typing_extensions import TypedDict

from tightrein.models import anthropic, responses
from tightrein.models.strict import fitted

OPENAI, ANTHROPIC = responses._STRICT, anthropic._STRICT
both = pytest.mark.parametrize("subset", [OPENAI, ANTHROPIC])


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, le=9)


class Dog(BaseModel):
    kind: Literal["dog", 1]
    title: str | None = None


class Node(BaseModel):
    children: list["Node"] = Field(default_factory=list)


class Sparse(TypedDict):
    note: NotRequired[str]


def holding(hint):
    return create_model("Answer", value=(hint, ...)).model_json_schema()


@both
def test_a_union_keeps_its_answers_and_loses_the_keywords_that_are_refused(subset):
    schema = holding(list[Annotated[Cat | Dog, Field(discriminator="kind")]])
    before, fit = repr(schema), fitted(schema, subset)
    valid = jsonschema.Draft202012Validator(fit).is_valid
    assert valid({"value": [{"kind": "cat", "lives": 3}, {"kind": 1, "title": None}]})
    assert not valid({"value": [{"kind": "cat", "lives": 3, "title": None}]})
    assert repr(schema) == before and not any(f"'{key}'" in repr(fit) for key in ("oneOf", "discriminator", "default"))


def test_a_rule_that_is_not_enforced_is_described():
    strict, loose = (fitted(Cat.model_json_schema(), subset) for subset in (OPENAI, ANTHROPIC))
    assert strict["properties"]["lives"] == {"type": "integer", "maximum": 9, "description": '{"default":9}'}
    assert loose["properties"]["lives"] == {"type": "integer", "description": '{"default":9,"maximum":9}'}
    assert (strict["required"], loose["required"]) == (["kind", "lives"], ["kind"])


@both
@pytest.mark.parametrize("hint", [dict[str, int], dict, Any, list, tuple[int, str]])
def test_what_has_no_fixed_shape_is_not_constrained(subset, hint):
    assert fitted(holding(hint), subset) is None


def test_each_provider_has_its_own_limits():
    tree = Node.model_json_schema()
    assert fitted(tree, OPENAI)["required"] == ["children"] and fitted(tree, ANTHROPIC) is None
    wide = create_model("Wide", **{f"n{n}": (int, 0) for n in range(25)}).model_json_schema()
    assert fitted(wide, OPENAI) and fitted(wide, ANTHROPIC) is None
    assert fitted(holding(Sparse), OPENAI) is None and fitted(holding(Sparse), ANTHROPIC)
