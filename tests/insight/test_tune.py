import json
import runpy
import sys
from pathlib import Path

import pytest
from loopback import Raw, calls
from typer.testing import CliRunner
from windowed import OVERFLOW

from tightrein import ConfigError, Tiers
from tightrein.cli.commands import app
from tightrein.insight.agreement import agree
from tightrein.messages import Reply
from tightrein.testing import call

APP = '''
from pathlib import Path
from tightrein import Agent, Model, Price, tool

@tool(effect="write", approve=False)
def refund(order: str) -> str:
    """Pay back."""
    with open("ledger", "a") as ledger:
        ledger.write(order + "\\n")
    return "Paid " + order

dear, cheap, middling, dearer = (
    Model(name, base_url="{url}", price=Price(rate, rate), retries=0)
    for name, rate in [("dear", 10), ("cheap", 1), ("middling", 5), ("dearer", 20)]
)
unpriced = Model("unheard-of", base_url="{url}")
agent = Agent(dear, name="clerk", tools=[refund])
'''
ROLES = """
from windowed import pages
from tightrein import Agent, Context, planner, workflow
from tightrein.testing import ScriptedModel, call

sorter = Agent(ScriptedModel("true"), name="sorter", output=bool)
script = [call("page", n=1), call("page", n=2), "A page.", "Read."]
reader = Agent(ScriptedModel(script), name="reader", tools=[pages()], context=Context(each_step=True))
team = planner(ScriptedModel(lambda _: "Done."), name="team", steps=["Look."], tools=[pages()])

@workflow
async def app(text: str) -> None:
    for each in (sorter, reader, team):
        await each.arun(text)
"""


class Shop:
    """Every model does as `dear` does, but where `differs` gives another reply."""

    def __init__(self, serve):
        self.differs = lambda model, role, order: None
        self.server = serve(self._answer)
        Path("shop.py").write_text(APP.format(url=self.server.url))
        self.names = runpy.run_path("shop.py")

    def _answer(self, request):
        order = [each["content"] for each in request["messages"] if each["role"] == "user"][-1]
        role = "act" if request["messages"][-1]["role"] == "tool" else "plan"
        usual = f"Order {order} was refunded." if role == "act" else calls("refund", order=order)
        return self.differs(request["model"], role, order) or usual

    def record(self, count, **options):
        for number in range(count):
            self.names["agent"].run(f"A{number}", **options)
        self.server.requests.clear()
        self.server.billed.clear()

    def tune(self, *words, models=("cheap",)):
        return CliRunner().invoke(app, ["tune", "shop.py", "--try", *(f"shop.py:{m}" for m in models), *words])

    def facts(self, *words, **options):
        facts = json.loads(self.tune("--json", *words, **options).stdout)
        return facts | {kind["role"]: kind for kind in facts["kinds"]}


@pytest.fixture
def shop(serve, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield Shop(serve)
    for name in ("shop", "_target_shop"):
        sys.modules.pop(name, None)


def test_each_role_goes_to_the_cheapest_model_that_agrees_and_nothing_changes(shop):
    shop.record(20)
    shop.differs = lambda model, role, _: (model, role) == ("cheap", "plan") and calls("refund", order="B")
    runs = ["runs", "--json", "--limit", "99"]
    before = CliRunner().invoke(app, runs).stdout, Path("ledger").read_text()
    facts = shop.facts("--agreement", "0.7", models=("middling", "cheap"))
    assert (CliRunner().invoke(app, runs).stdout, Path("ledger").read_text()) == before

    assert [(facts[role]["model"], facts[role]["verdict"]) for role in ("plan", "act")] == [
        ("middling", "confirmed"),
        ("cheap", "confirmed"),
    ]
    assert facts["act"]["tried"][1]["held_out"]["interval"] == pytest.approx([0.7225, 1], abs=1e-4)
    code = facts["routing"]["clerk"]
    assert code == "Tiers(act=cheap, plan=middling, summarise=current, classify=current)"
    bills = zip(shop.server.requests, shop.server.billed, strict=True)
    spent = sum(sum(bill.values()) * {"cheap": 1, "middling": 5}[request["model"]] for request, bill in bills)
    assert facts["cost"] == pytest.approx(spent / 1e6)

    route = eval(code, shop.names | {"Tiers": Tiers, "current": shop.names["dear"]})
    tuned = shop.names["Agent"](route, tools=[shop.names["refund"]])
    cost = sum(float(tuned.run(f"A{number}").cost) for number in range(20))
    assert facts["recorded_cost"] - facts["saving"] == pytest.approx(cost, rel=0.02)

    out = shop.tune().stdout
    assert "model = Tiers(act=cheap, plan=current, summarise=current, classify=current)" in out
    assert "interval reaches lower" in out
    assert "clerk, plan: stays" in out


def test_the_halves_are_split_by_run_and_the_held_out_one_can_refuse_but_not_choose(shop):
    shop.record(30)

    def asked(seed):
        shop.server.requests.clear()
        shop.tune("--sample", "20", "--seed", seed)
        orders = [request["messages"][1]["content"] for request in shop.server.requests]
        return set(orders[::2]), set(orders[1::2])

    choosing, held = asked("1")
    assert (len(choosing), len(held), choosing & held) == (10, 10, set())
    assert asked("1") == (choosing, held) != asked("2")
    shop.differs = lambda model, _, order: model == "cheap" and order in held and OVERFLOW
    facts = shop.facts("--sample", "20", "--seed", "1", models=("cheap", "middling"))
    assert (facts["act"]["model"], facts["act"]["verdict"], facts["routing"]) == ("cheap", "failed", {})


def test_a_model_that_agrees_but_costs_more_is_not_chosen(shop):
    shop.record(20)
    assert shop.facts(models=("dearer",))["act"]["verdict"] == "none"


@pytest.mark.parametrize(("count", "options"), [(19, {}), (20, {"session": "one"})])
def test_with_too_few_independent_steps_it_says_so_and_spends_nothing(shop, count, options):
    shop.record(count, **options)
    assert "too few steps" in shop.tune().stdout
    assert shop.server.requests == []


def test_its_budget_holds_and_an_outage_is_not_taken_for_disagreement(shop):
    shop.record(20)
    result = shop.tune("--budget", "0.002", "--json")
    assert (result.exit_code, json.loads(result.stdout)["stopped"]) == (4, "cost")
    assert 0 < sum(sum(bill.values()) for bill in shop.server.billed) <= 2_000
    shop.server.requests.clear()
    assert (shop.tune("--budget", "steps=3").exit_code, len(shop.server.requests)) == (4, 3)
    shop.differs = lambda *_: Raw(503, {"error": {"message": "Busy."}})
    result = shop.tune()
    assert (result.exit_code, "Busy." in result.stderr, "stays" in result.stdout) == (1, True, False)


def test_no_scope_is_sampled_unasked(shop):
    shop.record(2, scope="ann")
    shop.record(1, scope="bob")
    assert "no run of 'clerk' without a scope" in str(shop.tune().exception)
    assert (shop.facts("--scope", "ann")["runs"], shop.facts("--all-scopes")["runs"]) == (2, 3)


@pytest.mark.parametrize(
    ("model", "words", "said"),
    [
        ("unpriced", (), "No price is known"),
        ("agent", (), "has no Model named"),
        ("cheap", ("--agreement", "90"), "must be a share"),
        ("cheap", (), "has no run of"),
    ],
)
def test_bad_input_is_named_and_makes_no_journal(shop, model, words, said):
    error = shop.tune(*words, models=(model,)).exception
    assert isinstance(error, ConfigError)
    assert said in str(error)
    assert not Path(".tightrein").exists()


def calling(*made):
    return Reply(calls=made)


@pytest.mark.parametrize(
    ("recorded", "new", "typed", "agreed"),
    [
        (calling(call("a", x=1, y=2), call("b")), calling(call("b"), call("a", y=2, x=1)), False, True),
        (calling(call("a", x=1)), calling(call("a", x=2)), False, False),
        (calling(call("a")), calling(call("a"), call("a")), False, False),
        (calling(call("a")), Reply("a"), False, False),
        (Reply('{"value": "lost"}'), Reply("lost"), True, True),
        (Reply('{"a": 1, "b": null}'), Reply('So:\n```json\n{"a": 1.0}\n```'), True, True),
        (Reply('{"city": "New York"}'), Reply('{"city": "York"}'), True, False),
        (Reply('{"a": 1}'), Reply('{"a": 1'), True, False),
        (Reply("We refunded your order."), Reply("Your order was refunded"), False, True),
        (Reply("We refunded 20 dollars today."), Reply("We refunded 200 dollars today."), False, False),
        (Reply("包裹已经到达成都。"), Reply("您的包裹已到达成都"), False, True),
        (Reply("No."), Reply("Yes."), False, False),
        (Reply("Refunded."), Reply("Refunded.", cut=True), False, False),
    ],
)
def test_what_counts_as_agreement(recorded, new, typed, agreed):
    assert agree(recorded, new, typed=typed) is agreed


def test_kinds_are_the_roles_that_tiers_would_route(shop):
    Path("roles.py").write_text(ROLES)
    runpy.run_path("roles.py")["app"].run("Go")
    result = CliRunner().invoke(app, ["tune", "roles.py", "--try", "shop.py:cheap", "--json"])
    sys.modules.pop("roles")
    assert {(kind["agent"], kind["role"]) for kind in json.loads(result.stdout)["kinds"]} == {
        ("sorter", "classify"),
        *(("reader", role) for role in ("plan", "act", "summarise")),
        *(("team", role) for role in ("plan", "act")),
    }
