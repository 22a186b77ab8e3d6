import asyncio
from pathlib import Path

import pytest
from served import Process, serving, until
from terminal import cli

from tightrein import Agent, Budget, Register, RunFailed, ask, start, step, tool, workflow
from tightrein.testing import ScriptedModel, check, replay


@workflow
async def confirm(order: str) -> str:
    if order == "bad":
        raise ValueError("no such order")
    return f"{order}: {await ask('Ship it?')}"


@workflow(journal="other.db")
async def batch(orders: list[str]) -> list[bool]:
    return [await start(confirm, order, id=order[:2]) for order in orders]


def test_a_started_run_outlives_its_starter_in_the_same_journal_and_scope_and_keeps_its_first_input(monkeypatch):
    run = batch.run(["A1", "A2", "A1 again"], scope="shop")
    assert (run.output, run.children) == ([True, True, False], [])
    monkeypatch.setenv("TIGHTREIN_DB", "other.db")
    confirm.get("A1", scope="shop").pending[0].answer("yes")
    assert confirm.resume("A1", scope="shop").output == "A1: yes"
    assert confirm.get("A2", scope="shop").status == "waiting"


def test_its_failure_reaches_the_starter_and_a_dry_run_starts_nothing():
    with pytest.raises(RunFailed, match=r"'ba' failed.*no such order"):
        batch.run(["bad"])
    Path("cases.yaml").write_text("- {input: [bad], status: done, calls: start}")
    check(batch, "cases.yaml")


def test_a_started_run_spends_nothing_until_it_is_resumed_with_a_budget():
    @workflow
    async def thinker(text: str) -> str:
        return await step(Agent(ScriptedModel(lambda request: asked.append(request) or "Hm.")), text)

    @workflow(budget=Budget(tokens=100_000))
    async def starter(id: str) -> bool:
        return await start(thinker, "Think.", id=id)

    asked = []
    with pytest.raises(RunFailed, match="no tokens for its model call"):
        starter.run("t")
    assert not asked and thinker.resume("t", budget=Budget(tokens=100_000)).output == "Hm."


def test_a_replay_starts_nothing_and_a_run_cannot_start_itself():
    batch.run(["A1", "A1 again"], id="b")
    assert replay(batch, "b").diff == replay(batch, "b", live=True).diff == ""
    with pytest.raises(RunFailed, match="for itself"):
        batch.run(["A2"], id="A2")


@pytest.mark.parametrize("halt", ["time", "cancel", "drain"])
def test_what_halts_the_starter_interrupts_the_started_run_and_it_is_taken_up_later(halt):
    @tool(effect="read")
    async def look() -> None:
        looks.append(1)
        if halt == "cancel" and len(looks) == 1:
            await starter.acancel("s")
        await asyncio.sleep(30 * (len(looks) == 1))

    @workflow
    async def slow(_: str) -> None:
        await step(look)

    @workflow
    async def starter(_: str) -> bool:
        return await start(slow, "go", id="slow")

    looks = []
    if halt == "drain":
        with serving(starter, slow) as host:
            host.call(host.submit(starter._claim("go", "s", None, None, None, None)))
            until(lambda: looks)
    else:
        starter.run("go", id="s", budget=Budget(seconds=2 if halt == "time" else None))
    assert slow.get("slow").reason == "interrupted"
    again = starter.run("go") if halt == "cancel" else starter.resume("s", budget=Budget(seconds=60))
    assert (again.output, slow.get("slow").status) == (halt != "cancel", "done")


KILLED = """
import os, pathlib
from tightrein import ask, start, step, tool, workflow

@tool(effect="read")
def die() -> None:
    if not (mark := pathlib.Path("died")).exists():
        mark.touch()
        os.kill(os.getpid(), 9)

@workflow
async def confirm(order: str) -> str:
    await step(die)
    return await ask("Ship it?")

@workflow
async def app(order: str) -> bool:
    return await start(confirm, order, id=order)
"""


def test_killed_inside_the_started_run_a_resume_takes_it_up_as_its_own():
    Path("shop.py").write_text(KILLED)
    assert Process("run", "shop.py", "A1", "--id", "s", log=Path("log")).wait() == -9
    done = cli("resume", "s")
    assert done.stdout.strip() == "true" and "answer A1 VALUE" in done.stderr


def test_a_key_is_held_only_while_its_holder_is_at_work_and_it_has_no_value():
    @tool(effect="read")
    def hold() -> bool:
        return Register("jobs").hold("a")

    @workflow
    async def holder(stay: bool) -> bool:
        mine = await step(hold)
        if stay:
            held.set()
            await asyncio.Event().wait()
        return mine

    async def main():
        first = asyncio.create_task(holder.arun(True))
        await held.wait()
        assert (await holder.arun(False)).output is False
        first.cancel()
        await asyncio.wait([first])
        assert (await holder.arun(False)).output is True

    held = asyncio.Event()
    asyncio.run(main())
    Register("jobs").put({"a": "done"})
    assert holder.run(False).output is False
