import re
from typing import Literal

import pytest
from loopback import calls
from pydantic import BaseModel

from tightrein import Agent, Budget, Cascade, ConfigError, Memory, Model, Money, Price, Rules, ToolError, tool
from tightrein.events import Finished, Text, ToolCalled, ToolReturned
from tightrein.testing import ScriptedModel

TRACK = re.compile(r"(?:track |查)(?P<parcel_id>P\d+)")
REFUND = re.compile(r"refund(?: (?P<order_id>A\d+))?")


@tool(effect="read")
def track(parcel_id: str) -> str:
    """Where a parcel is."""
    if parcel_id == "P0":
        raise ToolError("There is no such parcel.")
    return f"{parcel_id} is in Chengdu."


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(effect="write")
    def refund(order_id: str) -> str:
        """Pay an order back."""
        paid.append(order_id)
        return f"Refunded {order_id}."

    return refund


def test_a_rule_answers_with_no_request_and_no_budget(serve):
    server = serve([])
    rules = Rules({("opening hours", "营业时间"): "From 9 to 6.", "hours": "No."}, otherwise=server.model())
    run = Agent(rules, budget=Budget(cost=0, steps=0), memory=Memory(single_user=True)).run("Your opening hours?")
    assert (run.output, run.cost, run.usage.requests, server.requests) == ("From 9 to 6.", 0, 0, [])
    [saving] = run.savings
    assert (saving.step, saving.measure, saving.reason) == ("1", "rule", "the input has 'opening hours'")
    assert saving.tokens > 10
    assert saving.cost == Money("0.000001") * saving.tokens


@pytest.mark.parametrize(
    ("keyword", "said", "matches"),
    [
        ("hi", "Hi!", True),
        ("hi", "shipping", False),
        ("hi", "ｈｉ", True),
        ("hi", "ｓhiｐ", False),
        ("ＶＩＰ", "我是vip会员", True),
        ("营业时间", "请问营业时间是？", True),
        ("退款?", "能退款？", True),
        ("opening hours", "OPENING\n  hours", True),
        ("c++", "I write C++17", True),
        ("a.b", "axb", False),
        ("caf", "café", False),
        ("да", "когда", False),
        ("да", "Да, конечно", True),
        ("환불", "환불해 주세요", True),
    ],
)
def test_a_keyword_matches_whole_words_in_any_case_and_width(keyword, said, matches):
    run = Agent(Rules({keyword: "rule"}, otherwise=ScriptedModel("model"))).run(said)
    assert (run.output, len(run.savings)) == (("rule", 1) if matches else ("model", 0))


@pytest.mark.parametrize("said", ["track P12", "帮我查P12吧", "查Ｐ１２", "track P1２"])
def test_named_groups_are_the_arguments_of_a_tool(serve, said):
    server = serve([])
    assert Agent(Rules({TRACK: track}, otherwise=server.model())).run(said).output == "P12 is in Chengdu."
    assert server.requests == []


def test_groups_are_validated_and_free_text_keeps_its_punctuation():
    def note(count: int, text: str) -> str:
        return f"{count + 1} {text}"

    rules = Rules({re.compile(r"记(?P<count>\d+)：(?P<text>.+)"): note}, otherwise=ScriptedModel([]))
    assert Agent(rules).run("记４：好，谢谢！").output == "5 好，谢谢！"


def test_with_no_groups_a_tool_of_one_parameter_gets_the_input():
    class Desk:
        def file(self, text: str) -> str:
            return f"Filed: {text}"

    desk = Desk()
    rules = Rules({"complaint": desk.file, "投诉": desk.file}, otherwise=ScriptedModel([]))
    assert Agent(rules).run("我要投诉").output == "Filed: 我要投诉"


def test_a_group_that_did_not_match_is_not_filled_with_the_input(serve, refund):
    run = Agent(Rules({REFUND: refund}, otherwise=serve(["Which order?"]).model())).run("refund me")
    assert (run.pending, run.output) == ([], "Which order?")


def test_a_rule_can_choose_the_model_for_the_whole_run(serve):
    usual, dear = serve(["Hello."]), serve([calls("track", parcel_id="P1"), "Read."])
    agent = Agent(Rules({"contract": dear.model(price=Price(10, 20))}, otherwise=usual.model()), tools=[track])
    run = agent.run("Read this contract")
    assert (run.output, len(dear.requests), usual.requests) == ("Read.", 2, [])
    assert sum(saving.cost for saving in run.savings) == run.cost * -0.9
    assert agent.run("Hi").output == "Hello."


def test_a_write_behind_a_rule_waits_for_approval_and_happens_once(serve, refund, paid):
    server = serve([])

    def agent():
        return Agent(Rules({REFUND: refund}, otherwise=Cascade(server.model(), server.model(), check=lambda _: False)))

    run = agent().run("refund A1", id="r")
    assert (run.pending[0].arguments, agent().resume("r").status, paid) == ({"order_id": "A1"}, "waiting", [])
    run.pending[0].approve(by="lead")
    assert agent().resume("r").output == "Refunded A1."
    run = agent().run("refund A1", id="r")
    assert (run.output, paid, len(run.savings), server.requests) == ("Refunded A1.", ["A1"], 1, [])


def test_a_rejected_write_is_left_to_the_model_to_explain(serve, refund, paid):
    server = serve(["It was turned down."])
    agent = Agent(Rules({REFUND: refund}, otherwise=server.model()))
    agent.run("refund A1", id="r").pending[0].reject("Too old.")
    assert (agent.resume("r").output, paid) == ("It was turned down.", [])
    assert "Too old." in str(server.requests[0]["messages"])


def test_a_rule_whose_tool_fails_has_saved_nothing_even_across_a_resume(serve):
    server = serve(["I cannot find it."])
    agent = Agent(Rules({TRACK: track}, otherwise=server.model()))
    assert agent.run("track P0", id="r", budget=Budget(steps=0)).reason == "steps"
    run = agent.resume("r", budget=Budget(steps=2))
    assert run.output == "I cannot find it."
    assert "no such parcel" in str(server.requests[0]["messages"])
    claimed, taken_back = run.savings
    assert (taken_back.tokens, taken_back.cost) == (-claimed.tokens, -claimed.cost)


def test_the_model_cannot_call_the_tool_of_a_rule(serve, refund, paid):
    server = serve([calls("refund", order_id="A1"), "I cannot."])
    run = Agent(Rules({REFUND: refund}, otherwise=server.model()), tools=[track]).run("Pay A1 back")
    assert [each["function"]["name"] for each in server.requests[0]["tools"]] == ["track"]
    assert (run.output, run.pending, paid) == ("I cannot.", [], [])
    assert "no tool 'refund'" in server.results()[0]


def test_the_answer_of_a_rule_is_typed_like_any_other(serve):
    class Place(BaseModel):
        city: str

    def where() -> Place:
        return Place(city="成都")

    agent = Agent(Rules({"where": where, "home": Place(city="Xi'an")}, otherwise=ScriptedModel([])), output=Place)
    assert [agent.run(said).output for said in ("where?", "home?")] == [Place(city="成都"), Place(city="Xi'an")]
    rules = Rules({"lottery": "spam", "prize": "junk"}, otherwise=serve(["spam"]).model())
    sorter = Agent(rules, output=Literal["spam", "ham"])
    runs = [sorter.run(said) for said in ("A lottery!", "A prize!")]
    assert [(run.output, run.usage.requests) for run in runs] == [("spam", 0), ("spam", 1)]
    assert Agent(Rules({"lottery": False}, otherwise=ScriptedModel([])), output=bool).run("lottery").output is False


def test_a_session_shows_the_model_what_rules_answered(serve):
    server = serve(["Tomorrow."])
    agent = Agent(Rules({TRACK: track, "hours": "From 9 to 6."}, otherwise=server.model()))
    answers = [agent.run(said, session="s").output for said in ("hours?", "track P1", "When will it come?")]
    assert answers == ["From 9 to 6.", "P1 is in Chengdu.", "Tomorrow."]
    [request] = server.requests
    assert [each["content"] for each in request["messages"] if each["role"] == "assistant"] == answers[:2]


def test_a_stream_carries_the_call_and_the_answer_of_a_rule():
    agent = Agent(Rules({TRACK: track, "hours": "From 9 to 6."}, otherwise=ScriptedModel([])))
    assert [each.text for each in agent.stream("hours?") if isinstance(each, Text)] == ["From 9 to 6."]
    events = list(agent.stream("track P1"))[-4:]
    assert [type(each) for each in events] == [ToolCalled, ToolReturned, Text, Finished]
    assert events[2].text == "P1 is in Chengdu."


def test_cached_answers_are_not_shared_between_different_rules():
    def answer(flags):
        rules = Rules({re.compile("hi", flags): "rule"}, otherwise=ScriptedModel("model"))
        return Agent(rules, cache="1h").run("HI").output

    assert [answer(re.IGNORECASE), answer(0)] == ["rule", "model"]


def move(source: str, target: str) -> str:
    return f"{source} {target}"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([("hi", "Hello")], "takes a dict"),
        ({" ": "Hello"}, "key is a keyword"),
        ({(): "Hello"}, "key is a keyword"),
        ({re.compile(b"hi"): "Hello"}, "key is a keyword"),
        ({"hi": None}, "answer is empty"),
        ({"hi": "deepseek:deepseek-flash"}, r'write Model\("deepseek:deepseek-flash"\)'),
        ({"hi": Agent(Model("deepseek:deepseek-flash"))}, "not an agent"),
        ({re.compile(r"(?P<parcel>P\d+)"): track}, "'parcel', which the tool 'track' does not take"),
        ({"move": move}, "nothing gives it 'source'"),
        ({re.compile(r"move (?P<source>\w+)"): move}, "nothing gives it 'target'"),
    ],
)
def test_a_mistake_in_a_rule_is_reported_when_the_agent_is_made(rules, message):
    with pytest.raises(ConfigError, match=message):
        Agent(Rules(rules, otherwise=ScriptedModel([])))
