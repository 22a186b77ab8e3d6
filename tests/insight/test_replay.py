import asyncio
import contextlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from loopback import Raw, calls
from PIL import Image
from postgres import in_journal
from terminal import cli

from tightrein import (
    END,
    Agent,
    Budget,
    Call,
    Cascade,
    ConfigError,
    Context,
    Fallback,
    Graph,
    Memory,
    Model,
    Price,
    RunFailed,
    ToolError,
    ask,
    each,
    hand_to,
    image,
    planner,
    sleep,
    step,
    team,
    tool,
    workflow,
)
from tightrein.errors import ContextOverflow, ProviderError
from tightrein.journal.schema import NAMES
from tightrein.testing import ScriptedModel, call, no_requests, replay

effects = []  # every tool that ran, and every request


@pytest.fixture(autouse=True)
def nothing_has_run():
    effects.clear()


@tool(effect="read")
def look(order: str, size: int = 1) -> str:
    effects.append("look")
    return " ".join(f"{order}-{len(effects)}-{n}" for n in range(size))


def unpaid(order):
    if f"pay {order}" in effects or order == "bad":
        raise ToolError("That cannot be paid.")


@tool(effect="write", require=unpaid)
def pay(order: str) -> str:
    effects.append(f"pay {order}")
    if order == "flaky":
        raise OSError("The line dropped.")
    return "paid"


def model(*lines, **options):
    """Gives the last line for ever. A line can be a function of the request."""
    left = list(lines)

    def answer(request):
        effects.append("request")
        line = left.pop(0) if len(left) > 1 else left[0]
        return line(request) if callable(line) else line

    return ScriptedModel(answer, **{"price": Price(1, 2), **options})


def looks(count, size=1):
    return [call("look", order=f"A{n}", size=size) for n in range(count)]


def journal():
    return str([sorted(map(repr, in_journal(f"SELECT * FROM {name}"))) for name in NAMES])


def same(target, *has, id="r", **options):
    """The journal must hold the words `has`, which show that the run took the path under test."""
    before = journal(), [*effects]
    assert [words for words in has if words not in before[0]] == []
    with no_requests():
        assert replay(target, id, **options).diff == ""
    assert (journal(), effects) == before


def test_approvals_rejections_refusals_and_unknowns_at_every_stage():
    orders = [call("pay", order=order) for order in ("A", "B", "bad", "flaky")]
    agent = Agent(model(orders, orders[1], call("nothing"), "Done."), tools=[pay])
    run = agent.run("Pay.", id="r")
    same(agent)
    run.pending[0].approve(), run.pending[1].reject("No."), run.pending[2].approve()
    run = agent.resume("r")
    same(agent)
    run.pending[0].resolve("It was paid.")
    assert agent.resume("r").status == "done"
    same(agent, "repeat_of")


@pytest.mark.parametrize(
    ("context", "has"),
    [(Context(keep=1), "masked"), (Context(keep=1, every=2), "compacted"), (Context(each_step=True), "masked")],
)
def test_sessions_with_masks_and_summaries(context, has):
    agent = Agent(
        model(*looks(6, 400), "One.", *looks(4, 400), "Two."),
        tools=[look],
        context=Context(**vars(context) | {"model": model('{"summary": "So far."}')}),
    )
    for id in "rst":
        agent.run(f"Turn {id}.", id=id, session="s")
    for id in "rst":
        same(agent, has, id=id)


def test_a_failed_turn_that_is_resumed_after_a_later_one():
    agent = Agent(model("One.", ProviderError("No."), "Three.", "Two.", "Four."))
    agent.run("1", id="q", session="s")
    with pytest.raises(RunFailed):
        agent.run("2", id="r", session="s")
    same(agent)
    agent.run("3", id="s", session="s"), agent.resume("r"), agent.run("4", id="t", session="s")
    for id in "qrst":
        same(agent, id=id)


def test_a_stopped_turn_whose_summary_a_later_one_replaced():
    context = Context(every=2, model=model('{"summary": "So far.", "preferences": []}'))
    agent = Agent(model(*looks(7, 50), "Stopped.", "Hello.", *looks(6, 50), "Done."), tools=[look], context=context)
    agent.run("Read.", id="r", session="s", budget=Budget(steps=8)), agent.run("Hi.", session="s")
    assert agent.resume("r", budget=Budget(steps=30)).output == "Done."
    same(agent, "compacted")


def test_memory_that_has_changed_since():
    notes = model('{"facts": [{"topic": "city", "text": "The city is Xian.", "kind": "conclusion"}]}')
    agent = Agent(model("Fine."), memory=Memory(model=notes))
    Memory().add("city", "The city is Chengdu.", scope="u")
    agent.run("Which city?", id="r", scope="u")
    same(agent, "recalled", "Xian", scope="u")
    assert "Chengdu" in replay(Agent(model("")), "r", scope="u").diff


def test_cached_results_and_answers():
    agent = Agent(
        model(*looks(1), "A.", *looks(1), "B."),
        tools=[tool(look, cache="1h")],
        cache="1h",
        finish=lambda run: run.text + "!",
    )
    for id, text in zip("qrs", "aba", strict=True):
        agent.run(text, id=id)
    for id in "qrs":
        same(agent, "tool cache", "answer cache", id=id)


def test_a_budget_that_cuts_results_and_ends_in_a_wrap_up_and_is_then_raised():
    agent = Agent(
        model(lambda request: looks(9, 1500)[len(request["messages"]) // 2 % 9] if "tools" in request else "So far."),
        tools=[look],
    )
    assert agent.run("Go.", id="r", budget=Budget(tokens=14_000)).reason == "tokens"
    same(agent, '"excerpt"', 'w","model"')
    assert agent.resume("r", budget=Budget(tokens=900_000, steps=7)).reason == "steps"
    same(agent)


def test_retries_overflows_and_cascades():
    busy = ProviderError("Busy.", transient=True, billed=True)
    cheap = model(busy, *looks(3, 300), ContextOverflow("Too long."), "Bad.", name="cheap")
    route = Cascade(cheap, model("Good.", name="dear"), check=lambda text: text != "Bad.")
    agent = Agent(route, tools=[look], context=Context(model=model('{"summary": "So far."}')))
    assert agent.run("Go.", id="r").text == "Good."
    same(agent, "Busy.", "Too long.")


def test_an_outage_that_this_run_or_another_found():
    def agent():
        down = model(ProviderError("Down.", status=503), name="first")
        return Agent(Fallback(down, model("Fine.", name="second")))

    first, fresh = agent(), agent()
    first.run("Go.", id="r"), first.run("Go.", id="s")
    for target in (first, fresh):
        same(target, "Down."), same(target, id="s")
    assert fresh.run("Go.").steps[0].errors == ("Down.",)


def test_parallel_children_that_race_for_a_budget():
    @tool(effect="read")
    async def slow(n: int) -> int:
        await asyncio.sleep((5 - n) * 0.02)
        return n

    worker = Agent(model(lambda r: "ok" if len(r["messages"]) > 2 else looks(1)[0]), name="worker", tools=[look])

    @workflow(budget=Budget(tokens=1_900))
    async def flow(_: str) -> list[str]:
        order = [await done for done in asyncio.as_completed([asyncio.create_task(step(slow, n)) for n in range(5)])]
        return [str(answer) for answer in await each(worker, [f"{order} {n}" for n in range(12)], limit=4)]

    assert flow.run("Go.", id="r").reason == "tokens"
    same(flow, "[4, 3, 2, 1, 0]")
    assert flow.resume("r", budget=Budget(tokens=900_000)).status == "done"
    same(flow)


def test_a_graph_with_questions_timers_deps_and_agents_inside_tools():
    @dataclass
    class State:
        order: str
        note: str = ""

    helper = Agent(model("Helped."), name="helper")

    @tool(effect="read")
    def consult(order: str, call: Call[str]) -> str:
        return helper.run(order + call.deps).text

    async def wait(state):
        await sleep(0.01)
        note = await step(consult, state.order) + await ask("Why?")
        await step(pay, state.order)
        await sleep("3d")
        return {"note": note}

    graph = Graph(State, [wait], {"wait": END}, start="wait")
    graph.run({"order": "A"}, id="r", deps="!").pending[0].answer("Because.")
    same(graph)
    graph.resume("r", deps="!").pending[0].approve()
    assert graph.resume("r", deps="!").pending[0].kind == "timer"
    same(graph, deps="!")


def test_a_rejected_plan():
    plan = '{"steps": [{"id": 1, "task": "Fly.", "needs": []}]}'
    flow = planner(model(plan), approve=True)
    flow.run("Travel.", id="r").pending[0].reject("Too dear.")
    assert flow.resume("r").status == "waiting"
    same(flow)
    assert "Too dear." in replay(flow, "r", live=True).run.children[1].input


@pytest.mark.parametrize("effect", [{}, {"effect": "read"}])
def test_a_budget_that_runs_out_inside_a_tool(effect):
    child = Agent(model(lambda request: looks(9, 200)[len(request["messages"]) // 2 % 9]), name="child", tools=[look])

    async def delegate() -> str:
        return (await child.arun("Go.")).text

    agent = Agent(model(call("delegate")), tools=[tool(delegate, **effect)], budget=Budget(tokens=9_000))
    assert agent.run("Go.", id="r").reason == "tokens"
    same(agent)


def test_a_team_in_a_session():
    second = Agent(model("Second here."), name="second")
    desk = team(Agent(model(call("hand_to_second", note="Yours.")), name="first", tools=[hand_to(second)]), second)
    desk.run("Hello.", id="r", session="s"), desk.run("Again.", id="s", session="s"), desk.run("Alone.", id="t")
    for id in "rst":
        same(desk, id=id)


@tool(effect="read")
async def hang() -> str:
    effects.append("hang")
    await asyncio.sleep(60 if effects.count("hang") == 1 else 0)
    return "late"


@pytest.mark.parametrize("how", ["time", "cancelled", "interrupted", "crash", "timeout"])
def test_a_run_that_is_cut_short(how):
    child = Agent(model(call("hang"), "Done."), name="child", tools=[hang])

    @workflow(budget=Budget(seconds=0.5 if how == "time" else 60))
    async def flow(_: str) -> str:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(step(child, "Go."), 0.5 if how == "timeout" else None)
        return await step(look, "A")

    async def record():
        task = asyncio.create_task(flow.arun("Go.", id="r"))
        while "hang" not in effects and not task.done():
            await asyncio.sleep(0.01)
        if how == "cancelled":
            await flow.acancel("r")
        elif how in ("interrupted", "crash"):
            task.cancel()
        await asyncio.wait([task])

    asyncio.run(record())
    if how == "crash":  # which leaves no last entry
        in_journal("""DELETE FROM entries WHERE body LIKE '{"kind":"ended"%'""")
        in_journal("UPDATE runs SET status = 'running'")
    same(flow)
    assert flow.resume("r", budget=Budget(seconds=60)).status == ("cancelled" if how == "cancelled" else "done")
    same(flow)


def test_a_streamed_run_with_images_needs_no_server(serve):
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    picture = image(png.getvalue())

    @tool(effect="read")
    def photo() -> object:
        return picture

    server = serve([Raw(429), calls("photo"), "A square.", "Still."])
    agent = Agent(server.model(), tools=[photo])
    list(agent.stream(["What is it?", picture], id="r", session="s"))
    agent.run("And now?", id="s", session="s")
    same(agent, '"streamed":true'), same(agent, id="s")
    assert len(server.requests) == 4


def test_a_window_that_only_loading_the_model_told():
    loaded = model(*looks(1, 1000), "Done.", window=None)
    loaded.transport.window = 4_000
    Agent(loaded, tools=[look]).run("Go.", id="r")
    same(Agent(model("", window=None), tools=[look]), '"excerpt"')


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"instructions": "Be brief.\nBe rude."}, ["request", "step 1", "\n-Be kind.", "\n+Be rude."]),
        ({"model": model("", temperature=0.5)}, ["+temperature: 0.5"]),
        ({"model": model("", max_tokens=77)}, ["+output cap: 77"]),
        ({"model": Model("local:nothing/here")}, ["+model: local:nothing/here"]),
        ({"tools": [tool(look, description="New."), pay]}, ["+tools.function.description: New."]),
        ({"tools": [look, tool(pay, approve=False)]}, ["step 2.1", "-waits"]),
        ({"budget": Budget(steps=2)}, ["step 2w"]),
        ({"finish": lambda run: "Bye."}, ["-Done.", "+Bye."]),
        ({"validate": lambda text: False}, ["-ends as done", "+asks scripted"]),
    ],
)
def test_a_change_to_an_agent_is_shown(change, shown):
    made = {"model": model(*looks(1), call("pay", order="A"), "Done."), "tools": [look, pay]}
    agent = Agent(**made, instructions="Be brief.\nBe kind.")
    agent.run("Go.", id="r").pending[0].approve()
    agent.resume("r")
    effects.clear()
    diff = replay(Agent(**made | {"instructions": agent.instructions} | change), "r").diff
    assert ([words for words in shown if words not in diff], effects) == ([], []), diff


@pytest.mark.parametrize(
    ("orders", "task", "shown"),
    [
        ("AC", "Go.", ['-look({"order":"B"', '+look({"order":"C"']),
        ("A", "Go.", ['-look({"order":"B"', "+ends as done"]),
        ("ABC", "Go.", ["-runs agent", '+look({"order":"C"']),
        ("AB", "Stop.", ["-Go.", "+Stop."]),
        ("AB", "", ["-runs agent", "+ends as done"]),
    ],
)
def test_a_change_to_a_workflow_is_shown(orders, task, shown):
    def made(orders, task):
        @workflow
        async def flow(_: str) -> None:
            for order in orders:
                await step(look, order)
            if task:
                await step(Agent(model("Fine.")), task)

        return flow

    made("AB", "Go.").run("Go.", id="r")
    diff = replay(made(orders, task), "r").diff
    assert [words for words in shown if words not in diff] == [], diff


def test_live_asks_the_model_under_a_budget_and_runs_no_tool():
    tools = [look, tool(pay, approve=False)]
    Agent(model(*looks(1), call("pay", order="A"), "Paid."), tools=tools).run("Go.", id="r")
    before, now = journal(), model(*looks(1), call("pay", order="B"), "Not paid.")
    effects.clear()
    found = replay(Agent(now, tools=tools), "r", live=True)
    assert (found.missing, effects, journal()) == (('pay({"order":"B"})',), ["request"] * 3, before)
    assert now.requests[1]["messages"][-1]["content"] == "A0-2-0"
    assert '+pay({"order":"B"})' in found.diff
    assert found.cost == found.run.cost != 0
    assert replay(Agent(now, tools=tools), "r", live=True, budget=Budget(tokens=10)).run.reason == "tokens"


def test_mistakes_are_named():
    boss = Agent(model(call("agent", input="Go."), "Done."), name="boss", tools=[child := Agent(model("Fine."))])
    id = boss.run("Go.", id="r").children[0].id
    same(boss)
    for words, arguments in {"is a child": (child, id), "of 'boss'": (child, "r")}.items():
        with pytest.raises(ConfigError, match=words):
            replay(*arguments)


def test_the_command(serve):
    server = serve(["Hello.", "Hi \x1b[2J[red]."])
    served = f"Model('m', base_url='{server.url}', price=Price(1, 1))"
    source = f"from tightrein import *\napp = Agent({served}, instructions='%s')"
    Path("app.py").write_text(source % "Be kind.")
    Path("new.py").write_text(source % "Be rude.")
    assert cli("replay", "app.py", "r").returncode == 1
    assert not os.path.exists(".tightrein")
    cli("run", "app.py", "Hi.", "--id", "r")
    done = cli("replay", "app.py", "r", "--json")
    assert (done.returncode, json.loads(done.stdout)["same"]) == (0, True)
    done = cli("replay", "new.py", "r")
    assert (done.returncode, "+messages.content: Be rude." in done.stdout, len(server.requests)) == (1, True, 1)
    done = cli("replay", "new.py", "r", "--live", "--budget", "0.1")
    assert (done.returncode, "+Hi \\x1b[2J[red]." in done.stdout, "It cost $0.0" in done.stdout) == (1, True, True)
