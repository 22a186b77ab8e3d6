"""What the graph finds out, and that as text and as one HTML page."""

import base64
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from tightrein import ConfigError

from .history import Counts
from .names import Names
from .standards import Comparison, Limit


@dataclass
class Suggestion:
    defect: str
    likely_cause: str
    action: str


@dataclass
class Report:
    request: str = ""
    language: str = "en"
    today: str = ""
    kind: str = ""
    photo: str = ""
    product: str = ""
    line: str = ""
    month: str = ""
    classes: list[str] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    guesses: list[tuple[str, str]] = field(default_factory=list)
    seen: str = ""
    defect: str = ""
    votes: str = ""
    counts: Counts | None = None
    top: list[tuple[str, int]] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    path: str = ""
    text: str = ""

    def say(self, key: str, *values: object) -> str:
        return str(_words()[key][self.language == "zh"]).format(*values)

    def verdict(self) -> str:
        verdicts = {each.verdict for each in self.comparisons}
        return "nonconforming" if "fails" in verdicts else "conforming" if verdicts == {"meets"} else "undecided"

    def counted(self) -> str:
        """The count, with the filter that gave it."""
        assert self.counts
        names = [self.product or self.say("all_products"), self.line or self.say("all_lines"), self.defect]
        key = "count" if self.counts.total else "doubted" if self.counts.doubts else "zero"
        return self.say(key, " / ".join(filter(None, names)), self.counts.period, f"{self.counts.total:,}")

    def facts(self, names: Names) -> list[str]:
        assert self.counts
        lines = [self.say("class", self.defect, self.votes)] if self.defect else []
        lines += [self.say(self.verdict())] * (self.kind == "defect")
        for each in self.comparisons:
            feature, limit = (each.limit.feature, f" ({span(each.limit)})") if each.limit else ("", "")
            what = f"{names.shown(feature, self.language)} {each.measured}".strip()
            lines.append(f"{what}: {self.say(each.verdict)}{limit}")
        lines += [self.say("seen", self.seen)] * bool(self.seen)
        ranks = [f"{rank}. {name}: {n:,} ({n / self.counts.total:.0%})" for rank, (name, n) in enumerate(self.top, 1)]
        return [*lines, self.counted(), *ranks]


def span(limit: Limit) -> str:
    low, high = limit.min, limit.max
    return f"{f'≤ {high}' if low is None else f'≥ {low}' if high is None else f'{low} – {high}'} {limit.unit}".strip()


@cache
def _words() -> Any:
    return yaml.safe_load(Path(__file__).with_name("words.yaml").read_bytes())


@cache
def template() -> Any:
    try:
        import jinja2
    except ImportError:
        raise ConfigError(
            'This app needs the extra "inspection": pip install ".[inspection]" in the checkout.'
        ) from None
    source = Path(__file__).with_name("report.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def page(report: Report, names: Names, photo: bytes) -> str:
    def shown(name: str) -> str:
        return names.shown(name, report.language)

    picture = base64.b64encode(photo).decode()
    return str(template().render(r=report, say=report.say, shown=shown, key=names.key, span=span, picture=picture))
