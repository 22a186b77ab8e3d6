"""The report as Markdown and HTML. Code writes all of it, from statements that were checked."""

import html
import re
from pathlib import Path
from urllib.parse import quote

from markdown_it import MarkdownIt

from tightrein import NearCopies
from tightrein.kit import Language

from .facts import Part, Statement
from .labels import FRAME, WORDS
from .pages import Page, is_web

_LIMITS = ("steps", "tokens", "cost", "time", "cap")
_HTML = """<!doctype html>
<html lang="{}"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{}</title>
<style>
:root {{ color-scheme: light dark }}
body {{ font: 16px/1.6 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem }}
body {{ overflow-wrap: break-word }}
h2 {{ margin-top: 2rem; border-bottom: 1px solid #8886 }}
h3 {{ font-size: 1rem; margin-bottom: 0; color: #b45309 }}
blockquote {{ margin: 1rem 0; padding-left: 1rem; border-left: 3px solid #8886 }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ padding: .4rem .6rem; border: 1px solid #8886; text-align: left; vertical-align: top }}
</style>
{}</html>
"""


def _text(text: str) -> str:
    """Stays text in Markdown, on one line."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", re.sub(r"[\\`*_\[\]<>|&~#]|^[-+=]", r"\\\g<0>", line))


def _link(words: str, page: Page) -> str:
    url = page.origin or page.address
    return f"[{words}]({quote(url, safe=':/?#@!$&+,;=%')})" if is_web(url) else words


def markdown(topic: str, language: Language, today: str, parts: dict[str, Part], unread: list[str]) -> str:
    words, cited = WORDS[language], dict[str, tuple[int, Page]]()

    def cite(page: Page) -> str:
        number, _ = cited.setdefault(page.address, (len(cited) + 1, page))
        return f"{_link(str(number), page)}, {_text(page.date) or words['undated']}"

    def say(each: Statement, marked: bool = True) -> str:
        mark = f" {words['mark']}" if marked and not each.verified else ""
        text, quoted = _text(each.fact.text), _text(each.fact.quote)
        if each.verified and text != quoted:
            text += f" “{quoted}”"  # code checks numbers, and only a reader can tell that the words are fair
        return f"{text}{mark} \\[{'; '.join(map(cite, each.pages))}\\]"

    def listed(heading: str, lines: list[str]) -> list[str]:
        return [heading, "\n".join(lines)] if lines else []

    blocks = [f"# {words['title'].format(_text(topic))}", words["about"].format(today)]
    for name, part in parts.items():
        notes = [words["budget" if part.stopped in _LIMITS else "failed"].format(part.stopped)] if part.stopped else []
        notes += [] if part.statements or part.disputes else [words["nothing"]]
        notes += [words["dropped"].format(part.dropped)] if part.dropped else []
        blocks += [f"## {FRAME[language][name][0]}", *([f"> {' '.join(notes)}"] if notes else [])]
        rows: dict[str, list[str]] = {}
        rest = []
        for each in part.statements:
            # A subject is the model's unchecked word, unless the checked statement has it too.
            subject = each.fact.subject.strip()
            if name == "products" and subject and re.search(rf"(?<![\d.,]){re.escape(subject)}(?!\d)", each.fact.text):
                rows.setdefault(subject, []).append(say(each))
            else:
                rest.append(each)
        table = [f"| {_text(subject)} | {' '.join(cells)} |" for subject, cells in rows.items()]
        blocks += ["\n".join([words["columns"], "|---|---|", *table])] if table else []
        blocks += [say(each) for each in rest if each.verified]
        for group in part.disputes:
            blocks += listed(f"### {words['disputes']}", [f"- {say(each)}" for each in group])
        blocks += listed(f"### {words['unverified']}", [f"- {say(each, False)}" for each in rest if not each.verified])
    sources, seen = [], NearCopies()
    for number, page in cited.values():
        copy = [] if (first := seen.add(page.text)) is None else [words["copy"].format(first + 1)]
        facts = [_link(_text(page.title), page) if page.title else "", _text(page.address), _text(page.origin)]
        sources.append(f"{number}. {' · '.join(filter(None, [*facts, _text(page.date) or words['undated'], *copy]))}")
    problems = dict.fromkeys([*(problem for part in parts.values() for problem in part.problems), *unread])
    blocks += listed(f"## {words['sources']}", sources)
    blocks += listed(f"## {words['problems']}", [f"- {_text(problem)}" for problem in problems])
    return "\n\n".join(blocks) + "\n"


def write(folder: Path, name: str, text: str, topic: str, language: Language) -> str:
    """Each file appears whole or not at all. One that is there is left alone, since its reader may have edited it."""
    body = MarkdownIt("js-default").render(text)
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, content in ((".md", text), (".html", _HTML.format(language, html.escape(topic), body))):
        if not (file := folder / f"{name}{suffix}").exists():
            (draft := folder / f".{file.name}.part").write_text(content, encoding="utf-8")
            draft.replace(file)
    return f"{folder / name}.md, .html"
