"""A run that goes round in circles is warned, then stopped."""

import gzip
import json

import pytest
from loopback import calls, says

from tightrein import Agent, Budget, ToolError, tool
from tightrein.agent.loops import Loops, Seen


@tool(effect="read")
def find(shelf: int, item: str = "bolt"):
    if shelf < 0:
        raise ToolError("No such shelf.")
    return []


def warned(run):
    return [int(step.key) for step in run.steps if step.note]


def test_row_14_the_same_call_and_result_is_warned_at_three_and_stopped_at_five(serve):
    spellings = [calls("find", shelf=9, item="bolt"), calls("find", item="bolt", shelf=9)]
    server = serve([*spellings * 2, spellings[0], "No bolts.", "Found one."])
    agent = Agent(server.model(), tools=[find], budget=Budget(steps=100))
    run = agent.run("Find a bolt.", id="r")
    assert ["new plan" in request["messages"][-1]["content"] for request in server.requests[:4]] == [0, 0, 0, 1]
    assert (run.status, run.reason, run.text, len(server.requests)) == ("stopped", "loop", "No bolts.", 6)
    assert agent.resume("r").output == "Found one."


@pytest.mark.parametrize(
    ("shelves", "first_warning", "reason"),
    [
        ([1, 1, 2, 2, 1, 1], None, None),
        ([1, 2, 1, 2], 4, None),
        ([1, 2] * 5, 4, "loop"),
        ([(1, 2, 3)] * 5, 3, "loop"),
        ([-1, -2, -3, -4, -5], 3, "loop"),
        ([-1, -2, 1, -3, -4], None, None),
        ([(-1, -2, -3, -4, -5)], None, None),
    ],
    ids=str,
)
def test_repeats_and_failures_are_counted_by_reply(serve, shelves, first_warning, reason):
    replies = [
        says(None, *(("find", {"shelf": n}) for n in (each if isinstance(each, tuple) else [each]))) for each in shelves
    ]
    run = Agent(serve([*replies, "Done."]).model(), tools=[find]).run("Go.")
    assert (min(warned(run), default=None), run.reason) == (first_warning, reason)


@pytest.mark.parametrize(("results", "options"), [("aaaaaaa", {"repeat": True}), ("abcdefg", {"effect": "read"})])
def test_changing_results_and_tools_that_may_repeat_are_no_loop(serve, results, options):
    left = list(results)
    poll = tool(lambda: left.pop(), name="poll", **options)
    run = Agent(serve([*[calls("poll")] * 7, "Done."]).model(), tools=[poll]).run("Go.")
    assert (run.status, warned(run), left) == ("done", [], [])


def test_empty_replies_stop_a_run_only_when_nothing_usable_comes_between(serve):
    assert Agent(serve([""] * 6).model(), tools=[find]).run("Go.").reason == "loop"
    scattered = [reply for shelf in range(6) for reply in ("", calls("find", shelf=shelf))]
    assert Agent(serve([*scattered, "Done."]).model(), tools=[find]).run("Go.").status == "done"


def alarmed(messages, *, repeats):
    """Whether a recorded run would have been warned."""
    loops = Loops()
    for position, message in enumerate(messages):
        if message["role"] == "user":
            loops = Loops()
        answers = {each.get("tool_call_id"): each["content"] for each in reversed(messages[position:])}
        seen = []
        for call in message.get("tool_calls") or ():
            result, function = answers[call["id"]], call["function"]
            what = (json.dumps(json.loads(function["arguments"]), sort_keys=True), result) if repeats else None
            seen.append(Seen(function["name"], what, result.startswith("Error")))
        if seen and loops.see(seen):
            return True
    return False


@pytest.mark.parametrize(("repeats", "flagged"), [(False, 8), (True, 13)], ids=["failures alone", "with repeats"])
def test_the_rules_flag_recorded_loops_and_no_other_recorded_run(shared_data, repeats, flagged):
    counts = {}
    for name in ("loop", "support", "long"):
        with gzip.open(shared_data / "runs" / f"{name}.jsonl.gz") as lines:
            alarms = [alarmed(json.loads(line)["messages"], repeats=repeats) for line in lines]
        counts[name] = (sum(alarms), len(alarms))
    assert counts == {"loop": (flagged, 15), "support": (0, 69), "long": (0, 28)}
