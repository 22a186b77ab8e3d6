"""`serve` and `worker` as real processes, on SQLite and PostgreSQL."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request
from functools import partial

import pytest
from fleet_faults import Chaos
from postgres import PASSWORD, sql
from served import TOKEN, until

from tightrein.gate.run import read_run
from tightrein.insight.why import why
from tightrein.journal.entries import Started
from tightrein.journal.store import open_store

APP = """
import asyncio, os, time
from pathlib import Path
from tightrein import step, tool, workflow
from tightrein.journal import leases, postgres, store
from tightrein.service import process, worker

leases.LEASE_SECONDS = store.LEASE_SECONDS = 2.0
leases._RENEW_SECONDS = 0.4
if os.environ.get("HURRY"):
    leases.LEASE_SECONDS = store.LEASE_SECONDS = worker._SOON_SECONDS = 0.5
    worker._MOST_DEATHS, process._HUNG_SECONDS = 4, float(os.environ["HURRY"])
    postgres._RETRY_SECONDS = 0.3

def note(word):
    with open("notes", "a") as notes:
        notes.write(f"{word} {os.getpid()}\\n")

@tool(effect="write", approve=False)
def export(seconds: float) -> str:
    note("export")
    time.sleep(seconds)
    return "exported"

@tool(effect="read")
def wait_for_go() -> None:
    note("waiting")
    while not Path("go").exists():
        time.sleep(0.02)

@workflow
async def slow(seconds: float) -> str:
    return await step(export, seconds)

@workflow
async def deadly(how: str) -> str:
    await step(lambda: None)
    note("deadly")
    if not Path("go").exists():
        os._exit(3) if how == "exit" else time.sleep(60)
    return "mended"

@workflow
async def bystander(_: str) -> str:
    await asyncio.sleep(0.05)
    return "fine"

@workflow
async def held(_: str) -> str:
    await step(wait_for_go)
    return await step(export, 0)
"""


def post(server, agent, input, id):
    body = json.dumps({"agent": agent, "input": input, "id": id}).encode()
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{server.url}/runs", body, headers)) as response:
        assert response.status == 202


def done(id):
    return until(lambda: (run := read_run(open_store(), "", id)).status == "done" and run)


def notes(folder, word):
    lines = (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(word)]


def test_a_slow_write_on_a_healthy_worker_is_not_dispatched_again(postgres, start, folder):
    """Field case 21: a lease of 2 s, two workers, and a tool that blocks for 7 s."""
    server, other = start("serve", APP), start("worker")
    other.said("Working on")
    post(server, "slow", 7, "r")
    assert (done("r").text, done("r")._row.epoch, len(notes(folder, "export"))) == ("exported", 2, 1)
    until(lambda: sql(postgres, "SELECT count(*) FROM procrastinate_jobs") == [(0,)])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda each: each.name)
def test_a_lost_workers_run_goes_on_elsewhere_and_writes_once(each_journal, start, folder, fault):
    first = start("serve", APP, "--drain", 0)
    post(first, "held", "go", "r")
    until(lambda: notes(folder, "waiting"))
    second = start("worker")
    second.said("Working on")
    if fault == signal.SIGSTOP and "://" not in each_journal:  # frozen with SQLite's one lock, it would stop them all
        open_store().database.write(lambda _: first.send_signal(fault))
    else:
        first.send_signal(fault)
    until(lambda: second.pid in notes(folder, "waiting"))
    (folder / "go").touch()
    assert done("r").text == "exported"
    if fault == signal.SIGSTOP:
        first.send_signal(signal.SIGCONT)
        first.terminate()
    assert first.wait(60) == (-9 if fault == signal.SIGKILL else 0)
    assert notes(folder, "export") == [second.pid]


def queued(*tasks):
    store = open_store()
    for agent, id in tasks:
        store.database.write(
            partial(
                store.submit, scope="", id=id, agent=agent, session=None, started=Started(id, id), webhook=None, wait=0
            )
        )
    return lambda id: read_run(store, "", id)


def test_a_run_that_kills_every_worker_fails_and_those_beside_it_go_on(each_journal, start, folder):
    run = queued(("bystander", "a"), ("deadly", "exit"), ("bystander", "b"))
    workers = [start("worker", APP, HURRY="60")]

    def supervise():
        if workers[-1].poll() is not None:
            workers.append(start("worker", HURRY="60"))
        return [run(id).status for id in ("a", "exit", "b")] == ["done", "failed", "done"]

    until(supervise)
    assert (why(run("exit"))[0].kind, len(notes(folder, "deadly"))) == ("crash", 4)
    (folder / "go").touch()
    open_store().database.write(partial(open_store().requeue, seen=run("exit")._row))
    assert done("exit").text == "mended"


def test_a_worker_whose_loop_is_blocked_exits_and_shows_where(start):
    queued(("deadly", "hang"))
    worker = start("worker", APP, HURRY="1.5")
    assert (worker.wait(30), "in deadly" in worker.log.read_text()) == (1, True)


def test_a_worker_outlasts_an_outage_that_is_longer_than_its_retries(postgres, cluster, start, folder):
    queued(("held", "r"))
    worker = start("worker", APP, HURRY="60")
    until(lambda: notes(folder, "waiting"))
    cluster.stop("immediate")
    (folder / "go").touch()
    worker.said("'r' was left for later")
    cluster.start()
    assert (done("r").text, notes(folder, "export")) == ("exported", [worker.pid])
    assert PASSWORD not in worker.log.read_text()


def test_runs_that_were_queued_on_sqlite_are_taken_up_after_a_copy(postgres, start, monkeypatch):
    monkeypatch.delenv("TIGHTREIN_DB")
    queued(("bystander", "r"), ("retired", "left"))
    subprocess.run([sys.executable, "-m", "tightrein", "copy", ".tightrein/runs.db", postgres], check=True)
    monkeypatch.setenv("TIGHTREIN_DB", postgres)
    start("worker", APP).said("'retired' is not served here, and has 1 queued")
    assert done("r").text == "fine"


def test_a_fleet_under_faults_loses_no_task_repeats_no_write_and_passes_no_cap(cluster, folder):
    with Chaos(folder, cluster, tasks=160, seed=7) as chaos:
        found = chaos.run(workers=3, slots=20, seconds=8, gap=1.5)
    assert (found["accepted"], found["lost"], found["paid twice"], found["done but unpaid"]) == (160, [], [], [])
    assert found["cap"] / 4 < found["billed under the cap"] <= found["cap"]
    assert found["ended"]["stopped"] and found["taken over"]
    assert set(found["faults"]) == {"SIGKILL", "SIGSTOP", "restart"}


def refusal(folder, source, *options):
    (folder / "app.py").write_text(f"from tightrein import Agent\n{source}")
    ended = subprocess.run([sys.executable, "-m", "tightrein", "serve", "app.py", *options], capture_output=True)
    assert ended.returncode == 2
    return " ".join(ended.stderr.decode().split())


def test_a_service_that_cannot_start_says_why(folder):
    agent = "Agent('deepseek:deepseek-flash', {})".format
    assert "no named agent" in refusal(folder, f"a, b = {agent('')}, {agent('')}")
    assert "two agents or workflows named 'x'" in refusal(folder, "a = {0}\nb = {0}".format(agent("name='x'")))
    apart = "a, b = {}, {}".format(agent("name='a', journal='a.db'"), agent("name='b'"))
    assert "has one journal" in refusal(folder, apart)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in refusal(
            folder, f"a = {agent('')}", "--port", str(taken.getsockname()[1])
        )


def test_every_named_agent_of_a_file_is_served_and_no_other(start):
    source = """
from tightrein import Agent
unnamed, _private = Agent("deepseek:deepseek-flash"), Agent("deepseek:deepseek-flash", name="private")
desk = alias = Agent("deepseek:deepseek-flash", name="desk")
billing = Agent("deepseek:deepseek-flash", name="billing")
"""
    assert start("serve", source).said("Serving (.*) at http://127.0.0.1:")[1] == "desk, billing"
