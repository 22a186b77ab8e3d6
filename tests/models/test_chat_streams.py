"""Streamed chat completions, and what a caller is shown of them."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st
from loopback import Raw, delta, says, streams

from tightrein import ContentFiltered, Model, ProviderError, Usage
from tightrein.messages import ToolSpec, User
from tightrein.models.chat import ChatWire
from tightrein.models.prompt import Opening, Prompt
from tightrein.models.providers import COMPATIBLE
from tightrein.models.sse import Events
from tightrein.testing import ScriptedModel

TRACK = ToolSpec("track", "Where a parcel is.", {"type": "object", "properties": {"id": {"type": "string"}}})
STOP = delta("stop")


def stream(model: Model, tools=()):
    prompt, shown = Prompt(Opening(model, "", tools), [User("go")]), []
    prompt.on_delta = lambda *piece: shown.append(piece)
    return *asyncio.run(prompt.send(100)), shown


def text(*pieces):
    return streams(*(delta(content=piece) for piece in pieces), STOP, "[DONE]")


def piece(name=None, arguments="", **labels):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **labels}])


def divided(whole, cuts):
    ends = sorted([0, *cuts, len(whole)])
    return [whole[start:end] for start, end in pairwise(ends)]


@given(st.lists(st.integers(0, 80)))
def test_events_are_the_same_wherever_the_body_is_divided(cuts):
    body, found = ": ping\n\nevent: a\r\ndata: 成都\r\n\r\ndata:1\ndata: 2\nid: 7\n\n\n\ndata: last".encode(), []
    events = Events(found.append)
    for part in divided(body, cuts):
        events.feed(part)
    events.close()
    assert found == ["成都".encode(), b"1\n2", b"last"]


@given(
    st.sampled_from([" <think>a < b</think>\n\nSo <think>.", "<thin ice", "<think>never ends </th", "<t"]),
    st.lists(st.integers(0, 40)),
)
def test_a_leading_think_block_streams_as_reasoning_wherever_it_is_divided(whole, cuts):
    shown = {"text": "", "reasoning": ""}
    reader = ChatWire("m", "m", COMPATIBLE).reader(lambda kind, part: shown.update({kind: shown[kind] + part}))
    for frame in text(*divided(whole, cuts)).body.split(b"\n\n")[:-1]:
        reader.feed(frame.removeprefix(b"data: "))
    reply, _ = reader.finish()
    assert shown == {"text": reply.text, "reasoning": reply.reasoning or ""}


def test_running_totals_are_not_summed(serve):
    server = serve([streams(*(delta(usage=(40, n), content="a") for n in (1, 2, 3)), STOP)])
    reply, usage, shown = stream(server.model())
    assert (reply.text, usage, shown) == ("aaa", Usage(40, 3, requests=1), [("text", "a")] * 3)


@pytest.mark.parametrize(
    "chunks",
    [
        [
            piece("track", index=0, id="a"),
            piece("", '{"id":"1"}', index=0, id=""),
            piece("track", '{"id":"2"}', index=1),
        ],
        [piece("track", '{"id":"1"}'), piece("track", '{"id"'), piece(None, ':"2"}')],
        [piece("track", '{"id":"1"}', index=0, id="a"), piece("track", '{"id":"2"}', index=0, id="b")],
        [piece("track", '{"id":"1"}', id="a"), piece("track", {"id": "2"}, id="a")],
        [piece("track", '{"id"', index=0), piece("track", '{"id":"2"}', index=1), piece("track", ':"1"}', index=0)],
    ],
    ids=["empty ids", "no index", "one index", "one id", "interleaved"],
)
def test_calls_are_put_together(serve, chunks):
    reply, _, shown = stream(serve([streams(*chunks, STOP)]).model(), [TRACK])
    assert [(call.name, call.arguments) for call in reply.calls] == [("track", '{"id":"1"}'), ("track", '{"id":"2"}')]
    assert len({call.id for call in reply.calls}) == 2 and shown == []


@pytest.mark.parametrize(
    ("name", "ending", "kind"),
    [
        ("m", b"", ProviderError),
        ("m", b"data: [DONE]\n\n", ProviderError),
        ("ollama:m", b"", ProviderError),
        ("m", b'data: {"choi', ProviderError),
        ("m", b'event: error\ndata: {"message": "overloaded"}\n\n', ProviderError),
        ("m", b'data: {"error": {"code": "data_inspection_failed"}}\n\n', ContentFiltered),
    ],
)
def test_a_stream_that_breaks_off_is_a_billed_failure(serve, name, ending, kind):
    with pytest.raises(kind) as caught:
        stream(serve([Raw(200, streams(delta(content="The total is 4")).body + ending)]).model(name))
    assert (type(caught.value), caught.value.billed, caught.value.transient) == (kind, True, kind is ProviderError)


def test_a_cut_stream_keeps_the_input_that_it_reported(serve):
    prompt = Prompt(Opening(serve([streams(delta(usage=(1000, 1), content="a"))]).model(), "", []), [User("go")])
    prompt.on_delta = lambda *_: None
    with pytest.raises(ProviderError):
        asyncio.run(prompt.send(100))
    assert prompt.reported_input == 1000


def test_ollama_may_end_without_a_finish_reason(serve):
    assert stream(serve([streams(delta(content="ok"), "[DONE]")]).model("ollama:m"))[0].text == "ok"


def test_plain_json_in_answer_to_a_streamed_request_is_shown_whole(serve):
    for model in (serve([says("<think>hm</think>ok")]).model(), ScriptedModel("<think>hm</think>ok")):
        assert stream(model)[2] == [("reasoning", "hm"), ("text", "ok")]


def test_stream_options_is_dropped_where_it_is_refused(serve):
    server = serve([Raw(400, {"error": {"message": "Unknown field stream_options"}}), text("ok")])
    assert stream(server.model())[0].text == "ok"
    assert [(each["stream"], "stream_options" in each) for each in server.requests] == [(True, True), (True, False)]


@pytest.mark.parametrize(
    ("mode", "tools", "pieces", "shown"),
    [
        ("native", [TRACK], ["<tool", '_call>{"name": "track", "arguments": {}}</tool_call>'], []),
        ("native", [TRACK], ['{"city"', ': "成都"}'], [("text", '{"city": "成都"}')]),
        ("native", [TRACK], ["<", "b>", "!"], [("text", "<b>"), ("text", "!")]),
        ("text", [TRACK], ["Thought: easy\nFinal ", "Answer: 42"], [("text", "42")]),
        ("text", [TRACK], ["Thought: look\nAction: track\n", "Action Input: {}"], [("reasoning", "look")]),
        ("text", [TRACK], ["Thought: ", "and no more"], []),
        ("text", [], ["Final ", "Answer: 42"], [("text", "42")]),
        ("text", [], ["It is ", "42"], [("text", "It is "), ("text", "42")]),
    ],
)
def test_protocol_is_never_shown_as_the_answer(serve, mode, tools, pieces, shown):
    assert stream(serve([text(*pieces)]).model(tool_mode=mode), tools)[2] == shown


def test_openrouters_reasoning_blocks_are_kept_whole(serve):
    parts = [{"text": "a"}, {"text": "b"}, {"signature": "s"}]
    chunks = [delta(reasoning_details=[{"type": "reasoning.text", "index": 0, **part}]) for part in parts]
    reply, _, _ = stream(serve([streams(*chunks, STOP)]).model("openrouter:m"))
    assert reply.native == {
        "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}]
    }
