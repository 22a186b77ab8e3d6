"""A strict chat-completions server on loopback. It stands in for hosted models, which no test calls."""

import json
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tightrein import Model, Price


@dataclass
class Raw:
    """A response sent as it is. A body that is not bytes is sent as JSON."""

    status: int
    body: object = b""
    headers: dict = field(default_factory=dict)

    def send(self, handler):
        data = self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()
        handler.send_response(self.status)
        for name, value in ({"Content-Length": len(data)} | self.headers).items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(data)


def says(text=None, *calls, finish=None, usage=None, **message):
    """A reply. Each call is (name, arguments) or (name, arguments, id); `usage` is (input, output) or a dict."""
    return {"text": text, "calls": calls, "finish": finish, "usage": usage, "message": message}


def calls(name, /, **arguments):
    return says(None, (name, arguments))


def delta(finish=None, usage=None, **fields):
    """A chunk of a stream. `usage` is (input, output)."""
    counts = {"usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}} if usage else {}
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}], **counts}


def streams(*chunks):
    """A streamed reply. A chunk that is a string is sent as it is."""
    data = (chunk if isinstance(chunk, str) else json.dumps(chunk) for chunk in chunks)
    return Raw(200, "".join(f"data: {each}\n\n" for each in data).encode(), {"Content-Type": "text/event-stream"})


def objection(request):
    """Why a real provider would refuse this request, if it would."""
    if not (request.get("max_tokens") or request.get("max_completion_tokens")):
        return "no output cap"
    if request.get("tools") == []:
        return "tools is empty"
    unanswered = []
    for position, message in enumerate(request["messages"]):
        if message["role"] == "system" and position:
            return "a system message is not first"
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return "a result has no call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            return "a call has no result"
        if not (message.get("content") or message.get("tool_calls")):
            return "a message is empty"
        for call in message.get("tool_calls", ()):
            if not isinstance(json.loads(call["function"]["arguments"]), dict):
                return "arguments are not an object"
            unanswered.append(call["id"])
    return "a call has no result" if unanswered else None


class Loopback(ThreadingHTTPServer):
    """`script` is a list of replies or a function from a request to one. A reply is a string, `says` or `Raw`."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script if callable(script) else lambda _, lines=iter(script): next(lines, Raw(400, "no script"))  # noqa: B008
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.paths, self.times, self.billed, self.objections = [], [], [], [], [], []
        self.props = None  # what GET /props answers, as llama-server does
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def model(self, name="test-model", **options):
        return Model(name, **{"base_url": self.url, "price": Price(1, 2), "window": 1_000_000, **options})

    def results(self, index=-1):
        """The tool results in a request."""
        return [message["content"] for message in self.requests[index]["messages"] if message["role"] == "tool"]

    def respond(self, request, size):
        if refusal := objection(request):
            self.objections.append(refusal)
            return Raw(400, {"error": {"message": refusal}})
        reply = self.script(request)
        if isinstance(reply, Raw):
            return reply
        reply = says(reply) if isinstance(reply, str) else reply
        message = {"role": "assistant", "content": reply["text"], **reply["message"]}
        for position, (name, arguments, *id) in enumerate(reply["calls"]):
            function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
            id = id[0] if id else f"c{len(request['messages'])}_{position}"
            message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
        size -= sum(len(url) - 340 for url in re.findall(r'data:image/[^"]+', json.dumps(request)))  # 85 tokens each
        usage = reply["usage"] or (size // 4, len(json.dumps(message)) // 4)
        if isinstance(usage, tuple):
            usage = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
        self.billed.append(usage)
        finish = reply["finish"] or ("tool_calls" if reply["calls"] else "stop")
        return Raw(200, {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage})

    def handle_error(self, request, client_address):
        """Clients are killed and time out on purpose. Any other error is the test's own."""
        if not isinstance(sys.exception(), ConnectionError):
            self.objections.append(repr(sys.exception()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        size, server = int(self.headers["Content-Length"]), self.server
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError
        request = json.loads(body)
        server.requests.append(request)
        server.headers.append(self.headers)
        server.paths.append(self.path)
        server.times.append(time.monotonic())
        server.respond(request, size).send(self)

    def do_GET(self):
        (Raw(200, self.server.props) if self.path == "/props" and self.server.props else Raw(404)).send(self)

    def log_message(self, *_):
        pass
