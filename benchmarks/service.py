"""The service as real processes: memory with live and parked runs, time to the first request, and a fleet's throughput.

Usage: python benchmarks/service.py [live] [parked] [latency] [takeover] [fleet]

A run is `steps` model calls, each 1 s at the provider, with a read between them. Linux only, since it reads /proc.
"""

import asyncio
import contextlib
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from postgres import Cluster, sql
from served import TOKEN, Process

APP = '''
from tightrein import Agent, Cap, Model, Price, ask, sleep, tool, workflow

@tool(effect="read")
async def page(number: int) -> str:
    """A page of the log."""
    return f"Page {{number}}: " + "scanned at the depot; " * 20

reader = Agent(Model("m", base_url={url!r}, price=Price(1, 2), window=100_000), name="reader", tools=[page])

@workflow
async def parked(number: int) -> None:
    await (ask("Go on?") if number % 2 else sleep("30d"))
'''


class Provider:
    """Answers after `latency`. An input is "ID STEPS"."""

    def __init__(self):
        self.latency, self.arrivals, self.ended, self.open, self.most = 1.0, [], 0, set(), 0

    async def complete(self, request):
        messages = (await request.json())["messages"]
        id, steps = next(each["content"] for each in messages if each["role"] == "user").split()
        self.arrivals.append((time.perf_counter(), id))
        self.open.add(id)
        self.most = max(self.most, len(self.open))
        await asyncio.sleep(self.latency)
        step = sum(each["role"] == "tool" for each in messages) + 1
        call = {"id": f"c{step}", "type": "function", "function": {"name": "page", "arguments": f'{{"number":{step}}}'}}
        message = {"role": "assistant", "content": "Read."} | ({"tool_calls": [call]} if step < int(steps) else {})
        if step == int(steps):
            self.ended += 1
            self.open.remove(id)
        usage = {"prompt_tokens": 150 * step, "completion_tokens": 20}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


class Bench:
    def __init__(self, folder, db, provider, client):
        self.folder, self.db, self.provider, self.client, self.processes = folder, db, provider, client, []

    async def start(self, command, *options):
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(
            process := Process(command, str(self.folder / "app.py"), *options, log=log, TIGHTREIN_DB=self.db)
        )
        await asyncio.to_thread(process.said, "Serving|Working")
        self.url = process.url if command == "serve" else self.url
        await asyncio.sleep(2)
        return process

    async def submit(self, inputs, agent="reader"):
        async def send(inputs):
            for input in inputs:
                async with self.client.post(f"{self.url}/runs", json={"agent": agent, "input": input}) as response:
                    assert response.status == 202, await response.text()

        shared = iter(inputs)
        await asyncio.gather(*[send(shared) for _ in range(32)])

    async def warm(self):
        await self.submit(["warm 2"])
        await until(lambda: self.provider.ended)
        await asyncio.sleep(0.5)
        self.provider.ended, self.provider.arrivals = 0, []


@contextlib.asynccontextmanager
async def bench(cluster=None, more=""):
    provider, app = Provider(), web.Application()
    app.add_routes([web.post("/v1/chat/completions", provider.complete)])
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.py").write_text(APP.format(url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1") + more)
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as client:
            made = Bench(Path(folder), cluster.new_database() if cluster else f"{folder}/runs.db", provider, client)
            try:
                yield made
            finally:
                for process in made.processes:
                    process.kill()
    await runner.cleanup()


async def until(condition):
    async with asyncio.timeout(600):
        while not condition():
            await asyncio.sleep(0.005)


def megabytes(process, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def cpu(pid):
    """Seconds, with those of its children, living or ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    try:
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu, children))
    except (FileNotFoundError, ProcessLookupError):  # a child has just ended, and now counts in its parent
        return cpu(pid)


async def live(name, cluster):
    async with bench(cluster) as b:
        server = await b.start("serve", "--slots", 2000)
        await b.warm()
        began = time.perf_counter()
        await b.submit(f"r{n} 15" for n in range(2000))
        await until(lambda: b.provider.ended == 2000)
        print(
            f"{name}: {b.provider.most:,} runs live at once, {megabytes(server, 'VmHWM'):.0f} MB at the peak; "
            f"{len(b.provider.arrivals):,} model calls in {time.perf_counter() - began:.0f} s"
        )


async def parked(name, cluster):
    """Half wait for a person and half for a timer. The process is measured after it has itself parked them all."""
    async with bench(cluster) as b:
        server, sizes = await b.start("serve"), []
        await b.warm()
        for thousand in range(101):
            await b.submit(range(thousand * 1000, thousand * 1000 + 1000), "parked")
            while re.search(r"tightrein_queue_depth\S* [1-9]", await (await b.client.get(f"{b.url}/metrics")).text()):
                await asyncio.sleep(0.2)
            if thousand in (0, 100):
                await asyncio.sleep(3)
                sizes.append(megabytes(server))
        before = cpu(server.pid)
        await asyncio.sleep(10)
        print(
            f"{name}: {sizes[0]:.1f} MB with 1,000 parked runs, {sizes[1] - sizes[0]:+.1f} MB with 100,000 more; "
            f"idle at {(cpu(server.pid) - before) * 10:.1f}% of a core"
        )


async def latency(name, cluster):
    async with bench(cluster) as b:
        await b.start("serve")
        await b.warm()
        b.provider.latency, times = 0, []
        for n in range(200):
            await asyncio.sleep(0.1)
            began = time.perf_counter()
            await b.submit([f"r{n} 1"])
            await until(lambda n=n: b.provider.ended > n)
            times.append((b.provider.arrivals[-1][0] - began) * 1000)
        cuts = statistics.quantiles(times, n=20)
        print(f"{name}: submit to first model request {cuts[9]:.1f} ms at the median, {cuts[18]:.1f} ms at p95")


async def takeover(name, cluster):
    async with bench(cluster) as b:
        first = await b.start("serve")
        await b.submit(f"r{n} 15" for n in range(50))
        await b.start("worker")
        first.kill()
        killed = time.perf_counter()
        await until(lambda: len({id for at, id in b.provider.arrivals if at > killed + 0.5}) == 50)
        print(f"{name}: the last of a killed worker's 50 runs went on after {time.perf_counter() - killed:.1f} s")


async def fleet(cluster):
    """Over 20 s with a full queue, after 8 s of warming. A run is 5 steps, and its start and end count in them."""
    print("| Workers | Cap | Steps a second | Slots used | Worker CPU a step | PostgreSQL CPU a step | WAL a step |")
    print("|---|---|---|---|---|---|---|")
    for workers, more in ((1, ""), (2, ""), (4, ""), (4, "cap = Cap(daily='$1000')")):
        async with bench(cluster, more) as b:
            await b.start("serve", "--slots", 0)
            await b.submit(f"r{n} 5" for n in range(450 * workers))
            pids = [each.pid for each in [await b.start("worker", "--slots", 50) for _ in range(workers)]]
            readings = []
            for pause in (8, 20):
                await asyncio.sleep(pause)
                [(wal,)] = sql(b.db, "SELECT (pg_current_wal_lsn() - '0/0')::bigint")
                now = time.perf_counter(), len(b.provider.arrivals), sum(map(cpu, pids)), cpu(cluster.pid), wal
                readings.append(now)
            seconds, steps, ours, theirs, wal = (after - before for before, after in zip(*readings, strict=True))
            print(
                f"| {workers} | {'journal' if more else 'none'} | {steps / seconds:.0f} | "
                f"{steps / seconds / workers / 50:.0%} | {ours / steps * 1000:.1f} ms | "
                f"{theirs / steps * 1000:.1f} ms | {wal / steps / 1000:.1f} KB |"
            )


async def main(chosen):
    with Cluster() as cluster:
        for measure in (live, parked, latency, takeover):
            if measure.__name__ in chosen:
                await measure("SQLite", None)
                if measure is not parked:
                    await measure("PostgreSQL", cluster)
        if "fleet" in chosen:
            await fleet(cluster)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["live", "parked", "latency", "takeover", "fleet"]))
