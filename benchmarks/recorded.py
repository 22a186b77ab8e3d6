"""Plays a recorded run again: a loopback server gives the recorded replies, and meters each request."""

import gzip
import importlib.util
import json
import math
import secrets
import sys
from collections import Counter, deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from aiohttp import web

from tightrein import Agent, Budget, Call, Model, Price, ToolError, tool

SHARED = Path(__file__).resolve().parents[2] / "shared"
LIFTED = Budget(tokens=math.inf, steps=math.inf, seconds=math.inf)
WINDOW = 1_000_000
# What any model is taken to write when it is asked for something that was not recorded: 400 tokens.
STAND_IN = {"role": "assistant", "content": "So far. " * 199 + "The end."}


def bill_meter():
    if not (SHARED / "data/runs").is_dir():
        sys.exit("Skipped: the recorded runs are not in ../shared/data/runs.")
    spec = importlib.util.spec_from_file_location("bill_meter", SHARED / "tools/bill_meter.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


meter = bill_meter()
_needed = {}


class Unfaithful(Exception):
    """A replay left its recording, so its bill would mean nothing."""


@cache
def load(name):
    with gzip.open(SHARED / f"data/runs/{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def replies(run):
    """Each recorded reply, with the messages before it."""
    messages = run["messages"]
    return [(messages[:index], reply) for index, reply in enumerate(messages) if reply["role"] == "assistant"]


def needed(history, reply):
    if id(reply) not in _needed:
        _needed[id(reply)] = reply, meter.needed(history, reply)  # holding the reply keeps its id from being reused
    return _needed[id(reply)][1]


@dataclass
class Score:
    """One run's bill, and the values that its replies needed.

    `events` counts `calls`, those `refused`, `empty` results, `warnings`, `stops`, the recorded requests that a stop
    `skipped`, and `asides`: billed requests that are not in the recording, such as a summary or a wrap-up.
    """

    cache_price: float
    needed: int = 0
    in_view: int = 0
    requests: int = 0
    cached: int = 0
    events: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.meter = meter.Meter(self.cache_price)

    def charge(self, tools, sent, history, reply):
        if values := needed(history, reply):
            self.needed += len(values)
            self.in_view += meter.in_view(values, sent)
        self.requests += 1
        return self._charge(tools, sent, reply)

    def aside(self, sent):
        self.events["asides"] += 1
        return self._charge([], sent, STAND_IN)

    def _charge(self, tools, sent, reply):
        usage = self.meter.charge(tools, sent, reply)
        self.cached += usage["prompt_tokens_details"]["cached_tokens"]
        return usage

    def bill(self, cache_price):
        """What the same requests cost at this cache price."""
        return self.meter.total + self.cached * (cache_price - self.cache_price)


def simulated(run, cache_price, shorten=lambda messages: messages):
    """The score of sending the recorded messages, or what `shorten` makes of them."""
    score = Score(cache_price)
    for history, reply in replies(run):
        score.charge(run["tools"], shorten(history), history, reply)
    return score


class Recording:
    """The model, the tools and the user of one recorded run."""

    def __init__(self, run, cache_price):
        self.score, self.left = Score(cache_price), deque(replies(run))
        self.results = {each["tool_call_id"]: each["content"] for each in run["messages"] if each["role"] == "tool"}
        self.asked = []  # the calls of the replies given so far
        self.ran = set()  # the ids of those that reached their tool
        self.sent = {}  # by call id, each result as it first came back
        self._open, self._ended = [], False

    async def complete(self, request):
        body = await request.json()
        messages = body["messages"]
        for each in messages:
            if each["role"] == "tool":
                self.sent.setdefault(each["tool_call_id"], each["content"])
        if not body.get("tools"):
            reply, usage = STAND_IN, self.score.aside(messages)
        elif self.left:
            history, reply = self.left.popleft()
            usage = self.score.charge(body["tools"], messages, history, reply)
            self._open = list(reply.get("tool_calls") or [])
            self.asked += self._open
            if not self._open and reply["content"].lstrip().startswith('{"name"'):
                # A call written as text, which the recording showed to the user. It has no result, so it must not run.
                reply = reply | {"content": f"Text: {reply['content']}"}
        elif not self._ended:
            # Where a recording ends on a result, the request that follows was never made, and is in no one's bill.
            self._ended, reply = True, STAND_IN
            usage = meter.Meter(0).charge(body["tools"], messages, reply)
        else:
            raise web.HTTPBadRequest(text="The recording has ended.")
        choice = {"index": 0, "message": reply, "finish_reason": "tool_calls" if reply.get("tool_calls") else "stop"}
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        head = {"id": "recorded", "object": "chat.completion", "created": 1, "model": body["model"]}
        return web.json_response(head | {"choices": [choice], "usage": usage})

    def result(self, name, arguments):
        """Arguments may have been coerced, and an earlier call of the same tool refused."""
        named = [call for call in self._open if call["function"]["name"] == name]
        call = next((call for call in named if json.loads(call["function"]["arguments"]) == arguments), named[0])
        self._open.remove(call)
        self.ran.add(call["id"])
        return self.results[call["id"]]

    def turns(self):
        """What the user said to begin each turn. The replies that a turn did not ask for are skipped."""
        while self.left:
            history = self.left[0][0]
            start = max(n for n, each in enumerate(history) if each["role"] != "user") + 1
            yield "\n".join(each["content"] for each in history[start:])
            while self.left and self.left[0][0][-1]["role"] != "user":
                self.left.popleft()
                self.score.events["skipped"] += 1


@asynccontextmanager
async def serving(handler):
    app = web.Application(client_max_size=1 << 26)
    app.add_routes([web.post("/v1/chat/completions", handler)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def says_error(result):
    return result.startswith("Error: ")


@cache  # checking a schema takes longer than playing a short run
def _tool(declaration, repeat, failed):
    spec = json.loads(declaration)

    async def recorded(call: Call[Recording], **arguments):
        if failed(result := call.deps.result(spec["name"], arguments)):
            raise ToolError(result.removeprefix("Error: "))  # the library puts it back
        return result

    options = {"name": spec["name"], "description": spec.get("description", ""), "schema": spec["parameters"]}
    return tool(recorded, effect="idempotent", repeat=repeat, **options)


async def replayed(run, cache_price, context=None, *, repeat=True, failed=says_error):
    """The score of a run through tightrein. Each message of the user's is a turn of one session.

    A result that `failed` accepts is raised as the tool's error. A stop ends its turn alone: the later ones are played.
    """
    recording, turns = Recording(run, cache_price), []
    async with serving(recording.complete) as url:
        price = Price(1, meter.OUTPUT_PRICE, cached=cache_price)
        agent = Agent(
            Model("recorded", base_url=url, price=price, window=WINDOW),
            instructions=run["messages"][0]["content"],
            tools=[_tool(json.dumps(each["function"]), repeat, failed) for each in run["tools"]],
            budget=LIFTED,
            context=context,
            journal=":memory:",
        )
        session = secrets.token_hex() if sum(each["role"] == "user" for each in run["messages"]) > 1 else None
        for said in recording.turns():
            turns.append(await agent.arun(said, session=session, deps=recording))
    _audit(run, recording, turns, failed)
    return recording.score


def _audit(run, recording, turns, failed):
    """Counts what the library did, and raises unless it kept to the recording."""
    events, steps = recording.score.events, [step for turn in turns for step in turn.steps]
    events.update(warnings=sum(bool(step.note) for step in steps), stops=sum(turn.reason == "loop" for turn in turns))
    if ended := [turn for turn in turns if turn.status != "done" and turn.reason != "loop"]:
        raise Unfaithful(f"{run['id']}: a turn ended as {ended[0]!r}.")
    if events["skipped"] and not events["stops"]:
        raise Unfaithful(f"{run['id']}: {events['skipped']} recorded requests were not made.")
    if sum(len(step.calls) for step in steps) != len(recording.asked):
        raise Unfaithful(f"{run['id']}: the calls that were made are not the recorded ones.")
    for call in recording.asked:
        result = recording.results[call["id"]]
        expected = f"Error: {result.removeprefix('Error: ')}" if failed(result) else result
        sent = recording.sent.get(call["id"], expected)  # the last result before a stop is only in the wrap-up
        events["calls"] += 1
        if call["id"] not in recording.ran:
            events["refused"] += 1  # the library's error stands for its result
        elif result.strip() in ("", "[]", "{}") and sent.startswith(result.strip()):
            events["empty"] += 1  # the library says so
        elif sent != expected:
            raise Unfaithful(f"{run['id']}: {sent[:200]!r} was sent for the result {result[:200]!r}.")
