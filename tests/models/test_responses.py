"""The Responses wire. What it sends and what it is fed are both held to the openai SDK's types."""

import json
from types import SimpleNamespace

import msgspec
import pytest
from conformance.sdk_types import checked, faults
from msgspec.structs import replace
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from tightrein import ContentFiltered, ProviderError, Usage
from tightrein.messages import Image, Reply, Result, ToolCall, ToolSpec, User
from tightrein.models.responses import ResponsesWire
from tightrein.models.wire import StreamFailed


def wire(model="gpt-6-luna", provider="openai"):
    return ResponsesWire(model, model, SimpleNamespace(name=provider))


def request(*messages, to=None, tools=(), **more):
    to = to or wire()
    fields, items = to.opening("Be brief.", tools)
    body = json.loads(msgspec.json.encode(fields | more))
    body[to.list_field] = [json.loads(item) for item in items + to.encode(messages)]
    assert faults(body, ResponseCreateParamsNonStreaming) == []
    return body


def message(text, phase="final_answer"):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    fixed = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return fixed | {"phase": phase, "content": content}


def call(arguments='{"n":1}', id="1"):
    return {"type": "function_call", "id": f"fc_{id}", "call_id": f"call_{id}", "name": "find", "arguments": arguments}


THOUGHT = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "想一想"}],
    "encrypted_content": "sealed",
}
USAGE = Usage(100, 30, cached_tokens=60, cache_write_tokens=20, reasoning_tokens=9, requests=1)


def response(*output, status="completed", **more):
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 20},
        "output_tokens": 30,
        "output_tokens_details": {"reasoning_tokens": 9},
        "total_tokens": 130,
    }
    fixed = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-6-luna", "tool_choice": "auto"}
    fields = {"tools": [], "parallel_tool_calls": True, "status": status, "output": list(output), "usage": usage}
    return checked(fixed | fields | more, Response)


def parse(*output, **more):
    return wire().parse(json.dumps(response(*output, **more)).encode())


def stream(*events):
    deltas = []
    reader = wire().reader(lambda *delta: deltas.append(delta))
    for number, event in enumerate(events):
        reader.feed(json.dumps(checked(event | {"sequence_number": number}, ResponseStreamEvent)).encode())
    return deltas, reader


def test_nothing_is_stored_and_tools_are_not_strict():
    body = request(User("Hi"), tools=[ToolSpec("find", "Finds.", {"type": "object", "properties": {}})])
    assert (body["store"], body["service_tier"], body["include"]) == (False, "default", ["reasoning.encrypted_content"])
    assert body["instructions"] == "Be brief." and body["tools"][0]["strict"] is False
    assert "service_tier" not in request(to=wire(provider="other"))
    assert "include" not in request(to=wire("gpt-4.1"))


def test_a_reply_goes_back_whole_and_in_order_after_a_restart():
    output = [THOUGHT, message("One 🙂", "commentary"), call(), message("Two"), call(id="2")]
    reply, usage = parse(*output)
    assert (reply.text, reply.reasoning, reply.origin, usage) == ("One 🙂Two", "想一想", "openai:gpt-6-luna", USAGE)
    assert request(reply)["input"] == output
    restarted = msgspec.json.decode(msgspec.json.encode(reply, order="sorted"), type=Reply)
    assert wire().encode([restarted]) == wire().encode([reply])


def test_arguments_go_back_repaired():
    assert request(parse(THOUGHT, call('```json\n{"n": 1,}\n```'))[0])["input"] == [THOUGHT, call()]


@pytest.mark.parametrize("to", [wire("gpt-6.2-sol"), wire(provider="other")])
def test_another_model_gets_only_the_text_and_the_calls(to):
    said, called = request(parse(THOUGHT, message("Hm"), call())[0], to=to)["input"]
    assert said == {"role": "assistant", "content": "Hm"} and "id" not in called


def test_a_reply_that_the_runtime_changed_is_rebuilt():
    reply, _ = parse(THOUGHT, message("Yes"))
    assert request(replace(reply, text="No!"))["input"] == [{"role": "assistant", "content": "No!"}]
    found = request(replace(reply, text="", calls=(ToolCall("a", "find", "{}"),)))["input"]
    assert [item["type"] for item in found] == ["function_call"]


def test_reasoning_that_cannot_go_back_takes_the_ids_with_it():
    reply, _ = parse(THOUGHT | {"encrypted_content": None}, message("Hm", "commentary"), call())
    said, called = request(reply)["input"]
    assert said == {"role": "assistant", "content": "Hm", "phase": "commentary"} and "id" not in called


def test_a_cut_reply_runs_no_half_call_and_sends_back_no_lone_reasoning():
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    reply, usage = parse(call(), call('{"n', id="2"), **cut)
    assert reply.cut and usage == USAGE and [bool(each.flaw) for each in reply.calls] == [False, True]
    assert request(parse(THOUGHT, **cut)[0])["input"] == [{"role": "assistant", "content": "(no reply)"}]
    assert request(parse(call(), THOUGHT, **cut)[0])["input"] == [call()]


@pytest.mark.parametrize(
    ("status", "why", "kind", "transient"),
    [
        ("incomplete", "content_filter", ContentFiltered, False),
        ("incomplete", "reasoning_deadline_exceeded", ProviderError, True),
        ("failed", "server_error", ProviderError, True),
        ("failed", "bio_policy", ContentFiltered, False),
        ("failed", "invalid_prompt", ContentFiltered, False),
        ("failed", "invalid_image", ProviderError, False),
    ],
)
def test_a_failure_under_status_200_keeps_its_usage(status, why, kind, transient):
    cause = (
        {"error": {"code": why, "message": "No."}} if status == "failed" else {"incomplete_details": {"reason": why}}
    )
    _, reader = stream({"type": f"response.{status}", "response": response(call(), status=status, **cause)})
    for read in (reader.finish, lambda: parse(call(), status=status, **cause)):
        with pytest.raises(kind, match=why) as raised:
            read()
        assert (raised.value.transient, raised.value.billed, raised.value.usage) == (transient, True, USAGE)


def test_a_refusal_in_words_is_the_text():
    assert parse(message("") | {"content": [{"type": "refusal", "refusal": "I cannot."}]})[0].text == "I cannot."


def test_a_paid_reply_survives_half_a_character_and_unreadable_usage():
    reply, usage = wire().parse(json.dumps(response(message("a\ud83d")) | {"usage": {"input_tokens": -1}}).encode())
    assert (reply.text, usage) == ("a?", None)
    with pytest.raises(ProviderError, match="cannot be read"):
        wire().parse(b"<html>")


def test_images_go_in_input_and_in_results():
    picture, made = Image(b"png", "image/png", 1, 1), ToolCall("a", "find", "{}")
    asked, _, result = request(User("See", (picture,)), Reply(calls=(made,)), Result(made, "", (picture,)))["input"]
    sent = {"type": "input_image", "image_url": "data:image/png;base64,cG5n", "detail": "auto"}
    assert asked["content"] == [{"type": "input_text", "text": "See"}, sent] and result["output"] == [sent]


def test_a_schema_is_strict_or_not_sent():
    fields = wire().constrain({"type": "object", "properties": {"n": {"type": "integer", "default": 1}}})
    format = request(**fields)["text"]["format"]
    assert format["strict"] and format["schema"]["required"] == ["n"]
    assert wire().constrain({"type": "object"}) == {}


TEXT = {"type": "response.output_text.delta", "item_id": "m", "output_index": 1, "content_index": 0, "logprobs": []}


def test_a_stream_gives_its_deltas_and_takes_reasoning_from_the_done_item():
    early = THOUGHT | {"encrypted_content": "sea"}
    summary = {"type": "response.reasoning_summary_text.delta", "item_id": "r", "output_index": 0, "summary_index": 0}
    deltas, reader = stream(
        {"type": "response.output_item.added", "output_index": 0, "item": early},
        summary | {"delta": "想一想"},
        {"type": "response.output_item.done", "output_index": 0, "item": THOUGHT},
        TEXT | {"delta": "He"},
        TEXT | {"delta": "llo"},
        {"type": "response.function_call_arguments.delta", "item_id": "f", "output_index": 2, "delta": "{"},
        {"type": "response.completed", "response": response(early, message("Hello"), call())},
    )
    reader.feed(b"[DONE]")
    assert deltas == [("reasoning", "想一想"), ("text", "He"), ("text", "llo")]
    assert reader.finish() == parse(THOUGHT, message("Hello"), call())


def test_a_stream_that_stops_or_errs_is_a_failure():
    with pytest.raises(ProviderError) as raised:
        stream(TEXT | {"delta": "He"})[1].finish()
    assert raised.value.transient and raised.value.billed and raised.value.usage is None
    with pytest.raises(StreamFailed):
        stream({"type": "error", "code": "server_error", "message": "Oops."})
