import json
import re
from dataclasses import asdict
from decimal import Decimal

import pytest
from hypothesis import given, strategies as st
from pydantic import BaseModel

from tightrein import Agent, Claim, RunFailed, ToolError, ask, evidence, self_check, step, supported, tool, workflow
from tightrein.testing import ScriptedModel, call

PAGE = "Acme sold 1,200 pumps in 2023. Its margin was -3.5%."
GOOD = Claim("Acme sold 1200 pumps.", "Acme sold 1,200 pumps in 2023", "https://acme.example/report")
BAD = Claim("Acme sold 1500 pumps.", "Acme sold 1,500 pumps in 2023")
WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


@tool(effect="read")
def fetch(url: str) -> str:
    """Reads a page."""
    if "acme" not in url:
        raise ToolError("The server is down for 12 hours.")
    return PAGE


def answer(*claims):
    return json.dumps([asdict(claim) for claim in claims])


def having(result):
    @tool(effect="read")
    def read() -> str:
        """Reads."""
        return result

    return Agent(ScriptedModel([call("read"), "Done."]), tools=[read], journal=":memory:").run("Read.")


def test_only_the_named_tools_results_count():
    run, claim = having(PAGE), Claim(GOOD.text, GOOD.quote)
    assert all(evidence(run, [claim], tools=["read"])) and not any(evidence(run, [claim], tools=["fetch"]))


def holds(text, quote, result=None):
    return bool(evidence(having(result or quote), Claim(text, quote))[0])


SAME = """1,200=1200|1.2万=12000|12 million=12,000,000|1200万=12 million|1.2bn=12亿|1亿2000万=1.2亿
    |百分之十二点五=12.5%|三千万=30 million|一万二=12000|twenty-one=21|two hundred and five=205|−5=-5|零下5°C=-5℃
    |$12m=1200万美元|¥59=59元|-$5=$-5|5千克=5 kg|五千米=5 km|10万千瓦=100,000 kW|5 km²=5平方公里|1e5=100000|.5=0.5
    |1\u202f200=1200|2023年=2023|12 staff=12 people|１２．５％=12.5 percent|12.50=12.5|12k=12000"""
DIFFERENT = """12=120|12=1.2|12=0.12|12=112|12=12.5|200=1,200|12=12 million|12=12万|12万=12亿|5=-5|-5%=5%|5=5%|5%=5‰
    |5%=5 percentage points|5%=5个百分点|$5=¥5|5美元=5港元|5元=5日元|$5=5 users|5 kg=5 g|5 kg=5斤|5 km=5 km²|5 km=5 km/h
    |5 MW=5 mW|5 MB=5 Mb|12m=12M|5 days=5 weeks|5千克=5000|102=10²|1=1½|12=12:30|5=1,5|1.2=1.2.3|1001=A1001|A1002=A1001
    |twelve=twenty|三千万=三百万|三人=五人|5 g=5G"""


def pairs(table):
    return [pair.strip().split("=") for pair in table.split("|")]


@pytest.mark.parametrize(("one", "other"), pairs(SAME))
def test_a_number_may_be_spelled_otherwise_in_the_claim(one, other):
    for claimed, recorded in ((one, other), (other, one)):
        assert holds(f"It is {claimed}.", f"The figure stood at {recorded}.")


@pytest.mark.parametrize(("one", "other"), pairs(DIFFERENT))
def test_another_number_sign_or_unit_is_refused_even_if_the_quote_is_cut_to_hide_it(one, other):
    for claimed, recorded in ((one, other), (other, one)):
        result = f"The figure stood at {recorded}. So it goes."
        assert holds(f"It is {recorded}.", result)
        assert not holds(f"It is {claimed}.", result)
        assert not holds(f"It is {claimed}.", f"The figure stood at {claimed}", result)


@pytest.mark.parametrize(
    ("text", "result", "expected"),
    [
        ("At least 5%.", "Growth will be 5-10% a year.", True),
        ("As low as -10%.", "Growth will be 5%-10% a year.", False),
        ("至少5万辆", "销量预计为5至10万辆。", True),
        ("There are 5.", "There are 5 to 10 million.", False),
        ("It was 500.", "It went from 500 to 2 million.", True),
        ("$5 in 2023.", "It cost in 2023 $5 a head.", True),
        ("2023年5月1日 10:30 发出", '{"shipped_at":"2023-05-01T10:30:00"}', True),
        ("It is ¥59.", '{"order":"A1","amount":59}', True),
        ("It is 59%.", '{"order":"A1","amount":59}', False),
        ("It is 12 kg.", '{"id":"A1","weight_kg":12}', True),
        ("It is 12 lb.", '{"id":"A1","weight_kg":12}', False),
        ("One is 200.", '{"sales":[100,200]}', True),
        ("It is 100200.", "两个月的销量分别为100，200。", False),
        ("It is 12.", "12", True),
    ],
)
def test_a_number_is_read_in_its_setting(text, result, expected):
    assert holds(text, result) == expected


amounts = st.builds(lambda n, shift: Decimal(n).scaleb(shift), st.integers(-99_999, 99_999), st.integers(-3, 7))
forms = st.tuples(
    st.sampled_from([("", 0), ("万", 4), ("亿", 8), (" thousand", 3), (" million", 6), ("bn", 9)]),
    st.sampled_from(["f", ",f"]),
    st.sampled_from([{}, WIDE]),
)


def spell(amount, form):
    (word, power), style, width = form
    return f"{amount.scaleb(-power):{style}}{word}".translate(width)


@given(amounts, forms, forms, st.sampled_from(["", "%", " kg"]))
def test_any_two_spellings_of_a_number_match(amount, one, other, unit):
    claimed, recorded = spell(amount, one) + unit, spell(amount, other) + unit
    assert holds(f"It is {claimed}.", f"total came to about {claimed}", f"The total came to about {recorded}, then.")


@given(amounts.filter(bool), forms, st.data())
def test_no_part_of_a_number_passes_for_it(amount, form, data):
    written = spell(amount, form)
    digits = f"{amount.scaleb(-form[0][1]):f}"
    start = data.draw(st.integers(0, len(digits) - 1))
    part = digits[start : data.draw(st.integers(start + 1, len(digits)))]
    part = part.strip(".") if part.strip("-.") and "-." not in part else "0"
    assert holds(f"It is {part}.", f"The total was about {written}.") == (Decimal(part) == amount)


def test_white_space_width_case_and_escapes_do_not_count_in_a_quote():
    result = json.dumps({"body": json.dumps('The "新款" pump\n\tsold  1,200 units 😀 abroad.')})
    assert holds("It sold 1200.", "the “新款” ｐｕｍｐ sold 1200 units 😀 abroad", result)
    assert holds("It sold 1200.", result[10:-2], result)


@pytest.mark.parametrize("quote", ["", " … ", "able", "was able", "able to pay", "was to pay", "debts > 5 million"])
def test_a_quote_must_be_there_whole_and_say_something(quote):
    assert not holds("It can pay.", quote, "Acme was unable to pay debts < 5 million, but was able once.")


def test_a_bad_claim_is_sent_back_once_with_what_is_wrong():
    def run(*answers):
        model = ScriptedModel([call("fetch", url=GOOD.source), *answers])
        return Agent(model, tools=[fetch], output=list[Claim], validate=supported, cache="1h").run("Go."), model

    stopped, model = run(answer(BAD), answer(BAD), answer(GOOD))
    assert (stopped.status, stopped.reason, len(model.requests)) == ("stopped", "output", 3)
    assert "copied exactly" in str(model.requests[0])
    done, model = run(answer(GOOD, Claim("Its margin was 3.5%.", "Its margin was -3.5%")), answer(GOOD))
    assert done.output == [GOOD] and "does not state 3.5%" in model.requests[-1]["messages"][-1]["content"]


def test_a_finished_run_is_checked_from_the_journal_wherever_its_claims_are():
    class Report(BaseModel):
        parts: dict[str, list[Claim]]

    elsewhere = Claim(GOOD.text, GOOD.quote, "https://acme.example/rep")
    script = [call("fetch", url=GOOD.source), f'{{"parts": {{"market": {answer(GOOD, BAD, elsewhere)}}}}}']
    agent = Agent(ScriptedModel(script), tools=[fetch], output=Report)
    good, bad, misplaced = evidence(agent.get(agent.run("Go.").id))
    assert good and (good.call.key, good.call.arguments) == ("1.1", {"url": GOOD.source})
    assert not bad and bad.call is None and "not from" in misplaced.problem


def test_an_answer_in_plain_text_is_a_mistake_and_not_a_pass():
    with pytest.raises(RunFailed, match=r"list\[Claim\]"):
        Agent(ScriptedModel("Acme sold 5."), validate=supported).run("Go.")


def test_a_childs_results_count_and_its_words_do_not():
    worker = Agent(ScriptedModel([call("fetch", url=GOOD.source), f"{BAD.quote}."]), name="worker", tools=[fetch])
    lead = Agent(ScriptedModel([call("worker", input="Find."), answer(GOOD, BAD)]), tools=[worker], output=list[Claim])
    assert [bool(finding) for finding in evidence(lead.get(lead.run("Go.").id))] == [True, False]


def test_errors_and_echoes_are_no_evidence_but_a_real_hit_is():
    notes = []

    @tool(effect="read")
    def search(query: str) -> str:
        """Searches."""
        return f'Results for "{query}" in our index: {PAGE}'

    @tool(effect="read")
    def note(text: str = "") -> list[str]:
        """Keeps a note, or lists them."""
        notes.append(text)
        return [] if text else notes

    script = [call("fetch", url="x"), call("search", query="Beta is worth $9 billion"), call("note", text=BAD.quote)]
    script += [call("note"), call("search", query="Beta is bankrupt"), call("search", query="Acme sold 1200 pumps")]
    run = Agent(ScriptedModel([*script, "Done."]), tools=[fetch, search, note]).run("Go.")
    claims = [
        Claim("It is down for 12 hours.", "server is down for 12 hours"),
        Claim("Beta is worth $9 billion.", "Beta is worth $9 billion"),
        Claim("Beta is worth $9 billion.", 'worth $9 billion" in our index'),
        Claim("Beta is bankrupt.", 'Results for "Beta is bankrupt" in our index'),
        BAD,
        Claim(GOOD.text, "Acme sold 1,200 pumps"),  # which it later searched for
    ]
    assert [bool(finding) for finding in evidence(run, claims)] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("asked", "gives", "text", "expected"),
    [
        ("9 billion", "No results were found for {}.", "Beta is worth $9 billion.", False),
        (1200, "You asked about {}.", "Beta has 1200.", False),
        (1001, "Order {} has shipped.", "Order 1001 has shipped.", True),
        ("A1001", "Order {} has shipped.", "订单 A1001 已发货。", True),
        ("Acme sales in 2023", "{} were 1,200.", "Acme sold 1200 in 2023.", True),
    ],
)
def test_an_argument_in_a_result_counts_only_beside_something_new(asked, gives, text, expected):
    @tool(effect="read")
    def find(what: str | int) -> str:
        """Finds."""
        return gives.format(what)

    run = Agent(ScriptedModel([call("find", what=asked), "Done."]), tools=[find]).run("Go.")
    assert bool(evidence(run, Claim(text, gives.format(asked)))[0]) == expected


def test_a_writer_may_cite_its_workflows_steps_but_not_its_own_refusal():
    model = ScriptedModel([answer(BAD), answer(BAD), answer(BAD), answer(GOOD)])
    writer = Agent(model, output=list[Claim])

    @workflow
    async def flow(url: str):
        page = await step(fetch, url)
        verdicts = [await self_check(writer, f"{n}: {page}", supported) for n in range(2)]
        await ask("Publish?")
        return [verdict.passed for verdict in verdicts]

    flow.run(GOOD.source, id="a").pending[0].answer("yes")
    assert flow.resume("a").output == [False, True] and len(model.requests) == 4


@pytest.mark.parametrize("language", ["en", "zh"])
def test_false_results_on_real_paragraphs(shared_data, language):
    lines = (shared_data / f"retrieval/{language}.paragraphs.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    counts = {kind: [0, 0] for kind in ("true", "claim changed", "both changed", "other paragraph")}
    for text, other in zip(texts, texts[1:] + texts[:1], strict=True):
        claims = []
        for sentence in (s for s in re.split(r"(?<=。)|(?<=[a-z]{3}\.) (?=[A-Z])", text) if len(s.strip()) > 20):
            respelled = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", sentence)
            respelled = re.sub(r"(?<=[\u4e00-\u9fff]) | (?=[\u4e00-\u9fff])", "", respelled).replace(" ", "\n ")
            claims += [("true", Claim(sentence, respelled)), ("true", Claim(respelled.translate(WIDE), sentence))]
            for number in re.finditer(r"\d+(?:[,.]\d+)*", sentence):
                for wrong in (number[0] + "7", "0.1" + re.sub("[,.]", "", number[0])):
                    changed = sentence[: number.start()] + wrong + sentence[number.end() :]
                    claims += [("claim changed", Claim(changed, sentence)), ("both changed", Claim(changed, changed))]
        claims.append(("other paragraph", Claim("So it is.", other[:60])))
        findings = evidence(having(json.dumps({"text": text})), [claim for _, claim in claims])
        for (kind, _), finding in zip(claims, findings, strict=True):
            counts[kind][0] += bool(finding) != (kind == "true")
            counts[kind][1] += 1
    print(language, "wrong, of:", counts)
    assert all(total >= 150 and wrong <= 2 * (kind == "true") for kind, (wrong, total) in counts.items())
