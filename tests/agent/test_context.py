"""The measures together: on every wire, across a crash, and under the ceiling."""

import json
import os
import random
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from conformance.conftest import provider  # noqa: F401
from conformance.providers import Turn
from hypothesis import given, settings, strategies as st
from loopback import Loopback, calls, says
from postgres import in_journal
from windowed import DOWN, LIFTED, OVERFLOW, Windowed, kind_of, notes, pages, prose, reading, text_of, tokens

from tightrein import Agent, Budget, Context, Money, Price, RunFailed, tool


@pytest.mark.parametrize("mode", ["native", "text"])
@pytest.mark.parametrize("prefix", ["deepseek", "gemini", "openai", "anthropic"])
def test_masks_and_summaries_keep_each_providers_rules(provider, prefix, mode):  # noqa: F811
    numbers, sent = count(1), []

    def script(request):
        body = json.dumps(request.body, ensure_ascii=False)
        if kind_of(body) == "summary":
            return notes("读了几页。")
        sent.append(body)
        n, thought = next(numbers), prose(600, "zh")
        if mode == "text":
            action = {"thought": thought, "action": "page", "action_input": {"n": n}}
            return json.dumps(action if n % 15 else {"final_answer": "Done."})
        return Turn(thought, ("page", {"n": n})) if n % 15 else "Done."

    server = provider(prefix, script)
    options = {"tool_mode": "text"} if mode == "text" else {}
    agent = Agent(server.model(price=Price(1, 2), **options), tools=[pages()], context=Context(every=12))
    assert [agent.run(ask, session="s").output for ask in ("Read the pages.", "Go on.")] == ["Done."] * 2
    assert "handle" in sent[12] and "/1.0" in sent[12] and "read_result" in sent[12] and "REF-0001" in sent[12]
    assert "读了几页。" in sent[-1] and "Read the pages." in sent[-1] and "REF-0001" not in sent[-1]


CHILD = """
import sys
from windowed import pages
from tightrein import Agent, Context, Model, Price
model = Model("test-model", base_url=sys.argv[1], price=Price(1, 2), window=10**9)
Agent(model, tools=[pages()], context=Context(every=8)).run("Read the pages.", id="r")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("how", [signal.SIGINT, 9], ids=["interrupted", "killed"])
@pytest.mark.parametrize("when", ["in the summary", "after it"])
def test_a_compaction_is_made_once_whenever_the_process_dies(serve, how, when):
    def script(request):
        last = request["messages"][-1]["content"]
        n = int(last.partition("REF-")[2][:4] or 0)
        if when == "after it" and "[Task state" in text_of(request):
            strike()
        return says(None, ("page", {"n": n + 1}, f"c{n}")) if n < 14 else "Done."

    def summary(_):
        if when == "in the summary":
            strike()
        return notes()

    def strike():
        while children:
            (child := children.pop()).send_signal(how)
            child.wait(30)

    def run(provider):
        return Agent(provider.model(), tools=[pages()], context=Context(every=8)).run("Read the pages.", id="r")

    children, provider = [], Windowed(serve, script, summary=summary)  # noqa: F811
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    command = [sys.executable, "-c", CHILD, provider.server.url]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as child:
        children.append(child)
    assert child.returncode != 0 and run(provider).output == "Done."
    assert len(provider.taken["summary"]) == (2 if when == "in the summary" else 1)
    assert in_journal("""SELECT count(*) FROM entries WHERE body LIKE '{"kind":"compacted"%'""") == [(1,)]

    unbroken = Windowed(serve, script)
    Agent(unbroken.model(), tools=[pages()], context=Context(every=8)).run("Read the pages.")
    assert list(dict.fromkeys(map(text_of, provider.sent))) == list(map(text_of, unbroken.sent))


def test_a_stopped_run_is_wrapped_up_from_its_pinned_state(serve):
    def script(request):
        return calls("page", n=len(server.sent)) if "tools" in request else "Not finished."

    server = Windowed(serve, script, window=4_000)
    run = Agent(server.model(), tools=[pages()], context=Context(every=2)).run("Read. Answer in Chinese.")
    assert (run.reason, run.text, server.refused) == ("steps", "Not finished.", [])
    assert "Pages were read." in server.last and "Answer in Chinese." in server.last


def test_a_turn_that_is_resumed_after_later_ones_loses_none_of_them(serve):
    lines = [*reading(7)[:-1], "Stopped.", "Hello, Li.", *reading(6)]
    server = Windowed(serve, lines, summary=lambda text: notes("She is Li." if "Li." in text else "Pages."))
    agent = Agent(server.model(), tools=[pages()], context=Context(every=2))
    first = agent.run("Read the pages.", session="s", budget=Budget(steps=8))
    agent.run("I am Li.", session="s")
    assert agent.resume(first.id, budget=LIFTED).output == "Done."
    assert "Li." in server.last and "Read the pages." in server.last


@tool(effect="read")
def fetch(size: int, language: str, pad: str) -> str:
    """Fetch a text."""
    return prose(size, language, size)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    window=st.sampled_from([2_500, 4_000, 9_000]),
    stated=st.sampled_from([1, 1, 5, 0]),
    context=st.sampled_from([Context(), Context(every=2, keep=1), Context(each_step=True), Context(limit=1_500)]),
    limit=st.sampled_from([3_000, 20_000, 80_000, 400_000]),
    by_cost=st.booleans(),
)
def test_no_request_is_malformed_and_no_budget_is_passed(seed, window, stated, context, limit, by_cost):
    """The server refuses an orphaned call or result. It bills a token for each byte, and all of the output cap."""
    chance, language = random.Random(seed), ["en", "zh"][seed % 2]

    def script(request):
        if tokens(request) > window:
            return OVERFLOW
        if kind_of(request["messages"][0]["content"]) != "agent":
            reply = chance.choice([notes(prose(3_000), to_do=[prose(900)] * 9), notes(), prose(2_000), "{", DOWN])
            if reply is DOWN:
                return reply
            reply = says(reply)
        elif "tools" not in request or chance.random() < 0.15:
            reply = says(prose(chance.choice([100, 900]), language))
        else:
            sizes = [chance.choice([0, 300, 3_000, 40_000]) + chance.randrange(50) for _ in range(chance.randint(1, 3))]
            pad = prose(chance.choice([0, 400]), language)
            reply = says(None, *(("fetch", {"size": size, "language": language, "pad": pad}) for size in sizes))
        sent = json.dumps([request.get("tools"), request["messages"]], ensure_ascii=False, separators=(",", ":"))
        return reply | {"usage": (len(sent.encode()) // per_token, request["max_tokens"])}

    per_token, server = chance.choice([1, 4]), Loopback(script)
    model = server.model(window=window * stated or None, retries=0, price=Price(1, 1))
    agent = Agent(model, tools=[fetch], context=context, journal=":memory:")
    budget = Budget(cost=Money(limit / 10**6), steps=25) if by_cost else Budget(tokens=limit, steps=25)
    session = os.urandom(8).hex()
    try:
        for _ in range(3):
            before = len(server.billed)
            try:
                run = agent.run(
                    prose(chance.choice([100, 100, 3_000, 30_000]), language), session=session, budget=budget
                )
            except RunFailed as failed:
                assert "not available" in str(failed)  # only a part of a long input cannot be done without
                run = failed.run
            assert run.usage.total_tokens == sum(sum(bill.values()) for bill in server.billed[before:]) <= limit
        assert server.objections == []
    finally:
        server.shutdown()
        server.server_close()
