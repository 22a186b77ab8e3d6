"""RSS, Atom and JSON feeds, read into one plain form."""

import asyncio
import codecs
import contextlib
import hashlib
import io
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin, urlsplit
from xml.etree import ElementTree
from xml.sax import SAXException

from ..errors import ConfigError, ToolError
from . import web

LARGEST = 10_000_000  # bytes
_LONGEST_TITLE, _LONGEST_SUMMARY, _LONGEST_LINK = 300, 1_000, 1_000
_ACCEPT = "application/rss+xml, application/atom+xml, application/feed+json, application/xml, */*;q=0.5"
_HIDDEN = re.compile(r"<(script|style)\b.*?(</\1\s*>|\Z)|<!--.*?(-->|\Z)", re.DOTALL | re.IGNORECASE)
_INLINE = re.compile(r"</?(a|b|i|u|em|strong|span|code|sub|sup)\b[^<>]*>", re.IGNORECASE)


class FeedError(ToolError):
    """A feed cannot be read. The message names the cause."""


@dataclass(frozen=True)
class Item:
    """Its texts are plain, on one line. `link` is http(s) or empty, and `id` is unique only within its feed."""

    id: str
    title: str
    link: str
    summary: str
    date: datetime | None


@dataclass(frozen=True)
class Feed:
    title: str
    items: list[Item]
    problems: list[str]  # what was left out, and why


async def read(source: str | Path, *, timeout: float = 20) -> Feed:
    """The feed at an http(s) address, or in a file given as a `Path`. The address may be private: it is the user's."""
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return await asyncio.to_thread(parse, file.read(LARGEST + 1))
        except OSError as error:
            raise FeedError(f"The file cannot be read: {error.strerror}.") from None
    try:
        page = await web.fetch(source, private=True, limit=LARGEST, timeout=timeout, headers={"Accept": _ACCEPT})
    except (ToolError, OSError) as error:
        raise FeedError(str(error)) from None
    return await asyncio.to_thread(parse, page.data, page.url, charset=page.charset)


def parse(data: bytes, base_url: str = "", *, charset: str | None = None) -> Feed:
    """Raises `FeedError` if it is no feed. An item that cannot be read is left out, and named in `.problems`."""
    if len(data) > LARGEST:
        raise FeedError(f"It is over {LARGEST:,} bytes.")
    if not data.strip():
        raise FeedError("It is empty.")
    is_json = data[:1_000].lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16 + b"\0 \t\r\n")[:1] == b"{"
    title, entries, problems = _json(data) if is_json else _xml(data, charset)
    # The feed's own address may hold a password or a token, which no link should inherit.
    base_url = re.sub(r"(?<=//)[^/]*@|[?#].*", "", base_url)
    items = []
    for number, (id, name, link, summary, date) in enumerate(entries, 1):
        name, summary, address = _line(name, _LONGEST_TITLE), _line(summary, _LONGEST_SUMMARY), _link(link, base_url)
        if not (name or summary or address):
            problems.append(f"Item {number} has no title, text or link.")
            continue
        id = _line(id, _LONGEST_LINK) or address or hashlib.sha256(f"{name}\n{summary}".encode()).hexdigest()
        items.append(Item(id, name, address, summary, date if date and date.year > 1970 else None))  # or a placeholder
    return Feed(_line(title, _LONGEST_TITLE), items, problems)


def opml(data: bytes) -> list[tuple[str, str]]:
    """The address and name of each feed in a feed reader's export."""
    try:
        root = ElementTree.fromstring(_feedparser().encodings.convert_to_utf8({}, data, {}))
    except ElementTree.ParseError as error:
        raise FeedError(f"It is not valid XML: {error}.") from None
    outlines = [{key.lower(): value for key, value in each.items()} for each in root.iter()]
    if not (found := [each for each in outlines if each.get("xmlurl")]):
        raise FeedError("It lists no feed: no outline has an xmlUrl.")
    return [(each["xmlurl"].strip(), _line(each.get("title") or each.get("text"), 60)) for each in found]


def _feedparser() -> Any:
    try:
        import feedparser
    except ImportError:
        raise ConfigError('Feeds need the extra "digest": pip install ".[digest]" in the checkout.') from None
    return feedparser


def _xml(data: bytes, charset: str | None) -> tuple[str, list[tuple[Any, ...]], list[str]]:
    feedparser = _feedparser()
    # A server's charset is too often its default, so the document's own declaration outranks it.
    told = {"content-type": f"text/xml; charset={charset}"} if charset and b"encoding=" not in data[:200] else {}
    try:  # in a stream, because it would take bare bytes for a file's name
        found = feedparser.parse(
            io.BytesIO(data), response_headers=told, resolve_relative_uris=False, sanitize_html=False
        )
    except Exception as error:  # its lenient parser has no error of its own
        raise FeedError(f"Its XML cannot be read ({type(error).__name__}).") from None
    if not (found.get("version") or found.entries):
        kind = "a web page, not" if b"<html" in data[:2_000].lower() else "not"
        raise FeedError(f"It is {kind} an RSS, Atom or JSON feed.")
    entries, problems = list[tuple[Any, ...]](), []
    for entry in found.entries:
        date = _date(entry, "published") or _date(entry, "updated")
        links = [each.get("href") for each in entry.get("links", []) if each.get("rel") == "alternate"]
        # feedparser takes any id for a link, though only an absolute one can be.
        links += [each for each in [entry.get("link")] if _link(each, "")]
        links += [each.get("href") for each in entry.get("enclosures", [])]
        body = _text(entry.get("summary_detail")) or _text(next(iter(entry.get("content", [])), None))
        link = next(filter(None, links), "")
        entries.append((entry.get("id"), _text(entry.get("title_detail")), link, body or entry.get("summary"), date))
    if isinstance(found.get("bozo_exception"), SAXException) and not re.search(rb"</(\w+:)?(rss|feed|RDF)\s*>", data):
        entries, problems = entries[:-1], ["It is cut short, so its last item is left out."]
    return _text(found.feed.get("title_detail")), entries, problems


def _date(entry: dict[str, Any], key: str) -> datetime | None:
    written, parts = dict.get(entry, key, ""), dict.get(entry, f"{key}_parsed")
    if re.match(r"(?!\d{4}-\d\d?-\d|\d{8}(?!\d))\d{4}", written):  # feedparser would take 2026/6/14 for 1 January
        day = re.match(r"(\d{4}) ?[年/.] ?(\d\d?) ?[月/.] ?(\d\d?)", written)
        parts = day and [*map(int, day.groups())]
    with contextlib.suppress(TypeError, ValueError):
        return datetime(*(parts or ())[:6]).replace(tzinfo=UTC)
    return None


def _json(data: bytes) -> tuple[str, list[tuple[Any, ...]], list[str]]:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FeedError(f"Its JSON cannot be read: {error}.") from None
    if not isinstance(found.get("items"), list):
        raise FeedError("It is JSON, but has no list of items as a JSON Feed does.")
    entries = list[tuple[Any, ...]]()
    for given in found["items"]:
        entry, date = given if isinstance(given, dict) else {}, None
        when = str(entry.get("date_published") or entry.get("date_modified"))
        with contextlib.suppress(ValueError, OverflowError):
            date = datetime.fromisoformat(when) if when[:4].isdigit() else parsedate_to_datetime(when)
            date = date.replace(tzinfo=date.tzinfo or UTC).astimezone(UTC)
        body = entry.get("summary") or entry.get("content_text") or _plain(str(entry.get("content_html") or ""))
        entries.append((entry.get("id"), entry.get("title"), entry.get("url") or entry.get("external_url"), body, date))
    return found.get("title"), entries, []


def _text(detail: Any) -> str:
    value = str((detail or {}).get("value", ""))
    return _plain(value) if value and "html" in detail.get("type", "html") else value


def _plain(html: str) -> str:
    # A character's number can be so long that `unescape` would raise.
    return unescape(re.sub(r"</?[A-Za-z][^<>]*>|&#\d{9,};?", " ", _INLINE.sub("", _HIDDEN.sub(" ", html))))


def _line(given: object, most: int) -> str:
    text = str(given) if isinstance(given, str | int | float) else ""
    text = " ".join(re.sub("[\0-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]", " ", text).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _link(given: object, base_url: str) -> str:
    with contextlib.suppress(ValueError):
        if isinstance(given, str) and given.strip():
            link = quote(urljoin(base_url, given.strip()), safe="!#$%&'()*+,/:;=?@[]")
            parts = urlsplit(link)
            if parts.scheme in ("http", "https") and parts.hostname and len(link) <= _LONGEST_LINK:
                host = re.sub("[^@]*$", lambda found: found[0].lower(), parts.netloc)
                return parts._replace(netloc=host, path=parts.path or "/").geturl()
    return ""
