"""The lost-parcel agent. The model chooses the steps; code holds the rules and writes what the customer is told."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from tightrein import Agent, Budget, Call, Model, Run, ToolError, hand_off, tool

from .sentences import in_chinese, order_ids, say
from .shop import Order, Remedy, Shop

INSTRUCTIONS = """\
You handle lost parcels for a shop.
For each order id in the customer's message, call look_up_order, then track_parcel.
Each result tells you which tool to call next. Never repeat a call, and never make up an order id."""

_MONEY_BACK = re.compile(r"refund|money|退款|退钱", re.IGNORECASE)

OrderId = Annotated[str, BeforeValidator(lambda value: next(iter(order_ids(str(value))), value))]


def _next_step(order: Order, call: Call) -> str:
    """The shop's policy, given with each result: a small model follows that better than a page of instructions."""
    if order.state != "lost":
        return "Call hand_off." if order.state == "delivered" else _after(order.id, call)
    if not order.in_stock:
        return "Call refund."
    return "Call refund, if that is what they want." if _MONEY_BACK.search(" ".join(call.said)) else "Call reship."


def _after(order_id: str, call: Call) -> str:
    ids = order_ids(call.said[-1])
    later = ids[ids.index(order_id) + 1 :] if order_id in ids else []
    return f"Call track_parcel for {later[0]}, unless you have." if later else "Call answer_customer."


def make_parcel(model: Model, shop: Shop, language: str) -> Agent:
    def _order(order_id: str, call: Call) -> Order:
        given = order_ids(*call.said)
        if not given:
            raise ToolError("The customer gave no order id. Call answer_customer.")
        if order_id not in given:
            raise ToolError(f"The customer asked about {', '.join(given)}. Use that order id.")
        order = shop.find(call.scope, order_id)
        if order is None:
            raise ToolError(f"There is no order {order_id}. {_after(order_id, call)}")
        return order

    def _lost(order_id: str, call: Call) -> Order:
        order = _order(order_id, call)
        if order.state != "lost":
            raise ToolError(f"Order {order_id} is {order.state}, not lost. {_next_step(order, call)}")
        return order

    def _lost_and_in_stock(order_id: str, call: Call) -> Order:
        order = _lost(order_id, call)
        if not order.in_stock:
            raise ToolError(f"The item is out of stock. {_next_step(order, call)}")
        return order

    @tool(effect="read")
    def look_up_order(order_id: OrderId, call: Call) -> dict[str, object]:
        """Find an order."""
        order = _order(order_id, call)
        return {"item": order.item, "price": order.price, "in_stock": order.in_stock, "next": "Call track_parcel."}

    @tool(effect="read")
    def track_parcel(order_id: OrderId, call: Call) -> dict[str, object]:
        """Get an order's tracking scans, and whether its parcel is lost."""
        order = _order(order_id, call)
        return {
            "scans": [" ".join(scan) for scan in order.scans],
            "parcel": order.state,
            "next": _next_step(order, call),
        }

    @tool(effect="write", require=_lost_and_in_stock)
    def reship(order_id: OrderId, call: Call) -> str:
        """Send a lost order again."""
        return _make_good(_lost_and_in_stock(order_id, call), "reshipped", call)

    @tool(effect="write", require=_lost)
    def refund(order_id: OrderId, call: Call) -> str:
        """Pay a lost order back in full."""
        return _make_good(_lost(order_id, call), "refunded", call)

    def _make_good(order: Order, remedy: Remedy, call: Call) -> str:
        if not shop.make_good(order.id, remedy, call.run_id):
            raise ToolError(f"Order {order.id} was just made good in another ticket.")
        return f"Order {order.id} is {remedy}. {_after(order.id, call)}"

    @tool(effect="read", ends="done")
    def answer_customer() -> str:
        """Finish: tell the customer where each order stands, or ask for the order id."""
        return "Answering from the shop's records."  # `reply` writes the text

    def reply(run: Run[Any]) -> str:
        """One sentence for each order in the ticket, from the shop's records. The model's own words are not used."""
        asked = [str(call.arguments.get("order_id", "")) for step in run.steps for call in step.calls]
        theirs, chinese, lines = order_ids(*run.said), in_chinese(run.said, language), []
        for id in [id for id in order_ids(run.input, *asked) if id in theirs] or theirs[-1:]:
            order = shop.find(run.scope, id)
            kind = "unknown" if order is None else f"just {order.state}" if order.remedy_by == run.id else order.state
            lines.append(say(kind, chinese, order, id=id))
        if run.status == "handed_off":
            lines.append(say("handed off", chinese))
        return ("" if chinese else " ").join(lines) or say("ask", chinese)

    return Agent(
        model,
        name="parcel",
        instructions=INSTRUCTIONS,
        tools=[look_up_order, track_parcel, reship, refund, answer_customer, hand_off],
        budget=Budget(steps=12),  # the default $1, since an explicit cost would refuse a model with no listed price
        finish=reply,
    )
