import os
import runpy
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from loopback import calls

from tightrein import Agent, ConfigError, Knowledge
from tightrein.testing import ScriptedModel

CHINESE = "退款会在五个工作日内退回原支付账户。\n\n# 发货\n\n包裹每天上午从杭州仓库发出。\n\n# 保修\n\n电水壶保修两年。"


def test_a_hit_has_its_text_source_and_headings(docs):
    [hit] = Knowledge("docs").search("How long until I am refunded?")
    assert hit.text == "A refund reaches your card within five working days."
    assert (hit.source, hit.heading, hit.page) == ("docs/policy.md", "Shop > Refunds", None)


def test_a_passage_is_found_by_its_heading_or_its_files_name(docs):
    (docs / "opening-hours.txt").write_text("Nine to five.")
    knowledge = Knowledge("docs")
    assert knowledge.search("warranty")[0].text.startswith("Kettles")
    assert knowledge.search("opening hours")[0].text == "Nine to five."


def test_chinese_full_width_and_accented_text_is_found(docs):
    (docs / "政策.md").write_text(CHINESE + "\n\n# 型号\n\nＫ２００ Café", encoding="utf-8")
    knowledge = Knowledge("docs")
    assert [hit.text for hit in knowledge.search("退款多久能到账？")] == ["退款会在五个工作日内退回原支付账户。"]
    assert knowledge.search("k200")[0].heading == knowledge.search("cafe")[0].heading == "型号"


@pytest.mark.parametrize(
    "query", ["Who won the World Cup?", "Which card beats a royal flush in poker?", "今天上海的天气怎么样？", "the", ""]
)
def test_nothing_relevant_is_an_empty_result(docs, query):
    (docs / "政策.md").write_text(CHINESE, encoding="utf-8")
    assert Knowledge("docs").search(query) == []


def test_the_floor_can_be_lifted(docs):
    assert Knowledge("docs", floor=0).search("Which card beats a royal flush in poker?")


def test_a_question_inside_a_long_message_is_found(docs):
    message = (
        "Hello, my aunt Margaret bought a lovely blue teapot last Christmas, sadly it arrived cracked and we posted "
        "it back on Tuesday. When will the refund reach my card? Best wishes from Cornwall"
    )
    assert Knowledge("docs").search(message)[0].heading == "Shop > Refunds"


def test_a_query_is_never_syntax(docs):
    knowledge = Knowledge("docs")
    for query in ('"refund', "refund NOT card", "terms: refund*", "NEAR(refund", "^refund \0 \ud800 -card'; --"):
        assert knowledge.search(query)[0].heading == "Shop > Refunds"

    @given(st.text())
    def anything_goes(text):
        assert lenient.search(f"refund {text}")

    lenient = Knowledge("docs", floor=0)
    anything_goes()


def test_long_text_is_split_with_nothing_lost_and_a_table_keeps_its_header(docs):
    sentences = [f"Sentence number w{number} is here." for number in range(400)]
    rows = "\n".join(f"| part p{number} | {number} |" for number in range(400))
    (docs / "long.md").write_text(f"{' '.join(sentences)}\n\n| Item | Price |\n|---|---|\n{rows}\n\n{'x' * 9000}")
    knowledge = Knowledge("docs/long.md")
    texts = [hit.text for hit in knowledge.search("long", k=100)]
    assert max(map(len, texts)) <= 2400 and all(any(each in text for text in texts) for each in sentences)
    [row] = knowledge.search("p399")
    assert row.text.startswith("| Item | Price |\n") and "| part p399 | 399 |" in row.text


def test_words_that_are_in_every_chunk_of_a_large_index_are_still_found(docs):
    (docs / "many.md").write_text("".join(f"# h{number}\n\nblue whale\n\n" for number in range(25_100)))
    knowledge = Knowledge("docs")
    assert len(knowledge.search("blue whale", k=5)) == 5
    assert knowledge.search("blue whale h25099")[0].heading == "h25099"


def test_an_agent_searches_two_sets_of_documents_and_is_told_when_they_do_not_say(docs, folder, serve):
    (folder / "staff.txt").write_text("Holidays are booked with Priya.")
    staff = Knowledge("staff.txt", name="staff", description="The staff handbook.")
    asked = [calls("search_documents", query="refund"), calls("staff", query="refund"), calls("staff", query="holiday")]
    server = serve([*asked, "Done."])
    assert Agent(server.model(), tools=[Knowledge("docs"), staff]).run("Refund?").text == "Done."
    found, nothing, holiday = server.results()
    assert "[docs/policy.md, Shop > Refunds]\nA refund reaches" in found and "Priya" in holiday
    assert "The documents do not say" in nothing
    offered = {each["function"]["name"]: each["function"] for each in server.requests[0]["tools"]}
    assert offered["staff"]["description"] == "The staff handbook."
    assert list(offered["staff"]["parameters"]["properties"]) == ["query"] and staff.tool.effect == "read"


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: Knowledge("absent"), "no documents at"),
        (lambda: Knowledge([]), "names no documents"),
        (lambda: Knowledge(""), "names no documents"),
        (lambda: Knowledge("docs", floor=24), "from 0 to 1"),
        (lambda: Knowledge("docs", name="my docs"), "needs a name"),
        (lambda: Knowledge("docs").search("refund", k=0), "a k from 1"),
    ],
)
def test_mistakes_are_named(docs, mistake, said):
    with pytest.raises(ConfigError, match=said):
        mistake()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_recall_at_three_and_empty_results_on_xquad(shared_data, folder, language):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/retrieval.py"))
    figures = benchmark["quality"](language, folder)
    assert figures["recall at 3"] >= 0.98
    assert figures["left out: empty"] >= 0.35 and figures["kept: empty"] <= 0.01


def test_a_passage_is_found_by_its_folders_below_the_root(docs):
    for product in ("toaster", "blender"):
        (docs / product).mkdir()
        (docs / product / "faq.md").write_text("It weighs two kilos.")
    knowledge = Knowledge("docs")
    assert knowledge.search("What does the toaster weigh?")[0].source == "docs/toaster/faq.md"
    assert knowledge.search("docs") == []


def test_a_code_is_found_with_or_without_its_hyphen_and_in_a_chinese_question(docs):
    (docs / "models.md").write_text("".join(f"# {name}\n\nIn stock.\n\n" for name in ("S-100", "T-100", "KB500")))
    knowledge = Knowledge("docs")
    asked = ["t-100", "T100", "KB-500", "请问KB500的电池能用多长时间？"]
    assert [knowledge.search(query)[0].heading for query in asked] == ["T-100", "T-100", "KB500", "KB500"]
    assert knowledge.search("世界上最高的100座山峰都叫什么名字？") == []


@pytest.mark.parametrize(("name", "gap", "rule"), [("a.csv", ",", ""), ("a.tsv", "\t", ""), ("a.md", " | ", "--|--\n")])
def test_each_part_of_a_long_table_has_its_header_and_whole_rows(docs, name, gap, rule):
    rows = "".join(f"Part no. P{n}{gap}{n}.50\n" for n in range(400))
    (docs / name).write_text(f"item{gap}price\n{rule}{rows}")
    header, *rest = Knowledge("docs").search("P333")[0].text.splitlines()
    assert "item | price" in header
    assert all(row.lstrip("| ").startswith("Part no. P") for row in rest)


def test_a_read_only_working_folder_gets_no_index(docs, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # a mode would not stop root
    assert Knowledge("docs").index.is_relative_to(folder.resolve() / "cache")


def test_agents_share_cached_answers_only_over_the_same_documents(docs):
    def answer(text):
        return Agent(ScriptedModel(text), tools=[Knowledge("docs")], cache="1h").run("Refunds?").text

    assert [answer("Five days."), answer("Asked again.")] == ["Five days.", "Five days."]
    (docs / "policy.md").write_text("A refund takes ten days.")
    assert answer("Ten days.") == "Ten days."
