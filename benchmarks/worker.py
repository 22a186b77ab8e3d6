"""Measures one contender in this process, against a server in another, and prints the figures as JSON.

    python benchmarks/worker.py tightrein
    python -m cProfile -s tottime benchmarks/worker.py tightrein --measure long --seconds 5
    python -m cProfile -s tottime benchmarks/worker.py tightrein --streams 5

cProfile sees only the main thread. The figures count every thread.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import task
from contenders import CONTENDERS, QUIET

HERE = Path(__file__).resolve().parent
LOOPBACK = "127.0.0.1"
SHAPES = {"short": (10, 10), "long": (100, 3)}  # steps in a run, and runs at a time
SECONDS = 1.5
CHUNKS, WARM_CHUNKS, GAP = 1_000, 50, 1.0


class Runs:
    def __init__(self, ask):
        self._ask, self._logs, self.steps = ask, itertools.count(1), 0

    async def batch(self, steps, together):
        await asyncio.gather(*(self._one(next(self._logs), steps) for _ in range(together)))

    async def ms_per_step(self, steps, together, seconds):
        """Runs whole batches until they have used `seconds` of CPU."""
        start, before = time.process_time(), self.steps
        while True:
            await self.batch(steps, together)
            if (used := time.process_time() - start) >= seconds:
                return used * 1000 / (self.steps - before)

    async def _one(self, log, steps):
        answer = await self._ask(task.question(log, steps))
        if answer != task.answer(log, steps):
            raise RuntimeError(f"Run {log} answered {answer!r:.300}.")
        self.steps += steps


async def measure(contender, port, shapes, seconds):
    async with contender as (ask, _):
        runs = Runs(ask)
        await runs.batch(steps=2, together=1)
        figures = {"start": time.process_time()}
        if shapes:
            await runs.batch(*SHAPES["short"])  # the warm-up, which also opens the connections
        for shape in shapes:
            figures[shape] = await runs.ms_per_step(*SHAPES[shape], seconds)
        figures["memory"] = peak_megabytes()
    totals = server_totals(port)
    if totals["steps"] != runs.steps:
        raise RuntimeError(f"The server answered {totals['steps']} model calls, not {runs.steps}.")
    if stored := stored_bytes():
        figures["journal"] = stored / totals["text"]
    return figures | {"steps": runs.steps}


async def measure_stream(contender, port, chunks, streams):
    async with contender as (_, stream):
        await us_per_chunk(stream, 0, WARM_CHUNKS)
        figures = [await us_per_chunk(stream, log, chunks) for log in range(1, streams + 1)]
    if (totals := server_totals(port)) != {"streams": streams + 1, "chunks": streams * chunks + WARM_CHUNKS}:
        raise RuntimeError(f"The server sent {totals}, not {streams} streams of {chunks} chunks and the warm-up.")
    return {"chunk": figures}


async def us_per_chunk(stream, log, chunks):
    """The CPU of a whole streamed run, shared out over its chunks."""
    start = time.process_time()
    received = [text async for text in stream(task.recital(log, chunks)) if text]
    used = time.process_time() - start
    if received != task.pieces(log, chunks):
        raise RuntimeError(f"Stream {log} did not come as its {chunks} chunks, but as {len(received)}: {received[:9]}")
    return used * 1e6 / chunks


def peak_megabytes():
    """In millions of bytes."""
    if sys.platform == "linux":  # where ru_maxrss starts at the parent's size
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def server_totals(port):
    import http.client

    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        connection.request("GET", "/totals")
        return json.load(connection.getresponse())


def stored_bytes():
    """The size of the contender's SQLite files, with their write-ahead logs folded in."""
    import sqlite3

    files = list(Path().rglob("*.db"))
    for file in files:
        with contextlib.closing(sqlite3.connect(file, timeout=30)) as db:
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise RuntimeError(f"{file} is busy, and was not checkpointed.")
    return sum(file.stat().st_size for file in files)


@contextlib.contextmanager
def server(gap):
    command = [sys.executable, HERE / "server.py", str(gap)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())


@contextlib.contextmanager
def offline():
    """Drops the user's keys, proxies and settings, and fails if a library looks up any host but the server."""
    for name in list(os.environ):
        ours = name.startswith(("TIGHTREIN_", "OPENAI_", "LANGCHAIN_", "LANGSMITH_", "AGNO_", "LOGFIRE_", "OTEL_"))
        if ours or name.upper().endswith(("_PROXY", "_API_KEY")):
            del os.environ[name]
    os.environ.update(QUIET, NO_PROXY=LOOPBACK)
    look_up, refused = socket.getaddrinfo, []

    def only_loopback(host, *args, **kwargs):
        if host not in (LOOPBACK, LOOPBACK.encode()):
            refused.append(host)
            raise OSError(f"The benchmark does not reach {host}.")
        return look_up(host, *args, **kwargs)

    socket.getaddrinfo = only_loopback
    yield
    if refused:  # telemetry swallows its own errors
        raise RuntimeError(f"The contender tried to reach {refused}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=CONTENDERS)
    parser.add_argument("--measure", nargs="*", choices=SHAPES, default=list(SHAPES), help="none: stop at one answer")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the least CPU time for each measure")
    parser.add_argument("--wire", choices=task.WIRES, help="for tightrein only")
    parser.add_argument("--streams", type=int, default=0, help="measure this many streamed runs, not the tool loop")
    parser.add_argument("--chunks", type=int, default=CHUNKS, help="in each streamed run")
    parser.add_argument("--gap", type=float, default=GAP, help="milliseconds between chunks")
    options = parser.parse_args()
    if options.wire and options.name != "tightrein":
        parser.error("--wire is for tightrein only")
    # Not the system's temporary folder, which may be in memory.
    (scratch := HERE / ".scratch").mkdir(exist_ok=True)
    with (
        offline(),
        server(options.gap) as port,
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        contextlib.chdir(folder),
    ):
        contender = CONTENDERS[options.name](f"http://{LOOPBACK}:{port}/v1", *filter(None, [options.wire]))
        if options.streams:
            figures = asyncio.run(measure_stream(contender, port, options.chunks, options.streams))
        else:
            figures = asyncio.run(measure(contender, port, options.measure, options.seconds))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
