import asyncio
import threading
import time
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise

import pytest
from served import serving, until

from tightrein import ConfigError, Schedule, load_yaml, step, workflow
from tightrein.cli.targets import load_all
from tightrein.journal.store import open_store
from tightrein.service.host import Host
from tightrein.service.process import work

EVERY_SECOND = "* * * * * *"


@workflow
async def echo(text: str) -> str:
    return text


@workflow
async def count(number: int) -> int:
    return number


def rows():
    store = open_store()
    return store.database.read(lambda db: store.rows(db, "ORDER BY id")) if store.database.exists() else []


def marks():
    return open_store().database.write(lambda db: db.execute("SELECT tick FROM ticks").fetchall())


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (("0 25 * * *", echo, "x"), {}, "Bad hour"),
        (("daily", echo, "x"), {}, "not a cron expression"),
        (("0 0 30 2 *", echo, "x"), {}, "not a cron expression"),
        ((8, echo, "x"), {}, "not a cron expression"),
        (("0 8 * * *", echo, "x"), {"zone": "Mars/Base"}, "not a time zone"),
        (("0 8 * * *", echo, "x"), {"catch_up": "soon"}, "catch_up="),
        (("0 8 * * *", "echo", "x"), {}, "runs an agent"),
        (("0 8 * * *", count, "many"), {}, "does not fit"),
        (("0 8 * * *", echo, lambda: "x"), {}, "takes the tick's time"),
        (("0 8 * * *", echo, asyncio.sleep), {}, "not async"),
        (("0 8 * * *", echo, str), {"scope": ""}, "is empty"),
        (("0 8 * * *", echo, str), {"name": "a\nb"}, "printable"),
    ],
)
def test_a_mistake_is_refused_at_declaration(arguments, options, said):
    with pytest.raises(ConfigError, match=said):
        Schedule(*arguments, **options)


@pytest.mark.parametrize(
    ("cron", "after", "ticks"),
    [
        ("30 2 * * *", "2026-03-07T12:00Z", ["08 03:00-0400", "09 02:30-0400"]),  # 02:30 does not exist
        ("30 1 * * *", "2026-10-31T12:00Z", ["01 01:30-0400", "02 01:30-0500"]),  # 01:30 comes twice
        ("30 1 * * *", "2026-11-01T06:10Z", ["02 01:30-0500", "03 01:30-0500"]),  # asked between the two
        ("30 * * * *", "2026-11-01T05:00Z", ["01 01:30-0400", "01 01:30-0500"]),
    ],
)
def test_a_daily_time_comes_once_on_the_days_that_the_clocks_change(cron, after, ticks):
    found = Schedule(cron, echo, "x", zone="America/New_York").ticks(datetime.fromisoformat(after))
    assert [f"{tick:%d %H:%M%z}" for tick in islice(found, 2)] == ticks


@pytest.mark.parametrize(("agents", "said"), [([count], "not served"), ([echo, echo], "Two schedules")])
def test_a_service_does_not_start_with_a_schedule_that_it_cannot_keep(agents, said):
    host = Host(open_store(), {"echo": echo}, declared=[Schedule("0 8 * * *", each, "1") for each in agents])
    with pytest.raises(ConfigError, match=said):
        asyncio.run(work(host, stop=asyncio.Event()))


def test_two_processes_run_each_tick_once(start, folder, each_journal):
    source = """
import os
from tightrein import Schedule, step, workflow

def note(text: str) -> None:
    with open("ran", "a") as file:
        print(text, file=file)

@workflow
async def beat(text: str) -> None:
    await step(note, text)

pulse = Schedule("* * * * * *", beat, lambda tick: f"{tick.isoformat()} {os.getpid()}", zone="Asia/Shanghai", scope="s")
"""
    workers = [start("worker", source), start("worker")]
    for worker in workers:
        worker.said("Working on")
    before = len(rows())
    until(lambda: sum(row.status == "done" for row in rows()) >= before + 3)
    for worker in workers:
        worker.terminate()
    assert [worker.wait() for worker in workers] == [0, 0]
    ticks = [datetime.fromisoformat(line.split()[0]) for line in (folder / "ran").read_text().splitlines()]
    done = [(row.scope, row.id) for row in rows() if row.status == "done"]
    assert done == [("s", f"beat-{tick.astimezone(UTC):%Y%m%dT%H%M%SZ}") for tick in ticks]
    assert ticks[0].utcoffset() == timedelta(hours=8) and all(a < b for a, b in pairwise(ticks))
    assert not any("ERROR" in worker.log.read_text() for worker in workers)


def test_a_yaml_file_declares_schedules(folder):
    file = folder / "desk.yaml"
    file.write_text("""
graph: {nodes: {greet: {say: "Hello, {input}"}}}
schedules:
  morning: {cron: "* * * * * *", input: team, zone: Asia/Shanghai, scope: 42}
""")
    found, declared = load_all(str(file))
    with serving(desk := found["desk"][0], declared=declared):
        row, *_ = until(lambda: [row for row in rows() if row.status == "done"])
    assert row.id.startswith("morning-") and desk.get(row.id, scope="42").text == "Hello, team"
    file.write_text(file.read_text().replace("Shanghai", "Atlantis"))
    with pytest.raises(ConfigError, match=r"(?s)4.*not a time zone"):
        load_yaml(file)


def test_a_first_start_runs_no_past_tick_and_a_later_one_only_the_latest_missed(caplog, each_journal):
    latest = datetime.now(UTC) - timedelta(minutes=10)
    cron = f"{latest.minute} * * * *"
    declared = [Schedule(cron, echo, "x", catch_up="5h"), Schedule(cron, echo, "x", name="prompt", catch_up="5m")]
    with serving(echo, declared=declared):
        until(lambda: len(marks()) == 2)
        time.sleep(0.2)
    assert rows() == []
    open_store().database.write(lambda db: db.execute("UPDATE ticks SET tick = tick - 4 * 3600"))  # the downtime
    for _ in range(2):
        caplog.clear()
        with serving(echo, declared=declared):
            until(lambda: "'prompt' missed" in caplog.text and [row.status for row in rows()] == ["done"])
    assert [row.id for row in rows()] == [f"echo-{latest:%Y%m%dT%H%M}00Z"]


def test_a_tick_is_skipped_while_the_last_run_is_at_work(caplog):
    over = threading.Event()

    def hold() -> None:
        over.wait(60)

    @workflow
    async def slow(text: str) -> None:
        await step(hold)

    with serving(slow, declared=[Schedule(EVERY_SECOND, slow, "x")]):
        until(lambda: "has not ended" in caplog.text)
        assert len(rows()) == 1
        over.set()
        until(lambda: len(rows()) > 1)


def test_time_is_kept_through_a_full_queue_and_an_input_that_raises(caplog):
    inputs = iter([0])
    schedule = Schedule(EVERY_SECOND, echo, lambda tick: str(1 / next(inputs, 1)))
    with serving(echo, declared=[schedule], slots=0, max_queue=1) as host:
        host.call(host.submit(echo._claim("x", "plug", None, None, None, None)))
        until(lambda: "ZeroDivisionError" in caplog.text and "held up: The queue holds" in caplog.text)
        echo.cancel("plug")
        until(lambda: len(rows()) == 2)


def test_time_is_kept_through_a_database_outage(postgres, cluster, caplog):
    with serving(echo, declared=[Schedule(EVERY_SECOND, echo, "x")]):
        until(rows)
        cluster.stop()
        time.sleep(1.2)  # a tick falls in it
        cluster.start()
        before = len(rows())
        until(lambda: len(rows()) > before)


def test_serving_one_agent_of_a_file_leaves_out_the_others_schedules(folder, monkeypatch):
    source = """
from tightrein import Schedule, workflow
async def echo(text: str) -> str:
    return text
first, second = workflow(echo, name="first"), workflow(echo, name="second")
ticks = [Schedule("* * * * * *", each, "Hi") for each in (first, second)]
"""
    monkeypatch.syspath_prepend(folder)  # so that it is put back
    (folder / "two.py").write_text(source)
    served, declared = load_all("two.py:second")
    assert ([*served], [each.name for each in declared if isinstance(each, Schedule)]) == (["second"], ["second"])
    with pytest.raises(ConfigError, match=r"Try two\.py:first"):
        load_all("two.py:third")
