"""Loopback servers that play a provider by its profile, on each of the three wires, and keep their own ledger."""

import json
import re
import sys
import threading
from dataclasses import dataclass, replace
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic import types as claude
from conformance.profiles import PROFILES, Error, Stop
from conformance.sdk_types import Refused, checked, faults, require
from openai.types import chat, responses

from tightrein import Model, Money, Price

RATES = {"input": "2", "output": "10", "cached": "0.2", "cache_write": "2.5"}
UNCAPPED = 65_536


@dataclass(frozen=True)
class Turn:
    """What the model does. `call` is (name, arguments)."""

    text: str = ""
    call: tuple | None = None
    stop: str | None = None
    tokens: tuple | None = None  # input and output, none of it cached or thought
    greedy: bool = False  # thinks up to the cap, with all input at the dearest rate
    cut: bool = False  # the stream closes cleanly after the text
    stall: bool = False  # the stream goes quiet after the text


@dataclass
class Request:
    """What the model sees, whichever wire brought it."""

    body: dict
    tools: dict  # name -> schema, of those that it may call
    results: list
    images: list  # data URLs
    schema: dict | None


@dataclass
class Bill:
    input: int
    output: int
    cached: int = 0
    written: int = 0
    thinking: int = 0

    @property
    def fresh(self):
        return self.input - self.cached - self.written


def nodes(value):
    """Every object in a JSON value."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from nodes(each)


def words(text):
    return re.findall(r"\s*\S+", text)


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def require_closed(schema, all_required):
    for node in nodes(schema):
        if node.get("type") == "object":
            require(node.get("additionalProperties") is False, "a strict schema has an open object")
            optional = set(node.get("properties", ())) - set(node.get("required", ()))
            require(not (all_required and optional), f"a strict schema leaves {optional} optional")


class Provider(ThreadingHTTPServer):
    """`script` is a list, or a function of a `Request`, that gives a string, a `Turn`, an `Error` or a `Stop`."""

    def __init__(self, prefix, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.prefix, self.profile, self.key = prefix, PROFILES[prefix], f"key-for-{prefix}"
        self.script = script if callable(script) else lambda _, turns=iter(script): next(turns)  # noqa: B008
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.bills, self.objections = [], [], []
        self.issued = {}  # call id -> what must come back with it
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def model(self, **options):
        defaults = {"base_url": self.url, "api_key": self.key, "price": Price(**RATES), "window": 200_000}
        return Model(f"{self.prefix}:{self.profile.model}", **defaults | options)

    @property
    def ledger(self):
        counts = [(bill.fresh, bill.output, bill.cached, bill.written) for bill in self.bills]
        total = sum(n * Decimal(rate) for each in counts for n, rate in zip(each, RATES.values(), strict=True))
        return Money(Decimal(total) / 1_000_000)

    def thought(self, number=None):
        return f" 想 {self.prefix} thought {number or len(self.requests)}\n"

    def secret(self):
        return f"{self.prefix}+sealed/{len(self.requests)}=="

    def call_id(self):
        # Kimi's ids hold characters that Anthropic refuses.
        number = len(self.requests)
        return f"functions.call:{number}" if "kimi" in self.prefix else f"call_{self.server_port}_{number}"

    def admit(self, path, headers, body):
        profile = self.profile
        require(path == f"/v1/{self.path}", f"nothing is at {path}")
        keys = [headers["Authorization"], profile.wire == "messages" and f"Bearer {headers['x-api-key']}"]
        require(f"Bearer {self.key}" in keys, "the key is missing")
        require(body["model"] == profile.model, f"there is no model {body['model']}")
        require(profile.temperature or not {"temperature", "top_p"} & set(body), "temperature is refused")
        found = faults(body, self.params[bool(body.get("stream"))], profile.extras)
        require(not found, "; ".join(found))
        require(any(body.get(name) for name in profile.caps), f"only {profile.caps} caps the output")
        require(body.get("tools") != [], "tools is empty")

        request = self.read(body, headers)
        choice = body.get("tool_choice", "auto")
        choice = choice if isinstance(choice, str) else {"any": "required"}.get(choice["type"], choice["type"])
        allowed = ("auto",) if "only auto" in profile.quirks else ("auto", "none", *profile.forced)
        require(("named" if choice in ("function", "tool") else choice) in allowed, f"tool_choice {choice} is refused")
        require(profile.json_schema or not request.schema, "json_schema is refused")
        for node in nodes([request.tools, request.schema]):
            require("no $ref" not in profile.quirks or "$ref" not in node, "$ref is not resolved")
            if "no type beside anyOf" in profile.quirks:
                require(not ("type" in node and {"anyOf", "$ref"} & set(node)), "type is beside anyOf or $ref")
        if (choice == "none" and self.prefix != "ollama") or (request.schema and profile.schema_gags_tools):
            request.tools = {}
        return request

    def bill(self, request, turn):
        if turn.tokens:
            return Bill(*turn.tokens)
        profile, body = self.profile, request.body
        prompt = json.dumps([body.get(key) for key in ("system", "instructions", "tools", "messages", "input")])
        size = (len(prompt) - sum(map(len, request.images))) // 4 + 85 * len(request.images)
        marked = "writes need a mark" not in profile.quirks or any("cache_control" in node for node in nodes(body))
        writes = bool(profile.writes and marked)
        if turn.greedy:
            most = next((body[name] for name in profile.caps if body.get(name)), UNCAPPED) + profile.overshoot
            return Bill(size, most, written=size * writes, thinking=most - 20)
        return Bill(size, 47, size // 3 * ("no cache" not in profile.quirks), size // 5 * writes, thinking=30)

    def respond(self, path, headers, body):
        """Returns an `Error`, a reply, or a stream's frames; and whether to stall afterwards."""
        try:
            request = self.admit(path, headers, body)
        except Refused as refusal:
            self.objections.append(f"{self.prefix}: {refusal}")
            return Error(400, {"error": {"message": str(refusal)}}), False
        self.requests.append(request)
        turn = self.script(request)
        if isinstance(turn, Error):
            return turn, False
        turn = (
            Turn(turn) if isinstance(turn, str) else Turn("Par", stop=turn.reason) if isinstance(turn, Stop) else turn
        )
        self.bills.append(bill := self.bill(request, turn))
        reply = self.reply(body, turn, bill)
        if not body.get("stream"):
            return reply, False
        frames = list(self.stream(body, reply, bill))
        if turn.cut or turn.stall:
            last = json.dumps(words(turn.text)[-1])
            frames = frames[: 1 + next(n for n, frame in enumerate(frames) if last in frame)]
        return frames, turn.stall

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            self.objections.append(repr(sys.exception()))


class Chat(Provider):
    path = "chat/completions"
    params = (
        chat.completion_create_params.CompletionCreateParamsNonStreaming,
        chat.completion_create_params.CompletionCreateParamsStreaming,
    )

    def read(self, body, headers):
        profile, unanswered = self.profile, []
        require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
        for position, message in enumerate(body["messages"]):
            role, calls = message["role"], message.get("tool_calls", ())
            require(role != "system" or not position, "a system message is not first")
            require(message.get("content") or calls, "a message is empty")
            if role == "tool":
                require(message["tool_call_id"] in unanswered, "a result has no call")
                unanswered.remove(message["tool_call_id"])
                continue
            require(not unanswered, "a call has no result")
            unanswered = [call["id"] for call in calls]
            needs = {"every": role == "assistant" and "tools" in body, "calls": calls}.get(profile.thought_on)
            require(not needs or "reasoning_content" in message, "reasoning_content is missing")
            own = self.issued.get(calls[0]["id"]) if calls else None
            if own and profile.returns and "tools" in body:
                require(message.get(profile.returns) == own[profile.returns], f"{profile.returns} did not come back")
                for key, wanted in profile.keeps_thoughts.items():
                    kept = wanted.items() <= body.get(key, {}).items() if key == "thinking" else body.get(key) == wanted
                    require(kept, f"reasoning is discarded without {key}: {wanted}")
            if calls and "signs calls" in profile.quirks:
                skip = {"google": {"thought_signature": "skip_thought_signature_validator"}}
                wanted = own["tool_calls"][0]["extra_content"] if own else skip
                require(calls[0].get("extra_content") == wanted, "the thought_signature is missing or wrong")
        require(not unanswered, "a call has no result")
        form = body.get("response_format", {})
        if form.get("type") == "json_object":
            require("json" in json.dumps(body["messages"]).lower(), "json_object needs the word JSON in the prompt")
        return Request(
            body,
            tools={tool["function"]["name"]: tool["function"].get("parameters") for tool in body.get("tools", ())},
            results=[json.dumps(each["content"]) for each in body["messages"] if each["role"] == "tool"],
            images=[node["image_url"]["url"] for node in nodes(body["messages"]) if "image_url" in node],
            schema=form.get("json_schema", {}).get("schema"),
        )

    def secret(self):
        return "c2lnLTE=" if len(self.requests) == 1 else super().secret()

    def usage(self, bill):
        usage = {
            "prompt_tokens": bill.input,
            "completion_tokens": bill.output,
            "total_tokens": bill.input + bill.output,
        }
        if "thinking only in the total" in self.profile.quirks:
            usage["completion_tokens"] -= bill.thinking
        else:
            usage["completion_tokens_details"] = {"reasoning_tokens": bill.thinking}
        if "no cache" not in self.profile.quirks:
            written = {self.profile.writes: bill.written} if self.profile.writes else {}
            usage["prompt_tokens_details"] = {"cached_tokens": bill.cached, **written}
        if "hit and miss" in self.profile.quirks:
            usage |= {"prompt_cache_hit_tokens": bill.cached, "prompt_cache_miss_tokens": bill.fresh}
        return usage

    def wrap(self, kind, choices, **rest):
        """The SDK checks all but a finish reason of the provider's own."""
        profile = self.profile
        name = "chat.completion" if kind is chat.ChatCompletion else "chat.completion.chunk"
        whole = {"id": "chat-1", "object": name, "created": 1, "model": profile.model, "choices": choices, **rest}
        plain = json.loads(json.dumps(whole))
        for choice in plain["choices"]:
            choice["finish_reason"] = choice["finish_reason"] and "stop"
            for call in choice.get("delta", {}).get("tool_calls", ()) if "no index" in profile.quirks else ():
                call["index"] = 0
        own = [*profile.extras, profile.writes, "usage", "prompt_cache_hit_tokens", "prompt_cache_miss_tokens"]
        checked(plain, kind, own)
        return whole

    def reply(self, body, turn, bill):
        profile, message = self.profile, {"role": "assistant", "content": turn.text or None}
        if profile.thought:
            message[profile.thought] = self.thought()
        if profile.returns == "reasoning_details":
            message["reasoning_details"] = [{"type": "reasoning.encrypted", "data": self.secret(), "index": 0}]
        if turn.call:
            function = {"name": turn.call[0], "arguments": json.dumps(turn.call[1])}
            call = {"id": self.call_id(), "type": "function", "function": function}
            if "signs calls" in profile.quirks:
                call["extra_content"] = {"google": {"thought_signature": self.secret()}}
            message["tool_calls"] = [call]
            self.issued[call["id"]] = message
        choice = {"index": 0, "message": message, "finish_reason": turn.stop or ("tool_calls" if turn.call else "stop")}
        return self.wrap(chat.ChatCompletion, [choice], usage=self.usage(bill))

    def stream(self, body, reply, bill):
        profile, message = self.profile, reply["choices"][0]["message"]
        deltas = [{profile.thought: part} for part in halves(message[profile.thought])] if profile.thought else []
        deltas += [{key: message[key]} for key in message if key == "reasoning_details"]
        deltas += [{"content": word} for word in words(message["content"] or "")]
        for call in message.get("tool_calls", ()):
            if "no index" in profile.quirks:
                deltas.append({"tool_calls": [call]})
                continue
            deltas.append({"tool_calls": [call | {"index": 0, "function": call["function"] | {"arguments": ""}}]})
            id, name = ({"id": ""}, {"name": ""}) if "empty ids" in profile.quirks else ({}, {})
            for part in halves(call["function"]["arguments"]):
                deltas.append({"tool_calls": [{"index": 0, **id, "function": {**name, "arguments": part}}]})
        deltas[0] |= {"role": "assistant"}

        def frame(choices, **rest):
            return f"data: {json.dumps(self.wrap(chat.ChatCompletionChunk, choices, **rest), ensure_ascii=False)}\n\n"

        asked = body.get("stream_options", {}).get("include_usage")
        at = profile.usage_at if asked or profile.usage_at in ("finish", "choice") else None
        usage = {"usage": reply["usage"]}
        if "keep-alive" in profile.quirks:
            yield "\n: keep-alive\n\n"
        for count, delta in enumerate(deltas, 1):
            so_far = replace(bill, output=min(bill.output, bill.thinking + count))
            running = {"usage": self.usage(so_far)} if at == "every chunk" else {}
            yield frame([{"index": 0, "delta": delta, "finish_reason": None}], **running)
        last = {"index": 0, "delta": {}, "finish_reason": reply["choices"][0]["finish_reason"]}
        yield frame([last | usage if at == "choice" else last], **usage if at in ("finish", "every chunk") else {})
        if at == "own chunk":
            yield frame([], **usage)
        yield "data: [DONE]\n\n"


class Responses(Provider):
    path = "responses"
    params = (
        responses.response_create_params.ResponseCreateParamsNonStreaming,
        responses.response_create_params.ResponseCreateParamsStreaming,
    )

    def read(self, body, headers):
        require(body["max_output_tokens"] >= 16, "max_output_tokens is below 16")
        require(body.get("store") is False, "the conversation would be stored")
        items, unanswered = body["input"], []
        sealed = [output[0]["encrypted_content"] for output in self.issued.values()]
        for position, item in enumerate(items):
            if item.get("type") == "reasoning":
                require(item.get("encrypted_content") in sealed, "a reasoning item was not found")
            elif item.get("type") == "function_call":
                unanswered.append(item["call_id"])
                if (own := self.issued.get(item["call_id"])) and "tools" in body:
                    before = items[max(0, position + 1 - len(own)) : position]
                    marks = [
                        [(i.get("encrypted_content"), i.get("phase")) for i in each] for each in (before, own[:-1])
                    ]
                    require(marks[0] == marks[1], "a call came back without its reasoning item or its message's phase")
            elif item.get("type") == "function_call_output":
                require(item["call_id"] in unanswered, "a result has no call")
                unanswered.remove(item["call_id"])
            elif item.get("role") == "assistant":
                require(all(node.get("type") != "input_text" for node in nodes(item)), "an assistant wrote input_text")
        require(not unanswered, "a call has no result")
        form = body.get("text", {}).get("format", {})
        for each in [form, *body.get("tools", ())]:
            if each.get("strict"):
                require_closed(each.get("schema") or each["parameters"], all_required=True)
        return Request(
            body,
            tools={tool["name"]: tool["parameters"] for tool in body.get("tools", ())},
            results=[json.dumps(item["output"]) for item in items if item.get("type") == "function_call_output"],
            images=[node["image_url"] for node in nodes(items) if node.get("type") == "input_image"],
            schema=form.get("schema"),
        )

    def reply(self, body, turn, bill):
        number, id = len(self.requests), self.call_id()
        summary = [{"type": "summary_text", "text": self.thought()}]
        output = [{"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": self.secret()}]
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
            output.append(message | {"content": content, "phase": "commentary" if turn.call else "final_answer"})
        if turn.call:
            call = {"type": "function_call", "id": f"fc_{number}", "call_id": id, "status": "completed"}
            output.append(call | {"name": turn.call[0], "arguments": json.dumps(turn.call[1])})
        self.issued[id] = output
        usage = {
            "input_tokens": bill.input,
            "input_tokens_details": {"cached_tokens": bill.cached, "cache_write_tokens": bill.written},
            "output_tokens": bill.output,
            "output_tokens_details": {"reasoning_tokens": bill.thinking},
            "total_tokens": bill.input + bill.output,
        }
        reply = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": body["model"], "tools": []}
        reply |= {"parallel_tool_calls": True, "tool_choice": "auto", "status": "completed"}
        if turn.stop == "content_filter":
            reply |= {"status": "incomplete", "incomplete_details": {"reason": turn.stop}}
        elif turn.stop:
            reply |= {"status": "failed", "error": {"code": turn.stop, "message": "The response failed."}}
        return checked(reply | {"output": output, "usage": usage}, responses.Response)

    def events(self, reply):
        blank = {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
        yield "created", {"response": reply | blank}
        for index, item in enumerate(reply["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {"summary": [], "encrypted_content": "unfinished", "content": [], "arguments": ""}
            yield "output_item.added", {"output_index": index, "item": {k: empty.get(k, v) for k, v in item.items()}}
            if item["type"] == "reasoning":
                for part in halves(item["summary"][0]["text"]):
                    yield "reasoning_summary_text.delta", at | {"summary_index": 0, "delta": part}
            elif item["type"] == "message":
                for word in words(item["content"][0]["text"]):
                    yield "output_text.delta", at | {"content_index": 0, "logprobs": [], "delta": word}
            else:
                for part in halves(item["arguments"]):
                    yield "function_call_arguments.delta", at | {"delta": part}
            yield "output_item.done", {"output_index": index, "item": item}
        yield reply["status"], {"response": reply}

    def stream(self, body, reply, bill):
        for number, (name, fields) in enumerate(self.events(reply)):
            event = {"type": f"response.{name}", "sequence_number": number, **fields}
            yield f"event: {event['type']}\ndata: {json.dumps(checked(event, responses.ResponseStreamEvent))}\n\n"


def blocks(content):
    """Content as a list of blocks, without the cache marks, which may move freely."""
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{key: value for key, value in block.items() if key != "cache_control"} for block in content]


class Messages(Provider):
    path = "messages"
    params = (
        claude.message_create_params.MessageCreateParamsNonStreaming,
        claude.message_create_params.MessageCreateParamsStreaming,
    )

    def binding(self, body, end=None):
        earlier = [(message["role"], blocks(message["content"])) for message in body["messages"][:end]]
        return blocks(body.get("system", [])), blocks(body.get("tools", [])), earlier

    def read(self, body, headers):
        require(headers["anthropic-version"] == "2026-10-21", "anthropic-version is wrong")
        require(body.get("thinking", {}).get("type") != "disabled", "thinking cannot be turned off")
        require(sum("cache_control" in node for node in nodes(body)) <= 4, "there are over 4 cache marks")
        control = body.get("thinking", {}).get("block_binding", {})
        beta = "thinking-binding-controls-2026-08-01" in headers.get("anthropic-beta", "")
        require(beta or not control, "block_binding needs its beta header")
        drops = control.get("prefix_mismatch_behavior") == "drop_block"
        require(body["messages"][0]["role"] == body["messages"][-1]["role"] == "user", "a user must begin and end")
        unanswered, results = [], []
        for position, message in enumerate(body["messages"]):
            content = blocks(message["content"])
            require(content and all(each.get("text", "x").strip() for each in content), "a message or a text is empty")
            answers = [block for block in content if block["type"] == "tool_result"]
            require(content[: len(answers)] == answers, "results must come first in their message")
            require(sorted(each["tool_use_id"] for each in answers) == unanswered, "calls and results do not match")
            results += [json.dumps(each["content"]) for each in answers]
            unanswered = sorted(block["id"] for block in content if block["type"] == "tool_use")
            require(all(re.fullmatch(r"[\w-]+", id) for id in unanswered), "a tool_use id has a forbidden character")
            thoughts, prefix = [each for each in content if "thinking" in each["type"]], self.binding(body, position)
            if thoughts:
                bound = [binding for own, binding in self.issued.values() if own == thoughts]
                require(bound, "a thinking block is altered, or is not ours")
                require(drops or bound == [prefix], "a thinking block is bound to another prefix")
            elif unanswered and unanswered[0] in self.issued:
                require(self.issued[unanswered[0]][1] != prefix, "a thinking block did not come back")
        require(not unanswered, "a call has no result")
        schema = (body.get("output_config", {}).get("format") or {}).get("schema")
        require_closed([schema, [tool for tool in body.get("tools", ()) if tool.get("strict")]], all_required=False)
        sources = [node["source"] for node in nodes(body["messages"]) if node.get("type") == "image"]
        return Request(
            body,
            tools={tool["name"]: tool["input_schema"] for tool in body.get("tools", ())},
            results=results,
            images=[f"data:{source['media_type']};base64,{source['data']}" for source in sources],
            schema=schema,
        )

    def reply(self, body, turn, bill):
        content = [
            {"type": "thinking", "thinking": self.thought(), "signature": self.secret()},
            {"type": "redacted_thinking", "data": self.secret()[::-1]},
        ]
        self.issued[self.call_id()] = list(content), self.binding(body)
        if turn.text:
            content.append({"type": "text", "text": turn.text})
        if turn.call:
            content.append({"type": "tool_use", "id": self.call_id(), "name": turn.call[0], "input": turn.call[1]})
        usage = {"input_tokens": bill.fresh, "output_tokens": bill.output}
        usage |= {"cache_read_input_tokens": bill.cached, "cache_creation_input_tokens": bill.written}
        reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "content": content}
        stop = turn.stop or ("tool_use" if turn.call else "end_turn")
        return checked(reply | {"stop_reason": stop, "usage": usage}, claude.Message)

    def events(self, reply):
        opening = {"content": [], "stop_reason": None, "usage": reply["usage"] | {"output_tokens": 1}}
        yield "message_start", {"message": reply | opening}
        for index, block in enumerate(reply["content"]):
            empty = {"thinking": "", "signature": "", "text": "", "input": {}}
            yield (
                "content_block_start",
                {"index": index, "content_block": {k: empty.get(k, v) for k, v in block.items()}},
            )
            deltas = [("text_delta", "text", word) for word in words(block.get("text", ""))]
            if block["type"] == "thinking":
                deltas = [("thinking_delta", "thinking", part) for part in halves(block["thinking"])]
                deltas.append(("signature_delta", "signature", block["signature"]))
            elif block["type"] == "tool_use":
                deltas = [("input_json_delta", "partial_json", p) for p in ["", *halves(json.dumps(block["input"]))]]
            for kind, key, part in deltas:
                yield "content_block_delta", {"index": index, "delta": {"type": kind, key: part}}
            yield "content_block_stop", {"index": index}
        usage = {"output_tokens": reply["usage"]["output_tokens"], "input_tokens": None}
        yield "message_delta", {"delta": {"stop_reason": reply["stop_reason"]}, "usage": usage}
        yield "message_stop", {}

    def stream(self, body, reply, bill):
        for name, fields in self.events(reply):
            event = checked({"type": name, **fields}, claude.RawMessageStreamEvent)
            yield f'event: {name}\ndata: {json.dumps(event)}\n\nevent: ping\ndata: {{"type": "ping"}}\n\n'


WIRES = {"chat": Chat, "responses": Responses, "messages": Messages}


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply, stall = self.server.respond(self.path, self.headers, body)
        status, streams = 200, isinstance(reply, list)
        if isinstance(reply, Error):
            status, reply = reply.status, reply.body
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        queued = "\n\n" if "keep-alive" in self.server.profile.quirks else ""
        for frame in reply if streams else [queued + json.dumps(reply)]:
            self.wfile.write(frame.encode())
        if stall:
            self.server.closing.wait(20)

    def log_message(self, *_):
        pass
