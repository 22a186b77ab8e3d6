import asyncio
import importlib.util
import os

import pytest

from tightrein import Agent, Budget, Context, Model, ProviderError, RunFailed, tool
from tightrein.messages import Image, User
from tightrein.models.prompt import Opening, Prompt
from tightrein.testing import no_requests

SMALLEST = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
needs_the_extra = pytest.mark.skipif(
    not importlib.util.find_spec("mistralrs") and not os.environ.get("CI"), reason='needs the extra "local"'
)


@needs_the_extra
def test_a_real_model_makes_a_call_that_waits_for_approval_and_then_happens_once():
    refunded = []

    @tool(effect="write", ends="done")
    def refund(order_id: str) -> str:
        """Refund an order."""
        refunded.append(order_id)
        return f"Refunded {order_id}."

    agent = Agent(Model(SMALLEST), instructions="Use the tool.", tools=[refund], budget=Budget(steps=3))
    run = agent.run("Refund order A1001.")
    assert [(pending.tool, pending.arguments) for pending in run.pending] == [("refund", {"order_id": "A1001"})]
    run.pending[0].approve()
    run = agent.resume(run.id)
    assert (run.output, refunded, run.cost) == ("Refunded A1001.", ["A1001"], 0)
    assert (run.usage.input_tokens > 50, run.usage.estimated) == (True, 0)

    cut = Agent(Model(SMALLEST, max_tokens=3)).run("Tell me a long story.")
    assert (cut.status, cut.reason, cut.usage.output_tokens) == ("stopped", "length", 3)
    prompt, pieces = Prompt(Opening(Model(SMALLEST), "", []), [User("Tell me a long story.")]), []
    prompt.on_delta = lambda _, piece: pieces.append(piece)
    reply, usage = asyncio.run(prompt.send(12))
    assert ("".join(pieces), len(pieces) > 3, usage.output_tokens) == (reply.text, True, 12)
    with pytest.raises(RunFailed) as overflow:
        Agent(Model(SMALLEST), context=Context(off=True)).run("1 " * 9_000)
    assert overflow.value.reason == "overflow"


@needs_the_extra
@pytest.mark.parametrize(("source", "message"), [("./missing", "no model at"), (".", "no .safetensors")])
def test_a_path_without_a_model_is_named(folder, source, message):
    with pytest.raises(RunFailed, match=message):
        Agent(f"local:{source}").run("hi")


def test_images_are_refused_by_name():
    prompt = Prompt(Opening(Model(SMALLEST), "", []), [User("What is it?", (Image(b"png", "image/png", 1, 1),))])
    with pytest.raises(ProviderError, match="cannot take images"):
        asyncio.run(prompt.send(10))


def test_the_switch_stops_a_download_too():
    with no_requests(), pytest.raises(RunFailed, match="switched off"):
        Agent(SMALLEST).run("hi")
