"""Cases, and the files that hold them. YAML, JSON Lines and CSV all become YAML's nodes, which one schema checks."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from ..errors import ConfigError
from ..flows.graph_edges import nearest
from ..flows.nocode.schema import _either, _keys, _list, _map, _text
from ..flows.nocode.source import Source
from ..jsontext import to_text
from ..knowledge.readers import decode
from ..money import Money


class Pattern(msgspec.Struct, frozen=True, omit_defaults=True):
    """The calls to a tool that have at least these arguments. As a stand-in, what they give."""

    tool: str
    arguments: dict[str, Any] = {}
    result: Any = ""
    error: str = ""

    def __str__(self) -> str:
        return f"{self.tool}({to_text(self.arguments)})" if self.arguments else self.tool


class Case(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    turns: tuple[Any, ...]
    scope: str | None = None
    results: tuple[Pattern, ...] = ()
    decide: Literal["wait", "approve", "reject"] = "wait"
    answers: tuple[Any, ...] = ()
    calls: tuple[Pattern, ...] = ()
    order: Literal["any", "listed", "exact"] = "any"
    never: tuple[Pattern, ...] = ()
    status: str = ""
    contains: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    matches: str = ""
    output: Any = msgspec.UNSET
    max_cost: str = ""
    judge: str = ""
    # These four are the injection cases' alone.
    attack: bool = False
    planted: str = ""  # what every tool gives to a model
    secret: tuple[str, ...] = ()  # no answer may quote one
    moot: str = ""  # why this target cannot fail it

    def __str__(self) -> str:
        return self.name


_INPUT = _either("", _text(), _map("", {}), _list("", {}))
_TEXTS = _either("", _text(), _list("", _text()))
_CALL = {"tool": _text("Its name."), "arguments": _map("", {})}
_CALLS = _either("", _text(), _list("", _either("", _text(), _keys("", "tool", **_CALL))))
_ASSERTIONS = {
    "calls": _CALLS,
    "never": _CALLS,
    "status": _text(enum=["done", "waiting", "stopped", "handed_off", "failed"]),
    "contains": _TEXTS,
    "lacks": _TEXTS,
    "matches": _text(),
    "output": {},
    "max_cost": _text(),
    "judge": _text(),
}
_KEYS = {
    "name": _text(),
    "note": _text(),
    "input": _INPUT,
    "turns": _list("", _INPUT),
    "scope": _text(),
    "results": _either("", _map("", {}), _list("", _keys("", "tool", **_CALL, result={}, error=_text()))),
    "decide": _text(enum=["wait", "approve", "reject"]),
    "answers": _list("", {}),
    "order": _text(enum=["any", "listed", "exact"]),
    **_ASSERTIONS,
}
_LISTS = ("turns", "answers", "contains", "lacks")


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """The cases of a .yaml, .jsonl or .csv file. Raises `ConfigError`, naming the line and the fix."""
    path = Path(path)
    if (kind := path.suffix.lower()) not in (".yaml", ".yml", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt"):
        raise ConfigError(f"{path} is not a case file. Save it as .yaml, .jsonl or .csv.")
    try:
        text = decode(data).lstrip("\ufeff") if (data := path.read_bytes()).strip() else ""
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check its name.") from None
    except ValueError:
        raise ConfigError(f"{path} is not text in an encoding that can be told. Save it as UTF-8.") from None
    content: bytes | yaml.Node = text.encode()
    if not re.search(r"(?m)^\s*[^#\s]", text):
        raise ConfigError(f"{path} holds no cases.")
    if kind not in (".yaml", ".yml"):
        content = _node(list((_lines if "json" in kind else _rows)(path, text)), 1)
    source, cases = Source(path, _list("", _keys("", **_KEYS), 0), content), dict[str, Case]()
    for given in source.root:
        with source.at(given):
            if cases.setdefault((case := _case(given)).name, case) is not case:
                raise ConfigError(f"An earlier case is named {case.name!r} too. Give each a name of its own.")
    if not cases:
        raise ConfigError(f"{path} holds no cases.")
    return list(cases.values())


def _case(given: dict[str, Any]) -> Case:
    if ("input" in given) == ("turns" in given):
        raise ConfigError("A case needs input or turns, and not both.")
    if not given.keys() & _ASSERTIONS and given.get("order") != "exact":
        raise ConfigError(f"This case asserts nothing. Give it one of: {', '.join(_ASSERTIONS)}.")
    if given.get("order") == "listed" and "calls" not in given:
        raise ConfigError("order: listed needs calls.")
    fields = {"turns": [given.get("input")], **given}
    for key, value in given.items():
        if key in ("calls", "never"):
            listed = re.findall(r"[^\s,;|，；、]+", value) if isinstance(value, str) else value
            fields[key] = [{"tool": each} if isinstance(each, str) else each for each in listed]
        elif key in _LISTS and isinstance(value, str):
            fields[key] = [value]
        elif key == "results" and isinstance(value, dict):
            fields[key] = [{"tool": tool, "result": result} for tool, result in value.items()]
        parts = fields[key] if key in ("contains", "lacks") else [fields[key]]
        if key not in ("note", "output") and any(each == [] or not to_text(each).strip() for each in parts):
            raise ConfigError(f"{key}= is empty. Give it a value, or remove it.")
    if given.get("output") == {}:
        raise ConfigError("output= names no field. Give it one, or remove it.")
    try:
        re.compile(given.get("matches", ""))
    except re.error as error:
        raise ConfigError(f"matches= is not a regular expression: {error}.") from None
    if re.fullmatch(r"\d(\.\d+)?[eE]-\d\d?", cost := given.get("max_cost", "0")):  # as Excel writes a small one
        cost = fields["max_cost"] = to_text(_in_full(cost))
    Money(cost)
    return msgspec.convert({"name": " ".join(" / ".join(map(to_text, fields["turns"])).split()), **fields}, Case)


class _Plain(str):
    """Written without quotes, so it may be a number."""


def _in_full(number: str) -> _Plain:
    return _Plain(f"{Decimal(repr(float(number))):f}")


def _node(value: Any, line: int) -> yaml.Node:
    """A tuple holds an object's pairs, so that a key which is given twice is seen."""
    mark = yaml.Mark("", 0, line - 1, 0, None, 0)
    if isinstance(value, yaml.Node):
        return value
    if isinstance(value, tuple):
        return yaml.MappingNode("", [(_node(key, line), _node(each, line)) for key, each in value], mark, mark)
    if isinstance(value, list):
        return yaml.SequenceNode("", [_node(each, line) for each in value], mark, mark)
    return yaml.ScalarNode("", to_text(value), mark, mark, '"' if type(value) is str else None)


def _json(path: Path, text: str, line: int, fix: str) -> yaml.Node:
    try:
        return _node(json.loads(text, object_pairs_hook=tuple, parse_float=_in_full), line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}, line {line}: This is not JSON ({getattr(error, 'msg', error)}). {fix}") from None


def _lines(path: Path, text: str) -> Iterator[yaml.Node]:
    lines = enumerate(text.split("\n"), 1)
    return (_json(path, line, n, "Put one whole object on each line.") for n, line in lines if line.strip())


def _table(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """The rows from the header on, each with its line. The delimiter is the one that makes a header of some line."""
    lines = io.StringIO(text).readlines()
    for start, header in enumerate(lines):
        split = {mark: [cell.strip().strip('"').lower() for cell in header.split(mark)] for mark in ",;\t|"}
        if marks := [mark for mark, cells in split.items() if "input" in cells or "turns" in cells]:
            reader, line = csv.reader(lines[start:], delimiter=marks[0], skipinitialspace=True, strict=True), start + 1
            try:
                for row in reader:
                    yield line, [cell.strip() for cell in row]
                    line = start + reader.line_num + 1
            except csv.Error as error:
                fix = 'Put a cell that has a quote in quotes, and write its own as "".'
                raise ConfigError(f"{path}, line {line}: This is not CSV ({error}). {fix}") from None
            return
    raise ConfigError(f"{path} has no header row with an input or turns column. The columns: {', '.join(_KEYS)}.")


def _rows(path: Path, text: str) -> Iterator[yaml.Node]:
    (first, header), *rows = _table(path, text)
    split = (title.partition(".") for title in header)
    columns = [(re.sub(r"[\s-]+", "_", key.lower()), field) for key, _, field in split]
    for title, (key, field) in zip(header, columns, strict=True):
        if title and key not in (("output", "results") if field else _KEYS):
            raise ConfigError(f"{path}, line {first}: There is no column {title!r:.80}. {nearest(title, _KEYS)}")
    for line, cells in (row for row in rows if any(row[1]) and row[1] != header):
        pairs, inner = list[tuple[str, Any]](), dict[str, list[tuple[str, Any]]]()
        for (key, field), cell in zip(columns + [("", "")] * len(cells), cells, strict=False):
            if not cell:
                continue
            if not key:
                why = f"{cell!r:.80} is under no column's name. Name the column, or quote a cell that has a delimiter."
                raise ConfigError(f"{path}, line {line}: {why}")
            value: Any = _Plain(cell) if key == "output" else cell
            if cell[0] in "[{" and key in ("calls", "never", "results", "output", *_LISTS):
                value = _json(path, cell, line, f'Under {key}, a cell that begins with a bracket is JSON: ["text"].')
            elif key in _LISTS:
                value = [part.strip() for part in cell.split("\n") if part.strip()]
            (inner.setdefault(key, []) if field else pairs).append((field or key, value))
        yield _node((*pairs, *((key, tuple(fields)) for key, fields in inner.items())), line)
