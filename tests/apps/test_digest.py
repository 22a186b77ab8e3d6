import asyncio
import contextlib
import hashlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from loopback import Raw
from markdown_it import MarkdownIt
from receiver import Receiver
from served import until
from tools.test_channel import DINGTALK, FEISHU, KEY, SECRET, SLACK, WECOM, mailbox, robot

from tightrein import Budget, ConfigError, Register, RunFailed
from tightrein.apps import digest
from tightrein.testing import check

SAMPLE = Path(digest.__file__).parent / "sample"
DAY = 86_400
REFUSE, HANG_UP = (lambda _: Raw(403)), (lambda _: None)


def item(name, *, title=None, text=None, age=0.0, link=None, id=None):
    words = " ".join(re.findall(".{6}", hashlib.sha256(str(name).encode()).hexdigest()))
    date = "" if age is None else f"<pubDate>{formatdate(time.time() - age * DAY)}</pubDate>"
    return (
        f"<item><guid isPermaLink='false'>{id or name}</guid><title>{escape(title or f'Battery {name}')}</title>{date}"
        f"<link>{link or f'https://example.com/item/{name}'}</link>"
        f"<description>{escape(escape(text or words))}</description></item>"
    )


def rss(*items):
    return f'<?xml version="1.0"?><rss version="2.0"><channel><title>News</title>{"".join(items)}</channel></rss>'


def feed(*items, name="a.xml"):
    Path(name).write_text(rss(*items), encoding="utf-8")


def editor(request):
    """A model that does well."""
    said = request["messages"][1]["content"]
    if said.startswith("{"):
        return json.dumps({"summary": f"In short: {json.loads(said)['title']}"})
    return json.dumps(
        {"numbers": [n for n, line in enumerate(said.splitlines(), 1) if re.search("(?i)batter|电池", line)]}
    )


def judged(server):
    return [said for each in server.requests if not (said := each["messages"][1]["content"]).startswith("{")]


def named(server):
    return {"name": "test-model", "base_url": server.url, "price": {"input": 1, "output": 2}, "window": 100_000}


def app(**keys):
    keys = {"app": "digest", "feeds": ["a.xml"], "summarise": False} | keys
    Path("digest.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return digest.make(digest.Config.read("digest.yaml"))


def names(text):
    return re.findall(r"example\.com/item/(\w+)", text)


class Hook(Receiver):
    """`arrived` has the items of the requests that it did not refuse."""

    def __init__(self):
        super().__init__(self._answer)
        self.reply, self.arrived = lambda _: Raw(200), []

    def _answer(self, request):
        reply = self.reply(request)
        if reply is None or (reply.status == 200 and reply.body in (b"", {"errcode": 0, "errmsg": ""})):
            self.arrived += names(request.body.decode())
        return reply

    def mend(self):
        self.reply = lambda _: Raw(200)


@pytest.fixture
def hook():
    with Hook() as server:
        yield server


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on by some days."""

    def move(days):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + days * DAY)

    return move


@contextlib.contextmanager
def site(pages):
    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in pages else 503)
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def command(*args):
    return subprocess.Popen([sys.executable, "-m", "tightrein", *args], stdout=subprocess.PIPE, text=True)


def test_the_command_takes_feeds_to_every_kind_of_channel_once(serve, monkeypatch):
    model, paths = serve(editor), [f"{FEISHU}#secret={SECRET}", f"{DINGTALK}#secret={SECRET}", WECOM, SLACK, "/hook"]
    entry = '<entry><id>b</id><title>Battery b</title><link href="https://example.com/item/b"/></entry>'
    pages = {
        f"/rss?key={KEY}": rss(item("a"), item("x", title="Football"), item("y", title="Battery advert")),
        "/atom": f'<feed xmlns="http://www.w3.org/2005/Atom">{entry}</feed>',
        "/json": json.dumps({"items": [{}, {"id": "c", "title": "Battery c", "url": "https://example.com/item/c"}]}),
    }
    answer = lambda request: Raw(200) if request.path == "/hook" else robot(request)  # noqa: E731
    with site(pages) as url, Receiver(answer) as chat, mailbox() as (mailto, mails):
        outlines = "".join(f'<outline text="{name}" xmlUrl="{url}/{name}"/>' for name in ("atom", "json"))
        Path("my.opml").write_text(f'<opml><body>{outlines}<outline text="local" xmlUrl="a.xml"/></body></opml>')
        feed(item("z"))
        monkeypatch.setenv("FEED_KEY", KEY)
        app(
            model=named(model),
            feeds=[url + "/rss?key=${FEED_KEY}", url + "/dead?key=${FEED_KEY}"],
            opml="my.opml",
            exclude=["advert"],
            interests="batteries",
            summarise=True,
            folder="out",
            channels={f"chat {n}": chat.url + path for n, path in enumerate(paths)} | {"mail": mailto},
        )
        with command("run", "digest") as first:
            said = first.communicate()[0]
        again = digest.make(digest.Config.read("digest.yaml")).run("new")
    assert first.returncode == 0 and again.text.startswith("Nothing new."), said
    texts = [each.body.decode() for each in chat.got] + [each.get_body(["html"]).get_content() for each in mails]
    texts += [path.read_text() for path in Path("out").iterdir()]
    assert len(texts) == 8
    for text in texts:
        assert sorted(names(text)) == ["a", "b", "c"] and "In short: Battery a" in text
        assert "answered HTTP 503" in text and "json: Item 1 has no" in text and "local: The address" in text
    assert [request["temperature"] for request in model.requests] == [0.1, 0.3]
    assert KEY.encode() not in b"".join([said.encode(), *map(Path.read_bytes, Path(".tightrein").glob("runs.db*"))])


@pytest.mark.parametrize(("verdict", "arrived"), [(["arrived"], ["a", "b"]), (["--retry"], ["b", "a"])])
def test_a_run_killed_in_its_push_holds_its_items_until_a_person_says(hook, verdict, arrived):
    feed(item("a"))
    flow = app(channels={"team": hook.url})
    with command("run", "digest", "--id", "killed") as process:
        hook.reply = lambda _: (process.kill(), Raw(200 if verdict == ["arrived"] else 403))[1]
        process.communicate()
    assert process.returncode == -9
    until(lambda: verdict != ["arrived"] or hook.arrived)
    hook.mend()
    feed(item("a"), item("b"))
    assert "run killed holds 1 items" in flow.run("new").text
    (pending,) = flow.resume("killed").pending
    assert pending.kind == "unknown" and names(json.dumps(pending.arguments)) == ["a"]
    pending.resolve("arrived") if verdict == ["arrived"] else pending.retry()
    assert flow.resume("killed").status == "done"
    assert "holds" not in flow.run("new").text and hook.arrived == arrived


def test_a_channel_that_refused_gets_its_items_later_though_they_have_left_the_feed(hook, later):
    with Hook() as broken:
        flow, broken.reply = app(channels={"good": hook.url, "broken": broken.url}), REFUSE
        feed(item("a"))
        run = flow.run("new")
        assert run.status == "handed_off" and "broken: JSON at 127.0.0.1 answered 403" in run.text
        later(100)
        feed(item("b"))
        broken.mend()
        assert [flow.run("new").status for _ in range(2)] == ["done", "done"]
    assert hook.arrived == broken.arrived == ["a", "b"] and len(broken.got) == 2


@pytest.mark.parametrize(("verb", "arrived"), [("arrived", ["a"]), ("resend", ["a", "a"])])
def test_what_a_cancelled_run_holds_is_settled_by_the_input(hook, later, verb, arrived):
    feed(item("a"))
    flow, hook.reply = app(channels={"team": hook.url}, folder="out"), HANG_UP
    assert flow.run("new", id="lost").status == "waiting" and len([*Path("out").iterdir()]) == 2
    flow.cancel("lost")
    hook.mend()
    later(100)
    assert f'"{verb} lost"' in flow.run("new").text and hook.arrived == ["a"]
    assert "holds" not in flow.run(f"{verb} lost").text and hook.arrived == arrived
    for wrong, why in ((f"{verb} lost", "holds no items"), ("batteries", 'The input is "new"')):
        with pytest.raises(RunFailed, match=why):
            flow.run(wrong)


def test_a_retry_after_a_resend_sends_nothing(hook):
    feed(item("a"))
    flow, hook.reply = app(channels={"team": hook.url}), lambda _: Raw(502)
    (pending,) = flow.run("new", id="first").pending
    hook.mend()
    flow.run("resend first")
    pending.retry()
    assert flow.resume("first").status == "done" and hook.arrived == ["a"]


def test_a_robot_gets_whole_messages_and_one_refused_midway_repeats_nothing(hook):
    feed(*(item(n, text=f"{n}储能" * 80) for n in range(9)), item("big", title="电" * 400, text="<池" * 400))
    flow, codes = app(channels={"team": hook.url + WECOM}, title="News"), iter([0, 45009])
    hook.reply = lambda _: Raw(200, {"errcode": next(codes, 0), "errmsg": ""})
    assert flow.run("new").status == "handed_off" and 0 < len(hook.arrived) < 10
    assert flow.run("new").status == "done" and sorted(hook.arrived) == [*"012345678", "big"]
    for text in (request.json["text"]["content"] for request in hook.got):
        assert len(text.encode()) <= 2048 and text.startswith("News ")
        assert text.count("•") == len(names(text))


def test_runs_at_once_send_each_item_once(hook, serve):
    together = threading.Barrier(3)

    def in_step(request):
        together.wait(30)  # so all three have the same items in hand
        return editor(request)

    feed(*map(item, "abcde"))
    flow = app(channels={"team": hook.url}, model=named(serve(in_step)), interests="batteries")
    with ThreadPoolExecutor(3) as pool:
        assert [run.status for run in pool.map(flow.run, ["new"] * 3)] == ["done"] * 3
    assert sorted(hook.arrived) == [*"abcde"] and len(hook.got) == 1


@pytest.mark.parametrize("dying", range(1, 14))
def test_a_run_that_dies_at_any_write_to_the_ledger_loses_and_repeats_nothing(hook, monkeypatch, dying):
    feed(item("a"), item("b"))
    flow, writes = app(channels={"team": hook.url}), []

    def mortal(method):
        def write(self, *args, **options):
            writes.append(method)
            if len(writes) >= dying + 3:  # the first three only prune
                raise RuntimeError("Died.")
            return method(self, *args, **options)

        return write

    with monkeypatch.context() as patch, contextlib.suppress(RunFailed):
        for name in ("claim", "put", "drop"):
            patch.setattr(Register, name, mortal(getattr(Register, name)))
        flow.run("new", id="dead")
    assert len(writes) >= dying + 3
    flow.run("new")
    assert sorted(hook.arrived) == ["a", "b"]


def test_a_run_that_its_budget_stops_keeps_its_verdicts_and_loses_nothing(hook, serve):
    feed(*map(item, range(12)), item("x", title="Football", age=1))
    model = serve(
        lambda request: {"text": editor(request), "calls": (), "finish": None, "usage": (900, 9), "message": {}}
    )
    flow = app(channels={"team": hook.url}, model=named(model), interests="batteries", batch=2)
    run = flow.run("new", id="poor", budget=Budget(tokens=5_000))
    assert (run.status, hook.got) == ("stopped", []) and 0 < len(model.requests) < 7
    assert flow.run("new").status == "done" and len(model.requests) == 7
    assert flow.resume("poor", budget=Budget(tokens=100_000)).status == "done"
    assert sorted(map(int, hook.arrived)) == [*range(12)]


@pytest.mark.parametrize("during", ["model", "push"])
def test_a_cancelled_run_loses_and_repeats_nothing(hook, serve, during):
    def cancelling(then):
        return lambda request: (flow.cancel("first"), then(request))[1]

    feed(item("a"))
    model = serve(cancelling(editor) if during == "model" else editor)
    flow, hook.reply = app(channels={"team": hook.url}, model=named(model), summarise=True), cancelling(hook.reply)
    assert flow.run("new", id="first").status == "cancelled"
    assert "holds" not in flow.run("new").text and hook.arrived == ["a"]


def test_items_over_the_limit_wait_their_turn_and_are_given_up_aloud(hook, later):
    feed(*(item(n, age=n / 10) for n in range(7)))
    feed(item("quiet", age=2), name="b.xml")
    flow = app(channels={"team": hook.url}, feeds=["a.xml", "b.xml"], max_items=2)
    assert "Waiting for a later digest: 6." in flow.run("new").text and hook.arrived == ["0", "quiet"]
    feed()
    flow.run("new")
    later(15)
    assert "2 items waited 14 days" in flow.run("new").text and hook.arrived == ["0", "quiet", *"1234"]


def test_the_model_judges_a_bounded_number_in_batches(hook, serve):
    feed(*map(item, range(9)))
    model = serve(editor)
    flow = app(
        channels={"team": hook.url}, model=named(model), interests="batteries", batch=2, max_judged=5, max_items=4
    )
    flow.run("new")
    assert sorted(len(said.splitlines()) for said in judged(model)) == [1, 2, 2] and len(hook.arrived) == 4
    flow.run("new"), flow.run("new")
    assert len("\n".join(judged(model)).splitlines()) == 9 == len(set(hook.arrived)) == len(hook.arrived)


@pytest.mark.parametrize(
    "reply",
    [*(json.dumps({"numbers": [7], "summary": bad}) for bad in ("https://example.com/item/bait", "\x1bc")), Raw(400)],
)
def test_a_bad_answer_is_reported_and_the_item_goes_out_in_its_own_words(hook, serve, reply):
    feed(item("a", text="Its own words."))
    model = named(serve(lambda _: reply))
    run = app(channels={"team": hook.url}, model=model, interests="batteries", summarise=True).run("new")
    assert "could not judge 1" in run.text and "could not sum up 1" in run.text
    assert hook.arrived == ["a"] and "Its own words." in hook.got[0].json["text"]


@pytest.mark.parametrize(
    ("summary", "stands"),
    [("40000 homes, 4 hours.", True), ("供4万户用四个小时。", True), ("50,000 homes.", False), ("供电四天。", False)],
)
def test_a_summary_with_a_figure_that_its_item_lacks_gives_way(hook, serve, summary, stands):
    feed(item("a", text=(own := "It supplies 40,000 homes for four hours.")))
    model = named(serve(lambda _: json.dumps({"summary": summary})))
    app(channels={"team": hook.url}, model=model, summarise=True).run("new")
    assert [each in hook.got[0].json["text"] for each in (summary, own)] == [stands, not stands]


def test_a_mail_server_that_was_down_gets_the_items_on_the_next_run():
    feed(item("a"))
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        down = f"mailto://127.0.0.1:{held.getsockname()[1]}?from=bot@example.com&to=me@example.com"
        assert app(channels={"mail": down}).run("new").status == "handed_off"
    with mailbox() as (mailto, mails):
        assert [app(channels={"mail": mailto}).run("new").status for _ in range(2)] == ["done", "done"]
    assert [names(mail.get_body(["html"]).get_content()) for mail in mails] == [["a"]]


def test_a_first_run_skips_the_backlog_and_a_late_one_does_not(hook, later):
    undated = [item(f"u{n}", age=None) for n in range(8)]
    feed(item("new"), item("old", age=900), *undated)
    flow = app(channels={"team": hook.url})
    assert "Too old: 4." in flow.run("new").text and sorted(hook.arrived) == ["new", "u0", "u1", "u2", "u3", "u4"]
    later(30)
    feed(item("missed", age=25), item("old"), *undated, item("u8", age=None))
    flow.run("new")
    assert sorted(hook.arrived[6:]) == ["missed", "u8"]


def test_the_ledger_forgets_only_what_has_left_its_feed(hook, later):
    def rows():
        return sum(len(Register(f"digest/digest/{part}").get()) for part in ("seen", "waiting", "chosen", "deliveries"))

    flow, sizes = app(channels={"team": hook.url}, feeds=["a.xml", "b.xml"]), []
    feed(item("asleep", age=None), name="b.xml")
    for turn in range(6):
        feed(item("pinned", age=None), item(turn))
        flow.run("new")
        sizes.append(rows())
        Path("b.xml").unlink(missing_ok=True)
        later(60)
    feed(item("asleep", age=None), name="b.xml")
    flow.run("new")
    assert sorted(hook.arrived) == [*"012345", "asleep", "pinned"] and sizes[2] == sizes[5]


@pytest.mark.parametrize(
    ("title", "text"),
    [
        (
            "Valley opens battery 2",
            "The plant stores solar power at noon and supplies the town for four hours at night.",
        ),
        ("山谷电池 2 号电站投运", "电站在中午储存太阳能，傍晚可以为四万户家庭连续供电四个小时，并取代一座燃气电厂。"),
    ],
)
def test_copies_are_dropped_across_days_but_not_other_news_from_one_template(hook, serve, later, title, text):
    flow = app(channels={"team": hook.url}, feeds=["a.xml", "b.xml"], model=named(serve(editor)), summarise=True)
    feed(item("a", title=title, text=text))
    flow.run("new")
    later(5)
    feed(item("a", title="Edited"), item("newid", title=title, link="http://example.com/item/a?utm_source=x"))
    others = [item("next", title=title.replace("2", "3"), text=text), item("other", title="Unrelated", text=text)]
    feed(item("copy", title=f"Update: {title}", text=text[:-5]), *others, name="b.xml")
    flow.run("new")
    assert sorted(hook.arrived) == ["a", "next", "other"]


def test_items_that_share_an_id_or_a_link_are_told_apart(hook):
    feed(item("a", id="same"), item("b", id="same"), *(item(n, link="https://example.com/item/home") for n in "cd"))
    flow = app(channels={"team": hook.url})
    flow.run("new"), flow.run("new")
    assert sorted(hook.arrived) == ["a", "b", "home", "home"]


@pytest.mark.parametrize("links", [("home", "home"), ("home#/notice/1", "home#/notice/2")])
def test_a_new_notice_with_an_earlier_ones_title_is_not_taken_for_it(hook, links):
    first, second = (item(n, title="停电通知", link=f"https://example.com/item/{to}") for n, to in enumerate(links))
    flow = app(channels={"team": hook.url})
    for items in ([first], [second, first], [second]):
        feed(*items)
        flow.run("new")
    assert hook.arrived == ["home", "home"] == [*names(hook.got[0].json["text"]), *names(hook.got[1].json["text"])]


def test_two_config_files_keep_their_items_apart(hook):
    feed(item("a"), item("private", age=1))
    feed(item("b", age=2), name="b.xml")
    app(folder="out", max_items=1).run("new")
    Path("客户.yaml").write_text(f"{{feeds: [b.xml], summarise: false, channels: {{team: '{hook.url}'}}}}")
    digest.make(digest.Config.read("客户.yaml")).run("new")
    assert hook.arrived == ["b"]


def test_keywords_are_whole_words_in_either_language_and_may_be_changed(hook):
    titles = {"said": "He said so", "ai": "新的ＡＩ芯片", "cpp": "C++ 26", "plural": "Two LLMs", "zh": "储能电站"}
    feed(*(item(name, title=title, text="-") for name, title in titles.items()))
    app(channels={"team": hook.url}, keywords=["AI", "c++", "llm", "储能"]).run("new")
    assert sorted(hook.arrived) == ["ai", "cpp", "plural", "zh"]
    app(channels={"team": hook.url, "new": f"{hook.url}/new"}, keywords=["said"]).run("new")
    assert hook.arrived[4:] == ["said", "said"]  # and a new channel gets no history


def test_labels_and_summaries_follow_the_readers_language(serve):
    feed(item("a"))
    model = serve(editor)
    run = app(folder="out", model=named(model), interests="电池", summarise=True).run("new")
    assert run.text.startswith("# 资讯摘要") and "读取 1 个订阅源" in run.text
    assert "in Chinese" in model.requests[-1]["messages"][0]["content"]


def test_a_feeds_text_stays_text():
    loud = "1. ![x](https://example.com/x) <img src=x> *a* `b` &copy; #"
    link = 'https://example.com/"><b>)'
    Path("a.json").write_text(json.dumps({"title": loud, "items": [{"title": loud, "summary": loud, "url": link}]}))
    app(feeds=["a.json"], folder="out").run("new")
    html, markdown = (path.read_text() for path in sorted(Path("out").iterdir()))
    for page in (html.partition("<body")[2], MarkdownIt().render(markdown)):
        assert set(re.findall(r"<(\w+)", page)) <= {"h1", "h2", "a", "p", "div"} and page.count("<a") == 1
        assert page.count(escape(loud)) == 2 and 'href="https://example.com/%22%3E%3Cb%3E)"' in page


def test_no_feed_or_no_folder_is_not_a_success():
    flow = app(folder="out", opml="gone.opml")
    run = flow.run("new")
    assert run.status == "handed_off" and "a.xml: The file cannot" in run.text and "gone.opml: No such" in run.text
    feed(item("a"))
    Path("out").touch()
    assert "The folder cannot be written" in flow.run("new").reason
    Path("out").unlink()
    assert names(flow.run("new").output) == ["a"]


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({}, "nowhere to send"),
        ({"folder": "out", "feeds": []}, "nothing to read"),
        ({"folder": "out", "feeds": ["ftp://example.com/a"]}, "http"),
        ({"channels": {"team": KEY}}, "A channel is a URL"),
        ({"channels": dict.fromkeys("ab", f"https://example.com/{KEY}")}, "same address"),
    ],
)
def test_a_bad_config_is_refused_without_its_secrets(keys, why):
    with pytest.raises(ConfigError, match=why) as caught:
        app(**keys)
    assert KEY not in str(caught.value)


def test_the_samples_cases_tell_a_good_model_from_bad_ones(serve):
    def sample(script):
        model = serve(script).model()
        return digest.make(digest.Config.read(SAMPLE / "digest.yaml").model_copy(update={"model": model}))

    assert check(sample(editor), SAMPLE / "cases.yaml", repeat=2).pass_rate == 1
    for reply in ('{"numbers": [1, 2, 3, 4], "summary": "News."}', '{"numbers": []}'):
        with pytest.raises(AssertionError):
            check(sample(lambda _, reply=reply: reply), SAMPLE / "cases.yaml")
    assert not Path("digests").exists()
    assert "Copies: 1." in asyncio.run(sample(editor).arun("new")).text and len([*Path("digests").iterdir()]) == 2
