"""The console in Chromium, against a real service."""

import contextlib
import json
import os
import re
import shutil
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal
from urllib.parse import quote

import desk
import pytest
from served import TOKEN, serving, until
from support_app import support

from tightrein import END, Agent, Branch, Budget, Cap, Graph, RunFailed, ask, step, tool, workflow
from tightrein.errors import ProviderError
from tightrein.journal import tokens
from tightrein.testing import ScriptedModel, call

missing = pytest.fail if os.environ.get("CI") == "true" else lambda why: pytest.skip(why, allow_module_level=True)
try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    missing("playwright is not installed")

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
LOST = "My parcel {} is lost, please refund it."
HOSTILE = '<img src=x onerror="document.title=1"></bdi><script>alert(1)</script>{0}$&'


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not found:
        missing("Chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=[*QUIET, "--disable-gpu", "--no-first-run"])


@contextlib.contextmanager
def console(*runnables):
    """A service whose pages are closed before it stops."""
    with serving(*runnables) as host, contextlib.ExitStack() as host.pages:
        yield host


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails on any error in it, any request elsewhere, and any token in an address."""
    faults = []

    def open_page(host, place="runs", token=TOKEN, refusals=(), **options):
        page = host.pages.enter_context(browser.new_context(**{"locale": "en-GB"} | options)).new_page()

        def logged(message):
            if message.type in ("error", "warning") and not any(str(each) in message.text for each in refusals):
                faults.append(message.text)

        page.on("console", logged)
        page.on("pageerror", faults.append)
        page.on("request", lambda r: (not r.url.startswith(f"{host.url}/") or TOKEN in r.url) and faults.append(r.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        page.go = lambda place: page.goto(f"{host.url}/#/{place}")
        if token:
            page.goto(f"{host.url}/#token={token}")
            page.wait_for_selector("nav")
        page.go(place)
        return page

    desk.refunded.clear()
    yield open_page
    assert faults == []


def poll(page):
    """Spares the wait for the page's next look."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def token_for(host, role, scope=None):
    secret = f"{role}-{scope}-0123456789abcdef"
    host.store.database.write(lambda db: tokens.add(db, tokens.Token(f"{role}r", role, scope), secret))
    return secret


def fetch(host, path, token=TOKEN):
    request = urllib.request.Request(host.url + path, headers={"Authorization": f"Bearer {token}"})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code, None


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_a_notices_link_leads_through_signing_in_to_its_run(visit):
    id, scope = "工单/7?#%41 &", "a&b=c"
    desk.support.run("Where is A1?", id=id, scope=scope)
    with console(desk.support) as host:
        page = visit(host, f"runs/{quote(id, safe='')}?scope={quote(scope, safe='')}", token=None, refusals=[401, 404])
        for secret in ("错误", "wrong", token_for(host, "approve")):
            page.get_by_label("Access token").fill(secret)
            page.keyboard.press("Enter")
            expect(page.locator("[role=alert]:has-text('unknown or was revoked'), .tiles")).to_be_visible()
        expect(page.locator("h1")).to_have_text(id)
        page.go("runs/none")
        expect(page.get_by_role("alert")).to_contain_text("no such run")
        host.store.database.write(lambda db: tokens.revoke(db, "approver"))
        poll(page)
        expect(page.get_by_label("Access token")).to_be_visible()
        assert page.evaluate("localStorage.length") == 0


def test_the_list_is_live_and_filters_and_keeps_still_while_in_use(visit):
    with console(desk.support, desk.exchange) as host:
        page = visit(host, refusals=["ERR_INTERNET_DISCONNECTED"])
        assert TOKEN not in page.url
        expect(page.get_by_text("No runs yet")).to_be_visible()
        waiting, rows = desk.support.run(LOST.format("A1"), id="first"), page.locator(".runs a")
        expect(rows).to_contain_text(["Waiting"])
        rows.focus()
        place = rows.bounding_box()
        desk.exchange.run("A swap", id="second", scope="london")
        desk.support.cancel(waiting.id)
        poll(page)
        expect(button(page, "Show the latest runs")).to_be_visible()
        expect(rows).to_contain_text(["Cancelled"])
        expect(rows).to_be_focused()
        assert rows.bounding_box() == place
        button(page, "Show the latest runs").click()
        expect(rows).to_contain_text(["second", "first"])
        page.get_by_label("Status").select_option("cancelled")
        expect(rows).to_have_text([re.compile("first")])
        page.get_by_label("Agent").select_option("exchange")
        expect(page.get_by_text("No runs match")).to_be_visible()
        page.context.set_offline(True)
        poll(page)
        expect(page.get_by_text("Connection lost")).to_be_visible()
        page.context.set_offline(False)
        poll(page)
        expect(page.get_by_text("Connection lost")).to_be_hidden()


def test_the_inbox_on_a_phone_takes_every_kind_of_decision_once(visit):
    @workflow
    async def sizes(_: str) -> str:
        return f"{await ask('Which size?', Literal['M', 'L'])} x {await ask('How many?', int)}"

    desk.support.run("你好", session="s")
    desk.support.run("A1 丢了", session="s")
    desk.support.run(LOST.format("A2"), id="rejected")
    for order in ("A199", "A299"):
        desk.support.run(LOST.format(order), id=order).pending[0].approve()
        desk.support.resume(order)
    sizes.run("A swap", id="sizes")
    desk.refunded.clear()
    with console(desk.support, sizes) as host:
        page = visit(host, "inbox", refusals=[422], locale="zh-CN", **PHONE)
        cards, posts = page.locator(".pending"), []
        page.on("request", lambda request: request.method == "POST" and posts.append(request))
        expect(cards).to_have_count(5)
        expect(page).to_have_title("(5) 待办 · tightrein")
        expect(cards.first).to_contain_text(re.compile("你好.*A1 丢了.*amount329.00"))
        assert fits(page) and button(cards.first, "批准").bounding_box()["height"] >= 44
        button(cards.first, "批准").evaluate("button => { button.click(); button.click() }")
        expect(cards.first).to_contain_text("已批准")
        assert len(posts) == 1
        cards.nth(1).get_by_role("textbox").fill("It was delivered.")
        button(cards.nth(1), "驳回").tap()
        cards.nth(2).get_by_role("textbox").fill("Refund R-1 sent")
        button(cards.nth(2), "已生效").tap()
        button(cards.nth(3), "未生效，重试").tap()
        button(cards.nth(4), "L").tap()
        many = cards.filter(has_text="How many?")
        many.get_by_role("textbox").fill("a few")
        page.keyboard.press("Enter")
        expect(many.get_by_role("alert")).to_contain_text("does not answer")
        many.get_by_role("textbox").fill("2")
        page.keyboard.press("Enter")
        until(lambda: fetch(host, "/runs/sizes")[1]["text"] == "L x 2")
        until(lambda: "It was delivered." in (fetch(host, "/runs/rejected")[1]["text"] or ""))
        until(lambda: fetch(host, "/runs/A199")[1]["status"] == "done")
        expect(page).to_have_title("(1) 待办 · tightrein")  # the retry failed again, which is a new card
        assert sorted(desk.refunded) == ["A1", "A299"]
        button(page, "清除已处理").tap()
        expect(cards).to_have_count(1)


def test_another_persons_decision_moves_no_button_and_loses_no_text(visit):
    runs = [desk.support.run(LOST.format(f"A{number}")) for number in range(3)]
    with console(desk.support) as host:
        page = visit(host, "inbox", refusals=[409], viewport={"width": 1000, "height": 2400})
        cards = page.locator(".pending")
        cards.nth(2).get_by_role("textbox").fill("half a reas")
        place = button(cards.nth(2), "Approve").bounding_box()
        runs[0].pending[0].approve(by="mei")
        desk.support.run(LOST.format("A9"))
        poll(page)
        expect(cards).to_contain_text(["Already decided by mei", "A1", "A2", "A9"])
        expect(cards.nth(2).get_by_role("textbox")).to_be_focused()
        page.route("**/pendings?*", lambda route: None)  # so that the click comes before the page has heard
        runs[1].pending[0].reject(by="li")
        button(cards.nth(1), "Approve").click()
        expect(cards.nth(1)).to_contain_text("Already decided by li")
        expect(cards.nth(2).get_by_role("textbox")).to_have_value("half a reas")
        assert button(cards.nth(2), "Approve").bounding_box() == place
        page.unroute_all(behavior="ignoreErrors")


def test_hostile_text_stays_text_and_arguments_are_shown_exactly(visit):
    @tool(effect="write")
    def pay(to: str, account: int, memo: dict) -> str:
        """Pay."""
        return HOSTILE

    memo = {HOSTILE: "x" * 3000 + "END"}
    script = [call("pay", to="eve\u202egro.\u200bknab", account=6222021234567890123, memo=memo), HOSTILE]
    agent = Agent(ScriptedModel(script), name="payer", instructions=HOSTILE, tools=[pay])
    agent.run(HOSTILE, id="..", scope=HOSTILE)
    with console(agent) as host:
        page = visit(host, "inbox", refusals=["TrustedHTML"], **PHONE)
        shown = f"toeveU+202Egro.U+200Bknabaccount6222021234567890123memo{HOSTILE}{memo[HOSTILE]}"
        expect(page.locator(".arguments")).to_contain_text(shown)
        expect(page.locator(".quote")).to_have_text(HOSTILE)
        assert fits(page)
        page.get_by_role("link", name="..").click()
        button(page, "Approve").click()
        expect(page.locator(".card", has_text="Answer")).to_contain_text(HOSTILE)
        page.get_by_text("Show in full").click()
        expect(page.locator(".request")).to_contain_text(shown)
        assert fits(page) and page.locator("main img, main script").count() == 0
        page.go("runs")
        expect(page.locator(".runs .input")).to_have_text(HOSTILE)
        assert fits(page)
        assert "TrustedHTML" in page.evaluate("try { document.body.innerHTML = 'x' } catch (error) { error.message }")


def test_a_timeline_shows_each_request_and_a_run_is_resumed_and_cancelled_there(visit):
    model = ScriptedModel([call("track", parcel_id="P1"), ProviderError("It is down."), "It is in Chengdu."])
    agent = Agent(model, name="tracker", instructions="Be brief.", tools=[desk.track])
    with pytest.raises(RunFailed):
        agent.run("Where is P1?", id="r")
    desk.exchange.run("A swap", id="swap")
    with console(agent, desk.exchange) as host:
        page = visit(host, "runs/r", color_scheme="dark")
        expect(page.locator(".card", has_text="How it ended")).to_contain_text("It is down.")
        page.get_by_text("What the model was sent").first.click()
        button(page, "Resume").click()
        expect(page.locator(".heading .badge")).to_have_text("Done")
        expect(page.locator(".result")).to_have_text("last_scan成都转运中心days_since9")
        expect(page.locator(".bars li")).to_have_count(2)
        page.get_by_text("Exact request, checked").click()  # in the fold, which has stayed open
        expect(page.locator(".request code")).to_contain_text("Be brief.")
        assert json.loads(page.locator(".request code").text_content()) == model.requests[0]
        page.go("runs/swap")
        button(page, "Cancel run").click()
        expect(page.locator(".outcome")).to_have_text("The run was cancelled")


def test_a_long_run_shows_its_last_steps_and_earlier_ones_on_request(visit):
    @workflow
    async def count(_: str) -> int:
        return sum([await step(desk.track, f"P{number}") != {} for number in range(1000)])

    count.run("Count", id="long")
    with console(count) as host:
        page = visit(host, "runs/long")
        expect(page.locator(".step")).to_have_count(50)
        button(page, "Show earlier steps").click()
        expect(page.locator(".step")).to_have_count(250)
        expect(page.locator(".step").first).to_contain_text("P750")
        version = fetch(host, "/console/runs/long")[1]["version"]
        assert fetch(host, f"/console/runs/long?seen={quote(version)}") == (200, None)


@dataclass
class Tries:
    count: int = 0


def test_a_graphs_picture_marks_the_path_and_hides_no_node(visit):
    knots = Graph(
        Tries,
        {"再试": lambda tries: {"count": tries.count + 1}, HOSTILE: lambda _: None, "rescue": lambda _: None},
        {"再试": Branch(lambda t: t.count < 3, {True: "再试", False: HOSTILE}), HOSTILE: END, "rescue": "再试"},
        start="再试",
        fallback="rescue",
        name="knots",
    )
    knots.run({}, id="knots")
    desk.triage.run({"message": "Where is A1?"}, id="triage")
    with console(desk.triage, knots) as host:
        page = visit(host, "runs/knots")
        for id, path, taken in (
            ("knots", f"再试 → 再试 → 再试 → {HOSTILE}", 4),
            ("triage", "classify → draft → review → draft → review → send", 6),
        ):
            page.go(f"runs/{id}")
            expect(page.locator(".graph svg")).to_have_attribute("aria-label", f"Path taken: {path}")
            expect(page.locator(".edge.taken")).to_have_count(taken)
            crossings = """() => [...document.querySelectorAll(".edge")].flatMap((edge) =>
                Array.from({ length: 99 }, (_, at) => edge.getPointAtLength(edge.getTotalLength() * (at + 1) / 100))
                .filter((point) =>
                    [...document.querySelectorAll(".node rect")].some((box) => box.isPointInFill(point))))"""
            assert page.evaluate(crossings) == []
        page.get_by_text("Its own steps").first.click()
        expect(page.locator(".unfolded").first).to_contain_text("find_order")
        page.get_by_role("link", name="Open this run").click()
        expect(page.get_by_role("link", name="Part of triage")).to_be_visible()


def test_the_charts_add_up_in_both_languages(visit):
    Cap(daily="¥5").set()
    runs = [desk.support.run("Where is A1?") for _ in range(3)] + [desk.support.run("A2?", budget=Budget(steps=2))]
    spent = f"{sum(run.cost for run in runs):.4f}".rstrip("0")
    with console(desk.support) as host:
        page = visit(host, "figures", **PHONE)
        expect(page.locator(".tile strong")).to_contain_text([spent, "4", "75%"])
        expect(page.locator(".bars li")).to_have_count(14)
        expect(page.locator(".bars li").last).to_have_attribute("aria-label", re.compile("Done 3 · Stopped 1$"))
        expect(page.get_by_text(f"{spent} of ¥5.00")).to_be_visible()
        assert fits(page)
        button(page, "中文").click()
        page.get_by_label("时间范围").select_option("30")
        expect(page.locator(".bars li")).to_have_count(60)
        expect(page.locator("html")).to_have_attribute("lang", "zh-CN")


def test_a_submit_token_tries_an_agent_and_sees_its_steps_as_they_come(visit):
    go_on = threading.Event()

    @tool(effect="read")
    def look_up() -> str:
        """Look."""
        return str(go_on.wait(60))

    model = ScriptedModel([call("look_up"), "Found it.", "You are welcome."])
    with console(Agent(model, name="finder", tools=[look_up])) as host:
        page = visit(host, "try", token_for(host, "submit", "shop"))
        expect(page.locator("nav a")).to_have_text(["Runs", "Try"])
        page.get_by_label("Write a message").fill("Find it")
        page.keyboard.press("Enter")
        expect(page.locator(".step")).to_contain_text("look_upRunning")
        go_on.set()
        expect(page.get_by_text("Found it.")).to_be_visible()
        page.get_by_label("Write a message").fill("Thanks")
        button(page, "Send").click()
        expect(page.get_by_text("You are welcome.")).to_be_visible()
        assert "Find it" in json.dumps(model.requests[-1])
        page.reload()
        page.get_by_role("link", name="Open this run").first.click()
        expect(page.locator(".card", has_text="Answer")).to_contain_text("Found it.")
        page.go("inbox")
        expect(page.get_by_text("This token cannot open this page")).to_be_visible()


def test_trying_the_support_desk_is_one_conversation(visit):
    with console(support(model=ScriptedModel([]))[0]) as host:
        page = visit(host, "try", token_for(host, "submit"))
        for said, reply in (("I want a refund", "Which order"), ("A1006", "We have refunded")):
            page.get_by_label("Write a message").fill(said)
            page.keyboard.press("Enter")
            expect(page.locator(".reply").last).to_contain_text(reply)
        page.get_by_role("link", name="Open this run").last.click()
        expect(page.locator(".card", has_text="Answer")).to_contain_text("We have refunded")
        expect(page.get_by_text("Timeline")).to_be_hidden()


def test_the_data_routes_keep_to_a_tokens_role_and_scope(each_journal):
    for cap in (Cap(daily="¥9"), Cap(daily="¥1", each_scope=True)):
        cap.set()
    for scope in ("ours", "theirs", "theirs"):
        desk.support.run("Where is A1?", scope=scope)
    desk.support.run("Where is A1?", scope="theirs", id="r")
    with console(desk.support) as host:
        ours, submit = token_for(host, "approve", "ours"), token_for(host, "submit")
        for path in ("runs/r", "runs/r/step", "figures"):
            statuses = [fetch(host, f"/console/{path}?scope=theirs", token)[0] for token in (TOKEN, ours, submit, "x")]
            assert statuses == [200, 403, 403, 401]
        assert fetch(host, "/console/runs/r", ours)[0] == 404
        whole, part = (fetch(host, "/console/figures", token)[1] for token in (TOKEN, ours))
        assert (whole["report"]["runs"], part["report"]["runs"]) == (4, 1)
        assert [cap["scope"] for cap in part["caps"]] == ["ours"] and "theirs" not in json.dumps(part)
        for path in ("runs/r/step?key=9", "runs/r/step?key=%ff", "runs/r?start=0", "figures?days=1e99"):
            assert fetch(host, f"/console/{path}&scope=theirs")[0] == 422
        assert fetch(host, "/static/..%2Fconsole.py")[0] == fetch(host, "/static/console.py")[0] == 404


def test_every_phrase_has_its_chinese_and_no_other_is_kept():
    texts = {each.name: each.read_text() for each in (files("tightrein.service") / "static").iterdir()}
    translated = re.findall(r'"([^"\n]+)":\s+"', texts.pop("chinese.js"))
    assert sorted(translated) == sorted(set(re.findall(r'\bt\("([^"]+)"', "".join(texts.values()))))
