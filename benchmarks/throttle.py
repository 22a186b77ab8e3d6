"""Offers five times its limit to a provider that throttles, and measures what fails and how much of the limit is used.

    python benchmarks/throttle.py [--tasks 2000] [--limit 50] [--together 4] [WORD ...]

A word, such as "window" or "unset", keeps only the cases that have it. Each case has a provider, a journal and
processes of its own. A task is one model call, of about 100 to 700 tokens, which the provider answers after 0.2 s.
Tasks arrive at random. "Used" is what the provider accepted, over what it would have accepted between the first
request and the last that it accepted, its opening allowance included.
"""

import argparse
import asyncio
import itertools
import json
import logging
import math
import random
import sys
import tempfile
import time
from typing import NamedTuple

from aiohttp import web

from tightrein import Agent, Model, Price, Rate, RunFailed
from tightrein.journal.store import open_store

LATENCY = 0.2
MEAN_TOKENS = 400
OFFERED = 5


class Case(NamedTuple):
    provider: str  # "bucket" holds a second's worth; "window" starts afresh each second; "concurrency"
    measure: str
    retry_after: str  # in whole seconds, rounded up, as HTTP has it
    limit: str
    processes: int


class Provider:
    def __init__(self, case: Case, requests: int) -> None:
        self.case, self.limit = case, requests * (MEAN_TOKENS if case.measure == "tokens" else 1)
        self.slots, self.busy = round(requests * LATENCY), 0
        self.room, self.at, self.first, self.last = float(self.limit), 0.0, 0.0, 0.0
        self.accepted = self.refused = 0

    def wait_for(self, cost: int, now: float) -> float:
        """Takes the cost and returns 0, or else returns the time until there is room."""
        before, self.at = self.at or now, now
        if self.case.provider == "concurrency":
            return LATENCY if self.busy >= self.slots else 0
        if self.case.provider == "bucket":
            self.room = min(self.room + (now - before) * self.limit, self.limit)
        elif int(now) > int(before):
            self.room = self.limit
        if cost > self.room:
            return (cost - self.room) / self.limit if self.case.provider == "bucket" else 1 - now % 1
        self.room -= cost
        return 0

    async def complete(self, request: web.Request) -> web.Response:
        body, now = await request.read(), time.monotonic()
        read, written = len(body) // 4, int(json.loads(body)["messages"][-1]["content"].split()[0])
        cost, self.first = read + written if self.case.measure == "tokens" else 1, self.first or now
        if wait := self.wait_for(cost, now):
            self.refused += 1
            headers = {"Retry-After": str(math.ceil(wait))} if self.case.retry_after == "retry-after" else {}
            return web.json_response({"error": {"message": "Rate limit reached"}}, status=429, headers=headers)
        self.accepted, self.last, self.busy = self.accepted + cost, now, self.busy + 1
        await asyncio.sleep(LATENCY)
        self.busy -= 1
        choice = {"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": read, "completion_tokens": written}})

    @property
    def used(self) -> float:
        if self.case.provider == "window":
            return self.accepted / (self.limit * (int(self.last) - int(self.first) + 1))
        opening = 1 if self.case.provider == "bucket" else LATENCY
        return self.accepted / (self.limit * (self.last - self.first + opening))


async def offer(url: str, journal: str, rate: dict[str, str], tasks: int, per_second: float, seed: int) -> None:
    """One of a case's processes. It prints how many of its tasks failed."""
    logging.disable(logging.WARNING)
    model = Model("m", base_url=url, price=Price(1, 2), window=100_000, rate=Rate(**rate))
    agent, chance = Agent(model, instructions="Answer.", journal=journal), random.Random(seed)
    model.transport.prepare()  # imports and the journal's tables come before the clock starts
    open_store(journal).database.read(lambda _: None)

    async def task(delay: float, text: str) -> bool:
        await asyncio.sleep(delay)
        try:
            return (await agent.arun(text)).status != "done"
        except RunFailed:
            return True

    delays = itertools.accumulate(chance.expovariate(per_second) for _ in range(tasks))
    work = [(delay, f"{chance.randint(20, 220)} " + "word" * chance.randint(50, 450)) for delay in delays]
    print("ready", flush=True)
    sys.stdin.readline()
    print(sum(await asyncio.gather(*itertools.starmap(task, work))))


async def measure(case: Case, tasks: int, limit: int, turns: asyncio.Semaphore) -> bool:
    provider, app = Provider(case, limit), web.Application()
    app.add_routes([web.post("/v1/chat/completions", provider.complete)])
    runner, pipe = web.AppRunner(app, access_log=None), asyncio.subprocess.PIPE
    async with turns:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        with tempfile.TemporaryDirectory() as folder:
            rate = {case.measure: f"{provider.limit}/s"} if case.limit == "set" else {}
            share = math.ceil(tasks / case.processes), OFFERED * limit / case.processes
            job = [f"http://127.0.0.1:{runner.addresses[0][1]}/v1", f"{folder}/runs.db", rate, *share]
            children = []
            for seed in range(case.processes):
                command = sys.executable, __file__, "--offer", json.dumps([*job, seed])
                children.append(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))
                await children[-1].stdout.readline()
            failed = sum(int(out) for out, _ in await asyncio.gather(*(each.communicate(b"\n") for each in children)))
        await runner.cleanup()
    figures = f"{failed} of {share[0] * case.processes}", f"{provider.used:.1%}", f"{provider.refused / tasks:.2f}"
    print("|", " | ".join(map(str, (*case, *figures))), "|", flush=True)
    return failed < tasks / 1000 and (provider.used >= 0.9 or case.provider == "concurrency")


async def main(options: argparse.Namespace) -> int:
    waits, counts = ("retry-after", "bare"), (1, 3)
    cases = [
        *itertools.product(("bucket", "window"), ("requests", "tokens"), waits, ("set", "unset"), counts),
        *itertools.product(["concurrency"], ["requests"], waits, ["unset"], counts),
    ]
    chosen = [Case(*case) for case in cases if set(options.words) <= set(map(str, case))]
    print("| Provider | Limit on | 429 | `Rate` | Processes | Failed | Used | 429s a task |\n" + "|---" * 8 + "|")
    turns = asyncio.Semaphore(options.together)
    met = await asyncio.gather(*(measure(case, options.tasks, options.limit, turns) for case in chosen))
    print(f"\n{sum(met)} of {len(met)} cases had under 0.1% of tasks fail and, if the limit is a rate, used 90% of it.")
    return not (met and all(met))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--limit", type=int, default=50, help="requests a second, or as many tasks' tokens")
    parser.add_argument("--together", type=int, default=4, help="cases at a time")
    parser.add_argument("--offer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.exit(asyncio.run(offer(*json.loads(options.offer)) if options.offer else main(options)))
