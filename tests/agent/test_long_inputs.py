"""An input beyond the window is read in parts, under the run's one budget."""

import re
from collections import Counter
from pathlib import Path

import pytest
from loopback import says
from windowed import DOWN, LIFTED, Windowed, prose

from tightrein import Agent, Budget, Context, ContextOverflow, Price, ProviderError, document

CODES = [f"K{n:03}" for n in range(100)]


def report(language="en", size=1_000):
    return "\n\n".join(f"{prose(size, language, n)} {code}" for n, code in enumerate(CODES))


def codes_in(text):
    return re.findall(r"K\d{3}", text.partition("The part:")[2])


def noting(text):
    return " ".join(codes_in(text)) or "Nothing."


def reader(serve, window=4_000, part=noting):
    return Windowed(serve, lambda _: "Listed.", window=window, part=part)


def read_once(provider):
    return [code for text in provider.asked("part") for code in codes_in(text)] == CODES


@pytest.mark.parametrize("language, ask", [("en", "List the codes."), ("zh", "列出所有编号。")])
@pytest.mark.parametrize("stated", [4_000, None, 20_000])
def test_every_part_of_a_document_is_read_once_with_the_request_in_view(serve, language, ask, stated):
    Path("report.md").write_text(report(language), encoding="utf-8")
    provider = reader(serve)
    run = Agent(provider.model(window=stated), budget=Budget(steps=1)).run(f"{ask}\n\n{document('report.md')}")
    assert run.output == "Listed." and read_once(provider) and all(ask in text for text in provider.asked("part"))
    assert re.findall(r"K\d{3}", provider.last.partition("The notes:")[2]) == CODES and ask in provider.last
    assert run.usage.input_tokens == sum(usage["prompt_tokens"] for usage in provider.server.billed)
    assert len(provider.refused) <= (0 if stated == 4_000 else 4)


def test_a_text_with_no_breaks_loses_no_character(serve):
    provider, text = reader(serve), "".join(f"{n}号😀" for n in range(6_000))
    Agent(provider.model()).run(text)
    assert "".join(each.partition("The part:\n")[2].partition("\n")[0] for each in provider.asked("part")) == text


def test_notes_that_are_too_long_are_read_in_turn(serve):
    provider = reader(serve, part=lambda text: f"{noting(text)} {prose(5_000)}")
    assert Agent(provider.model(), budget=LIFTED).run(report()).output == "Listed."
    assert any("The part:\nPart 1: " in text for text in provider.asked("part")) and provider.refused == []


def test_an_input_that_fits_is_sent_whole(serve):
    provider, text = reader(serve), prose(15_000)
    Agent(provider.model()).run(text)
    assert text in provider.last and provider.taken["part"] == []


def test_off_sends_a_long_input_as_it_is(serve):
    with pytest.raises(ContextOverflow):
        Agent(reader(serve).model(), context=Context(off=True)).run(report())


def test_a_part_with_no_notes_is_not_passed_off_as_empty(serve):
    provider = reader(serve, part=lambda text: says("", finish="length") if "K050" in codes_in(text) else "Nothing.")
    Agent(provider.model()).run(report())
    assert provider.last.count("this part is unknown") == 1


@pytest.mark.parametrize("field, small, large", [("tokens", 20_000, 200_000), ("cost", "$0.02", "$1")])
@pytest.mark.parametrize("window", [4_000, 3_000])
def test_the_run_says_how_far_the_budget_went_and_resumes_from_there(serve, field, small, large, window):
    provider = reader(serve)
    run = Agent(provider.model()).run(report(), budget=Budget(**{field: small}))
    read = sum(len(codes_in(text)) for text in provider.asked("part"))
    assert (run.status, run.reason, provider.sent) == ("stopped", field, []) and 10 < read < 90
    assert int(re.search(r"(\d+)% of the input read", run.text)[1]) == pytest.approx(read, abs=2) and "K005" in run.text
    assert (run.cost if field == "cost" else run.usage.total_tokens) <= small

    run = Agent(provider.model(window=window)).resume(run.id, budget=Budget(**{field: large}))
    assert run.output == "Listed." and read_once(provider)


def test_notes_that_the_budget_cut_short_are_taken_again(serve):
    def part(text):
        lowered = provider.taken["part"][-1]["max_tokens"] < 100
        return says("K", finish="length") if lowered else noting(text)

    provider = reader(serve, part=part)
    agent = Agent(provider.model(price=Price(0, 1_000)))
    run = agent.run(report(), budget=Budget(cost="$0.30"))
    assert run.reason == "cost" and agent.resume(run.id, budget=Budget(cost="$50")).output == "Listed."
    assert re.findall(r"K\d{3}", provider.last.partition("The notes:")[2]) == CODES
    assert max(Counter(provider.asked("part")).values()) == 2


def test_a_provider_failure_among_the_parts_loses_none(serve):
    failures = [DOWN]
    provider = reader(
        serve, part=lambda text: failures.pop() if failures and "K050" in codes_in(text) else noting(text)
    )
    with pytest.raises(ProviderError):
        Agent(provider.model()).run(report(), id="r")
    assert Agent(provider.model()).resume("r").output == "Listed."
    assert sorted(Counter(provider.asked("part")).values())[-2:] == [1, 2]


def test_a_session_keeps_its_history_and_later_turns_get_the_notes(serve):
    provider = reader(serve)
    agent = Agent(provider.model())
    for input in ("I am Li.", report(), "And K042?"):
        agent.run(input, session="s")
    assert read_once(provider) and provider.taken["summary"] == []
    assert "I am Li." in provider.last and all(code in provider.last for code in CODES)
