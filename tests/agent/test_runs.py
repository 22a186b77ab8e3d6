"""Starting, finding, resuming and cancelling runs, and the sessions and scopes that they live in."""

import asyncio
import contextvars
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from loopback import Raw, calls, says

from tightrein import Agent, Budget, Call, ConfigError, RunConflict, RunFailed, RunNotFound, SessionBusy, tool


@tool(effect="read")
async def page(n: int):
    return n


@tool(effect="write")
def refund():
    return "paid"


def said(request):
    return [message["content"] for message in request["messages"][1:]]


def echo(request):
    return f"Re: {said(request)[-1]}"


def endless(request):
    return calls("page", n=len(request["messages"])) if "tools" in request else "So far."


class Slow:
    """A tool that waits to be let go."""

    def __init__(self, effect):
        self.starts, self.began, self.go = 0, asyncio.Event(), asyncio.Event()
        self.tool = tool(self.slow, effect=effect, approve=False)

    async def slow(self):
        self.starts += 1
        self.began.set()
        await self.go.wait()
        return "finished"


def test_the_same_id_returns_the_finished_run_to_any_number_of_threads(serve):
    server = serve(echo)
    agent = Agent(server.model())
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: agent.run("Hi.", id="r"), range(16)))
    assert ({(run.output, run.cost) for run in runs}, len(server.requests)) == ({("Re: Hi.", runs[0].cost)}, 1)


@pytest.mark.parametrize(
    ("what", "name", "input", "session"),
    [("input", "a", "Bye.", None), ("agent", "b", "Hi.", None), ("session", "a", "Hi.", "s")],
)
def test_an_id_is_refused_for_anything_else(serve, what, name, input, session):
    model = serve(["Hello."]).model()
    Agent(model, name="a").run("Hi.", id="r")
    with pytest.raises(RunConflict, match=what):
        Agent(model, name=name).run(input, id="r", session=session)


@pytest.mark.parametrize(
    "wrong",
    [{"input": " "}, {"input": None}, {"id": ""}, {"id": 7}, {"scope": ""}, {"session": "\n"}, {"budget": 1}],
    ids=str,
)
def test_a_wrong_argument_starts_nothing(serve, folder, wrong):
    with pytest.raises(ConfigError):
        Agent(serve([]).model()).run(**{"input": "Hi.", **wrong})
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("id", [["r"], "\ud800"], ids=ascii)
def test_a_cancel_with_a_wrong_id_does_not_fail_the_runs_beside_it(serve, id):
    agent = Agent(serve(echo).model())
    agent.run("Hi.")

    async def main():
        return await asyncio.gather(agent.arun("Hi."), agent.acancel(id), return_exceptions=True)

    run, error = asyncio.run(main())
    assert run.status == "done" and isinstance(error, ConfigError)


def test_row_29_the_blocking_call_works_inside_a_running_loop(serve):
    agent = Agent(serve(["ok", "ok"]).model())

    async def cell():
        return [agent.run("Hi.").output, agent.run("Hi.").output]

    assert asyncio.run(cell()) == ["ok", "ok"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_sees_the_callers_context_and_may_make_a_blocking_call_from_a_thread(serve, is_async):
    user, inner = contextvars.ContextVar("user"), Agent(serve(echo).model(), name="inner")

    def ask():
        return inner.run(user.get()).output

    async def aask():
        with pytest.raises(ConfigError, match=r"await agent\.arun"):
            ask()
        return await asyncio.to_thread(ask)

    user.set("ana")
    server = serve([calls("ask"), "Done."])
    Agent(server.model(), tools=[tool(aask if is_async else ask, name="ask")]).run("Go.")
    assert server.results() == ["Re: ana"]


def test_deps_reach_tools_and_must_be_given_again(serve):
    @tool(effect="write")
    def pay(call: Call):
        call.deps.append((call.run_id, call.scope, call.said))

    agent, seen = Agent(serve([calls("pay"), "Done."]).model(), tools=[pay]), []
    agent.run("Go.", id="r", scope="ana", deps=[]).pending[0].approve()
    with pytest.raises(ConfigError, match="deps="):
        agent.resume("r", scope="ana")
    assert (agent.resume("r", scope="ana", deps=seen).status, seen) == ("done", [("r", "ana", ("Go.",))])


def test_ids_and_sessions_never_cross_scopes(serve):
    server = serve(echo)
    agent = Agent(server.model())
    for scope in ("ana", "bo"):
        agent.run(scope, id="r", session="s", scope=scope)
        assert said(server.requests[-1]) == [scope]
    for reach in (agent.resume, agent.cancel):
        for scope in (None, "cy"):
            with pytest.raises(RunNotFound):
                reach("r", scope=scope)


def test_a_failed_run_keeps_its_paid_work_and_resumes_under_a_changed_prompt(serve):
    server = serve([calls("page", n=1), Raw(400, {"error": {"message": "no"}}), "Done."])
    with pytest.raises(RunFailed) as failure:
        Agent(server.model(), tools=[page]).run("Go.", id="r")
    assert (failure.value.run.status, failure.value.run.usage.requests) == ("failed", 1)
    run = Agent(server.model(), tools=[page], instructions="Be brief.").resume("r")
    assert (run.output, run.usage.requests, server.results(), len(server.requests)) == ("Done.", 2, ["1"], 3)


def test_a_stopped_run_goes_on_only_by_resume_and_the_budget_is_the_new_total(serve):
    server = serve(endless)
    agent = Agent(server.model(), tools=[page], budget=Budget(steps=3))
    for run in (agent.run("Go.", id="r"), agent.run("Go.", id="r", budget=Budget(steps=9)), agent.resume("r")):
        assert (run.reason, run.text, len(server.requests)) == ("steps", "So far.", 3)
    assert (agent.resume("r", budget=Budget(steps=7)).reason, len(server.requests)) == ("steps", 7)


@pytest.mark.parametrize(
    ("agents", "callers", "reason", "requests"),
    [
        (None, None, "steps", 20),
        (Budget(steps=3), Budget(cost=5), "steps", 3),
        (Budget(steps=3), Budget(steps=5), "steps", 5),
        (Budget(tokens=10), Budget(steps=5), "tokens", 0),
    ],
)
def test_a_budget_field_comes_from_the_call_then_the_agent_then_the_defaults(serve, agents, callers, reason, requests):
    run = Agent(serve(endless).model(), tools=[page], budget=agents).run("Go.", budget=callers)
    assert (run.reason, run.usage.requests) == (reason, requests)


def test_a_resume_keeps_the_budget_that_the_run_was_given(serve):
    server = serve(lambda request: endless(request) if server.requests[1:] else calls("refund"))
    agent = Agent(server.model(), tools=[page, refund])
    agent.run("Go.", id="r", budget=Budget(steps=4)).pending[0].approve()
    assert agent.resume("r", budget=Budget(cost=2)).usage.requests == 4


@pytest.mark.parametrize(("effect", "status"), [("read", "cancelled"), ("write", "ok")])
def test_seconds_cut_a_read_short_but_never_a_write_and_stay_spent(serve, effect, status):
    server, starts = serve([calls("slow"), "Done."]), []
    slow = tool(lambda: starts.append(1) or time.sleep(1.2), name="slow", effect=effect, approve=False)
    agent = Agent(server.model(), tools=[slow], budget=Budget(seconds=0.8))
    for run in (agent.run("Go.", id="r"), agent.resume("r")):
        assert (run.status, run.reason, run.steps[0].calls[0].status) == ("stopped", "time", status)
    assert (starts, len(server.requests)) == ([1], 1)
    assert agent.resume("r", budget=Budget(seconds=60)).output == "Done."


def test_time_parked_or_rate_limited_is_not_counted(serve):
    server = serve([Raw(429, {"error": {"message": "slow down"}}, {"Retry-After": "1"}), calls("refund"), "Done."])
    agent = Agent(server.model(), tools=[refund], budget=Budget(seconds=1))
    (pending,) = agent.run("Go.", id="r").pending
    time.sleep(1)
    pending.approve()
    assert agent.resume("r").output == "Done."


def test_a_reply_cut_by_the_output_cap_stops_the_run_and_a_resume_asks_again(serve):
    agent = Agent(serve([says("The total is", finish="length"), "42."]).model())
    run = agent.run("Go.", id="r")
    assert (run.status, run.reason, run.text) == ("stopped", "length", "The total is")
    assert agent.resume("r").output == "42."


def test_a_cut_reply_names_the_budget_field_that_lowered_its_cap(serve):
    run = Agent(serve([says("The total is", finish="length")]).model()).run("Go.", budget=Budget(tokens=1_000))
    assert run.reason == "tokens"


def test_finish_writes_the_last_text_and_its_failure_loses_no_paid_work(serve):
    server = serve(["Hello.", "Again."])
    with pytest.raises(RunFailed, match="finish= raised ZeroDivisionError"):
        Agent(server.model(), finish=lambda run: 1 / 0).run("Hi.", id="r", session="s")
    agent = Agent(server.model(), finish=lambda run: f"{run.status}: {run.text}")
    assert agent.resume("r").output == agent.resume("r").output == "done: Hello."
    agent.run("More.", session="s")
    assert said(server.requests[1]) == ["Hi.", "done: Hello.", "More."]


@pytest.mark.parametrize("how", ["agent.cancel", "task.cancel"])
@pytest.mark.parametrize(("effect", "result"), [("read", "cancelled"), ("write", "finished")])
def test_row_23_a_cancelled_turn_leaves_one_result_for_its_call(serve, how, effect, result):
    server, slow = serve([says(None, ("slow", {}, "k1")), "Fine."]), Slow(effect)
    agent = Agent(server.model(), tools=[slow.tool])

    async def main():
        task = asyncio.create_task(agent.arun("Go.", id="r", session="s"))
        await slow.began.wait()
        await agent.acancel("r") if how == "agent.cancel" else task.cancel()
        following = asyncio.create_task(agent.arun("never mind", session="s"))
        if effect == "write":
            assert not (await asyncio.wait([task, following], timeout=0.2))[0]
            slow.go.set()
        await asyncio.wait([task, following])
        return task.cancelled() if how == "task.cancel" else task.result().status == "cancelled"

    assert asyncio.run(main())
    *_, answer, last = server.requests[1]["messages"]
    assert (answer["tool_call_id"], last["content"], slow.starts, len(server.results())) == ("k1", "never mind", 1, 1)
    assert result in answer["content"].lower()


def test_a_second_caller_finishes_a_run_whose_first_caller_went_away(serve):
    slow = Slow("read")
    agent = Agent(serve([calls("slow"), "Done."]).model(), tools=[slow.tool])

    async def main():
        first = asyncio.create_task(agent.arun("Go.", id="r"))
        await slow.began.wait()
        second = asyncio.create_task(agent.arun("Go.", id="r"))
        await asyncio.sleep(0.2)
        first.cancel()
        await asyncio.wait([first])
        slow.go.set()
        return await second

    assert (asyncio.run(main()).output, slow.starts) == ("Done.", 2)


def test_a_model_call_cut_short_by_a_cancel_is_charged_at_its_reservation(serve):
    server = serve(lambda _: (agent.cancel("r"), time.sleep(1), "Late.")[2])
    agent = Agent(server.model(max_tokens=300))
    run = agent.run("Go.", id="r")
    assert (run.status, run.usage.estimated, run.usage.output_tokens) == ("cancelled", 1, 300)


def test_a_cancel_leaves_a_finished_run_as_it_is(serve):
    agent = Agent(serve(["Hello."]).model())
    assert agent.cancel(agent.run("Hi.").id).output == "Hello."


def test_the_turns_of_a_session_run_one_at_a_time_in_arrival_order(serve):
    server = serve(echo)
    agent = Agent(server.model())

    async def main():
        await asyncio.gather(*(agent.arun(text, session="s") for text in "abcd"))

    asyncio.run(main())
    assert said(server.requests[-1]) == ["a", "Re: a", "b", "Re: b", "c", "Re: c", "d"]


def test_a_session_refuses_new_turns_while_one_waits_and_never_merges_their_writes(serve):
    server = serve([calls("refund"), "Paid.", calls("refund")])
    agent = Agent(server.model(), tools=[refund])
    agent.run("One.", id="one", session="s")

    async def twice():
        return await asyncio.gather(*(agent.arun("Two.", id="two", session="s") for _ in "ab"), return_exceptions=True)

    refusals = asyncio.run(twice())
    assert [(type(busy), busy.run.id) for busy in refusals] == [(SessionBusy, "one")] * 2
    refusals[0].run.pending[0].approve()
    agent.resume("one")
    assert agent.run("Three.", id="two", session="s").status == "waiting"
    assert said(server.requests[-1]) == ["One.", "", "paid", "Paid.", "Three."]


@pytest.mark.parametrize("letter", ["x", "件"])
@pytest.mark.parametrize(("window", "most"), [(1_000_000, 16_000), (8_000, 4_000)])
def test_an_oversized_result_is_sent_as_the_same_excerpt_before_and_after_a_resume(serve, letter, window, most):
    whole = f"start{letter * 50_000}end"
    server = serve([calls("dump"), calls("refund"), "Done."])
    agent = Agent(server.model(window=window), tools=[tool(lambda: whole, name="dump"), refund])
    agent.run("Go.", id="r").pending[0].approve()
    assert agent.resume("r").steps[0].calls[0].result == whole
    sent = server.results(1)[0]
    assert sent.startswith("start") and sent.endswith("end") and "excerpt" in sent
    assert most * 0.95 < len(sent.encode()) <= most and server.results(2)[0] == sent
