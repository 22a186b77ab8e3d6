import asyncio
import enum
import json
import math
import sqlite3
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

import pytest
from hypothesis import given, settings, strategies as st
from postgres import in_journal
from pydantic import BaseModel, Field, PlainSerializer, SecretStr, model_validator
from typing_extensions import TypedDict

from tightrein import (
    END,
    Agent,
    Branch,
    Budget,
    ConfigError,
    Diverged,
    Graph,
    HandOff,
    RunFailed,
    ToolError,
    ask,
    step,
    this_call,
    tool,
    workflow,
)
from tightrein.testing import ScriptedModel, call

JOURNAL = ".tightrein/runs.db"


@dataclass
class Work:
    text: str
    count: int = 0
    notes: list[str] = field(default_factory=list)


class Model(BaseModel, frozen=True):
    text: str
    count: int = 0


class Fields(TypedDict):
    text: str
    count: int


async def bump(work):
    return {"count": work.count + 1}


async def question(work):
    await ask("Go on?")


def line(*nodes, state=Work, **options):
    names = [f"n{number}" for number in range(len(nodes))]
    edges = dict(zip(names, [*names[1:], END], strict=True))
    return Graph(state, dict(zip(names, nodes, strict=True)), edges, start="n0", **options)


def loop(node, times, **options):
    edge = Branch(lambda work: work.count < times, {True: "again", False: END})
    return Graph(Work, {"again": node}, {"again": edge}, start="again", **options)


def answered(graph, run, value="yes"):
    run.pending[0].answer(value)
    return graph.resume(run.id)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(effect="write")
    def pay(text: str, count: int) -> dict:
        paid.append((text, count))
        return {"text": "paid"}

    return pay


@pytest.mark.parametrize("state", [Work, Model, Fields])
def test_a_node_returns_changes_a_new_state_or_nothing(state):
    graph = line(lambda _: state(text="new", count=1), lambda _: {"count": "2"}, lambda _: None, state=state)
    run = graph.run(state(text="old", count=0))
    assert (run.output, run.path) == (state(text="new", count=2), ["n0", "n1", "n2"])


@pytest.mark.parametrize("input", [Work("hi"), {"text": "hi"}, '{"text": "hi"}', "hi"])
def test_the_input_is_a_state_its_fields_their_json_or_the_one_required_field(input):
    assert line(bump).run(input).output == Work("hi", 1)


def test_a_graph_needs_no_input_only_if_its_state_has_no_required_field():
    @dataclass
    class Usual:
        count: int = 4

    graph = line(bump, state=Usual)
    assert graph.run(graph._usual_input).output == Usual(5)
    assert line(bump, state=Fields)._usual_input is None


@pytest.mark.parametrize(("input", "advice"), [({"txet": "x"}, "Did you mean 'text'"), ("hi", "with text, count")])
def test_an_input_that_does_not_fit_starts_nothing(input, advice):
    with pytest.raises(ConfigError, match=advice):
        line(bump, state=Fields).run(input)
    assert not Path(JOURNAL).exists()


@pytest.mark.parametrize(
    ("returned", "advice"),
    [
        ({"cuont": 1}, "no field 'cuont'. Did you mean 'count'"),
        ({"count": "x"}, "valid integer"),
        ("x", "Return a Work"),
    ],
)
def test_a_result_that_does_not_fit_fails_at_its_node_and_can_be_mended(returned, advice):
    with pytest.raises(RunFailed, match=f"(?s)node 'n1'.*{advice}") as failure:
        line(bump, lambda _: returned).run("x", id="t")
    assert [each.status for each in failure.value.run.calls] == ["ok", "failed"]
    run = line(bump, bump).resume("t")
    assert (run.output.count, run.path) == (2, ["n0", "n1"])


def test_rich_types_aliases_and_rules_across_fields_survive_a_resume():
    class Order(BaseModel):
        due: date = Field(date(2027, 1, 1), alias="dueOn")
        low: Decimal = Decimal(0)
        high: Decimal = Decimal(0)
        tags: set[str] = set()

        @model_validator(mode="after")
        def ordered(self):
            assert self.low <= self.high
            return self

    changes = {"due": "2027-02-03", "low": "1.10", "high": 2, "tags": ["a", "b"]}
    graph = line(lambda _: changes, question, state=Order)
    order = answered(graph, graph.run({"dueOn": "2027-01-02"})).output
    assert (order.due, str(order.low), order.tags) == (date(2027, 2, 3), "1.10", {"a", "b"})
    with pytest.raises(RunFailed, match="does not fit the state"):
        line(lambda _: {"low": 3}, state=Order).run({})


class Shouting(BaseModel):
    value: Annotated[str, PlainSerializer(str.upper)] = ""


class Hiding(BaseModel):
    value: str = Field("", exclude=True)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (list[dict[str, int]], ({"a": "1", "b": True},)),
        (str | None, enum.StrEnum("Word", "a").a),
        (Literal["a"], enum.StrEnum("Word", "a").a),
        (list, [(1, 2), date(2027, 1, 1)]),
        (dict[str, Any], {"a": {1}}),
        (dict[int, str], {1: "a"}),
        (date | str, "2027-01-01"),
        (Shouting, "a"),
        (Hiding, "a"),
    ],
)
def test_a_node_sees_the_same_state_with_and_without_a_resume(kind, value):
    seen = []

    async def look(state):
        seen.append(repr(state))
        await ask("Go on?")

    whole = kind in (Shouting, Hiding)
    graph = line(
        lambda _: {"value": value}, look, state=kind if whole else TypedDict("S", {"value": NotRequired[kind]})
    )
    answered(graph, graph.run({}))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(("kind", "value"), [(SecretStr, "key"), (float, math.inf)])
def test_a_value_that_json_would_lose_is_refused_at_its_node(kind, value):
    with pytest.raises(RunFailed, match="node 'n0' returned does not fit"):
        line(lambda _: {"value": value}, state=TypedDict("S", {"value": NotRequired[kind]})).run({})


def test_an_input_that_could_not_be_replayed_starts_nothing():
    with pytest.raises(ConfigError, match="does not fit"):
        line(bump, state=TypedDict("S", {"value": float})).run({"value": math.inf})


def test_a_change_in_place_counts_once_though_its_node_is_entered_again():
    async def note(work):
        work.notes.append("seen")
        return {"text": await ask("What?")}

    graph = line(note, question)
    assert answered(graph, answered(graph, graph.run("x"), "this")).output == Work("this", 0, ["seen"])


def test_a_node_cannot_reach_a_later_state_through_what_it_returned():
    mine = ["a"]
    assert line(lambda _: {"notes": mine}, lambda _: mine.append("b")).run("x").output.notes == ["a"]


def test_a_cycle_stops_at_its_limit_and_goes_on_under_a_higher_one():
    entered = []
    graph = loop(lambda work: entered.append(work.count) or {"count": work.count + 1}, 5, budget=Budget(steps=3))
    run = graph.run("x", id="t")
    assert (run.status, run.reason, run.text) == ("stopped", "steps", "x")
    assert graph.resume("t").status == "stopped"
    assert (graph.resume("t", budget=Budget(steps=5)).output.count, entered) == (5, [0, 1, 2, 3, 4])


def test_an_endless_cycle_has_a_default_limit_and_a_long_line_is_not_cut():
    assert len(loop(bump, 10**9).run("x").path) == 100
    assert line(*[bump] * 120).run("x").output.count == 120


@pytest.mark.parametrize("seconds", [0, 0.01, 0.02, 0.03])
def test_a_graph_out_of_time_is_stopped_and_goes_on_with_more(seconds):
    run = loop(bump, 10**9).run("x", id="t", budget=Budget(seconds=seconds, steps=10**9))
    assert (run.status, run.reason) == ("stopped", "time")
    run = loop(bump, len(run.path) + 2).resume("t", budget=Budget(seconds=600))
    assert run.output.count == len(run.path)


class Kind(enum.Enum):
    REFUND = "refund"


def router(choose, **options):
    nodes = {"sort": bump, "refund": bump} | ({"human": bump} if options else {})
    return Graph(Work, nodes, dict.fromkeys(nodes, END) | {"sort": Branch(choose, ["refund"])}, start="sort", **options)


@pytest.mark.parametrize("invented", ["teleport", "sort", END, None, ["refund"]])
def test_an_invented_transition_goes_to_the_fallback_or_fails_clearly(invented):
    with pytest.raises(RunFailed, match=r"from 'sort' chose .* none of \['refund'\]. Pass fallback="):
        router(lambda _: invented).run("x", id="t")
    run = router(lambda _: invented, fallback="human").resume("t")
    assert (run.path, run.output.count) == (["sort", "human"], 2)
    assert run.calls[1].arguments["instead_of"] in (invented, json.dumps(invented))


def test_an_enum_chooses_by_its_value_and_an_edge_that_raises_is_named():
    assert router(lambda _: Kind.REFUND).run("x").path == ["sort", "refund"]
    with pytest.raises(RunFailed, match=r"edge from 'sort' failed. ZeroDivisionError"):
        router(lambda _: 1 / 0).run("x")


def test_a_recorded_transition_stands_though_the_edge_would_now_choose_another():
    def graph(choice):
        edges = {"a": Branch(lambda _: choice, ["b", "c"]), "b": END, "c": END}
        return Graph(Work, {"a": bump, "b": question, "c": bump}, edges, start="a")

    run = answered(graph("c"), graph("b").run("x"))
    assert (run.path, run.output.count) == (["a", "b"], 1)


def test_a_run_whose_node_state_or_waiting_write_is_gone_has_diverged(pay, paid):
    line(bump, pay).run("x", id="t").pending[0].approve()

    @dataclass
    class Other:
        count: date

    for changed in (line(bump), line(bump, bump, state=Other), line(bump, bump)):
        with pytest.raises(Diverged):
            changed.resume("t")
    assert (line(bump, pay).resume("t").output.text, paid) == ("paid", [("x", 1)])


def test_a_declared_write_is_a_node_that_takes_fields_and_waits_for_approval(pay, paid):
    graph = line(bump, pay, question)
    run = graph.run("ann", id="t")
    assert (run.pending[0].arguments, run.path, paid) == ({"text": "ann", "count": 1}, ["n0", "n1"], [])
    run.pending[0].approve()
    assert (answered(graph, graph.resume("t")).output.text, paid) == ("paid", [("ann", 1)])


def test_a_write_that_is_a_node_is_not_repeated_when_its_result_does_not_fit(paid):
    @tool(effect="write", approve=False)
    def ship(work: Work) -> str:
        paid.append(work)
        return "shipped"

    for _ in range(2):
        with pytest.raises(RunFailed, match="does not fit"):
            line(ship).run("x", id="t")
    assert paid == [Work("x")]


def test_a_node_that_fails_after_its_write_is_entered_again_without_it(pay, paid):
    errors = [OSError("full")]

    async def node(work):
        await step(tool(pay, approve=False), work.text, 1)
        if errors:
            raise errors.pop()

    with pytest.raises(RunFailed, match=r"node 'n0' failed. OSError: full"):
        line(node).run("x", id="t")
    assert (line(node).resume("t").status, paid) == ("done", [("x", 1)])


def test_a_step_that_refused_is_tried_again_on_resume():
    refusals = [ToolError("Closed.")]

    def knock():
        if refusals:
            raise refusals.pop()

    async def node(_):
        await step(knock)

    with pytest.raises(RunFailed, match="Closed"):
        line(node).run("x", id="t")
    assert line(node).resume("t").status == "done"


def test_a_direct_call_to_a_write_is_refused(pay, paid):
    with pytest.raises(RunFailed, match=r"Use `await step\(pay"):
        line(lambda work: pay(work.text, 1)).run("x")
    assert paid == []


@pytest.mark.parametrize("blocking", [False, True])
def test_a_node_parks_with_its_agent_and_the_model_is_not_asked_again(pay, paid, blocking):
    agent = Agent(ScriptedModel([call("pay", text="ann", count=5), "Done."]), tools=[pay])

    async def awaited(work):
        return {"text": (await agent.arun(work.text)).text}

    graph = line((lambda work: {"text": agent.run(work.text).text}) if blocking else awaited, bump)
    graph.run("go", id="t").pending[0].approve()
    run = graph.resume("t")
    assert (run.output, paid, run.usage.requests) == (Work("Done.", 1), [("ann", 5)], 2)


def test_a_node_that_swallows_its_unwinding_is_not_taken_for_finished():
    async def stubborn(_):
        try:
            return {"text": await ask("What?")}
        except BaseException:
            return {"text": "swallowed"}

    graph = line(stubborn, bump)
    assert answered(graph, graph.run("x"), "this").output == Work("this", 1)


def test_half_an_answer_from_a_starved_agent_does_not_reach_the_state():
    agent = Agent(ScriptedModel(["Whole."]))

    async def node(work):
        return {"text": (await agent.arun(work.text)).text}

    graph = line(node, bump)
    run = graph.run("x", id="t", budget=Budget(tokens=10))
    assert (run.status, run.reason, run.path) == ("stopped", "tokens", ["n0"])
    assert graph.resume("t", budget=Budget(tokens=100_000)).output == Work("Whole.", 1)


def test_a_node_hands_off_and_sees_the_runs_deps():
    def node(_):
        raise HandOff(this_call().deps)

    run = line(node, bump).run("x", deps="Too odd.")
    assert (run.status, run.text, run.path) == ("handed_off", "Too odd.", ["n0"])


def test_a_graph_is_a_node_a_step_and_a_tool():
    inner = line(bump, bump, name="twice")

    @workflow
    async def outer(text: str) -> int:
        return (await step(line(inner, inner), Work(text))).count

    assert outer.run("x").output == 4
    run = Agent(ScriptedModel([call("twice", input={"text": "x"}), "Done."]), tools=[inner]).run("Go.")
    assert (run.calls[0].result, run.children[0].path) == ("x", ["n0", "n1"])


def test_a_graph_that_never_waits_can_be_cancelled_and_shares_its_loop():
    graph = loop(bump, 10**9, budget=Budget(steps=10**9))

    async def main():
        running = asyncio.create_task(graph.arun("x", id="t"))
        others = await asyncio.gather(*(loop(bump, 50).arun("x") for _ in range(5)))
        await graph.acancel("t")
        return (await running).status, {run.output.count for run in others}

    assert asyncio.run(main()) == ("cancelled", {50})


@pytest.mark.parametrize(
    ("change", "status"), [("status = 'cancelled'", "cancelled"), ("epoch = 9, owner = NULL, status = 'done'", "done")]
)
def test_no_node_begins_once_another_process_has_cancelled_or_taken_the_run(change, status):
    entered = []

    async def meddle(_):
        in_journal(f"UPDATE runs SET {change}")

    run = line(bump, meddle, entered.append).run("x")
    assert (run.status, run.path, entered) == (status, ["n0", "n1"], [])


@pytest.mark.sqlite
def test_a_locked_journal_holds_up_the_next_node_but_not_the_event_loop():
    order = []

    async def lock(_):
        db = sqlite3.connect(JOURNAL, isolation_level=None)
        db.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.05, lambda: (order.append("released"), db.close()))

    line(bump, lock, lambda _: order.append("next")).run("x")
    assert order == ["released", "next"]


def test_each_result_is_in_the_file_before_the_next_node_begins():
    async def look(work):
        [(results,)] = in_journal("SELECT count(*) FROM entries WHERE body LIKE '%tool_result%'")
        assert results == work.count
        return {"count": work.count + 1}

    assert loop(look, 300, budget=Budget(steps=300)).run("x").output.count == 300


KILLED = """
import os, pathlib, sys
from dataclasses import dataclass
from tightrein import END, Branch, Graph, step, tool

def mark(what):
    with open("marks", "a") as marks:
        marks.write(what + "\\n")
    if sys.argv[1:] == [what]:
        os.kill(os.getpid(), 9)

@dataclass
class Work:
    count: int = 0

async def count(work):
    mark(f"count{work.count}")
    return {"count": work.count + 1}

@tool(effect="write", approve=False)
def pay() -> None:
    mark("pay")

@tool(effect="write", approve=False)
def ship() -> None:
    mark("ship")

async def send(work):
    await step(ship)
    await step(tool(mark, effect="read"), "sent")

edges = {"count": Branch(lambda work: work.count < 3, {True: "count", False: "pay"}), "pay": "send", "send": END}
graph = Graph(Work, [count, pay, send], edges, start="count")
run = graph.run({}, id="t")
for pending in run.pending:
    mark(pending.kind)
    pending.resolve(None)
run = graph.resume("t")
print(run.output.count, *run.path)
"""


@pytest.mark.parametrize(
    ("point", "marks"),
    [
        ("count0", "count0 count0 count1 count2 pay ship sent"),
        ("count2", "count0 count1 count2 count2 pay ship sent"),
        ("pay", "count0 count1 count2 pay unknown ship sent"),
        ("ship", "count0 count1 count2 pay ship unknown sent"),
        ("sent", "count0 count1 count2 pay ship sent sent"),
    ],
)
def test_a_killed_graph_resumes_at_its_node_and_repeats_no_write(point, marks):
    assert subprocess.run([sys.executable, "-c", KILLED, point]).returncode == -9
    assert subprocess.check_output([sys.executable, "-c", KILLED], text=True) == "3 count count count pay send\n"
    assert Path("marks").read_text().split() == marks.split()


class Loose(TypedDict):
    value: Any


BIG = [f"{number} {'x' * 200}" for number in range(100)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BIG, BIG),
        (BIG, [*BIG, "new"]),
        (BIG, [*BIG[2:], "new"]),
        (BIG, BIG[:-1]),
        (BIG, [*BIG[:50], "new", *BIG[51:]]),
        (BIG, [*BIG[:50], "new", *BIG[50:]]),
        (BIG, [*BIG[:50], *BIG[51:]]),
        ("".join(BIG), "".join(BIG) + "新"),
        ({"a": BIG, "b": 1, "c": 2}, {"a": [*BIG, "new"], "c": 3, "d": 4}),
    ],
    ids=["same", "append", "slide", "pop", "replace", "insert", "remove", "text", "nested"],
)
def test_the_journal_holds_what_changed_and_not_the_state(before, after):
    graph = line(lambda _: {"value": after}, question, state=Loose)
    run = graph.run({"value": before})
    assert len(run.calls[0].result) < 150
    assert answered(graph, run).output == {"value": after}


ATOMS = st.sampled_from([None, True, 1, 1.0, 12, "", "\\", '"', "x" * 90, "x" * 90 + '\\"', "x" * 90 + "，好"])
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from("ab01"), inner), max_leaves=12
)


@settings(max_examples=150)
@given(st.lists(st.lists(VALUES, max_size=5) | VALUES, min_size=2, max_size=6))
def test_any_series_of_states_comes_back_exactly_on_resume(values):
    async def to(value, _):
        return {"value": value}

    graph = line(*(partial(to, value) for value in values[1:]), lambda _: None, state=Loose, journal=":memory:")
    run = graph.run({"value": values[0]}, budget=Budget(steps=len(values) - 1))
    assert json.dumps(graph.resume(run.id, budget=Budget(steps=9)).output) == json.dumps({"value": values[-1]})


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"start": None}, "It has no start"),
        ({"start": "frist"}, "start='frist' is not a node. Did you mean 'first'"),
        ({"fallback": "human"}, "fallback='human' is not a node"),
        ({"edges": {"first": "lsat", "last": END}}, "leads to 'lsat', which is not a node. Did you mean 'last'"),
        ({"edges": {"first": Branch(bool, ["last", "end"]), "last": END}}, "Did you mean 'END'"),
        ({"edges": {"first": "last", "lost": END}}, "(?s)leaves 'lost'.*'last' has no way out"),
        ({"edges": {"first": Branch(bool, []), "last": END}}, "'first' has no way out"),
        ({"edges": {"first": END, "last": END}}, "Nothing leads from the start to 'last'"),
        ({"edges": {"first": END, "last": END}, "fallback": "last"}, "Nothing leads from the start to 'last'"),
        ({"edges": {"first": Branch(bool, ["last", END]), "last": "last"}}, "No path leads from 'last' to END"),
        ({"edges": {"first": bool, "last": END}}, r"Branch\(function, targets\)"),
        ({"nodes": [lambda _: None]}, "as a dict, by name"),
        ({"nodes": [bump, bump]}, "Two nodes are named 'bump'"),
        ({"nodes": {END: bump}}, "'END' cannot name a node"),
        ({"nodes": {"first": lambda: None}}, "must take one argument"),
        ({"nodes": {"first": tool(lambda a, b: None, name="t")}}, "the state, or fields of it"),
        ({"nodes": {"first": Agent(ScriptedModel([]))}}, "which may run an agent"),
        ({"state": dict}, "a dataclass or a TypedDict"),
    ],
)
def test_a_mistake_is_reported_when_the_graph_is_built(changes, advice):
    sound = {"state": Work, "nodes": {"first": bump, "last": bump}, "edges": {"first": "last", "last": END}}
    with pytest.raises(ConfigError, match=advice):
        Graph(**sound | {"start": "first"} | changes)


def test_a_built_graph_cannot_be_changed():
    edges = {"bump": END}
    graph = Graph(Work, [bump], edges, start="bump")
    edges["bump"] = "bump"
    with pytest.raises(AttributeError):
        graph.start = "other"
    with pytest.raises(TypeError):
        graph.edges["bump"] = "bump"
    assert graph.run("x").path == ["bump"]


def test_mermaid_keeps_names_out_of_its_syntax():
    edges = {"end": Branch(bool, {"a|b": '退款 "快"', END: END}), '退款 "快"': END}
    graph = Graph(Work, dict.fromkeys(edges, bump), edges, start="end", fallback="end")
    assert graph.mermaid().split("\n    ") == [
        "flowchart TD",
        'first(["START"])',
        'n1["end"]',
        'n2["退款 #34;快#34;"]',
        'last(["END"])',
        "first --> n1",
        'n1 -.->|"a#124;b"| n2',
        "n1 -.-> last",
        "n2 --> last",
        'n1 -.->|"anything else"| n1',
    ]
