"""A big result is sent as an excerpt, and `read_result` reaches the rest."""

import re

import pytest
from loopback import calls, says
from windowed import LIFTED, Windowed, pages, prose, reading, text_of

from tightrein import Agent, Budget, Context, tool
from tightrein.testing import ScriptedModel, call


def dumping(text):
    @tool(effect="read")
    def dump() -> str:
        """The whole log."""
        return text

    return dump


def handle_in(request):
    return re.search(r"handle ([\w/]+\.\d+)", text_of(request))[1]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_two_megabytes_are_sent_as_an_excerpt_and_can_be_paged_to_the_end(language):
    whole, read = f"START {prose(2_100_000, language)} END", []

    def script(request):
        last = request["messages"][-1]
        if last["role"] != "tool":
            return call("dump")
        if "Cut: this is an excerpt" in last["content"]:
            return call("read_result", handle="1.1")
        part, _, footer = last["content"].rpartition("\n")
        read.append(part)
        more = re.search(r"start=(\d+)", footer)
        return call("read_result", handle="1.1", start=int(more[1])) if more else "Read."

    model = ScriptedModel(script, window=None)
    run = Agent(model, tools=[dumping(whole)], budget=LIFTED, context=Context(limit=10**6)).run("Read the log.")
    first = model.requests[1]["messages"][-1]["content"]
    assert len(whole.encode()) > 2_000_000 and len(first.encode()) <= 16_000
    assert first.startswith("START") and first.endswith("END") and "handle 1.1" in first
    assert (run.output, "".join(read), run.steps[0].calls[0].result) == ("Read.", whole, whole)


@pytest.mark.parametrize("language, needle", [("en", "Invoice (K7"), ("zh", "发票号")])
def test_a_search_finds_every_place_across_pages(serve, language, needle):
    whole, found = "".join(f"{prose(21_000, language, n)}{needle}#{n}#" for n in range(100)), []

    def script(request):
        last = request["messages"][-1]
        if last["role"] != "tool":
            return calls("dump")
        if "[From character" not in last["content"]:
            return calls("read_result", handle="1.1", find=needle.lower())
        found.extend(re.findall(r"#(\d+)#", last["content"]))
        more = re.search(r"start=(\d+)", last["content"])
        return calls("read_result", handle="1.1", find=needle, start=int(more[1])) if more else "Found."

    assert Agent(serve(script).model(), tools=[dumping(whole)]).run("Find them.").output == "Found."
    assert found == [str(n) for n in range(100)]


def test_the_reader_is_offered_only_once_a_handle_is_in_view(serve):
    server = serve([calls("page", n=1), calls("dump"), "Done."])
    Agent(server.model(), tools=[pages(), dumping("x" * 20_000)]).run("Go.")
    assert [len(request["tools"]) for request in server.requests] == [2, 2, 3]


@pytest.mark.parametrize("handle", ["", "9.1", "1.2", "1.2a", "0.0", "abcdef/1.1", "1." + "9" * 5_000, "结果"], ids=len)
def test_a_wrong_handle_is_an_error_for_the_model(serve, handle):
    server = serve([calls("dump"), calls("read_result", handle=handle), "Done."])
    assert Agent(server.model(), tools=[dumping("x" * 20_000)]).run("Go.").output == "Done."
    assert server.results()[-1].startswith("Error: Nothing has the handle")


@pytest.mark.parametrize("summarised", [False, True])
def test_a_handle_of_an_earlier_turn_is_read_only_within_its_session_and_scope(serve, summarised):
    lines, whole = [calls("dump"), "Seen."], f"{prose(30_000)} PIN-4711 {prose(30_000)}"
    provider = Windowed(serve, lambda _: lines.pop(0))
    context = Context(every=1, keep=1) if summarised else None
    agent = Agent(provider.model(), tools=[dumping(whole), pages()], context=context, budget=LIFTED)
    agent.run("Dump it.", session="s", scope="li")
    handle = handle_in(provider.sent[-1])
    lines += reading(3)
    agent.run("Read on.", session="s", scope="li")
    assert (handle not in provider.last) == summarised

    def read(handle, **where):
        lines.extend([calls("dump"), calls("read_result", handle=handle, find="pin-"), "Seen."])
        return agent.run("And the PIN?", **where).step("2").calls[0]

    assert "PIN-4711" in read(handle, session="s", scope="li").result
    for where in ({"session": "other", "scope": "li"}, {"session": "s", "scope": "wang"}, {"scope": "li"}):
        assert read(handle, **where).status == "error"
    # Without its turn, the handle would name this turn's first result.
    assert read(handle.partition("/")[2], session="s", scope="li").status == "error"


def test_the_results_of_one_reply_share_a_small_window(serve):
    provider = Windowed(serve, [says(None, *(("page", {"n": n}) for n in range(4))), "Done."], window=6_000)
    assert Agent(provider.model(), tools=[pages(15_000)]).run("Go.").output == "Done."
    assert (provider.refused, provider.last.count("Cut: this is an excerpt")) == ([], 4)


def test_off_sends_a_result_whole(serve):
    server = serve([calls("dump"), "Done."])
    Agent(server.model(), tools=[dumping("x" * 100_000)], context=Context(off=True)).run("Go.")
    assert (server.results(), len(server.requests[-1]["tools"])) == (["x" * 100_000], 1)


def test_off_still_pages_a_result_that_the_budget_cut(serve):
    server = serve([calls("dump"), calls("read_result", handle="1.1"), "Done."])
    agent = Agent(server.model(), tools=[dumping("x" * 900_000)], context=Context(off=True))
    run = agent.run("Go.", budget=Budget(tokens=200_000))
    assert run.output == "Done." and len(run.step("2").calls[0].result) <= 16_000
