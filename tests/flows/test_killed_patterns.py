"""A real process is killed in the middle of each pattern, and another finishes the run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

PROGRAM = """
import json, os, signal, sys
from tightrein import Agent, ToolError, each, hand_to, planner, retrying, step, team, tool, workflow
from tightrein.testing import ScriptedModel, call

def note(line):
    with open("ledger", "a", encoding="utf-8") as file:
        print(line, file=file)

@tool(effect="write", approve=False)
def pay(order: str) -> str:
    note(f"pay {order}")
    return "paid"

@tool(effect="read")
def check(order: str) -> str:
    if order == "乙" and not os.path.exists("refused"):
        open("refused", "w").close()
        raise ToolError("busy")
    if order == "乙" and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return order

def model(name, script):
    def reply(request):
        note(name)
        last = max(n for n, message in enumerate(request["messages"]) if message["role"] == "user")
        return script(request["messages"][last]["content"])[(len(request["messages"]) - last) // 2]
    return ScriptedModel(reply)

def work(order):
    return [call("pay", order=order), call("check", order=order), call("check", order=order), "ok"]

async def item(order):
    await step(pay, order)
    return await retrying(check, wait=0.01)(order)

@workflow
async def mapped(_):
    return "".join(await each(item, ["甲", "乙", "丙"], limit=1))

plan = json.dumps({"steps": [{"id": 1, "task": "甲", "needs": []}, {"id": 2, "task": "乙", "needs": [1]}]})
strong = model("strong", lambda text: ["完成" if "Work:" in text else plan])
planned = planner(strong, model("cheap", lambda text: work(text[-1])), tools=[pay, check])
front = Agent(model("front", lambda _: [call("hand_to_b", note="n")]), name="a", tools=[hand_to("b")])
handed = team(front, Agent(model("b", lambda _: work("乙")), name="b", tools=[pay, check]))
print(json.dumps(globals()[sys.argv[1]].run("付款", id="t", session="s").output))
"""


@pytest.mark.parametrize(
    ("name", "output", "ledger"),
    [
        ("mapped", "甲乙丙", ["pay 甲", "pay 乙", "pay 丙"]),
        ("planned", "完成", ["strong", "strong", "pay 甲", "pay 乙", *["cheap"] * 8]),
        ("handed", "ok", ["front", "pay 乙", *["b"] * 4]),
    ],
)
def test_nothing_is_paid_or_asked_twice(name, output, ledger):
    Path("program.py").write_text(PROGRAM, encoding="utf-8")
    command = [sys.executable, "program.py", name]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
    assert json.loads(subprocess.check_output(command, timeout=120)) == output
    assert sorted(Path("ledger").read_text(encoding="utf-8").splitlines()) == sorted(ledger)
