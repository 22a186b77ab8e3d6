import json
import random
import re
import subprocess
import sys

import pytest

from tightrein import ConfigError, NearCopies, corroborate

SAYS = "Acme sold 1.2 million pumps in 2023."
ONE = "The pump trade had a good year. In 2023 Acme sold 1,200,000 pumps, its filing shows. Shares rose on the news."
TWO = "Our survey of dealers puts pumps sold by Acme during 2023 at 1.2 million. Rivals did less well."


def count(statement, *texts, **options):
    return len(corroborate(statement, {f"https://s{n}.com": text for n, text in enumerate(texts)}, **options).sources)


@pytest.mark.parametrize(
    ("one", "other", "independent"),
    [
        ("https://a.example.com.cn/x", "http://b.example.com.cn/y", False),
        ("https://example.com.cn", "https://sample.com.cn", True),
        ("https://ann.github.io/", "https://bob.github.io/", True),
        ("https://www.example.co.uk", "https://user@EXAMPLE.co.uk.:8443/", False),
        ("https://新闻.例子.中国/", "https://xn--fsqu00a.xn--fiqs8s/", False),
        ("https://例子.公司.cn/", "https://样本.公司.cn/", True),
        ("https://faß.de", "https://xn--fa-hia.de", False),
        ("https://ｅｘａｍｐｌｅ。com", "https://example.com", False),
        ("http://8.8.4.4:80/", "http://[::ffff:8.8.4.4]:81/", False),
        ("http://8.8.4.4/", "http://9.9.4.4/", True),
        ("http://localhost:1/", "http://127.0.0.2:2/", False),
        ("notes/a.md", "file:///reports/b.pdf", False),
        (r"C:\reports\a.pdf", "http://[broken", False),
        ("notes/a.md", "https://example.com", True),
    ],
)
def test_sources_are_told_apart_by_their_registered_domains(one, other, independent):
    result = corroborate(SAYS, {one: ONE, other: TWO})
    assert result == ((SAYS, True, (one, other)) if independent else (f"{SAYS} (unverified)", False, (one,)))


def test_the_suffix_list_is_loaded_late_and_opens_no_socket():
    code = f"""import sys, tightrein
assert "publicsuffixlist" not in sys.modules
used = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and used.append(event))
assert tightrein.corroborate({SAYS!r}, {{"https://a.com.cn": {ONE!r}, "https://b.com.cn": {TWO!r}}}) and not used"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_chinese_is_marked_in_chinese():
    says, one = "2023年Acme水泵销量为120万台", "据年报，Acme在2023年的水泵销量达1,200,000台。股价随之上涨。"
    assert corroborate(says, {"https://a.cn": one}).text == f"{says}（待核实）"
    assert count(says, one, "经销商调查显示：2023年，Acme共售出水泵120万台，对手表现平平。") == 2
    assert (count(says, one, TWO), count(says, one, TWO, about=["水泵", "pump"])) == (1, 2)


@pytest.mark.parametrize(
    "text",
    [
        "Acme sold 11.2 million pumps in 2023.",
        "Acme sold 1.2 million pumps in 2022.",
        "Acme sold $1.2 million of pumps in 2023.",
        "Acme sold many pumps. The city had 1.2 million people in 2023.",
        '[{"text":"Acme sold pumps in 2023"},{"text":"Acme sold 1.2 million pumps"}]',
        "",
    ],
)
def test_a_source_counts_only_if_it_states_the_figure(text):
    assert count(SAYS, ONE, text) == 1


def test_a_copy_of_one_page_is_not_independent_of_that_sites_other_pages():
    sources = {"https://a.com/1": TWO, "https://b.com": f"Reprinted: {ONE}", "https://a.com/2": ONE}
    assert corroborate(SAYS, sources).sources == ("https://a.com/1",)


def test_a_statement_with_no_figure_is_a_mistake():
    with pytest.raises(ConfigError, match="no figure"):
        corroborate("Acme did well.", {"https://a.com": ONE})


def test_near_copies_name_their_original_and_a_shared_phrase_or_footer_makes_none():
    seen, footer = NearCopies(), " Read more on our site."
    texts = [
        ONE + footer,
        TWO + footer,
        "",
        "",
        "a good year",
        "The pump trade had",
        f"UPDATE: {TWO.upper()}",
        "A good year!",
    ]
    assert [seen.add(text) for text in texts] == [None] * 6 + [1, 4]


@pytest.fixture(params=["en", "zh"])
def texts(request, shared_data):
    lines = (shared_data / f"retrieval/{request.param}.paragraphs.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["text"] for line in lines]


def edited(text, share, chance):
    """With a share of its words, or of its pairs of Chinese characters, replaced."""
    return re.sub("[A-Za-z]+|[\u4e00-\u9fff]{2}", lambda m: "某些" if chance.random() < share else m[0], text)


@pytest.mark.parametrize("share", [0.5, 0.25])
def test_false_results_of_the_near_copy_test_on_real_paragraphs(texts, share):
    seen, chance = NearCopies(share), random.Random(1)
    wrong = {"distinct": sum(seen.add(text) is not None for text in texts)}
    # Two pages around one article, each with its own furniture of this many times the article's length.
    for times, edits in ((0, 0.1), (0.5, 0), (0.5, 0.1), (2, 0)):
        wrong[times, edits] = 0
        for n, text in enumerate(texts):
            one, other = (" ".join(texts[n - far - k] for k in range(20))[: int(len(text) * times)] for far in (1, 60))
            pair = NearCopies(share)
            pair.add(f"{one}\n{text}")
            wrong[times, edits] += pair.add(f"{edited(text, edits, chance)}\n{other}") is None
    print(f"share={share}: wrong, of {len(texts)}:", wrong)
    assert wrong["distinct"] == wrong[0.5, 0] == 0 and wrong[0, 0.1] <= 10
    assert share == 0.5 or wrong[0.5, 0.1] + wrong[2, 0] <= 5


def test_false_results_of_corroboration_on_real_paragraphs(texts):
    chinese, chance = "的" in texts[0], random.Random(1)
    says = "该厂去年售出水泵98765台。" if chinese else "The works sold 98765 pumps last year. "
    wrong = {"independent": 0, "syndicated": 0, "edited": 0}
    for n, text in enumerate(texts):
        one, other = ("\n".join(texts[n - far - k] for k in range(5)) for far in (20, 60))  # five times the article
        page = f"{one}\n{says}{text}"
        wrong["independent"] += count(says, page, f"{says}{texts[n - 1]}\n{other}") != 2
        wrong["syndicated"] += count(says, page, f"{says}{text}\n{other}") != 1
        wrong["edited"] += count(says, page, f"{says}{edited(text, 0.1, chance)}\n{other}") != 1
    print(f"wrong, of {len(texts)}:", wrong)
    assert wrong["independent"] == wrong["syndicated"] == 0 and wrong["edited"] <= 8
