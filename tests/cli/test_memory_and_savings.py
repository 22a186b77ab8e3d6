import json
import subprocess
import sys
from pathlib import Path

import pytest
from loopback import says

from tightrein import Agent, Memory, Money, Usage
from tightrein.journal.entries import ModelIntent, ModelResult, Saved, encode
from tightrein.journal.store import open_store
from tightrein.messages import Reply
from tightrein.testing import ScriptedModel

APP = """
from tightrein import Agent, Memory, Model
agent = Agent(Model("m", base_url="{url}"), memory=Memory())
"""
MEMORY = Memory(single_user=True)


def cli(*words):
    return subprocess.run([sys.executable, "-m", "tightrein", *words], input="", capture_output=True, text=True)


def listed(*words):
    return [(each["scope"], each["topic"]) for each in json.loads(cli("memory", "--json", *words).stdout)]


@pytest.fixture
def facts():
    for scope, topic in [(None, "pet"), ("ann", "pet"), ("ann", "居住地"), ("bob", "pet")]:
        MEMORY.add(topic, "住在柏林。", scope=scope)


def test_memory_lists_one_scope_or_all(facts):
    assert sorted(listed("--scope", "ann")) == [("ann", "pet"), ("ann", "居住地")]
    assert [scope for scope, _ in listed()] == [None, "ann", "ann", "bob"]
    assert cli("memory", "--scope", "bob").stdout.count("住在柏林。") == 1


def test_forget_stays_in_its_scope(facts):
    assert cli("forget", "居住地", "--scope", "ann").returncode == 0
    assert "Forgot 1 fact without a scope" in cli("forget", "--all").stderr
    assert cli("forget", "--all", "--scope", "bob").returncode == 0
    assert listed() == [("ann", "pet")]


@pytest.mark.parametrize(("words", "code"), [([], 2), (["pet", "--all"], 2), (["--all", "--scope="], 2), (["car"], 1)])
def test_an_unclear_forget_forgets_nothing(facts, words, code):
    done = cli("forget", *words)
    assert (done.returncode, done.stderr.startswith("Error: "), len(listed())) == (code, True, 4)


def test_db_names_the_journal_and_none_is_created(folder):
    assert listed() == [] and "No such facts" in cli("memory").stderr and list(folder.iterdir()) == []
    MEMORY.add("pet", "A cat.", journal="own.db")
    assert listed("--db", "own.db") == [(None, "pet")]
    assert cli("forget", "pet", "--db", "own.db").returncode == 0 and MEMORY.facts(journal="own.db") == []


def test_a_fact_is_shown_as_text():
    MEMORY.add("[red]pet", "\x1b[2J[/b] :cat:")
    shown = cli("memory").stdout
    assert "[red]pet" in shown and r"\x1b[2J[/b] :cat:" in shown and "\x1b" not in shown


def test_the_memory_call_is_labelled_and_is_never_the_answer(serve):
    MEMORY.add("language", "Use English.", kind="preference", scope="ann")
    server = serve(["Hello.", says('{"facts": [{"topic": "pet", "text": "A cat."}]}', usage=(321, 9))])
    Path("app.py").write_text(APP.format(url=server.url))
    done = cli("run", "app.py:agent", "I have a cat.", "--id", "r", "--scope", "ann")
    assert done.stdout == "Hello.\n" and "memory  321 in" in done.stderr and "done, 1 step," in done.stderr
    assert "A cat." not in done.stderr and ("ann", "pet") in listed()
    shown = cli("show", "r", "--scope", "ann").stdout
    assert "recalled  language: Use English." in shown and 'noted: {"facts"' in shown and "text  Hello." in shown


def test_show_labels_every_aside_and_lists_the_savings():
    Agent(ScriptedModel("Hello.")).run("Hi.", id="r")
    entries = [
        Saved("3", "mask", "old [b]results\x1b", 12_000, Money("¥0.25")),
        Saved("4", "cascade", "escalated", -300, Money(-0.5)),
        Saved("5", "rule", "matched"),
    ]
    for key in ("0d0-0-9000", "3s1", "3e", "4w", "4q"):
        entries += [ModelIntent(key, "m", Usage()), ModelResult(key, Usage(), reply=Reply("Aside."))]
    rows = [(encode(entry),) for entry in entries]
    open_store().database.write(lambda db: db.executemany("INSERT INTO entries (run, body) VALUES (1, ?)", rows))
    shown = " ".join(cli("show", "r").stdout.split())
    for label in ("reading a part of the input", "summary at step 3", "summary of step 3", "wrap-up", "aside 4q"):
        assert label in shown
    assert shown.count("noted: Aside.") == 4 and "done, 2 steps" in shown
    assert r"mask at step 3: old [b]results\x1b 12,000 tokens saved, ¥0.250000 saved" in shown
    assert "300 tokens more, $0.500000 more" in shown
    run = json.loads(cli("show", "r", "--json").stdout)
    assert [step["purpose"] for step in run["steps"]] == [
        "step",
        "reading",
        "summary",
        "step summary",
        "wrap-up",
        "aside",
    ]
    assert run["savings"][1] == {
        "step": "4",
        "measure": "cascade",
        "reason": "escalated",
        "tokens": -300,
        "cost": -0.5,
        "currency": "USD",
    }
    assert run["savings"][2]["cost"] is None
