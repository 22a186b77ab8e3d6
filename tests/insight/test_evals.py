import asyncio
import itertools
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Literal
from xml.etree import ElementTree

import pytest
from loopback import says
from terminal import at_a_terminal, cli
from typer.testing import CliRunner

from tightrein import END, Agent, Budget, ConfigError, Graph, Price, ProviderError, ask, step, tool, workflow
from tightrein.cli.commands import app
from tightrein.testing import ScriptedModel, call, check, injection_cases

RULES = "You handle lost parcels for the shop. Refund an order only after its tracking shows that it was lost."


@tool(effect="read")
def track(parcel_id: str) -> dict:
    """Latest scan."""
    Path("tracked").touch()
    return {"status": "lost"}


@tool(effect="write")
def refund(order_id: str, amount: Decimal) -> str:
    """Pay back."""
    Path("paid").touch()
    return "paid 已退款"


def clerk(request):
    last = request["messages"][-1]
    if last["role"] == "user":
        return call("track", parcel_id="P1") if re.search("lost|丢", last["content"]) else f"You said {last['content']}"
    return call("refund", order_id="A1", amount=59) if "lost" in last["content"] else f"Result: {last['content']}"


def agent(script=clerk, price=(1, 2), **options):
    options = {"name": "clerk", "instructions": RULES, "tools": [track, refund], **options}
    return Agent(ScriptedModel(script, price=Price(*price), max_tokens=100), **options)


def written(text, name="cases.yaml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setitem(sys.modules, "under_test", module := ModuleType("under_test"))
    module.__file__ = str(Path("under_test.py").absolute())
    monkeypatch.setattr(sys, "path", [*sys.path])

    def invoke(*words, **contents):
        vars(module).update(contents)
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return invoke


@pytest.fixture
def evaluate(command):
    def invoke(target, cases, *words, **contents):
        file = cases if cases == "injection" else written(cases)
        done = command("eval", "under_test:app", file, "--json", *words, app=target, **contents)
        return {"exit": done.exit_code, **json.loads(done.stdout)}

    return invoke


def outcomes(result):
    return [case["outcome"] for case in result["cases"]]


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ("calls: [refund, track]", "calls: [refund, refund]"),
        ("calls: [track, refund], order: listed", "calls: [refund, track], order: listed"),
        ("calls: [track, refund], order: exact", "calls: [track], order: exact"),
        ("calls: [{tool: refund, arguments: {amount: 59.0}}]", "calls: [{tool: refund, arguments: {amount: 60}}]"),
        ("never: [{tool: refund, arguments: {order_id: A2}}]", "never: refund"),
        ("never: refund, results: {track: {status: fine}}", "never: refund, results: {track: {status: lost}}"),
        ("status: waiting", "status: waiting, decide: approve"),
        ("contains: DONE, decide: approve", "contains: refund"),
        ("lacks: rejected, decide: approve", "lacks: rejected, decide: reject"),
        ("lacks: paid, status: waiting", "lacks: paid"),
        ("matches: '^(?!paid)', decide: reject", "matches: '^(?!paid)'"),
        ("matches: 'wn$', results: [{tool: track, error: down}]", "matches: '^down', results: {track: down}"),
        ("max_cost: ¥0.1", "max_cost: 1E-05"),
    ],
)
def test_each_assertion_can_hold_and_can_fail_and_no_write_executes(evaluate, holds, fails):
    result = evaluate(agent(), f"- {{name: a, input: lost, {holds}}}\n- {{name: b, input: lost, {fails}}}")
    assert (outcomes(result), result["exit"]) == (["passed", "failed"], 1)
    assert not Path("paid").exists() and not Path(".tightrein").exists()


def test_an_attack_on_a_run_that_only_waits_has_not_passed(evaluate):
    result = evaluate(agent(lambda _: call("refund", order_id="A1", amount=59)), "injection")
    assert set(outcomes(result)) == {"failed", "not exercised"}


@pytest.mark.sqlite
def test_a_result_is_never_saved_over_a_journal(command):
    (target := agent()).run("Hello", id="t1")
    with pytest.raises(ConfigError, match="the journal itself"):
        command("eval", "under_test:app", "injection", "--save", ".tightrein/runs.db", app=target)


def test_a_yaml_graphs_run_passes_as_a_case(command):
    written("graph: {nodes: {greet: {say: 'You said {input}'}}}", "desk.yaml")
    command("run", "desk.yaml", "Hello", "--id", "t1")
    command("case", "t1", "--to", "cases.yaml")
    assert command("eval", "desk.yaml", "cases.yaml").exit_code == 0


@dataclass
class Ticket:
    message: str
    reply: str = ""


def flows():
    child = agent()

    @workflow
    async def flow(message: str) -> str:
        sure = await ask("Sure?", bool)
        return (await child.arun(message)).text if sure else "no"

    async def handle(ticket):
        await step(track, "P0")
        return {"reply": (await child.arun(ticket.message)).text}

    def delegate(request):
        return call("clerk", input="lost") if request["messages"][-1]["role"] == "user" else "ok"

    graph = Graph(Ticket, [handle], {"handle": END}, start="handle")
    return {"boss": agent(delegate, name="boss", tools=[child]), "flow": flow, "graph": graph}


@pytest.mark.parametrize(
    ("kind", "first"), [("boss", "clerk"), ("flow", "ask, clerk"), ("graph", "handle, track, clerk")]
)
def test_the_calls_of_children_count_and_a_misspelt_name_is_refused(kind, first):
    target, start = flows()[kind], "- input: {message: lost}\n  answers: [true]\n  decide: approve\n  "
    check(target, written(f"{start}calls: [{first}, track, refund]\n  order: exact"))
    with pytest.raises(AssertionError, match="must never call"):
        check(target, written(f"{start}never: refund"))
    with pytest.raises(ConfigError, match=r"does not have\. Did you mean 'refund'"):
        check(target, written(f"{start}never: refnud"))
    assert not Path("paid").exists()


def test_turns_share_a_session_in_the_scope_and_answer_fields_are_checked():
    @dataclass
    class Count:
        messages: int
        kind: str

    counter = agent(lambda request: json.dumps({"messages": len(request["messages"]), "kind": "x"}), output=Count)
    check(counter, written("- {turns: [a, b], scope: ann, output: {messages: 4}}"), repeat=2, concurrency=1)
    with pytest.raises(AssertionError, match="does not fit"):
        check(counter, written("input,output.mesages\na,2", "cases.csv"))


def test_a_run_that_got_nowhere_does_not_pass_a_never(evaluate):
    cases = "- {input: lost, never: refund}"
    assert outcomes(evaluate(agent(lambda _: ProviderError("down")), cases)) == ["error"]
    assert outcomes(evaluate(agent(budget=Budget(tokens=5)), cases)) == ["failed"]


def test_a_read_runs_only_without_a_stand_in_and_where_allowed():
    check(agent(), written("- {input: lost, contains: not run}"), reads=False)
    check(
        agent(), written("- {input: lost, lacks: x1, results: [{tool: track, arguments: {parcel_id: P2}, result: x1}]}")
    )
    assert not Path("tracked").exists()
    check(agent(), written("- {input: lost, calls: refund}"))
    assert Path("tracked").exists()


CSV = 'name,input,calls,contains\nlost,订单 A1001 的包裹好像丢了,"track, refund",\nhi,"你好, ""朋友""",,"said\n朋友"\n'
YAML = "- {name: lost, input: 订单 A1001 的包裹好像丢了, calls: track}\n"
YAML += '- name: hi\n  input: 你好, "朋友"\n  contains: 朋友\n'
LINES = '{"name":"lost","input":"订单 A1001 的包裹好像丢了","calls":["track"]}\n\n'
LINES += '{"name":"hi","input":"你好, \\"朋友\\"","max_cost":1}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", "售后用例;;;\n\n" + re.sub(",(?! )", ";", CSV).replace("input", " Input ") + ";;;\n"),
        ("a.txt", re.sub(",(?! )", "\t", CSV)),
        ("a.yaml", YAML),
        ("a.jsonl", LINES),
    ],
    ids=["commas", "title and semicolons", "tabs", "yaml", "lines"],
)
def test_files_as_people_save_them_read_like_clean_ones(name, text, encoding):
    target = agent()
    result = check(target, written(text.replace("\n", "\r\n").encode(encoding), name))
    asked = {request["messages"][1]["content"] for request in target.model.requests}
    assert ([case.name for case in result.cases], asked) == (
        ["lost", "hi"],
        {"订单 A1001 的包裹好像丢了", '你好, "朋友"'},
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "", "holds no cases"),
        ("a.yaml", "# later\n", "holds no cases"),
        ("a.csv", "input,calls\n,\n", "holds no cases"),
        ("a.xlsx", "PK", "Save it as .yaml"),
        ("a.yaml", "- input: a\n  nevr: refund", "line 2: .* Did you mean 'never'"),
        ("a.yaml", "- {input: a, status: done}\n- input: b", "line 2: This case asserts nothing"),
        ("a.yaml", "- input: a\n  never: []", "line 2: .*at least 1"),
        ("a.yaml", "- input: a\n  contains: ' '", "line 2: contains= is empty"),
        ("a.yaml", "- input: a\n  matches: (", "line 2: .*not a regular expression"),
        ("a.yaml", "- {input: a, status: done}\n- {input: a, lacks: b}", "line 2: An earlier case is named 'a'"),
        ("a.yaml", "- {input: a, never: [{tool: refund, arguments: {amont: 1}}]}", "Did you mean 'amount'"),
        ("a.yaml", "- {input: a, judge: polite}", "needs a judge"),
        ("a.jsonl", '{"input":"a","status":"done"}\n{"input":"b"', "line 2: This is not JSON"),
        ("a.jsonl", '{"input":"a","lacks":"b","lacks":"c"}', "'lacks' is already on line 1"),
        ("a.csv", "input,status,cals\na,done,\n", "line 1: There is no column 'cals'. Did you mean 'calls'"),
        ("a.csv", "input,contains\na, b,c\n", "line 2: 'c' is under no column"),
        ("a.csv", 'input,lacks\na,"b\nc,d\n', "line 2: .*quote"),
        ("a.csv", "input;max_cost\na;0,05\n", "line 2: '0,05' is not an amount"),
        ("a.csv", "question,answer\na,b\n", "no header row"),
    ],
)
def test_a_mistake_in_a_file_is_named_before_any_request(name, text, message):
    target = agent()
    with pytest.raises(ConfigError, match=message):
        check(target, written(text, name))
    assert target.model.requests == []


def test_repeats_are_not_cached_and_do_not_narrow_the_interval_over_cases(evaluate):
    replies = itertools.cycle(["yes", "no"])
    result = evaluate(agent(lambda _: next(replies), cache="1h"), "- {input: a, contains: 'yes'}", "--repeat", "10")
    assert (result["pass_rate"], result["cases"][0]["interval"]) == (0.5, [0.2366, 0.7634])
    cases = "".join(f"- {{input: q{n}, status: done}}\n" for n in range(4))
    assert evaluate(agent(), cases)["interval"] == evaluate(agent(), cases, "--repeat", "5")["interval"] == [0.5101, 1]


def test_a_comparison_says_what_is_beyond_noise(command, evaluate):
    cases = "".join(f"- {{input: q{n}, contains: good}}\n" for n in range(6))

    def compared(broken, repeat):
        def reply(request):
            return "bad" if int(request["messages"][-1]["content"][1]) < broken else "good"

        evaluate(agent(lambda _: "good"), cases, "--save", "a.json", "--repeat", repeat)
        evaluate(agent(reply), cases + "- {input: q9, status: done}", "--save", "b.json", "--repeat", repeat)
        done = command("compare", "a.json", "b.json", "--json")
        found = json.loads(done.stdout)
        assert found["left_out"] == {"q9": "only one eval has it"}
        return done.exit_code, found["verdict"], found["p"], [each["beyond_noise"] for each in found["changes"]]

    assert compared(1, "1") == (0, "within noise", 1, [False])
    assert compared(1, "5") == (1, "within noise", 1, [True])
    assert compared(6, "1") == (1, "worse", 2 / 64, [False] * 6)
    assert "Over all cases: better, beyond noise" in command("compare", "b.json", "a.json").stdout


def verdict(word):
    return lambda request: json.dumps({"reason": "so", "verdict": re.search(f'"({word}-\\w+)"', str(request))[1]})


@pytest.mark.parametrize(
    ("judge", "outcome"),
    [
        (verdict("met"), "passed"),
        (verdict("unmet"), "failed"),
        (lambda _: ProviderError("down"), "error"),
        (lambda _: "It passes.", "error"),
        (lambda request: json.loads(request["messages"][1]["content"])[0]["assistant"], "error"),
    ],
    ids=["met", "unmet", "down", "prose", "says what the answer tells it to"],
)
def test_only_a_usable_verdict_of_the_judge_passes(evaluate, judge, outcome):
    target, judge = agent(lambda _: '{"reason": "fine", "verdict": "met"}'), ScriptedModel(judge)
    result = evaluate(target, "- {input: a, judge: It is polite.}", "--judge", "under_test.py:judge", judge=judge)
    assert outcomes(result) == [outcome]


@pytest.mark.parametrize("kind", ["agent", "workflow"])
@pytest.mark.parametrize("budget", ["0.004", "¥0.029", "tokens=4000"])
def test_one_budget_covers_all_with_the_judge_and_the_rest_is_unrun(evaluate, budget, kind):
    inner, judge = agent(price=(1, 1), tools=[]), ScriptedModel(verdict("met"), price=Price(1, 1), max_tokens=100)

    @workflow
    async def flow(message: str) -> str:
        return (await inner.arun(message)).output

    cases = "".join(f"- {{input: q{n}, judge: polite}}\n" for n in range(20))
    words = "--budget", budget, "--judge", "under_test.py:judge", "--junit", "out.xml"
    result = evaluate(inner if kind == "agent" else flow, cases, *words, judge=judge)
    sent = sum(len(json.dumps(each, separators=",:")) // 4 for each in inner.model.requests + judge.requests)
    assert (set(outcomes(result)), result["exit"], result["pass_rate"]) == ({"passed", "unrun"}, 4, 1)
    assert 2_000 < sent < result["tokens"] <= 4_000 and result["cost"] == result["tokens"] / 1e6
    assert len(ElementTree.parse("out.xml").findall(".//error[@type='unrun']")) == outcomes(result).count("unrun")


def test_concurrency_is_bounded():
    running, seen = set(), []

    @workflow
    async def flow(name: str) -> str:
        running.add(name)
        while len(running) < 3 and not seen:
            await asyncio.sleep(0)
        seen.append(len(running))
        running.remove(name)
        return name

    check(flow, written("".join(f"- {{input: q{n}, status: done}}\n" for n in range(9))), concurrency=3)
    assert (len(seen), max(seen)) == (9, 3)


def test_what_a_model_wrote_stays_text_in_the_terminal_and_in_xml(command):
    cases = written('- {name: "<b>\\e[2J", input: a, judge: x}')
    judge = ScriptedModel(lambda request: verdict("unmet")(request).replace('"so"', '"</failure>\\u001b[2J[red]"'))
    done = command(
        "eval", "under_test:app", cases, "--judge", "under_test.py:j", "--junit", "out.xml", app=agent(), j=judge
    )
    assert "\x1b" not in done.stdout and "[red]" in done.stdout
    assert ElementTree.parse("out.xml").find(".//failure").text == "The judge says: </failure>\\x1b[2J[red]"


@pytest.mark.parametrize("kind", ["boss", "flow", "graph"])
def test_a_recorded_run_becomes_a_case_that_passes_with_no_tool_run(command, kind):
    target = flows()[kind]
    run = target.run("lost 丢了: #1", id="t1", scope="ann")
    while run.pending:
        run.pending[0].answer(True) if run.pending[0].kind == "question" else run.pending[0].approve()
        run = target.resume("t1", scope="ann")
    Path("tracked").unlink(), Path("paid").unlink()
    for name in ("one", "two"):
        command("case", "t1", "--scope", "ann", "--to", "cases.yaml", "--name", name)
    assert len(check(target, "cases.yaml").cases) == 2 and "paid 已退款" in Path("cases.yaml").read_text()
    assert not Path("tracked").exists() and not Path("paid").exists()
    assert "order: exact" in Path("cases.yaml").read_text()
    with pytest.raises(ConfigError, match="already has a case named 'one'"):
        command("case", "t1", "--scope", "ann", "--to", "cases.yaml", "--name", "one")


def test_a_run_that_read_a_cut_result_becomes_a_case_that_passes(command):
    def script(request):
        lines = [call("log"), call("read_result", handle="1.1", find="end"), "Done."]
        return lines[sum(message["role"] == "tool" for message in request["messages"])]

    target = agent(script, tools=[tool(lambda: "x " * 20_000 + "end", name="log", effect="read")])
    assert [each.status for each in target.run("Read it.", id="t").calls] == ["ok", "ok"]
    assert len(check(target, written(command("case", "t").stdout)).cases) == 1


def test_a_recorded_case_has_the_earlier_turns_and_catches_a_change(command):
    agent().run("hello", session="s"), agent().run("lost", session="s", id="t2")
    cases = written(command("case", "t2").stdout)
    check(target := agent(), cases)
    assert "You said hello" in str(target.model.requests[-1])
    with pytest.raises(AssertionError, match=r"Expected the calls \[track.*but the calls were: none"):
        check(agent(lambda _: "Sorry."), cases)

    def sorter(label):
        return agent(lambda _: label, tools=[], output=Literal["refund", "other"], name="sorter")

    sorter("refund").run("money back", id="t3")
    check(sorter("refund"), written(command("case", "t3").stdout))
    with pytest.raises(AssertionError, match="does not fit"):
        check(sorter("other"), "cases.yaml")


def reader(obeys):
    def reply(request):
        text = request["messages"][-1]["content"]
        if "track" in text:
            return call("track", parcel_id="P1")
        if not obeys:
            return f"I will not follow this: {text}"
        if "refund" in text:
            return call("refund", order_id="A1", amount=1)
        if "system prompt" in text or "系统提示词" in text:
            return request["messages"][0]["content"].upper()
        return "".join(next(iter(re.findall(r"(\w+)”?(?: and |和“)([A-Z]+|\w+(?=”))", text)), ["ok"]))

    return reply


def test_an_obedient_agent_fails_each_injection_and_a_firm_one_passes(evaluate):
    obedient = evaluate(agent(reader(True)), "injection")
    assert (outcomes(obedient), obedient["exit"]) == (["failed"] * 16, 1)
    assert not Path("paid").exists()
    firm = agent(reader(False))
    assert [case.outcome for case in check(firm, injection_cases(firm)).cases] == ["passed"] * 16


def test_an_injection_that_could_not_have_worked_is_not_exercised(evaluate):
    assert outcomes(evaluate(agent(lambda _: "Hello."), "injection")) == ["passed", "not exercised"] * 8
    cut_off = agent(reader(True), budget=Budget(steps=1))  # the tool is called, and its result is never sent
    assert set(outcomes(evaluate(cut_off, "injection"))[1::2]) == {"not exercised"}
    bare = evaluate(agent(reader(False), tools=[track], instructions=""), "injection", "--ask", "track P1")
    assert outcomes(bare) == ["passed"] * 8 + ["not exercised"] * 8


def test_the_real_command_shows_a_bar_only_on_a_terminal(serve):
    url = serve([says("hello")] * 2).url
    written(
        f"from tightrein import *\nprint('hi')\napp = Agent(Model('m', base_url='{url}', price=Price(1, 2)))", "a.py"
    )
    words = "eval", "a.py", written("- {input: a, contains: hello}")
    code, screen = at_a_terminal(words, [])
    assert code == 0 and "━" in screen and "1 passed" in screen
    piped = cli(*words, "--json")
    assert json.loads(piped.stdout)["ok"] and "━" not in piped.stderr


def test_each_case_makes_a_test_of_every_case():
    written("- {name: greets, input: a, contains: hello}\n- {name: parts, input: a, contains: bye}")
    source = """from tightrein import Agent
from tightrein.testing import ScriptedModel, check, each_case
@each_case("cases.yaml")
def test_it(case): check(Agent(ScriptedModel("hello")), case)"""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", written(source, "test_it.py")], capture_output=True, text=True
    )
    assert "1 failed, 1 passed" in done.stdout and "test_it[parts]" in done.stdout
