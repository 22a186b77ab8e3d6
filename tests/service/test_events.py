import contextlib
import itertools
import json

import pytest
from client import api, path
from in_process import said
from loopback import calls, says
from served import until

from tightrein import Agent, Block, ask, step, tool, workflow


@tool(effect="write")
def refund(order: str) -> str:
    """Pay an order back."""
    return "paid"


def through(events, name):
    seen = []
    for event in events:
        seen.append(event)
        if event[1] == name:
            return seen
    raise AssertionError(seen)


def test_a_stream_resumes_in_another_process_with_nothing_lost_or_repeated(serve, each_journal, monkeypatch):
    monkeypatch.setattr("tightrein.service.events._BATCH", 3)
    child = Agent(serve([calls("refund", order="A1"), "Refunded."]).model(), tools=[refund])

    @workflow
    async def case(text: str) -> str:
        return await step(child, text)

    with api(case) as client:
        client.submit("t/1", agent="case")
        with client.events("t/1") as events:
            before = through(events, "asked")
        pending = client.reach("t/1", "waiting")["pending"][0]
    with api(case) as client:
        with client.events("t/1", before[-1][0]) as events:
            client.decide("t/1", pending["step"], "approve")
            whole = before + list(events)
        assert [name if data.get("run") == "t/1" else f"-{name}" for _, name, data in whole[:-1]] == [
            *("started", "running", "tool_called", "-started", "-running", "-replied", "-asked", "-waiting", "waiting"),
            *("running", "-running", "-tool_called", "-tool_returned", "-replied", "-ended", "tool_returned", "ended"),
        ]
        assert (whole[-1][1], whole[-1][2]["text"], whole[12][2]["tool"]) == ("finished", "Refunded.", "refund")
        for index, (id, _, _) in enumerate(whole[:-1], 1):
            with client.events("t/1", id) as events:
                assert list(events) == whole[index:]
        assert client.get(path("t/1", "events"), headers={"Last-Event-ID": whole[-1][0]}).status_code == 204


def refuse(text):
    raise Block("Not for you.")


def crash(text):
    raise ValueError(text)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "done"),
        ({"output_guards": [refuse]}, "stopped"),
        ({"output_guards": [crash]}, "failed"),
        ({"finish": lambda run: "Rewritten.", "output": list[str]}, "done"),
    ],
)
def test_text_that_is_held_back_reaches_no_stream_and_no_submit_token(serve, options, status):
    child = Agent(serve(["SECRET"]).model(), name="child")
    script = [says("SECRET first", ("child", {"input": "SECRET?"})), '{"result": ["SECRET"]}', '["SECRET"]']
    agent = Agent(serve(script).model(), tools=[child], **options)
    with api(agent) as client:
        client.submit("t1")
        assert "SECRET" in json.dumps(client.reach("t1", status))
        client.headers.update(client.token("submit"))
        for response in (client.get("/runs/t1/events"), client.get("/runs/t1"), client.submit("t1")):
            assert ("SECRET" in response.text) == (not options)
        assert client.get(path(agent.get("t1").children[0].id)).status_code == 404


@workflow
async def asks(question: str) -> int:
    return await ask(question, int)


def test_open_streams_share_their_reads_and_end_with_the_run(monkeypatch):
    asks.run("How many?", id="t1")
    with api(asks) as client, contextlib.ExitStack() as stack:
        streams = [stack.enter_context(client.events("t1")) for _ in range(30)]
        for events in streams:
            through(events, "waiting")
        database, works = client.host.store.database, []
        read = database.read
        monkeypatch.setattr(database, "read", lambda work, **more: works.append(work.func) or read(work, **more))
        until(lambda: [work.__name__ for work in works[-5:]] == ["marks"] * 5)
        assert len(works) < 60
        monkeypatch.undo()
        client.post("/runs/t1/cancel")
        assert {through(events, "finished")[-1][2]["status"] for events in streams} == {"cancelled"}


def test_an_idle_stream_is_kept_alive_until_its_token_is_revoked(monkeypatch):
    monkeypatch.setattr("tightrein.service.events.KEEP_ALIVE_SECONDS", 0.02)
    asks.run("How many?", id="t1")
    with api(asks) as client:
        client.headers.update(client.token("submit", name="brief"))
        with client.events("t1") as events:
            through(events, "keep-alive")
            said("token", "revoke", "brief")
            assert len(list(itertools.islice(events, 500))) < 500
