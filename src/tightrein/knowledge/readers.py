"""Reading one file, or saying why it cannot be read."""

import importlib.util
import io
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from ..errors import ConfigError
from ..masking import describe
from .blocks import Block
from .markup import commas, html, markdown, plain, tabs

_TEXTS = {
    **dict.fromkeys(["", ".txt", ".text", ".rst", ".log", ".json", ".jsonl"], plain),
    **dict.fromkeys([".md", ".markdown", ".mdx"], markdown),
    **dict.fromkeys([".html", ".htm", ".xhtml"], html),
    ".csv": commas,
    ".tsv": tabs,
}
_SURE = 0.025  # Chinese text with a stray byte scores less, and would be read as gibberish
_STAMP = 50  # bytes of text that a scanned page may still have: its number, or the scanner's mark
_DRAWN = 2_000  # bytes of drawing that make a page with no text more than blank: its letters may be outlines


class Reading(NamedTuple):
    blocks: list[Block]
    text: str
    gap: str = ""  # what was left out, in words that follow the file's name


def load(path: Path) -> bytes:
    """The file's bytes. What this raises may pass with no change to the file."""
    try:
        facts = path.stat()
        if stat.S_ISDIR(facts.st_mode):
            os.listdir(path)  # a folder gets here when it could not be listed, and this says why
        if not stat.S_ISREG(facts.st_mode):
            raise ConfigError("is not a regular file.")
        check(path, facts.st_size)
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from None


def check(path: Path, size: int) -> None:
    kind = path.suffix.lower()
    if kind not in (*_TEXTS, ".pdf", ".docx"):
        raise ConfigError(f"is of a kind that is not read ({kind}). Save it as text, Markdown, HTML, PDF or .docx.")
    if size > (megabytes := 20 if kind in _TEXTS else 100) << 20:
        raise ConfigError(f"is over {megabytes} MB. Split it.")
    if kind == ".pdf" and not importlib.util.find_spec("pypdf"):
        raise ConfigError('needs the extra "documents": pip install ".[documents]" in the checkout.')


def read(path: Path, data: bytes) -> Reading:
    kind, text, gap = path.suffix.lower(), "", ""
    try:
        if kind == ".pdf":
            blocks, gap = _pdf(data)
        elif kind == ".docx":
            from .word import word

            blocks = word(data)
        else:
            text = decode(data)
            blocks = _TEXTS[kind](text)
    except ConfigError:
        raise
    except Exception as error:  # parsers raise anything at all on a damaged file
        raise ConfigError(f"is damaged, or is not what its name says ({describe(error):.200}).") from None
    if not (blocks := [block for block in blocks if block.text]):
        raise ConfigError("holds no text. If it holds pictures of text, run OCR on it.")
    if _TEXTS.get(kind) in (None, html):
        text = "\n\n".join(f"{'#' * block.level} {block.text}".lstrip() for block in blocks)
    return Reading(blocks, text, gap)


def decode(data: bytes) -> str:
    import chardet

    guess = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, no_match_encoding=None)
    if not guess["encoding"] or guess["confidence"] < _SURE:
        raise ConfigError("is not text in any one encoding. Save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(data), guess["encoding"]).read()


def _pdf(data: bytes) -> tuple[list[Block], str]:
    import pypdf

    pdf = pypdf.PdfReader(io.BytesIO(data))
    if pdf.is_encrypted and not pdf.decrypt(""):  # one that only restricts printing opens with no password
        raise ConfigError("is encrypted. Save a copy with no password.")
    blocks, scanned, size = [], [], 0
    for number, page in enumerate(pdf.pages, 1):
        text = page.extract_text().encode(errors="replace")
        if (size := size + len(text)) > 20 << 20:
            raise ConfigError("holds over 20 MB of text. Split it.")
        drawn = not text.strip() and (content := page.get_contents()) is not None and len(content.get_data()) > _DRAWN
        if drawn or (len(text.strip()) < _STAMP and len(page.images)):
            scanned.append(number)
        # Chinese lines wrap in the middle of a word.
        joined = re.sub(r"(?<=[\u4e00-\u9fff])\n(?=[\u4e00-\u9fff])", "", text.decode())
        blocks += [block._replace(page=number) for block in plain(joined)]
    if scanned and all(block.page in scanned for block in blocks if block.text):
        raise ConfigError("is scanned: its pages are pictures with no text. Run OCR on it.")
    pages = ", ".join(map(str, scanned))
    return blocks, pages and f"has scanned pages, whose pictures were not read: {pages}. Run OCR on it."
