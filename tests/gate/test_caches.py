import asyncio
import contextlib
import functools
import io
import os
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import PIL.Image
import pytest
from postgres import in_journal as sql

from tightrein import Agent, Block, Budget, Call, ConfigError, Price, ProviderError, RunFailed, ToolError, image, tool
from tightrein.journal.cache import Slot
from tightrein.testing import ScriptedModel, call
from tightrein.tools.mcp import McpServer

MCP_SERVER = Path(__file__).parents[1] / "tools" / "test_mcp_server.py"


def note(line="ran"):
    with open("ledger", "a") as file:
        print(line, file=file)
    return len(noted())


def noted():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def age(seconds):
    sql(f"UPDATE cache SET made = made - {seconds}, expires = expires - {seconds}")


def scripted(tools, *script):
    return Agent(ScriptedModel([*script, "Done."]), tools=tools)


def results(run):
    return [each.result for step in run.steps for each in step.calls]


def ask(declared, scope=None, **arguments):
    """The result of one call, in a run of its own."""
    return results(scripted([declared], call(declared.name, **arguments)).run("Go.", scope=scope))[0]


def cached(function, **options):
    return tool(function, **{"name": "look", "effect": "read", "cache": "1h", **options})


def hits(run):
    return [(saving.step, saving.measure) for saving in run.savings if saving.measure.endswith(" cache")]


def png(colour):
    data = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), colour).save(data, "PNG")
    return image(data.getvalue())


@tool(effect="read", cache="1h")
def track(parcel: str = "P1", limit: int = 3) -> str:
    return f"scan {note()}"


@pytest.fixture
def waiting(monkeypatch):
    """By run, the run that it last found making what it wants."""
    runs, claim = {}, Slot.claim

    def watched(slot, *arguments):
        if maker := claim(slot, *arguments):
            runs[slot.lease.key] = maker.run
        return maker

    monkeypatch.setattr(Slot, "claim", watched)
    return runs


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_hit_is_a_whole_result_in_its_own_run():
    assert ask(track) == "scan 1"
    agent = scripted([track], call("track", limit="3"))
    run = agent.run("Go.")
    sql("DELETE FROM cache")
    for seen in (run, agent.get(run.id)):
        (made,) = seen.steps[0].calls
        assert (made.status, made.arguments, made.result) == ("ok", {"parcel": "P1", "limit": 3}, "scan 1")
        assert hits(seen) == [("1.1", "tool cache")]
    assert "scan 1" in agent.model.requests[1]["messages"][-1]["content"]


def test_other_arguments_scopes_and_names_miss():
    first = [ask(track), ask(track, parcel="P2"), ask(track, "li"), ask(track, "wang"), ask(tool(track, name="other"))]
    assert first == [f"scan {n}" for n in range(1, 6)]
    assert (ask(track, "li"), ask(track)) == ("scan 3", "scan 1")


def test_a_result_lasts_for_the_shorter_of_its_lifetime_then_and_now():
    ask(track)
    age(1800)
    assert (ask(track), ask(tool(track, cache="20m"))) == ("scan 1", "scan 2")
    age(1300)
    assert ask(track) == "scan 3"
    age(3700)
    ask(track, parcel="P2")
    assert sql("SELECT count(*) FROM cache") == [(1,)]


@pytest.mark.parametrize("options", [{}, {"effect": "write"}, {"effect": "idempotent"}])
def test_only_a_read_can_be_cached(options):
    with pytest.raises(ConfigError, match="only a read can be cached"):
        tool(note, cache="1h", **options)


def test_a_wrong_lifetime_names_the_tool():
    with pytest.raises(ConfigError, match="'look', cache=True is not a length of time"):
        cached(note, cache=True)


def region_of(region):
    return f"{region} {note()}"


@dataclass
class Shop:
    region: str

    def look(self):
        return region_of(self.region)

    __call__ = look


def in_module(region, source):
    module = {"__name__": "shop", "region_of": region_of, "REGION": region, "SHOP": Shop(region), "ALL": {1: [region]}}
    exec(source, module)
    return module["look"]


def local_class(region):
    class Local:
        where = region

        def look(self):
            return region_of(self.where)

    return Local().look


@pytest.mark.parametrize(
    "make",
    [
        lambda region: lambda: region_of(region),
        lambda region: functools.partial(region_of, region),
        lambda region: functools.update_wrapper(functools.partial(region_of, region=region), region_of),
        lambda region: functools.partial(tool(region_of), region=region),
        lambda region: functools.cache(lambda: region_of(region)),
        lambda region: Shop(region).look,
        Shop,
        local_class,
        lambda region: in_module("", f"def look(): return region_of({region!r})"),
        lambda region: in_module(region, "def look(): return region_of(REGION)"),
        lambda region: in_module(region, "def look(): return region_of(SHOP.region)"),
        lambda region: in_module(region, "def look(): return inner()\ndef inner(): return region_of(ALL[1][0])"),
    ],
)
def test_results_are_shared_only_by_the_same_code_over_the_same_values(make):
    assert [ask(cached(make(region))) for region in ("eu", "us", "eu")] == ["eu 1", "us 2", "eu 1"]


def test_a_changed_check_misses():
    assert [ask(tool(track, check=check)) for check in (str.upper, str.title, str.upper)] == [
        "SCAN 1",
        "Scan 2",
        "SCAN 1",
    ]


def test_state_that_a_tool_changes_does_not_make_it_another_tool():
    seen = []
    look = cached(lambda: seen.append(1) or len(seen))
    assert (ask(look), ask(look)) == ("1", "1")


def test_an_object_that_cannot_be_compared_shares_nothing_until_it_names_itself(caplog):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        shop = Shop("eu")
        shop.db = db
        look = cached(shop.look)
        assert [ask(look), ask(look), ask(cached(shop.look))] == ["eu 1", "eu 1", "eu 2"]
        assert "cache_identity" in caplog.text
        shop.cache_identity = "the shop in Europe"
        assert [ask(cached(shop.look)), ask(cached(shop.look))] == ["eu 3", "eu 3"]


def test_mcp_tools_share_results_by_server_and_by_the_servers_name_for_them():
    def through(name, region):
        with McpServer.stdio(sys.executable, [MCP_SERVER], allow=[name], env={"REGION": region}) as server:
            return ask(cached(server[name], approve=False))

    first, other, again = through("env", "eu"), through("env", "us"), through("env", "eu")
    assert first == again != other and through("a_b", "eu") == "a_b"
    assert Path("calls").read_text().split() == ["env", "env", "a_b"]


def test_a_tool_that_takes_call_is_cached_only_in_a_scope(caplog):
    @cached
    def mine(call: Call) -> int:
        return note()

    assert [ask(mine), ask(mine), ask(mine, "li"), ask(mine, "li")] == ["1", "2", "3", "3"]
    assert "Pass scope=" in caplog.text


@pytest.mark.parametrize(
    ("error", "options"), [(ToolError, {}), (ValueError, {}), (ValueError, {"fallback": lambda: "a guess"})]
)
def test_errors_and_fallbacks_are_not_cached(error, options):
    def flaky():
        if note() == 1:
            raise error("down")
        return "up"

    look = cached(flaky, **options)
    assert ask(look) != "up" and ask(look) == ask(look) == "up" and len(noted()) == 2


def test_a_hit_still_passes_require_and_approve_and_still_ends_the_run():
    ask(track)
    assert "not run" in ask(tool(track, require=lambda: False))
    agent = scripted([tool(track, approve=True, ends="done")], call("track"))
    run = agent.run("Go.")
    run.pending[0].approve(by="lead")
    run = agent.resume(run.id)
    assert (run.text, hits(run)) == ("scan 1", [("1.1", "tool cache")])


def test_hits_count_as_a_loop_however_their_arguments_are_spelled():
    ask(track)
    spellings = [{}, {"limit": 3}, {"limit": "3"}, {"parcel": "P1"}, {"parcel": "P1", "limit": 3}]
    run = scripted([track], *(call("track", **arguments) for arguments in spellings)).run("Go.")
    assert (run.reason, len(noted())) == ("loop", 1)


def test_a_hit_brings_its_images():
    look = cached(lambda: [f"scan {note()}", png("red")])
    agents = [scripted([look], call("look")) for _ in range(2)]
    assert [hits(agent.run("Go.")) for agent in agents] == [[], [("1.1", "tool cache")]]
    first, second = (agent.model.requests[1]["messages"][-1] for agent in agents)
    assert first == second and "image/png" in str(second)


@pytest.mark.parametrize("options", [{}, {"effect": "idempotent"}, {"effect": "write", "approve": False}])
def test_a_read_after_a_write_runs_again_and_refreshes_the_cache(options):
    tools = [track, tool(lambda: "ok", name="reroute", **options)]
    run = scripted(tools, [call("track"), call("reroute"), call("track")]).run("Go.")
    assert (results(run), ask(track)) == (["scan 1", "ok", "scan 2"], "scan 2")


def test_a_write_is_remembered_across_a_resume():
    tools = [track, tool(lambda: "ok", name="reroute", effect="write")]
    agent = scripted(tools, call("track"), call("reroute"), ProviderError("Down."), call("track"))
    agent.run("Go.", id="r").pending[0].approve(by="lead")
    with pytest.raises(RunFailed):
        agent.resume("r")
    assert results(agent.resume("r")) == ["scan 1", "ok", "scan 2"]


def test_a_write_is_remembered_in_later_turns_of_its_session_alone():
    tools = [track, tool(lambda: "ok", name="reroute")]
    scripted(tools, call("track"), call("reroute")).run("Go.", session="mine")
    turns = [results(scripted(tools, call("track")).run("Go.", session=name)) for name in ("other", "mine")]
    assert turns == [["scan 1"], ["scan 2"]]


def test_the_least_recently_used_results_go_when_the_cache_is_full(monkeypatch):
    monkeypatch.setenv("TIGHTREIN_CACHE_MB", "0.05")

    @cached
    def page(n: int, size: int = 10_000) -> str:
        note(n)
        return "x" * size

    for n in [1, 2, 3, 4, 1, 5, 1, 3, 4, 5, 2]:
        ask(page, n=n)
        assert sql("SELECT sum(length(value)) FROM cache")[0][0] <= 50_000
    for n, size in [(9, 60_000), (9, 60_000), (2, 10_000)]:
        ask(page, n=n, size=size)
    assert "".join(noted()) == "12345299"


def test_the_size_setting_switches_the_cache_off_and_is_checked(monkeypatch):
    ask(track)
    monkeypatch.setenv("TIGHTREIN_CACHE_MB", "0")
    assert ask(track) == "scan 2"
    monkeypatch.setenv("TIGHTREIN_CACHE_MB", "lots")
    with pytest.raises(RunFailed, match="TIGHTREIN_CACHE_MB='lots'"):
        ask(track)


@tool(effect="read", cache="1h")
async def slow() -> int:
    """Its nth call lasts until the file "go n" is there, and fails if that is a folder."""
    go = Path(f"go {(n := note())}")
    await until(go.exists)
    if go.is_dir():
        raise ValueError("down")
    return n


def start(id, **options):
    return asyncio.create_task(scripted([slow], call("slow")).arun("Go.", id=id, **options))


def test_identical_calls_in_one_reply_make_one_call():
    assert results(scripted([track], [call("track")] * 3).run("Go.")) == ["scan 1"] * 3


def test_concurrent_misses_make_one_call(waiting):
    async def main():
        runs = [start(str(n)) for n in range(10)]
        await until(lambda: len(waiting) == 9)
        Path("go 1").touch()
        return [results(await run) for run in runs]

    assert asyncio.run(main()) == [["1"]] * 10 and len(noted()) == 1


@pytest.mark.parametrize("fate", ["fails", "cancelled", "interrupted"])
def test_one_waiter_takes_over_from_a_maker_that_comes_to_nothing(waiting, fate):
    async def main():
        maker = start("maker")
        await until(noted)
        others = [start("a"), start("b")]
        await until(lambda: len(waiting) == 2)
        Path("go 2").touch()
        if fate == "fails":
            Path("go 1").mkdir()
        elif fate == "cancelled":
            await scripted([]).acancel("maker")
        else:
            maker.cancel()
        await asyncio.wait([maker])
        return [results(await run) for run in others]

    assert asyncio.run(main()) == [["2"], ["2"]]


def test_waiters_do_not_queue_for_ever_behind_makers_that_fail(waiting):
    def behind_the_maker():
        return [*waiting.values()].count(sql("SELECT run FROM cache_makers")[0][0])

    async def main():
        runs = [start(str(n)) for n in range(6)]
        for n in (1, 2):
            await until(lambda n=n: len(noted()) == n and behind_the_maker() == 6 - n)
            Path(f"go {n}").mkdir()
        await until(lambda: len(noted()) == 6)  # the last four run side by side
        for n in range(3, 7):
            Path(f"go {n}").touch()
        return sorted([(await run).steps[0].calls[0].status for run in runs])

    assert asyncio.run(main()) == ["failed"] * 2 + ["ok"] * 4


def test_a_waiter_obeys_its_own_cancel_and_clock(waiting):
    async def main():
        maker = start("maker")
        await until(noted)
        cancelled = start("cancelled")
        await until(lambda: waiting)
        await scripted([]).acancel("cancelled")
        runs = [await cancelled, await start("hurried", budget=Budget(seconds=0.3))]
        Path("go 1").touch()
        return [(run.status, run.reason) for run in [*runs, await maker]]

    assert asyncio.run(main()) == [("cancelled", "cancelled"), ("stopped", "time"), ("done", None)]
    assert len(noted()) == 1


PROGRAM = """
import os, threading, time
from pathlib import Path
from tightrein import Agent, tool
from tightrein.journal.cache import Slot
from tightrein.testing import ScriptedModel, call

class Carrier:
    def __init__(self):
        self.regions, self.lock, self.ledger = {"eu", "us", "cn", "br"}, threading.Lock(), Path("ledger")

    @tool(effect="read", cache="1h")
    def track(self, parcel: str) -> int:
        with self.lock, self.ledger.open("a") as file:
            print(os.getpid(), file=file)
        while parcel in {"P1", "P2", "P3"} and not os.path.exists("go"):
            time.sleep(0.01)
        return os.getpid()

def watched(*arguments, claim=Slot.claim):
    if maker := claim(*arguments):
        Path(f"waiting {os.getpid()}").touch()
    return maker

Slot.claim = watched
run = Agent(ScriptedModel([call("track", parcel="P1"), "Done."]), tools=[Carrier().track]).run("Go.")
print(run.steps[0].calls[0].result)
"""


@pytest.mark.parametrize("killed", [False, True])
def test_processes_make_one_call_and_take_over_from_one_that_is_killed(killed):
    def launch(seed):
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        child = stack.enter_context(subprocess.Popen([sys.executable, "p.py"], env=env, stdout=subprocess.PIPE))
        stack.callback(child.kill)
        return child

    Path("p.py").write_text(PROGRAM)
    with contextlib.ExitStack() as stack:
        maker = launch(1)
        asyncio.run(until(noted))
        others = [launch(2), launch(3)]
        asyncio.run(until(lambda: len([*Path().glob("waiting *")]) == 2))
        if killed:
            maker.kill()
            maker.wait()
        Path("go").touch()
        got = {child.communicate(timeout=60)[0].decode().strip() for child in others}
    assert got == {noted()[-1]} and len(noted()) == 1 + killed


def answering(*script, **options):
    """Each reply that the script does not give is a new answer."""
    lines = iter(script)
    model = ScriptedModel(lambda _: next(lines, None) or f"answer {note()}", price=Price(1, 2))
    return Agent(model, **{"cache": "1h", **options})


def test_an_identical_task_is_answered_with_no_request_and_records_what_it_saved():
    first = answering(call("track"), tools=[track]).run("Where?")
    agent = answering(tools=[track])
    again = agent.run("Where?")
    assert (again.status, again.text, again.cost, agent.model.requests) == ("done", first.text, 0, [])
    (saving,) = agent.get(again.id).savings
    assert (saving.measure, saving.tokens, saving.cost) == ("answer cache", first.usage.total_tokens, first.cost)
    assert first.cost > 0
    age(3700)
    assert agent.run("Where?").text != first.text


def test_a_typed_answer_comes_back_typed():
    @dataclass
    class Quote:
        price: Decimal

    agent = answering('{"price": "1.10"}', output=Quote)
    assert [agent.run("How much?").output for _ in range(2)] == [Quote(Decimal("1.10"))] * 2
    assert len(agent.model.requests) == 1


def test_another_input_image_scope_or_agent_is_another_task():
    def answers():
        agent = answering()
        runs = [agent.run("a"), agent.run("b"), agent.run(["a", png("red")]), agent.run(["a", png("blue")])]
        runs += [agent.run("a", scope="li"), agent.run("a", scope="wang")]
        runs += [answering(**other).run("a") for other in ({"name": "b"}, {"instructions": "b"}, {"tools": [track]})]
        return [run.text for run in runs]

    assert answers() == answers() == [f"answer {n}" for n in range(1, 10)]


@pytest.mark.parametrize("options", [{"session": "chat"}, {"deps": {"user": "li"}}, {"deps": {}, "scope": "li"}])
def test_a_session_or_deps_neither_stores_nor_uses_an_answer(options):
    agent = answering()
    texts = [agent.run("a", **options).text, agent.run("a").text, agent.run("a", **options).text]
    assert texts == ["answer 1", "answer 2", "answer 3"]


def test_a_resumed_run_gives_its_own_answer():
    agent = answering(call("track"), ProviderError("Down."), tools=[track])
    with pytest.raises(RunFailed):
        agent.run("a", id="r")
    assert (agent.run("a").text, agent.resume("r").text) == ("answer 2", "answer 3")


@pytest.mark.parametrize(
    "look",
    [
        tool(lambda: 1, name="look"),
        tool(lambda: 1, name="look", effect="write", approve=False),
        tool(lambda: 1 / 0, name="look", effect="read"),
        tool(lambda: 1 / 0, name="look", effect="read", fallback=lambda: "a guess"),
        tool(lambda: 1, name="look", effect="read", ends="handed_off"),
        tool(lambda: 1, name="other", effect="read"),
    ],
)
def test_only_a_done_run_of_successful_reads_is_stored(look):
    answering(call("look"), tools=[look]).run("a")
    assert hits(answering(tools=[look]).run("a")) == []


def test_guards_and_finish_apply_to_a_cached_answer():
    def block(text):
        raise Block("No.")

    answering(finish=lambda run: f"{run.text}!").run("a")
    assert answering(finish=lambda run: f"{run.text}?").run("a").text == "answer 1?"
    for guards in ("input_guards", "output_guards"):
        assert answering(**{guards: [block]}).run("a").text == "No."


def test_concurrent_identical_tasks_are_worked_once_and_a_waiter_obeys_its_clock(waiting):
    agent = answering(call("slow"), tools=[slow])

    async def main():
        runs = [asyncio.create_task(agent.arun("a")) for _ in range(5)]
        await until(lambda: len(waiting) == 4)
        hurried = await agent.arun("a", budget=Budget(seconds=0.3))
        Path("go 1").touch()
        return (hurried.status, hurried.reason), {(await run).text for run in runs}

    assert asyncio.run(main()) == (("stopped", "time"), {"answer 2"})
    assert len(agent.model.requests) == 2
