"""Corroboration: a figure stands only if two independent sources state it."""

import contextlib
import functools
import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from ..errors import ConfigError
from ..knowledge.terms import terms
from .copies import overlap, runs, words
from .figures import Figure, figures, missing, plain, reading

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList

_AROUND = 30  # words or characters on one side of the sentence that states the figure
_COPIED = 0.4  # lower than a digest's, since here a copy that is missed does the harm
_ON_TOPIC = 0.4  # the share of a statement's terms that this sentence must have


class Corroboration(NamedTuple):
    """`text` is the statement, marked unless it is verified. `sources` holds one address for each independent one."""

    text: str
    verified: bool
    sources: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.verified


class _Source(NamedTuple):
    address: str
    site: str
    whole: set[int]
    passages: list[set[int]]  # compared apart, since a page's furniture may outweigh its article

    def depends_on(self, other: "_Source") -> bool:
        pairs = [(self, other), (other, self)]
        return self.site == other.site or any(overlap(b.whole, part, _COPIED) for a, b in pairs for part in a.passages)


def corroborate(statement: str, sources: Mapping[str, str], *, about: Iterable[str] = ()) -> Corroboration:
    """Marks a statement "unverified", or 待核实, unless two independent sources state its figures.

    Args:
        sources: The text at each address or path.
        about: Phrases of which the source's sentence must hold one, in place of the statement's own words.
    """
    if not reading(statement).figures:
        raise ConfigError(f"{statement!r:.80} has no figure to corroborate.")
    topics = [set(terms(phrase)) for phrase in ([about] if isinstance(about, str) else about)]
    groups: list[list[_Source]] = []
    for address, text in sources.items():
        if passages := _passages(statement, text, topics):
            whole = runs(words(text))
            new = _Source(address, _site(address), whole, [whole, *passages])
            # A copy of one of a site's pages is that site's word, whatever else the site has written.
            linked = [group for group in groups if any(map(new.depends_on, group))]
            groups = [group for group in groups if group not in linked]
            groups.append([*(source for group in linked for source in group), new])
    mark = "" if len(groups) > 1 else "（待核实）" if _is_chinese(statement) else " (unverified)"
    addresses = {group[0].address for group in groups}
    return Corroboration(statement + mark, not mark, tuple(each for each in sources if each in addresses))


def _is_chinese(text: str) -> bool:
    return len(re.findall("[\u4e00-\u9fff]", text)) >= max(len(re.findall("[A-Za-z]+", text)), 1)


def _passages(statement: str, text: str, topics: list[set[str]]) -> list[set[int]]:
    """Each sentence that states it, once with what comes before and once with what follows."""
    wanted, own = [*reading(statement).figures.values()], _subject(statement)
    sentences, stated = _sentences(text)
    found = []
    for place, sentence in enumerate(sentences):
        if missing(wanted, stated[place]):
            continue
        has = set(terms(sentence))
        if any(topic and topic <= has for topic in topics) if topics else len(own & has) >= _ON_TOPIC * len(own):
            before = words(" ".join(sentences[max(place - _AROUND, 0) : place]))[-_AROUND:]
            after = words(" ".join(sentences[place + 1 : place + 1 + _AROUND]))[:_AROUND]
            said = words(sentence)
            found += [runs(side) for side in (before + said, said + after) if len(side) >= _AROUND]
            found.append(set())  # it is stated, however little stands around it
    return found[:30]


@functools.lru_cache(64)  # a report checks many statements against the same pages
def _sentences(text: str) -> tuple[list[str], list[list[Figure]]]:
    # A line that begins in lower case goes on with the one before it.
    sentences = re.split(r'(?<=[。!?])|(?<=[^A-Z]\.)\s+(?![a-z])|\n(?![a-z])|"\}?, ?\{?"', plain(text))
    return sentences, [*map(figures, sentences)]


def _subject(statement: str) -> set[str]:
    statement = plain(statement)
    for figure in reading(statement).figures.values():
        statement = statement.replace(figure.written, " ", 1)
    return set(terms(statement))


def _site(address: str) -> str:
    """The registered domain or the IP address. All that is local, or has no host, is one site: ""."""
    from yarl import URL

    try:
        parts = urlsplit(address.strip().replace("\\", "/"))
        host = unquote(parts.hostname or "") if parts.scheme != "file" else ""
        with contextlib.suppress(ValueError):
            ip = ipaddress.ip_address(host.rstrip("."))
            ip = getattr(ip, "ipv4_mapped", None) or ip
            return str(ip) if ip.is_global else ""
        host = (URL.build(host=host).raw_host or "").rstrip(".")
    except ValueError:
        return ""
    return (_suffixes().privatesuffix(host) or host) if "." in host and not host.endswith(".localhost") else ""


@functools.cache
def _suffixes() -> "PublicSuffixList":
    from publicsuffixlist import PublicSuffixList  # reads the list in its own package

    return PublicSuffixList()
