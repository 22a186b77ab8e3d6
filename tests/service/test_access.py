import collections
import os
import re
import stat
import sys

import httpx2
import pytest
import schemathesis
from client import api, bearer
from fastapi.routing import iter_route_contexts
from hypothesis import given, settings, strategies as st
from in_process import data, said
from loopback import calls
from served import TOKEN

from tightrein import Agent, Cap, ConfigError, tool
from tightrein.service.access import admin_token
from tightrein.service.api import build

ANYONE, ROLES = "anyone", ("submit", "approve", "admin")
SUBMIT, APPROVE = ("submit", "admin"), ("approve", "admin")
EXAMPLES = int(os.environ.get("API_EXAMPLES", 20))  # for each operation
CHAT = {"model": "agent", "messages": [{"role": "user", "content": "Hello"}]}
# Who may use each route, and the body that it is tried with. A new route fails the test until it is here.
ROUTES = {
    "GET /": ANYONE,
    "GET /static/{name}": ANYONE,
    "GET /openapi.json": ANYONE,
    "GET /healthz": ANYONE,
    "GET /metrics": ROLES,
    "GET /agents": ROLES,
    "GET /runs": ROLES,
    "POST /runs": SUBMIT,
    "GET /runs/{id}": ROLES,
    "GET /runs/{id}/events": ROLES,
    "POST /runs/{id}/cancel": ROLES,
    "POST /runs/{id}/resume": SUBMIT,
    "POST /runs/{id}/decisions": APPROVE,
    "GET /pendings": APPROVE,
    "GET /v1/models": ROLES,
    "POST /v1/chat/completions": SUBMIT,
    "GET /console/me": ROLES,
    "GET /console/figures": APPROVE,
    "GET /console/runs/{id}": APPROVE,
    "GET /console/runs/{id}/step": APPROVE,
}
BODIES = {
    "POST /runs": {"agent": "agent", "input": "Hello"},
    "POST /runs/{id}/decisions": {"step": "1.1", "action": "approve"},
    "POST /v1/chat/completions": CHAT,
}


@tool(effect="write")
def refund(order: str) -> str:
    """Pay an order back."""
    return "paid"


@pytest.fixture
def agent(serve):
    def script(request):
        return calls("refund", order="THEIRS") if request["messages"][-1]["content"] == "THEIRS" else "Hi."

    return Agent(serve(script).model(), tools=[refund])


def ask(client, route, headers, id="t1", scope=None):
    method, path = route.split()
    body = BODIES.get(route) and BODIES[route] | ({"scope": scope} if route == "POST /runs" else {})
    params = {} if scope is None else {"scope": scope}
    return client.request(method, path.format(id=id, name="index.html"), params=params, json=body, headers=headers)


def test_every_route_is_listed_and_tried_with_no_token_and_each_role(agent, each_journal):
    agent.run("Hello", id="t1")
    with api(agent) as client:
        routes = iter_route_contexts(build(client.host).routes)
        assert {f"{method} {each.path}" for each in routes for method in each.methods - {"HEAD"}} == {*ROUTES}
        del client.headers["Authorization"]
        callers = {role: client.token(role) for role in ROLES}
        for route, allowed in ROUTES.items():
            for stranger in ({}, bearer(TOKEN[:-1]), {"Authorization": f"Basic {TOKEN}"}, {"Cookie": f"token={TOKEN}"}):
                assert ask(client, route, stranger).status_code == (200 if allowed == ANYONE else 401), route
            for role, headers in callers.items():
                # The run has ended, so these two are refused, but not for who asks.
                passed = {"POST /runs": 202, "POST /runs/{id}/resume": 409, "POST /runs/{id}/decisions": 404}
                wanted = passed.get(route, 200) if allowed == ANYONE or role in allowed else 403
                assert ask(client, route, headers).status_code == wanted, (route, role)
        assert client.get("/runs", params={"token": TOKEN, "access_token": TOKEN}).status_code == 401


def test_no_route_tells_a_scoped_token_anything_of_another_scope(agent, each_journal):
    makers = ("POST /runs", "POST /v1/chat/completions")  # whose runs would change the lists

    def answers():
        return {
            (route, role, scope): (response.status_code, response.text)
            for route in ROUTES
            for role, headers in callers.items()
            for scope in (None, "", "theirs")
            if not (route in makers and scope is None) and (response := ask(client, route, headers, scope=scope))
        }

    with api(agent) as client:
        callers = {role: client.token(role, f"own-{role}") for role in ROLES}
        before = answers()
        Cap(daily=7, scope="theirs").set()
        runs = [agent.run("THEIRS", id="t1", scope=scope, session="s") for scope in ("theirs", None)]
        assert answers() == before
        assert all(before[route, "admin", "theirs"][0] == 403 for route in ROUTES if "runs" in route)
        assert before["GET /metrics", "admin", None][0] == 403
        assert [agent.get("t1", scope=run.scope).pending[0].kind for run in runs] == ["approval"] * 2
        own = callers["admin"]
        assert ask(client, "POST /v1/chat/completions", own, scope="theirs").status_code == 403
        assert client.submit("t1", headers=own, session="s").json()["scope"] == "own-admin"
        assert client.get("/runs/t1/events", headers=own).text.startswith("id: 1\n")
        chat = ask(client, "POST /v1/chat/completions", own).json()["id"]
        assert agent.get(chat, scope="own-admin").text == "Hi."
        cursor = client.get("/runs?limit=3").json()["cursor"]
        assert client.get("/runs", params={"cursor": cursor}, headers=own).status_code == 422


def test_tokens_are_made_listed_and_revoked_and_only_their_digests_kept(agent, folder):
    secret = re.search(r"tr_\S+", said("token", "create", "lead", "--role", "approve", "--scope", "acme"))[0]
    assert [(each["name"], each["role"], each["scope"]) for each in data("token", "list")] == [
        ("lead", "approve", "acme")
    ]
    assert "lead" in (listed := said("token", "list")) and secret not in listed
    assert not any(secret.encode() in file.read_bytes() for file in (folder / ".tightrein").iterdir())
    for words in (["lead"], ["admin"], ["a\nb"], ["new", "--scope", ""]):
        with pytest.raises(ConfigError):
            said("token", "create", *words, "--role", "admin")
    with api(agent) as client:
        assert client.get("/pendings", headers=bearer(secret)).status_code == 200
        said("token", "revoke", "lead")
        assert client.get("/pendings", headers=bearer(secret)).status_code == 401


APP = "from tightrein import workflow\n@workflow\nasync def echo(text: str) -> str:\n    return text\n"


def test_the_first_start_makes_a_token_that_no_log_shows(start, folder):
    server = start("serve", APP, TIGHTREIN_TOKEN="")
    server.said(r"kept it in \S+token\.")
    token = (file := folder / ".tightrein" / "token").read_text().strip()
    assert httpx2.get(f"{server.url}/agents", headers=bearer(token), timeout=60).json()[0]["name"] == "echo"
    assert (stat.S_IMODE(file.stat().st_mode), file.with_name(".gitignore").read_text()) == (0o600, "*\n")
    assert token not in server.log.read_text()
    short = start("serve", TIGHTREIN_TOKEN="hunter2")
    assert short.wait(60) != 0
    assert "at least 16" in (log := short.log.read_text()) and "hunter2" not in log


def test_a_terminal_is_shown_the_link_once(monkeypatch, capsys, folder):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (token := admin_token("http://127.0.0.1:8000")) == admin_token("http://127.0.0.1:8000")
    assert capsys.readouterr().err.count(f"http://127.0.0.1:8000/#token={token}") == 1


@pytest.mark.filterwarnings("ignore:Do not use the `random` module")  # the server's thread does, for its jitter
def test_schemathesis_finds_no_server_error(agent, each_journal):
    """Most cases are given a real agent or run, so that they get past the 404."""
    agent.run("Hello", id="t1")
    statuses = collections.Counter()

    def attempt(case, real):
        if real and isinstance(case.body, dict):
            # A copy, since a strategy may keep the value that it gave.
            case.body = case.body | {name: "agent" for name in ("agent", "model") if name in case.body}
            for name in ("webhook", "budget", "id", "session", "scope")[: real * 2 - 1]:  # which are seldom valid
                case.body.pop(name, None)
        if "id" in (case.path_parameters or {}) and real:
            case.path_parameters, case.query = {"id": "t1"}, {}
        response = case.call(headers=bearer(TOKEN))
        statuses[response.status_code] += 1
        assert response.status_code < 500, response.text

    with api(agent) as client:
        for operation in schemathesis.openapi.from_url(f"{client.host.url}/openapi.json").get_all_operations():
            cases = st.one_of([operation.ok().as_strategy(mode) for mode in schemathesis.GenerationMode])
            settings(max_examples=EXAMPLES)(given(cases, st.integers(0, 3))(attempt))()
    assert {200, 202, 404, 422} <= {*statuses}
