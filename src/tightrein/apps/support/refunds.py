"""The refund workflow. A model at most picks among the order ids that the customer wrote; code decides the rest."""

import asyncio
from dataclasses import dataclass

from pydantic import BaseModel

from tightrein import Agent, Budget, Call, Model, StepRefused, ToolError, Workflow, step, tool, workflow

from .intents import is_only_order_ids, refund_request, tidy
from .sentences import in_chinese, order_ids, say
from .shop import Order, Remedy, Shop, yuan

WITHIN_DAYS = 7
UNDER_FEN = 200_00

INSTRUCTIONS = "Give the id of the order that the customer wants refunded."


class Extracted(BaseModel):
    order_id: str


@dataclass(frozen=True)
class Standing:
    """`review` is why a person must decide, or "" if the rules allow the refund."""

    price: str
    remedy: Remedy | None
    review: str


def _obstacles(order: Order) -> list[str]:
    found = [] if order.fen < UNDER_FEN else [f"not under {yuan(UNDER_FEN)}"]
    if order.state != "delivered":
        found.append(order.state)
    elif not 0 <= order.days_since_scan <= WITHIN_DAYS:
        found.append(f"delivered {order.days_since_scan} days ago")
    return found


def make_refund(model: Model, shop: Shop, language: str) -> Workflow[str, str]:
    extractor = Agent(model, name="order_id", instructions=INSTRUCTIONS, output=Extracted, budget=Budget(steps=2))

    @tool(effect="read")
    def check_order(order_id: str, call: Call) -> Standing | None:
        """How one of the customer's orders stands under the refund rules."""
        order = shop.find(call.scope, order_id)
        return Standing(order.price, order.remedy, "; ".join(_obstacles(order))) if order else None

    def _payable(order_id: str, amount: str, call: Call) -> None:
        order = shop.find(call.scope, order_id)
        if order is None or order.remedy or order.price != amount:
            raise ToolError(f"Order {order_id} has changed since it was checked.")

    @tool(effect="idempotent", require=_payable, approve=lambda review: bool(review))
    def pay_refund(order_id: str, amount: str, review: str, call: Call) -> str:
        """Pay an order back in full. `review` tells the person who is asked why they are."""
        if not shop.make_good(order_id, "refunded", call.key):
            # After a crash, the remedy that stands in the way may be this very call's.
            order = shop.find(call.scope, order_id)
            if order is None or order.remedy_by != call.key:
                raise ToolError(f"Order {order_id} was just made good in another ticket.")
        return f"Paid {amount}."

    async def _settle(id: str, asked: bool, chinese: bool) -> str:
        standing: Standing | None = await step(check_order, id)
        if standing is None or standing.remedy:
            return say((standing and standing.remedy) or "unknown", chinese, id=id)
        if not asked:
            return say("confirm", chinese, id=id)
        try:
            await step(pay_refund, id, standing.price, standing.review)
        except StepRefused as refusal:
            now: Standing | None = await step(check_order, id)
            return say((now and now.remedy) or ("declined" if refusal.rejected else "changed"), chinese, id=id)
        return say("just refunded", chinese, id=id, price=standing.price)

    async def _request_in_force(said: list[str]) -> str:
        """A bare order id completes the request before it, unless that has already met one of the customer's orders."""
        start = max((n for n, message in enumerate(said) if not is_only_order_ids(message)), default=0)
        for id in order_ids(*said[start:-1]):
            if await step(check_order, id):
                return ""
        return refund_request(said[start])

    @workflow
    async def refund(message: str, call: Call) -> str:
        """Refunds an order, or has a person decide."""
        said, written = [tidy(each) for each in call.said], order_ids(message)
        chinese, request = in_chinese(said, language), await _request_in_force(said)
        ids = [id for id in order_ids(request) if id in written] or written
        if len(ids) > 1 and not order_ids(request) and not is_only_order_ids(message):
            run = await extractor.arun(message)
            ids = [id for id in order_ids(run.output.order_id) if id in written][:1] if run.status == "done" else []
            request = ""  # a small model picks the wrong one at times, so the customer confirms it
        if not written:  # an order from earlier in the conversation is offered, but not assumed
            ids, request = order_ids(*said[-2:-1])[-1:], ""
        if not ids:
            return say("which order", chinese)
        lines = await asyncio.gather(*(_settle(id, bool(request), chinese) for id in ids))
        return ("" if chinese else " ").join(lines)

    return refund
