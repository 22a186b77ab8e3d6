"""Plays a recorded run through tightrein: a loopback server gives the recorded replies, and meters each request."""

import gzip
import importlib.util
import json
import math
import secrets
import sys
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from tightrein import Agent, Budget, Model, Price, tool

SHARED = Path(__file__).resolve().parents[2] / "shared"
LIFTED = Budget(tokens=math.inf, steps=math.inf, seconds=math.inf)


def bill_meter():
    if not (SHARED / "data/runs").is_dir():
        sys.exit("Skipped: the recorded runs are not in ../shared/data/runs.")
    spec = importlib.util.spec_from_file_location("bill_meter", SHARED / "tools/bill_meter.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


meter = bill_meter()


def load(name):
    with gzip.open(SHARED / f"data/runs/{name}.jsonl.gz", "rt") as lines:
        return [json.loads(line) for line in lines]


def replies(run):
    """Each recorded reply, with the messages before it."""
    messages = run["messages"]
    return [(messages[:index], reply) for index, reply in enumerate(messages) if reply["role"] == "assistant"]


@dataclass
class Score:
    """One run's bill, and the values that its replies needed."""

    cache_price: float
    needed: int = 0
    in_view: int = 0
    requests: int = 0
    runs: list = field(default_factory=list)

    def __post_init__(self):
        self.meter = meter.Meter(self.cache_price)

    def charge(self, tools, sent, history, reply):
        values = meter.needed(history, reply)
        self.needed += len(values)
        self.in_view += meter.in_view(values, sent)
        self.requests += 1
        return self.meter.charge(tools, sent, reply)


def simulated(run, cache_price, shorten=lambda messages: messages):
    """The score of sending the recorded messages, or what `shorten` makes of them."""
    score = Score(cache_price)
    for history, reply in replies(run):
        score.charge(run["tools"], shorten(history), history, reply)
    return score


class Recording:
    def __init__(self, run, cache_price):
        self.score, self.left = Score(cache_price), deque(replies(run))
        self._messages, self._results = run["messages"], deque()

    async def complete(self, request):
        asked = await request.json()
        if not self.left or ("tools" not in asked and len(asked["messages"]) == 2):
            # A wrap-up is billed. The request after the recording's last result is in no side's bill.
            reply = {"role": "assistant", "content": "The recording ends here."}
            bill = self.score.meter if self.left else meter.Meter(0)
            usage = bill.charge(asked.get("tools", []), asked["messages"], reply)
        else:
            history, reply = self.left.popleft()
            usage = self.score.charge(asked["tools"], asked["messages"], history, reply)
            calls = reply.get("tool_calls") or []
            results = {
                each.get("tool_call_id"): each["content"] for each in self._messages[len(history) :][: len(calls) + 1]
            }
            self._results = deque((call["function"]["name"], results[call["id"]]) for call in calls)
        choice = {"message": reply, "finish_reason": "tool_calls" if reply.get("tool_calls") else "stop"}
        return web.json_response({"choices": [choice], "usage": usage})

    def tool(self, spec, repeat):
        async def recorded(**_):
            while (called := self._results.popleft())[0] != spec["name"]:
                pass  # a call that the library refused
            return called[1]

        options = {"name": spec["name"], "description": spec.get("description", ""), "schema": spec["parameters"]}
        return tool(recorded, effect="idempotent", repeat=repeat, **options)

    def next_input(self):
        """What the user said before the next reply."""
        history = self.left[0][0]
        start = max((n for n, each in enumerate(history) if each["role"] != "user"), default=-1) + 1
        return "\n".join(each["content"] for each in history[start:])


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


async def replayed(run, cache_price, context=None, *, repeat=True):
    """Each message of the user's is a turn of one session. It ends with the recording, or when a turn is stopped."""
    recording = Recording(run, cache_price)
    async with serving(recording.complete) as url:
        price = Price(1, meter.OUTPUT_PRICE, cached=cache_price)
        agent = Agent(
            Model("recorded", base_url=url, price=price, window=1_000_000),
            instructions=run["messages"][0]["content"],
            tools=[recording.tool(each["function"], repeat) for each in run["tools"]],
            budget=LIFTED,
            context=context,
            journal=":memory:",
        )
        session = secrets.token_hex() if sum(each["role"] == "user" for each in run["messages"]) > 1 else None
        while recording.left:
            recording.score.runs.append(await agent.arun(recording.next_input(), session=session))
            if recording.score.runs[-1].status != "done":
                break
    return recording.score
