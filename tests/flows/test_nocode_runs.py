"""Running what a YAML file defines, against a loopback model, a loopback service and a real MCP server."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from loopback import Raw, calls

from tightrein import Agent, ConfigError, Memory, Money, RunFailed, load_yaml
from tightrein.flows.nocode.http import http_tool
from tightrein.testing import ScriptedModel, call

TESTS = Path(__file__).resolve().parents[1]
EXAMPLES = re.findall(r"```yaml\n(.*?)```", (TESTS.parent / "docs/yaml.md").read_text("utf-8"), re.DOTALL)
SECRET = "plum/orchard+7"
CUT, HANG = "cut", "hang"


@pytest.fixture
def service(monkeypatch):
    """Starts a server that gives its answers in order, and then the last one again."""
    monkeypatch.setenv("SHOP", SECRET)
    servers, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body, server = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(), self.server
            server.got.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
            reply = server.answers[min(len(server.got), len(server.answers)) - 1]
            if reply == HANG:
                over.wait()
            elif reply != CUT:
                reply = reply(server.got[-1]) if callable(reply) else reply
                data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
                self.send_response(reply.status)
                for name, value in ({"Content-Length": len(data)} | reply.headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    def start(*answers):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.answers, server.got = answers or [Raw(200, b"ok")], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    over.set()
    for server in servers:
        server.shutdown()
        server.server_close()


def model(server, name="m"):
    return f"{{name: {name}, base_url: '{server.url}', window: 1000000, price: {{input: 1, output: 2}}}}"


def write(text, server):
    Path("app.yaml").write_text(f"model: {model(server)}\n{textwrap.dedent(text)}", encoding="utf-8")
    return "app.yaml"


@pytest.fixture
def use(serve):
    """Has a model call the tool, which is given as the inside of a flow mapping."""

    def run(tool, /, **arguments):
        server = serve([calls("t", **arguments), "Done."])
        app = load_yaml(write(f"agents: {{a: {{tools: [t]}}}}\ntools: {{t: {{{tool}}}}}", server))["app"]
        done = app.run("Go.")
        return SimpleNamespace(run=done, call=done.steps[0].calls[0], model=server, app=app)

    return run


def tightrein(*arguments):
    done = subprocess.run([sys.executable, "-m", "tightrein", *arguments], capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def recorded():
    return b"".join(path.read_bytes() for path in Path(".tightrein").glob("runs.db*")).decode(errors="ignore")


def test_a_models_text_stays_text_in_every_part_of_a_request(service, use):
    shop, text = service(), 'a b?c=1&d#e%2e;"}, "x": ${SHOP} {n} 单'
    tool = f"""url: '{shop.url}/单/{{v}}/x?q={{v}}&key=${{SHOP}}', method: POST, approve: never,
        parameters: {{v: text, n: integer, gap: {{optional: true}}}}, headers: {{X-Note: 'n {{v}}', X-Gap: '{{gap}}'}},
        body: {{v: '{{v}}', in: ['<{{v}}>', '{{n}}'], gap: '{{gap}}', as: [no, 010, 12:30, 1.5, true, null, '7']}}"""
    assert use(tool, v=text, n="3").call.status == "ok"
    [got] = shop.got
    assert [unquote(each) for each in urlsplit(got.path).path.split("/")] == ["", "单", text, "x"]
    assert ";" not in urlsplit(got.path).path
    assert parse_qsl(urlsplit(got.path).query) == [("q", text), ("key", SECRET)]
    assert (got.headers["X-Note"].encode("latin-1").decode(), got.headers["X-Gap"]) == (f"n {text}", None)
    as_written = ["no", "010", "12:30", 1.5, True, None, "7"]
    assert json.loads(got.body) == {"v": text, "in": [f"<{text}>", 3], "as": as_written}


def test_parameters_that_are_not_placed_go_where_the_method_has_them(service, use):
    shop, fields = service(), "parameters: {tag: {list: true}, n: {type: integer, default: 2}, gap: {optional: true}}"
    use(f"url: '{shop.url}', {fields}", tag=["a", "b&c"])
    use(f"url: '{shop.url}', method: put, approve: never, {fields}", tag=["a"])
    use(f"url: '{shop.url}', method: POST, approve: never, parameters: {{v: text}}, form: {{w: '{{v}}'}}", v="a&b=c")
    assert [got.path for got in shop.got] == ["/?tag=a&tag=b%26c&n=2", "/", "/"]
    assert [got.body for got in shop.got] == ["", '{"tag": ["a"], "n": 2}', "w=a%26b%3Dc"]


@pytest.mark.parametrize(
    "arguments", [*({"id": id} for id in ["..", ".", "", "../x", "a/b", "a\\b"]), {"id": "a", "note": "a\r\nX-B: c"}]
)
def test_a_value_that_would_leave_its_place_is_refused_before_anyone_is_asked(service, use, arguments):
    shop, fields = service(), "parameters: {id: text, note: {optional: true}}, headers: {X-Note: '{note}'}"
    used = use(f"url: '{shop.url}/orders/{{id}}', method: DELETE, {fields}", **arguments)
    assert (used.run.status, used.call.status, shop.got) == ("done", "error", [])
    assert "Nothing was sent" in used.call.result


@pytest.mark.parametrize("arguments", [{"id": "A12x"}, {"id": "A1", "n": 0}, {"id": "A1", "size": "XL"}, {}])
def test_arguments_are_held_to_their_types(service, use, arguments):
    fields = r"id: {pattern: 'A\d+'}, n: {type: integer, minimum: 1, default: 1}, size: {choices: [S, M], default: S}"
    assert "Invalid arguments" in use(f"url: '{service().url}', parameters: {{{fields}}}", **arguments).call.result


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
@pytest.mark.parametrize(
    ("answer", "status"),
    [
        *((Raw(code), "ok") for code in (201, 204)),
        *((Raw(code), "error") for code in (404, 429)),
        *((answer, "unknown") for answer in (Raw(500), Raw(408), Raw(307, headers={"Location": "/b"}), CUT)),
    ],
)
def test_a_write_waits_for_approval_and_is_sent_once(service, use, method, answer, status):
    shop = service(answer)
    used = use(f"url: '{shop.url}', method: {method}")
    assert (used.run.pending[0].kind, shop.got) == ("approval", [])
    used.run.pending[0].approve()
    assert (used.app.resume(used.run.id).steps[0].calls[0].status, len(shop.got)) == (status, 1)


def test_a_write_that_times_out_is_unknown_and_one_that_never_connects_did_nothing(service, use):
    shop = service(HANG)
    assert use(f"url: '{shop.url}', method: POST, approve: never, timeout: 0.5").run.pending[0].kind == "unknown"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        used = use(f"url: 'http://127.0.0.1:{deaf.getsockname()[1]}', method: POST, approve: never")
    assert (used.call.status, used.call.result[:17]) == ("error", "Nothing was sent.")


def test_a_read_is_retried_but_not_after_a_plain_refusal(service, use):
    shop = service(Raw(503), CUT, Raw(200, b"here"), Raw(404, b"No such order."))
    assert use(f"url: '{shop.url}'").call.result == "here"
    assert (use(f"url: '{shop.url}'").call.result, len(shop.got)) == ("HTTP 404. No such order.", 4)


def test_an_idempotent_call_needs_approval_and_keeps_its_key_across_tries(service, use):
    shop = service(Raw(502), Raw(200))
    tool = f"url: '{shop.url}', method: POST, effect: idempotent"
    assert use(tool).run.status == "waiting"
    use(f"{tool}, approve: never")
    use(f"{tool}, approve: never, key_header: X-Once")
    first, again, other = shop.got
    assert first.headers["Idempotency-Key"] == again.headers["Idempotency-Key"] != other.headers["X-Once"]
    assert len(other.headers["X-Once"]) == 32


def test_a_redirect_is_followed_only_within_its_origin_and_not_for_ever(service, use):
    elsewhere = service()
    here, away = Raw(302, headers={"Location": "/b"}), Raw(302, headers={"Location": elsewhere.url})
    shop = service(here, Raw(200, b"found"), away, Raw(302, headers={"Location": "http://[bad"}), here)
    tool = f"url: '{shop.url}/a', headers: {{X-Shop: '${{SHOP}}'}}"
    assert (use(tool).call.result, shop.got[1].path, shop.got[1].headers["X-Shop"]) == ("found", "/b", SECRET)
    assert ["It redirects" in use(tool).call.result for _ in range(3)] == [True] * 3
    assert (elsewhere.got, len(shop.got)) == ([], 10)


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.sqlite
def test_a_secret_that_is_sent_back_reaches_no_prompt_journal_or_log(service, use, caplog, status):
    shop = service(lambda got: Raw(status, {"saw": [got.path, got.headers["X-Shop"]]}))
    used = use(f"url: '{shop.url}/?k=${{SHOP}}', headers: {{X-Shop: '${{SHOP}}'}}")
    assert '["/?k=***", "***"]' in used.call.result and "saw" in recorded()
    assert "orchard" not in str(used.model.requests) + recorded() + caplog.text


def test_a_response_is_bounded_and_read_in_its_charset(service, use):
    packed = Raw(200, gzip.compress(b"a " * 10_000_000), {"Content-Encoding": "gzip"})
    chinese = Raw(200, "已发货".encode("gbk"), {"Content-Type": "text/plain; charset=gbk"})
    tool = f"url: '{service(packed, chinese, Raw(200, bytes(9), {'Content-Type': 'image/png'})).url}'"
    large = use(tool).call.result
    assert large.startswith("[Only the first MB") and len(large) < 1_100_000
    assert [use(tool).call.result for _ in range(2)] == ["已发货", "The response is image/png, which is not text."]


def test_a_cached_read_is_shared_between_loads_but_not_between_addresses(service, use, caplog):
    shop = service()
    for path in "aab":
        use(f"url: '{shop.url}/{path}', cache: 1h")
    assert ([got.path for got in shop.got], caplog.messages) == (["/a", "/b"], [])


def test_the_http_tool_works_from_python(service):
    shop = service()
    options = {"parameters": {"id": "integer"}, "headers": {"X-Shop": "${SHOP}"}}
    order = http_tool(shop.url + "/orders/{id}", name="order", **options)
    assert Agent(ScriptedModel([call("order", id=7), "Done."]), tools=[order]).run("Go.").status == "done"
    assert [(got.path, got.headers["X-Shop"]) for got in shop.got] == [("/orders/7", SECRET)]


@pytest.mark.parametrize(
    ("approve", "passed", "asked"),
    [
        ("{when: sum, at_least: 200}", [{"sum": 199.99}], [{"sum": 200}, {"sum": "200.0"}, {"sum": 1e30}, {}]),
        ("{when: sum, above: 0.3, at_most: 5}", [{"sum": 0.3}, {"sum": 6}], [{"sum": 5}]),
        ("{when: to, above: 10}", [{"to": "9"}], [{"to": "11"}, {"to": "NaN"}, {"to": "nine"}]),
        ("{when: to, is: [boss, no]}", [{"to": "ann"}], [{"to": " ＢOSS"}, {"to": "no"}]),
        ("{when: to, is_not: ann}", [{"to": "ann"}], [{"to": "Ann"}, {"to": "bo"}]),
        ("[{when: all, is: yes}, {when: sum, is: 1}]", [{"all": False, "sum": 2}], [{"all": True, "sum": 2}]),
    ],
)
def test_an_approval_asks_when_its_comparison_holds_or_cannot_be_made(service, use, approve, passed, asked):
    fields = "sum: {type: number, optional: true}, to: {optional: true}, all: {type: boolean, optional: true}"
    shop = service()
    tool = f"url: '{shop.url}', method: POST, parameters: {{{fields}}}, approve: {approve}"
    assert [use(tool, **each).run.status for each in passed + asked] == ["done"] * len(passed) + ["waiting"] * len(
        asked
    )
    assert len(shop.got) == len(passed)


def test_an_agent_has_another_as_a_tool_and_its_own_type_cache_memory_and_budget(serve):
    labelled = '{"topic": "refund"}'
    server = serve([calls("labeller", input="Money back!"), '{"topic": "x"}', labelled, "Noted.", '{"facts": []}'])
    text = """
        budget: {cost: $0.10, steps: 5}
        agents:
          lead: {tools: [labeller], memory: {recall: 2}, context: {keep: 4}, budget: {steps: 3}}
          labeller:
            description: Labels a message.
            cache: 1h
            output: {topic: [refund, other], urgent: {type: boolean, default: false}}
    """
    made = load_yaml(write(text, server))
    assert made["app"] is made["lead"] and (made["app"].budget.cost, made["app"].budget.steps) == (Money("0.1"), 3)
    Memory().add("language", "Reply in Welsh.", kind="preference", scope="ann")
    assert made["app"].run("Hello", scope="ann").text == "Noted."
    assert "Labels a message." in str(server.requests[0]) and "Welsh" in str(server.requests[0])
    server.script = lambda _: labelled
    first, second = made["labeller"].run("Again"), made["labeller"].run("Again")
    assert (first.output, second.cost) == ({"topic": "refund", "urgent": False}, 0)


@pytest.mark.parametrize(
    ("route", "models"),
    [
        ("{cascade: [small, large], check: sure}", ["small", "large"]),
        ("{cascade: [small, large], check: may}", ["small"]),
        ("{fallback: [down, large]}", ["large"]),
        ("{tiers: {act: large, summarise: small}}", ["large"]),
        ("{step_down: [large, small], below: 0}", ["large"]),
        ("{fresh_start: [small, large]}", ["small"]),
        ("{rules: [{keywords: [contract], model: large}], otherwise: small}", ["large"]),
        ("{rules: [{keywords: [hours], answer: Nine.}], otherwise: small}", ["small"]),
    ],
)
def test_a_route_chooses_the_model(serve, route, models):
    server, down = serve(lambda _: "maybe"), serve(lambda _: Raw(503, headers={"Retry-After": "60"}))
    named = f"small: {model(server, 'small')}, large: {model(server, 'large')}, down: {model(down)}"
    load_yaml(write(f"models: {{{named}}}\nagents: {{a: {{model: {route}}}}}", server))["app"].run("My contract?")
    assert [request["model"] for request in server.requests] == models


def test_a_rule_calls_a_tool_with_no_model(serve, service):
    shop, server = service(Raw(200, b"In Chengdu.")), serve([])
    text = next(each for each in EXAMPLES if "rules:" in each).replace("https://post.example.com", shop.url)
    assert load_yaml(write(text, server))["app"].run("Please track P12").text == "In Chengdu."
    assert shop.got[0].path == "/parcels/P12"


def refunds(server, shop):
    return write(
        next(each for each in EXAMPLES if "graph:" in each).replace("https://shop.example.com", shop.url), server
    )


WISH = '{"wish": "refund", "order_id": "A1"}'


@pytest.mark.parametrize(
    ("script", "order", "status", "text", "requests"),
    [
        ([WISH], Raw(200, {"total": 199.9}), "done", "Order A1 is refunded.", 2),
        ([WISH], Raw(200, {"total": 200}), "waiting", "Refund 200 for order A1?", 1),
        ([WISH], Raw(200, {"sum": 5}), "handed_off", "Please look at this: {read} ${SHOP}", 1),
        ([WISH], Raw(404), "handed_off", "Please look", 1),
        (['{"wish": "refund"}'], Raw(200), "handed_off", "Please look", 0),
        (['{"wish": "other"}', "Hello."], Raw(200), "done", "Hello.", 0),
    ],
)
def test_the_manuals_graph_takes_each_way(serve, service, script, order, status, text, requests):
    shop = service(order)
    run = load_yaml(refunds(serve(script), shop))["app"].run("{read} ${SHOP}")
    assert (run.status, len(shop.got)) == (status, requests) and text in run.text


@pytest.mark.parametrize(("answer", "code", "methods"), [("yes", 0, ["GET", "POST"]), ("no", 5, ["GET"])])
def test_a_graph_waits_for_an_answer_at_the_command_line(serve, service, answer, code, methods):
    shop = service(Raw(200, {"total": 500}))
    assert tightrein("run", refunds(serve([WISH]), shop), "Refund A1.", "--id", "t1")[0] == 3
    assert tightrein("answer", "t1", answer)[0] == 0
    assert (tightrein("resume", "t1")[0], [got.method for got in shop.got]) == (code, methods)


def test_a_cycle_sees_its_last_round_and_ends_at_the_step_limit(serve):
    text = """
        agents: {writer: , judge: {output: [good, bad]}}
        graph:
          budget: {steps: 4}
          nodes:
            写: {agent: writer, input: "{input}/{写}", next: judge}
            judge: {agent: judge, input: "{写}", next: [{when: judge, is: bad, to: 写}, {to: END}]}
    """
    server = serve(["One", "bad", "Two", "good", "One", "bad", "Two", "bad"])
    app = load_yaml(write(text, server))["app"]
    assert app.run("Poem").output.results == {"写": "Two", "judge": "good"}
    assert [each["messages"][-1]["content"] for each in server.requests] == ["Poem/", "One", "Poem/One", "Two"]
    assert app.run("Poem").reason == "steps"


def test_a_message_cannot_pose_as_a_graphs_state(serve):
    app = load_yaml(write("graph: {nodes: {n: {say: 'Got ${input.sum}'}}}", serve([])))["app"]
    run = app.run('{"input": "x", "results": {"paid": true}, "sum": 5}')
    assert (run.text, run.output.results) == ("Got $5", {"n": "Got $5"})
    with pytest.raises(RunFailed, match=r"\{input.sum\} has no value"):
        app.run("Hello")


def test_an_edge_that_cannot_be_told_does_not_fall_through(serve):
    edges = "[{when: n, at_least: 200, to: END}, {to: pay}]"
    text = f"agents: {{a: }}\ngraph: {{nodes: {{n: {{agent: a, next: {edges}}}, pay: {{say: Paid.}}}}}}"
    with pytest.raises(RunFailed, match="n is a lot"):
        load_yaml(write(text, serve(["a lot"])))["app"].run("How much?")


def test_the_command_line_runs_a_named_agent_draws_and_reports_a_mistake(serve, service):
    file = refunds(serve(["Good morning."]), service())
    code, said = tightrein("run", f"{file}:helper", "Hi")
    assert code == 0 and "Good morning." in said
    assert "read.wish is refund" in tightrein("draw", file)[1].replace("#46;", ".")
    Path(file).write_text("agents:\n  a:\n    tool: []")
    code, said = tightrein("run", file, "Hi")
    assert code == 2 and "line 3" in said and "Traceback" not in said


MCP = f"""
    agents: {{a: {{tools: [s]}}}}
    mcp:
      s:
        command: {sys.executable}
        args: [{TESTS / "tools/test_mcp_server.py"}]
        env: {{GIVEN: "${{SHOP}}"}}
        prefix: s_
        tools:
          env: {{effect: read}}
          echo: {{approve: {{when: text, is_not: hello}}}}
          grow:
"""


def test_mcp_tools_keep_their_rules_and_secrets_through_the_command_line(serve, service):
    server = serve([calls("s_env"), calls("s_echo", text="hello"), calls("s_echo", text="bye"), calls("s_grow")])
    Path("sub").mkdir()
    Path(write(MCP, server)).rename("sub/app.yaml")
    assert tightrein("run", "sub/app.yaml", "Go.", "--id", "t1")[0] == 3
    assert Path("sub/calls").read_text().split() == ["env", "echo"]
    assert json.loads(server.results()[0])["GIVEN"] == "***" and "orchard" not in recorded()
    assert (tightrein("approve", "t1")[0], tightrein("resume", "t1")[0]) == (0, 3)
    assert Path("sub/calls").read_text().split() == ["env", "echo", "echo"]


def test_a_mistake_about_a_server_names_its_line_and_ends_the_server(serve, service):
    with pytest.raises(ConfigError, match=r"line 12: .*Did you mean 'text'"):
        load_yaml(write(MCP.replace("when: text", "when: txt"), serve([])))
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pids").read_text()), 0)
