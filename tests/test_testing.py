import pytest

from tightrein import Agent, OutOfCredit, Price, ProviderError
from tightrein.testing import ScriptedModel, call, no_requests


def double(tool: int):
    return tool * 2


@pytest.mark.parametrize("tool_mode", ["native", "text"])
def test_a_script_gives_calls_then_an_answer_and_keeps_the_requests(tool_mode):
    model = ScriptedModel([[call("double", tool=1), call("double", tool=21)], "ok"], tool_mode=tool_mode)
    run = Agent(model, tools=[double], journal=":memory:").run("go")
    assert (run.output, run.cost, [made.result for made in run.steps[0].calls]) == ("ok", 0, ["2", "42"])
    assert len(model.requests) == 2 and "42" in model.requests[1]["messages"][-1]["content"]


def test_a_function_answers_each_request_and_a_price_is_billed():
    model = ScriptedModel(lambda request: request["messages"][-1]["content"].upper(), price=Price(1, 2))
    run = Agent(model).run("echo")
    assert run.output == "ECHO" and run.cost == Price(1, 2).of(run.usage) > 0


def test_a_script_can_fail_like_a_provider():
    agent = Agent(ScriptedModel([OutOfCredit("empty"), "ok"]))
    with pytest.raises(OutOfCredit):
        agent.run("go", id="r")
    assert agent.resume("r").output == "ok"


def test_a_script_that_runs_out_says_so():
    with pytest.raises(ProviderError, match="no reply for request 2"):
        Agent(ScriptedModel(call("double", tool=1)), tools=[double]).run("go")


def test_the_switch_stops_real_requests_only_and_only_while_it_is_on(serve):
    server = serve(["real"])
    agent = Agent(server.model())
    with no_requests():
        with pytest.raises(ProviderError, match="switched off"):
            agent.run("go")
        assert (Agent(ScriptedModel("scripted")).run("go").output, server.requests) == ("scripted", [])
    assert agent.run("go").output == "real"
