import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from loopback import calls, says
from terminal import at_a_terminal, cli, ledger

FLOWS = """
import asyncio, os
from dataclasses import dataclass
from typing import Literal
from tightrein import END, Agent, Branch, Graph, Model, Price, ask, sleep, step, tool, workflow

print("imported")

@tool(effect="write")
def pay(to: str):
    with open("ledger", "a") as ledger:
        ledger.write(to + "\\n")
    if to == "crash":
        os.kill(os.getpid(), 9)
    return "paid"

clerk = Agent(Model("m", base_url="URL", price=Price(1, 2)), name="clerk", tools=[pay])
boss = Agent(clerk.model, name="boss", tools=[clerk])

@dataclass
class Ticket:
    message: str
    reply: str = ""
    turns: int = 0

async def 处理(ticket):
    return {"reply": (await clerk.arun(ticket.message)).text}

def count(ticket):
    return {"turns": ticket.turns + 1}

edges = {"处理": "count", "count": Branch(lambda ticket: ticket.turns < 3, {True: "count", False: END})}
app = Graph(Ticket, [处理, count], edges, start="处理", name="desk")

@workflow
async def size(_: str) -> str:
    return await ask("Which size?", Literal["S", "L"])

@workflow
async def order(numbers: list[int]) -> str:
    return f"{sum(numbers) + await ask('How many more?', int)} {await step(size, 'x')}"

@workflow
async def both(_: str) -> list[str]:
    return await asyncio.gather(ask("First?"), ask("Second?"), step(pay, "ann"))

@workflow
async def later(_: str) -> str:
    await asyncio.gather(sleep("3d"), ask("Ready?"))
    return "woke"
"""


@pytest.fixture
def flows(serve):
    def write(*script):
        Path("flows.py").write_text(FLOWS.replace("URL", serve(list(script)).url), encoding="utf-8")

    write()
    return write


def follow(done, **placeholders):
    """Runs the line that a command printed last, in a shell."""
    line = done.stderr.splitlines()[-1]
    for placeholder, value in placeholders.items():
        line = line.replace(placeholder, value)
    return subprocess.run(line, shell=True, input="", capture_output=True, text=True, timeout=60)


def test_a_bare_file_is_its_app_and_a_childs_approval_is_decided_through_the_root(flows):
    flows(calls("pay", to="ann"), says("Paid.", usage=(1000, 500)))
    parked = cli("run", "flows.py", "pay ann", "--id", "t")
    assert (parked.returncode, ledger()) == (3, [])
    done = follow(parked)
    assert (done.returncode, ledger()) == (0, ["ann"])
    assert json.loads(done.stdout) == {"message": "pay ann", "reply": "Paid.", "turns": 3}
    assert "处理:\n  clerk:\n      pay " in done.stderr and "\n    step 2  1,000 in, 500 out, $0.002000" in done.stderr
    assert [(run["id"], run["agent"]) for run in json.loads(cli("runs", "--json").stdout)] == [("t", "desk")]


def test_show_nests_steps_and_children_with_their_costs(flows):
    flows(says("Hello.", usage=(1000, 500)))
    cli("run", "flows.py", "hi", "--id", "t")
    shown = cli("show", "t").stdout
    assert shown.startswith("run t: done, 4 steps, 1,000 in, 500 out, $0.002000\n├── graph desk")
    assert "\n├── 处理  ok  $0.002000" in shown
    assert "\n│   └── clerk: done, 1 step, 1,000 in, 500 out, $0.002000" in shown
    assert "\n│       ├── step 1  1,000 in" in shown
    run = json.loads(cli("show", "t", "--json").stdout)
    [child] = run["children"]
    assert run["path"] == ["处理", "count", "count", "count"]
    assert (child["agent"], child["cost"]) == ("clerk", 0.002) and child["step"] in [c["key"] for c in run["calls"]]


def test_an_agents_worker_is_shown_under_its_call_and_rejected_through_the_root(flows):
    flows(calls("clerk", input="pay"), calls("pay", to="ann"), "Refused.", "Not paid.")
    assert cli("run", "flows.py:boss", "go", "--id", "t").returncode == 3
    assert "└── clerk: waiting, 1 step" in cli("show", "t").stdout
    assert (follow(cli("reject", "t", "no")).stdout, ledger()) == ("Not paid.\n", [])


def test_a_childs_unknown_is_resolved_through_the_root(flows):
    flows(calls("pay", to="crash"), "Paid.")
    assert follow(cli("run", "flows.py", "go", "--id", "t")).returncode != 0
    parked = cli("resume", "t")
    assert (follow(parked, RESULT="paid").returncode, ledger()) == (0, ["crash"])


def test_a_decision_under_a_childs_own_id_points_to_the_root(flows):
    flows(calls("pay", to="ann"), "Paid.")
    child = json.loads(cli("run", "flows.py", "go", "--id", "t", "--json").stdout)["children"][0]["id"]
    assert "Resume 't'" in cli("resume", child).stderr
    assert (follow(cli("approve", child)).returncode, ledger()) == (0, ["ann"])


def test_questions_are_answered_by_command_and_a_wrong_answer_leaves_them_open(flows):
    parked = cli("run", "flows.py:order", "[4, 5]", "--id", "t")
    assert (parked.returncode, parked.stdout) == (3, "How many more?\n")
    wrong = cli("answer", "t", "some")
    assert wrong.returncode == 2 and "does not answer" in wrong.stderr
    assert "no option --stpe" in cli("answer", "t", "--stpe").stderr
    assert follow(follow(cli("answer", "t", "-2")), VALUE="L").stdout == "7 L\n"


def test_several_pendings_need_a_step_and_the_hint_names_each(flows):
    parked = cli("run", "flows.py:both", "go", "--id", "t")
    assert "Choose one with --step" in cli("answer", "t", "x").stderr
    assert json.loads(follow(parked, VALUE="x").stdout) == ["x", "x", "paid"]


def test_questions_are_asked_at_a_terminal_until_the_answer_fits(flows):
    dialogue = [("(a whole number)", "many\n"), ("(a whole number)", "2\n"), ("(S / L)", "S\n")]
    code, screen = at_a_terminal(["run", "flows.py:order", "[1]"], dialogue)
    assert code == 0 and "does not answer" in screen and "\n3 S\r\n" in screen


def test_a_timer_says_when_it_is_due_and_is_not_asked_about(flows):
    code, screen = at_a_terminal(["run", "flows.py:later", "go", "--id", "t"], [("Enter for later", "yes\n")])
    assert code == 3 and "Waiting until 20" in screen and "To continue, in 3 days:" in screen
    [timer] = json.loads(cli("resume", "t", "--json").stdout)["pending"]
    assert timer["kind"] == "timer" and timer["until"].endswith("Z")


def test_a_graph_that_ran_out_of_steps_goes_on_as_the_hint_says(flows):
    flows("Hello.")
    stopped = cli("run", "flows.py", "hi", "--budget", "steps=2")
    assert stopped.returncode == 4 and json.loads(follow(stopped, NEW_TOTAL="4").stdout)["turns"] == 3


def test_draw_prints_only_the_flowchart(flows):
    drawn = cli("draw", "flows.py").stdout
    assert drawn.startswith("flowchart TD\n") and '["处理"]' in drawn


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["draw", "flows.py:order"], "not a Graph"),
        (["run", "flows.py:order", "soon"], "does not fit the workflow"),
        (["run", "flows.py", '{"mesage": "hi"}'], "Did you mean 'message'?"),
        (["run", "flows.py", "hi", "--image", "flows.py"], "--image is for an agent"),
        (["run", "two.py", "hi"], "Try two.py:size, two.py:order."),
    ],
)
def test_a_mistake_names_its_fix(flows, words, advice):
    Path("two.py").write_text("from flows import size, order")
    done = cli(*words)
    assert done.returncode == 2 and advice in done.stderr


@pytest.mark.parametrize("target", ["one.py", "one"])
def test_the_only_runnable_needs_no_name(flows, target):
    Path("one.py").write_text("from flows import size\nalias = size")
    assert follow(cli("run", target, "go"), VALUE="S").stdout == "S\n"


def test_a_yaml_file_is_a_target_that_is_found_again_from_another_folder(serve):
    model = {"name": "m", "base_url": serve(["One.", "Two."]).url}
    agents = {name: {"instructions": name} for name in ("first", "second")}
    Path("desk.yml").write_text(json.dumps({"model": "own", "models": {"own": model}, "agents": agents}))
    assert json.loads(cli("run", "desk.yml", "hi", "--json").stdout)["agent"] == "first"
    stopped = cli("run", "desk.yml:second", "hi", "--budget", "tokens=1", "--db", "runs.db")
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        assert follow(stopped, NEW_TOTAL="90000").stdout == "Two.\n"
    assert "cannot be read" in cli("run", "none.yaml", "hi").stderr
