import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from loopback import Raw, calls, says
from postgres import in_journal
from served import serving, until

from tightrein import Agent, Rate, RunNotFound, SessionBusy, ask, sleep, step, tool, workflow
from tightrein.flows import waits
from tightrein.service.host import QueueFull


def submit(host, runnable, input, id, session=None):
    return host.call(host.submit(runnable._claim(input, id, session, None, None, None)))


def status(runnable, id, wanted):
    return until(lambda: (run := runnable.get(id)).status == wanted and run)


def test_a_decision_from_any_process_queues_a_served_run_again(serve):
    paid = []

    @tool(effect="write")
    def refund(order: str) -> str:
        """Pay an order back."""
        paid.append(order)
        return "paid"

    agent = Agent(serve([calls("refund", order="A1"), says("Refunded.")]).model(), tools=[refund])
    with serving(agent) as host:
        run, made = submit(host, agent, "Refund A1", "t1")
        assert (run.status, made) == ("queued", True)
        status(agent, "t1", "waiting").pending[0].approve(by="lead")
        assert status(agent, "t1", "done").text == "Refunded."
        assert submit(host, agent, "Refund A1", "t1")[1] is False
    assert paid == ["A1"]


def test_a_worker_continues_a_due_timer_of_a_run_that_began_elsewhere(monkeypatch):
    monkeypatch.setattr(waits, "_LONGEST_IN_PROCESS", 0)

    @workflow
    async def reminder(name: str) -> str:
        await sleep(0.3 if name == "soon" else "3d")
        return f"Hello, {name}."

    assert [reminder.run(name, id=name).status for name in ("later", "soon")] == ["waiting", "waiting"]
    with serving(reminder):
        assert status(reminder, "soon", "done").output == "Hello, soon."
    later = reminder.get("later")
    assert (later.status, later._row.epoch, later._row.due) == ("waiting", 1, later.pending[0].until.timestamp())


def test_a_run_that_began_elsewhere_is_left_to_its_caller_once_it_is_decided():
    @workflow
    async def survey(_: str) -> str:
        return await ask("Why?")

    survey.run("go", id="theirs").pending[0].answer("Because.")
    with serving(survey) as host:
        submit(host, survey, "go", "ours")
        status(survey, "ours", "waiting").pending[0].answer("So.")
        assert status(survey, "ours", "done").output == "So."
    assert survey.get("theirs").status == "waiting"


def test_a_decision_that_comes_while_the_run_is_at_work_is_not_missed():
    decided = threading.Event()

    def hold() -> bool:
        return decided.wait(60)

    @workflow
    async def both(_: str) -> str:
        return (await asyncio.gather(ask("Why?"), step(hold)))[0]

    with serving(both) as host:
        submit(host, both, "go", "r")
        until(lambda: both.get("r").pending)[0].answer("Because.")
        decided.set()
        assert status(both, "r", "done").output == "Because."


def test_a_decision_on_a_child_queues_its_root():
    @workflow
    async def inner(_: str) -> str:
        return await ask("Why?")

    @workflow
    async def outer(text: str) -> str:
        return (await inner.arun(text)).output

    with serving(outer, inner) as host:
        submit(host, outer, "go", "r")
        status(outer, "r", "waiting").pending[0].answer("Because.")
        assert status(outer, "r", "done").output == "Because."


def test_queued_turns_keep_their_order_and_hold_no_slot_behind_one_that_waits():
    order, go = [], threading.Event()

    def note(text: str) -> None:
        go.wait(60)
        order.append(text)

    @workflow
    async def turn(text: str) -> str:
        await step(note, text)
        return await ask("Sure?") if text == "turn 0" else text

    with serving(turn, slots=2) as host:
        for number in range(6):
            submit(host, turn, f"turn {number}", f"t{number}", "chat")
        go.set()
        first = status(turn, "t0", "waiting")
        with pytest.raises(SessionBusy, match="'t0'"):
            submit(host, turn, "late", "late", "chat")
        submit(host, turn, "other", "other")
        status(turn, "other", "done")
        turn.cancel("t2")
        first.pending[0].answer("Yes.")
        status(turn, "t5", "done")
    assert order == ["turn 0", "other", "turn 1", "turn 3", "turn 4", "turn 5"]


def test_no_more_runs_are_at_work_than_there_are_slots():
    inside, most = [], []

    async def work(name: str) -> None:
        inside.append(name)
        most.append(len(inside))
        await asyncio.sleep(0.05)
        while max(most) < 3:
            await asyncio.sleep(0.01)
        inside.remove(name)

    @workflow
    async def job(name: str) -> None:
        await step(work, name)

    with serving(job, slots=3) as host:
        for number in range(12):
            submit(host, job, f"job {number}", f"j{number}")
        for number in range(12):
            status(job, f"j{number}", "done")
    assert (max(most), len(most)) == (3, 12)


def test_a_full_queue_stores_nothing_more_but_still_knows_its_own_tasks():
    @workflow
    async def job(name: str) -> str:
        return name

    with serving(job, slots=0, max_queue=2) as host:
        assert [submit(host, job, "go", id)[1] for id in "ab"] == [True, True]
        with pytest.raises(QueueFull, match="2 runs"):
            submit(host, job, "go", "c")
        assert submit(host, job, "go", "a")[1] is False
        with pytest.raises(RunNotFound):
            job.get("c")
        job.cancel("a")
        time.sleep(0.06)  # a full queue is counted again only this often
        assert submit(host, job, "go", "c")[1] is True


def test_a_failed_run_is_not_tried_again_unasked(serve):
    server = serve([Raw(400, {"error": {"message": "no"}}), says("Fine."), says("Again.")])
    agent = Agent(server.model())
    with serving(agent) as host:
        submit(host, agent, "Go.", "bad")
        failed = status(agent, "bad", "failed")
        submit(host, agent, "Go.", "good")
        assert status(agent, "good", "done").text == "Fine."
        assert agent.get("bad").status == "failed"
        assert host.store.database.write(lambda db: host.store.requeue(db, failed._row))
        assert status(agent, "bad", "done").text == "Again."


def test_a_drain_lets_a_write_finish_and_hands_the_run_back():
    begun, writes = threading.Event(), []

    @tool(effect="write", approve=False)
    def pay(order: str) -> str:
        begun.set()
        until(lambda: host.draining)
        time.sleep(0.2)
        writes.append(order)
        return "paid"

    @workflow
    async def job(_: str) -> list[str]:
        return [await step(pay, "A1"), await step(lambda: "told")]

    with serving(job) as host:
        submit(host, job, "go", "r")
        begun.wait(60)
    assert (job.get("r").status, writes) == ("queued", ["A1"])
    with serving(job):
        assert status(job, "r", "done").output == ["paid", "told"]
    assert writes == ["A1"]


def test_a_drain_hands_back_a_run_that_waits_to_start():
    @workflow(rate=Rate(starts="1/h"))
    async def job(name: str) -> str:
        return name

    job.run("go")  # the service's queue does not know of this start
    with serving(job) as host:
        submit(host, job, "go", "second")
        status(job, "second", "running")
    assert (job.get("second").status, job.get("second")._row.owner) == ("queued", None)


def test_tasks_that_wait_to_start_leave_the_slots_to_others(each_journal):
    @workflow(rate=Rate(starts="1/h"))
    async def rare(name: str) -> str:
        return name

    @workflow(rate=Rate(starts="2/s"))
    async def often(name: str) -> str:
        return name

    with serving(rare, often, slots=2) as host:
        for number in range(6):
            submit(host, rare, "go", f"rare {number}")
            submit(host, often, "go", f"often {number}")
        for number in range(6):
            status(often, f"often {number}", "done")
        assert [rare.get(f"rare {number}").status for number in range(6)] == ["done", *["queued"] * 5]


def test_a_script_and_the_service_share_a_session_in_order(each_journal):
    order, go = [], threading.Event()

    def note(text: str) -> None:
        order.append(text)
        go.wait(60)

    @workflow
    async def turn(text: str) -> None:
        await step(note, text)

    with serving(turn) as host, ThreadPoolExecutor() as scripts:
        scripts.submit(turn.run, "a", id="a", session="chat")
        until(lambda: order)
        submit(host, turn, "b", "b", "chat")
        last = scripts.submit(turn.run, "c", id="c", session="chat")
        until(lambda: in_journal("SELECT 1 FROM runs WHERE id = 'c'"))
        submit(host, turn, "d", "d", "chat")
        go.set()
        status(turn, "d", "done")
    assert (order, last.result().status) == ([*"abcd"], "done")


def test_a_second_job_for_a_run_that_is_at_work_takes_no_slot(postgres):
    go = threading.Event()

    @workflow
    async def job(name: str) -> None:
        if name == "long":
            await asyncio.gather(ask("Why?"), step(lambda: go.wait(60)))

    with serving(job, slots=2) as host:
        submit(host, job, "long", "long")
        until(lambda: job.get("long").pending)[0].answer("So.")
        submit(host, job, "short", "short")
        status(job, "short", "done")
        go.set()
        status(job, "long", "done")
