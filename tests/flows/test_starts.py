import asyncio
from pathlib import Path

import pytest

from tightrein import Register, RunFailed, ask, start, step, tool, workflow
from tightrein.testing import check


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
