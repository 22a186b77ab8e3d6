"""The CPU time and journal size of a month's report on a history of 100,000 rows, with a scripted model."""

import csv
import json
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import openpyxl

from tightrein.apps import inspection
from tightrein.testing import ScriptedModel

HEADER = ("date", "product", "line", "defect", "count")
ROWS = [
    (f"2026-{n % 12 + 1:02}-{n % 27 + 1:02}", f"P-{n % 499}", f"Line {n % 7}", f"class {n % 23}", n % 5 + 1)
    for n in range(100_000)
]


def save() -> None:
    with open("history.csv", "w", newline="") as file:
        csv.writer(file).writerows([HEADER, *ROWS])
    with closing(sqlite3.connect("history.db")) as database, database:
        database.execute(f"CREATE TABLE defects {HEADER}")
        database.executemany("INSERT INTO defects VALUES (?, ?, ?, ?, ?)", ROWS)
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for row in (HEADER, *ROWS):
        sheet.append(row)
    book.save("history.xlsx")


def main() -> None:
    save()
    read = json.dumps({"kind": "month", "product": "", "line": "", "measurements": []})
    for path in sorted(Path().glob("history.*")):
        config = inspection.Config(history={"path": path}, model=ScriptedModel([read, "[]", "[]"]))
        graph, start = inspection.make(config), time.process_time()
        run = graph.run("Top defects of 2026-11")
        seconds, recorded = time.process_time() - start, len(str([(each.arguments, each.result) for each in run.calls]))
        assert run.output.counts.total == sum(row[4] for row in ROWS if row[0].startswith("2026-11"))
        print(f"{path.name}: {seconds:.1f} s of CPU, {recorded:,} characters of arguments and results")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
