import json
import subprocess
import sys
from typing import Literal

import pytest
from loopback import calls, delta, says, streams

from tightrein import (
    Agent,
    Budget,
    Cascade,
    ConfigError,
    Context,
    Fallback,
    FreshStart,
    Memory,
    Money,
    Price,
    RunFailed,
    StepDown,
    Tiers,
    tool,
)
from tightrein.events import Text, Withdrawn
from tightrein.testing import ScriptedModel

PRICES = {"small": Price(1, 2), "middle": Price(4, 8), "large": Price(10, 20)}
NOTES = json.dumps({"summary": "Pages were read.", "preferences": [], "facts": []})
AGAIN = calls("page", number=1)
PAY = calls("pay", order="A1")


@tool(effect="read")
def page(number: int) -> str:
    """Reads a page."""
    return f"Page {number}."


def is_right(answer):
    if answer != "right":
        raise ValueError("That is not it")


@pytest.fixture
def model(serve):
    """Makes a model whose name gives its price. `model.sent[name]` holds its requests."""

    def make(name, *script, **options):
        server = serve(script[0] if script and callable(script[0]) else script)
        make.sent[name] = server.requests
        return server.model(name, **{"price": PRICES.get(name, Price(1, 2)), **options})

    make.sent = {}
    return make


@pytest.fixture
def pay():
    def pay(order: str) -> str:
        """Pays an order."""
        declared.paid.append(order)
        return f"Paid {order}."

    declared = tool(pay, effect="write")
    declared.paid = []
    return declared


def path(run):
    return [step.model for step in run.steps]


def saved(run):
    return sum(saving.cost for saving in run.savings)


def on_large(*steps):
    return sum(PRICES["large"].of(step.usage) for step in steps)


def approved(agent, run):
    run.pending[0].approve()
    return agent.resume(run.id)


def test_the_plan_tier_takes_the_first_step_and_the_one_after_a_loop_warning(model):
    tiers = Tiers(
        plan=model("large", AGAIN, calls("page", number=2)),
        act=model("small", AGAIN, AGAIN, "Done."),
        classify=model("x"),
    )
    run = Agent(tiers, tools=[page]).run("Read")
    assert path(run) == ["large", "small", "small", "large", "small"]
    assert [saving.reason for saving in run.savings[:2]] == ["the plan tier", "the act tier"]
    assert saved(run) == on_large(*run.steps) - run.cost > 0


@pytest.mark.parametrize(
    ("output", "answer", "chosen"), [(Literal["a", "b"], "a", "small"), (bool, "true", "small"), (int, "1", "middle")]
)
def test_the_classify_tier_takes_a_choice_among_values(model, output, answer, chosen):
    tiers = Tiers(plan=model("large"), act=model("middle", answer), classify=model("small", answer))
    assert path(Agent(tiers, output=output).run("Which?")) == [chosen]


def test_summaries_and_memories_go_to_their_tier_and_their_saving_is_recorded(model):
    reads = (calls("page", number=number) for number in range(3))
    tiers = Tiers(act=model("large", *reads, "Done."), summarise=model("small", lambda _: NOTES))
    run = Agent(tiers, tools=[page], context=Context(every=2, keep=1), memory=Memory()).run("Read", scope="ann")
    assert {step.key[-2:] for step in run.steps if step.model == "small"} == {"s1", "m"}
    assert [saving.step for saving in run.savings] == [step.key for step in run.steps]
    assert saved(run) == on_large(*run.steps) - run.cost > 0


def test_a_cheap_answer_that_passes_is_kept(model):
    cascade = Cascade(model("small", says("right", usage=(100, 10))), model("large"), check=is_right)
    run = Agent(cascade).run("Hi")
    assert (run.output, run.cost, model.sent["large"]) == ("right", Money("0.00012"), [])
    assert [(each.measure, each.cost) for each in run.savings] == [("cascade", Money("0.00108"))]


async def is_even(number):
    return number % 2 == 0


@pytest.mark.parametrize(
    ("reply", "route", "agent", "why"),
    [
        (says("seven or so"), {}, {}, "does not fit the schema"),
        (says("7777"), {}, {"validate": is_even}, "failed a check"),
        (says("7777"), {"check": is_even}, {}, "failed a check"),
        (says(""), {}, {}, "empty"),
        (says("7777", finish="length"), {}, {}, "cut off"),
    ],
)
def test_a_failed_answer_escalates_is_billed_and_is_not_shown_to_the_next_model(model, reply, route, agent, why):
    run = Agent(Cascade(model("small", reply), model("large", "8"), **route), output=int, **agent).run("How many?")
    assert (run.output, path(run)) == (8, ["small", "large"])
    assert model.sent["large"][0]["messages"] == model.sent["small"][0]["messages"]
    assert run.cost == run.steps[0].cost + run.steps[1].cost
    assert saved(run) == -run.steps[0].cost < 0
    assert run.savings[-1].reason.startswith("escalated: ")
    assert why in run.savings[-1].reason


@pytest.mark.parametrize("reply", [calls("page", number="one"), calls("paeg", number=1)])
def test_a_call_that_cannot_be_made_escalates_and_saved_nothing(model, reply):
    run = Agent(Cascade(model("small", AGAIN, reply), model("large", "Done.")), tools=[page]).run("Read")
    assert path(run) == ["small", "small", "large"]
    assert "Page 1." in str(model.sent["large"])
    assert saved(run) == on_large(run.steps[0], run.steps[2]) - run.cost


def test_a_tool_that_fails_is_not_held_against_the_model(model):
    def flaky() -> str:
        raise OSError("The disk is full.")

    run = Agent(Cascade(model("small", calls("flaky"), "It failed."), model("large")), tools=[flaky]).run("Go")
    assert path(run) == ["small", "small"]


def test_a_loop_escalates_and_the_next_model_starts_with_a_clean_count(model):
    cascade = Cascade(model("small", *[AGAIN] * 3), model("middle", AGAIN, AGAIN, "Done."), model("large"))
    assert path(Agent(cascade, tools=[page]).run("Read")) == ["small"] * 3 + ["middle"] * 3


@pytest.mark.parametrize(
    "shape",
    [
        lambda a, b, c: Cascade(a, b, c),
        lambda a, b, c: Cascade(Cascade(a, b), c),
        lambda a, b, c: Cascade(a, Cascade(b, c)),
        lambda a, b, c: Tiers(act=Cascade(a, b, c)),
        lambda a, b, c: StepDown(Fallback(Cascade(a, b, c), a), a),
    ],
)
@pytest.mark.parametrize("level", [0, 1, 2])
def test_nested_routes_go_through_the_levels_and_count_each_saving_once(model, shape, level):
    models = (model(name, "right" if position == level else "wrong") for position, name in enumerate(PRICES))
    run = Agent(shape(*models), validate=is_right).run("Hi")
    assert (run.output, path(run)) == ("right", list(PRICES)[: level + 1])
    assert saved(run) == on_large(run.steps[-1]) - run.cost


def test_the_last_model_is_not_held_to_the_check_but_is_to_the_validator(model):
    assert Agent(Cascade(model("small", "a"), model("large", "b"), check=is_right)).run("Hi").output == "b"
    run = Agent(Cascade(model("small", "a"), model("large", "b", "c")), validate=is_right).run("Hi")
    assert (run.reason, run.text, path(run)) == ("output", "c", ["small", "large", "large"])


def test_a_check_that_breaks_fails_the_run(model):
    with pytest.raises(RunFailed, match="check= raised ZeroDivisionError"):
        Agent(Cascade(model("small", "a"), model("large"), check=lambda _: 1 / 0)).run("Hi")


def test_a_failed_answer_is_withdrawn_from_a_stream(model):
    def streaming(name, text):
        return model(name, streams(delta(content=text), delta("stop", (9, 3)), "[DONE]"))

    events = Agent(Cascade(streaming("small", "wrong"), streaming("large", "right"), check=is_right)).stream("Hi")
    shown = [getattr(each, "text", "withdrawn") for each in events if isinstance(each, Text | Withdrawn)]
    assert shown == ["wrong", "withdrawn", "right"]


def test_a_failed_answer_is_not_shown_to_the_wrap_up_or_to_a_later_turn(model):
    cascade = Cascade(model("small", "wrong", "right"), model("large", "Not done."), check=is_right)
    agent = Agent(cascade, tools=[page])
    assert agent.run("Hi", session="s", budget=Budget(steps=2)).text == "Not done."
    assert path(agent.run("And now?", session="s")) == ["small"]
    assert "wrong" not in str([model.sent["large"], model.sent["small"][1]])


def test_an_escalation_survives_a_resume(model, pay):
    checked = []

    def check(answer):
        checked.append(answer)
        return False

    run = Agent(Cascade(model("small", "wrong"), model("large", PAY), check=check), tools=[pay]).run("Pay")
    run = approved(Agent(Cascade(model("small"), model("large", "Paid."), check=check), tools=[pay]), run)
    assert (run.output, path(run), checked) == ("Paid.", ["small", "large", "large"], ["wrong"])
    assert "wrong" not in str(model.sent["large"])
    assert saved(run) == -run.steps[0].cost


def test_cached_answers_are_not_shared_between_different_checks():
    def answer(check):
        return Agent(Cascade(ScriptedModel("wrong"), ScriptedModel("right"), check=check), cache="1h").run("Hi").output

    assert [answer(None), answer(is_right)] == ["wrong", "right"]


@pytest.mark.parametrize("unpriced", ["small", "large"])
def test_an_unknown_price_is_an_unknown_saving(model, unpriced):
    models = (model(name, "a", **({"price": None} if name == unpriced else {})) for name in ("small", "large"))
    run = Agent(Cascade(*models, check=is_right)).run("Hi")
    assert [saving.cost for saving in run.savings[:2]] == [None, None]


def test_savings_convert_between_currencies(model):
    cheap = model("small", says("a", usage=(100, 10)), price=Price("¥7.25", "¥14.5"))
    assert saved(Agent(Cascade(cheap, model("large"))).run("Hi")) == Money("0.00108")


def endless(output):
    def reply(request):
        usage = len(json.dumps(request)) // 4, min(output, request["max_tokens"])
        asked = [("page", {"number": len(request["messages"])})] * ("tools" in request)
        return says(None if asked else "So far.", *asked, usage=usage)

    return reply


def test_a_run_steps_down_when_its_share_is_spent(model):
    route = StepDown(model("large", endless(1_000)), model("small", endless(1_000)), below=0.5)
    run = Agent(route, tools=[page], budget=Budget(cost=0.2, steps=8)).run("Read")
    assert path(run) == ["large"] * 5 + ["small"] * 3
    assert sum(step.cost for step in run.steps[:4]) < 0.1 < sum(step.cost for step in run.steps[:5])
    assert (run.savings[0].measure, run.savings[0].reason[2:]) == ("step down", "% of the budget is left")
    assert sum(each.cost for each in run.savings if each.measure == "step down") == on_large(*run.steps) - run.cost


@pytest.mark.parametrize("cost", [0.001, 0.008])
def test_a_call_that_does_not_fit_or_would_be_cut_short_steps_down(model, cost):
    run = Agent(StepDown(model("large"), model("small", "Hello.")), budget=Budget(cost=cost)).run("Hi")
    assert (run.output, run.savings[0].reason) == ("Hello.", "a call to large does not fit the budget")


def test_a_small_cap_of_the_model_s_own_does_not_step_down(model):
    route = StepDown(model("large", "Hello.", max_tokens=100), model("small"))
    assert path(Agent(route, budget=Budget(cost=0.008)).run("Hi")) == ["large"]


@pytest.mark.parametrize("cost", [0.004, 0.03, 0.06])
def test_the_ceiling_holds_over_both_models(model, cost):
    route = StepDown(model("large", endless(1_200)), model("small", endless(1_200)))
    run = Agent(route, tools=[page], budget=Budget(cost=cost, steps=500)).run("Read")
    assert (run.reason, path(run)[-1]) == ("cost", "small")
    assert cost * 0.7 < run.cost <= cost


def test_a_resume_with_more_budget_steps_up_again(model):
    agent = Agent(StepDown(model("large", "Done."), model("small", endless(1_200))), tools=[page])
    run = agent.run("Read", budget=Budget(cost=0.004))
    assert (run.reason, path(agent.resume(run.id, budget=Budget(cost=1)))[-1]) == ("cost", "large")


def test_a_failed_validator_starts_afresh_on_the_cheaper_model(model):
    route = FreshStart(model("large", AGAIN, "mistaken"), model("small", "right"))
    run = Agent(route, tools=[page], validate=is_right).run("Read")
    assert (run.output, path(run)) == ("right", ["large", "large", "small"])
    _, said = (each["content"] for each in model.sent["small"][0]["messages"])
    assert [words in said for words in ("Read", "That is not it", "mistaken", "Page 1.")] == [True, True, False, False]
    [saving] = run.savings
    assert (saving.measure, saving.cost) == ("fresh start", on_large(run.steps[2]) - run.steps[2].cost)


def test_there_is_only_one_fresh_start(model):
    run = Agent(FreshStart(model("large", "a"), model("small", "b")), validate=is_right).run("Hi")
    assert (run.reason, path(run)) == ("output", ["large", "small"])
    route = FreshStart(model("large", lambda _: AGAIN), model("small", *[AGAIN] * 5, "Stuck."))
    run = Agent(route, tools=[page]).run("Read")
    assert (run.reason, run.text, path(run)) == ("loop", "Stuck.", ["large"] * 3 + ["small"] * 6)
    assert [len(request["messages"]) for request in model.sent["small"][:4]] == [2, 4, 6, 9]


def test_a_fresh_start_lists_the_writes_and_never_repeats_them_across_resumes(model, pay):
    large = model("large", PAY, AGAIN, AGAIN, AGAIN)
    small = model("small", PAY, calls("pay", order="A2"), "Done.")

    def agent():
        return Agent(FreshStart(large, small), tools=[page, pay])

    run = approved(agent(), approved(agent(), agent().run("Pay")))
    assert (run.output, pay.paid, run.steps[4].calls[0].status) == ("Done.", ["A1", "A2"], "repeat")
    first, _, last = (request["messages"] for request in model.sent["small"])
    assert 'do not repeat it:\n- pay({"order":"A1"}) gave Paid A1.' in first[1]["content"]
    assert (len(first), last[:2], len(last)) == (2, first, 6)


@pytest.mark.parametrize(
    "shape",
    [
        lambda a, b, c, d: FreshStart(Cascade(a, b, c), d),
        lambda a, b, c, d: FreshStart(a, Cascade(b, c, d)),
        lambda a, b, c, d: FreshStart(Cascade(a, b), Cascade(c, d)),
        lambda a, b, c, d: Cascade(FreshStart(a, b), c, d),
        lambda a, b, c, d: Cascade(a, b, FreshStart(c, d)),
        lambda a, b, c, d: Cascade(FreshStart(Cascade(a, b), c), d),
    ],
)
def test_fresh_starts_and_cascades_nest_in_the_order_written(model, shape):
    models = (model(name, "right" if name == "d" else "wrong") for name in "abcd")
    run = Agent(shape(*models), validate=is_right).run("Hi")
    assert (run.output, path(run)) == ("right", list("abcd"))


def test_the_command_line_runs_a_route_and_shows_its_savings(folder):
    (folder / "app.py").write_text(
        "from tightrein import *\nfrom tightrein.testing import ScriptedModel\n"
        "small, large = ScriptedModel('4', name='small'), ScriptedModel([], name='large', price=Price(10, 20))\n"
        "agent = Agent(Rules({'hours': 'From 9 to 6.'}, otherwise=Cascade(small, large)))"
    )

    def cli(*words, said=""):
        done = subprocess.run([sys.executable, "-m", "tightrein", *words], input=said, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    chat = cli("chat", "app.py:agent", said="hours?\n")
    assert ("Rules(Cascade(small, large))" in chat, "From 9 to 6." in chat) == (True, True)
    cli("run", "app.py:agent", "2+2?", "--id", "r")
    assert "cascade at step 1: the cheapest model goes first" in cli("show", "r")


A, B = "deepseek:deepseek-flash", "deepseek:deepseek-v4-pro"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Cascade([A, B]), "each as an argument of its own"),
        (lambda: Fallback(A), "two models or more"),
        (lambda: Agent([A, B]), r"A list is not a model.*Fallback\(first, second\)"),
        (lambda: Tiers(act=(A, B)), "A tuple is not a model"),
        (lambda: Context(model=[A, B]), "A list is not a model"),
        (lambda: Memory(model=[A, B]), "A list is not a model"),
        (lambda: Tiers(act=None, plan=B), "None does not name a model"),
        (lambda: FreshStart(A, "flash"), "names no known provider"),
        (lambda: Cascade(A, B, check="short"), "must be a function"),
        (lambda: StepDown(A, B, below=30), "from 0 to 1"),
        (lambda: StepDown(A, B, below=True), "from 0 to 1"),
    ],
)
def test_a_mistake_in_a_route_is_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
