"""The stand-ins are held to account too: the official clients can use them, and their rules bite."""

import anthropic
import openai
import pytest
from conformance.providers import Turn

HI = [{"role": "user", "content": "Hi."}]
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": "{}"}}
LOOP = [*HI, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c1", "content": "Lost."}]
TURN = Turn("Let me look.", ("track", {"order_id": "A1"}))


def test_the_official_clients_assemble_each_stream(provider):
    server = provider("anthropic", [TURN])
    with (
        anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key=server.key) as client,
        client.messages.stream(model=server.profile.model, max_tokens=99, messages=HI) as stream,
    ):
        assert stream.get_final_message().content[-1].input == TURN.call[1]
    server = provider("qwen", [TURN])
    with (
        openai.OpenAI(base_url=server.url, api_key=server.key) as client,
        client.chat.completions.stream(model=server.profile.model, max_completion_tokens=99, messages=HI) as stream,
    ):
        assert stream.get_final_completion().choices[0].message.content == TURN.text
    server = provider("openai", [TURN])
    with openai.OpenAI(base_url=server.url, api_key=server.key) as client:
        *_, last = client.responses.create(
            model=server.profile.model, max_output_tokens=99, input=HI, store=False, stream=True
        )
        assert last.response.output_text == TURN.text


@pytest.mark.parametrize(
    ("prefix", "fields", "objection"),
    [
        ("deepseek", {"max_tokens": None, "max_completion_tokens": 99}, "caps the output"),
        ("deepseek", {"tool_choice": "required"}, "tool_choice"),
        ("kimi", {"temperature": 0.3}, "temperature"),
        ("kimi", {"messages": LOOP}, "reasoning_content"),
        ("gemini", {"messages": LOOP}, "thought_signature"),
        ("gemini", {"messages": [HI[0] | {"reasoning_content": ""}]}, "is unknown"),
        ("vllm", {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]}, r"messages\[0\].content"),
    ],
)
def test_a_request_that_breaks_a_rule_is_refused(provider, prefix, fields, objection):
    server = provider(prefix, [])
    request = {"model": server.profile.model, "max_tokens": 99, "messages": HI} | fields
    with (
        openai.OpenAI(base_url=server.url, api_key=server.key) as client,
        pytest.raises(openai.BadRequestError, match=objection),
    ):
        client.chat.completions.create(**request)
    server.objections.clear()
