"""What must still hold when something is tried, resumed or decided a second time."""

import threading
import time
from itertools import count

import pytest
from loopback import Raw, calls, says
from pydantic import BaseModel, Field

from tightrein import Agent, Budget, Call, ContentFiltered, Price, ToolError, tool
from tightrein.testing import ScriptedModel, call


def test_raising_the_token_limit_keeps_the_default_ceiling():
    pages = count()
    page = tool(lambda n: n, name="page", effect="read")
    agent = Agent(ScriptedModel(lambda _: call("page", n=next(pages)), price=Price(0.8, 4)), tools=[page])
    stopped = agent.run("word " * 80_000)
    resumed = agent.resume(stopped.id, budget=Budget(tokens=4_000_000))
    assert (stopped.reason, resumed.reason) == ("tokens", "cost")
    assert stopped.cost < resumed.cost <= "$1"


def test_an_idempotent_call_that_may_have_landed_keeps_its_key_and_its_arguments():
    seen, errors = [], [ConnectionError(), ToolError("in progress"), ToolError("in progress")]

    @tool(effect="idempotent")
    def charge(items: list[str], call: Call):
        seen.append((call.key, items.pop()))
        if errors:
            raise errors.pop(0)

    Agent(ScriptedModel([call("charge", items=["a", "b"])] * 3 + ["ok"]), tools=[charge]).run("go")
    assert seen == [(seen[0][0], "b")] * 4


def test_a_late_success_outranks_a_decision_to_retry():
    sent, release = [], threading.Event()

    @tool(effect="write", approve=False, timeout=0.05)
    def pay():
        release.wait(10)
        sent.append(1)
        return "paid"

    agent = Agent(ScriptedModel([call("pay"), "ok"]), tools=[pay])
    agent.run("go", id="t").pending[0].retry(by="ops")
    release.set()
    deadline = time.monotonic() + 10
    while agent.get("t").steps[0].calls[0].decided_by == "ops" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (agent.resume("t").steps[0].calls[0].result, sent) == ("paid", [1])


def test_an_approval_shows_fields_that_a_model_leaves_out_of_its_dump():
    class Payment(BaseModel):
        amount: int
        account: str = Field(exclude=True)

    @tool(effect="write")
    def pay(payments: list[Payment]): ...

    given = {"payments": [{"amount": 5, "account": "X"}]}
    assert Agent(ScriptedModel([call("pay", **given)]), tools=[pay]).run("go").pending[0].arguments == given


@pytest.mark.parametrize("message", ["BAD", "fetch"])
def test_what_a_filter_refused_does_not_break_the_rest_of_the_session(serve, message):
    def script(request):
        if "BAD" in str(request["messages"]):
            return Raw(400, {"error": {"message": "Content Exists Risk"}})
        return calls("fetch") if request["messages"][-1]["content"] == "fetch" else "fine"

    server = serve(script)
    agent = Agent(server.model(), tools=[tool(lambda: "BAD", name="fetch")])
    agent.run("hello", session="s")
    with pytest.raises(ContentFiltered):
        agent.run(message, session="s")
    assert agent.run("again", session="s").output == "fine"
    assert "hello" in str(server.requests[-1])


def test_a_resume_with_no_room_keeps_the_partial_answer(serve):
    server = serve(lambda request: says("The first half", finish="length", usage=(50, request["max_tokens"])))
    agent = Agent(server.model(), budget=Budget(cost=0.005))
    assert agent.run("go", id="t").text == agent.resume("t").text == agent.get("t").text == "The first half"


def test_the_results_of_one_reply_share_the_window():
    model = ScriptedModel([[call("page", n=n) for n in range(10)], "ok"], window=8192)
    Agent(model, tools=[tool(lambda n: "x" * 20_000, name="page", effect="read")]).run("go")
    assert 3000 < sum(len(each["content"]) for each in model.requests[1]["messages"] if each["role"] == "tool") < 8192


def test_an_id_that_a_server_gives_twice_is_recorded_as_two(serve):
    server = serve([says(None, ("page", {"n": n}, "call_0")) for n in (1, 2)] + ["ok"])
    Agent(server.model(), tools=[tool(lambda n: n, name="page")]).run("go")
    assert len({each["tool_call_id"] for each in server.requests[-1]["messages"] if each["role"] == "tool"}) == 2


def test_a_rewritten_answer_does_not_carry_its_reasoning_to_another_model(serve):
    server = serve([says("Hi", reasoning_content="private"), "ok"])
    Agent(server.model("deepseek:deepseek-flash"), finish=lambda run: f"{run.text}!").run("hi", session="s")
    Agent(server.model("kimi:kimi-k3")).run("again", session="s")
    assert ("Hi!" in str(server.requests[1]), "private" in str(server.requests[1])) == (True, False)
