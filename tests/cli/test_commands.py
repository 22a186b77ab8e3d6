import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
from loopback import Raw, calls, says
from terminal import COMMAND, at_a_terminal, cli, ledger

APP = """
import os, pathlib, time
from tightrein import Agent, Model, Price, hand_off, tool

print("imported")

@tool(effect="read")
def page(n: int):
    print("paging")
    return f"page {{n}}"

@tool(effect="read")
def slow():
    pathlib.Path("began").touch()
    time.sleep(60)

@tool(effect="write")
def pay(to: str):
    with open("ledger", "a") as ledger:
        ledger.write(to + "\\n")
    if to == "crash":
        os.kill(os.getpid(), 9)
    return "paid"

model = Model("m", base_url="{url}", price=Price(1, 2))
agent = Agent(model, tools=[page, slow, pay, hand_off], {options})
"""


@pytest.fixture
def app(serve):
    def write(script, options=""):
        server = serve(script)
        Path("app.py").write_text(APP.format(url=server.url, options=options))
        return server

    return write


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("target", ["app.py:agent", "app:agent"])
@pytest.mark.sqlite
def test_the_answer_goes_to_stdout_and_progress_to_stderr(app, target):
    app([says(None, ("page", {"n": 1}), usage=(1000, 500)), "All read."])
    done = cli("run", target, "read it")
    assert (done.returncode, done.stdout) == (0, "All read.\n")
    assert "step 1  1,000 in, 500 out, $0.002000" in done.stderr
    assert 'page {"n":1}  ok' in done.stderr
    assert str(Path(".tightrein/runs.db").resolve()) in done.stderr


def test_json_holds_the_run_and_the_same_id_sends_nothing_again(app):
    server = app([says("ok", usage=(1000, 500))])
    first, second = (
        json.loads(cli("run", "app.py:agent", "-", "--id", "t", "--json", input="hi").stdout) for _ in "12"
    )
    assert first == second == json.loads(cli("show", "t", "--json").stdout)
    assert (first["status"], first["text"], first["cost"], first["currency"]) == ("done", "ok", 0.002, "USD")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("id", "options", "journal"),
    [("t", [], ""), ("-a b'c", ["--scope", "客户 1"], ""), ("t", [], "journal='own.db'")],
)
def test_without_a_terminal_it_parks_and_prints_a_command_that_continues(app, id, options, journal):
    app([says(None, ("pay", {"to": "ann"}), ("pay", {"to": "bo"})), "Paid."], journal)
    parked = cli("run", "app.py:agent", "pay", f"--id={id}", *options)
    assert (parked.returncode, ledger()) == (3, [])
    assert 'pay({"to":"ann"})' in parked.stdout
    done = subprocess.run(parked.stderr.splitlines()[-1], shell=True, capture_output=True, text=True, input="")
    assert (done.returncode, done.stdout, ledger()) == (0, "Paid.\n", ["ann", "bo"])


def test_a_rejection_reaches_the_model_and_cannot_be_overturned(app):
    server = app([calls("pay", to="ann"), "Not paid."])
    cli("run", "app.py:agent", "pay", "--id", "t")
    assert cli("reject", "t", "too much", "--by", "lead").returncode == 0
    assert cli("approve", "t").returncode == 2
    assert cli("resume", "app.py:agent", "t").stdout == "Not paid.\n"
    assert "too much" in server.results()[0]
    assert "decided by lead" in cli("show", "t").stdout
    assert ledger() == []


def test_one_of_several_pendings_must_be_named(app):
    app([says(None, ("pay", {"to": "ann"}), ("pay", {"to": "bo"}))])
    cli("run", "app.py:agent", "pay", "--id", "t")
    refused = cli("approve", "t")
    assert refused.returncode == 2
    assert "--step=1.2" in refused.stderr


@pytest.mark.parametrize(("typed", "code", "paid"), [(["y\n"], 0, ["ann"]), (["n\n", "no\n"], 0, []), (["\n"], 3, [])])
def test_at_a_terminal_it_asks_for_approval(app, typed, code, paid):
    app([calls("pay", to="ann"), "Finished."])
    exited, screen = at_a_terminal(["run", "app.py:agent", "pay"], zip(["Approve?", "Reason:"], typed, strict=False))
    assert (exited, ledger(), "Finished." in screen) == (code, paid, code == 0)


def test_an_argument_of_several_lines_is_shown_as_lines_and_approved_whole(app):
    app([calls("pay", to="ann\nbo"), "Finished."])
    _, screen = at_a_terminal(["run", "app.py:agent", "pay"], [("Approve?", "y\n")])
    assert "to:\r\n│ ann\r\n│ bo" in screen and ledger() == ["ann", "bo"]


def test_a_crash_in_a_write_is_resolved_by_a_person(app):
    server = app([calls("pay", to="crash"), "Paid."])
    cli("run", "app.py:agent", "pay", "--id", "t")
    cli("approve", "t")
    assert cli("resume", "t").returncode == -signal.SIGKILL
    unknown = cli("resume", "t")
    assert (unknown.returncode, "unknown" in unknown.stdout) == (3, True)
    assert cli("resolve", "t").returncode == 2
    cli("resolve", "t", "receipt 7")
    assert cli("resume", "t").returncode == 0
    assert (server.results(), ledger()) == (["receipt 7"], ["crash"])


def test_a_stopped_run_continues_with_a_larger_budget(app):
    app([calls("page", n=1), "So far: page 1.", "The end."])
    stopped = cli("run", "app.py:agent", "read", "--id", "t", "--budget", "cost=¥1,000, steps=2")
    assert (stopped.returncode, stopped.stdout) == (4, "So far: page 1.\n")
    assert cli("resume", "t", "--budget", "steps=9").stdout == "The end.\n"


def test_a_failure_and_a_hand_off_have_their_own_exit_codes(app):
    app([Raw(402, {"error": {"message": "Insufficient Balance"}}), calls("hand_off", reason="No idea.")])
    failed = cli("run", "app.py:agent", "hi", "--id", "t")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "Add credit" in failed.stderr
    assert cli("resume", "t").returncode == 5


@pytest.mark.parametrize(("how", "code", "status"), [("cancel", 6, "cancelled"), ("ctrl-c", 130, "failed")])
def test_steps_show_while_the_run_is_live_and_it_can_be_ended(app, how, code, status):
    app([calls("slow")])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its child
    with open("progress", "w") as progress:
        process = subprocess.Popen(
            [*COMMAND, "run", "app.py:agent", "go", "--id", "t"], stdout=progress, stderr=progress
        )
    try:
        until(lambda: Path("began").exists() and "step 1" in Path("progress").read_text())
        cli("cancel", "t") if how == "cancel" else process.send_signal(signal.SIGINT)
        assert process.wait(30) == code
    finally:
        process.kill()
    assert json.loads(cli("show", "t", "--json").stdout)["status"] == status


def test_chat_carries_the_conversation(app):
    server = app(["Hello Ann.", "Ann."])
    done = cli("chat", "app.py:agent", input="I am Ann\n\nWho am I?\n")
    assert (done.returncode, done.stdout) == (0, "Hello Ann.\nAnn.\n")
    assert [m["content"] for m in server.requests[1]["messages"][1:]] == ["I am Ann", "Hello Ann.", "Who am I?"]


def test_a_turn_behind_a_waiting_one_says_how_to_free_the_session(app):
    app([calls("pay", to="ann")])
    cli("run", "app.py:agent", "pay", "--id", "first", "--session", "s")
    busy = cli("run", "app.py:agent", "well?", "--session", "s")
    assert (busy.returncode, "approve first" in busy.stderr) == (3, True)


def test_runs_lists_and_filters_and_show_keeps_to_a_scope(app):
    app(["ok", calls("pay", to="ann")])
    assert json.loads(cli("runs", "--json").stdout) == []
    assert not Path(".tightrein").exists()
    cli("run", "app.py:agent", "one", "--id", "first")
    cli("run", "app.py:agent", "two", "--id", "second", "--scope", "ann")
    assert [line.split()[0] for line in cli("runs").stdout.splitlines() if line[0] != " "] == ["id", "second", "first"]
    assert [run["id"] for run in json.loads(cli("runs", "--status", "waiting", "--json").stdout)] == ["second"]
    assert "no run 'second'" in cli("show", "second").stderr
    assert "waiting" in cli("show", "second", "--scope", "ann").stdout


def test_text_from_users_and_models_stays_text(app):
    hostile = "[/bold] \x1b[2J\u202e:smile:"
    app([says(hostile, ("pay", {"to": hostile}))])
    _, screen = at_a_terminal(["run", "app.py:agent", hostile, "--id", "t"], [("Approve?", "\n")])
    for shown in (screen, cli("show", "t").stdout, cli("runs").stdout):
        assert "[/bold]" in shown
        assert "\x1b[2J" not in shown
        assert "\u202e" not in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["none.py:agent", "hi"], "no file"),
        (["none:agent", "hi"], "no module"),
        (["app.py:other", "hi"], "Try app.py:agent"),
        (["support:other", "hi"], "support:parcel"),
        (["app.py:agent", " "], "input is empty"),
        (["app.py:agent", "hi", "--budget", "lots"], "not an amount"),
        (["app.py:agent", "hi", "--budget", "step=3"], "no field 'step'"),
    ],
)
def test_bad_usage_is_named_without_a_traceback(app, words, message):
    server = app([])
    refused = cli("run", *words)
    assert (refused.returncode, server.requests) == (2, [])
    assert message in refused.stderr
    assert "Traceback" not in refused.stderr


def test_the_printed_command_run_twice_approves_nothing_new(app):
    app([calls("pay", to="ann"), calls("pay", to="bo")])
    printed = cli("run", "app.py:agent", "pay").stderr.splitlines()[-1]
    codes = [subprocess.run(printed, shell=True, capture_output=True, input=b"").returncode for _ in "12"]
    assert (codes, ledger()) == ([3, 2], ["ann"])
