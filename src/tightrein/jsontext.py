"""JSON both ways: any Python value as text for a model, and a model's damaged JSON as a value."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

_QUOTED = r"""
    "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
  | [“”＂](?:[^\\]|\\.)*?[“”＂](?=\s*(?:[:：}｝\]］]|[,，]\s*[-\d“”＂"{｛\[［}｝\]］]))
"""
_TOKEN = re.compile(
    rf"\s*(?://[^\n]*|/\*.*?\*/|(?P<text>{_QUOTED})|(?P<word>[\w.+$-]+)|(?P<mark>\S))", re.VERBOSE | re.DOTALL
)
_MARKS = str.maketrans("：，｛｝［］", ":,{}[]")
_LITERALS = {"True": "true", "False": "false", "None": "null"}
_FENCE = re.compile(r"```[a-zA-Z]*+(.*)```", re.DOTALL)


def _simplify(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, Mapping) or hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return _plain(value if isinstance(value, str) else str(value))


_plain = str.__str__  # str() would give an enum's name, or leave a subclass as it is


def to_text(value: Any, label: Callable[[object], str | None] = lambda _: None) -> str:
    """A string as it is, and anything else as compact JSON: bytes in base64, NaN as null, Decimal as a string.

    `label` can name an object that JSON has no form for.
    """
    if not isinstance(value, str):
        try:
            return msgspec.json.encode(value, enc_hook=lambda each: label(each) or _simplify(each)).decode()
        except (TypeError, ValueError, RecursionError):
            value = repr(value)  # a cycle, a tuple as a key: JSON has no form for it
    return _plain(value) if value.isascii() else value.encode(errors="replace").decode()


def read(text: str) -> Any:
    """Decodes a model's JSON, mending only damage that has one reading. Raises ValueError on the rest.

    An unclosed string or bracket is never mended: the end of the text may be missing.
    """
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            fenced = _FENCE.fullmatch(text.strip())
            return msgspec.json.decode(_mend(fenced[1] if fenced else text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _mend(text: str) -> str:
    tokens: list[str] = []
    for match in _TOKEN.finditer(text.strip()):
        if quoted := match["text"]:
            if quoted[0] not in "\"'" and not _paired(quoted[1:-1]):
                raise ValueError(f"it is unclear where the string at character {match.start('text')} ends")
            tokens.append(_requote(quoted[1:-1]))
        elif word := match["word"]:
            tokens.append(_LITERALS.get(word, word))
        elif match["mark"]:
            mark = match["mark"].translate(_MARKS)
            if mark not in ":,{}[]":
                raise ValueError(f"unexpected or unclosed {mark} at character {match.end()}")
            if mark in "}]" and tokens[-1:] == [","]:
                tokens.pop()
            if mark == ":" and tokens and tokens[-1].isidentifier():
                tokens[-1] = f'"{tokens[-1]}"'
            tokens.append(mark)
    return " ".join(tokens)


def _paired(inner: str) -> bool:
    """Whether the quotes inside a full-width string are its own, and not the ends of strings that it swallowed."""
    return not "".join(re.findall("[“”＂]", inner)).replace("“”", "")


def _requote(inner: str) -> str:
    plain = re.sub(r'\\.|"', lambda m: {'"': '\\"', "\\'": "'"}.get(m[0], m[0]), inner, flags=re.DOTALL)
    return json.dumps(json.loads(f'"{plain}"', strict=False))
