"""Approval fails closed, and what was recorded outranks newer code."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from loopback import calls, says
from pydantic import Field

from tightrein import Agent, AlreadyDecided, Diverged, NoOutput, ToolError, tool


@pytest.fixture
def paid():
    return []


@pytest.fixture
def cashier(serve, paid):
    """Makes agents that share one script, as successive versions of a program would."""

    def refund(amount: int):
        paid.append(amount)
        return f"Paid {amount}."

    def make(*script, function=refund, **options):
        make.server = serve([*script, "Done."]) if script else make.server
        tools = [tool(function, **{"name": "refund", "effect": "write", **options})] if function else []
        return Agent(make.server.model(), tools=tools)

    return make


def test_a_write_waits_for_approval_and_then_runs_once(cashier, paid):
    agent = cashier(calls("refund", amount="5"))
    for run in (agent.run("Go.", id="r"), agent.resume("r"), agent.run("Go.", id="r")):
        assert [(p.kind, p.tool, p.arguments) for p in run.pending] == [("approval", "refund", {"amount": 5})]
    assert (run.status, run.text, paid) == ("waiting", 'Waiting for approval of refund({"amount":5}).', [])
    with pytest.raises(NoOutput, match="waiting"):
        _ = run.output
    run.pending[0].approve(by="ana")
    assert agent.resume("r").output == agent.resume("r").output == "Done."
    assert (paid, len(cashier.server.requests), agent.resume("r").steps[0].calls[0].decided_by) == ([5], 2, "ana")


@pytest.mark.parametrize("verdict", [True, None, 0, "", [], "raises", False], ids=repr)
def test_anything_but_false_from_a_predicate_asks(cashier, paid, verdict):
    agent = cashier(calls("refund", amount=5), approve=lambda amount: 1 / 0 if verdict == "raises" else verdict)
    assert (agent.run("Go.").status, paid) == (("done", [5]) if verdict is False else ("waiting", []))


@pytest.mark.parametrize("effect", ["read", "idempotent"])
def test_other_effects_ask_when_told_to(cashier, paid, effect):
    assert (cashier(calls("refund", amount=5), effect=effect, approve=True).run("Go.").status, paid) == ("waiting", [])


def test_a_rejection_reaches_the_model_and_stands_if_it_asks_again(cashier, paid):
    cashier(calls("refund", amount=5), calls("refund", amount=5)).run("Go.", id="r").pending[0].reject("Too late.")
    assert (cashier(approve=False).resume("r").status, paid) == ("done", [])
    assert ["Too late." in result for result in cashier.server.results()] == [True, True]


def test_the_first_of_many_decisions_wins(cashier, paid):
    agent = cashier(calls("refund", amount=5))
    (pending,) = agent.run("Go.", id="r").pending
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(pending.approve if n % 2 else pending.reject, by=str(n)) for n in range(8)]
    (winner,) = [n for n, each in enumerate(tries) if not isinstance(each.exception(), AlreadyDecided)]
    assert (agent.resume("r").steps[0].calls[0].decided_by, paid) == (str(winner), [5] * (winner % 2))


def test_a_cancelled_run_takes_no_decision(cashier, paid):
    agent = cashier(calls("refund", amount=5))
    (pending,) = agent.run("Go.", id="r").pending
    assert agent.cancel("r").pending == []
    with pytest.raises(AlreadyDecided, match="cancelled"):
        pending.approve()
    assert (agent.resume("r").status, paid) == ("cancelled", [])


def test_two_approvals_are_shown_at_once_and_run_in_order(cashier, paid):
    agent = cashier(says(None, *(("refund", {"amount": amount}) for amount in (1, 1, 2))))
    first, second = agent.run("Go.", id="r").pending
    second.approve()
    assert ([p.arguments for p in agent.resume("r").pending], paid) == ([{"amount": 1}], [])
    first.approve()
    assert (agent.resume("r").status, paid) == ("done", [1, 2])


def test_the_same_write_after_another_runs_again_only_with_fresh_approval(cashier, paid):
    agent = cashier(*(calls("refund", amount=amount) for amount in (1, 2, 1)), approve=False)
    (pending,) = agent.run("Go.", id="r").pending
    assert "already run" in str(pending)
    pending.approve()
    assert (agent.resume("r").status, paid) == ("done", [1, 2, 1])


def test_a_recorded_request_outranks_code_that_no_longer_asks(cashier, paid):
    cashier(calls("refund", amount=5)).run("Go.", id="r")
    assert (cashier(approve=False).resume("r").status, paid) == ("waiting", [])


def with_fee(amount: int, fee: int = 1):
    pytest.fail("It ran with arguments that nobody approved.")


def renamed(cents: int):
    pytest.fail("It ran with arguments that nobody approved.")


@pytest.mark.parametrize("function", [None, with_fee, renamed])
def test_a_call_that_validates_differently_diverges_until_the_code_is_back(cashier, paid, function):
    cashier(calls("refund", amount=5)).run("Go.", id="r").pending[0].approve()
    with pytest.raises(Diverged) as failure:
        cashier(function=function).resume("r")
    assert (failure.value.run.status, failure.value.run.reason) == ("failed", "diverged")
    assert (cashier().resume("r").status, paid) == ("done", [5])


def test_a_default_that_changes_runs_as_it_was_shown(cashier, paid):
    numbers = itertools.count(1)

    def refund(amount: int, receipt: int = Field(default_factory=lambda: next(numbers))):
        paid.append({"amount": amount, "receipt": receipt})

    agent = cashier(calls("refund", amount=5), function=refund)
    (pending,) = agent.run("Go.", id="r").pending
    pending.approve()
    assert (agent.resume("r").status, paid) == ("done", [pending.arguments])


def too_much(amount):
    raise ToolError(f"{amount} is too much.")


@pytest.mark.parametrize(
    ("rule", "told"), [(too_much, "5 is too much"), (lambda: 1 / 0, "ZeroDivision"), (lambda: False, "not run")]
)
def test_require_refuses_a_call_before_anyone_is_asked(cashier, paid, rule, told):
    assert (cashier(calls("refund", amount=5), require=rule).run("Go.").status, paid) == ("done", [])
    assert told in cashier.server.results()[0]


def test_require_is_checked_again_after_the_approval(cashier, paid):
    cashier(calls("refund", amount=5), require=lambda: None).run("Go.", id="r").pending[0].approve()
    assert (cashier(require=too_much).resume("r").status, paid) == ("done", [])
