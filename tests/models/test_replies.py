"""Odd and damaged replies from a model with native tool calling."""

import json
import subprocess
import sys

import pytest
from loopback import Raw, calls, says

from tightrein import Agent, OutOfCredit, tool

WRITTEN = '{"name":"stock","arguments":{"sku":"K7"}}'


@pytest.fixture
def ran():
    return []


@pytest.fixture
def run(serve, ran):
    def list_depots():
        ran.append(())

    def stock(sku: str, note: str = ""):
        ran.append((sku, note) if note else sku)
        return 3

    def run(*script, **options):
        server = serve(list(script))
        return Agent(server.model(), tools=[list_depots, tool(stock, **options)]).run("go"), server

    return run


def replayed(server):
    messages = server.requests[-1]["messages"]
    return [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]


def completion(message, **more):
    return Raw(200, {"choices": [{"message": message, "finish_reason": "stop"}], **more})


@pytest.mark.parametrize("arguments", ["", " \n", "null", '""', '"{}"', None])
def test_row_1_empty_arguments_are_an_empty_object(run, ran, arguments):
    call = {"id": "a", "function": {"name": "list_depots", "arguments": arguments}}
    _, server = run(completion({"tool_calls": [call]}), "ok")
    assert (ran, replayed(server), len(server.requests)) == ([()], ["{}"], 2)


@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps('{"sku":"K7"}'),
        json.dumps(json.dumps('{"sku":"K7"}')),
        {"sku": "K7"},
        '```json\n{"sku": "K7",}\n```',
        "{'sku': 'K7'}",
    ],
)
def test_row_2_arguments_encoded_too_often_or_too_little_are_replayed_as_an_object(run, ran, arguments):
    _, server = run(completion({"tool_calls": [{"function": {"name": "stock", "arguments": arguments}}]}), "ok")
    assert (ran, replayed(server)) == (["K7"], ['{"sku":"K7"}'])


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        f"[{WRITTEN}]",
        f"```json\n{WRITTEN}\n```",
        f"<think>hm</think>\n<tool_call>\n{WRITTEN}\n</tool_call>",
        f"<tool_call>{WRITTEN}</tool_call>\n<tool_call>{WRITTEN}</tool_call>",
        f'{{"type":"function","function":{WRITTEN}}}',
        WRITTEN.replace("arguments", "parameters"),
    ],
)
def test_row_3_a_call_written_as_text_is_run(run, ran, text):
    assert (run(text, "three")[0].output, ran) == ("three", ["K7"])


def test_row_3_a_written_call_is_validated_and_approved_like_any_other(run, ran):
    waiting, server = run(WRITTEN.replace("sku", "id"), WRITTEN, effect="write")
    assert "sku: Field required" in server.results()[0]
    assert (waiting.pending[0].arguments["sku"], ran) == ("K7", [])


@pytest.mark.parametrize(
    "text",
    [
        f"You could send {WRITTEN}",
        f"{WRITTEN} is the format.",
        f"<tool_call>{WRITTEN}</tool_call> is the format.",
        WRITTEN.replace("stock", "Alice"),
        '{"name":"stock","arguments":{},"age":3}',
        "[]",
        pytest.param("<tool_call>" * 200_000, id="endless tags"),
        pytest.param("{" + " " * 1_000_000 + "x", id="endless spaces"),
    ],
)
def test_row_3_text_that_only_resembles_a_call_is_the_answer(run, ran, text):
    assert (run(text)[0].output, ran) == (text, [])


@pytest.mark.parametrize("arguments", ['{"sku":"K', '{"sku":12', '{"sku":"K7"}', ""])
def test_row_4_a_call_cut_off_by_the_cap_is_not_run_but_those_before_it_are(run, ran, arguments):
    _, server = run(says(None, ("list_depots", {}), ("stock", arguments), finish="length"), "ok")
    assert ran == [()] and "cut off" in server.results()[1] and replayed(server) == ["{}", "{}"]


@pytest.mark.parametrize("arguments", ['{"sku":12', '{"sku":"K7"}{"sku":"K8"}', '["K7"]', "K7", '{"sku":NaN}'])
def test_row_4_broken_arguments_are_not_run_whatever_the_finish_reason(run, ran, arguments):
    _, server = run(says(None, ("stock", arguments)), "ok")
    assert ran == [] and "not a JSON object" in server.results()[0]


@pytest.mark.parametrize("name", ["fetch_stock", "", "__import__", "functions.stock"])
def test_row_5_an_unknown_tool_gets_an_error_that_lists_the_real_ones(run, ran, name):
    done, server = run(calls(name, sku="K7"), calls("stock", sku="K7"), "paid")
    assert (done.output, ran) == ("paid", ["K7"]) and "list_depots, stock" in server.results()[0]


def test_row_6_full_width_syntax_is_mended_and_the_values_are_left_alone(run, ran):
    run(says(None, ("stock", "{“sku”：“成都”，“note”：“雨，带伞”}")), "ok")
    assert ran == [("成都", "雨，带伞")]


@pytest.mark.parametrize("id", ["", "same"])
def test_calls_with_missing_or_repeated_ids_get_their_own(run, id):
    _, server = run(says(None, ("stock", {"sku": "A"}, id), ("stock", {"sku": "B"}, id)), "ok")
    assert len({message["tool_call_id"] for message in server.requests[1]["messages"][-2:]} - {""}) == 2


@pytest.mark.parametrize(
    ("reply", "output"),
    [
        (completion({"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}), "ab"),
        (completion({"content": None, "refusal": "I cannot."}), "I cannot."),
        (completion({"content": "<think>hm</think>\n\nok", "tool_calls": None}), "ok"),
        (completion({"content": "ok\ud83d"}), "ok?"),
        (Raw(200, b'\n\n{"choices":[{"message":{"content":"ok\xe4"}}]}'), "ok\ufffd"),
    ],
)
def test_an_answer_in_an_odd_shape_is_read_without_another_request(run, reply, output):
    done, server = run(reply)
    assert (done.output, len(server.requests)) == (output, 1)


def test_provider_fields_on_a_call_go_back_verbatim(run):
    call = {"id": "a", "function": {"name": "list_depots"}, "extra_content": {"google": {"thought_signature": "c2ln"}}}
    _, server = run(completion({"tool_calls": [call]}), "ok")
    assert server.requests[1]["messages"][-2]["tool_calls"][0]["extra_content"] == call["extra_content"]


def as_deepseek(*script):
    lines = iter(script)

    def answer(request):
        assistants = [message for message in request["messages"] if message["role"] == "assistant"]
        assert "tools" not in request or all(isinstance(each.get("reasoning_content"), str) for each in assistants)
        assert request["max_tokens"] <= 384_000 and request.get("tool_choice", "auto") in ("auto", "none")
        assert request.get("response_format", {}).get("type") != "json_schema" and "temperature" not in request
        assert request["model"] == "deepseek-flash"
        return next(lines)

    return answer


def stock(sku: str):
    return 3


RESUME = """
import sys
from tightrein import Agent, Model
def stock(sku: str): ...
print(Agent(Model(sys.argv[1], base_url=sys.argv[2]), tools=[stock]).resume("r").output)
"""


@pytest.mark.parametrize("name", ["deepseek:deepseek-flash", "other"])
def test_row_9_reasoning_goes_back_with_its_call_also_after_a_restart(serve, name):
    script = [says(None, ("stock", {"sku": "K7"}), reasoning_content="check stock first"), Raw(402), "ok"]
    server = serve(script if name == "other" else as_deepseek(*script))
    with pytest.raises(OutOfCredit):
        Agent(server.model(name), tools=[stock]).run("go", id="r")
    assert subprocess.check_output([sys.executable, "-c", RESUME, name, server.url]) == b"ok\n"
    assert [each["messages"][2]["reasoning_content"] for each in server.requests[1:]] == ["check stock first"] * 2


def test_row_9_deepseek_gets_reasoning_on_answers_and_on_turns_from_another_model(serve):
    other = serve([calls("stock", sku="K7"), "three"])
    deepseek = serve(as_deepseek(says("yes", reasoning_content="easy"), "bye"))
    Agent(other.model(), tools=[stock]).run("K7?", session="s")
    for text in ("Sure?", "Thanks"):
        Agent(deepseek.model("deepseek:deepseek-flash"), tools=[stock]).run(text, session="s")
    sent = [each["reasoning_content"] for each in deepseek.requests[-1]["messages"] if each["role"] == "assistant"]
    assert sent == ["", "", "easy"] and "reasoning_content" not in other.requests[-1]["messages"][2]


def test_deepseek_in_text_mode_is_not_sent_a_json_schema(serve):
    server = serve(as_deepseek("Final Answer: ok"))
    assert Agent(server.model("deepseek:deepseek-flash", tool_mode="text"), tools=[stock]).run("go").output == "ok"
