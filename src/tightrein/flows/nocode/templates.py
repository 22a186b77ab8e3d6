"""Text with `{name}` placeholders and `${NAME}` variables. It is split once, so no value is ever read as either."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, quote_plus

from ...errors import ConfigError
from ...jsontext import to_text
from ..graph_edges import nearest

_NAME = r"[^\W\d]\w*(?:\.\w+)*"
_MARK = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(\$?)\{{({_NAME})\}}")
_SHORTEST_SECRET = 8  # a shorter value, such as a region, would be found all over a result

Look = Callable[[str], Any]


@dataclass(frozen=True)
class Template:
    parts: tuple[str, ...] = field(repr=False)  # text, a name, text, and so on

    def text(self, look: Look, write: Callable[[Any], str] | None = None) -> str:
        return "".join((write or written)(look(part)) if n % 2 else part for n, part in enumerate(self.parts))

    def value(self, look: Look) -> Any:
        """A placeholder that stands alone keeps its type."""
        return look(self.parts[1]) if self.parts[::2] == ("", "") else self.text(look)


@dataclass
class Reader:
    """Makes templates. `names` are the placeholders that there are. Variables are read only if it has `secrets`."""

    names: Iterable[str] = ()
    secrets: set[str] | None = None
    at: Callable[[Any, Any], contextlib.AbstractContextManager[None]] = lambda *_: contextlib.nullcontext()
    check: Callable[[str], object] = str
    used: set[str] = field(default_factory=set)

    def read(self, holder: Any, key: Any) -> Any:
        """`holder[key]`, with each text in it made a template."""
        with self.at(holder, key):
            value = holder[key]
            if isinstance(value, dict):
                return {inner: self.read(value, inner) for inner in value}
            if isinstance(value, list):
                return [self.read(value, position) for position in range(len(value))]
            return self.template(value) if isinstance(value, str) else value

    def template(self, text: str) -> Template:
        parts, end, names = [""], 0, list(self.names)
        for mark in _MARK.finditer(text):
            parts[-1] += text[end : mark.start()]
            (literal, dollar, name), end = mark.groups(), mark.end()
            if literal:
                parts[-1] += literal
            elif name.partition(".")[0] in names:
                self.check(name)
                self.used.add(name)
                parts[-1] += dollar  # as in "Pay ${amount}?"
                parts += [name, ""]
            elif dollar:
                parts[-1] += self._variable(name)
            else:
                hint = nearest(name, names) if names else "Nothing is filled in here."
                raise ConfigError(f"There is no {mark[0]}. {hint} For the braces themselves, write {{{mark[0]}}}.")
        parts[-1] += text[end:]
        return Template(tuple(parts))

    def _variable(self, name: str) -> str:
        if self.secrets is None:
            raise ConfigError(
                f"${{{name}}} here could be shown to a model or recorded. Use variables in an HTTP tool's request, "
                "an MCP server's env, url and headers, and a model's api_key and base_url."
            )
        if not (value := os.environ.get(name, "").strip()):
            raise ConfigError(f"The environment variable {name} is not set. Set it first: export {name}=...")
        if not value.isprintable():
            raise ConfigError(f"The environment variable {name} holds a line break or the like. Copy it again.")
        self.secrets.add(value)
        return value


def filled(value: Any, look: Look | None = None) -> Any:
    """The opposite of `Reader.read`. A key whose placeholder has no value is left out."""
    if isinstance(value, dict):
        pairs = ((key, each, filled(each, look)) for key, each in value.items())
        return {key: result for key, each, result in pairs if result is not None or each is None}
    if isinstance(value, list):
        return [filled(each, look) for each in value]
    return value.value(look or str) if isinstance(value, Template) else value


def written(value: Any) -> str:
    return "" if value is None else to_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def hidden(text: str, secrets: Iterable[str]) -> str:
    """Without the secrets that a server may have sent back, as they are or escaped."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            escaped = json.dumps(secret)[1:-1]
            encoded = quote(secret, safe=""), quote(secret), quote_plus(secret), quote_plus(secret, "/?:@!$'()*,")
            for form in (secret, escaped, escaped.replace("/", r"\/"), *encoded):
                text = text.replace(form, "***")
    return text
