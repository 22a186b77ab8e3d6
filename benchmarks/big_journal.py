"""Makes a journal of 100,000 runs and over 2 million entries, and times the commands that read it.

    python benchmarks/big_journal.py FILE [--runs 100000] [--scopes 2000]

A FILE that exists is used as it is. The runs span 90 days. They are agents with tools, sessions, retries, approvals and
savings, and workflows with children, on models in two currencies. Some are cancelled or crashed, and have no tally.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from functools import partial

from tightrein import Money, Price, Usage
from tightrein.gate.record import Record
from tightrein.gate.tally import keep, tally
from tightrein.journal import entries as e
from tightrein.journal.store import open_store
from tightrein.messages import Reply, ToolCall

PRICES = {
    "deepseek:deepseek-flash": Price("¥1", "¥2", "¥0.02"),
    "openai:gpt-5-mini": Price(0.25, 2, 0.025),
    "anthropic:claude-sonnet": Price(3, 15, 0.3),
    "house-model": None,
}
AGENTS = ["support", "billing", "research", "triage", "returns", "writer"]
TOOLS = ["track", "search", "order", "policy", "customer", "stock", "read_page", "refund"]
rng = random.Random(0)
WORDS = ["the", "parcel", "order", "refund", "订单", "包裹", '"A1001"', "was", "scanned", "at", "depot\n"]
TEXT = " ".join(rng.choices(WORDS, k=20_000))


def text(median):
    start = rng.randrange(50_000)
    return TEXT[start : start + 1 + int(rng.lognormvariate(0, 1) * median)]


def agent(now):
    """The entries of an agent's steps."""
    model, size = rng.choices(list(PRICES), (10, 6, 3, 0.2))[0], rng.randrange(600, 2500)
    price, seen, turns = PRICES[model], 0, min(2 + int(rng.expovariate(0.26)), 20)
    for turn in range(1, turns + 1):
        step, worst = str(turn), Usage(size * 2, 4096, requests=1, estimated=1)
        intent = partial(e.ModelIntent, step, model, worst, price and price.of(worst), opening="0f" * 12)
        if rng.random() < 0.03:
            yield intent(at=now())
            charge = (worst, price and price.of(worst)) if rng.random() < 0.2 else (Usage(), None)
            yield e.ModelResult(step, *charge, error="The server is overloaded, or gave no reply.", at=now(3))
        yield intent(at=now())
        usage, tool = Usage(size, rng.randrange(20, 400), seen, requests=1), rng.choice(TOOLS)
        arguments, cost = {"id": f"A{rng.randrange(10**6)}"}, price and price.of(usage)
        call = ToolCall(f"call_{rng.getrandbits(96):x}", tool, f'{{"id":"{arguments["id"]}"}}')
        reply = Reply(text(300)) if turn == turns else Reply(calls=(call,))
        yield e.ModelResult(step, usage, cost, reply, digest=rng.getrandbits(32), at=now(1.5))
        if rng.random() < 0.1:
            yield e.Saved(step, rng.choice(["route", "cascade", "masks"]), "a cheaper way", 0, cost, at=now())
        if turn < turns:
            key, effect = f"{turn}.1", "write" if tool == "refund" else "read"
            made = e.Invocation(tool, arguments, f"{rng.getrandbits(96):x}", effect, rng.getrandbits(32))
            if effect == "write" and rng.random() < 0.3:
                yield e.Asked(key, 0, made, at=now())
                yield e.Ended("waiting", at=now())
                yield e.Decided(key, 0, "approved", "support-lead", at=now(600))
                yield e.Opened(steps=20, at=now())
            yield e.ToolIntent(key, made, at=now())
            yield e.ToolResult(key, text(500), "error" if rng.random() < 0.05 else "ok", at=now(0.2))
        seen, size = size, size + rng.randrange(100, 900)


def add(store, db, id, scope, clock, parent=None, step=""):
    """Writes a root with its children, and gives how many runs that was."""

    def now(median=0.001):
        clock[0] += rng.lognormvariate(0, 0.6) * median
        return round(clock[0], 3)

    flow, count = not parent and rng.random() < 0.06, 1
    started = e.Started(text(150), f"{rng.getrandbits(64):x}", step=step, at=now())
    session = f"chat-{int(clock[0] // 86_400)}" if not parent and rng.random() < 0.3 else None
    row, lease = store.create(db, scope, id, "desk" if flow else rng.choice(AGENTS), session, started, parent)
    made = [e.Opened(Money(1), steps=20, at=now()), *(() if flow else agent(now))]
    for name in ("classify", "draft", "review") if flow else ():
        key = f"{name}-{rng.getrandbits(24):06x}-1"
        made.append(e.ToolIntent(key, e.Invocation(name, {"input": text(80)}, key, "child", 0), at=now()))
        count += add(store, db, f"{id}/{key}", scope, clock, row.key, key)
        made.append(e.ToolResult(key, text(100), at=now()))
    status = rng.choices(["done", "handed_off", "stopped", "failed", "cancelled", "crashed"], (86, 6, 3, 3, 1, 1))[0]
    made = made[:-1] if status == "crashed" else made
    db.executemany("INSERT INTO entries (run, body) VALUES (?, ?)", [(row.key, e.encode(each)) for each in made])
    if status != "crashed":
        store.release(db, lease, ended := e.Ended(status, text=text(300), at=now()))
        if status != "cancelled":
            keep(db, row.key, tally(Record([started, *made]), ended))
    store.leases.drop(lease)
    return count


def fill(store, runs, scopes, db):
    count, start = 0, time.time() - 90 * 86_400
    while count < runs:
        count += add(store, db, f"run-{count}", f"user-{rng.randrange(scopes)}", [start + 90 * 86_400 * count / runs])


def measure(path, *words):
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "tightrein", *words, "--db", path], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0, words
    wall, cpu = time.perf_counter() - began, used.ru_utime + used.ru_stime
    print(f"| `{' '.join(words)}` | {wall:.2f} s | {cpu:.2f} s | {used.ru_maxrss / 1024:.0f} MB |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("file")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--scopes", type=int, default=2_000)
    given = parser.parse_args()
    store = open_store(given.file)
    if not store.database.exists():
        store.database.write(partial(fill, store, given.runs, given.scopes))
    sql = "SELECT (SELECT count(*) FROM runs), (SELECT max(seq) FROM entries), scope, id FROM runs WHERE agent = 'desk'"
    runs, entries, scope, id = store.database.read(lambda db: db.execute(f"{sql} LIMIT 1").fetchone())
    store.database.close()
    print(f"{runs:,} runs, {entries:,} entries, {os.path.getsize(given.file) / 1e6:,.0f} MB\n")
    print("| Command | Time | CPU | Memory |\n|---|---|---|---|")
    for command in ("runs", "runs --status waiting", f"show {id} --scope {scope}", "report", "report --json"):
        measure(given.file, *command.split())
    measure(given.file, "report", "--since", "7d")


if __name__ == "__main__":
    main()
