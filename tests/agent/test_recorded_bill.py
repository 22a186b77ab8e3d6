"""The default context policy's targets, on the recorded runs that benchmarks/bill.py reports."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def bill(shared_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    return importlib.import_module("bill")


def requests(scores):
    return [score.requests for score in scores]


@pytest.mark.parametrize(("price", "most"), [(1, 0.45), (0.1, 0.75), (0.02, 1.00)])
def test_long_runs_cost_less_and_keep_what_they_need_in_view(bill, price, most):
    scores, untouched = bill.replay("long", price), bill.untouched("long")
    assert requests(scores) == requests(untouched)
    measured = bill.figure(scores, untouched, price)
    assert measured.bill <= most
    assert measured.in_view >= 0.95


def test_the_policy_adds_at_most_one_percent_to_short_conversations(bill):
    off = bill.off("support")
    for price in (1, 0.1, 0.02):
        scores = bill.replay("support", price)
        assert requests(scores) == requests(off) == requests(bill.untouched("support"))
        assert bill.figure(scores, off, price).bill <= 1.01
