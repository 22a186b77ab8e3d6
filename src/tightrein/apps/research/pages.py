"""A page or a file as its main text, with its date and the links in that text."""

import functools
import re
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tightrein import ConfigError, ToolError, document
from tightrein.kit import web

_LONGEST, _LINKS = 100_000, 20
_SUFFIXES = {"text/plain": ".txt", "text/markdown": ".md", "text/csv": ".csv"}
_HEADER = r"""(?im)^[^\S\n]*(?:{})[^\S\n]*[:：][^\S\n]*["'<]?([^\n"'<>]+)"""


@dataclass(frozen=True)
class Page:
    address: str
    title: str
    date: str  # as the page gives it, or empty
    text: str
    origin: str = ""  # where a saved file says that it came from
    links: dict[str, str] = field(default_factory=dict)  # the words of each, by its address


def is_web(address: str) -> bool:
    return bool(re.match(r"(?i)https?://\S+\Z", address))


@functools.cache
def extractor() -> Callable[..., Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # urllib3 warns of a SOCKS library that is never used here
            import trafilatura
            from trafilatura.settings import use_config
    except ImportError:
        raise ConfigError('Web pages need the extra "research": pip install ".[research]" in the checkout.') from None
    settings = use_config()
    settings["DEFAULT"]["MIN_EXTRACTED_SIZE"] = "40"  # under this, it takes the whole page with its menus
    return functools.partial(
        trafilatura.bare_extraction,
        config=settings,
        include_comments=False,
        # The extensive search takes a copyright line for a date.
        date_extraction_params={"extensive_search": False, "original_date": True},
    )


def from_web(got: web.Page) -> Page:
    suffix = ".pdf" if got.data.startswith(b"%PDF-") else _SUFFIXES.get(got.content_type)
    if suffix:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, f"page{suffix}")).write_bytes(got.data)
            page = _document(file, got.url)
    elif "html" in got.content_type or got.data.lstrip().startswith(b"<"):
        page = _html(got.data, got.url)
    else:
        raise ToolError(f"{got.url} is {got.content_type}, which is not read.")
    return replace(page, origin="")  # a site cannot pass for another by naming it


def from_file(file: Path, name: str) -> Page:
    page = _html(file.read_bytes(), name) if file.suffix.lower() in (".html", ".htm") else _document(file, name)
    return replace(page, origin=page.origin if is_web(page.origin) else "", links={})


def _html(data: bytes, address: str) -> Page:
    url = address if is_web(address) else None
    # Twice, because links in the text would break up the sentences that are quoted.
    plain, linked = extractor()(data), extractor()(data, url=url, with_metadata=True, include_links=True)
    if not (plain and linked and plain.text):
        raise ToolError(f"{address} has no main text. It may need JavaScript or a login.")
    links = {ref.get("target", ""): "".join(ref.itertext())[:80] for ref in linked.body.iter("ref")}
    cited = [(to, words) for to, words in links.items() if is_web(to) and to.partition("#")[0] != address]
    cited.sort(key=lambda link: link[0].split("/")[2] == urlsplit(address).netloc)  # other sites first
    title = (linked.title or "")[:120]
    return Page(address, title, linked.date or "", _cut(plain.text), linked.url or "", dict(cited[:_LINKS]))


def _document(file: Path, address: str) -> Page:
    try:
        text = document(file)
    except ConfigError as error:
        raise ToolError(str(error).replace(str(file), address)) from None

    def header(names: str) -> str:
        found = re.search(_HEADER.format(names), text[:1000])
        return found[1].strip() if found else ""

    heading, date = re.search(r"(?m)^#+\s(.+)", text[:1000]), header("date|published|日期|发布日期|发布时间")
    title = header("title|标题") or (heading[1].strip() if heading else "")
    dated = date if len(date) <= 40 and re.search(r"\d", date) else ""
    return Page(address, title[:120], dated, _cut(text), header("source|url|来源|链接"))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}\n[The rest was not read.]"
