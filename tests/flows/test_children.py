import asyncio
import contextlib
import json
import math
import time
from fractions import Fraction

import pytest
from loopback import calls, says

from tightrein import (
    Agent,
    BadKey,
    Block,
    Budget,
    Call,
    ConfigError,
    Money,
    Price,
    RunConflict,
    RunFailed,
    ask,
    retrying,
    step,
    tool,
    workflow,
)
from tightrein.testing import ScriptedModel, call


@tool(effect="read")
async def page(n: int) -> str:
    """One page."""
    return f"{n} {'x' * 2000}"


def endless(request):
    return calls("page", n=time.monotonic_ns()) if "tools" in request else "So far."


def bill(server, input, output):
    return sum(Fraction(u["prompt_tokens"] * input + u["completion_tokens"] * output, 10**6) for u in server.billed)


def test_fifty_endless_children_use_most_of_one_ceiling_and_no_more(serve):
    server = serve(endless)
    server.socket.listen(128)
    child = Agent(server.model(price=Price(3, 15)), tools=[page], budget=Budget(steps=math.inf))

    @workflow(budget=Budget(cost="$0.50"))
    async def flow(_):
        return [run.status for run in await asyncio.gather(*(child.arun(f"Read {n}.") for n in range(50)))]

    run = flow.run("go")
    assert (run.status, run.reason, len(run.children)) == ("stopped", "cost", 50)
    assert 0.35 <= bill(server, 3, 15) == Fraction(run.cost.amount) <= 0.5
    run = flow.resume(run.id, budget=Budget(cost="$0.80"))
    assert 0.65 <= bill(server, 3, 15) == Fraction(flow.get(run.id).cost.amount) <= 0.8


def test_worst_case_holds_do_not_block_affordable_work(serve):
    """Each reserves $1 of a shared $5, and costs a cent."""
    flying, most = [], []

    def reply(request):
        flying.append(request["max_tokens"])
        most.append(sum(flying))
        time.sleep(0.02)
        flying.pop()
        return says("ok", usage=(1, 10))

    server = serve(reply)
    child = Agent(server.model(price=Price(0, 1000), max_tokens=1000))

    @workflow(budget=Budget(cost=5))
    async def flow(_):
        return [run.output for run in await asyncio.gather(*(child.arun(f"Task {n}") for n in range(20)))]

    run = flow.run("go")
    assert run.output == ["ok"] * 20 and run.cost == Money("$0.20")
    assert {request["max_tokens"] for request in server.requests} == {1000} and 1000 < max(most) <= 5000


@pytest.mark.parametrize("how", ["listed", "async tool", "sync tool"])
def test_a_child_keeps_to_its_parents_ceiling(serve, how):
    server = serve(
        lambda r: calls("helper", input="Read.") if '"helper"' in str(r.get("tools")).replace("'", '"') else endless(r)
    )
    model = server.model(price=Price(3, 15))
    child = Agent(model, name="helper", tools=[page], budget=Budget(cost=1, steps=math.inf))

    async def awaited(input: str):
        return (await child.arun(input)).text

    def blocking(input: str):
        return child.run(input).text

    helper = child if how == "listed" else tool(awaited if how == "async tool" else blocking, name="helper")
    run = Agent(model, tools=[helper], budget=Budget(cost="$0.10")).run("Delegate.")
    assert (run.status, run.reason, run.text) == ("stopped", "cost", "So far.")
    assert 0.05 < bill(server, 3, 15) == Fraction(run.cost.amount) <= 0.1


def test_a_childs_approval_is_the_roots_and_two_children_send_one_text():
    sent = []

    @tool(effect="write")
    def text(to: str) -> str:
        """Send a text."""
        sent.append(to)
        return "sent"

    def worker(request):
        return "done" if request["messages"][-1]["role"] == "tool" else call("text", to="Ann")

    child = Agent(ScriptedModel(worker), name="worker", tools=[text])
    lead = Agent(ScriptedModel([call("worker", input="a"), call("worker", input="b"), "ok"]), tools=[child])
    run = lead.run("go")
    assert (run.status, [pending.tool for pending in run.pending]) == ("waiting", ["text"])
    with pytest.raises(RunConflict, match="root"):
        child.resume(run.children[0].id)
    lead.get(run.id).pending[0].approve()
    assert lead.resume(run.id).output == "ok" and sent == ["Ann"]


def crowd(child, budget, count=50):
    @workflow(budget=budget)
    async def flow(name: str):
        runs = await asyncio.gather(*(child.arun(f"{name} {n}") for n in range(count)))
        return [run.status for run in runs]

    return flow


@pytest.mark.parametrize("rates", [(0.5, 2, 0.05), (3, 15, 0.3), (15, 75, 1.5)], ids=["cheap", "middling", "dear"])
def test_fifty_endless_children_use_most_of_the_ceiling_with_a_cache_discount(serve, rates):
    def reply(request):
        size = len(json.dumps(request, separators=(",", ":"))) // 4
        cached = {"cached_tokens": max(size - 600, 0)}
        usage = {"prompt_tokens": size, "completion_tokens": min(request["max_tokens"], 800)}
        return says(None, ("page", {"n": time.monotonic_ns()}), usage=usage | {"prompt_tokens_details": cached})

    server = serve(reply)
    server.socket.listen(128)
    child = Agent(server.model(price=Price(*rates)), tools=[page], budget=Budget(steps=math.inf))
    run = crowd(child, Budget(cost="$0.50")).run("Read")
    fresh, output, cached = (Fraction(str(rate)) for rate in rates)
    saved = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in server.billed) * (fresh - cached) / 10**6
    assert run.reason == "cost" and 0.35 <= bill(server, fresh, output) - saved == Fraction(run.cost.amount) <= 0.5


def reader(**options):
    model = ScriptedModel(
        lambda request: call("page", n=time.monotonic_ns()) if "tools" in request else "So far.", price=Price(3, 15)
    )
    return Agent(model, tools=[page], **{"budget": Budget(steps=math.inf), **options})


def test_fifty_endless_children_keep_to_a_budget_of_tokens():
    run = crowd(reader(), Budget(tokens=100_000)).run("Read")
    assert run.reason == "tokens" and 70_000 <= run.usage.total_tokens <= 100_000


def test_nested_budgets_all_hold():
    small, large = crowd(reader(), Budget(cost="$0.05"), 25), crowd(reader(), Budget(cost=5), 25)

    @workflow(budget=Budget(cost="$0.50"))
    async def flow(_):
        await asyncio.gather(small.arun("Small"), large.arun("Large"))

    run = flow.run("go")
    assert run.reason == "cost" and "$0.35" <= run.cost <= "$0.50" and 0 < float(run.children[0].cost) <= 0.05


def test_a_child_that_its_own_budget_stops_is_a_result_and_the_workflow_goes_on():
    @workflow
    async def flow(_):
        run = await reader(budget=Budget(cost="$0.05", steps=math.inf)).arun("Read.")
        return await step(str.upper, f"{run.reason}: {run.text}")

    assert flow.run("go").output == "COST: SO FAR."


@pytest.mark.parametrize("through", ["step", "child", "read", "question"])
def test_half_an_answer_from_a_starved_child_is_never_acted_on(through):
    sent, writer = [], Agent(ScriptedModel(lambda _: "The whole answer.", price=Price(3, 15)))
    send = tool(lambda text: sent.append(text), name="send", effect="write", approve=False)

    async def post(text: str):
        if through == "question":
            return await ask(text)
        return await step(send, text)

    then = {"child": workflow(post), "read": tool(post, effect="read")}.get(through)

    @workflow(budget=Budget(cost="$0.0001"))
    async def flow(_):
        text = (await writer.arun("Write.")).text
        await (step(then, text) if then else post(text))

    run = flow.run("go")
    assert (run.status, run.reason, run.pending, sent) == ("stopped", "cost", [], [])
    run = flow.resume(run.id, budget=Budget(cost=1))
    assert sent + [pending.arguments["question"] for pending in run.pending] == ["The whole answer."]


def test_a_starved_workflow_ends_with_what_it_returned():
    run = crowd(reader(), Budget(cost="$0.01"), 2).run("Read")
    assert (run.status, run.text) == ("stopped", '["stopped","stopped"]')


def test_a_childs_rejected_answer_is_in_its_parents_usage(serve):
    server = serve([says("many", usage=(100, 20)), says("3", usage=(130, 10))])
    run = crowd(Agent(server.model(), output=int), Budget(), 1).run("Count")
    assert (run.usage.input_tokens, run.usage.output_tokens, run.usage.requests) == (230, 30, 2)
    assert run.cost == Money("$0.00029")


def test_a_listed_agent_that_fails_fails_its_parent_and_a_resume_takes_both_up():
    child = Agent(ScriptedModel([BadKey("No key."), "Found."]), name="finder")
    lead = Agent(ScriptedModel([call("finder", input="Find."), "Done."]), tools=[child])
    with pytest.raises(BadKey) as failure:
        lead.run("go", id="t")
    assert failure.value.run.id == "t"
    run = lead.resume("t")
    assert (run.output, run.calls[0].result, len(run.children)) == ("Done.", "Found.", 1)


def test_a_childs_failure_stands_if_it_was_caught_and_is_tried_again_if_not():
    first, second = (Agent(ScriptedModel([BadKey("No key."), name]), name=name) for name in ("first", "second"))

    @workflow
    async def flow(_):
        with contextlib.suppress(BadKey):
            return await step(first, "go")
        return await step(second, "go")

    with pytest.raises(BadKey):
        flow.run("go", id="t")
    assert flow.resume("t").output == "second"


@pytest.fixture
def sent():
    return []


@pytest.fixture
def sender(sent):
    def script(request):
        return "done" if request["messages"][-1]["role"] == "tool" else call("send")

    def send(call: Call):
        sent.append((call.deps, call.scope, call.said))

    return lambda **options: Agent(ScriptedModel(script), name="sender", tools=[tool(send, effect="write", **options)])


def test_a_child_has_its_parents_deps_scope_and_user(sender, sent):
    flow = crowd(sender(), Budget(), 1)
    run = flow.run("Send", id="t", scope="ann", deps="db")
    run.pending[0].approve()
    with pytest.raises(ConfigError, match="deps="):
        flow.resume("t", scope="ann")
    assert flow.resume("t", scope="ann", deps="db2").output == ["done"] and sent == [("db2", "ann", ("Send",))]

    @workflow
    async def crossing(_):
        await sender().arun("Send.", scope="bob")

    with pytest.raises(RunFailed, match="has that run's scope"):
        crossing.run("go", scope="ann")


def test_the_same_write_is_made_once_by_all_children_but_each_time_by_a_step(sender, sent):
    child = sender(approve=False)

    @workflow
    async def flow(_):
        await step(crowd(child, Budget(), 5), "Send")
        once = len(sent)
        await asyncio.gather(step(child.tools[0]), step(child.tools[0]))
        return once

    assert (flow.run("go").output, len(sent)) == (1, 3)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("effect", ["read", "idempotent", None])
def test_a_child_can_wait_only_in_a_tool_that_can_be_entered_again(sender, sent, effect, is_async):
    child = sender()

    async def awaited():
        return await step(child, "Send.")

    options = {"effect": effect} if effect else {}
    delegate = tool(awaited if is_async else lambda: child.run("Send.").output, name="delegate", **options)
    lead = Agent(ScriptedModel([call("delegate"), "Over."]), tools=[delegate])
    run = lead.run("go")
    if effect:
        run.pending[0].approve()
        assert (lead.resume(run.id).calls[0].result, len(sent)) == ("done", 1)
    else:
        assert "cannot be entered again" in run.calls[0].result
        assert (run.status, lead.get(run.id).children[0].status, sent) == ("done", "cancelled", [])


def test_a_tools_timeout_spares_its_child_but_not_its_own_dawdling():
    @workflow
    async def slow(_):
        return await step(asyncio.sleep, 0.8, "rested")

    @tool(timeout=0.3)
    async def delegate(dawdle: int):
        return await (stall() if dawdle else step(slow, None))

    async def stall():
        await step(str, 1)
        await asyncio.Event().wait()

    script = [call("delegate", dawdle=0), call("delegate", dawdle=1)]
    run = asyncio.run(Agent(ScriptedModel(script), tools=[delegate]).arun("go"))
    assert [(each.status, each.result) for each in run.calls] == [("ok", "rested"), ("unknown", None)]


def test_a_parents_time_stops_its_child_and_a_resume_takes_it_up():
    naps = iter([60, 0])

    @tool(effect="read")
    async def nap() -> None:
        await asyncio.sleep(next(naps))

    flow = crowd(Agent(ScriptedModel([call("nap"), "Rested."]), tools=[nap]), Budget(seconds=1), 1)
    run = flow.run("Nap")
    assert (run.status, run.reason) == ("stopped", "time")
    assert flow.resume(run.id, budget=Budget(seconds=60)).output == ["done"]


def test_runs_go_eight_deep_and_no_deeper():
    @workflow
    async def down(n: int) -> int:
        return 1 + (await step(down, n - 1) if n > 1 else 0)

    assert down.run(8).output == 8
    with pytest.raises(RunFailed, match="more than 8 runs deep"):
        down.run(9)


def test_an_agent_in_a_guard_a_validator_or_a_rule_is_a_child():
    judge = Agent(ScriptedModel(lambda _: "fine", price=Price(3, 15)), name="judge")

    async def guard(text):
        if await step(judge, text) != "fine":
            raise Block

    def check(text):
        return judge.run(text).output == "fine"

    echo = tool(lambda text: text, name="echo", require=check)
    model = ScriptedModel([call("echo", text="a"), "Done."])
    run = Agent(model, tools=[echo], input_guards=[guard], validate=check).run("go")
    assert (run.output, [child.input for child in run.children]) == ("Done.", ["go", "a", "Done."])
    assert run.cost == sum((child.cost for child in run.children), Money()) > 0

    guarded = Agent(ScriptedModel(lambda _: "Unchecked."), output_guards=[guard])
    run = guarded.run("go", budget=Budget(cost="$0.0001"))
    assert (run.status, run.reason) == ("stopped", "cost") and "Unchecked" not in run.text
    assert guarded.resume(run.id, budget=Budget(cost=1)).output == "Unchecked."


def test_children_can_hold_a_session_but_not_their_parents():
    model = ScriptedModel(lambda request: f"{len(request['messages'])} messages")

    @workflow
    async def flow(session: str):
        return [(await Agent(model).arun(text, session=session)).output for text in ("One.", "Two.")]

    assert flow.run("s").output == ["2 messages", "4 messages"]
    with pytest.raises(RunFailed, match="another session"):
        flow.run("own", session="own")


def test_parallel_children_of_one_session_wait_behind_one_that_is_parked(sender, sent):
    child = sender()
    other = Agent(ScriptedModel(lambda _: "Next."), name="other")

    @workflow
    async def flow(_):
        runs = await asyncio.gather(child.arun("Send.", session="s"), other.arun("And then?", session="s"))
        return [run.output for run in runs]

    run = flow.run("go")
    run.pending[0].approve()
    assert flow.resume(run.id).output == ["done", "Next."] and len(sent) == 1


def test_a_child_that_is_left_waiting_is_cancelled_and_frees_its_session(sender, sent):
    @workflow
    async def flow(_):
        left = asyncio.create_task(sender().arun("Send.", session="s"))
        await step(asyncio.sleep, 0.5)
        return left.done()

    run = flow.run("go")
    assert (run.output, run.children[0].status, sent) == (False, "cancelled", [])
    assert Agent(ScriptedModel("Free.")).run("Hello?", session="s").output == "Free."


def test_a_stream_does_not_show_what_a_childs_guard_has_yet_to_check():
    child = Agent(ScriptedModel("The code is 4711."), output_guards=[lambda text: "4711" not in text])
    assert "4711" not in repr(list(crowd(child, Budget(), 1).stream("Tell")))


def paying_flow(paid, approve=False):
    @tool(effect="write", approve=approve)
    def pay(order: str) -> str:
        paid.append(order)
        return f"Paid {order}."

    @workflow
    async def refund(order: str) -> str:
        return await step(pay, order)

    return refund


@pytest.mark.parametrize("together", [False, True])
def test_a_workflow_that_wrote_is_not_run_again_for_a_model(together):
    paid, asked = [], [call("refund", input=order) for order in ("A1", "A1", "A2")]
    model = ScriptedModel([*([asked] if together else asked), "Done."])
    run = Agent(model, tools=[paying_flow(paid)]).run("Refund them.")
    assert sorted(paid) == ["A1", "A2"]
    assert sum("Not run again" in each.result and "Paid A1." in each.result for each in run.calls) == 1


def test_two_workers_that_call_one_workflow_ask_a_person_once():
    def reply(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else call("refund", input="A1")

    paid = []
    worker = Agent(ScriptedModel(reply), tools=[paying_flow(paid, approve=True)])

    @workflow
    async def both(_):
        return await asyncio.gather(step(worker, "one"), step(worker, "two"))

    run = both.run("go")
    [pending] = run.pending
    pending.approve()
    assert ("Paid A1." in both.resume(run.id).output, paid) == (True, ["A1"])


def test_a_workflow_that_only_read_runs_again_for_a_model():
    @workflow
    async def look(n: int) -> str:
        return (await step(page, n))[:3]

    model = ScriptedModel([[call("look", input=1)] * 2, call("look", input=1), "Done."])
    assert [each.result for each in Agent(model, tools=[look]).run("Look.").calls] == ["1 x"] * 3


def test_a_workflow_that_failed_before_it_wrote_runs_again_for_the_next_try():
    inner = Agent(ScriptedModel([BadKey("Expired."), "Found."]))

    @workflow
    async def look(query: str) -> str:
        return await step(inner, query)

    model = ScriptedModel([call("look", input="A1"), call("look", input="A1"), "Done."])

    @workflow
    async def flow(_):
        return await retrying(Agent(model, tools=[look]), wait=0)("Look.")

    assert (flow.run("go").output, model.requests[-1]["messages"][-1]["content"]) == ("Done.", "Found.")


def test_a_body_that_loops_until_a_child_answers_ends_with_its_budget():
    judge = Agent(ScriptedModel(lambda request: "yes", price=Price(3, 15)))

    @workflow
    async def insist(_):
        for _ in range(300):
            if (await judge.arun("Ready?")).text == "yes":
                break
        return "ready"

    run = insist.run("go", budget=Budget(cost="$0.00001"))
    assert (run.status, run.reason) == ("stopped", "cost") and len(run.children) < 110
    assert insist.resume(run.id, budget=Budget(cost="$1")).output == "ready"
