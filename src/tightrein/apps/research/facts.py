"""What a model claims, and what code makes of it: sourced, verified, disputed or dropped."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from tightrein import Claim, Run, ToolStep, corroborate, evidence, figures

from .pages import Page

_PAGE = TypeAdapter(Page)
_HAN = "[\u4e00-\u9fff]"
_FIRST_WORD = rf"(?!年){_HAN}{{2}}|(?i:\b(?!(?:the|an?|in|by|for)\b))[^\W\d\u4e00-\u9fff]{{2,}}"


@dataclass(frozen=True)
class Fact:
    text: str
    quote: str
    subject: str = ""
    measure: str = ""


@dataclass
class Statement:
    fact: Fact
    pages: list[Page]  # the quoted one first
    verified: bool = True  # also where it has no figure


@dataclass
class Part:
    statements: list[Statement] = field(default_factory=list)
    disputes: list[list[Statement]] = field(default_factory=list)
    dropped: int = 0
    stopped: str = ""
    problems: list[str] = field(default_factory=list)


def calls_of(run: Run[Any]) -> Iterator[ToolStep]:
    yield from (call for call in run.calls if call.tool in ("search", "read"))
    for child in run.children:
        yield from calls_of(child)


def pages_of(run: Run[Any]) -> list[Page]:
    read = (call.result for call in calls_of(run) if (call.tool, call.status) == ("read", "ok"))
    return [*{page.address: page for page in (_PAGE.validate_json(each or "") for each in read)}.values()]


def quoted(run: Run[Any], facts: list[Fact]) -> list[Statement]:
    """Those whose quote is in a page that the run read, and holds all their numbers."""
    # A sentence that was copied from a page is its own quote, whatever the model gave as one.
    tries = [each for fact in facts for each in (fact, replace(fact, quote=fact.text))]
    findings, found = evidence(run, [Claim(each.text, each.quote) for each in tries], tools=["read"]), {}
    for place, (fact, finding) in enumerate(zip(tries, findings, strict=True)):
        if finding.call and place // 2 not in found and (figures(fact.text) or _related(fact)):
            found[place // 2] = Statement(fact, [_PAGE.validate_json(finding.call.result or "")])
    return [*found.values()]


def _related(fact: Fact) -> bool:
    """With no number to bind them, the two must share a word, unless only one is Chinese."""
    ours, theirs = ({*re.findall(rf"{_HAN}|[^\W\d]{{4}}", each.casefold())} for each in (fact.text, fact.quote))
    return bool(ours & theirs or (ours and _translated(fact)))


def _translated(fact: Fact) -> bool:
    return bool(re.search(_HAN, fact.text)) != bool(re.search(_HAN, fact.quote))


def _independent(fact: Fact, texts: dict[str, str]) -> tuple[str, ...]:
    """The sources that state its figures of its subject, if there are two or more."""
    # The quote has all of the statement's numbers, and is in the sources' language where the statement is not.
    wording = fact.quote if _translated(fact) and figures(fact.quote) else fact.text
    subject = fact.subject.strip().casefold()
    if not (re.search(r"\w", subject) and subject in wording.casefold()):
        subject = first[0] if (first := re.search(_FIRST_WORD, wording)) else ""
    named = {site: text for site, text in texts.items() if corroborate(wording, {site: text}, about=[subject]).sources}
    found = corroborate(wording, named)
    return found.sources if found else ()


def judge(run: Run[Any], facts: list[Fact], everything: list[Page]) -> Part:
    """A part's facts, checked against the pages of all parts."""
    found = quoted(run, facts)
    by_site = {f"{page.origin}#{page.address}" if page.origin else page.address: page for page in everything}
    texts = {site: page.text for site, page in by_site.items()}
    kept: dict[object, Statement] = {}
    for each in found:
        fact = each.fact
        if numbers := frozenset((figure.value, figure.unit) for figure in figures(fact.text)):
            seconds = _independent(fact, texts)
            each.verified = bool(seconds)
            each.pages += [by_site[site] for site in seconds if by_site[site].address != each.pages[0].address]
        # Of two wordings one is kept whole, since a verdict and its sources hold only for the words that were checked.
        key = (_matter(fact), numbers) if numbers else fact.text
        if key not in kept or each.verified > kept[key].verified:
            kept[key] = each
    matters: dict[str, list[Statement]] = {}
    for one, other in itertools.permutations(kept.values(), 2):
        if _disagree(one.fact, other.fact) and one not in (group := matters.setdefault(_matter(one.fact), [])):
            group.append(one)
    calm = [each for each in kept.values() if each not in matters.get(_matter(each.fact), [])]
    return Part(calm, [*matters.values()], len(facts) - len(found))


def _matter(fact: Fact) -> str:
    """What its figure is of: as the model says, or else its words without their numbers."""
    words = f"{fact.subject}/{fact.measure}" if fact.subject and fact.measure else fact.text
    for figure in figures(words) if words is fact.text else []:
        words = words.replace(figure.written, "", 1)
    return "".join(words.casefold().split())


def _disagree(one: Fact, other: Fact) -> bool:
    """Whether they give one matter, for the same years, different values in one unit."""
    ours, theirs = _values(one.text), _values(other.text)
    if _matter(one) != _matter(other) or ours.pop("when", None) != theirs.pop("when", None):
        return False
    return any(ours[unit].isdisjoint(theirs[unit]) for unit in ours.keys() & theirs.keys())


def _values(text: str) -> dict[str, set[object]]:
    values: dict[str, set[object]] = {}
    for value, unit, written in figures(text):
        is_year = not unit and not isinstance(value, str) and 1900 <= abs(value) <= 2100 and "," not in written
        values.setdefault("when" if is_year or isinstance(value, str) else unit, set()).add(value)  # Q1 is a code
    return values
