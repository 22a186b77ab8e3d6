import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from terminal import cli

from tightrein import ConfigError, Register, step, tool, workflow
from tightrein.insight.evals import evaluate


def test_each_key_has_one_claimant(each_journal):
    sent, keys = Register("sent"), [f"item {number}" for number in range(450)]
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda who: sent.claim(dict.fromkeys(keys, who)), "abcd"))
    assert all(each == sent.get(keys) for each in seen) and list(seen[0]) == keys


def test_values_are_json_and_change_only_as_expected(each_journal):
    marks = Register("marks")
    assert marks.get() == {}
    assert marks.put({"a": "nul\0 中", "b": {"n": [1]}}) == {"a": "nul\0 中", "b": {"n": [1]}}
    assert marks.put({"a": 1, "b": 2, "c": 3}, expecting={"n": [1]}) == {"a": "nul\0 中", "b": 2}
    marks.drop(["a"], older_than="1h")
    assert (marks.get(), Register("other").get()) == ({"b": 2}, {})
    time.sleep(0.02)
    marks.drop(older_than=0.01)
    assert marks.get() == {}
    with pytest.raises(ConfigError, match="Hash it"):
        marks.get(["x" * 513])
    with pytest.raises(ConfigError, match="list of keys"):
        marks.drop("ab")
    marks.put({"pair": (1, 2)})
    assert marks.put({"pair": "moved"}, expecting=(1, 2)) == {"pair": "moved"}


def test_each_trial_of_an_eval_has_an_empty_register_and_leaves_the_real_one(folder):
    @tool(effect="read")
    def note(name: str) -> list[str]:
        before = [*Register("seen").get()]
        Register("seen").put({name: 1})
        return before

    @workflow
    async def greet(name: str) -> str:
        return f"knew {await step(note, name)}"

    greet.run("Ana")
    (folder / "cases.yaml").write_text("- {input: Bo, contains: 'knew []'}")
    assert asyncio.run(evaluate(greet, "cases.yaml", repeat=3, concurrency=1)).cases[0].passed == 3
    assert Register("seen").get() == {"Ana": 1}


def test_copying_a_journal_takes_its_registers(postgres):
    Register("sent", "ann", "old.db").put({"条目": {"n": 1}})
    assert cli("copy", "old.db", postgres).returncode == 0
    copied = Register("sent", "ann", postgres)
    copied.drop(older_than="1h")
    assert copied.claim({"条目": "again"}) == {"条目": {"n": 1}}


def test_a_run_sees_its_own_scope_and_journal():
    def first(name: str) -> str:
        return Register("first").claim({"name": name})["name"]

    @workflow(journal="other.db")
    async def greet(name: str) -> str:
        return await step(first, name)

    calls = [("Ana", "a"), ("Bo", "a"), ("Cy", "b")]
    assert [greet.run(name, scope=scope).output for name, scope in calls] == ["Ana", "Ana", "Cy"]
    assert (Register("first", "b", "other.db").get(), Register("first", "b").get()) == ({"name": "Cy"}, {})
