"""What only a journal on PostgreSQL meets: a server that restarts, cut connections, locks, URLs, and `copy`."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from in_process import said
from loopback import calls
from postgres import PASSWORD, in_journal, sql
from terminal import cli

from tightrein import Agent, ConfigError, JournalError, Memory, tool
from tightrein.journal.database import close_all
from tightrein.journal.entries import Started
from tightrein.journal.schema import NAMES
from tightrein.journal.store import Store, open_store

BUMP = "UPDATE cache_size SET at_most = at_most + 1"


def shipping(request):
    return "Done." if request["messages"][-1]["role"] == "tool" else calls("ship")


def until_one_waits():
    for _ in range(1000):
        if in_journal("SELECT 1 FROM pg_locks WHERE NOT granted"):
            return
        time.sleep(0.01)
    raise TimeoutError("No transaction waited.")


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_run_goes_on_through_a_restart_and_writes_once(serve, postgres, cluster, mode):
    shipped, start = [], threading.Timer(0.5, cluster.start)

    @tool(effect="write", approve=False)
    def ship():
        shipped.append(cluster.stop(mode))
        start.start()

    agent = Agent(serve(shipping).model(), tools=[ship])
    assert agent.run("Go.", id="r").output == "Done."
    start.join()
    assert (len(shipped), len(agent.resume("r").steps)) == (1, 2)


@pytest.mark.parametrize("arrives", [True, False], ids=["the answer is lost", "the commit is lost"])
def test_a_commit_that_is_cut_off_takes_place_once(postgres, cluster, arrives):
    cuts, tries = [], []

    def relay(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if b"INSERT INTO receipts" in data and not cuts:
                    cuts.append(source.shutdown(socket.SHUT_RDWR))
                    target.sendall(data * arrives)
                    return
                target.sendall(data)

    def accept():
        for _ in range(2):
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", cluster.port))
            for pair in (ends, ends[::-1]):
                sockets.enter_context(pair[0])
                threading.Thread(target=relay, args=pair, daemon=True).start()

    with contextlib.ExitStack() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        database = open_store(postgres.replace(f":{cluster.port}/", f":{listener.getsockname()[1]}/")).database
        assert database.write(lambda db: tries.append(1) or db.execute(BUMP).rowcount) == 1
        close_all()
    assert (len(cuts), len(tries), in_journal("SELECT at_most FROM cache_size")) == (1, 2 - arrives, [(1,)])


def test_a_process_frozen_in_a_transaction_holds_nobody_up_and_does_it_again_once_thawed(postgres):
    program = f"""
import os, signal
from tightrein.journal.store import open_store
stops = [signal.SIGCONT, signal.SIGSTOP]
open_store().database.write(lambda db: (db.execute({BUMP!r}), os.kill(os.getpid(), stops.pop())))"""
    with subprocess.Popen([sys.executable, "-c", program]) as child:
        os.waitpid(child.pid, os.WUNTRACED)
        try:
            open_store().database.write(lambda db: db.execute(BUMP))
        finally:
            child.send_signal(signal.SIGCONT)
    assert (child.returncode, in_journal("SELECT at_most FROM cache_size")) == (0, [(2,)])


@pytest.mark.parametrize("kind", ["names", "rows"])
def test_writers_that_lock_in_opposite_orders_both_commit_once(postgres, kind):
    open_store().database.write(lambda db: db.execute("INSERT INTO openings VALUES ('a', ''), ('b', '')"))
    meet = threading.Barrier(2)

    def write(order):
        once = [meet]

        def work(db):
            for name in order:
                db.lock(name) if kind == "names" else None
                db.execute("UPDATE openings SET body = body || 'x' WHERE digest = ?", [name])
                while once:
                    once.pop().wait(20)

        with contextlib.closing(Store(postgres).database) as database:
            database.write(work)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, ["ab", "ba"]))
    assert in_journal("SELECT body FROM openings") == [("xx",), ("xx",)]


@pytest.mark.parametrize("who", ["root", "child"])
def test_a_takeover_waits_for_an_intent_that_is_being_committed_and_refuses_the_next(postgres, who):
    old, new, started = open_store(), Store(postgres), Started("Go.", "salt", False, "", None, (), "")
    root, above = old.database.write(lambda db: old.create(db, "", "root", "a", None, started, None))
    _, below = old.database.write(lambda db: old.create(db, "", "child", "a", None, started, root.key))
    lease = above if who == "root" else below

    def take(db):
        while not (taken := new.take(db, new.at(db, root.key))):
            pass  # a renewal came in between
        return new.tree(db, taken[0])

    async def intend(body, meanwhile=None):
        old.commits.append(lease, body, intent=True)
        return await old.commits.submit(meanwhile)

    with ThreadPoolExecutor() as pool:
        taking, _ = asyncio.run(intend("first", lambda _: (pool.submit(new.database.write, take), until_one_waits())))
    assert "first" in {each.id: bodies for each, bodies in taking.result()}[who]
    asyncio.run(intend("late"))
    assert lease.lost and in_journal("SELECT 1 FROM entries WHERE body = 'late'") == []
    new.database.close()


def test_text_in_a_statement_is_not_taken_for_a_parameter(postgres):
    statement = "SELECT '? :a 100%', :a + 1, :b IS NULL, '7'::int, sum(:a) WHERE 'x' LIKE '%'"
    values = {"a": 2**40, "b": None, "unused": object()}
    found = open_store().database.read(lambda db: db.execute(statement, values).fetchone())
    assert repr(found) == repr(("? :a 100%", 2**40 + 1, True, 7, 2**40))


@pytest.mark.parametrize(
    ("options", "statement", "message"),
    [
        ("TEMPLATE template0 ENCODING 'LATIN1'", "SELECT 1", "encoding LATIN1"),
        ("", "CREATE TABLE runs (miles int)", "another program's table 'runs'"),
        ("", "CREATE TABLE tightrein AS SELECT 99 AS format, 'x' AS identity", "Upgrade tightrein"),
    ],
)
def test_a_database_that_cannot_be_trusted_is_refused_and_left_as_it_is(serve, cluster, options, statement, message):
    sql(url := cluster.new_database(options), statement)
    with pytest.raises(JournalError, match=message):
        Agent(serve([]).model(), journal=url).run("Hi.")
    assert sql(url, "SELECT to_regclass('entries')") == [(None,)]


def test_looking_makes_no_tables_and_a_journal_made_anew_is_not_taken_for_the_old_one(postgres):
    assert "No such runs" in said("runs") and in_journal("SELECT to_regclass('runs')") == [(None,)]
    (database := open_store().database).write(lambda db: db.execute(BUMP))
    close_all()
    in_journal("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with pytest.raises(JournalError, match="deleted or replaced"):
        database.write(lambda db: db.execute(BUMP))
    assert open_store().database.write(lambda db: db.execute(BUMP).rowcount) == 1


def test_no_password_is_shown(serve, postgres, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.delenv("TIGHTREIN_DB")
    agent = Agent(serve(shipping).model(), tools=[tool(lambda: 1, name="ship", effect="write")], journal=postgres)
    agent.run("Go.", id="r")
    shown = [repr(agent), caplog.text, hint := cli("approve", "r", "--db", postgres).stderr]
    assert "--db=postgresql://tightrein@127.0.0.1" in hint and "Created the journal postgresql://" in caplog.text
    for url, message in [
        (postgres.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (postgres.replace(f":{PASSWORD}", "") + f"x?password={PASSWORD}", "does not exist"),
        *((postgres.replace(PASSWORD, f"a{mark}{PASSWORD}"), "percent-encode") for mark in "@/%"),
        (Path(postgres), "not a Path"),
    ]:
        with pytest.raises((JournalError, ConfigError), match=message) as error:
            Agent(agent.model, journal=url).run("Hi.")
        shown.append(str(error.value))
    assert PASSWORD not in str(shown)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tightrein.journal.postgres", None)
    with pytest.raises(ConfigError, match=r"\.\[postgres\]"):
        open_store("postgresql:///journal")


def test_copy_takes_every_table_or_none_and_waiting_runs_go_on(serve, postgres, monkeypatch):
    monkeypatch.delenv("TIGHTREIN_DB")
    old, refusals = ".tightrein/runs.db", []

    def ship():
        refusals.append(cli("copy", old, postgres).stderr)

    agent = Agent(serve(shipping).model(), tools=[tool(ship, effect="write")])
    for id in ("done", "parked"):
        agent.run("包裹\t\\N\0", id=id).pending[0].approve()
    agent.resume("done")
    assert "'done' is at work" in refusals[0]
    Memory().add("tone", "Terse.", scope="s")
    in_journal("INSERT INTO images VALUES ('d', x'00ff5c')")
    in_journal("UPDATE cache_size SET at_most = 'broken'")
    with pytest.raises(JournalError, match="broken"):
        said("copy", old, postgres)
    assert sql(postgres, "SELECT count(*) FROM runs") == [(0,)]
    in_journal("UPDATE cache_size SET at_most = 5")
    assert "runs 2," in said("copy", old, postgres)
    for name in NAMES:
        assert {*sql(postgres, f"SELECT * FROM {name}")} == {*in_journal(f"SELECT * FROM {name}")}
    with pytest.raises(JournalError, match="already has runs"):
        said("copy", old, postgres)
    with pytest.raises(ConfigError, match="and then a postgresql"):
        said("copy", postgres, old)
    monkeypatch.setenv("TIGHTREIN_DB", postgres)
    assert (agent.resume("parked").output, agent.run("Go.").status, len(refusals)) == ("Done.", "waiting", 2)
