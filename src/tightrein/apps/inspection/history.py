"""Counting the defect history. A filter is four values, so no text of a user's or a model's becomes SQL."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tightrein import ConfigError
from tightrein.kit.tables import Column, Table

from .names import Names, shifted

PRODUCT = "product|product name|part|part number|item|model|产品|产品名称|产品型号|品名|零件|型号"
_COLUMNS = {
    "date": Column("date|inspection date|day|time|日期|检验日期|发现日期|时间", "date"),
    "product": Column(PRODUCT, blank=True),
    "line": Column("line|production line|产线|生产线|线别", optional=True, blank=True),
    "defect": Column("defect|defect class|defect type|class|type|缺陷|缺陷类型|缺陷类别|不良类型|不良项目|不良现象"),
    "count": Column(
        "defect count|defects|defect qty|rejects|不良数|不良数量|缺陷数|缺陷数量|count|quantity|qty|数量",
        "number",
        optional=True,
    ),
    "action": Column("action|corrective action|remedy|措施|处理措施|纠正措施", optional=True, blank=True),
}
_KINDS = ("product", "line", "defect")


@dataclass
class Counts:
    """Of one filter. Its size does not grow with the history."""

    period: str
    total: int
    months: dict[str, int | None]  # None where the history has no row at all
    classes: list[tuple[str, int]]
    actions: dict[str, str]  # what was most often done about a class
    by_row: bool  # the table has no column of counts
    doubts: list[tuple[str, ...]] = field(default_factory=list)  # keys of words.yaml, with their values


class History:
    def __init__(self, table: Table, names: Names) -> None:
        self.names, rows = names, table.rows(_COLUMNS)
        if not rows:
            raise ConfigError(f"{table.path} has a header and no rows.")
        self.first, self.last = (str(pick(row["date"] for row in rows)) for pick in (min, max))
        self.by_row, key = rows[0]["count"] is None, cache(names.key)
        self.known: dict[str, dict[str, str]] = {kind: {} for kind in _KINDS}  # the first spelling, by key
        self.counts: Counter[tuple[str, ...]] = Counter()  # by product, line, class, month and action
        for row in rows:
            if (count := 1 if self.by_row else row["count"]) < 0 or count != int(count):
                raise ConfigError(
                    f"{table.path}: the count {count} on {row['date']} must be a whole number, 0 or more."
                )
            for kind in _KINDS:
                self.known[kind].setdefault(key(row[kind]), row[kind][:80])
            self.counts[*(key(row[kind]) for kind in _KINDS), str(row["date"])[:7], row["action"][:200]] += int(count)

    def classes(self) -> list[str]:
        return [self.known["defect"][key] for key, _ in self._sum(2, self.counts).most_common(60)]

    def count(self, product: str, line: str, defect: str, month: str) -> Counts:
        """Of one month, or else of the history's last twelve. An empty name stands for all."""
        asked = dict(zip(_KINDS, (product, line, defect), strict=True))
        year = [shifted(month or self.last, by) for by in range(-11, 1)]
        period, keys = [month] if month else year, [self.names.key(name) for name in asked.values()]
        matching = self._where(keys, year)
        within, recorded = self._where(keys, period), self._sum(3, self.counts)
        ranked = sorted(
            self._sum(2, self._where([*keys[:2], ""], period)).items(), key=lambda each: (-each[1], each[0])
        )
        classes, months = [(key, count) for key, count in ranked[:8] if count], self._sum(3, matching)
        done = {
            key: self._sum(4, self._where([keys[0], "", key], year)) for key in [*dict(classes[:3]), keys[2]] if key
        }
        found = Counts(
            month or f"{year[0]} – {year[-1]}",
            within.total(),
            {each: months[each] if each in recorded else None for each in year},
            [(self.known["defect"][key], count) for key, count in classes],
            {
                key: best
                for key, each in done.items()
                if (best := max(filter(None, each), key=each.__getitem__, default=""))
            },
            self.by_row,
        )
        for place, (kind, name) in enumerate(asked.items()):
            known = self.known[kind]
            if name and keys[place] not in known:
                near = [known[key] for key in self.names.near(name, known, 0.6) or [*known][:5] if key]
                found.doubts.append((f"unknown_{kind}", name, ", ".join(near) or "-"))
            elif name:
                for key in self.names.near(name, known, 0.83):
                    alike = re.findall(r"\d+", key) == re.findall(r"\d+", keys[place])  # B-200 is not B-201
                    if alike and (more := self._where([*keys[:place], key, *keys[place + 1 :]], period).total()):
                        found.doubts.append(("spelling", name, known[key], str(more)))
        if month and month not in recorded:
            found.doubts.append(("outside", month, self.first, self.last))
        elif month in (self.first[:7], self.last[:7]):
            found.doubts.append(("partial", self.first, self.last))
        if not (found.total or found.doubts or self._where([*keys[:2], ""], period if not month else [*recorded])):
            found.doubts.append(("never", " / ".join(filter(None, (product, line)))))
        return found

    def _where(self, keys: list[str], months: list[str]) -> Counter[tuple[str, ...]]:
        (product, line, defect), within = keys, set(months)
        return Counter(
            {
                row: count
                for row, count in self.counts.items()
                if row[3] in within and product in ("", row[0]) and line in ("", row[1]) and defect in ("", row[2])
            }
        )

    @staticmethod
    def _sum(place: int, counts: Counter[tuple[str, ...]]) -> Counter[str]:
        sums: Counter[str] = Counter()
        for row, count in counts.items():
            sums[row[place]] += count
        return sums


def stamp(path: Path) -> tuple[object, ...]:
    """Changes when the table does. A database's newest rows may be only in its log."""
    return tuple(
        each.exists() and (each.stat().st_mtime_ns, each.stat().st_size) for each in (path, Path(f"{path}-wal"))
    )
