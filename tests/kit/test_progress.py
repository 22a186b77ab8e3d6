import os
import re
import subprocess
from pathlib import Path

import pytest
from served import TOKEN, until
from terminal import COMMAND, at_a_terminal, cli, ledger

APP = """
import asyncio, logging
from tightrein import Schedule, step, tool, workflow
from tightrein.kit import progress

@tool(effect="read")
def fetch(label: str, n: int) -> int:
    if n == 3:
        logging.getLogger("tightrein").warning(f"logged {label}")
        print(f"printed {label}")
    return n

@tool(effect="write")
def pay(to: str) -> str:
    with open("ledger", "a") as ledger:
        ledger.write(to + "\\n")
    return "paid"

async def batch(label, total):
    with progress(label, total) as done:
        for n in range(total):
            await step(fetch, label, n)
            done()

@workflow
async def app(payees: int = 0) -> str:
    with progress("all", 1) as done:
        await asyncio.gather(batch("[red]one", 5), batch("two", 9))
        await asyncio.gather(*(step(pay, f"p{n}") for n in range(payees)), return_exceptions=True)
        done()
    open("ended", "w").close()
    return "over"

often = Schedule("* * * * * *", app, 0)
"""
HIDE, SHOW = "\x1b[?25l", "\x1b[?25h"  # the cursor


@pytest.fixture(autouse=True)
def app(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    Path("app.py").write_text(APP)


def lines(screen):
    """Each line as it stands once it has been drawn over."""
    return [re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", line.split("\x1b[2K")[-1]).strip() for line in screen.split("\n")]


def test_bars_share_a_terminal_with_log_lines_and_give_it_back_for_a_prompt():
    code, screen = at_a_terminal(["run", "app.py", "1"], [("Approve?", "y\n")])
    before = screen.partition("Approve?")[0]
    assert (code, ledger(), "━" in before) == (0, ["p0"], True)
    assert {"logged two", "printed two", "[red]one 5/5", "two 9/9", "all 1/1", "over"} <= {*lines(screen)}
    assert before.rindex(SHOW) > before.rindex(HIDE) and screen.rindex(SHOW) > screen.rindex(HIDE)


def test_a_pipe_gets_the_counts_and_no_drawing():
    done = cli("run", "app.py")
    assert (done.stdout, "two 9/9\n" in done.stderr, "━" in done.stderr) == ("over\n", True, False)


def test_a_service_draws_no_bar():
    ours, theirs = os.openpty()
    command, env = [*COMMAND, "serve", "app.py", "--port", "0"], os.environ | {"TIGHTREIN_TOKEN": TOKEN}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            until(Path("ended").exists)
        finally:
            process.kill()
    screen = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert "logged two" in screen and HIDE not in screen


def test_of_many_approvals_those_given_are_acted_on_and_the_rest_wait():
    answers = [("(1 of 12)", "y\n"), ("(2 of 12)", "s\n"), ("(3 of 12)", "y\n"), ("(4 of 12)", "\n")]
    code, screen = at_a_terminal(["run", "app.py", "12"], answers)
    asked = re.findall(r"\(\d of 12\) .*?(p\d+)", screen)
    assert (code, len(asked), sorted(ledger())) == (3, 4, sorted([asked[0], asked[2]]))
    assert "the first of 10" in screen and screen.count(" approve ") == 1
