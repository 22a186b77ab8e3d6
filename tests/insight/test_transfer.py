import hashlib
import json
from pathlib import Path

import PIL.Image
import pytest
from in_process import data, said

from tightrein import Agent, Budget, ConfigError, RunConflict, image, tool
from tightrein.insight import transfer
from tightrein.testing import ScriptedModel, call

NEW = ("--db", "new.db")
APP = """
from tightrein import Agent, workflow
from tightrein.testing import ScriptedModel, call
helper = Agent(ScriptedModel(lambda _: "Helped."), name="helper")
def script(request):
    return "Done." if request["messages"][-1]["role"] == "tool" else call("helper", input="Call 13800138000")
app = Agent(ScriptedModel(script), tools=[helper], instructions="Sign as desk@shop.example.")

@workflow
async def flow(text: str):
    return await helper.arun(text, session="inner")
"""


@pytest.fixture
def exported():
    Path("desk.py").write_text(APP)
    PIL.Image.new("RGB", (8, 8), "red").save("red.png")
    said("run", "desk.py", "First, 你好", "--id", "t1", "--session", "s", "--image", "red.png")
    for id in ("t2", "t3"):
        said("run", "desk.py", f"Turn {id}", "--id", id, "--session", "s")
    said("note", "t2", "odd", "--bad")
    said("export", "t2", "run.json")
    return Path("run.json")


def test_a_run_reads_and_replays_in_another_journal(exported):
    said("import", "run.json", *NEW)
    here, there = data("show", "t2"), data("show", "t2", *NEW)
    assert there["imported"] and all(here[key] == there[key] for key in ("steps", "notes", "cost", "text"))
    assert there["children"][0]["text"] == "Helped." and len(data("notes", *NEW)) == 1
    assert [run["id"] for run in data("runs", *NEW)] == ["t2", "t1"]
    assert said("show", "t2", "--step", "2", "--json") == said("show", "t2", "--step", "2", "--json", *NEW)
    assert data("replay", "desk.py", "t2", *NEW)["same"]
    said("export", "t2", "again.json", *NEW)
    assert json.loads(Path("again.json").read_bytes()) == json.loads(exported.read_bytes())


def test_a_childs_own_session_comes_too(exported):
    for id in ("w1", "w2"):
        said("run", "desk.py:flow", id, "--id", id)
    said("export", "w2", "flow.json")
    said("import", "flow.json", *NEW)
    assert data("replay", "desk.py:flow", "w2", *NEW)["same"]


def test_an_imported_run_can_cause_no_effect_and_joins_no_session():
    paid = []

    @tool(effect="write")
    def pay(amount: int) -> None:
        paid.append(amount)

    Agent(ScriptedModel([[call("pay", amount=1), call("pay", amount=2)]]), tools=[pay]).run("Old", id="r", session="s")
    said("approve", "r", "--step", "1.1")
    said("export", "r", "run.json")
    said("import", "run.json", *NEW)
    agent = Agent(ScriptedModel("Hello."), tools=[pay], journal="new.db")
    for attempt in (
        lambda: agent.resume("r"),
        lambda: agent.run("Old", id="r", session="s"),
        lambda: said("approve", "r", *NEW),
        lambda: said("resume", "r", *NEW),
    ):
        with pytest.raises((RunConflict, ConfigError), match="was imported"):
            attempt()
    assert agent.run("New", session="s").text == "Hello." and "Old" not in str(agent.model.requests) and paid == []


def test_import_overwrites_nothing_and_is_all_or_nothing(exported):
    Agent(ScriptedModel("Mine."), journal="new.db").run("go", id="t2")
    with pytest.raises(RunConflict, match="already knows a run 't2'"):
        said("import", "run.json", *NEW)
    assert [run["text"] for run in data("runs", *NEW)] == ["Mine."]
    said("import", "run.json", "--scope", "bug", *NEW)
    assert data("show", "t2", "--scope", "bug", *NEW)["text"] == "Done."
    with pytest.raises(ConfigError, match="File exists"):
        said("export", "t1", "run.json")


def resealed(change):
    def damage(text):
        file = json.loads(text)
        change(file["run"])
        checksum = hashlib.sha256(json.dumps(file["run"], sort_keys=True).encode()).hexdigest()
        return json.dumps(file | {"checksum": checksum})

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "[" * 50_000, "damaged"),
        (lambda text: "[]", "not a file that"),
        (lambda text: text.replace("Done.", "Gone."), "checksum"),
        (lambda text: text.replace('"version":1', '"version":2'), "newer"),
        (lambda text: text + " " * 100_000, "the most"),
        (resealed(lambda run: run["images"].clear()), "nothing was imported"),
        (resealed(lambda run: run["images"].update(dict.fromkeys(run["images"], "AAAA"))), "digest"),
        (resealed(lambda run: run["runs"][-1]["entries"].pop(0)), "nothing was imported"),
        (resealed(lambda run: run["runs"][0].update(parent=3)), "nothing was imported"),
    ],
)
def test_a_bad_file_is_refused_and_makes_no_journal(exported, damage, message, monkeypatch):
    monkeypatch.setattr(transfer, "MOST_BYTES", 100_000)
    exported.write_text(damage(exported.read_text("utf-8")), "utf-8")
    with pytest.raises(ConfigError, match=message):
        said("import", "run.json", *NEW)
    assert not Path("new.db").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_again_still_imports(exported, encoding):
    exported.write_text(json.dumps(json.loads(exported.read_bytes()), indent=2), encoding, newline="\r\n")
    said("import", "run.json", *NEW)
    assert data("show", "t1", *NEW)["input"].startswith("First, 你好")


def test_a_masked_run_imports_with_no_image_and_does_not_stand_in_for_the_real_one(exported):
    said("export", "t2", "masked.json", "--mask")
    said("import", "masked.json", *NEW)
    assert json.loads(Path("masked.json").read_bytes())["run"]["images"] == {}
    assert "Sign as EMAIL_1" in said("show", "t2", "--step", "1", *NEW)
    said("run", "desk.py", "Hi", "--id", "own", *NEW)
    assert "desk@shop.example" in said("show", "own", "--step", "1", *NEW)


def test_a_masked_workflow_replays_and_keeps_no_hash_of_what_was_masked(exported):
    said("run", "desk.py:flow", "Dear desk, " * 30 + "call 13900139000", "--id", "w")
    real = data("show", "w")["children"][0]["step"].split("-")[1]
    said("export", "w", "masked.json", "--mask")
    said("import", "masked.json", *NEW)
    assert f"-{real}-" not in Path("masked.json").read_text("utf-8")
    assert data("replay", "desk.py:flow", "w", *NEW)["same"]


def masked(result, *options, input="go", **run):
    """The file, and the result as another journal shows it."""
    look = tool(lambda: result, name="look", effect="read")
    Agent(ScriptedModel([call("look"), "ok"]), tools=[look]).run(input, id="r", **run)
    said("export", "r", "run.json", "--mask", *options)
    said("import", "run.json", *NEW)
    return data("show", "r", *NEW)["steps"][0]["calls"][0]["result"]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("邮箱li.wei@example.com，LI.WEI@example.com", "邮箱EMAIL_1，EMAIL_1"),
        ("电话13800138000或+86 138-0013-8000或１３８００１３８０００", "电话PHONE_1或PHONE_1或PHONE_1"),
        ("010-62345678, +44 20 7946 0958, (415) 555-0132", "PHONE_1, PHONE_2, PHONE_3"),
        ("1.13912345678 137.1234.5678 136\u30001234\xa05678 135\u20131234-5678", "1.PHONE_1 PHONE_2 PHONE_3 PHONE_4"),
        ("身份证11010519491231002X", "身份证ID_1"),
        ("4111 1111 1111 1111 or 4111111111111111", "CARD_1 or CARD_1"),
        ("password=hunter22x, I said hunter22x", "password=SECRET_1, I said SECRET_1"),
        ({"phone": 13800138000, "api_key": "k", "n": 5}, '{"phone":"PHONE_1","api_key":"SECRET_1","n":5}'),
        ({"a@b.example": json.dumps({"step": "张三丰"})}, '{"EMAIL_1":"{\\"step\\":\\"HIDDEN_1\\"}"}'),
        (r"log: \u5f20\u4e09\u4e30\nbob\u0040x.example ?to=bob%40x.example", r"log: HIDDEN_1\nEMAIL_1 ?to=EMAIL_1"),
        ("张三丰 13800138000: 张三… 1380013… ...]\n138000", "HIDDEN_1 PHONE_1: HIDDEN_1… PHONE_1… ...]\nPHONE_1"),
        ("Li likes VIP-123", "HIDDEN_2 likes HIDDEN_3"),
        ("A1001 on 2026-01-02 12:00 for 1234.50, at 1799072427000", None),
    ],
)
def test_personal_data_is_masked_however_it_is_written(result, expected):
    assert masked(result, "--hide", "张三丰", "--hide", "li", "--hide-pattern", r"VIP-\d+") == (expected or result)


def test_a_word_that_the_format_uses_can_be_masked():
    assert masked("chat model done", "--hide", "chat", "--hide", "model", "--hide", "done").count("HIDDEN_") == 3


def test_no_part_is_left_in_stubs_excerpts_ids_or_names():
    @tool(effect="read")
    def page(number: int) -> str:
        return f"tenant-77 has card 4929 7351 8846 2093 and 139-5817-264{number}. " + "filler words here " * 1500

    @tool(effect="write")
    def mail(to: str) -> str:
        return "x" * 190 + to

    script = [*(call("page", number=n) for n in range(8)), call("mail", to="zhaolei88@corp.example"), "ok"]
    agent = Agent(ScriptedModel(script, window=40_000), tools=[page, mail], budget=Budget(steps=10))
    PIL.Image.new("RGB", (8, 8)).save("dot.png")
    agent.run(["go", image("dot.png")], id="r", scope="tenant-77", session="13958172640").pending[0].approve(by="Wanda")
    agent.resume("r", scope="tenant-77")
    plain, hidden = (said("export", "r", "--scope", "tenant-77", *flag) for flag in ([], ["--mask"]))
    parts = ["tenant-77", " 7351", " 2093", "-5817", "13958172640", "zhaolei", "Wanda", "image/"]
    assert '"kind":"masked"' in plain and all(part in plain for part in parts)
    assert [hidden[at - 60 : at + 30] for part in parts if (at := hidden.find(part)) >= 0] == []
