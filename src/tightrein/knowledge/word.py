"""The blocks of a Word file: its paragraphs, headings, tables and notes."""

import io
import re
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring

from ..errors import ConfigError
from .blocks import Block, table

_LARGEST_PART = 50 << 20
_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_UNSEEN = ("pPr", "del", "moveFrom", "Fallback")  # settings, tracked deletions, and a text box's second copy


def word(data: bytes) -> list[Block]:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ConfigError("is encrypted, or in Word's old format. Save it as .docx with no password.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        bodies = _parts(archive, "document2?")
        if not bodies:
            raise ConfigError("is not a Word document. Save it as .docx.")
        styles = [style for part in _parts(archive, "styles") for style in part.iterfind("{*}style")]
        levels = {_attribute(style, "styleId"): _level(style) for style in styles}
        return [block for part in bodies + _parts(archive, "footnotes|endnotes") for block in _blocks(part, levels)]


def _parts(archive: zipfile.ZipFile, names: str) -> list[Element]:
    parts = []
    for name in dict.fromkeys(archive.namelist()):
        if re.fullmatch(rf"word/({names})\.xml", name):
            entry = archive.getinfo(name)
            if entry.file_size > _LARGEST_PART or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ConfigError("unpacks to over 50 MB of text, or is not packed as Word packs it. Split it.")
            with archive.open(entry) as part:
                parts.append(fromstring(part.read(entry.file_size)))  # no further, even if that size is a lie
    return parts


def _blocks(parent: Element, levels: dict[str, int]) -> Iterator[Block]:
    for child in parent:
        if _tag(child) == "p":
            level = _level(child) or levels.get(_attribute(child.find("{*}pPr/{*}pStyle"), "val"), 0)
            yield Block(_text(child).strip(), level)
        elif _tag(child) == "tbl":
            yield table(map(_text, _within(row, "tc")) for row in _within(child, "tr"))
        elif _tag(child) not in _UNSEEN:
            yield from _blocks(child, levels)


def _within(parent: Element, tag: str) -> list[Element]:
    """Rows or cells, also those wrapped in a content control, but not those of a nested table."""
    return [found for child in parent for found in ([child] if _tag(child) == tag else _within(child, tag))]


def _text(element: Element) -> str:
    if (tag := _tag(element)) in _UNSEEN:
        return ""
    return (element.text or "") if tag == "t" else _MARKS.get(tag) or "".join(map(_text, element)) + "\n" * (tag == "p")


def _level(element: Element) -> int:
    # Style ids differ with Word's language. Their names and outline levels do not.
    if named := re.fullmatch(r"(?i)heading ([1-9])", _attribute(element.find("{*}name"), "val")):
        return int(named[1])
    return (int(_attribute(element.find("{*}pPr/{*}outlineLvl"), "val") or 9) + 1) % 10  # 9 is body text


def _attribute(element: Element | None, name: str) -> str:
    return "" if element is None else next((value for key, value in element.items() if key.endswith("}" + name)), "")


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]
