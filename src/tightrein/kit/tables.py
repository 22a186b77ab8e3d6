"""The wanted columns of a CSV, Excel or SQLite table, as people really save one. Nothing is ever written."""

import csv
import io
import re
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field

from ..errors import ConfigError
from ..knowledge.readers import decode
from .cells import Order, as_date, as_number, as_text, decimal_mark
from .config import Read, Section

_Lines: TypeAlias = Iterator[tuple[int, Sequence[Any]]]

_MEGABYTES, _ROWS, _TITLES = 50, 1_000_000, 30
_TOTAL = re.compile(r"(?i)(grand |sub-?)?totals?\b|sum\b|.*\btotal:?$|.{0,12}([合总小累共]\s*计|汇总)")
_LABEL = re.compile(r"(?i)(?:(grand total|sub-?total|[合总小累]\s*计)|totals?)[:：]?")
_NOTE = re.compile(r"\D.*[\s:：]")


class _Merged(float):
    """A number in the later rows of a merged cell."""


@dataclass(frozen=True)
class Column:
    """A wanted column. Its usual headers are parted by `|`, the likeliest first. Case, width and spaces do not count.

    A cell comes as a `str`, a `datetime.date` or a `Decimal`. An empty one comes as `""` if it is text, else `None`.
    """

    names: str
    kind: Literal["text", "date", "number"] = "text"
    _: KW_ONLY
    optional: bool = False  # the table may lack it
    blank: bool = False  # a cell may be empty
    shared: bool = False  # a merged number holds for each of its rows, as a limit does and an amount does not


class Table(Section):
    """A table, as a config file names it: `Table(path="orders.csv").rows({"id": Column("order id|订单号")})`."""

    path: Read
    sheet: str | list[str] = ""  # or a database's table; by default the only one that has the columns
    columns: dict[str, str] = Field(default={})  # the header of a column that has none of its usual ones
    dates: Order | None = None  # how to read 01/02/2026
    decimal: Literal[".", ","] | None = None  # how to read 1.234

    def rows(self, wanted: Mapping[str, Column]) -> list[dict[str, Any]]:
        """Each row, by the keys of `wanted`. Raises `ConfigError`, naming the line, the value and the fix."""
        if unknown := [key for key in self.columns if key not in wanted]:
            raise ConfigError(f"columns: has {unknown[0]!r}, which is none of {', '.join(wanted)}.")
        try:
            with ExitStack() as opened:
                chosen = self._choose(_sheets(self.path, opened), wanted)
                return [row for found in chosen for row in self._read(wanted, *found)]
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}.") from None
        except sqlite3.Error as error:
            raise ConfigError(f"{self.path} cannot be read: {error}.") from None
        except ConfigError as error:
            raise ConfigError(f"{self.path} {error}") from None

    def _choose(self, sheets: Iterable[tuple[str, str, _Lines]], wanted: Mapping[str, Column]) -> list[Any]:
        asked = [*filter(None, [self.sheet])] if isinstance(self.sheet, str) else self.sheet
        headers = {key: [self.columns[key]] if key in self.columns else wanted[key].names.split("|") for key in wanted}
        needed = [key for key, column in wanted.items() if key in self.columns or not column.optional]
        found: dict[str, Any] = {}
        names, nearest = [], (len(needed) + 1, 0, "is empty.")
        for name, separator, lines in sheets:
            names.append(name)
            if name in found or (name and asked and name not in asked):
                continue
            for _, cells in islice(lines, _TITLES):
                places = _places(header := [as_text(cell) for cell in cells], headers)
                if not (lacks := [key for key in needed if key not in places]):
                    found[name] = (name, separator, lines, header, places)
                    break
                if seen := [*filter(None, header)]:
                    why = (
                        f"has no column for {lacks[0]} ({', '.join(headers[lacks[0]])}) among {', '.join(seen):.300}. "
                        f"Rename it, or give its header in the config, as columns: {{{lacks[0]}: HEADER}}."
                    ) + " If there is none, add an empty one." * wanted[lacks[0]].blank
                    nearest = min(nearest, (len(lacks), -len(seen), why), key=lambda each: each[:2])
        if absent := [name for name in asked if name not in names and any(names)]:
            raise ConfigError(f"has no sheet or table {absent[0]!r}. It has {', '.join(names)}.")
        if not found or (any(names) and len(found) < len(set(asked))):
            raise ConfigError(nearest[2])
        if len(found) > 1 and not asked:  # they may be months, or one may be a copy of another
            raise ConfigError(f"has the columns in {', '.join(found)}. Give sheet: one of them, or a list of them.")
        return [*found.values()]

    def _read(
        self,
        wanted: Mapping[str, Column],
        sheet: str,
        separator: str,
        lines: _Lines,
        header: list[str],
        places: dict[str, int],
    ) -> Iterator[dict[str, Any]]:
        def at(number: int) -> str:
            return f"in {sheet}, row {number}" if sheet else f"at line {number}"

        kept: list[tuple[int, bool, list[Any]]] = []
        for number, cells in lines:
            filled = [text for cell in cells if (text := as_text(cell))]
            if not filled or filled == [*filter(None, header)]:
                continue
            if len(filled) == 1 < len(places) and _NOTE.match(filled[0]):
                continue
            if any(map(as_text, cells[len(header) :])):
                raise ConfigError(f"{at(number)}: has more cells than the header. Quote a value with {separator!r}.")
            if len(kept) == _ROWS:
                raise ConfigError(f"has over {_ROWS:,} rows. Move the old ones out.")
            picked = [cells[place] if (place := places.get(key, len(cells))) < len(cells) else "" for key in wanted]
            label = next(filter(None, map(_LABEL.fullmatch, [filled[0], *map(as_text, picked)])), None)
            # A firm may be called Total, but its row is as full as any other.
            if label and (label[1] or sum(bool(as_text(cell)) for cell in picked) < len(places)):
                continue
            kept.append((number, bool(_TOTAL.match(filled[0])), picked))
        numeric = [place for place, column in enumerate(wanted.values()) if column.kind == "number"]
        mark = self.decimal or decimal_mark({row[place] for *_, row in kept for place in numeric}, separator)
        readers: Any = {"date": partial(as_date, order=self.dates), "number": partial(as_number, mark=mark)}
        read = cache(lambda kind, cell: readers.get(kind, as_text)(cell))  # most cells repeat an earlier one
        for number, total, cells in kept:
            row: dict[str, Any] = {}
            try:
                for (key, column), cell in zip(wanted.items(), cells, strict=True):
                    if isinstance(cell, _Merged) and column.kind == "number" and not column.shared:
                        cell = ""
                    if (value := read(column.kind, cell)) in ("", None) and key in places and not column.blank:
                        raise ValueError("is empty. Fill it in, or delete the row.")
                    row[key] = value
            except ValueError as error:
                if total:  # such as "Total for May", where a date should be
                    continue
                shown = f" {as_text(cell)!r:.80}" if as_text(cell) else ""
                raise ConfigError(f"{at(number)}: {header[places[key]]}{shown} {error}") from None
            yield row


def folded(name: str) -> str:
    """A name without its case, width, spaces and punctuation, by which two spellings are compared."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _places(header: list[str], headers: Mapping[str, list[str]]) -> dict[str, int]:
    spellings = [[folded(cell) for cell in header], [folded(re.sub(r"[(（\[].*", "", cell)) for cell in header]]
    places = {}
    for key, names in headers.items():
        for cells, name in ((cells, folded(name)) for name in names for cells in spellings):
            if name and name in cells:
                if cells.count(name) > 1 and any(cell not in ("", name) for cell in cells):
                    raise ConfigError(f"has two columns like {header[cells.index(name)]!r}. Rename one.")
                places[key] = cells.index(name)
                break
    return places


def _sheets(path: Path, opened: ExitStack) -> Iterator[tuple[str, str, _Lines]]:
    """Each way to read the file, with its name and separator. Its first bytes tell its kind, since names mislead."""
    with path.open("rb") as file:
        start = file.read(16)
    if start == b"SQLite format 3\0":
        database = opened.enter_context(closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)))
        for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')").fetchall():
            yield name, "", _selected(database, name)
    elif path.stat().st_size > _MEGABYTES << 20:
        raise ConfigError(f"is over {_MEGABYTES} MB. Move the old rows out, or keep it in SQLite.")
    elif start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        yield from _workbook(path)
    elif start:
        text = decode(path.read_bytes())
        told = re.match(r'"?sep=(.)', text)
        for separator in told[1] if told else sorted(",;\t|", key=text[:5000].count, reverse=True):
            if separator in text or separator == ",":
                yield "", separator, _separated(text, separator)


def _selected(database: sqlite3.Connection, name: str) -> _Lines:
    cursor = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
    yield 0, [column[0] for column in cursor.description]
    yield from enumerate(cursor, 1)


def _separated(text: str, separator: str) -> _Lines:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            # An open quote would silently swallow the rows after it.
            if reader.line_num > line and any(
                part.count(separator) >= max(2, len(cells) - 1) for cell in cells for part in cell.split("\n")[1:]
            ):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        if line > 1:  # the first line may only have been tried with the wrong separator
            raise ConfigError(f"at line {line}: has a quote that is not closed. Close it.") from None


def _workbook(path: Path) -> Iterator[tuple[str, str, _Lines]]:
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise ConfigError('needs the extra "excel": pip install ".[excel]" in the checkout.') from None

    merges = path.suffix.lower() != ".ods"

    def lines(name: str) -> _Lines:
        sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
        rows = sheet.to_python(skip_empty_area=False)
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():
            for row in rows[top + 1 : bottom + 1]:
                if left < len(row):
                    row[left] = _Merged(cell) if isinstance(cell := rows[top][left], int | float) else cell
        yield from enumerate(rows, 1)

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        yield from [(name, "", iter([*lines(name)])) for name in book.sheet_names]
    except CalamineError as error:
        raise ConfigError(f"is damaged, has a password or is no workbook ({error}). Save it as .xlsx.") from None
