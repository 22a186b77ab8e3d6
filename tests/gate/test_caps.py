"""Spend never passes a standing cap, across runs and processes, and a cap blocks nothing that it can afford."""

import asyncio
import json
import logging
import random
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import pytest
from loopback import Raw, calls, says
from terminal import cli

from tightrein import Agent, Budget, Cap, ConfigError, Money, Price, RunFailed, tool, workflow
from tightrein.gate.caps import standing, take_alerts
from tightrein.insight.prune import prune
from tightrein.insight.why import why
from tightrein.journal.store import open_store
from tightrein.testing import replay

CENT = Price(0, 100)  # for a reply of 100 tokens; 10,000 tokens cost a dollar
WORKER = """
import asyncio, sys
from tightrein import Agent, Model, Price, tool

@tool(effect="read")
def page(n: int):
    "A page."
    return n

async def main(url, runs, most):
    model = Model("m", base_url=url, price=Price(0, 100), window=10**6, max_tokens=int(most))
    agent = Agent(model, name="worker", tools=[page] * (most != "10000"))
    print(*[run.reason or run.status for run in await asyncio.gather(*(agent.arun("Go.") for _ in range(int(runs))))])

asyncio.run(main(*sys.argv[1:]))
"""


@tool(effect="read")
def page(n: int):
    """One page of the catalogue."""
    return n


def cent(request=None):
    return says("Done.", usage=(1, 100))


def endless(request):
    return says(None, ("page", {"n": len(request["messages"])}), usage=(1, 100)) if "tools" in request else cent()


def agent_on(server, name="clerk", most=100, **options):
    return Agent(server.model(price=CENT, max_tokens=most, retries=0), name=name, **options)


def balances(**options):
    found = open_store().database.read(lambda db: standing(db, **options))
    return {each.name: (each.spent, each.held) for each in found}


def alerts():
    return open_store().database.write(take_alerts)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start():
    """Starts a process that makes some runs at once."""
    Path("worker.py").write_text(WORKER)
    processes = []

    def start(server, runs, most):
        words = [sys.executable, "worker.py", server.url, str(runs), str(most)]
        processes.append(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def slow(serve):
    """A server that holds back its first reply until `go` is set."""
    go = threading.Event()
    server = serve(lambda request: (request is server.requests[0] and go.wait(60), endless(request))[1])
    server.go = go
    yield server
    go.set()


def test_holds_in_other_processes_are_waited_for_and_block_nothing_affordable(each_journal, serve, start):
    """Twenty runs each reserve $1 of a shared $5, and each costs a cent."""
    Cap(daily=5).set()
    go, highest = threading.Event(), []
    server = serve(lambda _: (go.wait(60), highest.append(len(server.requests) - len(server.billed)), cent())[2])
    workers = [start(server, 10, 10_000) for _ in range(2)]
    until(lambda: len(server.requests) == 5)
    until(lambda: open_store().database.read(lambda db: db.execute("SELECT count(*) FROM runs").fetchone()) == (20,))
    assert balances() == {"the journal": (0, 5)}
    go.set()
    assert [word for worker in workers for word in worker.communicate()[0].split()] == ["done"] * 20
    assert balances() == {"the journal": ("$0.20", 0)}
    assert max(highest) == 5
    assert {request["max_tokens"] for request in server.requests} == {10_000}
    assert alerts() == []


def test_a_fleet_stays_under_its_cap_while_workers_are_killed(each_journal, serve, start):
    Cap(daily=2).set()
    dice, bill = random.Random(7), []

    def provider(request):
        bill.append(output := dice.randint(request["max_tokens"] // 2, request["max_tokens"]))
        if request["max_tokens"] == 301:  # the victim's, which dies with its calls in flight
            until(lambda: len(bill) > 30)
            victim.kill()
        return says(None, ("page", {"n": len(bill)}), usage=(1, output))

    server = serve(provider)
    victim = start(server, 6, 301)
    until(lambda: len(bill) == 6)
    workers = [start(server, 6, 300) for _ in range(2)]
    assert victim.wait() == -signal.SIGKILL
    assert "cap" in " ".join(worker.communicate()[0] for worker in workers)
    [(spent, held)] = balances().values()
    assert Money("$1.89") < Money("$0.0001") * sum(bill) < spent + held <= 2
    assert sorted("stopped a run" in text for text in alerts()) == [False, True]


def test_a_dead_owners_hold_counts_as_spent_and_is_not_waited_for(each_journal, slow, start):
    Cap(daily="$1.50").set()
    worker = start(slow, 1, 10_000)
    until(lambda: slow.requests)
    worker.kill(), worker.wait()
    assert agent_on(slow, most=10_000).run("Go.").status == "done"
    assert slow.requests[-1]["max_tokens"] == 5_000


@pytest.mark.parametrize("seed", range(4))
def test_no_cap_is_passed_by_a_greedy_provider_and_every_balance_is_its_bill(each_journal, serve, seed):
    dice, bills, yuan = random.Random(seed), [], Fraction("7.25")
    limits = {(): 120, ("a",): 30, ("b",): 30, ("c",): 50, ("boss",): 60}
    limits = {key: Fraction(dice.randint(most // 2, most), 1000) for key, most in limits.items()}
    limits["b",] = limits["a",]
    Cap(daily=float(limits[()])).set()
    Cap(monthly=f"¥{float(limits['a',] * yuan)}", each_scope=True).set()
    Cap(daily=float(limits["c",]), scope="c").set()
    Cap(daily=float(limits["boss",]), agent="boss").set()

    def provider(request):
        if dice.random() < 0.1:
            return Raw(400, {"error": {"message": "No."}})
        task = next(each["content"] for each in request["messages"] if each["role"] == "user")
        input, output = len(json.dumps(request["messages"])) // 2, request["max_tokens"]
        bills.append((task.split(), Fraction(input + 7 * output, 10**6) / (yuan if request["model"] == "cn" else 1)))
        return says(None, ("page", {"n": len(bills)}), usage=(input, output))

    server = serve(provider)
    prices = {"us": Price(1, 7), "cn": Price("¥1", "¥7")}
    us, cn = (Agent(server.model(n, price=p, max_tokens=600), name=n, tools=[page]) for n, p in prices.items())

    @workflow
    async def boss(task: str):
        await asyncio.gather(us.arun(task), cn.arun(task), return_exceptions=True)

    async def all_at_once():
        tasks = [(dice.choice([us, cn, boss]), dice.choice("abc")) for _ in range(12)]
        runs = [each.arun(f"{scope} {each.name}", scope=scope, budget=Budget(steps=999)) for each, scope in tasks]
        return await asyncio.gather(*runs, return_exceptions=True)

    assert {run.reason for run in asyncio.run(all_at_once())} - {"provider", None} == {"cap"}
    for each in open_store().database.read(standing):
        if each.name != "each scope":
            key = tuple(filter(None, [each.agent, each.scope]))
            bill = sum(cost for words, cost in bills if {*key} <= {*words})
            assert bill <= limits[key]
            assert abs(Fraction(each.spent.to("USD").amount) - bill) < Fraction(2, 10**18)
            assert each.held == 0


def test_a_stopped_run_names_its_cap_and_resumes_once_that_is_raised(each_journal, serve, caplog):
    server = serve(lambda request: endless(request) if len(server.requests) < 7 else cent())
    agent = agent_on(server, tools=[page])
    Cap(monthly="$0.05", agent="clerk", zone="Asia/Shanghai").set()
    run = agent.run("Go.")
    assert (run.status, run.reason, run.cost, len(server.requests)) == ("stopped", "cap", "$0.05", 5)
    assert run.text.startswith("The monthly cap of $0.05 on agent 'clerk' is reached. It resets at ")
    assert "-01 00:00 Asia/Shanghai. Done so far:\n- page(" in run.text
    [finding] = why(run)
    assert (finding.kind, finding.ended) == ("cap", True)
    assert run.text.startswith(finding.what)
    assert agent.resume(run.id).reason == agent.run("Again.").reason == "cap"
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert alerts() == logged
    assert "has reached its 80% mark, with $0.04 spent" in logged[0]
    assert "has stopped a run, with $0.05 spent" in logged[1]
    assert (len(logged), alerts()) == (2, [])
    Cap(monthly=1, agent="clerk", zone="Asia/Shanghai").set()
    assert agent.resume(run.id).cost == "$0.07"


def test_an_answer_that_the_cap_cuts_short_is_kept(serve):
    server = serve([says("The first half", finish="length", usage=(1, 70))])
    Cap(daily="$0.007").set()
    run = agent_on(server).run("Go.")
    assert (run.reason, server.requests[0]["max_tokens"]) == ("cap", 70)
    assert run.text.startswith("The first half\n\nThe daily cap of $0.007 on the journal is reached.")


def test_no_wrap_up_passes_a_cap(serve):
    server = serve(endless)
    Cap(daily="$0.02").set()
    run = agent_on(server, tools=[page], budget=Budget(steps=3)).run("Go.")
    assert (run.reason, len(server.requests)) == ("steps", 2)


def test_a_childs_cap_stops_its_parent_and_a_resume_takes_the_child_up_again(serve):
    clerk = agent_on(serve(cent))
    lead = Agent(serve([calls("clerk", input="Look."), "All done."]).model(), name="lead", tools=[clerk])
    Cap(daily=0, agent="clerk").set()
    run = lead.run("Go.")
    assert (run.reason, run.children[0].reason) == ("cap", "cap")
    assert "on agent 'clerk'" in run.text
    assert [(each.kind, each.run) for each in why(run)] == [("cap", run.id)]
    assert Cap(agent="clerk").remove()
    run = lead.resume(run.id)
    assert (run.text, run.children[0].status) == ("All done.", "done")


@pytest.mark.parametrize("how", ["refused", "cut", "wrap-up", "child", "in a tool"])
def test_a_run_that_met_a_cap_replays_and_so_does_its_resume(serve, how):
    server = serve(lambda request: says("Half", finish="length", usage=(1, 90)) if how == "cut" else endless(request))
    agent = clerk = agent_on(server, tools=[page], budget=Budget(steps=3 if how == "wrap-up" else 5))

    @tool(effect="read")
    async def look(input: str):
        """Asks the clerk."""
        return (await clerk.arun(input)).text

    if how in ("child", "in a tool"):
        inner = clerk if how == "child" else look
        agent = Agent(serve([calls(inner.name, input="Look."), "All done."]).model(price=Price(0, 0)), tools=[inner])
    Cap(daily="$0.009" if how == "cut" else "$0.02").set()
    run = agent.run("Go.")
    assert run.reason == ("steps" if how == "wrap-up" else "cap")
    assert ((again := replay(agent, run.id)).diff, again.run.text[:84]) == ("", run.text[:84])
    Cap(daily=1).set()
    text = agent.resume(run.id).text
    assert ((again := replay(agent, run.id)).diff, again.run.text[:84]) == ("", text[:84])


def test_a_turn_that_a_cap_refused_is_not_sent_with_later_ones(serve):
    agent = agent_on(server := serve(cent))
    Cap(daily=0).set()
    assert agent.run("Refused.", session="s").reason == "cap"
    Cap().remove()
    agent.run("Go.", session="s")
    assert "Refused." not in json.dumps(server.requests)


def test_relatives_that_reserve_together_still_keep_to_their_own_budget(serve):
    clerk = agent_on(server := serve(cent))

    @workflow(budget=Budget("$0.03"))
    async def many(task: str):
        await asyncio.gather(*(clerk.arun(f"{task} {n}") for n in range(8)))

    Cap(daily=1).set()
    assert (many.run("Go").reason, len(server.requests)) == ("cost", 3)
    assert balances() == {"the journal": ("$0.03", 0)}


def test_days_turn_in_the_caps_zone_and_a_call_counts_where_it_was_reserved(serve, monkeypatch):
    real, midnight = time.time, datetime.fromisoformat("2031-12-31T16:00+00:00").timestamp()
    shift = [midnight - 3600 - real()]
    monkeypatch.setattr(time, "time", lambda: real() + shift[0])
    server = serve(lambda _: (len(server.requests) == 2 and shift.insert(0, shift[0] + 7200), cent())[1])
    agent = Agent(server.model(price=CENT, max_tokens=100), budget=Budget(seconds=10**6))
    Cap(daily="$0.01", zone="Asia/Shanghai").set()
    assert agent.run("One.").status == "done"
    assert "resets at 2032-01-01 00:00 Asia/Shanghai" in agent.run("Two.", id="late").text
    Cap(daily="$0.02", zone="Asia/Shanghai").set()
    assert agent.run("Across midnight.").status == "done"
    assert balances() == {"the journal": (0, 0)}
    Cap(daily="$0.01", zone="Asia/Shanghai").set()
    assert agent.resume("late").status == "done"


def test_a_new_cap_counts_earlier_spend_and_pruning_gives_none_back(each_journal, serve, monkeypatch):
    monkeypatch.setattr("tightrein.journal.spending._PAGE", 3)
    clerk = agent_on(serve(cent))

    @workflow
    async def lead(task: str):
        return (await clerk.arun(task)).text

    lead.run("Go.", scope="a"), clerk.run("Go.", scope="a"), clerk.run("Go.", scope="b")
    Cap(daily="$0.02", each_scope=True).set()
    Cap(daily=1, agent="lead").set()
    assert prune(open_store(), time.time() + 1, scope=None, resumable=True, dry_run=False)["runs"] == 4
    Cap(daily="$0.01", scope="b").set()
    spent = {name: spent for name, (spent, _) in balances().items()}
    assert spent == {"agent 'lead'": "$0.01", "each scope": 0, "scope 'a'": "$0.02", "scope 'b'": "$0.01"}
    assert [clerk.run("Go.", scope=scope).reason for scope in ("a", "b", "c", None)] == ["cap", "cap", None, None]
    assert [*balances(most=1)] == ["agent 'lead'", "each scope", "scope 'a'"]


def test_a_run_that_is_going_is_bound_by_a_first_cap_from_another_process(each_journal, serve):
    def reply(request):
        if len(server.requests) == 1:
            subprocess.run([sys.executable, "-m", "tightrein", "cap", "--daily", "0.05"], check=True)
            until(lambda: open_store().leases.capped)
        return endless(request)

    run = agent_on(server := serve(reply), tools=[page]).run("Go.")
    assert (run.reason, run.cost, balances()) == ("cap", "$0.05", {"the journal": ("$0.05", 0)})


def test_a_run_in_another_process_that_has_not_seen_the_first_cap_is_counted(each_journal, slow, start):
    Path("worker.py").write_text(f"from tightrein.journal import leases\nleases._WATCH_SECONDS = 60\n{WORKER}")
    worker = start(slow, 1, 100)
    until(lambda: slow.requests)
    Cap(daily="$0.05").set()
    slow.go.set()
    assert worker.communicate()[0].split() == ["steps"]
    assert balances() == {"the journal": ("$0.20", 0)}
    assert agent_on(slow).run("Go.").reason == "cap"
    assert balances() == {"the journal": ("$0.20", 0)}


@pytest.mark.parametrize("had_one", [False, True])
def test_a_cap_set_during_a_call_counts_it_once_and_binds_the_next(each_journal, serve, had_one):
    server = serve(lambda request: (len(server.requests) == 2 and Cap(daily="$0.10").set(), endless(request))[1])
    if had_one:
        Cap(daily=9, scope="other").set()
    run = agent_on(server, most=300, tools=[page]).run("Go.")
    assert (run.reason, run.cost, balances()["the journal"]) == ("cap", "$0.10", ("$0.10", 0))


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
def test_no_hold_outlives_a_run_that_is_ended_in_its_call_or_its_wait(each_journal, slow, how):
    Cap(daily="$0.015").set()
    agent = agent_on(slow)

    async def main():
        tasks = {"flying": asyncio.create_task(agent.arun("Go.", id="flying"))}
        await asyncio.to_thread(until, lambda: slow.requests)
        tasks["waiting"] = asyncio.create_task(agent.arun("Go.", id="waiting"))
        await asyncio.sleep(0.2)
        for id, task in reversed(tasks.items()):
            await agent.acancel(id) if how == "cancel" else task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert (len(slow.requests), balances()) == (1, {"the journal": ("$0.01", 0)})
    assert open_store().database.read(lambda db: db.execute("SELECT * FROM holds").fetchall()) == []


def test_waiting_for_a_hold_is_off_the_clock(slow):
    Cap(daily="$0.04").set()
    agent = agent_on(slow, most=300)

    async def main():
        first = asyncio.create_task(agent.arun("Go."))
        await asyncio.to_thread(until, lambda: slow.requests)
        asyncio.get_running_loop().call_later(1.2, slow.go.set)
        return await asyncio.gather(first, agent.arun("Go.", budget=Budget(seconds=1)))

    assert [run.status for run in asyncio.run(main())] == ["done", "done"]


def test_a_commit_that_arrives_twice_charges_once(serve, monkeypatch):
    from tightrein.gate import holds

    once = holds._round
    monkeypatch.setattr(holds, "_round", lambda *given: once(*given) + once(*given))
    Cap(daily="$0.05").set()
    assert agent_on(serve(endless), most=200, tools=[page]).run("Go.").cost == "$0.05"
    assert balances() == {"the journal": ("$0.05", 0)}


def test_an_unknown_price_is_an_error_only_under_a_cap_and_a_free_model_is_never_stopped(serve):
    server = serve(cent)
    Cap(daily=0, scope="a").set()
    unpriced = Agent(server.model(price=None))
    with pytest.raises(RunFailed, match=r"the cap on scope 'a' cannot hold.*price="):
        unpriced.run("Go.", scope="a")
    assert server.requests == []
    assert unpriced.run("Go.", scope="b").status == "done"
    assert Agent(server.model(price=Price(0, 0))).run("Go.", scope="a").status == "done"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"daily": None}, "needs an amount"),
        ({"daily": -1}, "negative"),
        ({"monthly": "lots"}, "not an amount"),
        ({"zone": "Mars/Olympus"}, "time zone"),
        ({"zone": 8}, "time zone"),
        ({"alert": 80}, "such as 0.8"),
        ({"scope": ""}, "printable"),
        ({"agent": "a\0"}, "printable"),
        ({"scope": "a", "each_scope": True}, "not both"),
    ],
)
def test_a_mistake_is_named(given, said):
    with pytest.raises(ConfigError, match=said):
        Cap(**{"daily": 1} | given).set()


def test_the_command_sets_lists_and_removes_and_a_stopped_run_points_to_it(serve):
    model = f"Model('m', base_url={serve(cent).url!r}, price=Price(0, 100), max_tokens=100)"
    Path("app.py").write_text(f"from tightrein import Agent, Model, Price\nagent = Agent({model})")
    Cap(daily=5, monthly=9, zone="Asia/Tokyo").set()
    agent_on(serve(cent)).run("Go.")
    daily, monthly = json.loads(cli("cap", "--daily", "0.012", "--json").stdout)
    assert [daily[name] for name in ("limit", "spent", "held", "left")] == [0.012, 0.01, 0, 0.002]
    assert (monthly["limit"], monthly["resets"][-18:]) == (9, "-01T00:00:00+09:00")
    stopped = cli("run", "app.py", "Go.")
    assert stopped.returncode == 4
    assert "once the cap has reset or is raised" in (said := stopped.stdout + stopped.stderr)
    assert "--budget" not in said
    assert "$0.002" in cli("cap").stdout
    assert "No caps" in cli("cap", "--remove").stdout + cli("cap").stderr
    assert not Cap().remove()
