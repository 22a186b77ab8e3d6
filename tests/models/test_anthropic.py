"""The Messages wire. What it sends and what it is fed are both held to the anthropic SDK's types."""

import json
import re
from types import SimpleNamespace
from typing import get_args

import msgspec
import pytest
from anthropic.types import Message, RawMessageStreamEvent, StopReason
from anthropic.types.beta.message_create_params import MessageCreateParamsNonStreaming
from conformance.sdk_types import checked, faults
from msgspec.structs import replace

from tightrein import ContentFiltered, ContextOverflow, ProviderError, Usage
from tightrein.messages import Image, Reply, Result, ToolCall, ToolSpec, User
from tightrein.models.anthropic import AnthropicWire
from tightrein.models.wire import StreamFailed

THOUGHT = {"type": "thinking", "thinking": "想一想", "signature": "signed"}
REDACTED = {"type": "redacted_thinking", "data": "sealed"}
COUNTS = {"input_tokens": 20, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 20}
OUTPUT = {"output_tokens": 30, "output_tokens_details": {"thinking_tokens": 9}}
USAGE = Usage(100, 30, cached_tokens=60, cache_write_tokens=20, reasoning_tokens=9, requests=1)


def wire(model="claude-sonnet-5-6", provider="anthropic"):
    return AnthropicWire(model, model, SimpleNamespace(name=provider))


def request(*messages, to=None, tools=(), **more):
    to = to or wire()
    fields, items = to.opening("Be brief.", tools)
    body = json.loads(msgspec.json.encode(fields | more)) | {"max_tokens": 100}
    body[to.list_field] = [json.loads(item) for item in items + to.encode(messages)]
    assert faults(body, MessageCreateParamsNonStreaming) == []
    return body


def contents(*messages, to=None):
    return [turn["content"] for turn in request(*messages, to=to)["messages"]]


def text(words):
    return {"type": "text", "text": words}


def call(id="toolu_1", **input):
    return {"type": "tool_use", "id": id, "name": "find", "input": input}


def message(*content, stop="end_turn", usage=COUNTS | OUTPUT):
    fixed = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-5-6"}
    return checked(fixed | {"content": list(content), "stop_reason": stop, "usage": usage}, Message)


def parse(*content, **more):
    return wire().parse(json.dumps(message(*content, **more)).encode())


def block(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def ending(stop, usage=OUTPUT):
    return {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}


def stream(*events):
    deltas = []
    reader = wire().reader(lambda *delta: deltas.append(delta))
    start = {"type": "message_start", "message": message(stop=None, usage=COUNTS | {"output_tokens": 1})}
    for event in (start, *events):
        reader.feed(json.dumps(checked(event, RawMessageStreamEvent)).encode())
        reader.feed(b'{"type": "ping"}')
    return deltas, reader


def test_the_opening_is_marked_for_the_cache():
    body = request(User("Hi"), tools=[ToolSpec("find", "Finds.", {"type": "object", "properties": {}})])
    assert (body["system"], body["cache_control"]) == ("Be brief.", {"type": "ephemeral"})
    assert body["tools"][0]["input_schema"] == {"type": "object", "properties": {}}


def test_only_models_that_bind_their_thinking_are_asked_to_drop_stale_blocks():
    for model in ("claude-opus-5-6", "claude-haiku-5-5", "claude-fable-5-1", "claude-sonnet-6-20270901"):
        assert request(to=wire(model))["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    for model in ("claude-opus-5", "claude-haiku-4-5-20251001", "claude-opus-5-20260501", "claude-mythos-5-1", "glm"):
        assert "thinking" not in request(to=wire(model))
    assert "thinking" not in request(to=wire(provider="other"))


def test_a_reply_goes_back_whole_and_in_order_after_a_restart():
    content = [THOUGHT, text("One 🙂"), call(z=1, a=[2.5]), REDACTED, text("Two"), call("toolu_2")]
    reply, usage = parse(*content, stop="tool_use")
    assert (reply.text, reply.reasoning, usage) == ("One 🙂Two", "想一想", USAGE)
    assert contents(reply) == [content]
    restarted = msgspec.json.decode(msgspec.json.encode(reply, order="sorted"), type=Reply)
    assert wire().encode([restarted]) == wire().encode([reply])


def test_thinking_goes_neither_to_another_model_nor_with_replaced_text():
    reply, _ = parse(THOUGHT, text("Yes"))
    assert reply.origin == "anthropic:claude-sonnet-5-6"
    assert contents(reply, to=wire("claude-opus-5-6")) == [[text("Yes")]]
    assert contents(replace(reply, text="No!")) == [[text("No!")]]


def test_one_message_holds_a_replys_results_and_no_text_is_blank():
    reply, _ = parse(THOUGHT, text("\n"), call(), call("toolu_2"))
    first, second = reply.calls
    asked, said, results, note, silent = contents(
        User(""), reply, Result(first, "Found"), Result(second, " "), User("Go on"), parse(THOUGHT)[0]
    )
    assert (asked, said, note, silent) == ("(empty)", [THOUGHT, call(), call("toolu_2")], "Go on", [text("(no reply)")])
    assert results == [
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Found"},
        {"type": "tool_result", "tool_use_id": "toolu_2"},
    ]


def test_another_models_ids_become_acceptable_and_distinct():
    calls = [ToolCall(id, "a.b", "{}") for id in ("functions.find:0", "functions.find.0", "x" * 99, "0")]
    history = [message for made in calls for message in (Reply(calls=(made,)), Result(made, "Found"))]
    turns = contents(*history[:-1]) + contents(history[-1])
    ids = [blocks[0]["id"] for blocks in turns[::2]]
    assert ids == [blocks[0]["tool_use_id"] for blocks in turns[1::2]] and len(set(ids)) == len(calls)
    assert all(re.fullmatch(r"[\w-]{1,64}", word) for word in [*ids, turns[0][0]["name"]])


def test_images_go_in_input_and_in_results():
    picture, made = Image(b"png", "image/png", 1, 1), ToolCall("a", "find", "{}")
    asked, _, [result] = contents(User("See", (picture,)), Reply(calls=(made,)), Result(made, "", (picture,)))
    sent = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"}}
    assert asked == [sent, text("See")] and result["content"] == [sent]


@pytest.mark.parametrize("stop", get_args(StopReason))
def test_every_stop_reason(stop):
    if kind := {"refusal": ContentFiltered, "model_context_window_exceeded": ContextOverflow}.get(stop):
        with pytest.raises(kind) as raised:
            parse(call(), stop=stop)
        assert (raised.value.transient, raised.value.billed, raised.value.usage) == (False, True, USAGE)
        return
    said, called = parse(text("Hm"), stop=stop)[0], parse(call(), call("toolu_2"), stop=stop)[0]
    assert said.cut == (stop == "max_tokens")
    assert bool(said.flaw) == (stop in ("pause_turn", "schema_enforcement_failed"))
    flawed = {"max_tokens": [False, True], "schema_enforcement_failed": [True, True]}.get(stop, [False, False])
    assert [bool(made.flaw) for made in called.calls] == flawed


def test_a_schema_is_sent_only_to_models_known_to_take_one():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": []}
    sent = request(**wire().constrain(schema))["output_config"]["format"]["schema"]
    assert sent == schema | {"additionalProperties": False}
    assert wire().constrain({"type": "object"}) == wire("claude-3-haiku").constrain(schema) == {}


def test_a_stream_gives_its_deltas_and_the_same_reply():
    thinking = [{"type": "thinking_delta", "thinking": "想一想"}, {"type": "signature_delta", "signature": "signed"}]
    deltas, reader = stream(
        *block(0, THOUGHT | {"thinking": "", "signature": ""}, *thinking),
        *block(1, REDACTED),
        *block(2, text(""), *({"type": "text_delta", "text": piece} for piece in ("He", "llo"))),
        *block(3, call(), *({"type": "input_json_delta", "partial_json": piece} for piece in ("", '{"n"', ": 1}"))),
        *block(4, call("toolu_2")),
        ending(None, {"output_tokens": 12}),
        ending("tool_use"),
        {"type": "message_stop"},
    )
    assert deltas == [("reasoning", "想一想"), ("text", "He"), ("text", "llo")]
    assert reader.finish() == parse(THOUGHT, REDACTED, text("Hello"), call(n=1), call("toolu_2"), stop="tool_use")


def test_thinking_that_was_cut_before_its_signature_does_not_go_back():
    _, reader = stream(*block(0, THOUGHT | {"signature": ""}), *block(1, text("Hm")), ending("max_tokens"))
    assert contents(reader.finish()[0]) == [[text("Hm")]]


def test_a_stream_that_stops_or_errs_is_a_failure():
    _, reader = stream(*block(0, text("He")))
    with pytest.raises(ProviderError) as raised:
        reader.finish()
    assert raised.value.transient and raised.value.billed and raised.value.usage is None
    with pytest.raises(StreamFailed):
        reader.feed(b'{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}')
