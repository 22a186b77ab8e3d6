from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pytest
from loopback import calls, says
from pydantic import BaseModel, Field

from tightrein import Agent, ConfigError, NoOutput, RunFailed, tool
from tightrein.testing import ScriptedModel


class Refund(BaseModel):
    order: str
    amount: Decimal = Field(gt=0)


@dataclass
class Question:
    ask: str


class Tree(BaseModel):
    children: list["Tree"]


GOOD = '{"order": "A1", "amount": 5}'
REFUND = Refund(order="A1", amount=5)


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        (Refund, GOOD, REFUND),
        (Refund, f"```json\n{GOOD}\n```", REFUND),
        (Refund, f'<thinking>maybe {{"order": "B2", "amount": 1}}</thinking>{GOOD}', REFUND),
        (Refund, f'Sure [see "below"]: {GOOD}. Anything else?', REFUND),
        (Refund, "答案是：｛“order”：“A1”，“amount”：5｝。", REFUND),
        (Refund, '{"order": 1, "amount": "5", "mood": "glad",}', Refund(order="1", amount=5)),
        (Question, 'Here: {"ask": "a }?"}', Question("a }?")),
        (Question, '{"ask": "is </think> a tag?"}', Question("is </think> a tag?")),
        (list[int], '{"value": [1, "2"]}', [1, 2]),
        (list[Tree], '[{"children": [{"children": []}]}]', [Tree(children=[Tree(children=[])])]),
        (Refund | Question, '{"value": {"ask": "which?"}}', Question("which?")),
        (Refund | None, '{"value": null}', None),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Literal["是", "否"], "是。", "是"),
        (int, "42", 42),
        (float, ".5", 0.5),
        (list[int], "Per the report [1], the ids are: [4, 5]", [4, 5]),
    ],
)
def test_an_answer_is_found_and_repaired_by_rule_with_no_second_call(kind, written, value):
    agent = Agent(ScriptedModel([written]), output=kind)
    assert agent.run("go", id="t").output == agent.get("t").output == agent.run("go", id="t").output == value


@pytest.mark.parametrize(
    ("kind", "written", "told"),
    [
        (Refund, '{"order": "A1", "amount": -5}', "amount: Input should be greater than 0"),
        (Refund, "I cannot say.", "not JSON"),
        (Refund, f"{GOOD} or else {GOOD.replace('A1', 'B2')}", "several answers"),
        (Refund, f'{{"refunds": [{GOOD}, ', "not JSON"),
        (int, "true", "not a boolean"),
    ],
)
def test_a_wrong_answer_is_asked_for_once_more_and_then_stops_the_run(kind, written, told):
    model = ScriptedModel([written, written, GOOD if kind is Refund else "7"])
    agent = Agent(model, output=kind)
    run = agent.run("go")
    assert (run.status, run.reason, len(model.requests)) == ("stopped", "output", 2)
    assert told in model.requests[1]["messages"][-1]["content"]
    with pytest.raises(NoOutput, match="output"):
        run.output  # noqa: B018
    assert agent.resume(run.id).output in (REFUND, 7)


class Filter(BaseModel):
    city: str | None = None


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        (Refund, f'Draft: {GOOD}. Sorry, it is {{"order": "A1", "amount": -1}}'),
        (Refund, f'Draft {GOOD} final {{"order": "A1", "amount": 59'),
        (Refund, f"<thinking>maybe {GOOD}"),
        (list[int], "No order matches, see [2]."),
        (list[str], "- [ ] milk\n- [ ] eggs"),
        (Refund | str, '{"value": {"order": "A1", "amount": 59'),
        (Filter, '{"properties": {"city": "Paris"}}'),
    ],
)
def test_a_draft_a_citation_or_a_fragment_is_not_taken_for_the_answer(kind, written):
    assert Agent(ScriptedModel([written] * 2), output=kind).run("go").reason == "output"


def test_both_attempts_are_charged(serve):
    server = serve([says("{}", usage=(100, 20)), says(GOOD, usage=(130, 10))])
    run = Agent(server.model(), output=Refund).run("go")
    assert (run.output, run.usage.input_tokens, run.usage.output_tokens, run.usage.requests) == (REFUND, 230, 30, 2)


def test_a_validator_can_send_the_answer_back_and_tools_still_run(serve):
    def small(refund):
        if refund.amount > 5:
            raise ValueError("at most 5")

    server = serve([calls("look"), GOOD.replace("5", "9"), GOOD])
    run = Agent(server.model(), tools=[tool(lambda: 5, name="look")], output=Refund, validate=small).run("go")
    assert run.output == REFUND
    assert "at most 5" in server.requests[2]["messages"][-1]["content"]
    assert not any("tool_choice" in request for request in server.requests)


def test_a_broken_validator_fails_the_run_and_the_paid_answer_is_kept():
    with pytest.raises(RunFailed, match="validate= raised ZeroDivisionError"):
        Agent(ScriptedModel([GOOD]), output=Refund, validate=lambda _: 1 / 0).run("go", id="t")
    assert Agent(ScriptedModel([]), output=Refund).resume("t").output == REFUND


def test_finish_writes_the_text_and_leaves_the_output():
    agent = Agent(ScriptedModel([GOOD]), output=Refund, finish=lambda run: f"Paid {run.output.amount}.")
    run = agent.run("go")
    assert (run.text, run.output) == ("Paid 5.", REFUND)


def test_a_type_that_json_cannot_carry_is_refused():
    with pytest.raises(ConfigError, match="output="):
        Agent(ScriptedModel([]), output=BaseException)
