import json
import socket
import threading
import time

import pytest
from loopback import Raw, calls, delta, says, streams

from tightrein import Agent, Budget, Cascade, Context, Fallback, Memory, Model, Money, Price, Rules, RunFailed, tool
from tightrein.agent import steering
from tightrein.events import Text, Withdrawn

DOWN = Raw(503, {"error": {"message": "overloaded"}})
NOTES = json.dumps({"summary": "Pages were read.", "preferences": []})
FACTS = json.dumps({"facts": [{"topic": "pet", "text": "The user has a cat.", "kind": "conclusion"}], "forget": []})


@tool(effect="read")
def page(number: int) -> str:
    """Reads a page."""
    return f"Page {number}."


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("tightrein.gate.retries.random.uniform", lambda *_: 0)


def always(reply):
    return lambda _: reply


@pytest.mark.parametrize(
    ("reply", "tries"),
    [
        (DOWN, 2),
        (Raw(429, b"slow down"), 2),
        (Raw(429, b"slow down", {"Retry-After": "100"}), 1),
        (Raw(500, b"broken", {"x-should-retry": "false"}), 1),
        (Raw(402, b"pay first"), 1),
    ],
)
def test_an_outage_goes_to_the_next_provider_and_is_recorded(serve, reply, tries):
    first, second = serve(always(reply)), serve([says("Hello.", usage=(100, 10))])
    run = Agent(Fallback(first.model("a"), second.model("b", price=Price(3, 6))), budget=Budget(seconds=5)).run("Hi")
    assert (run.output, run.steps[0].model, len(first.requests), run.cost) == ("Hello.", "b", tries, Money("0.00036"))
    [saving] = run.savings
    assert (saving.measure, saving.cost) == ("fallback", -Money("0.00024"))
    assert f"answered {reply.status}" in saving.reason


def test_a_blip_does_not_change_the_provider(serve):
    run = Agent(Fallback(serve([DOWN, "First."]).model(), serve(["Second."]).model())).run("Hi")
    assert (run.output, run.savings) == ("First.", [])


def test_no_connection_is_an_outage(serve):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        first = Model("a", base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", price=Price(1, 2))
        assert Agent(Fallback(first, serve(["Hello."]).model())).run("Hi").output == "Hello."


def test_a_timeout_is_charged_once_and_not_tried_again(serve):
    over = threading.Event()
    first = serve(lambda _: over.wait(10) and "Late.")
    run = Agent(Fallback(first.model(timeout=0.3), serve(["Hello."]).model())).run("Hi")
    over.set()
    assert (run.output, run.usage.requests, run.usage.estimated) == ("Hello.", 2, 1)


def test_the_text_of_a_broken_stream_is_withdrawn(serve):
    first = serve(always(streams(delta(content="Hel"))))
    second = serve([streams(delta(content="Good day."), delta("stop", (9, 3)), "[DONE]")])
    events = Agent(Fallback(first.model(), second.model())).stream("Hi")
    shown = [getattr(each, "text", "withdrawn") for each in events if isinstance(each, Text | Withdrawn)]
    assert shown == ["Hel", "withdrawn", "Good day."]


@pytest.mark.parametrize(("reply", "reason"), [(Raw(400, b"bad"), "provider"), (Raw(401, b"who?"), "key")])
def test_a_refusal_is_not_an_outage(serve, reply, reason):
    second = serve(["Hello."])
    with pytest.raises(RunFailed) as failure:
        Agent(Fallback(serve([reply]).model(), second.model())).run("Hi")
    assert (failure.value.reason, second.requests) == (reason, [])


def test_with_all_down_the_run_fails_and_can_be_resumed_on_any(serve):
    servers = serve(always(DOWN)), serve([DOWN, DOWN, "Back."]), serve(always(DOWN))
    agent = Agent(Fallback(*(server.model() for server in servers)))
    with pytest.raises(RunFailed, match="503") as failure:
        agent.run("Hi", id="r")
    assert ([len(server.requests) for server in servers], failure.value.run.cost) == ([2, 2, 4], 0)
    assert agent.resume("r").output == "Back."
    # The one that came back is known to be up, though its outage would still be remembered.
    servers[1].script, tried = always("Again."), len(servers[0].requests)
    assert (agent.run("Hi").output, len(servers[0].requests)) == ("Again.", tried)


def test_later_runs_skip_a_dead_provider_and_then_return_to_it(serve, monkeypatch):
    monkeypatch.setattr(steering, "_OUTAGE_SECONDS", 1)
    first = serve([DOWN, DOWN, "First."])
    agent = Agent(Fallback(first.model(), serve(always("Second.")).model()), journal=":memory:")
    assert [agent.run("Hi").output for _ in range(2)] == ["Second."] * 2
    assert len(first.requests) == 2
    time.sleep(1)
    run = agent.run("Hi")
    assert (run.output, run.savings) == ("First.", [])


def test_tool_history_crosses_to_another_wire_and_back(serve, monkeypatch):
    monkeypatch.setattr(steering, "_OUTAGE_SECONDS", 0)
    first, second = serve([calls("page", number=1), DOWN, DOWN, "Both read."]), serve([])
    use = {"type": "tool_use", "id": "toolu_1", "name": "page", "input": {"number": 2}}
    reply = {"type": "message", "content": [use], "stop_reason": "tool_use"}
    second.respond = lambda *_: Raw(200, reply | {"usage": {"input_tokens": 50, "output_tokens": 5}})
    run = Agent(Fallback(first.model("a"), second.model("b", api="messages")), tools=[page]).run("Read")
    assert (run.output, [step.model for step in run.steps]) == ("Both read.", ["a", "b", "a"])
    _, [asked], [result] = (each["content"] for each in second.requests[0]["messages"])
    assert (asked["type"], asked["input"], result["tool_use_id"]) == ("tool_use", {"number": 1}, asked["id"])
    assert first.results() == ["Page 1.", "Page 2."]


def only_steps(*script):
    """Is down for every call without tools, so that such a call is the first to meet the outage."""
    lines = iter(script)
    return lambda request: next(lines) if "tools" in request else DOWN


def reads(count):
    return [*(calls("page", number=number) for number in range(count)), "Done."]


def test_a_summary_falls_back(serve):
    second = serve(lambda request: "Done." if "tools" in request else NOTES)
    route = Fallback(serve(only_steps(*reads(9))).model(), second.model())
    run = Agent(route, tools=[page], context=Context(every=2, keep=1)).run("Read")
    assert "Pages were read." in str(second.requests[-1]["messages"])
    assert (run.output, run.savings[0].measure, run.savings[0].step[1:]) == ("Done.", "fallback", "s1")


def test_a_wrap_up_falls_back(serve):
    route = Fallback(serve(only_steps(*reads(9))).model(), serve(["One page is read."]).model())
    run = Agent(route, tools=[page], budget=Budget(steps=2)).run("Read")
    assert (run.reason, run.text, [saving.step for saving in run.savings]) == ("steps", "One page is read.", ["2w"])


def test_a_memory_call_falls_back(serve):
    memory, route = Memory(), Fallback(serve(only_steps("Nice.")).model(), serve([FACTS]).model())
    Agent(route, tools=[page], memory=memory).run("I have a cat.", scope="ann")
    assert [fact.topic for fact in memory.facts(scope="ann")] == ["pet"]


def test_memory_and_context_take_routes_of_their_own(serve):
    dead, prose = serve(always(DOWN)).model("dead"), serve(always("Sure!")).model("prose")
    memory = Memory(model=Fallback(dead, serve([FACTS]).model("facts")))
    context = Context(every=2, keep=1, model=Cascade(prose, serve(always(NOTES)).model("notes")))
    server = serve(reads(3))
    run = Agent(server.model(), tools=[page], memory=memory, context=context).run("I have a cat.", scope="ann")
    assert {step.model for step in run.steps if not step.key.isdigit()} == {"notes", "facts"}
    assert "Pages were read." in str(server.requests[-1]["messages"])
    assert len(memory.facts(scope="ann")) == 1


def test_a_rule_still_answers_while_the_model_behind_it_is_down(serve):
    rules = Rules({"hours": "From 9 to 6."}, otherwise=serve(always(DOWN)).model())
    agent = Agent(Fallback(rules, serve(always("Hello.")).model()))
    assert [agent.run(said).output for said in ("Hi", "hours?")] == ["Hello.", "From 9 to 6."]


def test_a_level_of_a_cascade_can_have_a_spare(serve):
    cheap = Fallback(serve(always(DOWN)).model(), serve(["wrong"]).model("spare"))
    run = Agent(Cascade(cheap, serve(["right"]).model("dear"), check=lambda text: text == "right")).run("Hi")
    assert [step.model for step in run.steps] == ["spare", "dear"]
    assert "503" in run.savings[0].reason
