"""One message as plain text, Markdown and HTML. What came from a feed or a model stays text in each."""

import re
from dataclasses import dataclass
from html import escape

from tightrein.kit import Language

from .ledger import Story

LABELS = {
    "en": {
        "title": "Digest",
        "problems": "Problems",
        "nothing": "Nothing new.",
        "sent": "Sent to {}: {}.",
        "counts": "Feeds read: {feeds}. Items: {items}. Seen before: {seen}. Too old: {old}. Dropped by keyword: "
        "{keywords}. Copies: {copies}. Dropped by the model: {unwanted}. Waiting for a later digest: {waiting}.",
    },
    "zh": {
        "title": "资讯摘要",
        "problems": "问题",
        "nothing": "没有新内容。",
        "sent": "已发送到 {}：{} 条。",
        "counts": "读取 {feeds} 个订阅源，共 {items} 条：已见过 {seen}，过旧 {old}，关键词筛除 {keywords}，"
        "重复 {copies}，模型筛除 {unwanted}，留待下期 {waiting}。",
    },
}
_BODY = "max-width:42em;margin:2em auto;padding:0 1em;font:16px/1.55 system-ui,sans-serif;overflow-wrap:anywhere"


@dataclass(frozen=True)
class Message:
    title: str
    language: Language
    stories: list[Story]
    problems: list[str]

    def plain(self) -> str:
        parts = [[f"• {each.title} ({each.source})", each.brief, each.link] for each in self.stories]
        parts += [[f"{LABELS[self.language]['problems']}:", *self.problems]] if self.problems else []
        return "\n\n".join("\n".join(filter(None, part)) for part in parts)

    def markdown(self) -> str:
        parts = [f"# {_inert(self.title)}"]
        for each in self.stories:
            head = f"[{_inert(each.title)}](<{each.link}>)" if each.link else _inert(each.title)
            parts += [f"## {head}", f"{_inert(each.brief)} — {_inert(each.source)}".strip()]
        if self.problems:
            parts += [f"## {LABELS[self.language]['problems']}", "\n".join(f"- {_inert(p)}" for p in self.problems)]
        return "\n\n".join(parts) + "\n"

    def html(self) -> str:
        """Its styles are inline, since mail readers drop the others."""
        parts = [f'<h1 style="font-size:1.5em">{escape(self.title)}</h1>']
        for each in self.stories:
            link = f'<a href="{escape(each.link)}" style="color:#0b57d0;text-decoration:none">'
            head = f"{link}{escape(each.title)}</a>" if each.link else escape(each.title)
            parts += [
                f'<h2 dir="auto" style="font-size:1.1em;margin:1.4em 0 0">{head}</h2>',
                f'<div style="color:#666;font-size:.85em">{escape(each.source)}</div>',
                f'<p dir="auto" style="margin:.3em 0">{escape(each.brief)}</p>',
            ]
        if self.problems:
            rows = "".join(f"<li>{escape(problem)}</li>" for problem in self.problems)
            style = "color:#666;font-size:.85em;margin-top:2em;padding-top:1em;border-top:1px solid #ddd"
            parts.append(f'<div style="{style}">{LABELS[self.language]["problems"]}<ul>{rows}</ul></div>')
        return (
            f'<!doctype html>\n<html lang="{self.language}"><head><meta charset="utf-8">'
            f'<meta name="viewport" content="width=device-width"><title>{escape(self.title)}</title></head>\n'
            f'<body style="{_BODY}">\n' + "\n".join(parts) + "\n</body></html>\n"
        )


def _inert(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>~|$]|&(?=#?\w+;)|^[#+=-]|#$", r"\\\g<0>", text).replace(
        ". ", "\\. ", text[:1].isdigit()
    )
