"""The support desk: rules, then a cheap model, send a message to the policy documents, a refund or the parcel agent."""

from functools import partial
from pathlib import Path
from typing import Any

from tightrein import Agent, Budget, Call, HandOff, Rules, Run, Workflow, hand_off, step
from tightrein.kit import AppConfig, Read, Written

from .intents import RULES, Topic, is_only_order_ids, tidy
from .lost_parcel import make_parcel
from .policy import make_policy
from .refunds import make_refund
from .sentences import in_chinese, order_ids, say
from .shop import Shop

INSTRUCTIONS = """\
Label a shop customer's message.
policy: a question about the shop's rules or services
refund: wants money back for an order
parcel: an order is late or has not arrived
other: anything else"""

LONGEST_MESSAGE = 2_000
MOST_ORDERS = 5


class Config(AppConfig):
    """`model` runs the lost-parcel agent. `cheap_model` classifies, extracts and checks passages."""

    policies: Read
    shop: Written = Path(".tightrein/shop.db")


def make(config: Config) -> list[Workflow[str, str] | Agent]:
    """The desk, and its lost-parcel agent, which also runs alone."""
    cheap, shop, language = config.model_at(0, cheap=True), Shop(config.shop), config.language
    classifier: Agent[Topic] = Agent(
        Rules(dict(RULES.items()), otherwise=cheap),
        name="classifier",
        instructions=INSTRUCTIONS,
        output=Topic,
        budget=Budget(steps=2),
        cache="7d",
    )
    policy, refund = make_policy(cheap, config.policies), make_refund(cheap, shop, language)
    parcel = make_parcel(config.model_at(0), shop, language)

    class Desk(Workflow[str, str]):
        # All that the service tells a caller who is not of the staff.
        public_text = staticmethod(partial(customer_text, language=language))

    async def desk(message: str, call: Call) -> str:
        """Answers a shop's customer: a policy question, a refund or a lost parcel. All else goes to a person."""
        chinese, message = in_chinese(call.said, language), tidy(message)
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

    return [Desk(desk, budget=config.budget), parcel]


def customer_text(run: Run[Any], language: str = "auto") -> str:
    """What to send the customer. It is `run.text`, unless that is meant for the staff, as a request for approval is."""
    if run.status in ("done", "handed_off"):
        return run.text
    subject = [child.input for child in run.children if child.agent == "classifier"]
    return say("with a colleague", in_chinese([*subject, run.input], language))


async def _to_a_person(why: str, reply: str) -> HandOff:
    await step(hand_off, why)  # for the staff, since the run's own text is the customer's
    return HandOff(reply)
