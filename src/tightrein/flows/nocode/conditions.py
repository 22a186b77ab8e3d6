"""Comparisons of one value, for approvals and edges."""

import operator
import re
import unicodedata
from decimal import Decimal
from typing import Any

from ...errors import ConfigError
from ..graph_edges import nearest
from .source import Source
from .templates import written

_ORDER: dict[str, Any] = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def comparisons(condition: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in condition.items() if key in (*_ORDER, "is", "is_not")}


def check(source: Source, condition: dict[str, Any], schema: dict[str, Any]) -> None:
    """Refuses a comparison that could never hold for a value of this schema: as an approval, it would never ask."""
    kind, choices = schema.get("type"), [written(each) for each in schema.get("enum", ())]
    with source.at(condition, "when"):
        if not comparisons(condition):
            raise ConfigError(f"Say what {condition['when']} is compared with: is, is_not, {', '.join(_ORDER)}.")
        if kind in ("array", "object"):
            raise ConfigError(f"{condition['when']} holds several values. Compare a single one.")
        least = max((condition[key] for key in ("above", "at_least") if key in condition), default=None)
        most = min((condition[key] for key in ("below", "at_most") if key in condition), default=None)
        if least is not None and most is not None and least >= most and not holds(condition, least):
            raise ConfigError("No number meets all of these. For either one, list them as two conditions.")
    for key, wanted in comparisons(condition).items():
        with source.at(condition, key):
            for each in _listed(wanted):
                if kind == "boolean" and (key in _ORDER or _folded(each) not in _TRUTHS):
                    raise ConfigError(f"{condition['when']} is true or false. Write is: true, or is: false.")
                if kind in ("number", "integer") and _number(each) is None:
                    raise ConfigError(f"{condition['when']} is a number, and {each!r:.80} is not. Write digits.")
                if choices and key not in _ORDER and each not in choices:
                    raise ConfigError(f"{condition['when']} is never {each!r:.80}. {nearest(each, choices)}")


def holds(condition: dict[str, Any], value: Any, *, wary: bool = False) -> bool | None:
    """None if it cannot be told. Text matches in any case or width, but a `wary` is_not lets off only the same text."""
    verdicts = [_compare(key, wanted, value, wary) for key, wanted in comparisons(condition).items()]
    return None if None in verdicts else all(verdicts)


def _compare(key: str, wanted: Any, value: Any, wary: bool) -> bool | None:
    if value is None or isinstance(value, list | dict):
        return None
    if key in _ORDER:
        return None if (number := _number(value)) is None else bool(_ORDER[key](number, _number(wanted)))
    if isinstance(value, str):
        read = str if wary and key == "is_not" else _folded
        found = read(value) in map(read, _listed(wanted))
    elif isinstance(value, bool):
        found = value in (_TRUTHS.get(_folded(each)) for each in _listed(wanted))
    else:
        found = _number(value) in map(_number, _listed(wanted))
    return found == (key == "is")


def _number(value: Any) -> Decimal | None:
    text = str(value).strip()
    return Decimal(text) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?(e[+-][0-9]{1,3})?", text) else None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
