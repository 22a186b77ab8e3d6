import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tightrein import ConfigError, Register, step, workflow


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


def test_a_run_sees_its_own_scope_and_journal():
    def first(name: str) -> str:
        return Register("first").claim({"name": name})["name"]

    @workflow(journal="other.db")
    async def greet(name: str) -> str:
        return await step(first, name)

    calls = [("Ana", "a"), ("Bo", "a"), ("Cy", "b")]
    assert [greet.run(name, scope=scope).output for name, scope in calls] == ["Ana", "Ana", "Cy"]
    assert (Register("first", "b", "other.db").get(), Register("first", "b").get()) == ({"name": "Cy"}, {})
