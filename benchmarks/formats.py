"""How the benchmark's server reads a request and writes a reply, in each wire format.

A reader returns the question and the tool results. A writer takes a `Said`. No reply holds reasoning, so that each
format carries the same conversation.
"""

import json
import time
from typing import NamedTuple

import task

TOOL = task.read_page.__name__


class Said(NamedTuple):
    id: str
    model: str
    text: str
    arguments: dict | None  # of a call, in place of the text
    input: int
    cached: int
    output: int


def text_of(content) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def read_chat(asked):
    question = next(text_of(message["content"]) for message in asked["messages"] if message["role"] == "user")
    return question, [text_of(message["content"]) for message in asked["messages"] if message["role"] == "tool"]


def write_chat(said):
    message, finish = {"content": said.text}, "stop"
    if said.arguments:
        function = {"name": TOOL, "arguments": json.dumps(said.arguments)}
        message["tool_calls"] = [{"id": f"call_{said.id}", "type": "function", "function": function}]
        finish = "tool_calls"
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return chat_envelope(said, "chat.completion") | {"choices": [choice], "usage": chat_usage(said)}


def stream_chat(said, pieces):
    """The server-sent events of a reply in pieces."""
    envelope = chat_envelope(said, "chat.completion.chunk")

    def event(delta, finish=None, usage=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return f"data: {json.dumps(envelope | {'choices': [choice], 'usage': usage}, separators=(',', ':'))}\n\n"

    yield event({"role": "assistant", "content": ""})
    yield from (event({"content": piece}) for piece in pieces)
    yield event({"content": ""}, "stop", chat_usage(said))
    yield "data: [DONE]\n\n"


def chat_envelope(said, kind):
    return {"id": f"chatcmpl-{said.id}", "object": kind, "created": int(time.time()), "model": said.model}


def chat_usage(said):
    return {
        "prompt_tokens": said.input,
        "completion_tokens": said.output,
        "total_tokens": said.input + said.output,
        "prompt_tokens_details": {"cached_tokens": said.cached},
        "prompt_cache_hit_tokens": said.cached,
        "prompt_cache_miss_tokens": said.input - said.cached,
    }


def read_responses(asked):
    results = [text_of(item["output"]) for item in asked["input"] if item.get("type") == "function_call_output"]
    return text_of(asked["input"][0]["content"]), results


def write_responses(said):
    if said.arguments:
        item = {"type": "function_call", "id": f"fc_{said.id}", "call_id": f"call_{said.id}", "name": TOOL}
        item["arguments"] = json.dumps(said.arguments)
    else:
        item = {"type": "message", "id": f"msg_{said.id}", "role": "assistant", "phase": "final_answer"}
        item["content"] = [{"type": "output_text", "text": said.text, "annotations": []}]
    return {
        "id": f"resp_{said.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": said.model,
        "status": "completed",
        "output": [item | {"status": "completed"}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": said.input,
            "input_tokens_details": {"cached_tokens": said.cached, "cache_write_tokens": said.input - said.cached},
            "output_tokens": said.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": said.input + said.output,
        },
    }


def read_messages(asked):
    question, *later = (message["content"] for message in asked["messages"] if message["role"] == "user")
    return text_of(question), [text_of(block["content"]) for blocks in later for block in blocks]


def write_messages(said):
    call = {"type": "tool_use", "id": f"toolu_{said.id}", "name": TOOL, "input": said.arguments}
    return {
        "id": f"msg_{said.id}",
        "type": "message",
        "role": "assistant",
        "model": said.model,
        "content": [call if said.arguments else {"type": "text", "text": said.text}],
        "stop_reason": "tool_use" if said.arguments else "end_turn",
        "usage": {
            "input_tokens": 0,
            "cache_read_input_tokens": said.cached,
            "cache_creation_input_tokens": said.input - said.cached,
            "output_tokens": said.output,
        },
    }


FORMATS = {
    "chat": ("/v1/chat/completions", read_chat, write_chat),
    "responses": ("/v1/responses", read_responses, write_responses),
    "messages": ("/v1/messages", read_messages, write_messages),
}
