import pytest
from in_process import data, said

from tightrein import Agent, ConfigError, tool
from tightrein.testing import ScriptedModel, call


def test_notes_on_a_live_a_waiting_and_a_finished_run_disturb_nothing():
    @tool(effect="read")
    def look() -> str:
        return said("note", "r", "live", "--by", "ann")

    @tool(effect="write")
    def pay() -> str:
        return "paid"

    agent = Agent(ScriptedModel([call("look"), call("pay"), "Done."]), tools=[look, pay])
    waiting = agent.run("go", id="r")
    said("note", "r", "[red]waiting\x1b[2J")
    waiting.pending[0].approve()
    assert agent.resume("r").text == "Done."
    said("note", "r", "--bad")
    assert agent.run("go", id="r").text == "Done." and len(agent.model.requests) == 3
    notes = data("show", "r")["notes"]
    assert (notes[0]["by"], notes[0]["text"], notes[2]["verdict"]) == ("ann", "live", "bad")
    assert "[red]waiting\\x1b[2J" in said("show", "r") and "\\x1b" in said("notes")


def test_notes_are_found_by_words_in_any_language_by_verdict_and_by_scope():
    for scope, words in [("a", ["退款金额不对 100%", "--bad"]), ("b", ["Ｒefund was QUICK", "--good"])]:
        Agent(ScriptedModel("ok")).run("go", id="r", scope=scope)
        said("note", "r", *words, "--scope", scope)

    def scopes(*words):
        return [each["scope"] for each in data("notes", *words)]

    assert scopes() == ["b", "a"]
    assert scopes("金额") == scopes("%") == scopes("--bad") == scopes("--scope", "a") == ["a"]
    assert scopes("quick refund") == ["b"] and scopes("金额", "--scope", "b") == []


@pytest.mark.parametrize("words", [[" "], ["--good", "--bad"]])
def test_a_note_that_says_nothing_is_refused(words):
    with pytest.raises(ConfigError, match="--good or --bad"):
        said("note", "r", *words)
