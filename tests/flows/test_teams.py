import threading

import pytest
from loopback import calls, says

from tightrein import Agent, Block, Budget, ConfigError, HandOff, Price, SessionBusy, hand_off, hand_to, team, tool
from tightrein.testing import ScriptedModel, call


def member(name, script, *to, **options):
    tools = [*map(hand_to, to), *options.pop("tools", ())]
    return Agent(ScriptedModel(script), name=name, tools=tools, **options)


def passing(to):
    return call(hand_to(to).name, note="yours")


def sent(agent):
    return "\n".join(message.get("content") or "" for message in agent.model.requests[-1]["messages"])


def test_the_receiver_sees_the_conversation_and_keeps_it_until_it_hands_on():
    front = member("front", ["你好", passing("账单"), "再见", "Hello.", "Hello, Bo."], "账单")
    billing = member("账单", ["已开票", "明天寄出", passing("front")], "front")
    desk = team(front, billing)
    runs = [desk.run(said, session="s") for said in ("我是小安", "要发票", "何时寄？", "没事了")]
    assert [run.output for run in runs] == ["你好", "已开票", "明天寄出", "再见"]
    assert [[child.agent for child in run.children] for run in runs] == [
        ["front"],
        ["front", "账单"],
        ["账单"],
        ["账单", "front"],
    ]
    assert "我是小安" in sent(billing) and "明天寄出" in sent(front)
    for other in ({"session": "t"}, {"session": "s", "scope": "bo"}):
        assert desk.run("Hi", **other).text.startswith("Hello") and "小安" not in sent(front)


def test_without_a_session_the_receiver_sees_this_runs_work_and_no_other(serve):
    look = tool(lambda: "invoice 77", name="look", effect="read")
    server = serve([calls("look"), calls("hand_to_billing", note="n"), "It is 77.", "Hi."])
    billing = Agent(server.model(), name="billing", description="Invoices.")
    desk = team(Agent(server.model(), name="front", tools=[look, hand_to(billing)]), billing)
    assert desk.run("Which invoice?").output == "It is 77." and "invoice 77" in server.results()
    assert desk.run("Hi").output == "Hi." and len(server.requests[-1]["messages"]) == 2
    assert "Invoices." in str(server.requests[0]["tools"])


def test_ping_pong_ends_with_a_person():
    run = team(member("a", lambda _: passing("b"), "b"), member("b", lambda _: passing("a"), "a")).run("go")
    assert run.status == "handed_off" and "circle (a -> b -> a -> b)" in run.text and len(run.children) == 3


@pytest.mark.parametrize(("most", "status"), [(1, "handed_off"), (2, "done")])
def test_hand_overs_are_limited(most, status):
    agents = member("a", passing("b"), "b"), member("b", passing("c"), "c"), member("c", "ok")
    assert team(*agents, max_hand_overs=most).run("go").status == status


def refuse(text):
    raise HandOff("A person.")


@pytest.mark.parametrize("guard", [False, True])
def test_a_hand_off_to_a_person_outranks_one_to_an_agent(guard):
    reply = [passing("b")] if guard else [passing("b"), call("hand_off", reason="A person.")]
    first = member("a", [reply], "b", tools=[hand_off], output_guards=[refuse] * guard)
    run = team(first, member("b", [])).run("go")
    assert run.status == "handed_off" and "A person." in run.text and len(run.children) == 1


def no_secrets(text):
    if "secret" in text:
        raise Block("No.")


def test_the_receivers_guards_see_the_message_and_a_blocked_one_reaches_nobody():
    front = member("front", [passing("b"), "Hi."], "b")
    desk = team(front, member("b", [passing("front")], "front", input_guards=[no_secrets]))
    assert [desk.run(said, session="s").reason for said in ("secret one", "secret two")] == ["guard", "guard"]
    assert desk.run("Hello", session="s").output == "Hi." and "secret two" not in sent(front)


def test_a_receivers_approval_parks_the_turn_and_the_session():
    paid = []
    pay = tool(lambda order: paid.append(order), name="pay", effect="write")
    billing = member("b", [call("pay", order="A1"), "Paid.", "Welcome."], tools=[pay])
    desk = team(member("a", passing("b"), "b"), billing)
    (pending,) = desk.run("Refund A1", id="t", session="s").pending
    with pytest.raises(SessionBusy):
        desk.run("Well?", session="s")
    pending.approve()
    assert desk.resume("t").output == "Paid." and paid == ["A1"]
    assert desk.run("Thanks", session="s").output == "Welcome."


def test_one_budget_covers_every_member(serve):
    server = serve([says(None, ("hand_to_b", {"note": "n"}), usage=(100, 900)), "Answer."])
    model = server.model(price=Price(0, 1000), max_tokens=900)
    desk = team(Agent(model, name="a", tools=[hand_to("b")]), Agent(model, name="b"), budget=Budget(cost="$0.95"))
    run = desk.run("go")
    assert (run.status, run.reason, len(server.requests)) == ("stopped", "cost", 1)
    assert desk.resume(run.id, budget=Budget(cost=2)).output == "Answer."


def test_an_orchestrators_workers_run_together(serve):
    together = threading.Barrier(2, timeout=20)
    worker = Agent(serve(lambda _: f"part {together.wait()}").model(), name="worker")
    lead = member("lead", [[call("worker", input="甲"), call("worker", input="乙")], "Both."], tools=[worker])
    assert lead.run("go").output == "Both." and "part 0" in sent(lead) and "part 1" in sent(lead)


@pytest.mark.parametrize(
    ("agents", "words"),
    [
        (list, "takes agents"),
        (lambda: [[member("a", [])]], "takes agents"),
        (lambda: [member("a", []), member("a", [])], "same name"),
        (lambda: [member("a", [], "biling"), member("billing", [])], "'biling', but .* are: billing"),
        (lambda: [member("a", [], "a")], "are: none"),
    ],
)
def test_mistakes_are_reported_when_it_is_made(agents, words):
    with pytest.raises(ConfigError, match=words):
        team(*agents())
