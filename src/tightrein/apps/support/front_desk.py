"""The support desk: rules, then a cheap model, send a message to the policy documents, a refund or the parcel agent."""

import dataclasses
import os
from typing import Any

from tightrein import Agent, Budget, Call, HandOff, Model, Rules, Run, Workflow, hand_off, step

from .intents import RULES, Topic, is_only_order_ids, tidy
from .lost_parcel import make_parcel
from .policy import BUNDLED, make_policy
from .refunds import make_refund
from .sentences import in_chinese, order_ids, say

INSTRUCTIONS = """\
Label a shop customer's message.
policy: a question about the shop's rules or services
refund: wants money back for an order
parcel: an order is late or has not arrived
other: anything else"""

LONGEST_MESSAGE = 2_000
MOST_ORDERS = 5


def make_desk(
    model: Model | str | None = None,
    *,
    cheap: Model | str | None = None,
    policies: str | os.PathLike[str] | None = None,
) -> Workflow[str, str]:
    """A desk on your own models and documents.

    Args:
        model: Runs the lost-parcel agent. By default `Model.from_env()`.
        cheap: Classifies, extracts and checks passages. By default `TIGHTREIN_CHEAP_MODEL`, else the provider's.
        policies: A folder of documents. By default `TIGHTREIN_POLICIES`, else the sample shop's.
    """
    model = Model(model) if isinstance(model, str) else model or Model.from_env()
    cheap = Model(cheap) if isinstance(cheap, str) else cheap or _cheap_beside(model)
    classifier: Agent[Topic] = Agent(
        Rules(dict(RULES.items()), otherwise=cheap),
        name="classifier",
        instructions=INSTRUCTIONS,
        output=Topic,
        budget=Budget(steps=2),
        cache="7d",
    )
    policy = make_policy(cheap, policies or os.environ.get("TIGHTREIN_POLICIES") or BUNDLED)
    refund, parcel = make_refund(cheap), make_parcel(model)

    @_Desk
    async def desk(message: str, call: Call) -> str:
        """Answers a shop's customer: a policy question, a refund or a lost parcel. All else goes to a person."""
        chinese, message = in_chinese(call.said), tidy(message)
        # A bare order id answers the desk's question, so its topic is that of the message before.
        subject = next((each for each in map(tidy, reversed(call.said)) if not is_only_order_ids(each)), "")
        if max(len(subject), len(message)) > LONGEST_MESSAGE or len(order_ids(message)) > MOST_ORDERS:
            raise await _to_a_person("The message is too long, or names too many orders.", say("handed off", chinese))
        topic = "other"
        if subject:
            run = await classifier.arun(subject)
            topic = run.output if run.status == "done" else "other"

        if topic == "policy" and subject == message:
            if answer := await policy(message, chinese):
                return answer
            raise await _to_a_person("The policy documents do not answer this.", say("not covered", chinese))
        if topic == "refund":
            return await step(refund, message)
        if topic == "parcel":
            if not order_ids(*call.said):
                return say("ask", chinese)
            # The agent has no session, so it is given the order that the conversation is about.
            about = order_ids(message) or order_ids(*call.said)[-1:]
            handled = await parcel.arun(" ".join([subject, *(id for id in about if id not in order_ids(subject))]))
            if handled.status == "done":
                return handled.text
            closing = [] if handled.status == "handed_off" else [say("handed off", chinese)]
            why = f"The parcel agent did not settle it: {handled.reason}"
            raise await _to_a_person(why, ("" if chinese else " ").join([handled.text, *closing]))
        raise await _to_a_person("It is no policy question, refund or lost parcel.", say("handed off", chinese))

    return desk


def customer_text(run: Run[Any]) -> str:
    """What to send the customer. It is `run.text`, unless that is meant for the staff, as a request for approval is."""
    if run.status in ("done", "handed_off"):
        return run.text
    subject = [child.input for child in run.children if child.agent == "classifier"]
    return say("with a colleague", in_chinese([*subject, run.input]))


class _Desk(Workflow[str, str]):
    public_text = staticmethod(customer_text)  # all that the service tells a caller who is not of the staff


async def _to_a_person(why: str, reply: str) -> HandOff:
    await step(hand_off, why)  # for the staff, since the run's own text is the customer's
    return HandOff(reply)


def _cheap_beside(model: Model) -> Model:
    """A hosted provider's default model is its cheap one. Another server may have no model but the one named."""
    provider, name = model.provider, os.environ.get("TIGHTREIN_CHEAP_MODEL", "").strip()
    if not name and provider.key_variable and not model.base_url:
        name = f"{provider.name}:{provider.default_model}"
    if name in ("", model.name):
        return model
    if model.base_url:
        return Model(name, base_url=model.base_url, api_key=model.api_key, api=model.api, tool_mode=model.tool_mode)
    other = Model(name)
    return dataclasses.replace(other, api_key=model.api_key) if other.provider.name == provider.name else other


desk = make_desk()
