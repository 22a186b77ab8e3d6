"""The lost-parcel agent. The model chooses the steps; code holds the rules and writes what the customer is told."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from tightrein import Agent, Budget, Call, Model, Run, ToolError, hand_off, tool

from . import shop
from .sentences import in_chinese, order_ids, say

INSTRUCTIONS = """\
You handle lost parcels for a shop.
For each order id in the customer's message, call look_up_order, then track_parcel, then do what its result says.
If the customer gave no order id, ask for it. Never make one up.
Do not repeat an action. Answer briefly, in the customer's language, and only from the results."""

OrderId = Annotated[str, BeforeValidator(lambda value: next(iter(order_ids(str(value))), value))]


def _order(order_id: str, call: Call) -> shop.Order:
    given = order_ids(*call.said)
    if not given:
        raise ToolError("The customer gave no order id. Stop using tools, and ask for it in your final answer.")
    if order_id not in given:
        raise ToolError(f"The customer asked about {', '.join(given)}. Use that order id.")
    order = shop.find(call.scope, order_id)
    if order is None:
        raise ToolError(f"There is no order {order_id}. Stop using tools for it, and say so in your final answer.")
    return order


def _lost(order_id: str, call: Call) -> shop.Order:
    order = _order(order_id, call)
    if order.state != "lost":
        raise ToolError(f"Order {order_id} is {order.state}, not lost. {_next_step(order)}")
    return order


def _lost_and_in_stock(order_id: str, call: Call) -> shop.Order:
    order = _lost(order_id, call)
    if not order.in_stock:
        raise ToolError(f"The item is out of stock. {_next_step(order)}")
    return order


def _next_step(order: shop.Order) -> str:
    if order.state == "lost":
        return "Call reship, or refund if the customer asked for money back." if order.in_stock else "Call refund."
    return "Call hand_off." if order.state == "delivered" else "Tell the customer in your final answer."


@tool(effect="read")
def look_up_order(order_id: OrderId, call: Call) -> dict[str, object]:
    """Find an order."""
    order = _order(order_id, call)
    return {"item": order.item, "price": order.price, "in_stock": order.in_stock, "next": "Call track_parcel."}


@tool(effect="read")
def track_parcel(order_id: OrderId, call: Call) -> dict[str, object]:
    """Get an order's tracking scans, and whether its parcel is lost."""
    order = _order(order_id, call)
    return {"scans": [" ".join(scan) for scan in order.scans], "parcel": order.state, "next": _next_step(order)}


@tool(effect="write", require=_lost_and_in_stock)
def reship(order_id: OrderId, call: Call) -> str:
    """Send a lost order again."""
    order = _lost_and_in_stock(order_id, call)
    if not shop.make_good(order.id, "reshipped", call.run_id):
        raise ToolError(f"Order {order_id} was just made good in another ticket.")
    return say("reship", in_chinese(call.said), order)


@tool(effect="write", require=_lost)
def refund(order_id: OrderId, call: Call) -> str:
    """Pay a lost order back in full."""
    order = _lost(order_id, call)
    if not shop.make_good(order.id, "refunded", call.run_id):
        raise ToolError(f"Order {order_id} was just made good in another ticket.")
    return say("refund", in_chinese(call.said), order)


def reply(run: Run[Any]) -> str:
    """One sentence for each order in the ticket, from what was really done and what the shop's records say."""
    calls = [call for step in run.steps for call in step.calls if call.status == "ok"]
    done = {c.arguments["order_id"]: c.result or "" for c in calls if c.tool in ("refund", "reship")}
    chinese = in_chinese([run.text, *done.values(), run.input])
    lines = []
    for id in dict.fromkeys([*order_ids(run.input), *(c.arguments["order_id"] for c in calls if c.tool != "hand_off")]):
        order = shop.find(run.scope, id)
        lines.append(done.get(id) or say(order.state if order else "unknown", chinese, order, id=id))
    if run.status == "handed_off":
        lines.append(say("handed off", chinese))
    return ("" if chinese else " ").join(lines) or say("ask", chinese)


parcel: Agent = Agent(
    Model.from_env(),
    name="parcel",
    instructions=INSTRUCTIONS,
    tools=[look_up_order, track_parcel, reship, refund, hand_off],
    budget=Budget(cost="¥0.50", steps=12),
    finish=reply,
)
