"""A fleet under random SIGKILL, SIGSTOP past the lease and a crash of its database. Also run by benchmarks/chaos.py."""

import json
import random
import signal
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from loopback import Loopback, calls, says
from postgres import sql
from served import TOKEN, Process, until

from tightrein.gate.run import read_run
from tightrein.journal.store import open_store

FROZEN_SECONDS = 11  # a lease is 8
USAGE, PER_REQUEST = (200, 50), Decimal("0.0003")
APP = '''
import os, time
from tightrein import Agent, Cap, Model, Price, tool

@tool(effect="read")
def look_up(order: str) -> str:
    """Find an order."""
    return "lost"

@tool(effect="write", approve=False)
def pay(order: str) -> str:
    """Pay an order back."""
    time.sleep(0.05)
    with open({ledger!r}, "a") as ledger:
        ledger.write(order + "\\n")
    time.sleep(0.05)
    return "paid"

model = Model("test-model", base_url={url!r}, price=Price(1, 2), window=100_000, max_tokens=100)
clerk = Agent(model, name="clerk", tools=[look_up, pay])
caps = [Cap(daily="$1000", zone={zone!r}), Cap(daily="${cap}", scope="capped", zone={zone!r})]
'''


class Chaos:
    """Every fourth task is in a scope whose cap pays for about half of its tasks."""

    def __init__(self, folder, cluster, tasks, seed, latency=0.2):
        self.folder, self.cluster, self.db = folder, cluster, cluster.new_database()
        self.random, self.latency, self.ledger = random.Random(seed), latency, folder / "ledger"
        self.tasks = {f"{'capped' if n % 4 == 0 else 'open'}-{n}": None for n in range(tasks)}
        self.cap, self.billed, self.faults = PER_REQUEST * 3 * tasks / 8, [], Counter()
        self.provider, self.processes = Loopback(self._reply), []
        self.ledger.touch()
        zone = "UTC" if 1 <= time.gmtime().tm_hour < 23 else "Asia/Shanghai"  # so that no day turns meanwhile
        app = APP.format(ledger=str(self.ledger), url=self.provider.url, cap=self.cap, zone=zone)
        (folder / "app.py").write_text(app)

    def _reply(self, request):
        order = next(message["content"] for message in request["messages"] if message["role"] == "user")
        self.billed.append("capped" in order)  # on arrival, whether or not anyone is left to read the reply
        time.sleep(self.latency)
        done = sum(message["role"] == "tool" for message in request["messages"])
        reply = calls(("look_up", "pay")[done], order=order) if done < 2 and request.get("tools") else says("Done.")
        return reply | {"usage": USAGE}

    def _start(self, command, *options):
        log = self.folder / f"{command}-{len(self.processes)}.log"
        self.processes.append(Process(command, str(self.folder / "app.py"), *options, log=log, TIGHTREIN_DB=self.db))
        return self.processes[-1]

    def _submit(self, url, id, not_before):
        time.sleep(max(not_before - time.monotonic(), 0))
        body = json.dumps({"agent": "clerk", "input": id, "id": id, "scope": id.partition("-")[0]}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        while True:
            try:
                with urllib.request.urlopen(urllib.request.Request(f"{url}/runs", body, headers)) as response:
                    return response.status
            except urllib.error.HTTPError as error:
                error.close()
                if error.code != 503:
                    raise
                time.sleep(0.2)

    def _unfinished(self):
        return sql(self.db, "SELECT count(*) FROM runs WHERE status IN ('queued', 'running')")[0][0]

    def run(self, workers, slots, seconds, gap):
        """Offers the tasks over `seconds`, with a fault about every `gap` seconds of that time."""
        url = self._start("serve", "--slots", 0).url
        fleet = [self._start("worker", "--slots", slots) for _ in range(workers)]
        for each in fleet:
            each.said("Working on")
        faults = ["restart", *(["SIGKILL", "SIGSTOP", "SIGKILL"] * seconds)[: max(round(seconds / gap) - 1, 2)]]
        self.random.shuffle(faults)
        began, thaws = time.monotonic(), {}
        with ThreadPoolExecutor(8) as pool:
            times = (began + seconds * n / len(self.tasks) for n in range(len(self.tasks)))
            answers = pool.map(lambda id, at: self._submit(url, id, at), self.tasks, times)
            for fault in faults:
                time.sleep(self.random.uniform(0.5, 1.5) * gap)
                awake = [each for each in fleet if not (each in thaws and thaws[each].is_alive())] or fleet
                victim = self.random.choice(self._busy(awake) or awake)
                if fault == "restart":
                    self.cluster.restart("immediate")
                elif fault == "SIGKILL":
                    victim.kill()
                    fleet[fleet.index(victim)] = self._start("worker", "--slots", slots)
                else:
                    victim.send_signal(signal.SIGSTOP)
                    thaws[victim] = threading.Timer(FROZEN_SECONDS, victim.send_signal, [signal.SIGCONT])
                    thaws[victim].start()
                self.faults[fault] += 1
            self.tasks = dict(zip(self.tasks, answers, strict=True))
        for thaw in thaws.values():
            thaw.join()
        until(lambda: time.sleep(0.3) or not self._unfinished(), 300)
        return self._settle(fleet)

    def _busy(self, fleet):
        owners = sql(self.db, "SELECT DISTINCT owner FROM runs WHERE status = 'running' AND owner IS NOT NULL")
        return [each for each in fleet if any(owner.split(" ")[1] == str(each.pid) for (owner,) in owners)]

    def _settle(self, fleet):
        """As a person would for an unknown write: makes sure that its process has ended, and reads the ledger."""
        for each in fleet:
            each.terminate()
        exits = [each.wait(60) for each in fleet]
        [(taken_over,)] = sql(self.db, "SELECT count(*) FROM runs WHERE epoch > 2")  # 1 in the queue, 2 once taken
        store, paid, unknown = open_store(self.db), set(self.ledger.read_text().split()), 0
        for scope, id in sql(self.db, "SELECT scope, id FROM runs WHERE status = 'waiting'"):
            for pending in read_run(store, scope, id).pending:
                pending.resolve("paid") if id in paid else pending.retry()
                unknown += 1
        self._start("worker")
        until(lambda: time.sleep(0.3) or not self._unfinished(), 300)
        status, ledger = dict(sql(self.db, "SELECT id, status FROM runs")), Counter(self.ledger.read_text().split())
        rightly = {"open": ("done",), "capped": ("done", "stopped")}
        return {
            "accepted": sum(answer == 202 for answer in self.tasks.values()),
            "ended": dict(Counter(status.values())),
            "lost": [id for id in self.tasks if status.get(id) not in rightly[id.partition("-")[0]]],
            "paid twice": [id for id, count in ledger.items() if count > 1],
            "done but unpaid": [id for id in status if status[id] == "done" and id not in ledger],
            "taken over": taken_over,
            "unknown writes": unknown,
            "cap": self.cap,
            "billed under the cap": sum(self.billed) * PER_REQUEST,
            "faults": dict(self.faults),
            "exit codes after SIGTERM": exits,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        self.provider.shutdown()
        self.provider.server_close()
