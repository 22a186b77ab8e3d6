import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest
from in_process import data, said

from tightrein import (
    Agent,
    BadKey,
    Budget,
    ContextOverflow,
    Price,
    ProviderError,
    RunFailed,
    RunNotFound,
    ToolError,
    step,
    tool,
    workflow,
)
from tightrein.testing import ScriptedModel, call


@tool(effect="read")
def find(query: int) -> list[int]:
    if query < 0:
        raise ToolError("No such thing.")
    return [query] * bool(query)


@tool(effect="read", timeout=0.01)
async def slow() -> str:
    return await asyncio.sleep(9, "late")


@tool(effect="write", approve=False)
def pay() -> str:
    raise OSError("reset")


@tool(effect="write")
def refund(amount: int) -> str:
    return "paid"


def agent(script, **options):
    model = ScriptedModel(script, price=Price(1, 1), retries=0)
    return Agent(model, **{"tools": [find, slow, pay, refund]} | options)


def findings(runnable, *fields):
    with suppress(RunFailed):
        runnable.run("go", id="r")
    return [tuple(each[field] for field in fields) for each in data("why", "r")["findings"]]


def finds(*queries):
    return [*(call("find", query=query) for query in queries), "An answer."]


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        (finds(1, 1, 1, 1, 1), {}, ("loop", ["1.1", "2.1", "3.1", "4.1", "5.1"], "", True)),
        (finds(1, 2, 1, 2), {}, ("loop", ["1.1", "2.1", "3.1", "4.1"], "", False)),
        (finds(-1, -2, -3), {}, ("loop", ["1.1", "2.1", "3.1"], "", False)),
        (finds("x", 1), {}, ("bad arguments", ["1.1"], "", False)),
        (finds(1, 0), {}, ("empty result", ["2.1"], "", False)),
        (finds(1, 2), {"budget": Budget(steps=3)}, ("budget", ["2"], "3", True)),
        (finds(), {"budget": Budget(cost="$0.00001")}, ("budget", [], '"$0.00001"', True)),
        (finds(), {"budget": Budget(tokens=9)}, ("budget", [], "9", True)),
        (finds(), {"budget": Budget(seconds=0)}, ("budget", [], "0", True)),
        ([call("slow"), "ok"], {}, ("timeout", ["1.1"], "0.01", False)),
        ([call("pay")], {}, ("unknown write", ["1.1"], "", True)),
        ([BadKey("Refused.")], {}, ("provider", ["1"], "", True)),
        (lambda _: ContextOverflow("Too long."), {}, ("overflow", ["1"], "", True)),
        (["secret"], {"output_guards": [lambda text: False]}, ("guard", ["1"], "", True)),
        (["a", "b"], {"output": int}, ("refused answer", ["1", "2"], "", True)),
    ],
)
def test_it_names_the_cause_its_steps_and_the_setting(script, options, expected):
    assert findings(agent(script, **options), "kind", "steps", "value", "ended") == [expected]


@pytest.mark.parametrize("script", [finds(1, 2), finds(0, 1), finds(-1, 1), [call("refund", amount=1)]])
def test_a_healthy_run_has_no_finding(script):
    assert findings(agent(script), "kind") == []
    assert "nothing wrong" in said("why", "r")


def test_the_cause_of_the_ending_comes_first_and_text_stays_text():
    script = [call("find", query="x"), ProviderError("[red]Down\x1b[2J")]
    assert findings(agent(script), "kind") == [("provider",), ("bad arguments",)]
    assert "[red]Down\\x1b[2J" in said("why", "r")


@pytest.mark.parametrize(
    ("own", "above", "expected"),
    [
        (Budget(steps=3), None, (True, "3")),
        (Budget(tokens=9), None, (True, "9")),
        (None, Budget(tokens=9), (False, "9")),
    ],
)
def test_the_budget_that_is_named_is_the_one_that_ran_out(own, above, expected):
    child = agent(finds(1, 2), budget=own)

    @workflow(budget=above)
    async def flow(text: str):
        return await child.arun(text)

    [(run, value, ended)] = findings(flow, "run", "value", "ended")
    assert (run != "r", value) == expected and ended


def test_a_childs_trouble_shows_under_a_root_that_got_over_it():
    root = Agent(ScriptedModel([call("helper", input="go"), "ok"]), tools=[agent(finds("x", 1), name="helper")])
    [(kind, run, ended)] = findings(root, "kind", "run", "ended")
    assert (kind, ended) == ("bad arguments", False) and run.startswith("r/1.1/helper")


def test_divergence_names_the_recorded_call():
    amounts = [2, 1]

    @workflow
    async def flow(text: str):
        return await step(refund, amounts.pop())

    flow.run("go", id="r")
    [(kind, what, steps)] = findings(flow, "kind", "what", "steps")
    assert kind == "divergence" and 'refund({"amount":1})' in what and steps[0].startswith("refund-")


def test_a_crash_in_a_write_is_both():
    code = """import os, tightrein as t, tightrein.testing as s
def pay(): os._exit(1)
t.Agent(s.ScriptedModel(s.call("pay")), tools=[pay]).run("go", id="r")"""
    subprocess.run([sys.executable, "-c", code])
    found = [(each["kind"], each["steps"]) for each in data("why", "r")["findings"]]
    assert found == [("crash", ["1.1"]), ("unknown write", ["1.1"])]


def test_no_reader_creates_a_journal(folder):
    for words in (["why", "r"], ["note", "r", "odd"], ["export", "r"], ["trace", "r"]):
        with pytest.raises(RunNotFound):
            said(*words)
    assert data("notes") == [] and list(folder.iterdir()) == []
