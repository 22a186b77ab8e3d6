"""A YAML file as plain values that fit the schema, and the line that each came from.

Only YAML's syntax is used. The schema says what a value is, so `no`, `010` and `12:30` are never guessed at.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from ...errors import ConfigError
from ...jsontext import to_text
from ...masking import mask
from ..graph_edges import nearest
from .schema import SCHEMA, Schema

_MOST_BYTES, _MOST_VALUES, _MOST_CHARACTERS, _MOST_DEPTH = 256 << 10, 10_000, 1_000_000, 30
_TOO_DEEP = f"This is nested over {_MOST_DEPTH} deep, or an alias is inside its own anchor. Flatten it."
_NULL = ("", "~", "null", "Null", "NULL")
_WHOLE = r"-?(0|[1-9][0-9]{0,30})"
_WORDS = {
    "string": "text",
    "integer": "a whole number, in digits with no leading zero",
    "number": "a number such as 8 or 0.5, with no leading zero",
    "boolean": "true or false",
    "array": "a list, such as [a, b]",
    "object": "indented lines of key: value",
}
# What a line that YAML misread may have been meant as.
_SLIPS = {
    r"^ *\t": "It is indented with a tab. Use spaces.",
    r"^[ -]*(\w+:)? *[\u3000\xa0]": "It has a full-width or no-break space. Type plain spaces.",
    r"(^[ -]*|[{,] *)\w+ *：": 'It has a full-width colon. Type a plain ":" and a space.',
    r"^([^\[]*[{,])? *\w+:[^\s/]": "Put a space after the colon.",
}
_SYNTAX = {
    r"\t": "It has a tab. Use spaces.",
    r'"[^"]*\\': "Put text that has a backslash in single quotes.",
    r"^[ -]*\w+: +([{\[*&%@`]|[^\"'].*:( |$))": "Close any bracket, or if this is text, put it in quotes.",
    r"^```": "Remove the lines of backticks around the text.",
    r"^---": "A file holds one document. Remove this line.",
}


class Source:
    def __init__(self, path: Path, schema: Schema = SCHEMA, content: bytes | yaml.Node | None = None) -> None:
        """`content` is a file of data that the caller has read. It may be far longer than a definition."""
        self.path, room = path, 1 if content is None else 50
        self._most_values, self._most_characters = values, characters = _MOST_VALUES * room, _MOST_CHARACTERS * room
        self._too_much = f"The file holds over {values:,} values or {characters:,} characters, with aliases. Split it."
        self.secrets: set[str] = set()
        self._lines: dict[tuple[int, object], int] = {}  # by the container's id, and the key or position in it
        self._text, self._values, self._characters = "", 0, 0
        node = content if isinstance(content, yaml.Node) else self._parse(content or self._load())
        self.root: Any = self._read(node, schema, "The file", 0)

    @contextlib.contextmanager
    def at(self, holder: object, key: object = None) -> Iterator[None]:
        """Gives a `ConfigError` the line of `holder[key]`, unless a nearer block has given it one."""
        try:
            yield
        except ConfigError as error:
            if str(error).startswith(f"{self.path}, line "):
                raise
            # The classes underneath name the option that is wrong, as in "timeout=0".
            named = re.findall(r"(\w+)=", str(error)) if key is None else []
            lines = (self._lines.get((id(holder), each)) for each in (*named, key, None))
            raise self._error(next(filter(None, lines), 1), str(error)) from None

    def known(self, holder: Any, key: object, names: Collection[str], kind: str) -> str:
        """`holder[key]`, which must be one of the names."""
        with self.at(holder, key):
            if (name := str(holder[key])) not in names:
                raise ConfigError(f"There is no {kind} {name!r:.80}. {nearest(name, names)}")
            return name

    def beside(self, name: str) -> Path:
        """Short where it can be, since a document's path is shown to the model."""
        path = self.path.parent.absolute() / os.path.expanduser(name)
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path

    def _load(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}. Check its name.") from None
        if len(data) > _MOST_BYTES:
            raise ConfigError(f"{self.path} is over {_MOST_BYTES >> 10} KB. Move long texts into knowledge.")
        return data

    def _parse(self, data: bytes) -> yaml.Node:
        try:
            parser = yaml.BaseLoader(data)
            self._text, depth = parser.buffer, 0
            # Events first: composing recurses, and forgets which tags were written.
            for count, event in enumerate(iter(parser.get_event, None)):
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
                if getattr(event, "tag", None):
                    raise self._wrong(
                        event, "A file is data, and takes no !tags. Put text that starts with ! in quotes."
                    )
                if depth > _MOST_DEPTH or count > 3 * self._most_values:
                    raise self._wrong(event, _TOO_DEEP if depth > _MOST_DEPTH else self._too_much)
            node: yaml.Node | None = yaml.compose(data, yaml.BaseLoader)
        except yaml.reader.ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            why = "This is in another encoding, such as GBK, or has a control character. Save the file as UTF-8."
            raise self._error(line, why) from None
        except yaml.MarkedYAMLError as error:
            lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
            slip = self._slip([*lines, lines[0] - 1], _SLIPS) or self._slip(lines, _SYNTAX)
            begun = lines[-1] if "flow" in str(error.context) or "scalar" in str(error.context) else lines[0]
            line, fix = slip or (begun, "Check its indentation against the lines above, and its quotes and brackets.")
            raise self._error(line, f"This is not YAML ({error.problem}). {fix}") from None
        except ConfigError:
            raise
        except (ValueError, OverflowError):  # an escape for a character that there is not
            raise self._error(parser.line + 1, "Put text that has a backslash in single quotes.") from None
        if node is None:
            raise self._error(1, "The file is empty. Begin it with agents:")
        return node

    def _read(self, node: yaml.Node, schema: Schema, name: str, depth: int) -> Any:
        self._values += 1
        self._characters += len(node.value)
        if depth > _MOST_DEPTH or self._values > self._most_values or self._characters > self._most_characters:
            raise self._wrong(node, _TOO_DEEP if depth > _MOST_DEPTH else self._too_much)
        schema = SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        options = schema.get("anyOf", [schema])
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, options, name)
        kind = "array" if isinstance(node, yaml.SequenceNode) else "object"
        if re.fullmatch(r"\{[\w.]+\}", written := self._text[node.start_mark.index : node.end_mark.index]):
            raise self._wrong(node, f'Put a placeholder in quotes: "{written}".')
        if not (fitting := [option for option in options if option.get("type", kind) == kind]):
            raise self._misfit(node, options, name)
        if kind == "object":
            return self._mapping(node, fitting, name, depth + 1)
        least, most = fitting[0].get("minItems", 0), fitting[0].get("maxItems")
        items: list[Any] = []
        for position, item in enumerate(node.value):
            if getattr(node, "flow_style", 0) and _is_plain(item) and re.search("[，、“”]", item.value):
                raise self._wrong(item, 'Part the items with a plain ",". Put one that has ，、 or “” in plain quotes.')
            self._lines[id(items), position] = item.start_mark.line + 1
            items.append(self._read(item, fitting[0].get("items", {}), f"An item of {name}", depth + 1))
        if not least <= len(items) <= (most or len(items)):
            raise self._wrong(node, f"{name} must list {most or f'at least {least}'}, not {len(items)}.")
        return items

    def _mapping(self, node: yaml.Node, options: list[Schema], name: str, depth: int) -> dict[str, Any]:
        pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._wrong(key, "A key must be a word. If this is text, put it in quotes.")
            if key.value == "<<":
                raise self._wrong(key, "The merge key << is not supported. Write the keys out, or alias a whole value.")
            if key.value in pairs:
                first = pairs[key.value][0].start_mark.line + 1
                raise self._wrong(key, f"{key.value!r:.80} is already on line {first}. Remove or rename one.")
            self._characters += len(key.value)
            pairs[to_text(key.value)] = key, value
        meant = [each for each in options if len(options) == 1 or each["required"][0] in pairs][:1]
        known = {key: inner for each in meant or options for key, inner in each.get("properties", {}).items()}
        schema, values = (meant or options)[0], dict[str, Any]()
        for word, (key, value) in pairs.items():
            if known and word not in known:
                split = getattr(node, "flow_style", False) and value.value == ""
                fix = "Between braces, put text that has a comma in quotes." if split else nearest(word, known)
                raise self._wrong(key, f"{name} takes no key {word!r:.80}. {fix}", slipped=True)
            if not re.search(schema.get("propertyNames", {}).get("pattern", ""), word):
                why = f"{word!r:.80} cannot be a name. Use up to 64 English letters, digits and _, a letter first."
                raise self._wrong(key, why, slipped=True)
        if not meant:
            raise self._wrong(node, f"{name} needs one of: {', '.join(each['required'][0] for each in options)}.")
        if missing := [word for word in schema.get("required", ()) if word not in pairs]:
            raise self._wrong(node, f"{name} needs {missing[0]}: too. {known[missing[0]]['description']}")
        if len(pairs) < schema.get("minProperties", 0):
            raise self._wrong(node, f"{name} is empty. Fill it in.")
        self._lines[id(values), None] = node.start_mark.line + 1
        for word, (key, value) in pairs.items():
            self._lines[id(values), word] = key.start_mark.line + 1
            values[word] = self._read(value, known.get(word) or schema.get("additionalProperties") or {}, word, depth)
        return values

    def _scalar(self, node: yaml.ScalarNode, options: list[Schema], name: str) -> Any:
        text, plain, anything = to_text(node.value), _is_plain(node), _kinds(options[0]) == []
        after = self._text[node.end_mark.index : node.end_mark.index + 3]
        if plain and re.match(r" #[^\s#]" if " " in text else r" #\d", after):  # as in "Ask about order #5"
            raise self._wrong(node, "A # begins a comment. Put the text in quotes, or a space after the #.")
        if plain and text in _NULL:
            if anything and text:
                return None
            if options[0].get("required") == []:
                return self._mapping(yaml.MappingNode("", [], node.start_mark, node.end_mark), options, name, 0)
            raise self._wrong(node, f"{name} has no value. Give it one, or remove it.", slipped=True)
        if anything:
            options = [{"type": ["boolean", "number", "string"] if plain else "string"}]
        truths = {"true": True, "false": False} | ({} if anything else {"yes": True, "no": False})
        for option in options:
            for kind in _kinds(option):
                if kind == "string" and (word := _choice(text, option)) is not None:
                    return word
                if kind == "boolean" and text.lower() in truths:
                    return truths[text.lower()]
                if kind in ("integer", "number") and re.fullmatch(_WHOLE, text):
                    return int(text)
                if kind == "number" and re.fullmatch(_WHOLE + r"\.[0-9]+", text):
                    return float(text)
        raise self._misfit(node, options, name)

    def _misfit(self, node: yaml.Node, options: list[Schema], name: str) -> ConfigError:
        wanted = dict.fromkeys(word for each in options for word in each.get("enum") or [_WORDS[_kinds(each)[0]]])
        found = {"sequence": "a list", "mapping": "key: value"}.get(getattr(node, "id", "")) or f"{node.value!r:.60}"
        return self._wrong(node, f"{name} cannot be {found}. Write {' or '.join(wanted)}.", slipped=True)

    def _wrong(self, where: Any, message: str, slipped: bool = False) -> ConfigError:
        line = where.start_mark.line + 1
        slip = self._slip([line], _SLIPS) if slipped else None
        return self._error(line, f"{message} {slip[1]}" if slip else message)

    def _slip(self, numbers: list[int], slips: dict[str, str]) -> tuple[int, str] | None:
        lines = dict(enumerate(self._text.lstrip("\ufeff").splitlines(), 1))
        found = ((n, fix) for shape, fix in slips.items() for n in numbers if re.search(shape, lines.get(n, "")[:500]))
        return next(found, None)

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {line}: {mask(message[:2_000], self.secrets)}")


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style


def _choice(text: str, schema: Schema) -> str | None:
    return next((word for word in schema.get("enum", [text]) if word.lower() == text.lower()), None)


def _kinds(schema: Schema) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)
