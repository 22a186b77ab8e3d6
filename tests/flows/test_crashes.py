"""Workflows in real processes, which are killed, paused and cancelled from outside."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest
from postgres import in_journal

from tightrein import Agent, Call, StepRefused, ToolError, ask, step, tool, workflow
from tightrein.journal.sqlite import Sqlite
from tightrein.testing import ScriptedModel, call

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


@pytest.fixture
def fork():
    """Starts a process, and gives its id and a function that waits for its exit code."""
    living = set()

    def wait(pid):
        living.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def start(work):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # forking with threads
            pid = os.fork()
        if not pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        living.add(pid)
        return pid, lambda: wait(pid)

    yield start
    for pid in list(living):
        os.kill(pid, signal.SIGKILL)
        wait(pid)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note(line):
    with open("ledger", "a") as file:
        print(line, file=file)


def noted():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


LEAVES = ["pay", "approved", "rejected", "same", "ticket", "ticket", "ask", "refused", "agent"]
FORKS = ["then", "gather", "gather", "group", "child", "tool", "joined"]


def program(rng, depth=3, name="p"):
    if not depth or (depth < 3 and rng.random() < 0.25):
        return [rng.choice(LEAVES), name, []]
    return [rng.choice(FORKS), name, [program(rng, depth - 1, f"{name}{n}") for n in range(rng.randint(2, 3))]]


def writes_of(node):
    kind, name, parts = node
    own = {"same": ["same"]}.get(kind, [name] if kind in ("pay", "approved", "ticket", "agent", "joined") else [])
    return own + [each for part in parts for each in writes_of(part)]


class Machine:
    """Runs a program. Each step takes a random time, and `point` is called wherever the process might die."""

    def __init__(self):
        self.rng, self.point, self.longest = random.Random(0), lambda: None, 0.0

        @tool(effect="write", approve=lambda careful: careful)
        async def pay(name: str, ticket: int = 0, careful: bool = False) -> str:
            await self.dawdle()
            note(name)
            await self.dawdle()
            return f"paid {name}"

        @tool(effect="read")
        async def ticket() -> int:
            """Differs at each call, so a branch that is handed another's pays with the wrong one, and diverges."""
            await self.dawdle()
            return self.rng.getrandbits(48)

        @tool(effect="write", approve=False)
        async def refuse() -> str:
            raise ToolError("refused")

        @tool(effect="idempotent")
        async def inside(parts: list) -> list:
            return await asyncio.gather(*map(self.do, parts))

        def clerk(request):
            last = request["messages"][-1]
            return last["content"] if last["role"] == "tool" else call("pay", name=last["content"], careful=True)

        self.pay, self.ticket, self.refuse, self.inside = pay, ticket, refuse, inside
        self.clerk, self.flow = Agent(ScriptedModel(clerk), tools=[pay]), workflow(self.do)

    async def dawdle(self):
        await asyncio.sleep(self.rng.random() * self.longest)
        self.point()

    async def do(self, node):
        kind, name, parts = node
        match kind:
            case "pay" | "approved":
                return await step(self.pay, name, careful=kind == "approved")
            case "same":
                return await step(self.pay, "same")
            case "ticket":
                return await step(self.pay, name, await step(self.ticket))
            case "rejected" | "refused":
                with pytest.raises(StepRefused) as refusal:
                    await (step(self.pay, "never", careful=True) if kind == "rejected" else step(self.refuse))
                return str(refusal.value)
            case "ask":
                return await ask(name)
            case "agent":
                return await step(self.clerk, name)
            case "then":
                return [await self.do(part) for part in parts]
            case "gather":
                return await asyncio.gather(*map(self.do, parts))
            case "joined":  # this task's first step comes after those of tasks that it made
                return [await asyncio.gather(*map(self.do, parts)), await self.do(["ticket", name, []])]
            case "group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self.do(part)) for part in parts]
                return [task.result() for task in tasks]
            case "child":
                return await step(self.flow, ["gather", name, parts])
            case "tool":
                return await step(self.inside, parts)

    def die_at(self, moment):
        """Counts the moments before and after each commit and each effect."""
        moments, write = itertools.count(), Sqlite.write
        self.point = lambda: next(moments) == moment and die()

        def watched(database, work, **options):
            result = write(database, lambda db: (work(db), self.point())[0], **options)
            self.point()
            return result

        Sqlite.write = watched


def calls_of(run):
    return run.calls + [each for child in run.children for each in calls_of(child)]


def decide(run, pendings):
    """As a careful person would, who reads the ledger."""
    known = [
        each for each in calls_of(run) if each.tool == "pay" and (each.status == "ok" or each.decided_by == "seen")
    ]
    unrecorded = Counter(noted()) - Counter(each.arguments["name"] for each in known)
    for pending in pendings:
        name = pending.arguments.get("name")
        if pending.kind == "question":
            pending.answer(f"answer to {pending.arguments['question']}")
        elif pending.kind == "approval":
            pending.reject("no") if name == "never" else pending.approve()
        elif unrecorded[name]:
            unrecorded[name] -= 1
            pending.resolve(f"paid {name}", by="seen")
        else:
            pending.retry()


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKFLOW_SEEDS", 40))))
def test_a_random_workflow_ends_as_if_uninterrupted_and_makes_each_write_once(fork, seed):
    rng, machine = random.Random(seed), Machine()
    flow, tree = machine.flow, program(rng)
    calm = flow.run(tree)
    while calm.status == "waiting":
        decide(calm, calm.pending)
        calm = flow.resume(calm.id)
    assert Counter(noted()) == Counter(writes_of(tree))
    Path("ledger").unlink(missing_ok=True)

    def doomed(moment):
        machine.die_at(moment)
        flow.run(tree, id="t")

    machine.longest, kills = 0.01, 0 if seed % 4 == 3 else 4
    for attempt in range(100):
        machine.rng = random.Random(f"{seed} {attempt}")
        if attempt < kills:
            code = fork(lambda moment=rng.randrange(40 if attempt else 12): doomed(moment))[1]()  # noqa: B008
            assert code in (0, -signal.SIGKILL)
            if code:
                continue
        run = flow.get("t") if attempt < kills else flow.run(tree, id="t")
        if run.status != "waiting":
            break
        assert run.pending
        decide(run, rng.sample(run.pending, rng.randint((len(run.pending) + 1) // 2, len(run.pending))))
    assert run.output == calm.output
    assert Counter(noted()) == Counter(writes_of(tree))


@tool(effect="write", approve=False)
async def tick(name: str, n: int) -> None:
    note(f"{name} {n}")
    await asyncio.sleep(0.02)


@workflow
async def counting(job: tuple[str, int]) -> None:
    for n in range(job[1]):
        await step(tick, job[0], n)


@workflow
async def both(count: int) -> str:
    await asyncio.gather(step(counting, ("a", count)), step(counting, ("b", count)))
    return "counted"


def test_a_cancel_from_another_process_reaches_the_children_and_their_running_writes_are_recorded(fork):
    _, wait = fork(lambda: both.run(10_000, id="t"))
    until(lambda: len(noted()) > 4)
    both.cancel("t")
    at_cancel = len(noted())
    assert wait() == 0
    run = both.resume("t")
    assert [each.status for each in (run, *run.children)] == ["cancelled"] * 3
    assert len(noted()) <= at_cancel + 2
    assert sum(each.tool == "tick" and each.status == "ok" for each in calls_of(run)) == len(noted())


@pytest.mark.usefixtures("each_journal")
def test_the_children_of_a_stale_owner_start_nothing_more(fork):
    @tool(effect="write", approve=False)
    async def freeze() -> str:
        note("frozen")
        await asyncio.sleep(0.1)  # so that the process holds no lock on the journal
        signal.raise_signal(signal.SIGSTOP)
        return "thawed"

    @workflow
    async def child(_):
        await step(freeze)
        await step(tick, "child", 0)

    @workflow
    async def flow(_):
        await step(child, None)
        return await step(both, 2)

    pid, wait = fork(lambda: flow.run(None, id="t"))
    os.waitpid(pid, os.WUNTRACED)
    in_journal("UPDATE runs SET expires = 0")  # in place of a wait for the leases to lapse
    flow.resume("t").pending[0].resolve("thawed")
    assert flow.resume("t").output == "counted"
    os.kill(pid, signal.SIGCONT)
    assert wait() == 0
    assert sorted(noted()) == ["a 0", "a 1", "b 0", "b 1", "child 0", "frozen"] and flow.get("t").status == "done"


def test_an_idempotent_step_that_is_retried_by_hand_keeps_its_key_through_a_crash(fork):
    @tool(effect="idempotent")
    def charge(call: Call) -> str:
        note(call.key)
        return [lambda: 1 / 0, die, lambda: "charged"][len(noted()) - 1]()

    @workflow
    async def flow(_):
        with contextlib.suppress(Exception):
            await step(charge)
        return await step(charge)

    assert fork(lambda: flow.run(None, id="t"))[1]() == -signal.SIGKILL
    assert flow.resume("t").output == "charged" and len(set(noted())) == 1


def change_root(change):
    """As another process would, so that this one is not told."""
    in_journal(f"UPDATE runs SET {change} WHERE parent IS NULL")


@pytest.mark.usefixtures("each_journal")
def test_a_child_is_not_taken_up_under_a_root_that_has_just_been_cancelled():
    pay, passes = tool(lambda: note("paid"), name="pay", effect="write"), itertools.count()

    @workflow
    async def child(_):
        await step(pay)

    @workflow
    async def flow(_):
        if next(passes):
            change_root("status = 'cancelled'")
        await step(child, None)

    flow.run(None, id="t").pending[0].approve()
    assert flow.resume("t").status == "cancelled" and noted() == []


@pytest.mark.usefixtures("each_journal")
def test_every_write_that_was_running_when_the_lease_was_lost_is_recorded():
    together = asyncio.Barrier(3)

    @tool(effect="write", approve=False)
    async def pay(n: int) -> int:
        if await together.wait() == 0:
            change_root("epoch = epoch + 1, owner = NULL")
        await together.wait()
        note(n)
        return n

    @workflow
    async def flow(_):
        return await asyncio.gather(*(step(pay, n) for n in range(3)))

    assert flow.run(None).output == [0, 1, 2] and len(noted()) == 3
