import json
import threading

import pytest
from loopback import Raw, calls
from pydantic import BaseModel

from tightrein import Budget, ConfigError, NoOutput, Price, RunFailed, Tiers, hand_off, planner, tool
from tightrein.testing import ScriptedModel, call


def plan(*steps):
    """Each step is a task, or a task and the ids that it needs."""
    pairs = [(each,) if isinstance(each, str) else each for each in steps]
    return json.dumps({"steps": [{"id": n, "task": task, "needs": ids} for n, (task, *ids) in enumerate(pairs, 1)]})


def brief(request):
    return request["messages"][1]["content"]


def task(request):
    return brief(request).rpartition(". ")[2]


def working(request):
    """Pays if its task says so, gives up on "fail", and goes round in circles on "spin"."""
    todo, results = task(request), [m["content"] for m in request["messages"] if m["role"] == "tool"]
    if "pay" in todo and not results:
        return call("pay", order="A1")
    if "fail" in todo:
        return call("give_up", reason="no way")
    return call("look") if "spin" in todo and "tools" in request else f"result of {todo}"


@tool(effect="read")
def look() -> str:
    """Look around."""
    return "nothing"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(effect="write", approve=False)
    def pay(order: str) -> str:
        """Pay an order."""
        paid.append(order)
        return "paid"

    return pay


class Verdict(BaseModel):
    cheaper: str


@pytest.mark.parametrize("tiers", [False, True])
def test_independent_steps_run_together_on_the_cheap_model_and_see_only_what_they_need(serve, tiers):
    together = threading.Barrier(2, timeout=20)

    def work(request):
        if task(request).startswith("查"):
            together.wait()
        return working(request)

    cheap, strong = serve(work), ScriptedModel([plan("查北京", "查上海", ("换算", 2)), '{"cheaper": "上海"}'])
    models = [Tiers(plan=strong, act=cheap.model())] if tiers else [strong, cheap.model()]
    run = planner(*models, tools=[look], output=Verdict).run("哪里便宜？")
    assert run.output == Verdict(cheaper="上海") and len(cheap.requests) == 3
    last = brief(cheap.requests[-1])
    assert (
        all(part in last for part in ("哪里便宜？", "1. 查北京", "result of 查上海")) and "result of 查北京" not in last
    )
    assert "look(): Look around." in brief(strong.requests[0]) and "result of 换算" in brief(strong.requests[1])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (plan(*"abcdefghi"), "9 steps"),
        (plan(), "0 steps"),
        (plan(("a", 7)), "needs step 7"),
        (plan(("a", 2), ("b", 1)), "circle"),
        (plan(("a", 1)), "needs itself"),
        (plan(" "), "no task"),
        (plan("a", "b").replace('"id": 2', '"id": 1'), "same id"),
    ],
)
def test_an_invalid_plan_is_sent_back_once_and_never_begun(bad, words):
    strong, cheap = ScriptedModel([bad, bad]), ScriptedModel(working)
    run = planner(strong, cheap).run("go")
    assert (run.status, run.reason, cheap.requests) == ("stopped", "output", [])
    assert words in strong.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize("trouble", ["fail", "spin"])
def test_a_replan_knows_what_was_written_and_cannot_repeat_it(pay, paid, trouble):
    strong = ScriptedModel([plan("a", f"pay and {trouble}", ("after", 2)), plan("pay again"), "All done."])
    cheap = ScriptedModel(working)
    assert planner(strong, cheap, tools=[pay, look]).run("go").output == "All done." and paid == ["A1"]
    for told in (brief(strong.requests[1]), brief(cheap.requests[-1])):
        assert all(part in told for part in ("[done] a", "[failed] pay", "[skipped] after", 'ran: pay({"order":"A1"})'))
    assert "after" not in map(task, cheap.requests)


@pytest.mark.parametrize("second", [plan("fail again"), plan()])
def test_a_run_with_steps_left_is_not_done_whatever_the_model_claims(second):
    strong = ScriptedModel([plan("a", "fail"), second, "All done."])
    run = planner(strong, ScriptedModel(working), replans=1, output=Verdict).run("go")
    assert (run.status, run.reason) == ("stopped", "incomplete")
    assert run.text.startswith("All done.\n\nNot done:\n- fail") and run.text.endswith("(failed) no way")
    with pytest.raises(NoOutput):
        run.output  # noqa: B018


def test_a_plan_waits_for_approval_and_a_reason_leads_to_another():
    strong, cheap = ScriptedModel([plan("坐飞机"), plan("坐火车"), "好"]), ScriptedModel(working)
    flow = planner(strong, cheap, approve=True)
    (pending,) = flow.run("去上海", id="t").pending
    assert (pending.kind, pending.arguments) == ("approval", json.loads(plan("坐飞机")))
    pending.reject("太贵")
    (pending,) = flow.resume("t").pending
    assert "太贵" in brief(strong.requests[1]) and cheap.requests == []
    pending.approve()
    assert flow.resume("t").output == "好" and list(map(task, cheap.requests)) == ["坐火车"]


@pytest.mark.parametrize(("reason", "plans"), [("", 1), ("No.", 3)])
def test_rejections_end_the_run(reason, plans):
    strong = ScriptedModel(lambda _: plan("a", "b"))
    flow = planner(strong, approve=lambda steps: len(steps) > 1)
    run = flow.run("go")
    while run.pending:
        run.pending[0].reject(reason)
        run = flow.resume(run.id)
    assert (run.status, run.reason, len(strong.requests)) == ("stopped", "rejected", plans)


@pytest.mark.parametrize("approved", [True, False])
def test_a_steps_approval_holds_up_only_what_needs_it(pay, paid, approved):
    strong, cheap = ScriptedModel([plan("pay", ("after", 1), "aside"), "Paid."]), ScriptedModel(working)
    flow = planner(strong, cheap, tools=[tool(pay, approve=True)])
    (pending,) = flow.run("go", id="t").pending
    assert sorted(map(task, cheap.requests)) == ["aside", "pay"]
    pending.approve() if approved else pending.reject("不行")
    run = flow.resume("t")
    assert (run.reason, paid) == ((None, ["A1"]) if approved else ("rejected", []))
    assert approved or "不行" in run.text


def test_a_fixed_plan_is_taken_in_order_and_never_rewritten():
    strong, cheap = ScriptedModel(["Half."]), ScriptedModel(working)
    run = planner(strong, cheap, steps=["a", "b", "fail", {"id": 4, "task": "c", "needs": [3]}]).run("go")
    assert list(map(task, cheap.requests)) == ["a", "b", "fail"] and "result of a" in brief(cheap.requests[2])
    assert run.reason == "incomplete" and "- c (skipped)" in run.text


def test_a_worker_can_hand_the_whole_run_to_a_person():
    cheap = ScriptedModel(call("hand_off", reason="Needs a lawyer."))
    run = planner(ScriptedModel([plan("a")]), cheap, tools=[hand_off]).run("go")
    assert (run.status, run.reason) == ("handed_off", "Needs a lawyer.")


def test_an_outage_is_resumed_and_not_replanned(serve):
    cheap = serve(lambda _: Raw(401, {"error": {"message": "bad key"}}))
    flow = planner(ScriptedModel([plan("a", "b", ("c", 1, 2)), "ok"]), cheap.model())
    with pytest.raises(RunFailed):
        flow.run("go", id="t")
    cheap.script = working
    assert flow.resume("t").output == "ok"


def test_one_budget_covers_all_and_a_resume_goes_on_with_the_same_plan(serve):
    pages = iter(range(10**6))
    cheap = serve(lambda request: "found" if task(request) == "a" else calls("page", n=next(pages)))
    strong = ScriptedModel([plan("a", ("b", 1)), "ok"], price=Price(10, 10))
    page = tool(lambda n: f"{n} " * 500, name="page", effect="read")
    flow = planner(strong, cheap.model(price=Price(10, 10)), tools=[page], budget=Budget(cost="$0.10"))
    run = flow.run("go")
    assert (run.status, run.reason) == ("stopped", "cost") and 0.05 < float(run.cost) <= 0.1
    assert "[done] a\n  found" in run.text and "Not done:\n- b" in run.text
    cheap.script = working
    assert flow.resume(run.id, budget=Budget(cost=1)).output == "ok"
    assert list(map(task, cheap.requests)).count("a") == 1


@pytest.mark.parametrize(
    "options", [{"steps": []}, {"steps": "a"}, {"steps": [{"id": 1}]}, {"replans": -1}, {"tools": look}, {"approve": 1}]
)
def test_mistakes_are_reported_when_it_is_made(options):
    with pytest.raises(ConfigError):
        planner(ScriptedModel([]), **options)
