"""Topics from feeds and hot-search lists, each given to one run only."""

import asyncio
import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import date
from itertools import zip_longest

from tightrein import ConfigError, NearCopies, Register, ToolError, document
from tightrein.kit import feeds, web

from .config import Config, Source

AUTO = "auto"
USED = Register("content topics")
_FROM_EACH = 100


@dataclass(frozen=True)
class Topic:
    title: str
    about: str
    folder: str  # of its draft


@dataclass(frozen=True)
class Picked:
    topics: list[Topic]
    problems: list[str]


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def key_of(*texts: str) -> str:
    return hashlib.sha256(json.dumps([*map(plain, texts)]).encode()).hexdigest()[:24]


def found(words: list[str], text: str) -> list[str]:
    """The words that the text has. "tea" is in "teas" and not in "team", and Chinese needs no spaces."""
    text = plain(text)
    ends = r"(?:(?<![a-z])|(?![a-z])){}(?:(?<![a-z])|(?:e?s)?(?![a-z]))"
    return [word for word in words if re.search(ends.format(re.escape(plain(word))), text)]


async def pick(config: Config, given: str, owner: str) -> Picked:
    """Those with most keywords first, and among equals each source's top ones. The same owner gets the same again."""
    if given != AUTO:
        await asyncio.to_thread(USED.claim, {key_of(given): [given, owner]})
        return Picked([_topic(given, "", owner)], [])
    if not config.sources:
        raise ToolError("The config has no sources:. Add one, or give a topic as the input.")
    lists, problems = [], []
    for number, got in enumerate(await asyncio.gather(*map(_read, config.sources), return_exceptions=True), 1):
        if isinstance(got, ToolError):
            problems.append(f"sources[{number}]: {got}")
        elif isinstance(got, BaseException):
            raise got
        else:
            lists.append(got[:_FROM_EACH])
    if not lists:
        raise ToolError(f"No source could be read. {' '.join(problems)}")
    ranked = [each for rank in zip_longest(*lists) for each in rank if each]
    hits = {each: len(found(config.keywords, " ".join(each))) for each in ranked}
    fit = [each for each in hits if (hits[each] or not config.keywords) and not found(config.exclude, " ".join(each))]
    fit.sort(key=lambda each: -hits[each])
    return Picked(await asyncio.to_thread(_claim, fit, config.posts, owner), problems)


def _claim(candidates: list[tuple[str, str]], count: int, owner: str) -> list[Topic]:
    seen, mine = NearCopies(), list[Topic]()
    for title, by in USED.get().values():
        if by != owner:
            seen.add(title)
    for title, about in candidates:
        key = key_of(title)
        if len(mine) < count and seen.add(title) is None and USED.claim({key: [title, owner]})[key][1] == owner:
            mine.append(_topic(title, about, owner))
    return mine


def _topic(title: str, about: str, owner: str) -> Topic:
    return Topic(title, about, f"{date.today()}-{key_of(title, owner)[:8]}")


async def _read(source: Source) -> list[tuple[str, str]]:
    url = source.url.get_secret_value() if source.url else ""
    if not source.titles:
        return [(item.title, item.summary) for item in (await feeds.read(source.file or url)).items if item.title]
    try:
        values = [json.loads(document(source.file) if source.file else (await web.fetch(url, private=True)).data)]
    except ConfigError as error:
        raise ToolError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise ToolError(f"It is not JSON: {error}.") from None
    for name in filter(None, source.titles.split(".")):
        values = [each.get(name) for each in _flat(values) if isinstance(each, dict)]
    if not (titles := [" ".join(each.split())[:300] for each in _flat(values) if isinstance(each, str)]):
        raise ToolError(f"It has no text at titles: {source.titles}.")
    return [(title, "") for title in titles if title]


def _flat(values: list[object]) -> list[object]:
    return [inner for each in values for inner in (each if isinstance(each, list) else [each])]
