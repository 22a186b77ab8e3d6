"""Races one durable graph through tightrein and LangGraph, each in a fresh process, and times a long resume.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/graph.py

Two nodes take turns, over a fixed and a conditional edge, for 100 steps a run. Each side writes a SQLite file with its
default durability. The time is the process's CPU, all threads', and includes starting and ending each run.
"""

import argparse
import asyncio
import functools
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from typing import Annotated

from race import cell, footer, positive, table, verdict
from typing_extensions import TypedDict

STEPS, LONG = 100, 10_000
STATES = {
    "small": "A counter",
    "large": "Beside 100 messages (24 KB)",
    "growing": "A message more each step",
    "models": "Beside 100 pydantic messages",
}
OURS = {"tightrein": "tightrein, async nodes", "tightrein-sync": "tightrein, sync nodes"}
PEERS = {"langgraph-sync": "LangGraph, SqliteSaver", "langgraph-async": "LangGraph, AsyncSqliteSaver"}


class State(TypedDict):
    count: int
    messages: Annotated[list[dict[str, str]], operator.add]  # LangGraph's way to append; tightrein ignores it


@functools.cache
def model_state():
    from pydantic import create_model  # here, so that a timed resume pays for this import itself

    globals()["Message"] = kind = create_model("Message", role=str, content=str, __module__=__name__)  # found by name
    return TypedDict("ModelState", {"count": int, "messages": list[kind]}), kind


def message(number):
    return {"role": "user", "content": f"{number:04} " + "The parcel left the depot at noon. " * 6}


def first(state):
    messages = [message(number) for number in range(100 if state in ("large", "models") else 0)]
    return {"count": 0, "messages": [model_state()[1](**each) for each in messages] if state == "models" else messages}


def node(state, is_async, *, has_reducer):
    def work(now):
        changes = {"count": now["count"] + 1}
        if state == "growing":
            changes["messages"] = [*([] if has_reducer else now["messages"]), message(now["count"])]
        return changes

    async def awaited(now):
        return work(now)

    return awaited if is_async else work


def goes_on(now):
    return now["count"] < STEPS


@asynccontextmanager
async def tightrein(state, is_async):
    from tightrein import END, Branch, Graph

    work = node(state, is_async, has_reducer=False)
    edges = {"a": "b", "b": Branch(goes_on, {True: "a", False: END})}
    graph = Graph(
        model_state()[0] if state == "models" else State, {"a": work, "b": work}, edges, start="a", journal="runs.db"
    )

    async def run(id):
        return (await graph.arun(first(state), id=id)).output

    yield run


@asynccontextmanager
async def langgraph(state, is_async):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import END, START, StateGraph

    work = node(state, is_async, has_reducer=True)

    async def chooses(now):  # a plain function would be sent to a thread
        return goes_on(now)

    builder = StateGraph(model_state()[0] if state == "models" else State)
    builder.add_node("a", work).add_node("b", work).add_edge(START, "a").add_edge("a", "b")
    builder.add_conditional_edges("b", chooses if is_async else goes_on, {True: "a", False: END})

    async def run(id):
        config = {"recursion_limit": STEPS + 1, "configurable": {"thread_id": id}}
        return await graph.ainvoke(first(state), config) if is_async else graph.invoke(first(state), config)

    if is_async:
        async with AsyncSqliteSaver.from_conn_string("runs.db") as saver:
            graph = builder.compile(saver)
            yield run
    else:
        with SqliteSaver.from_conn_string("runs.db") as saver:
            graph = builder.compile(saver)
            yield run


async def step_cost(name, state, seconds):
    """Microseconds of CPU a step, after one uncounted run."""
    expected = {"count": STEPS, "messages": first("large" if state == "growing" else state)["messages"]}
    async with (tightrein if name in OURS else langgraph)(state, not name.endswith("-sync")) as run:
        assert await run("warm") == expected
        began, runs = time.process_time(), 0
        while not runs or time.process_time() - began < seconds:
            runs += 1
            assert (await run(str(runs)))["count"] == STEPS
        return (time.process_time() - began) / runs / STEPS * 1e6


def long_run(kind):
    from tightrein import END, Branch, Budget, Graph, ask, step, tool, workflow

    @tool(effect="read")
    async def double(number: int) -> int:
        return number * 2

    @workflow(journal="runs.db")
    async def steps(_: dict) -> dict:
        total = sum([await step(double, number) for number in range(LONG)])
        await ask("Go on?")
        return {"count": total // (LONG - 1)}

    async def question(_):
        await ask("Go on?")

    if kind == "workflow":
        return steps
    nodes = {"count": node("small", True, has_reducer=False), "ask": question}
    edges = {"count": Branch(lambda now: now["count"] < LONG, {True: "count", False: "ask"}), "ask": END}
    return Graph(State, nodes, edges, start="count", budget=Budget(steps=LONG + 1), journal="runs.db")


def park(kind):
    long_run(kind).run(first("small"), id="long").pending[0].answer("yes")


def resume(kind):
    """Seconds from before tightrein is imported until the run is done."""
    wall, cpu = time.perf_counter(), time.process_time()
    assert long_run(kind).resume("long").output["count"] == LONG
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def fresh(folder, *words):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, os.path.abspath(__file__), "--work", *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=env)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed.\n{done.stderr[-4000:]}")
    return json.loads(done.stdout)


def measure(rounds, seconds):
    samples, names = {}, [*OURS, *PEERS]
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        # Rounds alternate direction, so that a machine that drifts favours no one.
        for state, name in itertools.product(STATES, reversed(names) if number % 2 else names):
            with tempfile.TemporaryDirectory() as folder:
                samples.setdefault((name, state), []).append(fresh(folder, "step", name, state, str(seconds)))
        for kind in ("workflow", "graph"):
            with tempfile.TemporaryDirectory() as folder:
                fresh(folder, "park", kind)
                for clock, value in fresh(folder, "resume", kind).items():
                    samples.setdefault((kind, clock), []).append(value)
    return samples


def targets(samples):
    medians = {key: statistics.median(values) for key, values in samples.items()}
    for state, (name, title) in itertools.product(STATES, OURS.items()):
        times = min(medians[peer, state] for peer in PEERS) / medians[name, state]
        yield f"A tenth of LangGraph's CPU: {title}, {state} state", f"{times:.1f}x less", verdict(times >= 10)
    wall = medians["workflow", "wall"]
    yield f"A {LONG:,}-step workflow resumes in under a second", f"{wall:.2f} s", verdict(wall < 1)


def work(job, *words):
    if job == "step":
        return asyncio.run(step_cost(words[0], words[1], float(words[2])))
    return {"park": park, "resume": resume}[job](*words)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=5, metavar="N")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least CPU time for each measure")
    parser.add_argument("--work", nargs="+", help="one measure, in this process and folder: step tightrein small 1")
    options = parser.parse_args()
    if options.work:
        print(json.dumps(work(*options.work)))
        return
    samples = measure(options.rounds, options.seconds)
    rows = [[title, *(cell(samples[name, state], ".0f") for state in STATES)] for name, title in (OURS | PEERS).items()]
    print(table(["CPU a step (µs)", *STATES.values()], rows), end="\n\n")
    rows = [[kind, *(cell(samples[kind, clock], ".2f") for clock in ("wall", "cpu"))] for kind in ("workflow", "graph")]
    print(table([f"Resuming after {LONG:,} steps", "Wall (s)", "CPU (s)"], rows), end="\n\n")
    print(table(["Target", "Measured", "Result"], targets(samples)), end="\n\n")
    print(footer(options.rounds))


if __name__ == "__main__":
    main()
