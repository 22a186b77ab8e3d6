"""The expected calls of the 300 recorded tool-calling cases, as they are and after the damage that models do."""

import gzip
import json
from functools import cache

import jsonschema
import pytest

from tightrein import tool
from tightrein.models.replies import checked_call
from tightrein.tools.parameters import Invalid

# Cases whose own schema refuses a value that the call must have.
AT_ODDS = {"parallel_multiple_21", "live_multiple_947-197-0", "live_parallel_multiple_2-2-0"}
# Cases whose own schema refuses only a value that may be left out, such as "N/A" for an enum.
AT_ODDS_IN_FULL = {
    "live_multiple_431-141-20",
    "live_multiple_734-167-5",
    "live_simple_142-94-1",
    "live_simple_147-95-4",
    "live_simple_149-95-6",
    "live_simple_153-95-10",
    "live_simple_155-95-12",
}


def first_choices(value, full):
    """The data lists each field's accepted values, with "" for leaving it out. A full call leaves out the least."""
    if isinstance(value, dict):
        chosen = {key: [one for one in each if one != ""] for key, each in value.items() if full or "" not in each}
        return {key: first_choices(each[0], full) for key, each in chosen.items() if each and each[0] is not None}
    return [first_choices(item, full) for item in value] if isinstance(value, list) else value


@cache
def recorded(data, full):
    """The case's id, the schema, the tool's validation and the arguments, for each expected call."""
    lines = gzip.decompress((data / "tool_calls" / "bfcl.jsonl.gz").read_bytes()).splitlines()
    assert len(lines) == 300
    calls = []
    for case in map(json.loads, lines):
        schemas = {each["function"]["name"]: each["function"]["parameters"] for each in case["tools"]}
        for expected in case["expected"]:
            schema = schemas[expected["name"]]
            validate = tool(lambda **values: values, name=expected["name"], schema=schema).parameters.validate
            calls.append((case["id"], schema, validate, first_choices(expected["arguments"], full)))
    return calls


@pytest.fixture(params=[False, True], ids=["shortest", "full"])
def full(request):
    return request.param


@pytest.fixture
def calls(shared_data, full):
    return recorded(shared_data, full)


def received(validate, written):
    """What the tool would get, or why it would not run."""
    call = checked_call("id", "name", written, cut=False)
    try:
        return call.flaw or validate(call.arguments)
    except Invalid as error:
        return str(error)


def with_commas(value):
    if isinstance(value, dict):
        return "{" + "".join(f"{json.dumps(key)}: {with_commas(item)}, " for key, item in value.items()) + "}"
    return (
        "[" + "".join(f"{with_commas(item)}," for item in value) + "]" if isinstance(value, list) else json.dumps(value)
    )


def quoted(value, schema):
    """Numbers become strings where the schema asks for a number. Elsewhere the string is a value in its own right."""
    if isinstance(value, dict):
        return {key: quoted(item, schema.get("properties", {}).get(key, {})) for key, item in value.items()}
    if isinstance(value, list):
        return [quoted(item, schema.get("items", {})) for item in value]
    return str(value) if schema.get("type") in ("integer", "number") else value


def fenced(text):
    return f"```json\n{text}\n```"


DAMAGE = {
    "double encoding": lambda arguments, _: json.dumps(json.dumps(arguments)),
    "fences": lambda arguments, _: fenced(json.dumps(arguments, indent=2)),
    "trailing commas": lambda arguments, _: with_commas(arguments),
    "numbers as strings": lambda arguments, schema: json.dumps(quoted(arguments, schema)),
    "all at once": lambda arguments, schema: json.dumps(fenced(with_commas(quoted(arguments, schema)))),
}


def fits(schema, arguments):
    return jsonschema.Draft202012Validator(schema).is_valid(arguments)


def test_only_the_listed_cases_are_refused_by_their_own_schemas(calls, full):
    refused = {id for id, schema, _, arguments in calls if not fits(schema, arguments)}
    assert refused == (AT_ODDS | AT_ODDS_IN_FULL if full else AT_ODDS)


def test_every_call_that_fits_its_schema_reaches_the_tool_as_written(calls):
    for id, schema, validate, arguments in calls:
        values = received(validate, json.dumps(arguments))
        if fits(schema, arguments):
            assert isinstance(values, dict) and values == values | arguments, (id, values)
        else:
            assert "Invalid arguments" in values, (id, values)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_call_reaches_the_tool_with_the_same_values(calls, damage):
    damaged = 0
    for id, schema, validate, arguments in calls:
        if fits(schema, arguments):
            whole, written = json.dumps(arguments), DAMAGE[damage](arguments, schema)
            assert received(validate, written) == received(validate, whole), (id, written)
            damaged += written != whole
    assert damaged > 200
