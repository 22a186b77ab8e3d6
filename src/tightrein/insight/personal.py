"""Masks personal data in an exported run.

A first pass finds the values. A second replaces each wherever it stands, so also where nothing beside it gives it
away, where it is escaped, and where a cut has left only a part of it.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ..errors import ConfigError
from ..masking import credentials, in_environment, names_a_credential
from ..tools.identity import checksum

_NUMBERS = {
    "ID": r"[1-9]\d{5}[ -]?(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d[ -]?\d{3}[\dXx]",
    "CARD": r"[2-6]\d{3}(?:(?:[ -]\d{4}){3}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{5}|\d{10,15})",
    "PHONE": r"(?:(?:\+|00)?86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}|(?:\+|00(?=\d{1,3}[ -]))[1-9](?:[ .()-]{0,2}\d){7,14}"
    r"|(?:0\d{2,3}[ -]|\(0\d{2,3}\) ?)\d{3,4}[ -]?\d{4}|(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}",
}
_SHAPES = re.compile(
    r"(?P<EMAIL>[\w.%+-]{1,64}@[a-z\d-]{1,63}(?:\.[a-z\d-]{1,63}){0,8}\.[a-z]{2,24})|(?<!\d)(?<!\d\.)(?:"
    + "|".join(f"(?P<{kind}>{shape})" for kind, shape in _NUMBERS.items())
    + r")(?!\d)",
    re.ASCII | re.IGNORECASE,
)
# The format's own fields, which hold no user's words. Inside a call's arguments these names mean nothing.
_OWN = {"kind", "step", "status", "effect", "outcome", "verdict", "ends", "nonce", "identity", "cost", "opening"}
_OWN |= {"repeat_of", "key_of", "run", "limit", "role", "measure", "origin", "without"}
# Pictures, a provider's opaque copy of a reply, and the checksum of a request that is no longer the one that was sent.
_LEFT_OUT = {"images", "native", "extra", "digest"}
_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|([nrt])|(?=[\"/]))|%(40)")
# It lists the names and numbers of an old text one by one, so a value with spaces in it is there in parts.
_STUB = re.compile(r"\[hidden, handle [\w/.]+:[^]\n]*\]")
_CUT = r"(?=…|\n\[\.\.\. Cut| \[hidden, |\): |\n- |\Z(?<=.{99}))"


class Masker:
    """Equal values get the same placeholder, such as EMAIL_1. `counts` has how many there were of each kind."""

    def __init__(self, words: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self._tags: dict[str, str] = {}  # by the value, however it is written
        self._found: dict[str, tuple[str, bool]] = {}  # by spelling: the tag, and whether it must be a whole word
        self._secrets = in_environment()
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise ConfigError(f"--hide-pattern {error.pattern!r} is not a regular expression: {error}.") from None
        for word in words:
            self.name("HIDDEN", word.strip())

    def name(self, kind: str, value: str, *, word: bool = True) -> str:
        if not (spelling := value.translate(_NARROW).lower()):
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
        self._found = dict(sorted(self._found.items(), key=lambda each: -len(each[0])))
        self._parts = {part: tag for each, (tag, _) in self._found.items() for part in re.findall(r"[\w.@-]+", each)}
        return self._walk(body, self._replace) | {"images": {}}

    def _walk(self, value: Any, change: Callable[[str], str], key: str = "") -> Any:
        """Through the format's own structure."""
        if key in _OWN or not value or isinstance(value, int | float):
            return value
        if key in ("by", "scope"):
            return self.name("PERSON" if key == "by" else "SCOPE", value)
        if key in ("stubs", "openings"):
            return {name: self._data(text, change) for name, text in value.items()}
        if key == "arguments" or isinstance(value, str):
            return self._data(value, change)
        if not isinstance(value, dict):
            return [self._walk(item, change) for item in value]
        new = {name: self._walk(item, change, name) for name, item in value.items() if name not in _LEFT_OUT}
        if "identity" in new and new != value:  # or a short number could be found from its hash by trying them all
            new["identity"] = checksum(new["tool"], new["arguments"])
        return new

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
        plain = _plain(_STUB.sub("", text))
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
        seen = f"{_plain(text)} {text}".lower()
        # Only what stands at a cut can be a part. Trying every value on every text would be slow.
        edges = " ".join(
            seen[max(cut.start() - 200, 0) : cut.start() + 300] for cut in re.finditer(f"(?is){_CUT}", seen)
        )
        here = [
            (value, tag, word)
            for value, (tag, word) in self._found.items()
            if value in seen or value[: _least(value)] in edges or value[-_least(value) :] in edges
        ]
        if not here:
            return text
        pattern = "|".join(f"({_forms(value, word)})" for value, _, word in here)
        return re.sub(pattern, lambda match: here[(match.lastindex or 1) - 1][1], text, flags=re.I | re.S)

    def _stub(self, stub: re.Match[str]) -> str:
        return re.sub(r"(?<= )[\w.@-]{3,}(?=[ \]])", lambda name: self._parts.get(name[0].lower(), name[0]), stub[0])


def _plain(text: str) -> str:
    def unescaped(match: re.Match[str]) -> str:
        return chr(int(code, 16)) if (code := match[1] or match[3]) else "\n" * bool(match[2])

    return _ESCAPE.sub(unescaped, text).translate(_NARROW)


def _least(value: str) -> int:
    return 4 if value.isascii() else 2


def _forms(value: str, word: bool) -> str:
    """The value, its start before a cut, or its end after one."""
    letters = [_letter(each) for each in value]
    before = r"(?:(?<![a-z\d])|(?<=\\[nrt])|(?<=\\u....))" * (word and value[0].isascii() and value[0].isalnum())
    after = r"(?![a-z\d])" * (word and value[-1].isascii() and value[-1].isalnum())
    sizes = range(min(len(value) - 1, 200), _least(value) - 1, -1)
    starts, ends = ("|".join(re.escape(value[:n] if start else value[-n:]) for n in sizes) for start in (True, False))
    parts = rf"|{before}(?:{starts}){_CUT}|(?<=\.\.\.\]\n)(?:{ends})" if sizes else ""
    return f"{before}{''.join(letters)}{after}{parts}"


def _letter(letter: str) -> str:
    code = ord(letter)
    wide = f"|{chr(code + 0xFEE0)}" if 0x20 < code < 0x7F else ""
    other = {"@": "|%40", "\n": r"|\\+[nrt]|\r", "/": r"|\\+/", '"': r'|\\+"'}.get(letter, "")
    return rf"(?:{re.escape(letter)}{wide}{other}|\\+u{code:04x})"


def _passes_luhn(digits: str) -> bool:
    return sum(sum(divmod(int(digit) * (1 + n % 2), 10)) for n, digit in enumerate(reversed(digits))) % 10 == 0
