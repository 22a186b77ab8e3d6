"""`tool_mode="text"`, for a server without tool calling."""

import json

import jsonschema
import pytest
from loopback import Raw, says
from pydantic import create_model

from tightrein import Agent, tool

CALL = 'Action: stock\nAction Input: {"sku": "K7"}'
OBJECT = '{"Thought": "look", "Action": "stock", "Action Input": {"sku": "K7"}}'


@pytest.fixture
def ran():
    return []


@pytest.fixture
def run(serve, ran):
    def stock(sku: str):
        """Counts what is on the shelf."""
        ran.append(sku)
        return "seventeen"

    def run(*script, input="How many K7?", tools=(), **options):
        server = serve(script[0] if callable(script[0]) else script)
        done = Agent(server.model(tool_mode="text"), tools=[tool(stock, **options), *tools]).run(input)
        for request in server.requests:
            assert "tools" not in request
            assert all(each["role"] != "tool" and "tool_calls" not in each for each in request["messages"])
        return done, server

    return run


def schema_in(server):
    return jsonschema.Draft202012Validator(server.requests[0]["response_format"]["json_schema"]["schema"])


def fits(server, reply):
    """Whether the schema admits the reply, with a thought or without."""
    return any(schema_in(server).is_valid(thought | reply) for thought in ({}, {"Thought": "so"}, {"思考": "好"}))


@pytest.mark.parametrize(
    "text",
    [
        f"Thought: I should look.\n{CALL}",
        '**Action:** `stock`\n**Action Input:**\n```json\n{"sku": "K7"}\n```',
        "action: stock\naction_input: {'sku': 'K7'}",
        "思考：查一下\n行动：stock\n行动输入：{“sku”：“K7”}",
        OBJECT,
        f"```json\n{OBJECT}\n```",
        '{"思考": "查", "行动": "stock", "行动输入": "{\\"sku\\": \\"K7\\"}"}',
        '{"name": "stock", "arguments": {"sku": "K7"}}',
        f"<think>Final Answer: invented</think>{CALL}",
        f"{CALL}\nObservation: invented\nThought: done\nFinal Answer: invented",
        f"{CALL}\nFinal Answer: invented",
        '行动：stock\n行动输入：{"sku": "K7"}\n观察：invented\n最终答案：invented',
        OBJECT[:-1] + ', "Observation": "invented", "Final Answer": "invented"}',
    ],
)
def test_a_call_in_any_form_runs_and_what_the_model_invents_after_it_is_dropped(run, ran, text):
    done, server = run(text, "Final Answer: 17")
    *_, said, observed = server.requests[1]["messages"]
    assert (done.output, ran) == ("17", ["K7"])
    assert "K7" in said["content"] and "invented" not in said["content"] and "seventeen" in observed["content"]


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("Thought: easy\nFinal Answer: One.\nAction: none needed", "One.\nAction: none needed"),
        ("思考：够了\n最终答案：十七件", "十七件"),
        ('{"Thought": "easy", "Final Answer": "17"}', "17"),
        ('{"最终答案": 0}', "0"),
        ('{"action": "Final Answer", "action_input": "17"}', "17"),
        ("There are 17.", "There are 17."),
        ('{"count": 17}', '{"count": 17}'),
    ],
)
def test_an_answer_is_given_without_its_labels(run, ran, text, output):
    assert (run(text)[0].output, ran) == (output, [])


@pytest.mark.parametrize(
    "text",
    [
        "Action: None\nFinal Answer: 17",
        "行动：无\n行动输入：无\n最终答案：17",
        "Action: Final Answer\nFinal Answer: 17",
    ],
)
def test_an_answer_may_follow_an_action_that_calls_nothing(run, text):
    assert run(text)[0].output == "17"


@pytest.mark.parametrize("text", [CALL, CALL[:-3], "Action: stock", OBJECT[:-4]])
def test_a_call_cut_off_by_the_cap_is_neither_run_nor_the_answer(run, ran, text):
    done, _ = run(says(text, finish="length"), "Final Answer: sorry")
    assert ran == [] and "Action" not in done.text


@pytest.mark.parametrize(
    "text",
    [
        "Thought: hm",
        "Final Answer:",
        '{"Thought": "hm"}',
        OBJECT[:-2],
        "Action: stock\nAction Input: {sku",
        "Action: shelf\nAction Input: {}",
        'Action: stock\nAction Input: {"id": 1}',
    ],
)
def test_a_malformed_reply_is_corrected_and_the_run_goes_on(run, ran, text):
    done, server = run(text, CALL, "Final Answer: 17")
    assert (done.output, ran) == ("17", ["K7"])
    assert [each["role"] for each in server.requests[1]["messages"]] == ["system", "user", "assistant", "user"]


def test_a_write_waits_for_approval(run, ran):
    assert (run(CALL, effect="write")[0].pending[0].arguments, ran) == ({"sku": "K7"}, [])


@pytest.mark.parametrize(
    ("input", "action", "arguments", "answer"),
    [("How many K7?", "Action", "Action Input", "Final Answer"), ("K7 还有多少库存？", "行动", "行动输入", "最终答案")],
)
def test_the_guide_and_the_schema_are_in_the_language_of_the_user(run, input, action, arguments, answer):
    _, server = run("ok", input=input)
    guide = server.requests[0]["messages"][0]["content"]
    assert all(word in guide for word in (arguments, answer, "stock", "sku", "Counts what is on the shelf"))
    assert fits(server, {action: "stock", arguments: {"sku": "K7"}})
    assert fits(server, {answer: "17"}) or fits(server, {action: answer, arguments: "17"})
    assert not fits(server, {action: "shelf", arguments: {"sku": "K7"}})
    assert not fits(server, {action: "stock", arguments: {"id": 1}})


def test_two_tools_may_have_recursive_models_of_one_name(run):
    def walker(name, kind):
        node = create_model("Node", value=kind, next=("Node | None", None))
        schema = {"properties": {"node": {"$ref": "#/$defs/Node"}}, "$defs": node.model_json_schema()["$defs"]}
        return tool(lambda **_: None, name=name, schema=schema)

    _, server = run("ok", tools=[walker("numbers", int), walker("words", str)])
    for name, value in (("numbers", 1), ("words", "a")):
        assert fits(server, {"Action": name, "Action Input": {"node": {"value": value, "next": {"value": value}}}})


def test_a_server_that_refuses_the_schema_is_not_sent_it_again(run, ran):
    lines = iter([OBJECT, json.dumps({"Final Answer": "17"})])
    refusal = Raw(400, {"error": {"message": "This response_format type is unavailable now"}})
    done, server = run(lambda request: refusal if "response_format" in request else next(lines))
    assert (done.output, ran, len(server.requests), done.usage.requests) == ("17", ["K7"], 3, 2)


@pytest.mark.parametrize(
    "text", ['{"action":"refund"}', "Action: restart it.\nThen wait.", "行动：先重启。", "Thought: fine"]
)
def test_without_tools_an_answer_may_begin_like_the_protocol(serve, text):
    assert Agent(serve([text]).model(tool_mode="text")).run("q").output == text
