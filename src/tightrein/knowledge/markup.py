"""The blocks of plain text, CSV, Markdown and HTML."""

import csv
import io
import re
from html.parser import HTMLParser

from .blocks import Block, table

_UNSEEN = ("script", "style", "template", "svg", "nav")
_BREAKS = "address|article|aside|blockquote|body|caption|details|div|dl|figure|footer|form|h[1-6r]|header|main|ol|p|pre"


def plain(text: str) -> list[Block]:
    return [Block(paragraph.strip()) for paragraph in re.split(r"\n\s*\n", text)]


def commas(text: str) -> list[Block]:
    return [table(csv.reader(io.StringIO(text)))]


def tabs(text: str) -> list[Block]:
    return [table(line.split("\t") for line in text.split("\n"))]


def markdown(text: str) -> list[Block]:
    from markdown_it import MarkdownIt

    # Front matter would be taken for a heading, by the dashes under it.
    front = re.match(r"---\n(\w+:.*\n(?:.+\n)*?)---\n", text)
    blocks, text = ([Block(front[1].strip())], text[front.end() :]) if front else ([], text)
    tokens = MarkdownIt("commonmark").enable("table").disable("inline").parse(text)
    lines, done = text.split("\n"), 0
    for position, token in enumerate(tokens):
        if token.level == 0 and token.map:
            start, end = token.map
            blocks.append(Block("\n".join(lines[done:start]).strip()))  # link definitions make no token
            if token.type == "heading_open":
                blocks.append(Block(tokens[position + 1].content, int(token.tag[1])))
            else:
                block = "\n".join(lines[start:end]).strip()
                bare = token.type == "table_open" and not block.startswith("|")  # by which a chunk is known as a table
                blocks.append(Block("| " * bare + block))
            done = end
    return [*blocks, Block("\n".join(lines[done:]).strip())]


def html(text: str) -> list[Block]:
    page = _Page()
    page.feed(text)
    page.close()
    page.end_block()
    return page.blocks


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self._text: list[str] = []
        self._rows: list[list[str]] = []
        self._open = dict.fromkeys((*_UNSEEN, "pre", "table"), 0)
        self._level = 0

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._boundary(tag)
        if tag in self._open:
            self._open[tag] += 1
        elif re.fullmatch("h[1-6]|title", tag) and not (self._unseen() or self._open["table"]):
            self._level = 1 if tag == "title" else int(tag[1])
        elif tag in ("br", "li", "dt", "dd"):
            self._text.append("\n- " if tag == "li" and not self._unseen() else "\n")
        elif tag in ("tr", "td", "th") and self._open["table"]:
            self._end_cell()
            self._rows += [[]] * (tag == "tr" or not self._rows)
            self._rows[-1] += [""] * (tag != "tr")

    def handle_endtag(self, tag: str) -> None:
        self._boundary(tag)
        if self._open.get(tag):
            self._open[tag] -= 1

    def handle_data(self, data: str) -> None:
        if not self._unseen():
            self._text.append(data if self._open["pre"] else re.sub(r"\s+", " ", data))

    def end_block(self) -> None:
        self._end_cell()
        self.blocks += [table(self._rows), Block(re.sub("(?<! ) +\n", "\n", "".join(self._text)).strip(), self._level)]
        self._text, self._rows, self._level = [], [], 0

    def _end_cell(self) -> None:
        if self._rows and self._rows[-1]:
            self._rows[-1][-1] += "".join(self._text)
            self._text = []

    def _boundary(self, tag: str) -> None:
        if not self._unseen() and re.fullmatch(f"{_BREAKS}|section|table|title|ul", tag):
            if self._rows and tag != "table":
                self._text.append(" ")
            else:
                self.end_block()

    def _unseen(self) -> bool:
        return any(self._open[tag] for tag in _UNSEEN)
