import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from in_process import said
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from terminal import cli

from tightrein import (
    Agent,
    ConfigError,
    Price,
    ProviderError,
    RunFailed,
    Telemetry,
    TightreinError,
    ToolError,
    hand_off,
    step,
    tool,
    workflow,
)
from tightrein.insight.replay import replay
from tightrein.testing import ScriptedModel, call


@pytest.fixture
def receiver(monkeypatch):
    """An OTLP/HTTP receiver, which keeps the spans that it decodes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            request = ExportTraceServiceRequest.FromString(body)
            server.spans += [span for each in request.resource_spans for of in each.scope_spans for span in of.spans]
            self.send_response(server.status if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def paths(spans):
    by_id = {span.span_id: span for span in spans}
    assert len(by_id) == len(spans) and len({span.trace_id for span in spans}) == 1

    def path(span):
        return f"{path(by_id[span.parent_span_id])} > {span.name}" if span.parent_span_id else span.name

    return sorted(map(path, spans))


@tool(effect="write")
def pay(to: str) -> str:
    return f"paid {to}"


@tool(effect="read")
def look(what: str) -> str:
    raise ToolError(f"No {what}.")


def parked_and_resumed():
    model = ScriptedModel([call("look", what="PRIVATE"), "PRIVATE"], name="deepseek:m", price=Price("¥2", "¥8"))
    helper = Agent(model, name="helper", tools=[look])

    @workflow
    async def flow(text: str):
        return await step(pay, (await helper.arun(text)).text)

    flow.run("PRIVATE", id="r").pending[0].approve(by="ann")
    return flow.resume("r")


def test_a_resumed_run_and_its_children_are_one_trace_live_and_afterwards(receiver):
    with Telemetry(spans=True):
        run = parked_and_resumed()
    live, receiver.spans = receiver.spans, []
    flow, helper = "invoke_workflow flow", "invoke_workflow flow > invoke_agent helper"
    under = [f"{helper} > chat m", f"{helper} > chat m", f"{helper} > execute_tool look"]
    assert paths(live) == [flow, helper, *under, f"{flow} > {flow}", f"{flow} > {flow} > execute_tool pay"]
    chats = [attributes(span) for span in live if span.name == "chat m"]
    assert sum(each["gen_ai.usage.input_tokens"] for each in chats) == run.usage.input_tokens
    assert sum(each["tightrein.cost"] for each in chats) == pytest.approx(float(run.cost))
    assert (chats[0]["gen_ai.provider.name"], chats[0]["tightrein.cost.currency"]) == ("deepseek", "CNY")
    assert [span.name for span in live if span.status.code == 2] == ["execute_tool look"]
    assert "PRIVATE" not in str(live)
    assert "Sent 7 spans" in said("trace", "r") and receiver.spans == live
    said("trace", "r", "--content")
    assert "No PRIVATE." in [span.status.message for span in receiver.spans]
    names = {name for span in receiver.spans for name in attributes(span) if name.startswith("gen_ai.")}
    assert "gen_ai.tool.call.arguments" in names and names <= set(map(str, vars(gen_ai_attributes).values()))


def test_logs_are_json_with_each_entry_once(caplog):
    with Telemetry(logs=True):
        parked_and_resumed()
    lines = [json.loads(record.getMessage()) for record in caplog.records if record.name == "tightrein.runs"]
    own = [each["kind"] for each in lines if each["run"] == "r"]
    assert own[-6:] == ["ended", "decided", "opened", "tool_intent", "tool_result", "ended"]
    assert own.count("started") == 1 and [each["by"] for each in lines if "by" in each] == ["ann"]
    assert {each["currency"] for each in lines if each["kind"] == "model_result"} == {"CNY"}


@pytest.mark.parametrize("content", [False, True])
def test_content_leaves_only_on_request(receiver, caplog, content):
    script = [call("PRIVATE"), call("look", PRIVATE=1), ProviderError("PRIVATE"), call("hand_off", reason="PRIVATE")]
    agent = Agent(ScriptedModel(script), tools=[look, hand_off])
    with Telemetry(logs=True, spans=True, content=content):
        with pytest.raises(RunFailed):
            agent.run("PRIVATE", id="r")
        assert agent.resume("r").status == "handed_off"
    assert ("PRIVATE" in str(receiver.spans), "PRIVATE" in caplog.text) == (content, content)


def test_a_replay_is_not_exported(caplog):
    agent = Agent(ScriptedModel("ok"))
    with Telemetry(logs=True):
        agent.run("go", id="r")
        assert replay(agent, "r").diff == ""
    assert caplog.text.count('"kind": "started"') == 1


def test_a_cancelled_run_keeps_the_result_of_its_running_write(receiver):
    stop = tool(lambda: said("cancel", "r"), name="stop", effect="write", approve=False)
    with Telemetry(spans=True):
        Agent(ScriptedModel([call("stop"), "ok"]), tools=[stop]).run("go", id="r")
    assert len(paths(receiver.spans)) == 3 and not any(span.status.code for span in receiver.spans)


def test_a_handler_that_hangs_and_then_raises_holds_up_no_run(caplog):
    entered, release = threading.Event(), threading.Event()

    def stuck(record):
        entered.set()
        release.wait(30)
        raise OSError("disk")

    wait = tool(lambda: entered.wait(30), name="wait", effect="read")
    logging.getLogger("tightrein.runs").addFilter(stuck)
    with Telemetry(logs=True):
        run = Agent(ScriptedModel([call("wait"), "ok"]), tools=[wait]).run("go")
        release.set()
    logging.getLogger("tightrein.runs").removeFilter(stuck)
    assert (run.text, run.calls[0].result, caplog.text.count("telemetry was lost")) == ("ok", "true", 1)


def test_the_users_provider_samples_whole_traces():
    provider, kept = TracerProvider(ParentBasedTraceIdRatio(0.5)), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    with Telemetry(spans=provider):
        for _ in range(40):
            Agent(ScriptedModel("ok"), journal=":memory:").run("go")
    traces = [span.context.trace_id for span in kept.get_finished_spans()]
    assert 0 < len(traces) < 80 and {traces.count(each) for each in traces} == {2}


def test_the_process_that_resumes_a_crashed_run_closes_its_spans(receiver, monkeypatch):
    Path("app.py").write_text("""import os, tightrein as t, tightrein.testing as s
def pay(): os._exit(1)
app = t.Agent(s.ScriptedModel(s.call("pay")), name="a", tools=[pay])""")
    cli("run", "app.py", "go", "--id", "r")
    monkeypatch.setenv("TIGHTREIN_TELEMETRY", "logs,spans")
    assert '"kind": "asked"' in cli("resume", "r").stderr
    errors = [attributes(span).get("error.type") for span in receiver.spans]
    assert errors == ["crash", "crash", None] and "invoke_agent a > execute_tool pay" in paths(receiver.spans)


def test_a_refusal_or_a_missing_address_is_said(receiver, monkeypatch):
    parked_and_resumed()
    receiver.status = 401
    with pytest.raises(TightreinError, match="took 0 of 7"):
        said("trace", "r")
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    with pytest.raises(ConfigError, match="nowhere to go"):
        Telemetry(spans=True)
