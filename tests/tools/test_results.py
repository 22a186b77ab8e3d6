import asyncio
import enum
import json
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import PurePosixPath
from types import MappingProxyType
from uuid import UUID

import pytest
from django.utils.safestring import SafeString
from loopback import Raw, calls
from pydantic import BaseModel

from tightrein import Agent, Money, RunFailed, ToolError, tool
from tightrein.testing import ScriptedModel, call


class Scan(BaseModel):
    at: datetime
    raw: bytes


@dataclass
class Point:
    x: float


class Count(int): ...


Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
WHEN = datetime(2027, 1, 2, 3, 4, 5)
CYCLE = []
CYCLE.append(CYCLE)


def told(function, **options):
    model = ScriptedModel([call("look"), "ok"])
    assert Agent(model, tools=[tool(function, name="look", **options)]).run("go").status == "done"
    return model.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        pytest.param({"blob": b"\xff\xfe\x00"}, '{"blob":"//4A"}', id="row 25"),
        pytest.param(
            {"avg": float("nan"), "due": Decimal("7.10"), "at": WHEN},
            '{"avg":null,"due":"7.10","at":"2027-01-02T03:04:05"}',
            id="row 26",
        ),
        pytest.param("ab\x00cd", "ab\x00cd", id="row 27"),
        pytest.param("a\udcffb", "a?b", id="half a character"),
        (Scan(at=WHEN, raw=b"\xff"), '{"at":"2027-01-02T03:04:05","raw":"/w=="}'),
    ],
)
def test_a_result_that_json_lacks_reaches_the_model_the_same_after_a_resume(serve, value, text):
    ran, server = [], serve([calls("look"), Raw(402), "ok"])

    def look():
        ran.append(1)
        return value

    with pytest.raises(RunFailed):
        Agent(server.model(), tools=[look]).run("ab\x00cd", id="r")
    run = Agent(server.model(), tools=[look]).resume("r")
    assert server.results(1) == server.results(2) == [text] == [run.steps[0].calls[0].result]
    assert (run.output, run.input, server.requests[2]["messages"][1]["content"]) == ("ok", "ab\x00cd", "ab\x00cd")
    assert ran == [1]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (False, "false"),
        ({"城市": "成都", 1: (2, {3})}, '{"城市":"成都","1":[2,[3]]}'),
        ([Point(float("inf")), Money("¥2"), PurePosixPath("/a")], '[{"x":null},"¥2.00","/a"]'),
        ([UUID(int=0)], '["00000000-0000-0000-0000-000000000000"]'),
        (Colour.RED, "red"),
        ([Colour.RED, SafeString("<b>"), Count(3)], '["red","<b>",3]'),
        (MappingProxyType({"a": range(2)}), '{"a":[0,1]}'),
        ({(1, 2): 3}, "{(1, 2): 3}"),
        pytest.param(CYCLE, "[[...]]", id="cycle"),
    ],
)
def test_any_result_becomes_compact_json_or_text(value, text):
    assert told(lambda: value) == text


def test_database_rows_and_generators_are_read_out():
    def look():
        db = sqlite3.connect(":memory:")
        db.row_factory = sqlite3.Row
        yield from db.execute("select 1 as n")
        db.close()

    assert told(look) == '[{"n":1}]'


@pytest.mark.parametrize("value", [None, "", " \n", [], {}, (), set()])
def test_an_empty_result_says_that_it_is_empty(value):
    assert "empty" in told(lambda: value)


def refuse(result):
    raise ToolError("It is stale.")


@pytest.mark.parametrize("function", [lambda: {"n": 0, "card": 4111}, lambda: asyncio.sleep(0, {"n": 0, "card": 4111})])
@pytest.mark.parametrize(
    ("check", "text"),
    [
        (lambda result: None, '{"n":0,"card":4111}'),
        (lambda result: result["n"], "0"),
        (refuse, "Error: The call ran, but its result cannot be used. It is stale."),
        (lambda result: result["m"], "Error: The call ran, but its result cannot be used. KeyError: 'm'"),
    ],
)
def test_a_check_keeps_reshapes_or_refuses_a_result(function, check, text):
    assert told(function, check=check) == text


def test_a_fallback_stands_in_for_a_refused_read_and_is_checked_too():
    assert told(lambda: 0, effect="read", check=lambda n: 10 // n, fallback=lambda: 5) == "2"


DJANGO = """
import asyncio, json, django
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}})
django.setup()
from django.db import connection, models
from tightrein import Agent, tool
from tightrein.testing import ScriptedModel, call

class Parcel(models.Model):
    class Meta:
        app_label = "shop"

with connection.schema_editor() as editor:
    editor.create_model(Parcel)
Parcel.objects.bulk_create([Parcel(), Parcel(), Parcel()])

def count():
    return Parcel.objects.count()

@tool(effect="write", approve=lambda: not Parcel.objects.exists(), require=count)
def lazy():
    return Parcel.objects.values("id")

def loop():
    return asyncio.get_running_loop()

model = ScriptedModel([[call("count"), call("lazy"), call("loop")], "ok"])
run = asyncio.run(Agent(model, tools=[count, lazy, loop]).arun("go"))
print(json.dumps([made.result for made in run.steps[0].calls]))
"""


def test_row_30_sync_tools_their_rules_and_their_lazy_results_use_the_django_orm_off_the_loop():
    printed = subprocess.run([sys.executable, "-c", DJANGO], stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed) == ["3", '[{"id":1},{"id":2},{"id":3}]', "RuntimeError: no running event loop"]
