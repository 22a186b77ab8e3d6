"""One cell of a table as text, a date or a number. A `ValueError` has words that follow the value."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from typing import Literal, TypeAlias

Order: TypeAlias = Literal["dmy", "mdy", "ymd"]

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TIME = r"(?:(?<=\d)[t, ]+|(?<=日) *)(?:[上下]午 ?)?\d\d?[:时].*"
_AROUND = _TIME + r"|\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?:星期|周).|(?<=\d)(?:st|nd|rd|th)"
_NUMBERS = {
    ".": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:,\d\d\d?)*,\d{3})(?:\.\d*)?(?<=[\d.])(?:e[-+]?\d\d?)?"),
    ",": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?(?<=\d)(?:e[-+]?\d\d?)?"),
}


def as_text(cell: object) -> str:
    if isinstance(cell, str):
        return (cell[2:-1] if cell[:2] == '="' else cell).strip().strip("\u200b\ufeff\x1a")  # ="007" keeps its zeros
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def as_date(cell: object, order: Order | None = None) -> date | None:
    """The day as it is written, whatever time or zone follows."""
    if not (text := re.sub(_AROUND, "", _plain(cell))):
        return None
    if re.fullmatch(r"[2-7]\d{4}([.,]\d+)?", text):  # Excel's count of days
        return date(1899, 12, 30) + timedelta(int(text[:5]))
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)(t?\d{6}z?)?$", r"\1-\2-\3", text)
    parts, days = re.findall(rf"\d+|(?:{_MONTH})[a-z]*|[^-/.,() 年月日号]", text), set()
    for way in ["ymd"] if "年" in text or re.match(r"\d{4}", text) else [order] if order else ["dmy", "mdy", "ymd"]:
        with suppress(ValueError):
            year, month, day = (dict(zip(way, parts, strict=True))[letter] for letter in "ymd")
            number = int(month) if month.isdigit() else _MONTH.split("|").index(month[:3]) + 1
            if len(year) in (2, 4) and len(day) < 3 and not (way == "ymd" and len(year) == 2 and month.isalpha()):
                days.add(date(int(year) + 2000 * (len(year) == 2), number, int(day)))
    if len(days) > 1:
        raise ValueError(f"could be {' or '.join(map(str, sorted(days)))}. Give dates: dmy, mdy or ymd in the config.")
    if not days:
        raise ValueError(f"is not a date{f' in the order {order}' if order else ''}. Write it like 2026-01-31.")
    return days.pop()


def as_number(cell: object, mark: str | None = ".") -> Decimal | None:
    """`mark` is the decimal mark, where it is known."""
    if not as_text(cell):
        return None
    values = _readings(cell)
    if not isinstance(cell, str) or mark not in values:
        mark = None
    if not values:
        raise ValueError("is not a number. Write it like 1234.5.")
    if not mark and len(set(values.values())) > 1:
        raise ValueError(f"""could be {values["."]} or {values[","]}. Give decimal: "." or "," in the config.""")
    return values[mark or next(iter(values))]


def decimal_mark(cells: Iterable[object], separator: str) -> str | None:
    """The mark that the numbers themselves prove. Semicolons are a sign of decimal commas, but no proof."""
    proven = {next(iter(values)) for cell in cells if isinstance(cell, str) and len(values := _readings(cell)) == 1}
    return proven.pop() if len(proven) == 1 else None if proven or separator == ";" else "."


def _readings(cell: object) -> dict[str, Decimal]:
    text = re.sub(r"[$¥€£元件个]|pcs|usd|cny|rmb|eur|(?<=\d)[ '’](?=\d{3}\b)", "", _plain(cell)).strip()
    text = re.sub(r"^\((.*)\)$|^(.*)-$|^[-−] *(.*)", r"-\1\2\3", text)
    return {
        mark: Decimal(text.replace(",."[mark == ","], "").replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text) and re.match(r"[-+]?[.,]?\d", text) and (mark == "." or isinstance(cell, str))
    }


def _plain(cell: object) -> str:
    return unicodedata.normalize("NFKC", as_text(cell)).lower().lstrip("'")
