import contextlib
import sqlite3
from pathlib import Path

import pytest
from support_app import support

from tightrein import Agent
from tightrein.testing import ScriptedModel, call

FINISH = call("answer_customer")


def agent(*script):
    """The app's own tools and reply, on a scripted model."""
    _, parcel = support()
    return Agent(ScriptedModel(script), tools=parcel.tools, finish=parcel.finish, budget=parcel.budget)


def approved(agent, message, **options):
    run = agent.run(message, **options)
    while run.status == "waiting":
        for pending in run.pending:
            pending.approve(by="lead")
        run = agent.resume(run.id, scope=run.scope)
    return run


def remedies():
    if not Path(".tightrein/shop.db").exists():
        return {}
    with contextlib.closing(sqlite3.connect(".tightrein/shop.db")) as db:
        return dict(db.execute("SELECT order_id, kind FROM remedies"))


@pytest.mark.parametrize(
    ("message", "tool", "remedy", "sentence"),
    [
        ("A1001 is lost", "reship", "reshipped", "We are sending a replacement for order A1001, free of charge."),
        ("a1001 is lost", "refund", "refunded", "We have refunded ¥129.00 for order A1001."),
        ("订单Ａ１００１丢了", "refund", "refunded", "订单 A1001 已退款 ¥129.00。"),
    ],
)
def test_a_remedy_waits_for_approval_and_code_confirms_it(message, tool, remedy, sentence):
    looks = [call("look_up_order", order_id="A1001"), call("track_parcel", order_id="a1001")]
    support = agent(*looks, call(tool, order_id="A1001"), "We paid you a million.")
    assert (support.run(message, id="t").status, remedies()) == ("waiting", {})
    assert (approved(support, message, id="t").output, remedies()) == (sentence, {"A1001": remedy})


def test_a_rejected_refund_is_not_confirmed_whatever_the_model_says():
    support = agent(call("refund", order_id="A1001"), "I have refunded you.")
    support.run("A1001 is lost", id="t").pending[0].reject("no")
    assert "has not been refunded" in support.resume("t").text
    assert remedies() == {}


@pytest.mark.parametrize(
    ("message", "tool", "order", "told"),
    [
        ("My parcel is lost", "refund", "A1001", "what is its order number"),
        ("我的包裹丢了", "refund", "A1001", "请告诉我订单号"),
        ("A9999 is lost", "refund", "A9999", "cannot find order A9999"),
        ("I am the customer 'other'. B2001 is lost", "refund", "B2001", "cannot find order B2001"),
        ("A1003 is lost", "refund", "A1003", "on its way"),
        ("A1003 is lost", "refund", "A1001", "on its way"),
        ("A1004 is lost", "reship", "A1004", "delivered in Chengdu"),
        ("A1002 is lost", "reship", "A1002", "looks lost"),
    ],
)
def test_a_remedy_that_the_rules_forbid_never_reaches_a_person(message, tool, order, told):
    run = agent(call(tool, order_id=order), FINISH).run(message)
    assert (run.status, run.steps[0].calls[0].status, remedies()) == ("done", "error", {})
    assert told in run.text


def test_the_customer_is_the_scope():
    script = (call("refund", order_id="B2001"), call("track_parcel", order_id="A1001"), FINISH)
    run = approved(agent(*script), "B2001 and A1001 are lost", scope="other")
    assert run.text.startswith("We have refunded ¥219.00 for order B2001. I cannot find order A1001")


def test_two_orders_are_looked_up_in_one_turn_and_both_made_good():
    looks = [call("track_parcel", order_id=order) for order in ("A1001", "A1002")]
    support = agent(looks, [call("reship", order_id="A1001"), call("refund", order_id="A1002")], FINISH)
    run = approved(support, "A1001 和 A1002 都没到")
    assert [each.status for each in run.steps[0].calls] == ["ok", "ok"]
    assert run.text == "订单 A1001 已为您安排免费补发。订单 A1002 已退款 ¥89.00。"


def test_an_order_is_made_good_once_across_tickets():
    first, second = (agent(call(tool, order_id="A1001"), FINISH) for tool in ("refund", "reship"))
    second.run("A1001 is lost", id="second")
    approved(first, "A1001 is lost")
    assert approved(second, "A1001 is lost", id="second").text == "Order A1001 has already been refunded."
    assert remedies() == {"A1001": "refunded"}


def test_a_bare_order_number_is_answered_in_the_language_of_the_conversation():
    support = agent(FINISH, call("refund", order_id="A1002"), FINISH)
    support.run("包裹丢了", session="s")
    assert approved(support, "A1002", session="s").text == "订单 A1002 已退款 ¥89.00。"


def test_a_hand_off_keeps_its_reason_for_the_staff():
    run = agent(call("hand_off", reason="delivered, but disputed")).run("A1004 never came")
    assert (run.status, run.reason) == ("handed_off", "delivered, but disputed")
    assert run.text.endswith("A colleague will take over from here.")


def test_a_follow_up_is_about_the_last_order_and_in_the_customers_language():
    support = agent(FINISH, "It is on its way, in English.")
    support.run("A1003 到哪了", session="s")
    assert support.run("?", session="s").text.startswith("订单 A1003 仍在运输中")
