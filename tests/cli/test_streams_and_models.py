import json
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
from loopback import Raw

APP = 'from tightrein import Agent, Model\nagent = Agent(Model("m", base_url="{url}"))\n'


def cli(*words):
    return subprocess.run([sys.executable, "-m", "tightrein", *words], input="", capture_output=True, text=True)


def test_a_pipe_gets_the_answer_once_and_never_a_withdrawn_attempt(serve):
    cut = {"choices": [{"index": 0, "delta": {"content": "The total is 4"}}]}
    server = serve([Raw(200, f"data: {json.dumps(cut)}\n\n".encode()), "It is 42."])
    Path("app.py").write_text(APP.format(url=server.url))
    done = cli("run", "app.py:agent", "sum")
    assert (done.stdout, server.requests[0]["stream"]) == ("It is 42.\n", True)
    assert done.stderr.index("The total is 4") < done.stderr.index("withdrawn") < done.stderr.index("It is 42.")


def test_an_image_is_sent_with_the_message(serve):
    server = serve(["Grey."])
    Path("app.py").write_text(APP.format(url=server.url))
    PIL.Image.new("RGB", (8, 8)).save("a.png")
    assert cli("run", "app.py:agent", "What?", "--image", "a.png").stdout == "Grey.\n"
    assert "data:image/png;base64," in json.dumps(server.requests[0])


@pytest.mark.parametrize(("currency", "rate", "shown"), [("USD", 1, "$4.500"), ("¥", 7.25, "¥32.625")])
def test_models_lists_windows_and_prices_in_either_currency(currency, rate, shown):
    [listed] = json.loads(cli("models", "qwen-intl:qwen4-max", "--currency", currency, "--json").stdout)
    assert (listed["input"], listed["output"], listed["window"] > 100_000) == (1.5 * rate, 4.5 * rate, True)
    table = cli("models", "--currency", currency).stdout
    assert shown in next(line for line in table.splitlines() if line.startswith("qwen-intl:qwen4-max"))
    assert "…" not in table
