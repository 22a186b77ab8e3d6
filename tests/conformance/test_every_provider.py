import asyncio
import base64
import io
import json
import logging
import subprocess
import sys
from itertools import count, permutations

import pytest
from conformance.profiles import PROFILES, Error
from conformance.providers import Turn
from PIL import Image
from pydantic import BaseModel

import tightrein
from tightrein import Agent, Budget, Context, ContextOverflow, Money, Price, RunFailed, events, tool
from tightrein.models.providers import PROVIDERS

every_provider = pytest.mark.parametrize("prefix", PROFILES)
every_wire = pytest.mark.parametrize("prefix", ["deepseek", "openai", "anthropic"])
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])

TRACK = Turn("Let me look.", ("track", {"order_id": "A1"}))
REFUND = Turn(call=("refund", {"order_id": "A1"}))


class Place(BaseModel):
    city: str
    depot: str | None = None


class Report(BaseModel):
    last_seen: Place
    days_late: int


@tool(effect="read")
def track(order_id: str, near: Place | None = None) -> str:
    """Where an order is."""
    return f"{order_id} was lost in Chengdu"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def tools(paid):
    @tool(effect="write")
    def refund(order_id: str) -> str:
        """Pay an order back."""
        paid.append(order_id)
        return f"{order_id} refunded"

    return [track, refund]


def finish(agent, input, streamed, **options):
    return list(agent.stream(input, **options))[-1].run if streamed else agent.run(input, **options)


def joined(seen, kind):
    return "".join(event.text for event in seen if isinstance(event, kind))


def picture(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue(), f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_every_provider_row_has_a_profile():
    assert set(PROVIDERS) - {"local"} == set(PROFILES)


@every_provider
def test_a_tool_loop_survives_a_restart_between_a_call_and_its_result(provider, prefix, tools, paid):
    server = provider(prefix, [TRACK, REFUND, "It is refunded."])
    run = Agent(server.model(), tools=tools).run("Where is A1?")
    assert (run.status, paid) == ("waiting", [])
    run.pending[0].approve()

    run = Agent(server.model(), tools=tools).resume(run.id)
    assert (run.output, paid) == ("It is refunded.", ["A1"])
    lost, refunded = server.requests[-1].results
    assert "A1 was lost in Chengdu" in lost and "A1 refunded" in refunded
    assert (run.cost, run.usage.estimated) == (server.ledger, 0)


@every_provider
def test_a_streamed_tool_loop_survives_the_same_restart(provider, prefix, tools, paid):
    server = provider(prefix, [TRACK, REFUND, "It is refunded."])
    seen = list(Agent(server.model(), tools=tools).stream("Where is A1?", id="r"))
    called = next(event for event in seen if isinstance(event, events.ToolCalled))
    returned = next(event for event in seen if isinstance(event, events.ToolReturned))
    assert (called.tool, called.arguments) == ("track", {"order_id": "A1", "near": None})
    assert (returned.key, returned.status, returned.result) == (called.key, "ok", "A1 was lost in Chengdu")
    assert joined(seen[: seen.index(called)], events.Text) == TRACK.text
    thoughts = server.thought(1) + server.thought(2) if server.profile.thought else ""
    assert joined(seen, events.Reasoning).split() == thoughts.split()
    assert [type(event) for event in seen[-2:]] == [events.Waiting, events.Finished]
    seen[-1].run.pending[0].approve()

    seen = list(Agent(server.model(), tools=tools).stream("Where is A1?", id="r"))
    assert [event.text for event in seen if isinstance(event, events.Text)] == ["It", " is", " refunded."]
    run = seen[-1].run
    assert (run.output, paid) == ("It is refunded.", ["A1"])
    assert [request.body.get("stream") for request in server.requests] == [True] * 3
    assert (run.cost, run.usage.estimated) == (server.ledger, 0)


@both_ways
@every_provider
def test_a_typed_answer_follows_a_tool_call(provider, prefix, streamed):
    report = {"last_seen": {"city": "Chengdu", "depot": None}, "days_late": 3}

    def model(request):
        """Uses whichever mechanism it is offered. It knows only the shape that it is shown and what it looked up."""
        if "track" in request.tools and not request.results:
            return TRACK
        if not request.results or "days_late" not in json.dumps(request.body):
            return "It is somewhere."
        if request.schema:
            return json.dumps(report)
        for name, schema in request.tools.items():
            if "days_late" in json.dumps(schema):
                return Turn(call=(name, report))
        return f"Here it is:\n```json\n{json.dumps(report)}\n```"

    server = provider(prefix, model)
    run = finish(Agent(server.model(), tools=[track], output=Report), "Where is A1?", streamed)
    assert run.output == Report(last_seen=Place(city="Chengdu"), days_late=3)
    assert (len(server.requests), run.cost) == (2, server.ledger)


@every_provider
def test_a_typed_answer_without_tools_keeps_to_the_schemas_that_the_provider_takes(provider, prefix):
    server = provider(prefix, ['{"last_seen": {"city": "Xian", "depot": "north"}, "days_late": 1}'])
    run = Agent(server.model(), output=Report).run("Where is A1?")
    assert run.output == Report(last_seen=Place(city="Xian", depot="north"), days_late=1)
    assert "days_late" in json.dumps(server.requests[0].body)


@every_provider
def test_images_arrive_from_the_input_and_from_a_tool(provider, prefix):
    (red, red_url), (blue, blue_url) = picture("red"), picture("blue")

    @tool(effect="read")
    def photograph(order_id: str):
        """Photograph a parcel."""
        return ["The front:", tightrein.image(blue)]

    server = provider(prefix, [Turn(call=("photograph", {"order_id": "A1"})), "They differ."])
    run = Agent(server.model(), tools=[photograph]).run(["Is this my parcel?", tightrein.image(red)])
    assert [request.images for request in server.requests] == [[red_url], [red_url, blue_url]]
    assert (run.output, run.cost) == ("They differ.", server.ledger)


@every_provider
def test_a_passing_failure_is_retried_in_every_shape_that_it_takes(provider, prefix):
    cases = [(shape, streamed) for shape in PROFILES[prefix].errors["retry"] for streamed in (False, True)]
    servers = [provider(prefix, [shape, "Hello."]) for shape, _ in cases]

    async def ask(server, streamed):
        agent = Agent(server.model())
        return [event async for event in agent.astream("Hi.")][-1].run if streamed else await agent.arun("Hi.")

    async def together():
        return await asyncio.gather(*(ask(s, streamed) for s, (_, streamed) in zip(servers, cases, strict=True)))

    for case, server, run in zip(cases, servers, asyncio.run(together()), strict=True):
        assert (run.output, len(server.requests)) == ("Hello.", 2), case
        if isinstance(case[0], Error) and case[0].status == 200:  # perhaps billed, but with no usage report
            assert run.usage.estimated == 1 and run.cost > server.ledger, case
        else:
            assert run.cost == server.ledger, case


@pytest.mark.parametrize(
    ("prefix", "reason"), [(p, reason) for p in PROFILES for reason in PROFILES[p].errors if reason != "retry"]
)
def test_a_final_failure_is_named_and_never_retried(provider, prefix, reason):
    for shape in PROFILES[prefix].errors[reason]:
        for streamed in (False, True):
            server = provider(prefix, [shape, "This was a retry."])
            with pytest.raises(RunFailed) as failure:
                finish(Agent(server.model()), "Hi.", streamed)
            outcome = failure.value.reason, len(server.requests), failure.value.run.cost
            assert outcome == (reason, 1, server.ledger), (shape, streamed)


@every_provider
def test_temperature_is_sent_or_else_left_out_with_one_log_line(provider, prefix, caplog):
    server = provider(prefix, [TRACK, "Lost."])
    with caplog.at_level(logging.INFO, "tightrein"):
        Agent(server.model(temperature=0.3), tools=[track]).run("Where is A1?")
    sent = [request.body.get("temperature") for request in server.requests]
    lines = sum("temperature=" in message for message in caplog.messages)
    assert (sent, lines) == (([0.3, 0.3], 0) if server.profile.temperature else ([None, None], 1))


@pytest.mark.parametrize(("ceiling", "cap", "streamed"), [("$0.03", None, False), ("$0.08", 1_500, True)])
@every_provider
def test_the_ceiling_holds_against_a_server_that_bills_all_it_may(provider, prefix, ceiling, cap, streamed):
    orders = count()

    def endless(request):
        if request.tools:
            return Turn(call=("track", {"order_id": f"A{next(orders)}"}), greedy=True)
        return Turn("I did not finish.", greedy=True)

    server = provider(prefix, endless)
    agent = Agent(server.model(max_tokens=cap), tools=[track], budget=Budget(cost=ceiling, steps=100))
    run = finish(agent, "Track every order.", streamed)
    assert (run.status, run.reason, run.cost) == ("stopped", "cost", server.ledger)
    assert float(Money(ceiling)) / 2 < float(server.ledger) and server.ledger <= ceiling


@every_provider
def test_the_ceiling_holds_when_one_answer_may_take_all_of_it(provider, prefix):
    """With output this dear, slack in the input's reservation cannot hide an overshoot of the cap."""
    server = provider(prefix, [Turn("Done.", greedy=True)])
    run = Agent(server.model(price=Price(0, 1_000)), budget=Budget(cost="$0.50")).run("Think hard.")
    assert 400 < server.bills[0].output == run.usage.output_tokens <= 500


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *permutations(["kimi", "openai", "anthropic"], 2),
        ("anthropic", "deepseek"),
        ("openai", "gemini"),
        ("gemini", "qwen"),
    ],
)
def test_a_run_changes_provider_midway_and_changes_back(provider, first, second, tools, paid):
    one = provider(first, [TRACK, REFUND, "Both are refunded."])
    other = provider(second, [Turn(call=("refund", {"order_id": "A2"}))])
    run = Agent(one.model(), tools=tools).run("Refund A1 and A2.")
    for server in (other, one):
        run.pending[0].approve()
        run = Agent(server.model(), tools=tools).resume(run.id)
    assert (run.output, paid) == ("Both are refunded.", ["A1", "A2"])
    assert (len(other.requests[0].results), len(one.requests[-1].results)) == (2, 3)
    assert "+sealed/" not in json.dumps(other.requests[0].body)
    assert run.cost == one.ledger + other.ledger


@every_wire
def test_a_cut_stream_does_not_pass_as_success(provider, prefix):
    server = provider(prefix, [Turn("The total is 4", cut=True), "The total is 42"])
    seen = list(Agent(server.model()).stream("What is the total?"))
    (at,) = [n for n, event in enumerate(seen) if isinstance(event, events.Withdrawn)]
    assert (joined(seen[:at], events.Text), joined(seen[at:], events.Text)) == ("The total is 4", "The total is 42")
    assert (seen[-1].run.output, len(server.requests)) == ("The total is 42", 2)
    assert "sealed" not in json.dumps(server.requests[1].body)


def test_running_totals_of_usage_are_not_summed(provider):
    server = provider("gemini", [Turn("One two three", tokens=(40, 3))])
    usage = finish(Agent(server.model()), "Count.", streamed=True).usage
    assert (usage.input_tokens, usage.output_tokens) == (40, 3)


RESUME = """
import sys
from tightrein import Agent, Model, Price, tool

@tool(effect="write")
def refund(order_id: str) -> str:
    "Pay an order back."
    return "refunded"

model = Model("gemini:gemini-4-neon", base_url=sys.argv[1], api_key=sys.argv[2], price=Price(1, 1))
print(Agent(model, tools=[refund]).resume("r").output)
"""


def test_a_thought_signature_comes_back_from_another_process(provider, tools):
    server = provider("gemini", [REFUND, "Done."])
    Agent(server.model(), tools=tools[1:]).run("Refund A1.", id="r").pending[0].approve()
    command = [sys.executable, "-c", RESUME, server.url, server.key]
    assert subprocess.check_output(command, text=True, timeout=60) == "Done.\n"
    (call,) = server.requests[1].body["messages"][-2]["tool_calls"]
    assert call["extra_content"] == {"google": {"thought_signature": "c2lnLTE="}}


@pytest.mark.parametrize("prefix", ["anthropic", "gemini"])
def test_a_cancelled_stream_is_not_recorded_as_free(provider, prefix):
    script = [Turn("a b c d e", tokens=(1_000, 5), stall=True), Turn("Done.", tokens=(1_000, 5))]
    server = provider(prefix, script)
    agent = Agent(server.model(price=Price(3, 15)))
    stream = agent.stream("word " * 800, id="r")
    for event in stream:
        if isinstance(event, events.Text) and event.text == " e":
            break
    stream.close()
    run = agent.get("r")
    assert (run.status, run.reason, run.usage.input_tokens) == ("failed", "interrupted", 1_000)
    assert run.usage.output_tokens > 0 and run.cost >= "$0.003"
    # Nothing is still held: two cents more than was spent pay for the next call.
    assert agent.resume("r", budget=Budget(cost=run.cost + Money("$0.02"))).output == "Done."


@both_ways
def test_a_prompt_that_ollama_silently_cut_is_an_error_that_names_the_fix(provider, streamed):
    server = provider("ollama", [Turn("I read half of it.", tokens=(2_048, 6))])
    with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH"):
        agent = Agent(server.model(window=None), context=Context(off=True))
        finish(agent, "The parcel left the depot at noon. " * 1_500, streamed)
    assert len(server.requests) == 1


def test_a_prompt_that_ollama_silently_cut_is_read_in_parts_by_default(provider):
    server = provider("ollama", lambda _: Turn("Half.", tokens=(2_048, 6)) if len(server.requests) == 1 else "All.")
    run = Agent(server.model(window=None)).run("The parcel left the depot at noon. " * 1_500)
    assert run.output == "All." and "OLLAMA_CONTEXT_LENGTH" in run.step("1").errors[0]
    assert "read in parts" in server.requests[-1].body["messages"][-1]["content"]


@every_wire
def test_an_error_that_comes_as_a_proxys_text_is_retried(provider, prefix):
    server = provider(prefix, [Error(502, "Bad Gateway"), "Hello."])
    run = finish(Agent(server.model()), "Hi.", streamed=True)
    assert (run.output, run.cost) == ("Hello.", server.ledger)
