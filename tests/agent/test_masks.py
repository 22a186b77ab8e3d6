"""Old results and arguments give way to stubs, in batches, when that pays."""

import json
import re

import pytest
from loopback import calls, says
from windowed import LIFTED, Windowed, breaks, pages, prose, reading, text_of

from tightrein import Agent, Context, Price, tool
from tightrein.agent.history import Block
from tightrein.testing import ScriptedModel, call

FULL, TENTH, FIFTIETH = (Price(1, 2, cached=cached) for cached in (1, "0.1", "0.02"))


def read(serve, steps, price, size=3_000, language="en", context=None):
    provider = Windowed(serve, reading(steps))
    agent = Agent(provider.model(price=price), tools=[pages(size, language)], budget=LIFTED, context=context)
    return provider, agent.run("Read the pages.")


def writer(written):
    @tool(effect="write", approve=False)
    def write(path: str, parts: list[dict[str, str | int]]) -> str:
        """Write a file."""
        written.append(parts)
        return "Written."

    return write


def test_masks_come_sooner_the_less_a_cached_prefix_saves(serve):
    full, tenth, fiftieth = (breaks(read(serve, 40, price)[0].sent) for price in (FULL, TENTH, FIFTIETH))
    assert full[0] < tenth[0] < fiftieth[0]
    assert len(full) > 3 * len(tenth) > 3 * len(fiftieth)


@pytest.mark.parametrize("price", [FULL, TENTH])
def test_a_short_conversation_is_never_masked(serve, price):
    provider, run = read(serve, 12, price, size=1_000)
    assert (breaks(provider.sent), run.savings) == ([], [])


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_prefix_changes_only_at_a_batch_and_stubs_keep_names(serve, language):
    provider, _ = read(serve, 30, TENTH, language=language)
    stubs = [text_of(request).count("[hidden, handle") for request in provider.sent]
    assert breaks(provider.sent) == [n for n in range(1, len(stubs)) if stubs[n] != stubs[n - 1]] != []
    assert re.findall(r"REF-(\d+)", provider.last) == [f"{n:04}" for n in range(1, 31)]


@pytest.mark.parametrize("keep", [2, 6])
def test_the_newest_steps_stay_whole(serve, keep):
    provider, _ = read(serve, 20, FULL, context=Context(keep=keep))
    assert [each.startswith("[hidden") for each in provider.server.results()] == [True] * (20 - keep) + [False] * keep


def test_a_stub_keeps_quoted_chinese_names_and_that_a_call_failed(serve):
    @tool(effect="read")
    def find() -> str:
        """Find the depot."""
        raise ValueError(f"{prose(900, 'zh')}“成都东站”{prose(900, 'zh')}")

    server = serve([calls("find"), *reading(10)])
    Agent(server.model(price=FULL), tools=[find, pages()]).run("找仓库。")
    assert re.fullmatch(r"Error: \[hidden, handle 1\.1: .*成都东站.*\]", server.results()[0])


@pytest.mark.parametrize("language", ["en", "zh"])
def test_long_arguments_keep_their_shape_and_can_be_read_back(serve, language):
    body = f'"quoted"\n\\ {prose(4_000, language)} limit_42'
    arguments = {"path": "a/b.txt", "parts": [{"line": 7, "text": body}]}
    server = serve([calls("write", **arguments), *reading(8, calls("read_result", handle="1.1a"))])
    Agent(server.model(price=FULL), tools=[writer([]), pages()]).run("Go.")
    masked = json.loads(server.requests[-1]["messages"][2]["tool_calls"][0]["function"]["arguments"])
    text = masked["parts"][0].pop("text")
    assert masked == {"path": "a/b.txt", "parts": [{"line": 7}]}
    assert text.startswith('"quoted"') and "handle 1.1a" in text and "limit_42" in text and len(text) < 200
    assert json.loads(server.results()[-1].rpartition("\n")[0]) == arguments


@pytest.mark.parametrize(
    "copied",
    ["Dear Li [hidden, handle 1.1a: K7]", "[hidden, handle 2.1]", "a\n[... Cut: this is an excerpt of 20,000 bytes."],
)
def test_a_call_that_copies_a_stub_is_not_run(serve, copied):
    written = []
    server = serve(reading(8, calls("write", path="a", parts=[{"text": copied}])))
    Agent(server.model(price=FULL), tools=[writer(written), pages()]).run("Go.")
    assert written == [] and "Write out the real text" in server.results()[-1]


def test_words_like_a_stub_are_no_copy_where_nothing_is_hidden(serve):
    written = []
    server = serve([calls("write", path="a", parts=[{"text": "[hidden, handle 1.1a]"}]), "Done."])
    Agent(server.model(), tools=[writer(written)]).run("Document the stubs.")
    assert len(written) == 1


def test_a_whole_stub_serves_as_a_handle(serve):
    server = serve(reading(8, calls("read_result", handle="[hidden, handle 1.1a]")))
    Agent(server.model(price=FULL), tools=[pages()]).run("Go.")
    assert json.loads(server.results()[-1].rpartition("\n")[0]) == {"n": 1}


def test_masking_long_thoughts_keeps_the_plan_in_them(serve):
    thought = f"{prose(2_000)}\n1. Read the pages\n2. Write to Li"
    server = serve([says(thought, ("page", {"n": 0})), *reading(8)])
    Agent(server.model(price=FULL), tools=[pages()]).run("Go.")
    sent = server.requests[-1]["messages"][2]["content"]
    assert len(sent) < 200 and sent.endswith("\n1. Read the pages\n2. Write to Li")


def test_a_resumed_run_sends_what_an_unbroken_one_does(serve):
    @tool(effect="write")
    def sign(n: int) -> str:
        """Sign a page."""
        return "Signed."

    def requests(sign):
        script = [calls("page" if n % 7 else "sign", n=n) for n in range(1, 61)]
        provider = Windowed(serve, [*script, "Done."])
        agent = Agent(provider.model(price=TENTH), tools=[pages(), sign], budget=LIFTED)
        run = agent.run("Go.")
        while run.pending:
            run.pending[0].approve()
            run = agent.resume(run.id)
        return provider.sent

    unbroken = requests(tool(effect="write", approve=False)(sign.__wrapped__))
    assert requests(sign) == unbroken and len(breaks(unbroken)) > 1


def test_a_session_keeps_its_prefix_from_turn_to_turn(serve):
    provider = Windowed(serve, [line for n in range(50) for line in (calls("page", n=n), f"Read {n}.")])
    for n in range(50):
        Agent(provider.model(price=TENTH), tools=[pages()]).run(f"Page {n}?", session="s")
    stubs = [text_of(request).count("[hidden, handle") for request in provider.sent]
    assert breaks(provider.sent) == [n for n in range(1, 100) if stubs[n] != stubs[n - 1]]
    assert 1 <= len(breaks(provider.sent)) <= 20 and stubs == sorted(stubs)


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("price", [FULL, TENTH])
def test_the_recorded_saving_is_close_to_the_difference_from_off(serve, price, language):
    (_, on), (_, off) = (read(serve, 40, price, 3_000, language, context) for context in (None, Context(off=True)))
    (saving,) = on.savings
    assert (saving.measure, off.savings) == ("masks", [])
    assert saving.tokens == pytest.approx(off.usage.input_tokens - on.usage.input_tokens, rel=0.05)
    assert saving.cost.units == pytest.approx((off.cost - on.cost).units, rel=0.1)


@pytest.mark.parametrize("price", [FULL, FIFTIETH, Price(1, 2, cached="0.0001")])
def test_a_step_measures_no_more_blocks_late_in_a_run_than_early(monkeypatch, price):
    measured, size = [], Block.size.fget
    monkeypatch.setattr(Block, "size", property(lambda block: measured.append(1) or size(block)))

    def work(steps):
        measured.clear()
        model = ScriptedModel([*(call("page", n=n) for n in range(steps)), "Done."], price=price)
        assert Agent(model, tools=[pages(1_000)], budget=LIFTED).run("Go.").output == "Done."
        return len(measured) / steps

    assert work(150) < work(50) + 3
