"""`Rules`: keywords and patterns that answer or dispatch with no model call."""

import re
import string
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..errors import ConfigError
from ..jsontext import to_text
from .model import Model
from .providers import PROVIDERS
from .routing import Choice, Route, Routed, Situation, choose, routed

When: TypeAlias = str | re.Pattern[str] | tuple[str | re.Pattern[str], ...]

_NARROW = {ord(each) + 0xFEE0: each for each in string.ascii_letters + string.digits}
# A letter or digit of a script that puts spaces around its words: not Thai, Lao, Burmese, Khmer or CJK.
_LETTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff]"


class Ruled(NamedTuple):
    """A text to answer with, or a tool to call with the pattern's named groups."""

    then: str | Callable[..., Any]
    pattern: re.Pattern[str]
    groups: dict[str, str]


class Rules:
    """Looks at the input before any model does. The first rule that matches wins.

        Rules(
            {
                ("opening hours", "营业时间"): "We are open from 9 to 6.",
                re.compile(r"track (?P<parcel_id>P\\d+)"): track,
                "contract": Model("deepseek:deepseek-v4-pro"),
            },
            otherwise="deepseek:deepseek-flash",
        )

    A key is a keyword, a compiled pattern or a tuple of them. Its value is the answer, a tool whose result is the
    answer, or a model or route to use.
    """

    def __init__(self, rules: Mapping[When, object], *, otherwise: Routed) -> None:
        if not isinstance(rules, Mapping):
            raise ConfigError('Rules(...) takes a dict, such as {"opening hours": "From 9 to 6."}.')
        self._otherwise = routed(otherwise)
        self._rules = [
            (_pattern(each), _checked(then))
            for when, then in rules.items()
            for each in (when if isinstance(when, tuple) and when else (when,))
        ]
        self.members = (self._otherwise, *(then for _, then in self._rules if isinstance(then, Model | Route)))
        self.calls: list[tuple[re.Pattern[str], Any]] = [(when, then) for when, then in self._rules if callable(then)]
        self.name = f"Rules({self._otherwise.name})"

    def __repr__(self) -> str:
        return f"Rules({[(when.pattern, when.flags, _label(then)) for when, then in self._rules]})"

    def choose(self, now: Situation) -> Choice:
        if id(self) not in now.matched:
            # The first form keeps the user's own punctuation, for a group that takes free text.
            narrow, plain = now.input.translate(_NARROW), unicodedata.normalize("NFKC", now.input)
            found = ((when.search(narrow) or when.search(plain), then) for when, then in self._rules)
            now.matched[id(self)] = next((each for each in found if each[0]), (None, None))
        (match, then), usual = now.matched[id(self)], choose(self._otherwise, now)
        if not match:
            return usual
        reason = f"the input has {match[0]!r:.80}"
        if isinstance(then, Model | Route):
            return choose(then, now).by("rule", reason, usual)
        if not now.first:
            return usual
        groups = {name: value for name, value in match.groupdict().items() if value is not None}
        return Choice(usual.model, ruled=Ruled(then, match.re, groups), reason=reason).by("rule", reason, usual)


def _label(then: object) -> object:
    return then if isinstance(then, str) else getattr(then, "name", None) or getattr(then, "__name__", "")


def _pattern(when: object) -> re.Pattern[str]:
    if isinstance(when, re.Pattern) and isinstance(when.pattern, str):
        return when
    if not (isinstance(when, str) and when.strip()):
        raise ConfigError(f"A rule's key is a keyword, a compiled pattern or a tuple of them, not {when!r:.80}.")
    # "hi" must not match "shipping", but must match in "你好hi", since Chinese has no spaces.
    word = unicodedata.normalize("NFKC", when).strip()
    start = f"(?<!{_LETTER})" * bool(re.match(_LETTER, word))
    end = f"(?!{_LETTER})" * bool(re.match(_LETTER, word[-1]))
    return re.compile(start + r"\s+".join(map(re.escape, word.split())) + end, re.IGNORECASE)


def _checked(then: object) -> object:
    if isinstance(then, Model | Route) or callable(then):
        return then
    if hasattr(then, "arun"):
        raise ConfigError("A rule's value is an answer, a tool, a model or a route, not an agent.")
    text = "" if then is None else to_text(then)
    if not text.strip():
        raise ConfigError("A rule's answer is empty.")
    if re.fullmatch(r"[\w-]+:\S+", text) and text.partition(":")[0] in PROVIDERS:
        raise ConfigError(f'A rule would answer with the text "{text}". To use that model, write Model("{text}").')
    return text
