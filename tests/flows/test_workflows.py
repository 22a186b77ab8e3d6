import asyncio
import contextlib
import contextvars
import gc
import os
import subprocess
import sys
import threading
import uuid
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from postgres import in_journal
from pydantic import BaseModel, Field, SecretStr

from tightrein import (
    Agent,
    Budget,
    Call,
    ConfigError,
    Diverged,
    Run,
    RunFailed,
    SessionBusy,
    StepFailed,
    StepRefused,
    ToolError,
    ask,
    events,
    sleep,
    step,
    this_call,
    tool,
    workflow,
)
from tightrein.journal.store import open_store
from tightrein.testing import ScriptedModel


class Order(BaseModel):
    id: str
    amount: Decimal
    day: date


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(effect="write", approve=lambda amount: amount >= 200)
    def refund(order_id: str, amount: Decimal) -> str:
        """Pay an order back."""
        paid.append((order_id, amount))
        return f"paid {order_id}"

    return refund


def test_a_resume_reruns_the_body_but_no_step_and_sees_the_same_types(refund, paid):
    seen = []

    def look_up(id) -> Order:
        paid.append("looked up")
        return Order(id=id, amount=Decimal("250.10"), day=date(2027, 1, 2))

    @workflow
    async def flow(id: str, call: Call) -> Order:
        seen.append((order := await step(look_up, id), await step(lambda: (1, 2)), call.scope))
        await step(refund, order.id, amount=order.amount)
        return order

    run = flow.run("A1", id="t", scope="ann")
    assert (run.status, run.pending[0].arguments) == ("waiting", {"order_id": "A1", "amount": "250.10"})
    run.pending[0].approve()
    run = flow.resume("t", scope="ann")
    assert seen == [(run.output, [1, 2], "ann")] * 2 and paid == ["looked up", ("A1", Decimal("250.10"))]
    assert [(call.tool, call.status) for call in run.calls] == [("look_up", "ok"), ("<lambda>", "ok"), ("refund", "ok")]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_parked_step_lets_its_siblings_finish(refund, paid, grouped):
    async def slowly(id, amount):
        await step(asyncio.sleep, 0.05)
        return await step(refund, id, amount)

    @workflow
    async def flow(_):
        branches = [step(refund, "A", 500), slowly("B", 1), slowly("C", 300)]
        if not grouped:
            return await asyncio.gather(*branches, return_exceptions=True)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(branch) for branch in branches]
        return [task.result() for task in tasks]

    run = flow.run(None)
    assert paid == [("B", 1)] and len(run.pending) == 2
    for pending in run.pending:
        pending.approve()
    assert flow.resume(run.id).output == ["paid A", "paid B", "paid C"] and len(paid) == 3


def test_identical_steps_of_two_branches_keep_their_own_results(refund):
    async def branch(name, seconds):
        await step(asyncio.sleep, seconds)
        return await step(refund, f"{name} {await step(uuid.uuid4)}", 200)

    @workflow
    async def flow(_):
        return await asyncio.gather(branch("slow", 0.05), branch("fast", 0))

    run = flow.run("go")
    asked = sorted(f"paid {pending.arguments['order_id']}" for pending in run.pending)
    for pending in run.pending:
        pending.approve()
    assert sorted(flow.resume(run.id).output) == asked


def test_a_write_with_other_arguments_after_a_resume_diverges(refund, paid):
    amounts = iter([1, 2])

    @workflow
    async def flow(_):
        await step(refund, "A", next(amounts))
        return await ask("Happy?", bool)

    run = flow.run("go")
    with pytest.raises(Diverged, match=r'refund\(\{"order_id":"A","amount":"1"\}\)'):
        flow.resume(run.id)
    assert paid == [("A", 1)]


def test_a_write_cannot_be_called_directly(refund, paid):
    @workflow
    async def flow(_):
        return refund("A", 1)

    with pytest.raises(RunFailed, match=r"await step\(refund"):
        flow.run("go")
    assert paid == []


def test_a_failure_that_was_caught_stands_and_one_that_ended_the_run_is_tried_again():
    calls = []

    @tool(effect="read")
    def fetch(name: str) -> str:
        """Fails the first time."""
        calls.append(name)
        if calls.count(name) == 1:
            raise ToolError("not yet")
        return name

    @workflow
    async def flow(_):
        try:
            first = await step(fetch, "a")
        except StepFailed as failure:
            first = str(failure)
        return [first, await step(fetch, "b")]

    with pytest.raises(RunFailed, match="not yet"):
        flow.run("go", id="t")
    assert flow.resume("t").output == ["not yet", "b"] and calls == ["a", "b", "b"]


def test_a_question_takes_only_an_answer_of_its_kind_and_a_timer_waits():
    @workflow
    async def flow(_):
        count = await ask("How many?", int)
        await sleep(0.01)
        await sleep("1d")
        return count

    run = flow.run("go")
    assert run.text == "How many?"
    with pytest.raises(ConfigError, match="integer"):
        run.pending[0].answer("many")
    run.pending[0].answer("3")
    first, second = flow.resume(run.id).pending, flow.resume(run.id).pending
    assert first[0].kind == "timer" and first[0].until == second[0].until


def flow_of(body):
    async def flow(_):
        return await body()

    return workflow(flow)


def approve_all(flow, run):
    for pending in run.pending:
        pending.approve()
    return flow.resume(run.id)


nap = tool(asyncio.sleep, effect="read", name="nap")


def test_branches_that_join_and_go_on_keep_their_own_results(refund):
    async def branch(name, seconds):
        await asyncio.gather(step(nap, seconds), step(nap, 0.001))
        return await step(refund, f"{name} {await step(uuid.uuid4)}", 200)

    flow = flow_of(lambda: asyncio.gather(branch("slow", 0.1), branch("fast", 0)))
    run = flow.run("go")
    asked = sorted(f"paid {pending.arguments['order_id']}" for pending in run.pending)
    assert sorted(approve_all(flow, run).output) == asked


def test_a_branch_that_a_caught_failure_cancelled_gets_as_far_on_a_resume_and_no_further(refund, paid):
    began = asyncio.Event()

    @tool(effect="write", approve=False)
    async def slow() -> None:
        began.set()
        await asyncio.sleep(0.1)

    async def fail():
        await began.wait()
        raise ToolError("no")

    async def branch():
        await asyncio.gather(asyncio.gather(asyncio.gather(step(refund, "before", 1))))
        await step(slow)
        await step(refund, "after", 1)

    async def body():
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(step(fail))
                group.create_task(branch())
        await ask("Go on?")
        return await step(refund, "amends", 1)

    flow = flow_of(body)
    flow.run("go", id="t").pending[0].answer("yes")
    assert flow.resume("t").output == "paid amends" and paid == [("before", 1), ("amends", 1)]


def test_the_loser_of_a_race_loses_again_on_a_resume():
    async def late() -> str:
        await asyncio.sleep(0.1)
        return "late"

    async def body():
        tasks = [asyncio.create_task(step(late)), asyncio.create_task(step(str, "early"))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winner = next(task for task in tasks if task.done())
        for task in tasks:
            task.cancel()
        await ask("Go on?")
        return winner.result()

    flow = flow_of(body)
    flow.run("go", id="t").pending[0].answer("yes")
    assert flow.resume("t").output == "early"


def test_a_refusal_by_require_stands_if_it_was_caught_and_is_asked_again_if_not(paid):
    stock = []
    ship = tool(lambda item: paid.append(item), name="ship", effect="write", approve=False, require=lambda: bool(stock))

    async def body():
        with contextlib.suppress(StepRefused):
            await step(ship, "a")
        await step(ship, "b")

    with pytest.raises(RunFailed, match="requires"):
        flow_of(body).run("go", id="t")
    stock.append(1)
    assert flow_of(body).resume("t").status == "done" and paid == ["b"]


def test_a_write_that_refused_can_be_mended_with_other_arguments():
    @tool(effect="write", approve=False)
    def pay(account: str) -> str:
        if account == "typo":
            raise ToolError("No such account.")
        return "paid"

    with pytest.raises(RunFailed, match="No such"):
        flow_of(lambda: step(pay, "typo")).run("go", id="t")
    assert flow_of(lambda: step(pay, "right")).resume("t").output == "paid"


def test_a_plain_function_that_ended_the_run_is_unknown_and_is_resolved_only_with_its_type():
    def book() -> Order:
        raise OSError("reset")

    flow = flow_of(lambda: step(book))
    with pytest.raises(RunFailed, match="OSError: reset"):
        flow.run("go", id="t")
    flow.resume("t").pending[0].resolve("it went through")
    (again,) = flow.resume("t").pending
    assert again.kind == "unknown" and "does not fit" in again.note
    again.resolve(Order(id="A", amount=1, day=date(2027, 1, 2)))
    assert flow.resume("t").output == {"id": "A", "amount": "1", "day": "2027-01-02"}


@pytest.mark.parametrize("in_a_child", [False, True])
def test_code_that_no_longer_comes_to_an_approved_write_diverges(refund, paid, in_a_child):
    direct = flow_of(lambda: step(refund, "A", 500))
    run = (flow_of(lambda: step(direct, None)) if in_a_child else direct).run("go")
    run.pending[0].approve()
    with pytest.raises(Diverged, match="ends without it"):
        flow_of(lambda: step(str, 1)).resume(run.id)
    assert paid == []


def test_changed_reads_do_not_diverge(refund):
    run = flow_of(lambda: asyncio.gather(step(nap, 0, "old"), step(refund, "A", 500))).run("go")
    flow = flow_of(lambda: asyncio.gather(step(refund, "A", 500), step(nap, 0, "new")))
    assert approve_all(flow, run).output == ["paid A", "new"]


def test_a_parked_run_leaves_nothing_behind_and_takes_no_step_while_it_unwinds(refund, paid):
    child, idle = flow_of(lambda: step(refund, "B", 500)), []

    async def body():
        idle.append(asyncio.create_task(asyncio.Event().wait()))
        unreached = step(refund, "C", 1)
        try:
            await asyncio.gather(step(refund, "A", 500), step(child, None), ask("Why?"), sleep("1d"))
            await unreached
        finally:
            await step(refund, "unwinding", 1)

    async def main():
        run = await flow_of(body).arun("go")
        assert asyncio.all_tasks() == {asyncio.current_task()} and not asyncio.get_running_loop().get_task_factory()
        return run

    before = set(threading.enumerate())
    run = asyncio.run(main())
    gc.collect()  # warnings are errors here
    assert sorted(pending.kind for pending in run.pending) == ["approval", "approval", "question", "timer"]
    assert paid == [] and open_store().leases.count == 0
    assert {each.name for each in set(threading.enumerate()) - before} <= {"tightrein-journal", "tightrein-leases"}


def test_the_loops_own_task_factory_goes_on_working():
    made = []

    def factory(loop, work, **options):
        made.append(work.__name__)
        return asyncio.Task(work, loop=loop, **options)

    async def mine():
        return await step(str, 1)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        assert (await flow_of(lambda: asyncio.gather(mine())).arun("go")).output == ["1"]
        assert asyncio.get_running_loop().get_task_factory() is factory and "mine" in made

    asyncio.run(main())


@dataclass
class Point:
    x: int
    tags: set[str]


ORDER = Order(id="A", amount=Decimal("0.10"), day=date(2027, 1, 2))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Order, ORDER),
        (list[Order], [ORDER]),
        (Point, Point(1, {"a"})),
        (Decimal, Decimal("1.10")),
        (bytes, b"\xff\x00text"),
        (None, None),
        (Order | None, None),
        (int | str, "5"),
        (int | str, 5),
        (dict[int, tuple[date, bool]], {1: (ORDER.day, True)}),
        (str, "5"),
        (Any, "5"),
        (Any, ""),
        ("Order", ORDER),
    ],
)
def test_a_value_keeps_its_type_as_input_argument_result_and_output(kind, value):
    seen = []

    def echo(given: kind) -> kind:
        seen.append(given)
        return given

    @workflow
    async def flow(given: kind) -> kind:
        seen.append(result := await step(tool(echo, effect="read"), await step(echo, given)))
        await ask("Go on?")
        return result

    flow.run(value, id="t").pending[0].answer("yes")
    assert [*map(repr, [flow.resume("t").output, flow.get("t").output, *seen])] == [repr(value)] * 6


def test_a_tools_arguments_are_validated_without_being_spoilt():
    class Login(BaseModel):
        user: str = Field(alias="userName")
        password: SecretStr

    @tool(effect="read")
    def log_in(login: Login, tries: int) -> str:
        return f"{login.user} {len(login.password.get_secret_value())} {tries + 1}"

    login = Login(userName="ann", password="hunter2")
    assert flow_of(lambda: step(log_in, login, "2")).run("go").output == "ann 7 3"
    with pytest.raises(RunFailed, match="tries: Input should be a valid integer"):
        flow_of(lambda: step(log_in, login, "many")).run("go")
    assert b"hunter2" not in journal_bytes()


def journal_bytes():
    if not Path(".tightrein").exists():
        return str(in_journal("SELECT body FROM entries")).encode()
    return b"".join(path.read_bytes() for path in Path(".tightrein").iterdir())


@dataclass
class Client:
    api_key: str
    lock: object = field(default_factory=threading.Lock)


class Settings(BaseModel):
    api_key: str


class Talkative:
    def __init__(self, key):
        self.key = key

    def __repr__(self):
        return f"Talkative({self.key})"


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("make", [Client, Talkative, lambda key: [Settings(api_key=key)]])
def test_an_object_reaches_a_step_whole_and_its_key_neither_is_recorded_nor_breaks_a_resume(make, declared):
    seen, keys = [], iter(["first-s3cret", "second-s3cret"])

    def use(client, rows):
        seen.append((client, list(rows)))

    async def body():
        seen.append(client := make(next(keys)))
        await step(tool(use, effect="write", approve=False) if declared else use, client, (n for n in range(3)))
        return await ask("Go on?")

    flow_of(body).run("go", id="t").pending[0].answer("yes")
    assert flow_of(body).resume("t").output == "yes"
    assert len(seen) == 3 and seen[1][0] is seen[0] and seen[1][1] == [0, 1, 2] and b"s3cret" not in journal_bytes()


def test_a_functions_arguments_are_shown_without_named_credentials_and_may_hold_a_cycle():
    ring = []
    ring.append(ring)
    run = flow_of(lambda: step(lambda *_, **__: 1, ring, {"Authorization": "x", "n": 1}, password="y")).run("go")
    assert run.calls[0].arguments == {"1": ["<list>"], "2": {"Authorization": "***", "n": 1}, "password": "***"}


def secret() -> SecretStr:
    return SecretStr("s3cret")


def wrong() -> int:
    return "many"


async def forgets():
    step(str, 1)


async def misuses():
    return step(dict)["a"]


async def calls_first():
    await step(asyncio.sleep(0))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (forgets, r"step\(str\) never ran. Put `await`"),
        (misuses, r"step\(dict\) never ran"),
        (calls_first, r"as in step\(fetch, url\)"),
        (lambda: step(nap, 1, 2, 3), "too many arguments"),
        (lambda: step(flow_of(forgets).arun, 1), "itself, not its .arun"),
        (lambda: step(lambda: Talkative("s3cret")), "JSON cannot carry a Talkative"),
        (lambda: step(lambda: {(1, 2): 3}), "JSON cannot carry it"),
        (lambda: step(secret), "holds a secret"),
        (lambda: step(wrong), "valid integer"),
    ],
)
def test_a_mistake_in_a_body_is_named(body, said):
    with pytest.raises(RunFailed, match=said):
        flow_of(body).run("go")
    assert b"s3cret" not in journal_bytes()


def test_a_mistake_outside_a_body_is_named():
    with pytest.raises(ConfigError, match="only inside a run"):
        asyncio.run(step(str, 1))
    with pytest.raises(ConfigError, match="async def"):
        workflow(lambda _: 1)

    @workflow
    async def flow(order: Order): ...

    with pytest.raises(ConfigError, match="does not fit the workflow 'flow'"):
        flow.run({"id": "A"})


def test_a_returned_run_stands_for_its_output():
    agent = Agent(ScriptedModel(lambda _: '{"x": 1, "tags": []}'), output=Point)

    @workflow
    async def flow(steps: int) -> Run[Point]:
        return await agent.arun("Where?", budget=Budget(steps=steps))

    assert flow.run(1).output == Point(1, set())
    assert (flow.run(0).status, flow.run(0).reason) == ("stopped", "steps")


def test_time_runs_out_between_steps_but_not_in_a_write_and_a_resume_goes_on(paid):
    @tool(effect="write", approve=False)
    async def slow(n: int) -> None:
        await asyncio.sleep(0.6 * (n == 0))
        paid.append(n)

    @workflow(budget=Budget(seconds=0.5))
    async def flow(_):
        return [await step(slow, n) for n in range(2)]

    run = flow.run("go")
    assert (run.status, run.reason, paid, run.calls[0].status) == ("stopped", "time", [0], "ok")
    assert flow.resume(run.id, budget=Budget(seconds=60)).status == "done" and paid == [0, 1]


def test_a_workflow_is_a_turn_of_its_session():
    model = ScriptedModel(lambda _: "Hello.")

    @workflow
    async def flow(text: str) -> str:
        return f"{await ask('Who?')} said {' and '.join(this_call().said)}"

    Agent(model).run("one", session="s")
    run = flow.run("two", session="s")
    with pytest.raises(SessionBusy):
        flow.run("too soon", session="s")
    run.pending[0].answer("Ann")
    assert flow.resume(run.id).output == "Ann said one and two"
    Agent(model).run("three", session="s")
    said = [each["content"] for each in model.requests[-1]["messages"][1:]]
    assert said == ["one", "Hello.", "two", "Ann said one and two", "three"]


def test_a_stream_gives_each_step_and_then_what_is_awaited(refund):
    async def body():
        await step(Agent(ScriptedModel("Hi.")), "Hello.")
        await step(refund, "A", 1)
        await step(refund, "B", 500)

    seen = list(flow_of(body).stream("go"))
    assert [each.tool for each in seen if isinstance(each, events.ToolReturned)] == ["agent", "refund"]
    assert [type(seen[0]), *map(type, seen[-2:])] == [events.Replied, events.Waiting, events.Finished]


def test_a_run_with_a_context_of_its_own_is_no_child():
    other = Agent(ScriptedModel("Hi."))
    run = flow_of(lambda: asyncio.create_task(other.arun("Hello.", id="o"), context=contextvars.Context())).run("go")
    assert (run.output, run.children, other.get("o").output) == ("Hi.", [], "Hi.")


TYPED = """
from typing import assert_type
from tightrein import Agent, Budget, Call, Run, ask, step, tool, workflow

@tool(effect="read")
def count(name: str) -> int: return 1

@tool(effect="read")
async def price(name: str) -> float: return 1

@workflow(budget=Budget(cost=1))
async def inner(n: int, call: Call) -> bytes: return b""

@workflow
async def passed_on(n: int) -> Run[bytes]: return await inner.arun(n)

@workflow
async def outer(name: str) -> list[int]:
    assert_type(await step(count, name), int)
    assert_type(await step(price, name=name), float)
    assert_type(await step(len, name), int)
    assert_type(await step(inner, 1), bytes)
    assert_type(await step(Agent("a:b"), name), str)
    assert_type(await ask("?"), str)
    assert_type(await ask("?", bool), bool)
    await step(chr, name)  # type: ignore
    return []

assert_type(outer.run("a").output, list[int])
assert_type(passed_on.run(1).output, bytes)
outer.run(1)  # type: ignore
"""


def test_mypy_infers_the_types_of_steps_and_workflows():
    Path("user.py").write_text(TYPED)
    cache, source = Path(__file__).parents[2] / ".mypy_cache", Path(__file__).parents[2] / "src"
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", f"--cache-dir={cache}", "user.py"]
    checked = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MYPYPATH": str(source)})
    assert checked.returncode == 0, checked.stdout


def test_a_tool_is_not_tried_again_while_a_write_of_its_last_try_is_running(paid):
    failures = [ConnectionError()]

    @tool(effect="write", approve=False)
    async def slow() -> str:
        await asyncio.sleep(0.8)
        paid.append(1)
        return "paid"

    async def flaky():
        if failures:
            raise failures.pop()

    @tool(effect="idempotent")
    async def both() -> str:
        return (await asyncio.gather(step(slow), flaky()))[0]

    assert (flow_of(lambda: step(both)).run("go").output, paid) == ("paid", [1])


def test_a_waiting_write_that_now_validates_differently_diverges(refund):
    run = flow_of(lambda: step(refund, "A", 500)).run("go")
    changed = tool(lambda order_id, amount, fee=1: None, name="refund", effect="write")
    with pytest.raises(Diverged):
        approve_all(flow_of(lambda: step(changed, "A", 500)), run)


def test_a_number_that_is_not_finite_is_a_result_but_no_tools_argument(paid):
    def endless() -> float:
        return float("inf")

    async def body():
        await step(tool(lambda amount: paid.append(amount), name="pay"), await step(endless))

    with pytest.raises(RunFailed, match="amount: Input should be a finite number"):
        flow_of(body).run("go")
    assert paid == []


def test_steps_that_a_caught_failure_kept_from_starting_are_no_mistake():
    async def body():
        slot = asyncio.Semaphore(1)

        async def limited(work):
            async with slot:
                await work

        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                for work in [step(wrong), *(step(nap, 60) for _ in range(3))]:
                    group.create_task(limited(work))
        return await step(tool(uuid.uuid4, effect="read"))

    assert uuid.UUID(flow_of(body).run("go").output)


def test_a_question_whose_answer_a_validator_refuses_is_asked_again():
    flow = flow_of(lambda: ask("When?", date))
    flow.run("go", id="t").pending[0].answer("soon")
    (again,) = flow.resume("t").pending
    assert "was refused" in again.note
    again.answer("2027-01-02")
    assert flow.resume("t").output == "2027-01-02"


def test_an_interrupted_workflow_finishes_its_write_and_resumes(paid):
    @tool(effect="write", approve=False)
    async def slow(n: int) -> None:
        if n == 0:
            caller[0].cancel()
            await asyncio.sleep(0.05)
        paid.append(n)

    @workflow
    async def child(_):
        return [await step(slow, n) for n in range(2)]

    async def main():
        caller.append(asyncio.create_task(flow.arun("go", id="t")))
        await asyncio.wait(caller)

    flow, caller = flow_of(lambda: step(child, None)), []
    asyncio.run(main())
    assert (flow.get("t").reason, paid) == ("interrupted", [0])
    assert flow.resume("t").status == "done" and paid == [0, 1]


def test_a_step_whose_result_the_body_has_is_in_the_journal(folder):
    (folder / "app.py").write_text(
        "import os, pathlib\n"
        "from tightrein import step, workflow\n"
        "def pay():\n"
        "    with open('ledger', 'a') as file: file.write('paid')\n"
        "@workflow\n"
        "async def flow(_):\n"
        "    await step(pay)\n"
        "    if not os.path.exists('died'): pathlib.Path('died').touch(); os._exit(9)\n"
        "print(flow.run('go', id='t').status)\n"
    )
    said = [subprocess.run([sys.executable, "app.py"], capture_output=True, text=True).stdout for _ in range(2)]
    assert said == ["", "done\n"] and (folder / "ledger").read_text() == "paid"
