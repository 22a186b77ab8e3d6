"""A support desk on a scripted, priced model, for the console's tests and screenshots."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal

from tightrein import END, Agent, Branch, Graph, Price, ask, tool, workflow
from tightrein.errors import ProviderError
from tightrein.testing import ScriptedModel, call

refunded = []
POLICY = "Refund a parcel that has had no scan for seven days. Answer in the customer's language, briefly. " * 12


@tool(effect="read")
def find_order(order_id: str) -> dict:
    """An order's item, price and parcel."""
    return {"item": "降噪耳机 Pro", "paid": "¥329.00", "parcel_id": f"SF{order_id[1:]}7730"}


@tool(effect="read")
def track(parcel_id: str) -> dict:
    """Latest scans of a parcel."""
    return {"last_scan": "成都转运中心", "days_since": 9}


@tool(effect="write", approve=lambda amount: amount >= 200)
def refund(order_id: str, amount: Decimal, reason: str) -> str:
    """Pay an order back."""
    refunded.append(order_id)
    if order_id.endswith("99"):
        raise ConnectionError("The payment gateway closed the connection.")
    return f"Refund R-{order_id[1:]} sent"


def script(request):
    messages = request["messages"]
    asked = max(index for index, message in enumerate(messages) if message["role"] == "user")
    said, results = messages[asked]["content"], [m["content"] for m in messages[asked:] if m["role"] == "tool"]
    chinese, order = re.search("[一-鿿]", said), re.search(r"A\d+", said)
    if "invoice" in said:
        return ProviderError("The provider answered 400: the request was refused.")
    if not order:
        return "请告诉我订单号，我马上帮您查。" if chinese else "Of course. What is your order number?"
    if len(results) < 2:
        return (
            call("track", parcel_id=json.loads(results[0])["parcel_id"])
            if results
            else call("find_order", order_id=order[0])
        )
    if not re.search("丢|退|lost|refund", said):
        return (
            "您的包裹在成都转运中心，我已催促快递。"
            if chinese
            else "It is at the Chengdu hub. I have chased the carrier."
        )
    if len(results) == 2:
        reason = "包裹 9 天无物流更新" if chinese else "No scan for 9 days"
        return call("refund", order_id=order[0], amount="329.00", reason=reason)
    if "sent" not in results[2]:
        return f"I could not refund it. {results[2]}"
    return (
        "很抱歉，包裹确认丢失。¥329.00 已原路退回，1–3 个工作日到账。"
        if chinese
        else "Sorry, it is lost. I have refunded ¥329.00."
    )


support = Agent(
    ScriptedModel(script, price=Price("¥4", "¥16")),
    name="support",
    instructions=POLICY,
    tools=[find_order, track, refund],
)


@workflow
async def exchange(request: str) -> str:
    agreed = await ask("The 30-day window closed two days ago. Allow the exchange?", bool)
    return "Exchange booked." if agreed else "Exchange declined."


@dataclass
class Ticket:
    message: str
    kind: str = ""
    reply: str = ""
    drafts: int = 0


async def draft(ticket):
    return {"reply": (await support.arun(ticket.message)).text, "drafts": ticket.drafts + 1}


triage = Graph(
    Ticket,
    {
        "classify": lambda ticket: {"kind": "delivery"},
        "look up policy": lambda ticket: None,
        "draft": draft,
        "review": lambda ticket: None,
        "send": lambda ticket: None,
        "hand to a person": lambda ticket: None,
    },
    {
        "classify": Branch(
            lambda t: t.kind, {"delivery": "draft", "returns": "look up policy", "abuse": "hand to a person"}
        ),
        "look up policy": "draft",
        "draft": "review",
        "review": Branch(lambda t: "good" if t.drafts > 1 else "redo", {"good": "send", "redo": "draft"}),
        "send": END,
        "hand to a person": END,
    },
    start="classify",
    name="triage",
)
