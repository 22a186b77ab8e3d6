import contextlib
import json
import sqlite3

import pytest

from tightrein import Agent, ConfigError, ToolError, tool
from tightrein.testing import ScriptedModel, call

ORDER = {"id": "A1", "audit": "x" * 500, "items": [{"sku": "茶", "weight": 2}, {"weight": 3}], "status": "paid"}
FIELDS = ["id", "status", "items.sku"]
KEPT = '{"id":"A1","items":[{"sku":"茶"},{}],"status":"paid"}'


def results():
    with contextlib.closing(sqlite3.connect(".tightrein/runs.db")) as db:
        entries = [json.loads(body) for (body,) in db.execute("SELECT body FROM entries ORDER BY seq")]
    return [entry for entry in entries if entry["kind"] == "tool_result"]


def agent_with(value, times=1, **options):
    return Agent(
        ScriptedModel([*[call("order")] * times, "Done."]), tools=[tool(lambda: value, name="order", **options)]
    )


def test_the_model_is_shown_the_named_fields_and_the_whole_is_recorded():
    agent = agent_with(ORDER, keep=FIELDS)
    run = agent.run("Go.")
    shown = agent.model.requests[1]["messages"][-1]["content"]
    assert KEPT in shown and "audit" not in shown
    assert json.loads(run.steps[0].calls[0].result) == ORDER


@pytest.mark.parametrize(
    ("value", "keep", "kept"),
    [
        ([[{"a": 1, "b": 2}], [{"a": 3}], 4], ["a"], '[[{"a":1}],[{"a":3}],4]'),
        ({"a": {"b": 1, "c": 2}, "d": 3}, ["a.b", "a"], '{"a":{"b":1,"c":2}}'),
        ({"a": None, "b": 1, "c": 2}, ["a.x", "b"], '{"a":null,"b":1}'),
        ('\n {"a": [1, {"b": " x "}],\n "c": 2} ', ["a"], '{"a":[1,{"b":" x "}]}'),
        (
            '{"n": [0.10, 1e400, -0, 1E+2, 12345678901234567890123.000000000000000000001], "x": 1}',
            ["n"],
            '{"n":[0.10,1e400,-0,1E+2,12345678901234567890123.000000000000000000001]}',
        ),
    ],
)
def test_paths_look_through_lists_and_leave_values_as_written(value, keep, kept):
    agent_with(value, keep=keep).run("Go.")
    assert results()[0]["kept"] == kept


@pytest.mark.parametrize(
    "value",
    [
        "No such order.",
        "",
        42,
        [],
        {"error": "not found"},
        {"items": "unavailable", "error": "try later"},
        '{"id": "A1", "x": 1} and more',
        '{ "id": "A1" }',
        pytest.param("[" * 5000 + "]" * 5000, id="deep"),
    ],
)
def test_a_result_with_nothing_to_pick_or_nothing_to_drop_is_left_whole(value):
    run = agent_with(value, keep=FIELDS).run("Go.")
    assert run.steps[0].calls[0].status == "ok" and "kept" not in results()[0]


def test_an_error_is_left_whole():
    @tool(keep=["id"])
    def order():
        raise ToolError('{"id": "A1", "why": "locked"}')

    Agent(ScriptedModel([call("order"), "Done."]), tools=[order]).run("Go.")
    assert "kept" not in results()[0]


def test_a_repeat_keeps_the_same_fields():
    run = agent_with(ORDER, times=2, keep=FIELDS).run("Go.")
    assert run.steps[1].calls[0].status == "repeat"
    assert [result["kept"] for result in results()] == [KEPT, KEPT]


def test_a_cache_hit_keeps_the_fields_that_are_named_today():
    agent_with(ORDER, effect="read", cache="1h", keep=FIELDS).run("Go.")
    assert agent_with(ORDER, effect="read", cache="1h", keep=["id"]).run("Go.").savings[0].measure == "tool cache"
    assert [result["kept"] for result in results()] == [KEPT, '{"id":"A1"}']


@pytest.mark.parametrize("keep", ["id", [], ["items."], [""], [1]])
def test_fields_that_are_not_a_list_of_paths_are_refused(keep):
    with pytest.raises(ConfigError, match="give a list of fields"):
        tool(lambda: None, name="order", keep=keep)
