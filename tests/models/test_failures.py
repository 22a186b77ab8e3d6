"""What the adapter does when a provider refuses, stalls or breaks off."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
import traceback
from email.utils import formatdate

import pytest
from loopback import Raw, says

from tightrein import Agent, BadKey, ContentFiltered, ContextOverflow, Model, OutOfCredit, Price, ProviderError, Usage
from tightrein.gate import model_calls
from tightrein.gate.retries import backoff


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Notes each pause between tries in place of taking it."""
    noted = []
    monkeypatch.setattr(model_calls, "backoff", lambda *given: noted.append(backoff(*given)) or 0)
    return noted


def error(status, message="", headers=(), **fields):
    return Raw(status, {"error": {"message": message, **fields}}, dict(headers))


def failure(model, **options):
    with pytest.raises(ProviderError) as caught:
        Agent(model).run("go", **options)
    return caught.value


@contextlib.contextmanager
def bare_server(talk):
    """A model whose server answers one connection by calling `talk`."""

    def accept():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            talk(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}?key=FAKE-KEY-0042"
        yield Model("m", base_url=url, price=Price(1, 2), retries=0, timeout=1)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        pytest.param(error(429, "You exceeded your quota", code="insufficient_quota"), OutOfCredit, id="row 34a"),
        (Raw(429, {"error": {"code": "project_spend_limit_exceeded"}}, {"Retry-After": 1}), OutOfCredit),
        (error(402, "Insufficient Balance"), OutOfCredit),
        (error(400, code="Arrearage"), OutOfCredit),
        (error(403, type="exceeded_current_quota_error"), OutOfCredit),
        (error(429, "余额不足或无可用资源包", code="1113"), OutOfCredit),
        (error(400, "You have reached your specified API usage limits"), OutOfCredit),
        (error(200, "Your credit balance is too low"), OutOfCredit),
        (Raw(401, b"Unauthorized"), BadKey),
        (Raw(400, [{"error": {"message": "API key not valid"}}]), BadKey),
        (error(400, "Content Exists Risk"), ContentFiltered),
        (error(400, code="DataInspectionFailed"), ContentFiltered),
        (error(400, "This model's maximum context length is 8192 tokens; lower max_tokens"), ContextOverflow),
        (error(400, type="exceed_context_size_error", code=400), ContextOverflow),
        (Raw(400, {"error": "The input token count is too high"}), ContextOverflow),
        (Raw(413, b"<html>Too large</html>"), ContextOverflow),
        (Raw(400, b"\xff"), ProviderError),
        (Raw(404, None), ProviderError),
        (error(500, headers={"x-should-retry": "false"}), ProviderError),
    ],
)
def test_a_final_refusal_is_a_distinct_error_sent_once_and_free(serve, waits, reply, kind):
    server = serve([reply, "ok"])
    failed = failure(server.model(), id="r")
    assert (type(failed), failed.status, len(server.requests), waits) == (kind, reply.status, 1, [])
    assert (failed.run.status, failed.run.reason) == ("failed", kind.reason)
    assert (failed.run.cost, failed.run.usage) == (0, Usage())
    assert Agent(server.model()).resume("r").output == "ok"


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
def test_a_passing_refusal_is_retried_and_free(serve, status):
    run = Agent(serve([error(status), says("ok", usage=(100, 10))]).model()).run("go")
    assert (run.output, run.usage, run.cost) == ("ok", Usage(100, 10, requests=1), "$0.00012")


@pytest.mark.parametrize("retries", [0, 3, 12])
def test_retries_are_bounded_and_their_pauses_jittered_and_capped(serve, waits, retries):
    server = serve(lambda _: error(503, "busy"))
    assert "503: busy" in str(failure(server.model(retries=retries)))
    assert len(server.requests) == retries + 1 == len(set(waits)) + 1
    assert all(0 < wait <= 16 for wait in waits) and waits[:3] == sorted(waits[:3])


@pytest.mark.parametrize(
    ("header", "value", "least"),
    [
        pytest.param("Retry-After", lambda: 1, 1, id="row 34b"),
        ("retry-after-ms", lambda: 200, 0.2),
        ("Retry-After", lambda: formatdate(time.time() + 2, usegmt=True), 0.5),
        ("Retry-After", lambda: formatdate(0, usegmt=True), 0),
        ("Retry-After", lambda: "soon", 0),
        ("Retry-After", lambda: "1 Jan 99999999999999999999 00:00:00 GMT", 0),
    ],
)
def test_retry_after_is_waited_out(serve, header, value, least):
    def script(_):
        return "ok" if server.requests[1:] else error(429, "", {header: value()}, code="rate_limit_exceeded")

    server = serve(script)
    assert Agent(server.model()).run("go").output == "ok"
    first, second = server.times
    assert second - first >= least


@pytest.mark.parametrize("form", [lambda _: 3600, formatdate, lambda when: time.asctime(time.gmtime(when))])
def test_a_retry_after_too_long_to_wait_fails_at_once_in_any_time_zone(serve, monkeypatch, request, form):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CST-8")
        time.tzset()
        request.addfinalizer(time.tzset)
        server = serve([error(429, headers={"Retry-After": form(time.time() + 3600)})])
        failed = failure(server.model())
    assert len(server.requests) == 1 and 3500 < (failed.retry_after or 0) <= 3600 and "wait" in str(failed)


def test_the_deadline_is_total_so_blank_lines_do_not_extend_it():
    hung_up = threading.Event()

    def trickle(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        with contextlib.suppress(OSError):
            while True:
                connection.sendall(b"1\r\n\n\r\n")
                time.sleep(0.02)
        hung_up.set()

    with bare_server(trickle) as model:
        failed = failure(model)
    assert "no reply within 1 s" in str(failed) and failed.run.usage.estimated == 1 and failed.run.cost > 0
    assert hung_up.wait(20)


@pytest.mark.parametrize(
    ("sent", "estimated"),
    [
        (b"", 1),
        (b"not http\r\n\r\n", 1),
        (b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"choices":', 1),
        (b"HTTP/1.1 503 Busy\r\nContent-Length: 99\r\n\r\n", 0),
    ],
)
def test_a_broken_connection_is_an_estimate_unless_the_request_was_refused(sent, estimated):
    with bare_server(lambda connection: connection.sendall(sent)) as model:
        failed = failure(model)
    assert (failed.transient, failed.run.usage.estimated, bool(failed.run.cost)) == (True, estimated, bool(estimated))
    assert "FAKE-KEY" not in "".join(traceback.format_exception(failed))


def test_a_request_that_never_connects_is_retried_and_free(waits):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        failed = failure(Model("m", base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}", price=Price(1, 2)))
    assert (len(waits), failed.run.cost, failed.run.usage) == (3, 0, Usage())


@pytest.mark.parametrize("body", [b"", b"<html>", b'{"choices":[]}', b'{"choices":[{"mess', b'["choices"]'])
def test_an_unreadable_success_is_retried_and_charged_as_an_estimate(serve, body):
    run = Agent(serve([Raw(200, body), "ok"]).model()).run("go")
    assert (run.output, run.usage.requests, run.usage.estimated) == ("ok", 2, 1)


@pytest.mark.parametrize("finish", ["insufficient_system_resource", "aborted", "network_error"])
def test_an_interrupted_reply_is_paid_for_and_asked_for_again(serve, finish):
    server = serve([says("The total is 4", finish=finish, usage=(100, 5)), says("The total is 42", usage=(100, 6))])
    run = Agent(server.model()).run("go")
    assert (run.output, run.usage) == ("The total is 42", Usage(200, 11, requests=2))


@pytest.mark.parametrize("message", [{"message": {"content": "half"}}, {}])
@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        ("content_filter", ContentFiltered),
        ("sensitive", ContentFiltered),
        ("model_context_window_exceeded", ContextOverflow),
    ],
)
def test_a_finish_reason_that_is_final_is_paid_for_and_not_retried(serve, message, finish, kind):
    usage = {"prompt_tokens": 100, "completion_tokens": 5}
    failed = failure(serve([Raw(200, {"choices": [message | {"finish_reason": finish}], "usage": usage})]).model())
    assert (type(failed), failed.run.usage) == (kind, Usage(100, 5, requests=1))


def caps(request):
    return [name for name in request if name.startswith("max_")]


@pytest.mark.parametrize(
    ("refused", "kept", "words"),
    [
        ("max_tokens", "max_completion_tokens", "Unsupported parameter: '{0}'. Use '{1}' instead."),
        ("max_completion_tokens", "max_tokens", "Unsupported parameter: '{0}'. Use '{1}' instead."),
        ("max_completion_tokens", "max_tokens", "extra_forbidden at body.{0}"),
        ("max_tokens", "max_completion_tokens", "Setting '{0}' and '{1}' at the same time is not supported."),
    ],
)
def test_a_cap_parameter_that_the_server_refuses_is_dropped_from_then_on(serve, refused, kept, words):
    server = serve(lambda request: error(400, words.format(refused, kept)) if refused in request else "ok")
    agent = Agent(server.model(retries=0))
    assert [agent.run("go").usage.requests for _ in range(2)] == [1, 1]
    assert [caps(request) for request in server.requests[1:]] == [[kept], [kept]]


@pytest.mark.parametrize("words", ["max_tokens is too large", "max_tokens must be above the thinking budget"])
def test_an_objection_to_the_size_of_the_cap_drops_neither_parameter(serve, words):
    server = serve([error(400, words), "ok"])
    model = server.model()
    assert words in str(failure(model))
    Agent(model).run("go")
    assert len(caps(server.requests[-1])) == 2


def test_one_cap_stays_even_when_runs_side_by_side_are_refused_different_ones(serve):
    both, names = threading.Barrier(2), ["max_tokens", "max_completion_tokens"]

    def script(request):
        if len(caps(request)) == 2:
            both.wait(20)
            return error(400, f"Unknown field {names.pop()}")
        return error(400, f"Unknown field {caps(request)[0]}")

    async def race():
        return await asyncio.gather(agent.arun("a"), agent.arun("b"), return_exceptions=True)

    server = serve(script)
    agent = Agent(server.model())
    assert [type(each) for each in asyncio.run(race())] == [ProviderError] * 2
    assert all(map(caps, server.requests))


@pytest.mark.parametrize(
    ("url", "api_key"),
    [
        pytest.param("http://{}/v1?key=FAKE-KEY-0042", None, id="query"),
        pytest.param("http://{}/v1?v=1&code=FAKE-KEY-0042%26x", None, id="escaped query"),
        pytest.param("http://me:FAKE-KEY-0042@{}/v1", None, id="password"),
        pytest.param("http://{}/v1", "FAKE-KEY-0042", id="header"),
    ],
)
def test_row_35_a_key_is_in_no_error_log_or_journal_even_if_the_server_echoes_it(serve, caplog, folder, url, api_key):
    def echo(_):
        return error(400 if server.requests[1:] else 503, f"{server.paths[-1]} and {api_key} {server.headers[-1]}")

    caplog.set_level(logging.DEBUG)
    server = serve(echo)
    model = server.model(base_url=url.format(f"127.0.0.1:{server.server_port}"), api_key=api_key)
    failed = failure(model)
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode("latin-1")
    assert "400" in str(failed) and "answered 400" in stored and "503" in caplog.text
    assert "FAKE-KEY" not in "".join([*traceback.format_exception(failed), caplog.text, stored, repr(Agent(model))])
