import asyncio
import contextlib
import json
import threading

import pytest
from loopback import Raw

from tightrein import Agent, Budget, OutOfCredit, events, tool
from tightrein.testing import ScriptedModel, call


def streamed(*pieces, finish="stop"):
    chunks = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces]
    usage = {"prompt_tokens": 10, "completion_tokens": len(pieces)}
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage}] * bool(finish)
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n" * bool(finish)
    return Raw(200, body.encode(), {"Content-Type": "text/event-stream"})


@pytest.fixture(params=["stream", "astream"])
def collect(request):
    async def gather(stream):
        return [event async for event in stream]

    def collect(agent, *args, **options):
        stream = getattr(agent, request.param)(*args, **options)
        return list(stream) if request.param == "stream" else asyncio.run(gather(stream))

    return collect


def kinds(seen):
    return [type(event).__name__ for event in seen]


def shown(seen):
    text = ""
    for event in seen:
        if isinstance(event, events.Text):
            text += event.text
        elif isinstance(event, events.ToolCalled | events.Withdrawn):
            text = ""
    return text


def test_a_stream_parks_and_goes_on_under_the_same_id(collect):
    tools = [tool(lambda n: n * 2, name="look"), tool(lambda: "paid", name="pay", effect="write")]
    agent = Agent(ScriptedModel([call("look", n=2), call("pay"), "Done."]), tools=tools)
    first = collect(agent, "go", id="t")
    assert kinds(first) == ["Replied", "ToolCalled", "ToolReturned", "Replied", "ToolCalled", "Waiting", "Finished"]
    assert (first[1].arguments, first[2].result, first[-1].run.status) == ({"n": 2}, "4", "waiting")
    first[-2].pending.approve()
    assert kinds(collect(agent, "go", id="t")) == ["ToolReturned", "Text", "Replied", "Finished"]
    again = collect(agent, "go", id="t")
    assert (kinds(again), shown(again)) == (["Text", "Finished"], "Done.")


def test_text_arrives_in_pieces_and_a_cut_attempt_is_withdrawn(collect, serve):
    server = serve([streamed("The total ", "is 4", finish=None), streamed("The total ", "is 42")])
    seen = collect(Agent(server.model()), "sum")
    assert kinds(seen) == ["Text", "Text", "Withdrawn", "Text", "Text", "Replied", "Finished"]
    assert shown(seen) == seen[-1].run.output == "The total is 42"


@pytest.mark.parametrize(
    ("script", "options", "text"),
    [
        (["wrong", "right"], {"validate": lambda text: text == "right"}, "right"),
        (['{"value": 3}'], {"output": int}, "3"),
        (["a draft"], {"finish": lambda _: "by code"}, "by code"),
        ([call("look"), "so far"], {"tools": [tool(lambda: 1, name="look")], "budget": Budget(steps=2)}, "so far"),
    ],
)
def test_the_text_shown_is_the_text_that_the_run_ends_with(collect, script, options, text):
    seen = collect(Agent(ScriptedModel(script), **options), "go")
    assert shown(seen) == seen[-1].run.text == text


def test_a_failure_is_raised_from_the_stream(collect):
    with pytest.raises(OutOfCredit) as failure:
        collect(Agent(ScriptedModel([OutOfCredit("empty")])), "go")
    assert failure.value.run.status == "failed"


def test_a_result_is_in_the_journal_by_the_time_it_is_shown():
    agent = Agent(ScriptedModel([call("ship"), "ok"]), tools=[tool(lambda: "S-1", name="ship")])
    returned = (event for event in agent.stream("go", id="t") if isinstance(event, events.ToolReturned))
    assert [agent.get("t").steps[0].calls[0].result for _ in returned] == ["S-1"]


@pytest.mark.parametrize("interface", ["stream", "astream"])
def test_closing_a_stream_lets_a_running_write_finish_and_starts_nothing_more(interface):
    began, paid = threading.Event(), []

    @tool(effect="write", approve=False)
    async def pay(to: str):
        began.set()
        await asyncio.sleep(0.3)
        paid.append(to)

    async def leave():
        async with contextlib.aclosing(agent.astream("go", id="t")) as stream:
            await anext(stream)
            await asyncio.to_thread(began.wait, 10)

    agent = Agent(ScriptedModel([call("pay", to="a"), call("pay", to="b"), "ok"]), tools=[pay])
    if interface == "astream":
        asyncio.run(leave())
    else:
        with contextlib.closing(agent.stream("go", id="t")) as stream:
            next(stream), began.wait(10)
    assert (agent.get("t").reason, paid) == ("interrupted", ["a"])
    assert (agent.resume("t").output, paid) == ("ok", ["a", "b"])
