"""Masks personal data in an exported run.

A first pass finds the values. A second replaces each wherever it stands, so also where nothing beside it gives it
away, where it is escaped, and where a cut has left only a part of it.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from ..errors import ConfigError
from ..jsontext import to_text
from ..masking import credentials, in_environment, names_a_credential

_NUMBERS = {
    "ID": r"[1-9]\d{5}[ -]?(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d[ -]?\d{3}[\dXx]",
    "CARD": r"[2-6]\d{3}(?:(?:[ -]\d{4}){3}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{5}|\d{10,15})",
    "PHONE": r"(?:(?:\+|00)?86[ -]?)?1[3-9]\d(?:[ -]?\d{4}[ -]?|\.\d{4}\.)\d{4}"
    r"|(?:\+|00(?=\d{1,3}[ -]))[1-9](?:[ .()-]{0,2}\d){7,14}"
    r"|(?:0\d{2,3}[ -]|\(0\d{2,3}\) ?)\d{3,4}[ -]?\d{4}|(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}",
}
_SHAPES = re.compile(
    r"(?P<EMAIL>[\w.%+-]{1,64}@[a-z\d-]{1,63}(?:\.[a-z\d-]{1,63}){0,8}\.[a-z]{2,24})"
    # After "1." stand a fraction's digits, or a mobile number in a numbered list.
    r"|(?<!\d)(?:(?<!\d\.)|(?<!0\.)(?=1[3-9]\d{9}(?!\d)))(?:"
    + "|".join(f"(?P<{kind}>{shape})" for kind, shape in _NUMBERS.items())
    + r")(?!\d)",
    re.ASCII | re.IGNORECASE,
)
# The format's own fields, which hold no user's words. Inside a call's arguments these names mean nothing.
_OWN = {"kind", "step", "status", "effect", "outcome", "verdict", "ends", "nonce", "identity", "cost", "opening"}
_OWN |= {"repeat_of", "key_of", "run", "limit", "role", "measure", "origin", "without", "api", "provider"}
# Pictures, a provider's opaque copy of a reply, and checksums of a request and of earlier steps as they really were.
_LEFT_OUT = {"images", "native", "extra", "digest", "after"}
_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_NARROW |= dict.fromkeys([0xA0, 0x2009, 0x202F, 0x3000], 0x20) | dict.fromkeys([*range(0x2010, 0x2016), 0x2212], 0x2D)
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|([nrt])|([\"/]))|%(40)")
# It lists the names and numbers of an old text one by one, so a value with spaces in it is there in parts.
_STUB = re.compile(r"\[hidden, handle [\w/.]+:[^]\n]*\]")
_BEFORE_CUT = re.compile(r"…|\n\[\.\.\. cut| \[hidden, |\): |\n- |\Z(?<=.{99})", re.DOTALL)
_AFTER_CUT = re.compile(r"\.\.\.\]\n")
_LONGEST_PART = 100


class Masker:
    """Equal values get the same placeholder, such as EMAIL_1. `counts` has how many there were of each kind."""

    def __init__(self, words: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self._tags: dict[str, str] = {}  # by the value, however it is written
        self._found: dict[str, tuple[str, bool]] = {}  # by spelling: the tag, and whether it must be a whole word
        self._parts, self._starts, self._ends = dict[str, str](), dict[str, str](), dict[str, str]()
        self._secrets = in_environment()
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise ConfigError(f"--hide-pattern {error.pattern!r} is not a regular expression: {error}.") from None
        for word in words:
            self.name("HIDDEN", word.strip())

    def name(self, kind: str, value: str, *, word: bool = True) -> str:
        if not (spelling := _lower(value.translate(_NARROW))):
            return ""
        key = re.sub(r"^(?:00)?86(?=\d{11}$)", "", re.sub(r"[^\dx]", "", spelling)) if kind in _NUMBERS else spelling
        if key not in self._tags:
            self.counts[kind] += 1
            self._tags[key] = f"{kind}_{self.counts[kind]}"
        if len(spelling) > 2 or kind == "HIDDEN" or not spelling.isascii():  # or a scope "a" would take every "a"
            self._found.setdefault(spelling, (self._tags[key], word))
        return self._tags[key]

    def mask(self, body: dict[str, Any]) -> Any:
        self._walk(body, self._learn)
        for value, (tag, _) in self._found.items():
            self._parts |= dict.fromkeys(re.findall(r"[\w.@-]+", value), tag)
            for size in range(4 if value.isascii() else 2, min(len(value), _LONGEST_PART)):
                self._starts[value[:size]] = self._ends[value[-size:]] = tag
        return self._walk(body, self._replace) | {"images": {}}

    def _walk(self, value: Any, change: Callable[[str], str], key: str = "") -> Any:
        """Through the format's own structure."""
        if key in _OWN or not value or isinstance(value, int | float):
            return value
        if key in ("by", "scope"):
            return self.name("PERSON" if key == "by" else "SCOPE", value)
        if key == "openings":
            return {name: to_text(self._walk(msgspec.json.decode(text), change)) for name, text in value.items()}
        if key in ("arguments", "parameters", "output") or isinstance(value, str):
            return self._data(value, change)
        if not isinstance(value, dict):
            return [self._walk(item, change) for item in value]
        return {name: self._walk(item, change, name) for name, item in value.items() if name not in _LEFT_OUT}

    def _data(self, value: Any, change: Callable[[str], str], key: str = "") -> Any:
        """Through what users, models and tools wrote. JSON stays JSON, also inside a string."""
        if isinstance(value, dict):
            return {change(name): self._data(item, change, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._data(item, change, key) for item in value]
        if value is None or isinstance(value, bool):
            return value
        if names_a_credential(key):
            return self.name("SECRET", str(value))
        if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                new = self._data(old := msgspec.json.decode(value), change)
                return value if new == old else msgspec.json.encode(new).decode()
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        return value if (new := change(text)) == text else new

    def _learn(self, text: str) -> str:
        plain = _plain(_STUB.sub("", text))[0]
        for match in _SHAPES.finditer(plain):
            if match.lastgroup != "CARD" or not match[0].isdigit() or _passes_luhn(match[0]):
                self.name(match.lastgroup or "", match[0], word=False)
        for secret in [*credentials(plain), *(each for each in self._secrets if each in plain)]:
            self.name("SECRET", secret, word=len(secret) < 8)
        for match in (
            match for pattern in self._patterns for each in {text, plain} for match in pattern.finditer(each)
        ):
            self.name("HIDDEN", match[0], word=False)
        return text

    def _replace(self, text: str) -> str:
        text = _STUB.sub(self._stub, text)
        found = set(self._places(text.translate(_NARROW)))
        if _ESCAPE.search(text):
            plain, origins = _plain(text)
            found |= {(origins[start], origins[end], tag) for start, end, tag in self._places(plain)}
        pieces, done = [], 0
        for start, end, tag in sorted(found, key=lambda place: (place[0], -place[1], place[2])):
            pieces += [text[done:start], tag] if start >= done else []
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _places(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Where a value stands, or its start before a cut, or its end after one."""
        text = _lower(text)
        for value, (tag, word) in self._found.items():
            start = -1
            while (start := text.find(value, start + 1)) >= 0:
                if not (word and (_joined(text, start) or _joined(text, start + len(value)))):
                    yield start, start + len(value), tag
        for cut in (match.start() for match in _BEFORE_CUT.finditer(text)):
            starts = (n for n in range(max(cut - _LONGEST_PART, 0), cut) if text[n:cut] in self._starts)
            yield from ((n, cut, self._starts[text[n:cut]]) for n in starts if not _joined(text, n))
        for cut in (match.end() for match in _AFTER_CUT.finditer(text)):
            ends = range(cut, min(cut + _LONGEST_PART, len(text)) + 1)
            yield from ((cut, n, self._ends[text[cut:n]]) for n in ends if text[cut:n] in self._ends)

    def _stub(self, stub: re.Match[str]) -> str:
        return re.sub(r"(?<= )[\w.@-]{3,}(?=[ \]])", lambda name: self._parts.get(name[0].lower(), name[0]), stub[0])


def _plain(text: str) -> tuple[str, list[int]]:
    """The text without escapes and full-width forms, and where each of its characters came from."""
    pieces, origins, done = [], list[int](), 0
    for match in _ESCAPE.finditer(text):
        letter = chr(int(code, 16)) if (code := match[1] or match[4]) else match[3] or "\n"
        pieces += [text[done : match.start()], letter]
        origins += range(done, match.start() + 1)
        done = match.end()
    return "".join([*pieces, text[done:]]).translate(_NARROW), [*origins, *range(done, len(text) + 1)]


def _lower(text: str) -> str:
    return text.replace("İ", "i").lower()  # the one letter that would grow longer


def _joined(text: str, at: int) -> bool:
    return at > 0 and len(pair := text[at - 1 : at + 1]) == 2 and pair.isascii() and pair.isalnum()


def _passes_luhn(digits: str) -> bool:
    return sum(sum(divmod(int(digit) * (1 + n % 2), 10)) for n, digit in enumerate(reversed(digits))) % 10 == 0
