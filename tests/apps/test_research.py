"""Every search engine and page here is a loopback server of the test's own."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from loopback import Raw, calls, says
from website import Website

from tightrein import Budget, ConfigError
from tightrein.apps import research
from tightrein.testing import check

SAMPLE = Path(research.__file__).parent / "sample"
GOALS = {"market": "size|规模", "players": "companies|企业", "products": "prices|价格", "trends": "trends|趋势"}
KEY = "sample-key-0123456789"
SIZE = "The cloud kettle market was worth $48 million in 2025."


def fact(text, quote=None, subject="", measure=""):
    return {"text": text, "quote": quote or text, "subject": subject, "measure": measure}


GOOD = {
    "market": [
        fact(SIZE),
        fact("Growth was 12% in 2025.", None, "market", "growth"),
        fact("Dealers say 9% for 2025.", "They say that growth was 9% in 2025.", "Market", "growth"),
    ],
    "players": [fact("Nimbus Works held a 40% market share.")],
    "products": [
        fact("The Nimbus Mini costs $59 and folds flat.", None, "Nimbus Mini", "price"),
        fact("The Drizzle Pro costs $89 and has a fog filter.", None, "Drizzle Pro", "price"),
    ],
    "trends": [fact("The main trend is toward solar models.")],
}


def part_of(request):
    task = re.findall("(?:Find:|请查找).*", request["messages"][1]["content"])[-1]
    return next(name for name, words in GOALS.items() if re.search(words, task))


def scout(facts, *rounds):
    """Searches for the topic, reads each round's addresses (by default all that it found), and gives the facts."""

    def reply(request):
        messages = request["messages"]
        turn = sum(message["role"] == "assistant" for message in messages)
        found = re.findall(r'"address":"([^"]+)"', messages[3]["content"]) if turn else []
        if request.get("tools") and not turn:
            return calls("search", query=re.split("[:：]", messages[1]["content"].splitlines()[0])[1].strip())
        if found and turn <= len(plan := rounds or [found]):
            return says(None, *(("read", {"address": each}) for each in plan[turn - 1]))
        return json.dumps({"facts": facts.get(part_of(request), []) if found or not turn else []})

    return reply


def app(server, **keys):
    return research.make(research.Config(**{"model": server.model(), "topic": "cloud kettles"} | keys))


def section(text, heading):
    return re.search(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", text)[1]


def needs(what, present):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def page(body, head="", encoding="utf-8"):
    menu, foot = '<nav><a href="/login">Log in now</a></nav>', "<footer>Copyright 2019, the footer</footer>"
    html = f"<html><head>{head}</head><body>{menu}<article>{body}</article>{foot}</body></html>"
    return Raw(200, html.encode(encoding), {"Content-Type": "text/html"})


def pdf(text):
    stream = f"BT /F 12 Tf 50 700 Td ({text}) Tj ET"
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R{font}>>",
        f"<</Length {len(stream)}>>stream\n{stream}\nendstream",
    ]
    body, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table, body = f"{table}{len(body):010} 00000 n \n", f"{body}{number} 0 obj\n{each}\nendobj\n"
    return Raw(200, f"{body}{table}trailer<</Size 5/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF".encode())


@pytest.fixture
def site():
    """Has the three engines, which refuse what the real ones would. Each finds `site.found`."""
    needs("trafilatura", importlib.util.find_spec("trafilatura"))

    def results():
        return [{"url": url, "title": "A page", "content": "A snippet says 77 million were sold."} for url in web.found]

    def searxng(asked):
        query = parse_qs(urlsplit(asked.path).query)
        if asked.method != "GET" or query.get("format") != ["json"] or set(query) != {"q", "format"}:
            return Raw(400)
        return Raw(200, {"query": query["q"][0], "results": results(), "unresponsive_engines": []})

    def keyed(fields, answer):
        def respond(asked):
            if asked.headers["Authorization"] != f"Bearer {KEY}":
                return Raw(401)
            right = asked.method == "POST" and asked.headers["Content-Type"] == "application/json"
            return Raw(200, answer()) if right and {k: type(v) for k, v in asked.json.items()} == fields else Raw(400)

        return respond

    def bocha():
        value = [{"url": each["url"], "name": each["title"], "snippet": each["content"]} for each in results()]
        return {"code": 200, "data": {"webPages": {"value": value}}}

    engines = {
        "/searxng/search": searxng,
        "/tavily": keyed({"query": str, "max_results": int}, lambda: {"results": results()}),
        "/bocha": keyed({"query": str, "count": int}, bocha),
    }
    with Website(engines) as web:
        web.found = [f"{web.url}/news"]
        web.keys = lambda engine="searxng", key=KEY: {
            "search": {"engine": engine, "url": f"{web.url}/{engine}", "key": None if engine == "searxng" else key},
            "allow": [web.host],
        }
        web.pages["/news"] = page(
            f'<p>Our <a href="/study.pdf">study</a> and a <a href="/blog">blog</a> agree. {SIZE}</p>',
            '<title>Kettle news</title><meta property="article:published_time" content="2026-04-05">',
        )
        web.pages["/study.pdf"] = pdf("Nimbus Works shipped 3,000 kettles in 2025, says this invented study.")
        web.pages["/blog"] = page('<p>This blog cites <a href="/far">a page that is too far</a> to be read at all.</p>')
        yield web


@pytest.mark.parametrize("engine", ["searxng", "tavily", "bocha"])
def test_a_keyword_becomes_a_checked_report(serve, site, engine):
    shipped = "Nimbus Works shipped 3,000 kettles in 2025"
    facts = {
        "market": [fact(SIZE), fact("77 million were sold.", "A snippet says 77 million were sold.")],
        "players": [fact(shipped), fact("It shipped 30,000.", shipped), fact("It has 66 shops.")],
    }
    server = serve(scout(facts, [*site.found, "trade-news.md"], [f"{site.url}/study.pdf"]))
    run = app(server, folder=SAMPLE / "sources", **site.keys(engine)).run("cloud kettles")

    market, players = section(run.output, "Market"), section(run.output, "Players")
    assert f"\n{SIZE} \\[[1]({site.url}/news), 2026-04-05; [2](https://news.example.org/kettles), 2026-03-02" in market
    assert f"### Unverified\n\n- {shipped} \\[[3]({site.url}/study.pdf), undated\\]" in players
    assert "bears them out: 1." in market and "bears them out: 2." in players
    assert not re.search("77 million|30,000|66 shops", run.output)
    assert "Nothing was found" in section(run.output, "Trends")
    sent = json.dumps(server.requests)
    assert "Log in now" not in sent and "the footer" not in sent and KEY not in sent
    assert {request["temperature"] for request in server.requests} == {0.3, 0.1}
    html, markdown = sorted(Path("reports").iterdir())
    assert run.output.startswith(markdown.read_text("utf-8")) and "<h2>Players</h2>" in html.read_text("utf-8")
    assert not any(KEY.encode() in file.read_bytes() for file in Path(".tightrein").glob("runs.db*"))


def test_only_results_and_their_links_are_read_and_no_private_one(serve, site):
    Path("private.txt").write_text("The private notes are not for the report.")
    with Website({"/": page("<p>An inner page, which is not on the list of allowed hosts.</p>")}) as inner:
        site.pages["/moved"] = Raw(302, headers={"Location": inner.url})
        site.found += [inner.url, f"{site.url}/moved", str(Path("private.txt").absolute())]
        unasked = [f"{site.url}/{path}" for path in ("far", "login", "news?leak=1")]
        server = serve(scout({}, site.found, [f"{site.url}/blog"], unasked))
        run = app(server, folder=SAMPLE / "sources", **site.keys()).run("cloud kettles")
    assert {each.path for each in site.asked if "search" not in each.path} == {"/news", "/moved", "/blog"}
    assert inner.asked == [] and "private notes" not in json.dumps(server.requests)
    problems = section(run.output, "Not searched or not read")
    assert problems.count("is a private address") == 2 and problems.count("Only an address from a search") == 4


def test_a_chinese_topic_gets_a_chinese_report_from_a_gbk_page(serve, site):
    text = "据行业协会统计，2025年云水壶的销量为1.2万台，主要销往南方各省，经销商普遍看好明年的行情。"
    site.pages["/news"] = page(f"<p>{text}</p>", '<meta charset="gb2312"><title>云水壶行情</title>', "gbk")
    server = serve(scout({"market": [fact("2025年销量为12000台。", "2025年云水壶的销量为1.2万台")]}))
    report = app(server, **site.keys()).run("云水壶").output
    assert f"### 待核实\n\n- 2025年销量为12000台。 \\[[1]({site.url}/news), 未注明日期\\]" in section(
        report, "市场概况"
    )
    assert "云水壶行情" in section(report, "来源") and "用中文写" in server.requests[0]["messages"][1]["content"]


@pytest.mark.parametrize(
    ("engine", "answer", "cause"),
    [
        ("searxng", Raw(403), "search.formats"),
        ("searxng", Raw(200, {"results": [], "unresponsive_engines": [["bing", "timeout"]]}), "did not answer"),
        ("tavily", Raw(200, b"<html>"), "list of results"),
        ("bocha", Raw(200, {"code": 403, "data": None}), "the code 403"),
    ],
)
def test_a_failed_search_is_named_in_the_report(serve, site, engine, answer, cause):
    site.pages |= {f"/{engine}": answer, "/searxng/search": answer}
    assert cause in section(
        app(serve(scout({})), **site.keys(engine)).run("kettles").output, "Not searched or not read"
    )


@pytest.mark.parametrize(
    ("origin", "copied", "verified"),
    [("b.example.org", False, True), ("b.example.com", False, False), ("b.example.org", True, False)],
)
def test_a_second_source_must_be_another_site_and_no_copy(serve, origin, copied, verified):
    needs("trafilatura", importlib.util.find_spec("trafilatura"))
    story = f"Shops on the coast had a busy winter, and many of them ran out of stock before the spring. {SIZE}"
    other = story if copied else "We put the cloud kettle market at $48 million for 2025."
    Path("in").mkdir()
    Path("in/a.md").write_text(f"Source: https://a.example.com/\n\n{story}")
    Path("in/b.html").write_text(f'<html><link rel="canonical" href="https://{origin}/b"><body><p>{other}</p></html>')
    report = app(serve(scout({"market": [fact(SIZE)]})), folder="in").run("cloud kettles").output
    assert SIZE in report and ("### Unverified" not in report) == verified and "not read" not in report


SHARE, SHARE_ZH = "Nimbus Works held a 40% market share.", "云雾公司的市场份额为40%。"
RIVAL = "Drizzle held a 40% market share."


def players_from(serve, one, other, *given):
    Path("in").mkdir()
    Path("in/a.md").write_text(f"Source: https://a.example.com/\n\n# Kettles\n\n{one}", "utf-8")
    Path("in/b.md").write_text(f"Source: https://b.example.org/\n\n# More kettles\n\n{other}", "utf-8")
    return section(app(serve(scout({"players": given})), folder="in").run("kettles").output, "Players")


@pytest.mark.parametrize(
    ("one", "other", "given"),
    [
        (SHARE, "We put the market share of Nimbus Works at 40%.", fact("Returns ran at 40%.", SHARE)),
        (SHARE, "We put the market share of Nimbus Works at 40%.", fact(RIVAL, SHARE, "Drizzle")),
        (SHARE, "Dealers say that Drizzle has a market share of 40%.", fact(SHARE, None, "Nimbus Works")),
        (SHARE_ZH, "据经销商估计，细雨公司的市场份额达到40%。", fact(SHARE_ZH, None, "云雾公司")),
        (SHARE_ZH, "据经销商估计，细雨公司的市场份额达到40%。", fact(SHARE_ZH)),
        (SHARE, "We put the market share of Nimbus Works at 40%.", fact(RIVAL, SHARE)),
    ],
)
def test_the_same_figure_for_another_thing_verifies_nothing(serve, one, other, given):
    assert f"### Unverified\n\n- {given['text']}" in players_from(serve, one, other, given)


def test_a_statement_is_not_verified_by_its_twin(serve):
    given = [fact(text, SHARE, "Nimbus Works", "share") for text in ("Returns ran at 40%.", SHARE)]
    players = players_from(serve, SHARE, "We put the market share of Nimbus Works at 40%.", *given)
    assert SHARE in players and "Returns" not in players and "Unverified" not in players


@pytest.mark.parametrize("text", ["Nimbus Works lost a 40% market share.", "细雨公司的份额为40%。", "Nimbus has half."])
def test_a_statement_in_the_models_words_comes_with_the_sources(serve, text):
    players = players_from(serve, SHARE, "We put the market share of Nimbus Works at 40%.", fact(text, SHARE))
    assert f"\n{text} “{SHARE}” " in players


def test_figures_for_other_years_or_things_do_not_disagree(serve):
    said = ["Sales were $5 in 2024.", "Sales were $6 in 2025.", "Sales were $7 in 2025.", "Costs were $8 in 2025."]
    Path("in").mkdir()
    Path("in/kettles.txt").write_text(" ".join(said))
    Path("in/photo.png").write_bytes(b"\x89PNG")
    report = app(serve(scout({"market": [*map(fact, said)]})), folder="in").run("kettles").output
    disputed, rest = section(report, "Market").split("### Unverified")
    assert re.findall(r"\$\d", disputed) == ["$6", "$7"] and re.findall(r"\$\d", rest) == ["$5", "$8"]
    assert "photo.png is of a kind that is not read" in report


def test_a_statement_needs_a_quote_that_is_about_it_or_to_be_one(serve):
    solar, idle = "The main trend is toward solar models.", "Source: https://news.example.org/kettles"
    given = [
        fact(SIZE, idle),
        fact("Buyers hate steam.", idle),
        fact("Solar is in.", solar),
        fact("太阳能流行。", solar),
    ]
    server = serve(scout({"trends": given}))
    trends = section(app(server, folder=SAMPLE / "sources", facts=3).run("cloud kettles").output, "Trends")
    assert [each["text"] in trends for each in given] == [True, False, True, True]
    assert re.search(r"maxItems\W+3", json.dumps(server.requests[0]))


def test_the_cases_pass_on_a_good_model_and_fail_on_a_bad_one(serve):
    def sample(script):
        config = research.Config.read(SAMPLE / "research.yaml")
        return research.make(config.model_copy(update={"model": serve(script).model()}))

    assert check(sample(scout(GOOD)), SAMPLE / "cases.yaml").pass_rate == 1
    with pytest.raises(AssertionError, match=r"(?s)two sites.*do not cover"):
        check(sample(lambda _: json.dumps({"facts": [fact("It is worth $9 million.")]})), SAMPLE / "cases.yaml")
    assert not Path("reports").exists()


@pytest.mark.parametrize(
    ("keys", "limit"), [({"steps": 3}, "steps"), ({"steps": 50, "budget": Budget(cost="$0.10")}, "cost")]
)
def test_a_part_that_runs_out_or_fails_says_so_and_the_rest_stands(serve, keys, limit):
    def script(request):
        turn, part = len(request["messages"]), part_of(request)
        if part == "market" and turn > 4:
            return says(None, ("search", {"query": f"kettles {turn}"}), usage=(4000, 20))
        return says("", finish="content_filter") if part == "players" else scout(GOOD)(request)

    run = app(serve(script), folder=SAMPLE / "sources", **keys).run("cloud kettles")
    assert f"ran out of budget ({limit})" in section(run.output, "Market") and SIZE in run.output
    assert "did not finish" in section(run.output, "Players") and "solar" in section(run.output, "Trends")


def test_a_run_that_its_own_budget_stops_saves_once_it_is_resumed(serve):
    flow = app(serve(scout(GOOD)), folder=SAMPLE / "sources")
    run = flow.run("cloud kettles", budget=Budget(tokens=100))
    assert run.status == "stopped" and run.text.count("ran out of budget") == 4 and not Path("reports").exists()
    assert SIZE in flow.resume(run.id, budget=Budget(tokens=500_000)).output and len(os.listdir("reports")) == 2


def test_a_model_that_uses_no_tools_is_given_the_pages(serve):
    server = serve(lambda request: "Hm." if request.get("tools") else json.dumps({"facts": GOOD[part_of(request)]}))
    report = app(server, folder=SAMPLE / "sources").run("cloud kettles").output
    assert SIZE in report and "| Drizzle Pro | The Drizzle Pro costs $89 and has a fog filter. (unverified)" in report


def test_a_models_and_a_pages_text_stays_text_in_a_browser(serve):
    needs("Chromium", chromium := shutil.which("chromium"))
    needs("playwright", importlib.util.find_spec("playwright"))
    playwright = importlib.import_module("playwright.sync_api")
    odd = "<script>document.title='x'</script> ![a](b) | **c** &amp;\n# d"
    shutil.copytree(SAMPLE / "sources", "in")
    Path("in/<i>.md").write_text("# Cloud kettles <b>bold</b>\n\nOne kettle is called the Puddle.")
    products = [fact(f"Puddle {odd}", "One kettle is called the Puddle.", "Puddle"), fact(SIZE, None, "Top 99")]
    app(serve(scout(GOOD | {"products": products})), folder="in").run("../cloud kettles</title>")
    [file] = Path("reports").glob("*-cloud-kettles-title-*.html")
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        tab.goto(file.absolute().as_uri())
        assert tab.title() == "../cloud kettles</title>" and tab.locator("script, img, b, i, strong").count() == 0
        assert tab.locator("td").all_inner_texts()[1].startswith(f"Puddle {' '.join(odd.split())} “One kettle")
        assert "Top 99" not in tab.inner_text("body") and "Sources disagree" in tab.locator("h3").all_inner_texts()


KILLED = """
import os, signal, sys
from tightrein.cli import main

def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".html") and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main()
"""


def test_a_run_killed_after_a_search_and_between_its_two_files_writes_each_once(serve):
    def script(request):
        if len(request["messages"]) == 4 and len(processes) == 1:
            processes[0].kill()
            processes[0].wait()
        return scout(GOOD)(request)

    def start():
        command = [sys.executable, "-c", KILLED, "run", "research", "--id", "one"]
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
        return processes[-1].wait()

    server, processes = serve(script), []
    env = os.environ | {"TIGHTREIN_MODEL": "test-model", "TIGHTREIN_BASE_URL": server.url}
    assert start() == start() == -signal.SIGKILL
    [markdown], asked = Path("reports").glob("*.md"), len(server.requests)
    text = markdown.read_text("utf-8")
    assert SIZE in text and "not read" not in text and not markdown.with_suffix(".html").exists()
    markdown.write_text("Edited.")
    assert start() == 0 and len(server.requests) == asked and markdown.read_text() == "Edited."
    assert sorted(Path("reports").iterdir()) == [markdown.with_suffix(".html"), markdown]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "nothing to search"),
        ("folder: gone", "no folder"),
        ("folder: .", "count as a source"),
        ("search: {engine: tavily}", "TAVILY_API_KEY"),
        ("search: {engine: searxng}", "needs url"),
        ("allow: [wiki.example.com]", "host:port"),
    ],
)
def test_a_mistake_in_the_config_is_named(lines, cause):
    Path("my.yaml").write_text(f"app: research\n{lines}\n")
    with pytest.raises(ConfigError, match=cause):
        research.Config.read("my.yaml")
