"""The chat adapter against a real llama-server.

LLAMA_SERVER names the program, and LLAMA_GGUF a file of SmolLM2-360M-Instruct. `.ci/run` provides both.
"""

import os
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from tightrein import Agent, Budget, Context, ContextOverflow, Model, Money, Price, events, tool

WINDOW = 2_048
BRIEF = "Answer briefly."
QUESTION = "What is the capital of France?"


def path_in(variable):
    if not os.environ.get(variable):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{variable} is not set; .ci/run shows how to set it")
    return Path(os.environ[variable]).resolve()


def healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@pytest.fixture(scope="module")
def gguf():
    return path_in("LLAMA_GGUF")


@pytest.fixture(scope="module")
def model(gguf, tmp_path_factory):
    """Makes a `Model` for a server that lives as long as this module's tests."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [path_in("LLAMA_SERVER"), "-m", gguf, "--host", "127.0.0.1", "--port", port, "-c", WINDOW, "-np", 1]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    # Threads that spin while they wait for each other are very slow on a busy machine.
    command += ["--threads", 1]
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 120
            while not healthy(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            defaults = {"base_url": f"http://127.0.0.1:{port}/v1", "temperature": 0, "max_tokens": 100}
            yield lambda **options: Model("llama-server:smol", **defaults | options)
        finally:
            server.kill()


def test_it_answers_and_a_stream_gives_the_same_answer_and_usage(model):
    agent = Agent(model(), instructions=BRIEF)
    whole = agent.run(QUESTION)
    assert "Paris" in whole.output
    assert (whole.cost, whole.usage.estimated) == (0, 0)

    *seen, last = agent.stream(QUESTION)
    pieces = [event.text for event in seen if isinstance(event, events.Text)]
    assert len(pieces) > 1 and "".join(pieces) == last.run.output == whole.output
    assert (last.run.usage.total_tokens, last.run.usage.estimated) == (whole.usage.total_tokens, 0)
    assert last.run.usage.cached_tokens > 0


def test_it_gives_a_typed_answer_at_the_first_try(model):
    class Capital(BaseModel):
        city: str
        continent: Literal["Europe", "Asia"]

    run = Agent(model(), instructions=BRIEF, output=Capital).run(QUESTION)
    assert (run.output, run.usage.requests) == (Capital(city="Paris", continent="Europe"), 1)


def test_it_calls_a_tool_in_text_mode(model):
    @tool(effect="read", ends="done")
    def track(order_id: str) -> str:
        """Find where an order is."""
        return f"{order_id} is in Chengdu."

    agent = Agent(model(tool_mode="text"), instructions="Use the tool.", tools=[track], budget=Budget(steps=3))
    assert agent.run("Track order A1001.").output == "A1001 is in Chengdu."


def test_it_stops_at_the_output_cap(model):
    run = Agent(model(max_tokens=5), instructions=BRIEF).run("Tell me a long story.")
    assert (run.status, run.reason, run.usage.output_tokens) == ("stopped", "length", 5)


def test_a_prompt_beyond_its_window_is_an_overflow(model):
    with pytest.raises(ContextOverflow) as overflow:
        Agent(model(), context=Context(off=True)).run("1 " * WINDOW)
    assert overflow.value.status == 400


@pytest.mark.parametrize("text", ["?", "7 1 " * 30, "包裹龘🧾" * 10], ids=["framing", "digits", "rare characters"])
def test_the_input_that_it_reports_is_within_the_reservation(model, text):
    """A budget one token short of what the server counts must not admit the request."""
    agent = Agent(model(max_tokens=1, price=Price(1_000_000, 0)), instructions=".")
    counted = agent.run(text, budget=Budget(cost="$10000")).usage.input_tokens
    assert counted > len(text)
    short = agent.run(text, budget=Budget(cost=Money(counted - 1)))
    assert (short.reason, short.usage.requests) == ("cost", 0)


def test_the_same_file_runs_in_process(gguf):
    if not os.environ.get("CI"):
        pytest.importorskip("mistralrs", reason='needs the extra "local"')
    run = Agent(Model(f"local:{gguf}", max_tokens=30), instructions=BRIEF).run(QUESTION)
    assert "Paris" in run.output
    assert (run.cost, run.usage.estimated) == (0, 0)
