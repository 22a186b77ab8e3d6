"""Topics, posts and covers: all that happens before a site."""

import base64
import io
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from loopback import Raw
from PIL import Image, ImageChops
from served import Process, until

from tightrein import ConfigError, RunFailed
from tightrein.apps import content
from tightrein.apps.content import Config, covers, lettering, make
from tightrein.apps.content.config import Covers, Limits
from tightrein.apps.content.topics import found
from tightrein.apps.content.writing import Post, finished
from tightrein.testing import ScriptedModel, check

try:
    FONT = lettering.find_font(Covers(), chinese=True)
except ConfigError as error:
    if os.environ.get("CI") == "true":
        raise
    pytest.skip(str(error), allow_module_level=True)

SAMPLE = Path(content.__file__).with_name("sample")
SMALL = {"width": 300, "height": 400}


def post(title="冷泡茶三步搞定🍵", body="茶叶加凉水，冷藏一晚就好。", tags=("冷泡茶",)):
    return json.dumps({"title": title, "body": body, "tags": tags})


def on_topic(request):
    topic = request["messages"][1]["content"].split("\n")[1].split("。")[0]
    return post(topic, f"今天聊聊{topic}。")


def sample(script, **keys):
    given = dict(Config.read(SAMPLE / "content.yaml")) | {"covers": SMALL} | keys
    return make(Config(**given | {"model": script if hasattr(script, "name") else ScriptedModel(script)}))[0]


def png(colour="teal", size=(300, 400)):
    Image.new("RGB", size, colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_the_sample_ends_at_a_draft_in_the_current_folder(serve):
    server = serve([post()])
    run = make(Config.read(SAMPLE / "content.yaml").model_copy(update={"model": server.model()}))[0].run("auto")
    [folder] = Path("drafts").iterdir()
    assert (folder / "post.txt").read_text("utf-8") == "冷泡茶三步搞定🍵\n\n茶叶加凉水，冷藏一晚就好。\n\n#冷泡茶\n"
    [cover], candidates = folder.glob("cover-*"), sorted((folder / "candidates").iterdir())
    assert len(candidates) == 3 and cover.read_bytes() == candidates[0].read_bytes() and "poster" in candidates[2].name
    with Image.open(cover) as picture:
        assert picture.size == (1080, 1440)
    assert run.status == "done" and f"封面：{cover.absolute()}" in run.text
    [request] = server.requests
    assert request["temperature"] == 0.3 and "书桌收纳" in request["messages"][0]["content"]


def test_the_cases_pass_on_a_good_model_and_fail_on_a_bad_one():
    check(sample(on_topic), SAMPLE / "cases.yaml")
    assert not Path("drafts").exists()
    with pytest.raises(AssertionError):
        check(sample(lambda _: post("随便写写", "加微信领红包")), SAMPLE / "cases.yaml")


def test_no_topic_is_used_twice_even_reworded_or_by_two_runs_at_once():
    app = sample(on_topic)
    with ThreadPoolExecutor(3) as pool:
        titles = {run.text.split("\n")[0] for run in pool.map(app.run, ["auto"] * 3)}
    assert titles == {"冷泡茶成了办公室里咖啡的新替代", "周末近郊徒步，新手从五公里开始", "在家做桂花咖啡"}
    assert app.run("auto").text == "没有新选题。"
    Path("hot.json").write_text('["冷泡茶成了办公室里咖啡的新宠"]', "utf-8-sig")
    assert sample([], sources=[{"file": "hot.json", "titles": "."}]).run("auto").text == "没有新选题。"


def test_a_dead_source_is_reported_without_its_secret_and_the_rest_is_used(serve):
    server = serve([])
    server.props = {"data": [{"word": "桂花咖啡"}]}
    base = server.url.removesuffix("/v1")
    dead = [{"url": f"{base}/gone?key=hush"}, {"url": f"{base}/props", "titles": "data.name"}]
    run = sample(on_topic, sources=[*dead, {"url": f"{base}/props", "titles": "data.word"}]).run("auto")
    assert run.text.startswith("桂花咖啡") and "HTTP 404" in run.text and "hush" not in run.text
    assert "sources[2]: It has no text at titles: data.name" in run.text
    with pytest.raises(RunFailed, match="No source could be read"):
        sample([], sources=dead).run("auto")


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (post(title="茶" * 21), "20"),
        (post(title="茶" * 19 + "🍵"), "has 21 characters"),
        (post(body="茶" * 1001), "1000"),
        (post(body="全网最便宜"), "最便宜"),
        (post(body="详见https://example.com"), "https://"),
        (post(body="详见example.com领取"), "example.com"),
        (post(body="快来＠某人"), "mentions"),
        (post(body="全网最\u2060便宜"), "最便宜"),
        (post(body=" ".join(f"#茶{number}" for number in range(11))), "over 10 tags"),
        (post(title="ชาเย็น"), "cannot draw"),
        (post(body=(SAMPLE / "posts" / "1.txt").read_text("utf-8")), "copies a sample"),
    ],
    ids=range(11),
)
def test_a_post_past_a_limit_goes_back_to_the_model(bad, told):
    model = ScriptedModel([bad, post()])
    assert sample(model).run("冷泡茶").text.startswith("冷泡茶三步搞定")
    assert told in model.requests[1]["messages"][-1]["content"]


def test_a_post_that_stays_bad_costs_only_itself_and_its_topic_is_free_again():
    run = sample(lambda request: "no" if "冷泡" in str(request) else on_topic(request), posts=2).run("auto")
    assert run.status == "done" and "没有写成" in run.text and len([*Path("drafts").iterdir()]) == 1
    assert sample(on_topic).run("auto").text.startswith("冷泡茶成了")


def test_a_topic_that_fails_twice_makes_way_for_the_next():
    app = sample(lambda request: "no" if "冷泡" in str(request) else on_topic(request))
    assert [app.run("auto").status for _ in range(3)] == ["handed_off", "handed_off", "done"]


def test_a_near_copy_of_the_feed_item_or_a_sample_goes_back_and_a_quotation_does_not():
    item = "茶叶5克加凉水500毫升，冷藏6小时就行，当天喝完"
    reworded = "懒人冷泡茶，5分钟出门\n姐妹们，早起真的不用慌☀️\n1️⃣ 茶叶睡前泡上\n2️⃣ 早上切半根香蕉\n亲测好喝，快去试试～"
    model = ScriptedModel([post(body=item), post(body=reworded)])
    run = sample(model).run("auto")
    assert "copies the topic's text" in model.requests[1]["messages"][-1]["content"]
    assert run.status == "handed_off" and "copies a sample" in run.text and not Path("drafts").exists()
    own = "下午犯困又不想再灌咖啡的朋友看过来。我连着喝了一个星期，入口清甜，一点也不涩，同事路过都要讨一杯。"
    own += "睡前顺手放进冰箱，第二天拎着就走，连杯子都不用多洗一个。"
    assert sample([post(body=f"{own}做法：{item}")]).run("auto").status == "done"


def test_tags_are_tidied_and_left_off_past_the_limits():
    made = Post(title="A\ntitle", body="Tea\u202e #hot", tags=["#cold brew", "coldbrew", "hot", "", "b", "c"])
    assert finished(made, Limits(tags=3)) == ("A title", "Tea #hot\n\n#coldbrew #b")
    assert finished(Post(title="t", body="x" * 45, tags=["a", "long"]), Limits(body=50))[1] == "x" * 45 + "\n\n#a"


def test_keywords_match_whole_english_words_and_any_chinese():
    assert found(["tea", "茶", "AI", "c++"], "The team said 喝茶") == ["茶"]
    assert found(["tea", "AI", "c++"], "ＴＥＡＳ 用AI写c++") == ["tea", "AI", "c++"]


def test_english_samples_give_english():
    Path("mine.txt").write_text("Oats, the lazy way\n\nSoak them overnight.")
    model = ScriptedModel([post("Cold brew, no fuss", "Steep it overnight.", ["tea"])])
    assert "\nCover: " in sample(model, samples="mine.txt").run("cold brew").text
    assert "posts in English" in model.requests[0]["messages"][0]["content"]


def test_no_font_is_an_error_before_anything_is_spent(monkeypatch):
    Path("font.ttf").write_text("not a font")
    with pytest.raises(ConfigError, match=r"font\.ttf is not a font with Chinese characters"):
        sample([], covers={"font": "font.ttf"})
    monkeypatch.setattr(lettering, "_CHINESE", lettering._LATIN)
    with pytest.raises(ConfigError, match=r"No font with Chinese characters .* Install Noto Sans CJK"):
        sample([])


def test_a_cover_carries_its_title_and_no_box_for_an_emoji():
    plain, emoji, other = (covers.poster(each, "", FONT, (300, 400), 0).jpeg for each in ("好茶", "好茶🍵", "好酒"))
    assert plain == emoji
    assert ImageChops.difference(covers.opened(plain), covers.opened(other)).getbbox()


@pytest.mark.parametrize(
    "title", ["冷泡茶3步搞定，上班族也能喝到好茶！", "It's cold-brew (really) time", "W" * 20, "茶"]
)
def test_a_title_is_whole_and_inside_its_box(title):
    lines, size = lettering.fit(title, FONT, 800, 500, 180)
    assert "".join(lines).replace(" ", "") == title.replace(" ", "") and all(line[0] not in "，！')" for line in lines)
    assert max(map(FONT.at(size).getlength, lines)) <= 810 and len(lines) * size * lettering.LEADING <= 500


def test_the_rule_keeps_a_title_off_a_busy_picture_and_a_damaged_one_is_passed_over(caplog):
    Path("pictures").mkdir()
    Image.effect_noise((60, 80), 120).resize((300, 400)).save("pictures/noise.PNG")
    Path("pictures/broken.jpg").write_bytes(png()[:60])
    sample([post()], covers=SMALL | {"pictures": "pictures"}).run("茶")
    assert len([*Path("drafts").glob("*/candidates/1-card-*")]) == 1
    assert "broken.jpg" in caplog.text


def test_pictures_are_bought_up_to_the_days_limit_and_a_failure_falls_back(serve):
    answers = iter([Raw(200, {"data": [{"b64_json": base64.b64encode(png()).decode()}]}), Raw(500), Raw(200, {})])
    api = serve([])
    api.respond = lambda *_: next(answers)
    keys = {"url": api.url, "key": "hush-hush", "model": "painter", "per_post": 2, "per_day": 3}
    app = sample(lambda _: post(), covers=SMALL | {"api": keys})
    texts = [app.run("茶").text for _ in range(3)]
    assert "HTTP 500" in texts[0] and "no picture" in texts[1] and "used up" in texts[2]
    assert api.paths == ["/v1/images/generations"] * 3 and api.headers[0]["Authorization"] == "Bearer hush-hush"
    assert sorted(len([*each.iterdir()]) for each in Path("drafts").glob("*/candidates")) == [1, 1, 3]
    assert not any(b"hush-hush" in each.read_bytes() for each in Path(".tightrein").iterdir())


def test_a_picture_is_not_bought_again_after_a_kill(serve, tmp_path):
    model, api, killed = serve([post()]), serve([]), threading.Event()
    api.respond = lambda *_: killed.wait(60) and Raw(500)
    shutil.copytree(SAMPLE / "posts", "posts")
    Path("my.yaml").write_text(
        f"app: content\nsamples: posts\nmodel: {{name: m, base_url: '{model.url}'}}\n"
        f"covers: {{api: {{url: '{api.url}', key: k, model: painter}}}}"
    )
    process = Process("run", "my.yaml", "tea", "--id", "r", log=tmp_path / "log")
    until(lambda: api.requests or process.poll() is not None)
    process.kill()
    killed.set()
    app = make(Config.read("my.yaml"))[0]
    [pending] = app.resume("r").pending
    assert (pending.kind, pending.tool) == ("unknown", "buy_picture")
    pending.resolve("none")
    assert app.resume("r").status == "done" and len(api.requests) == 1 and len([*Path("drafts").glob("*/cover-*")]) == 1
