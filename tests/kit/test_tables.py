import sqlite3
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pytest

from tightrein import ConfigError
from tightrein.kit.tables import Column, Table

WANTED = {
    "day": Column("date|日期", "date"),
    "item": Column("product|产品"),
    "count": Column("quantity|数量", "number"),
    "note": Column("note|备注", optional=True, blank=True),
}
CLEAN = "date,product,quantity\n2026-01-05,支架,1200\n2026-02-13,Total,3\n"
ROWS = [
    {"day": date(2026, 1, 5), "item": "支架", "count": 1200, "note": ""},
    {"day": date(2026, 2, 13), "item": "Total", "count": 3, "note": ""},
]
CHINESE = "质量记录\n日期,产品,数量（件）\n2026年1月5日,支架,１２００\n2026/2/13,Total,3\n合计,,1203\n制表：甲\n"


@pytest.fixture
def read(tmp_path):
    def read(data, **keys):
        (path := tmp_path / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return Table(path=path, **keys).rows(WANTED)

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Defects, by day, all lines\n;;\n" + CLEAN.replace(",", ";") + ";;\nTotal;;1203\n",
        CLEAN.replace("1200", '"1,200"').replace("date,product", " Date , PRODUCT"),
        CLEAN.replace("1200\n", "1200\ndate,product,quantity\n"),
        CLEAN + "2026-02-28,小计,3\nTotal for 2026,,1203\n",
        CHINESE.encode("gbk"),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, data):
    assert read(data) == ROWS


@pytest.mark.parametrize(
    "day",
    [
        "2026/1/5",
        "2026.01.05",
        "20260105",
        "46027",
        "46027.5",
        "２０２６－０１－０５",
        "2026-01-05T23:00:00Z",
        "2026/1/5 8:30",
        "5 Jan 2026",
        "Monday, January 5th, 2026",
        "05-Jan-26",
        "2026年1月5日 星期一",
    ],
)
def test_a_date_may_be_spelled_in_many_ways(read, day):
    assert read(CLEAN.replace("2026-01-05", f'"{day}"')) == ROWS


def test_the_config_or_another_row_settles_what_is_ambiguous(read):
    assert read(CLEAN.replace("2026-01-05", "05/01/2026"), dates="dmy") == ROWS
    assert read(CLEAN.replace("2026-01-05", "1/5/26"), dates="mdy") == ROWS
    european = CLEAN.replace(",", ";").replace("1200", "1.200")
    assert read(european, decimal=",") == read(european.replace(";3", ";3,0")) == ROWS
    assert read(european, decimal=".")[0]["count"] == Decimal("1.2")
    assert read(CLEAN.replace("product", "Teil"), columns={"item": "teil"}) == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            CLEAN.replace("2026-01-05", "01/02/2026"),
            "line 2: date '01/02/2026' could be 2026-01-02 or 2026-02-01. Give",
        ),
        (CLEAN.replace("02-13", "02-30"), "line 3: date '2026-02-30' is not a date"),
        (CLEAN.replace(",", ";").replace("1200", "1.200"), "line 2: quantity '1.200' could be 1.200 or 1200"),
        (CLEAN.replace("1200", "many"), "line 2: quantity 'many' is not a number"),
        (CLEAN.replace("1200", "1,200"), "line 2: has more cells than the header"),
        (CLEAN.replace("1200", ""), "line 2: quantity is empty"),
        (CLEAN.replace("支架", '"支架'), "line 2: has a quote that is not closed"),
        (CLEAN.replace("product", "Teil"), "no column for item .* among date, Teil, quantity.*columns: {item: HEADER}"),
        (CLEAN.replace("quantity", "quantity,Quantity"), "two columns like 'quantity'"),
        ("", "is empty"),
        (b"PK\3\4 cut short", "is damaged"),
    ],
)
def test_what_cannot_be_read_for_sure_is_named(read, data, message):
    with pytest.raises(ConfigError, match=message):
        read(data)


def test_a_workbook_gives_the_sheet_that_has_the_columns(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Read me"])
    sheet = book.create_sheet("Jan")
    for row in (["Log"], [], ["日期", "产品", "数量"], [datetime(2026, 1, 5, 8), 1001, 1.234], [None, "支架", "2"]):
        sheet.append(row)
    sheet.merge_cells("A4:A5")
    book.save(path)
    rows = [(row["day"], row["item"], row["count"]) for row in Table(path=path).rows(WANTED)]
    assert rows == [(date(2026, 1, 5), "1001", Decimal("1.234")), (date(2026, 1, 5), "支架", 2)]

    book.copy_worksheet(sheet).title = "Feb"
    book.save(path)
    with pytest.raises(ConfigError, match=r"in Jan, Feb\. Give sheet:"):
        Table(path=path).rows(WANTED)
    with pytest.raises(ConfigError, match="no sheet or table 'Mar'"):
        Table(path=path, sheet="Mar").rows(WANTED)
    assert len(Table(path=path, sheet=["Jan", "Feb"]).rows(WANTED)) == 4


def test_a_merged_number_holds_for_each_row_unless_it_is_an_amount(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for row in (["part", "limit", "amount", "note"], [1001, 0.5, 9, "a"], [None, None, None, "b"]):
        sheet.append(row)
    for column in "ABC":
        sheet.merge_cells(f"{column}2:{column}3")
    book.save(path := tmp_path / "a.xlsx")
    wanted = {
        "part": Column("part", blank=True),
        "limit": Column("limit", "number", blank=True, shared=True),
        "amount": Column("amount", "number", blank=True),
    }
    assert Table(path=path).rows(wanted)[1] == {"part": "1001", "limit": Decimal("0.5"), "amount": None}


def test_a_database_is_read_and_left_as_it_was(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a #1?.db")) as database:
        database.executescript("""
            CREATE TABLE staff (name);
            CREATE TABLE "de""fects" (date, product, quantity);
            INSERT INTO "de""fects" VALUES (20260105, '支架', 1200), ('2026-02-13 08:00', 'Total', 3.0);
        """)
    before = path.read_bytes()
    assert Table(path=path).rows(WANTED) == ROWS
    with pytest.raises(ConfigError, match="No such file"):
        Table(path=tmp_path / "other.db").rows(WANTED)
    assert (path.read_bytes(), [*tmp_path.glob("*.db*")]) == (before, [path])
