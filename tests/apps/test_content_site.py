"""Publishing and watching, in Chromium, on a stand-in site. The browser can reach no other host."""

import asyncio
import json
import os
import shutil
import threading
import time
from pathlib import Path

import httpx2
import pytest
from content_site import SELECTORS, NotesSite
from served import TOKEN, Process, until

from tightrein import ConfigError, RunFailed, ToolError
from tightrein.apps.content import Config, make
from tightrein.apps.content.browser import Browser, Comment
from tightrein.apps.content.config import Covers, Rule, Selectors, Site
from tightrein.apps.content.lettering import find_font
from tightrein.apps.content.outlet import rule_for

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
try:
    find_font(Covers(), chinese=False)
    assert CHROMIUM, "Chromium is not on PATH"
except (AssertionError, ConfigError) as error:
    if os.environ.get("CI") == "true":
        raise
    pytest.skip(str(error), allow_module_level=True)

POST = {"title": "Cold brew, no fuss", "body": "Steep it <b>overnight</b>.\nThat's all 🍵", "tags": ["tea"]}
CONFIG = """app: content
model: {{name: m, base_url: "{model}"}}
samples: mine.txt
covers: {{width: 300, height: 400}}
site: {{selectors: site.yaml, profile: profile, browser: ./browser, headless: true}}
watch:
  hours: {hours}
  rules:
    - {{keywords: [recipe], notes: image, reply: It is in the text.}}
    - {{keywords: [recipe], notes: video, reply: It is in the video.}}
    - {{keywords: [refund]}}
"""


def script(request):
    told = request["messages"][0]["content"]
    return told.split("tell them: ")[1].split("\n")[0] if "tell them" in told else json.dumps(POST)


@pytest.fixture
def site():
    server = NotesSite()
    Path("site.yaml").write_text(SELECTORS.format(url=server.url))
    Path("mine.txt").write_text("Oats, the lazy way\n\nSoak them before bed.")
    Path("browser").write_text(
        f"#!/bin/sh\nexec {CHROMIUM} --headless --disable-gpu --disable-quic --no-proxy-server "
        '--host-resolver-rules="MAP * ~NOTFOUND, EXCLUDE 127.0.0.1" '
        '--blink-settings=allowScriptsToCloseWindows=true "$@"'
    )
    Path("browser").chmod(0o700)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def apps(site, serve):
    def configured(hours=0):
        Path("my.yaml").write_text(CONFIG.format(model=serve(script).url, hours=hours))
        return make(Config.read("my.yaml"))

    return configured


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on by half an hour."""
    return lambda: monkeypatch.setattr(time, "time", lambda now=time.time: now() + 1_801)


def waiting(run):
    assert len({each.kind for each in run.pending}) == len(run.pending), run.pending
    return {each.kind: each for each in run.pending}


def test_a_post_is_published_as_approved_and_watched_while_a_reply_waits(site, apps, later):
    (app, login, _), site.needs_login = apps(hours=0.5), True
    first = waiting(run := app.run("cold brew"))["approval"]
    assert not Path("profile").exists()
    first.approve()
    again = waiting(app.resume(run.id))["approval"]
    assert "The login has expired" in again.arguments["last_try"] and not site.posts
    assert login.run(f"{site.url}/login").status == "done"

    site.comments = [("a", "Li", "Nice"), ('b"]', "Li", "Recipe, please?"), ("c", "me", "My recipe is above")]
    again.approve()
    pending = waiting(app.resume(run.id))
    [sent], shown = site.posts, first.arguments
    assert (
        (sent["title"], sent["text"]) == (shown["title"], shown["text"]) == (POST["title"], POST["body"] + "\n\n#tea")
    )
    assert sent["cover"] == Path(shown["cover"]).read_bytes() and sent["automated"] is True
    assert set(pending) == {"approval", "timer"}

    site.comments.insert(0, ("d", "Wu", "The recipe failed. Refund!"))
    site.likes = "1.2万"
    later()
    pending = waiting(app.resume(run.id))
    assert set(pending) == {"approval", "question"} and "Refund!" in str(pending["question"]) and not site.replies
    pending["approval"].approve()
    pending["question"].answer("done")
    run = app.resume(run.id)
    assert "likes 3 → 1.2万; 3 comments, 1 answered, 0 replies rejected, 1 handed to you" in run.output
    assert site.replies == [("/note/1", 'b"]', "It is in the text.")] and len(site.posts) == 1


def test_a_captcha_parks_the_watch_of_a_video_and_no_other_run_takes_its_comment(site, apps):
    watch, note = apps()[2], f"{site.url}/note/video"
    site.captcha, site.comments = True, [("a", "Li", "recipe?"), ("b", "Wu", "recipe?")]
    question = waiting(run := watch.run(note))["question"]
    assert "captcha" in str(question)
    site.captcha = False
    question.answer("yes")
    approvals = {each.arguments["comment"]["id"]: each for each in watch.resume(run.id).pending}
    assert watch.run(note).status == "done"
    approvals["b"].approve()
    waiting(watch.resume(run.id))["approval"].reject()
    assert "1 answered, 1 replies rejected" in watch.resume(run.id).output
    assert site.replies == [("/note/video", "b", "It is in the video.")]
    with pytest.raises(RunFailed, match="not a note's address"):
        watch.run(f"{site.url}/publish")


def test_a_note_of_someone_else_gets_no_reply(site, apps):
    site.comments, note = [("a", "Li", "recipe?")], f"{site.url}/note/theirs"
    [question] = apps()[2].run(note).pending
    assert question.kind == "question" and "not shown as yours" in str(question)
    browser = Browser(Config.read("my.yaml").site, Selectors.read("site.yaml"))
    with pytest.raises(ToolError, match="not shown as yours"):
        asyncio.run(browser.reply(note, Comment(*site.comments[0]), "Hi"))
    assert not site.replies


def test_a_served_post_is_published_once_after_an_approval_through_the_api(site, apps, tmp_path):
    apps()
    process = Process("serve", "my.yaml", log=tmp_path / "log")
    try:
        with httpx2.Client(base_url=process.url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False) as api:
            api.post("/runs", json={"agent": "content", "input": "cold brew", "id": "r"}).raise_for_status()
            [pending] = until(lambda: api.get("/runs/r").json()["pending"])
            assert pending["arguments"]["title"] == POST["title"] and not site.posts
            for _ in range(2):
                api.post("/runs/r/decisions", json={"step": pending["step"], "action": "approve"})
            until(lambda: api.get("/runs/r").json()["status"] == "done")
    finally:
        process.kill()
    assert len(site.posts) == 1


def test_a_failure_before_the_click_asks_again_and_one_after_it_is_unknown(site, apps):
    app, site.longest_title = apps()[0], 5
    approval = waiting(run := app.run("cold brew"))["approval"]
    data = (cover := Path(approval.arguments["cover"])).read_bytes()
    for content, cause in ((data + b"!", "file was changed"), (data, "changed or cut the text")):
        cover.write_bytes(content)
        approval.approve()
        approval = waiting(app.resume(run.id))["approval"]
        assert cause in approval.arguments["last_try"] and not site.posts
    site.longest_title, site.on_post = 20, lambda: setattr(site, "captcha", True)
    approval.approve()
    assert "The click was made" in waiting(app.resume(run.id))["unknown"].note and len(site.posts) == 1


def test_a_kill_after_the_click_does_not_publish_twice(site, apps, tmp_path):
    app, killed = apps(hours=1)[0], threading.Event()
    site.on_post = lambda: killed.wait(60)
    waiting(app.run("cold brew", id="r"))["approval"].approve()
    process = Process("resume", "my.yaml", "r", log=tmp_path / "log")
    until(lambda: site.posts or process.poll() is not None, 120)
    process.kill()
    killed.set()
    waiting(app.resume("r"))["unknown"].resolve("it is there")
    waiting(app.resume("r"))["question"].answer("-")
    assert app.resume("r").status == "done" and len(site.posts) == 1


def test_a_reply_goes_under_its_comment_or_nowhere_and_browsers_take_turns(site):
    settings = Site(profile="profile", browser="./browser", headless=True)
    browser, note = Browser(settings, Selectors.read("site.yaml")), f"{site.url}/note/1"
    site.comments, site.reply_works = [("a", "Li", "recipe?"), ("b", "Wu", "edited")], False

    async def both():
        comments = Comment("a", "Li", "recipe?"), Comment("b", "Wu", "recipe?")
        return await asyncio.gather(*(browser.reply(note, each, "Hi") for each in comments), return_exceptions=True)

    lost, edited = asyncio.run(both())
    assert isinstance(lost, ToolError) and "not addressed" in str(lost)
    assert isinstance(edited, ToolError) and "was changed" in str(edited) and not site.replies


def test_a_look_that_fails_twice_in_a_row_asks_a_person(site, apps, later):
    watch = apps(hours=24)[2]
    Path("browser").unlink()
    run = watch.run(f"{site.url}/note/1")
    assert set(waiting(run)) == {"timer"}
    later()
    waiting(watch.resume(run.id))["question"].answer("no")
    assert "browser was not found" in watch.resume(run.id).output


def test_a_rejected_post_stays_a_draft_and_opens_no_browser(apps):
    app = apps()[0]
    waiting(run := app.run("cold brew"))["approval"].reject()
    assert "stays a draft" in app.resume(run.id).output and not Path("profile").exists()


def test_rules_tell_video_notes_from_image_notes():
    rules = [Rule(keywords=["教程"], notes="video", reply="看视频"), Rule(keywords=["退款"])]
    assert rule_for(rules, "video", "求教程") is rules[0] and rule_for(rules, "image", "求教程") is None
    assert rule_for(rules, "video", "教程没用，退款") is rules[1]


def test_the_shipped_selectors_are_complete_and_a_mistake_names_its_line():
    shipped = Site(profile="profile").selectors
    assert "UNTRIED" in shipped.read_text("utf-8") and Selectors.read(shipped).comment_id == "id"
    Path("mine.yaml").write_text(shipped.read_text("utf-8").replace("upload:", "uplod:"), "utf-8")
    with pytest.raises(ConfigError, match=r"line 9.*uplod"):
        Selectors.read("mine.yaml")
