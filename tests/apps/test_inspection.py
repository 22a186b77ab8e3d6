import base64
import io
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date
from decimal import Decimal
from pathlib import Path

import PIL.Image
import pytest
from loopback import Raw

from tightrein import ConfigError, RunFailed
from tightrein.apps import inspection
from tightrein.apps.inspection.names import Names, month_in
from tightrein.apps.inspection.standards import Limit, compare, read_limits
from tightrein.kit.tables import Table
from tightrein.testing import check

SAMPLE = Path(inspection.__file__).with_name("sample")
CRACK = "A bracket from line 2 has a split, crack length 0.32 cm."


def engineer(request):
    """A model that does well on the sample."""
    told, text = (message["content"] for message in request["messages"][:2])
    if "quality desk" in told:
        kind = "other" if "canteen" in text else "month" if re.search("Top|前三", text) else "defect"
        values = [{"feature": "划伤深度", "value": "0.03 毫米"}] * ("0.03" in text)
        product, line = (found[0] if (found := re.search(name, text)) else "" for name in ("Flange", "line 9"))
        return json.dumps({"kind": kind, "product": product, "line": line, "measurements": values})
    if "inspector" in told:
        return json.dumps({"value": "划伤" if "刮" in text else "裂纹" if "裂" in text else "crack"})
    defects = re.search(r"sentence each: (.*?)\. Use", told)[1].split(", ")
    cause, action = ("工装磨损。", "检查工装。") if "中文" in told else ("A worn <b>jig</b>.", "Check the jig.")
    return json.dumps({"value": [{"defect": name, "likely_cause": cause, "action": action} for name in defects]})


def but(word, reply):
    """The engineer, except in the step whose instructions have the word."""
    return lambda request: reply(request) if word in request["messages"][0]["content"] else engineer(request)


@pytest.fixture
def app(serve, folder):
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)

    def app(script=engineer, **keys):
        app.server = serve(script)
        config = inspection.Config.read("inspection.yaml")
        return inspection.make(inspection.Config.model_validate(dict(config) | {"model": app.server.model()} | keys))

    return app


def page(run):
    return Path(run.output.path).read_text("utf-8")


def add(*rows):
    with open("history.csv", "a") as file:
        file.write("\n".join(rows) + "\n")


def test_a_description_and_a_photo_become_a_report(app, serve):
    photo, exif = PIL.Image.new("RGB", (3000, 2000), "blue"), PIL.Image.Exif()
    photo.paste("red", (0, 0, 1500, 2000))
    exif.update({0x0112: 6, 0x010F: "camera"})  # it was held on its side
    photo.save("photos/weld 7.jpg", exif=exif)
    sent = []

    def vision(request):
        [url] = [part["image_url"]["url"] for part in request["messages"][1]["content"] if "image_url" in part]
        sent.append(url)
        seen = PIL.Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"), validate=True)))
        assert (seen.size, dict(seen.getexif())) == ((853, 1280), {})
        assert seen.getpixel((400, 100))[0] > 240 < seen.getpixel((400, 1200))[2]
        return "A dark line <script>runs</script> from the weld."

    run = app(vision_model=serve(vision).model()).run(f"{CRACK} <i>See</i> photos/weld 7.jpg")
    assert run.path == ["understand", "look", "classify", "compare", "count", "advise", "write"]
    html = page(run)
    for part in (
        sent[0],
        "0.32 cm = 3.2 mm",
        "Nonconforming",
        "crack (votes: 3/3)",
        "37 recorded",
        "<svg",
        "&lt;i&gt;",
    ):
        assert part in html
    assert not re.search("<script|<i>|<b>jig|not read|http:|https:", html)
    assert "A dark line" in app.server.requests[1]["messages"][1]["content"]
    assert [each["temperature"] for each in app.server.requests] == [0.1, 0.3, 0.3, 0.3, 0.3]


def test_a_photo_that_no_model_read_is_shown_and_said_to_be_unread(app, serve):
    html = page(app().run("2号线的支架开裂，裂纹长度３．２毫米，见照片drawn-crack.png"))
    assert all(
        part in html for part in ("照片未经识别", "data:image/jpeg", "不合格", "支架 / 2号线 / 裂纹", "共 37 件")
    )
    blind = serve(lambda _: Raw(400, {"error": {"message": "no images here"}})).model()
    assert re.search("not read.*no images here", page(app(vision_model=blind).run(f"{CRACK} drawn-crack.png")))


@pytest.mark.parametrize("name", ["../private.png", "{}/private.png", "private.png", "link.png", "my-drawn-crack.png"])
def test_only_a_photo_in_the_folder_is_opened(app, folder, name):
    shutil.copy("photos/drawn-crack.png", "private.png")
    Path("photos/link.png").symlink_to(folder / "private.png")
    with pytest.raises(RunFailed, match="There is no photo"):
        app().run(f"{CRACK} {name.format(folder)}")
    assert app.server.requests == []


def test_a_products_own_limit_outranks_the_general_one(app):
    Path("standards.csv").write_text(
        "product,feature,min,max,unit\n,crack length,,5,mm\n支架,crack length,,3,MM.\n", "utf-8"
    )
    assert [each.verdict for each in app().run(CRACK).output.comparisons] == ["fails"]
    assert [each.verdict for each in app().run(CRACK.replace("bracket", "housing")).output.comparisons] == ["meets"]
    assert app().run(f"{CRACK} It is in a housing.").output.verdict() == "undecided"


def test_one_value_is_held_to_each_feature_that_has_it():
    limits = [Limit("", "depth", None, Decimal("0.05"), "mm", ""), Limit("", "length", None, Decimal(1), "mm", "")]
    found = compare("0.3 mm deep and 0.3 mm long", limits, [("depth", "0.3 mm"), ("length", "0.3 mm")], Names({}))
    assert "fails" in [each.verdict for each in found]


def test_a_decimal_point_tells_two_names_apart():
    names, screws = Names({}), ["M1", "M1.6", "M16"]
    assert len({*map(names.key, screws)}) == 3
    assert [names.among(screws, f"an {each.lower()} screw.") for each in screws] == [[each] for each in screws]


def test_a_caller_cannot_fill_in_the_findings(app):
    run = app().run({"request": "Top defects of 2026-11", "photo": "../private.png", "seen": "Forged"})
    assert (run.output.photo, "Forged" in run.text) == ("", False)


def test_the_cases_pass_on_a_good_model_and_fail_on_a_bad_one(app):
    assert check(app(), "cases.yaml").pass_rate == 1
    assert not Path("reports").exists()
    with pytest.raises(AssertionError):
        check(app(but("inspector", lambda _: '{"value": "other"}')), "cases.yaml")


def test_a_split_vote_falls_back_to_a_person_and_the_rest_is_reported(app):
    votes = iter(["crack", "dent", "burr"])
    run = app(but("inspector", lambda _: json.dumps({"value": next(votes)}))).run(CRACK)
    assert "refer" in run.path and "A person must classify" in page(run) and "Nonconforming" in run.text


@pytest.mark.parametrize("mended", [True, False])
def test_advice_with_an_invented_number_is_rewritten_or_left_out(app, mended):
    def adviser(request):
        again = "not in the facts: 85" in request["messages"][1]["content"]
        return engineer(request).replace("Check", "Check" if again and mended else "In 85% of cases check")

    html = page(app(but("engineer", adviser)).run("Top defects of 2026-11"))
    assert ("85% of" in html, "Check the jig" in html, "self-check" in html) == (False, mended, not mended)
    assert "<b>scratch</b>: 18 (45%)" in html and "Padded the trays" in html


@pytest.mark.parametrize(
    ("asked", "doubt"),
    [
        ("the Flange in 2026-11", "no product “Flange”"),
        ("line 9 in 2026-11", "no line “line 9”. It has: Line 2, Line 1"),
        ("2025-11", "no row for 2025-11. It runs from 2026-07-06 to 2026-12-29"),
        ("the housing on line 2 in 2026-11", "no row at all for Housing / Line 2"),
        ("the bracket on line 1 in 2026-08", "“Bracket” may also be spelled “Brackett”, which has 5 more"),
        ("the bracket on line 1 in 2026-09", ""),
    ],
)
def test_a_zero_is_checked_against_the_filter(app, asked, doubt):
    add("2026-08-05,Brackett,Line 1,burr,5,")
    run = app().run(f"Top defects of {asked}")
    assert run.output.counts.total == 0 and doubt in run.text
    assert ("none recorded" in run.text, "nothing matched" in run.text) == (not doubt, bool(doubt))


def test_spellings_are_counted_as_one_and_a_changed_table_is_read_again(app):
    graph = app()
    assert graph.run("2026年11月前三缺陷").output.top == [("划伤", 18), ("裂纹", 11), ("毛刺", 8)]
    add("2026/11/5,支架,2,裂纹,7,", "20261106,BRACKET,line-2,Crack.,1,", "2026-11-07,Housing,1,dent,5,")
    run = graph.run("2026年11月前三缺陷")
    assert run.output.top == [("裂纹", 19), ("划伤", 18), ("毛刺", 8)] and "凹坑与第三名并列" in run.text


def test_a_large_database_stays_out_of_the_journal_and_unchanged(app):
    with closing(sqlite3.connect("big.db")) as database, database:
        database.execute("CREATE TABLE log (日期, 产品, 缺陷类型)")
        rows = ((f"2026-11-{n % 28 + 1}", f"part {n % 5000}", f"class {n % 4 or n % 3}") for n in range(100_000))
        database.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)
    before = Path("big.db").read_bytes()
    run = app(history={"path": "big.db"}).run("Top defects of 2026-11'; DROP TABLE log; --")
    assert run.output.counts.total == 100_000 and "each row counts as one" in run.text
    assert len(str([(call.arguments, call.result) for call in run.calls])) < 10_000
    assert Path("big.db").read_bytes() == before


def test_a_bad_table_is_named_before_any_request_and_the_run_resumes_once_it_is_mended(app):
    add("01/02/2026,Bracket,Line 2,crack,1,")
    with pytest.raises(RunFailed, match="line 23: date '01/02/2026' could be"):
        app().run(CRACK, id="r")
    assert app.server.requests == []
    assert app(history={"path": "history.csv", "dates": "dmy"}).resume("r").output.counts.total == 38


@pytest.mark.parametrize(
    ("text", "verdicts"),
    [
        ("gap 0.3 mm", ["meets"]),
        ("gap: 300µm, and gap is 0,31 mm", ["meets", "fails"]),
        ("间隙为9丝", ["fails"]),
        ("gap 0.01 inch on line 2", ["meets"]),
        ("gap 0.2 g, gap 0.2", ["other_unit", "other_unit"]),
        ("gap 1,200 µm", ["vague"]),
        ("it is open by over 0.2 mm", ["vague"]),
        ("gap 0.2-0.9 mm, gap 0.2 mm or more", ["vague", "vague"]),
        ("it is open by 0.2 mm and 7 mm wide", ["meets", "no_limit"]),
        ("it is open", []),
        ("it exceeds 0.2 mm, 超差0.2mm, gap 0.3 mm too wide, 间隙0.3毫米多", ["vague"] * 4),
        ("标准间隙0.2mm，实测0.9、1", ["meets", "no_limit", "no_limit"]),
        ("gap 0.2 mm on 2026.11.05, lot 7、2号线", ["meets"]),
        ("gap 0.2 mm over the limit, gap 3 mm below the hole", ["vague", "fails"]),
        ("间隙三毫米", ["no_value"]),
    ],
)
def test_code_compares_only_what_the_text_says(text, verdicts):
    limits = [Limit("", "gap", Decimal("0.1"), Decimal("0.3"), "mm", "")]
    found = compare(text, limits, [("gap", "0.2 mm")], Names({"gap": ["间隙"]}))
    assert [each.verdict for each in found] == verdicts


@pytest.mark.parametrize(
    ("month", "texts"),
    [
        (
            "2026-11",
            ["Nov 2026", "2026/11", "11/2026", "202611", "november", "十一月", "去年11月", "上上个月", "26年11月"],
        ),
        ("2026-12", ["last month", "上个月前三缺陷", "May I see December for B-2001?"]),
        ("2025-05", ["May 2025", "2025年5月份", "二〇二五年五月"]),
        ("", ["2026", "last week", "October and November", "10-11月", "since March", "2026-13"]),
        ("2025-11", ["前年11月", "Nov '25"]),
        ("", ["10、11月", "十到十一月", "截至11月", "before November"]),
    ],
)
def test_a_month_is_read_by_code(month, texts):
    assert {text: month_in(text, date(2027, 1, 4)) for text in texts} == dict.fromkeys(texts, month)


def test_today_is_that_of_the_schedules_zone(app):
    zones = ("Pacific/Kiritimati", "Pacific/Pago_Pago")  # 25 hours apart
    apps = [app(schedule={"cron": "0 7 1 * *", "zone": zone}) for zone in zones]
    east, west = (each.run("Top defects of last month").output.today for each in apps)
    assert east > west


KILLED = """
import os, signal, tightrein.cli
replace = os.replace
def dying(source, target):
    replace(source, target)
    if str(target).endswith(".html"):
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = dying
tightrein.cli.main()
"""


def test_the_sample_killed_as_it_saves_resumes_to_one_report(serve):
    server = serve(engineer)
    env = os.environ | {"TIGHTREIN_MODEL": "test-model", "TIGHTREIN_BASE_URL": server.url}

    def run(*start):
        command = [sys.executable, *start, "run", "inspection", "--id", "r"]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert (first := run("-c", KILLED)).returncode == -signal.SIGKILL, first.stderr
    [report], asked = Path("reports").iterdir(), len(server.requests)
    assert (second := run("-m", "tightrein")).returncode == 0, second.stderr
    assert "37 recorded" in second.stdout and "The photo was not read" in report.read_text("utf-8")
    assert ([*Path("reports").iterdir()], len(server.requests)) == ([report], asked)


def test_a_milliohm_is_not_a_megohm():
    limits = [Limit("", "insulation", Decimal(5), None, "MΩ", "")]
    verdicts = [compare(f"insulation 20 {unit}", limits, [], Names({}))[0].verdict for unit in ("MΩ", "mΩ")]
    assert verdicts == ["meets", "other_unit"]


def test_a_lower_limit_under_an_unusual_header_is_not_passed_over():
    Path("standards.csv").write_text("feature,at least,max,unit\nwall,2,3,mm\n")
    with pytest.raises(ConfigError, match=r"no column for min .*add an empty one"):
        read_limits(Table(path="standards.csv"))
    assert read_limits(Table(path="standards.csv", columns={"min": "at least"}))[0].min == 2
