"""A report as one HTML page, which loads nothing and runs nothing."""

from html import escape

from .report_tables import Figures, cells, money, remarks, tables

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tightrein report</title>
<style>
:root { color-scheme: light dark; --bar: #3b82c4; --bad: #d9622b; --line: #8884 }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 16px; margin: 2rem 0 .5rem } small, dt, thead { opacity: .7 } section { overflow-x: auto }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)); gap: .6rem }
dl div { border: 1px solid var(--line); border-radius: 6px; padding: .5rem .8rem } dd { margin: 0; font-size: 22px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { padding: .2rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--line) }
th:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 7rem; font-weight: 500 }
td.bar { width: 18%; min-width: 4rem } td i { display: block; height: .7rem; background: var(--bar) }
.days { display: flex; align-items: end; height: 130px; border-bottom: 1px solid var(--line) }
.days i { flex: 1; max-width: 80px; background: var(--bar); box-shadow: 1px 0 Canvas inset }
.days.bad i, .tool i { background: var(--bad) }
</style>
"""


def page(report: Figures, title: str) -> str:
    unit, by = report["currency"], report["by"] | {"saving": report["savings"]}
    cards = "".join(f"<div><dt>{key}<dd>{escape(value) or '–'}</div>" for key, value in cells(report, unit).items())
    parts = [_PAGE, f"<h1>{escape(title)}</h1><dl>{cards}</dl><ul>"]
    parts += [*(f"<li>{escape(line)}" for line in remarks(report)), "</ul>"]
    if days := by["day"]:
        costs = [(day["cost"] or 0, money(day["cost"], unit)) for day in days]
        misses = [1 - day["success_rate"] if day["success_rate"] is not None else 0 for day in days]
        parts.append(_columns("Cost by day", "", days, costs))
        parts.append(_columns("Runs that did not end as done", "bad", days, [(each, f"{each:.1%}") for each in misses]))
    for key, rows in tables(report).items():
        measure = "failures" if key == "tool" else "cost"
        sizes = _scaled([0 if "rest" in row else row[measure] or 0 for row in by[key]])
        parts.append(f'<h2>By {key} <small>bars show {measure}</small></h2><section class="{key}"><table><thead><tr>')
        parts += [*(f"<th>{heading}" for heading in rows[0]), "<th></thead>"]
        for row, size in zip(rows, sizes, strict=True):
            first, *rest = map(escape, row.values())
            parts.append(f'<tr><th>{first}<td>{"<td>".join(rest)}<td class="bar"><i style="width:{size}"></i>')
        parts.append("</table></section>")
    return "\n".join([*parts, "</html>\n"])


def _columns(title: str, style: str, days: list[Figures], values: list[tuple[float, str]]) -> str:
    bars = zip(days, values, _scaled([value for value, _ in values]), strict=True)
    drawn = "".join(f'<i style="height:{size}" title="{day["name"]}: {text}"></i>' for day, (_, text), size in bars)
    span = f"days with activity, {days[0]['name']} to {days[-1]['name']}; the highest is {max(values)[1]}"
    return f'<h2>{title} <small>{span}</small></h2><div class="days {style}">{drawn}</div>'


def _scaled(values: list[float]) -> list[str]:
    most = max(0, *values) or 1
    return [f"{max(value, 0) / most:.1%}" for value in values]
