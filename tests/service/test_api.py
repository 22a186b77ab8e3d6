import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pytest
from client import api, path
from loopback import Raw, calls, says
from prometheus_client.parser import text_string_to_metric_families
from served import TOKEN, until

from tightrein import Agent, Budget, Cap, Price, ask, sleep, step, tool, workflow


@dataclass
class Order:
    id: str
    amount: int


@workflow
async def double(order: Order) -> Order:
    """Doubles an order."""
    return Order(order.id, order.amount * 2)


@workflow
async def asks(question: str) -> int:
    return await ask(question, int)


@workflow
async def above(question: str) -> int:
    return await step(asks, question)


@workflow
async def sleeps(_: str) -> None:
    await sleep("1h")


def refunding(serve, paid, fails=0):
    @tool(effect="write")
    def refund(order: str) -> str:
        """Pay an order back."""
        paid.append(order)
        if len(paid) <= fails:
            raise OSError("cut off")
        return "paid"

    def script(request):
        return says("Refunded.") if request["messages"][-1]["role"] == "tool" else calls("refund", order="A1")

    return Agent(serve(script).model(), tools=[refund])


def test_a_task_is_stored_once_and_polled_to_its_answer(serve, each_journal):
    server = serve(lambda _: says("Hi.", usage=(1000, 500)))
    with api(Agent(server.model()), double) as client:
        for id in ("t1", "a/b/events", "100% 订单?#", "%2F"):
            assert [client.submit(id).status_code for _ in range(2)] == [202, 202]
            run = client.reach(id, "done")
            assert (run["id"], run["text"], run["cost"]["text"]) == (id, "Hi.", "$0.002")
        assert len(server.requests) == 4
        assert "has the input 'Hello'" in (conflict := client.submit("t1", "Bye")).text
        assert conflict.status_code == 409
        client.submit("..", {"id": "A1", "amount": 2}, "double")
        done = until(lambda: client.get("/runs/-", params={"id": ".."}).json()["output"])
        assert done == {"id": "A1", "amount": 4}
        assert "does not fit" in client.submit("t2", {"id": "A1"}, "double").json()["detail"]
        assert (client.submit("t2", agent="nobody").status_code, client.get("/runs/t2").status_code) == (404, 404)
        listed = client.get("/agents").json()[1]
        assert (listed["kind"], listed["input_schema"]["required"]) == ("workflow", ["id", "amount"])
        assert client.get("/docs").status_code == 404


def test_bad_bodies_get_a_4xx_that_names_the_cause(serve):
    with api(Agent(serve([]).model()), slots=0, max_body=300_000, max_queue=1) as client:
        for input, cause in [
            ("[" * 70 + "]" * 70, "nested"),
            ("[" * 100_000 + "]" * 100_000, "nested"),
            (r'"a\u0000"', "NUL"),
            (r'{"\ud800": 1}', "surrogate"),
            ("NaN", "NaN"),
            ("1e999", "64 bits"),
            ("9" * 5000, "64 bits"),
            ("{", "not JSON"),
            ('" "', "empty"),
            ('"a", "id": "\\n"', "printable"),
            ('"a", "sesion": "s"', "sesion"),
            ('"a", "budget": {"cost": "lots"}', "not an amount"),
            ('"a", "webhook": "https://example.com/"', "--webhook-host"),
        ]:
            response = client.post("/runs", content=f'{{"agent": "agent", "input": {input}}}')
            assert response.status_code in (400, 422)
            assert cause in response.json()["detail"]
        assert client.get("/runs?agent=%00").status_code == 422
        assert client.post("/runs", content=iter([b" " * 200_000] * 2)).status_code == 413
        for token, status in ((TOKEN, b"413"), ("wrong", b"401")):
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:  # the body is never sent
                head = f"POST /runs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: 9999999999"
                line.sendall(f"{head}\r\n\r\n".encode())
                assert line.recv(100).split()[1] == status
        assert client.get("/runs").json()["items"] == []
        first, second, again = client.submit("t1"), client.submit("t2"), client.submit("t1")
        assert (first.status_code, second.status_code, again.status_code) == (202, 429, 202)
        assert second.headers["Retry-After"]


def test_a_budget_can_be_lowered_but_not_raised(serve):
    server = serve(lambda _: "Hi.")
    dear = Agent(server.model(price=Price(1_000_000, 1_000_000)), name="dear")
    agents = dear, Agent(server.model(price=None), name="unpriced"), Agent(server.model(), budget=Budget(cost="¥7"))

    @workflow
    async def around(text: str) -> str:
        return await step(agents[1], text)

    with api(*agents, double, around) as client:
        client.submit("t0", agent="around", budget={"tokens": 9000})
        client.reach("t0", "done")
        for budget in ({"cost": 1}, {"cost": "¥7.01"}, {"steps": 21}, {"seconds": 601}):
            assert client.submit("no", budget=budget).status_code == 403
        for budget in ({"cost": 2}, {"tokens": 1_000_001}):
            assert client.submit("no", {"id": "A", "amount": 1}, "double", budget=budget).status_code == 403
        client.submit("t1", budget={"cost": "$0.0000001"})
        assert client.reach("t1", "stopped")["reason"] == "cost"
        client.submit("t2", agent="dear", budget={"tokens": 900_000})  # the default of $1 still holds
        assert client.reach("t2", "stopped")["reason"] == "cost"
        client.submit("t3", "word " * 250_000, "unpriced", budget={"tokens": 900})
        client.submit("t4", agent="unpriced", budget={"tokens": 9000})
        client.reach("t3", "stopped"), client.reach("t4", "done")
        client.submit("t5", {"id": "A", "amount": 1}, "double", budget={"cost": 0.5})
        client.reach("t5", "done")
        assert double.get("t5")._record.budget.tokens == 1_000_000


def test_the_first_decision_wins_and_none_lands_on_a_later_pending(serve, each_journal):
    agent = refunding(serve, paid := [], fails=2)
    assert agent.run("Refund A1", id="t1", session="s").status == "waiting"  # begun outside the service
    with api(agent) as client, ThreadPoolExecutor(4) as pool:
        assert client.submit("t2", session="s").status_code == 409
        assert client.decide("t1", "9.9", "approve").status_code == 404
        assert "is an approval" in client.decide("t1", "1.1", "retry").json()["detail"]
        lead = client.token("approve", name="lead")
        tried = pool.map(lambda _: client.decide("t1", "1.1", "approve", lead).status_code, range(4))
        assert sorted(tried) == [200, 409, 409, 409]
        until(lambda: paid and client.reach("t1", "waiting")["pending"])
        assert "already approved by lead" in client.decide("t1", "1.1", "reject").text
        assert client.decide("t1", "1.1", "retry").status_code == 200
        (pending,) = until(lambda: paid[1:] and client.reach("t1", "waiting")["pending"])
        assert (pending["kind"], pending["tries"]) == ("unknown", 2)
        assert client.decide("t1", "1.1", "retry").status_code == 409
        assert client.decide("t1", "1.1", "retry", tries=1).status_code == 409
        assert client.decide("t1", "1.1", "resolve", tries=2).status_code == 422
        assert client.decide("t1", "1.1", "resolve", tries=2, value="paid").status_code == 200
        assert client.reach("t1", "done")["calls"][0]["result"] == "paid"
    assert paid == ["A1", "A1"]


def test_the_inbox_has_childrens_questions_and_no_timers(each_journal, monkeypatch):
    monkeypatch.setattr("tightrein.service.inbox._BLOCK", 2)
    for number in range(5):
        sleeps.run("z", id=f"s{number}")
        above.run(f"How many {number}?", id=f"q{number}")
    with api(above, sleeps) as client:
        pages = [client.get("/pendings?limit=2").json()]
        while cursor := pages[-1]["cursor"]:
            pages.append(client.get("/pendings", params={"limit": 2, "cursor": cursor}).json())
        assert [[each["run"] for each in page["items"]] for page in pages] == [["q0", "q1"], ["q2", "q3"], ["q4"]]
        last = pages[-1]["items"][0]
        assert client.get("/pendings", params={"since": last["since"]}).json()["items"][-1] == last
        assert client.get("/pendings?since=2999-01-01T00:00:00").json()["items"] == []
        assert client.decide("q4", last["step"], "answer", value="many").status_code == 422
        assert client.decide(above.get("q4").children[0].id, "x", "answer", value=3).status_code == 409
        assert client.decide("q4", last["step"], "answer", value=3).status_code == 200
        assert client.reach("q4", "done")["output"] == 3
        assert client.decide("q4", last["step"], "answer", value=4).status_code == 409
        assert client.post("/runs/q0/cancel").json()["status"] == "cancelled"
        assert client.decide("q0", pages[0]["items"][0]["step"], "answer", value=3).status_code == 409


def test_the_inbox_reads_a_sleeping_run_once_and_sees_it_wake_to_ask(each_journal, monkeypatch):
    @workflow
    async def nags(_: str) -> None:
        await ask("First?", int)
        await sleep("1h")
        await ask("Second?", int)

    def asked(**params):
        return [each["run"] for each in client.get("/pendings", params=params).json()["items"]]

    nags.run("z", id="nag").pending[0].answer(1)
    nags.resume("nag"), sleeps.run("z"), asks.run("How many?", id="q", scope="acme")
    with api(double, slots=0) as client:
        assert (asked(), asked(scope="acme"), asked(scope="other")) == (["q"], ["q"], [])
        with monkeypatch.context() as patch:
            read, decode = [], client.host.store.decode
            patch.setattr(client.host.store, "decode", lambda bodies: read.extend(bodies) or decode(bodies))
            assert (asked(), len(read)) == (["q"], 4)  # the entries of that run alone
        due = nags.get("nag").pending[0].until.timestamp()
        monkeypatch.setattr("tightrein.flows.waits.time", type("Clock", (), {"time": lambda: due + 1}))
        nags.resume("nag")
        assert asked() == ["nag", "q"]


def test_a_failed_run_is_resumed(serve, each_journal):
    with api(Agent(serve([Raw(401, {"error": {"message": "no"}}), "Hi."]).model())) as client:
        client.submit("t1")
        assert client.reach("t1", "failed")["reason"] == "key"
        assert client.post("/runs/t1/resume").status_code == 202
        assert client.reach("t1", "done")["text"] == "Hi."
        assert client.post("/runs/t1/resume").status_code == 409


def test_the_list_agrees_with_each_run_and_pages_without_gaps(serve, each_journal):
    release = threading.Event()

    @tool(effect="read")
    def look() -> str:
        """Look."""
        return str(release.wait(60))

    server = serve(lambda request: calls("look") if request.get("tools") and len(request["messages"]) < 3 else "Hi.")
    child, slow = Agent(server.model(), name="child"), Agent(server.model(), name="slow", tools=[look])

    @workflow
    async def twice(text: str) -> str:
        return await step(child, text) + await step(child, text + "!")

    twice.run('é"\\\n' * 300, id="parent", scope="acme", session="s")
    child.run("Hi", id="stopped", budget=Budget(tokens=1))
    Agent(server.model(price=None)).run("Hi", id="unpriced")
    with api(slow) as client:
        client.submit("live", agent="slow")
        until(lambda: [call for call in client.get("/runs/live").json()["calls"] if call["status"] == "running"])
        items, params = [], {"limit": 3}
        while params.get("cursor", True):
            items += (page := client.get("/runs", params=params).json())["items"]
            params["cursor"] = page["cursor"]
        assert [each["id"] for each in items] == ["live", "unpriced", "stopped", "parent"]
        for item in items:
            whole = client.get(path(item["id"]), params={"scope": item["scope"] or ""}).json()
            assert item == {name: whole[name] for name in item} | {"input": whole["input"][:200]}
        assert (items[0]["cost"]["amount"] > 0, items[1]["cost"], items[2]["reason"]) == (True, None, "tokens")
        for query, ids in {
            "status=stopped&status=running": ["live", "stopped"],
            "agent=child": ["stopped"],
            "scope=acme": ["parent"],
            "scope=&status=done": ["unpriced"],
            "session=s": ["parent"],
        }.items():
            assert [each["id"] for each in client.get(f"/runs?{query}").json()["items"]] == ids
        assert client.get("/runs?cursor=é").status_code == 422
        release.set()


def test_metrics_count_the_queue_outcomes_spend_and_caps(serve, each_journal):
    agent = Agent(serve(lambda _: says("Hi.", usage=(1000, 500))).model())
    Cap(daily="$5").set(), Cap(daily=1, scope="acme").set(), Cap(daily=2, each_scope=True).set()

    def scrape():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(s.name[10:], *map(s.labels.get, sorted(s.labels))): s.value for f in families for s in f.samples}

    with api(agent, asks, slots=0) as client:
        assert scrape()["queue_depth", "agent"] == 0
        client.submit("queued", scope="acme"), asks.run("How many?")
        for count in (1, 2, 3):
            agent.run("Hello", scope="acme")
            figures = scrape()
            assert figures["runs_ended_total", "agent", "done"] == count
            assert figures["spend_total", "agent", "USD"] == pytest.approx(0.002 * count)
        assert (figures["queue_depth", "agent"], figures["waiting_runs", "asks"], figures["live_runs",]) == (1, 1, 0)
        assert (figures["cap_limit", "", "USD", "daily"], figures["cap_spent", "", "USD", "daily"]) == (5, 0.006)
        assert "acme" not in json.dumps([*figures])


def test_a_lost_journal_and_a_drain_are_503s_that_name_no_path(serve, folder):
    with api(Agent(serve([]).model()), slots=0) as client:
        assert client.get("/healthz", headers={"Authorization": ""}).json() == {"status": "ok"}
        client.host.draining = True
        assert client.get("/healthz").status_code == 503
        client.host.draining = False
        (folder / ".tightrein").rename(folder / "elsewhere")
        for response in (client.submit("t1"), client.get("/healthz")):
            assert (response.status_code, str(folder) in response.text) == (503, False)


def test_health_follows_the_database(postgres, cluster, monkeypatch):
    with api(double, slots=0) as client:
        until(lambda: client.get("/healthz").status_code == 200)
        monkeypatch.setattr("tightrein.service.metrics._PROBE_SECONDS", 0.2)
        cluster.stop()
        assert client.get("/healthz").json() == {"detail": "The journal cannot be reached."}
        cluster.start()
        until(lambda: client.get("/healthz").status_code == 200)


@pytest.mark.parametrize("depth", [90, 400])
def test_a_models_deeply_nested_arguments_break_neither_the_run_nor_the_inbox(serve, depth):
    @tool(effect="write")
    def save(data: Any) -> None:
        """Save."""

    agent = Agent(serve([says(None, ("save", f'{{"data": {"[" * depth}{"]" * depth}}}')), "No."]).model(), tools=[save])
    agent.run("Save it", id="t1")
    with api(agent) as client:
        assert [client.get(each).status_code for each in ("/runs/t1", "/pendings")] == [200, 200]
