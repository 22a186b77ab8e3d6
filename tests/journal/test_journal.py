"""Where the journal lives, what it holds, and what happens when it cannot be trusted."""

import contextlib
import contextvars
import logging
import os
import secrets
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from loopback import Raw, calls

from tightrein import Agent, Budget, ConfigError, JournalError, RunFailed, RunNotFound, tool

pytestmark = pytest.mark.sqlite
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and limits")
JOURNAL = Path(".tightrein/runs.db")


def shipping(request):
    return "Done." if request["messages"][-1]["role"] == "tool" else calls("ship")


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def in_child(server, code):
    """Runs code in a new process, with `agent`, its `shipped` list, and `refused`, which expects a JournalError."""
    program = f"""
import os, resource, sys
from tightrein import *
shipped = []
ship = tool(lambda: shipped.append(1) or "S-1", name="ship", effect="write", approve=False)
model = Model("m", base_url="{server.url}", price=Price(1, 2), window=100_000)
agent = Agent(model, tools=[ship])
def refused(id):
    try:
        agent.run("Go.", id=id)
    except JournalError as error:
        return str(error)
{code}"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    return child.stdout


@posix
def test_a_new_journal_is_private_ignored_by_git_and_logged(serve, folder, caplog):
    caplog.set_level(logging.INFO, "tightrein")
    Agent(serve(["Hello."]).model()).run("Hi.")
    assert {path.stat().st_mode & 0o077 for path in [JOURNAL.parent, *JOURNAL.parent.glob("runs.db*")]} == {0}
    assert (JOURNAL.parent / ".gitignore").read_text() == "*\n"
    assert str(folder / JOURNAL) in caplog.text


def test_the_argument_outranks_the_variable_and_memory_is_shared_in_the_process(serve, folder, monkeypatch):
    monkeypatch.setenv("TIGHTREIN_DB", "deep/set.db")
    model = serve(lambda _: "Hello.").model()
    for journal in (None, Path("given.db"), ":memory:"):
        assert Agent(model, journal=journal).resume(Agent(model, journal=journal).run("Hi.").id).output == "Hello."
    assert [sql(path, "SELECT count(*) FROM runs") for path in folder.rglob("*.db")] == [[(1,)], [(1,)]]


def test_looking_for_a_run_creates_no_journal(serve, folder):
    agent = Agent(serve([]).model())
    for reach in (agent.resume, agent.cancel):
        with pytest.raises(RunNotFound, match=r"runs\.db"):
            reach("r")
    assert list(folder.iterdir()) == []


def test_a_url_is_refused_without_showing_its_password(serve):
    with pytest.raises(ConfigError, match="mysql://") as error:
        Agent(serve([]).model(), journal="mysql://ana:hunter2@localhost/runs").run("Hi.")
    assert "hunter2" not in str(error.value)


def test_neither_the_api_key_nor_deps_are_stored(serve):
    server = serve([calls("ship"), Raw(401, {"error": {"message": "FAKE0042KEY is wrong"}})])
    with pytest.raises(RunFailed):
        Agent(server.model(api_key="FAKE0042KEY"), tools=[tool(lambda: "S-1", name="ship")]).run(
            "Go.", deps="FAKE-DEPS"
        )
    stored = b"".join(path.read_bytes() for path in JOURNAL.parent.iterdir())
    assert b"is wrong" in stored and b"FAKE" not in stored


def test_row_33_storage_grows_in_step_with_the_run(serve):
    page = tool(lambda: secrets.token_hex(1_000), name="page", effect="read")
    server, sizes = serve(lambda request: calls("page") if "tools" in request else "Done."), []
    for steps in (100, 200):
        run = Agent(server.model(), tools=[page], journal=f"{steps}.db").run("Go.", budget=Budget(cost=99, steps=steps))
        assert len(run.steps) == steps
        sql(f"{steps}.db", "PRAGMA wal_checkpoint(TRUNCATE)")
        sizes.append(os.path.getsize(f"{steps}.db"))
    assert 400_000 < sizes[1] <= min(2.2 * sizes[0], 2_000_000)


def overwrite(path, start, data):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: overwrite(path, 0, b"Dear diary, " * 20), "corrupt"),
        (lambda path: overwrite(path, 4096, b"\xff" * 4096), "corrupt"),
        (lambda path: overwrite(path, os.path.getsize(path) - 4096, b"\0" * 4096), "corrupt"),
        (lambda path: os.truncate(path, 6000), "corrupt"),
        (lambda path: os.truncate(path, 50), "corrupt"),
        (lambda path: sql(path, "PRAGMA application_id = 7"), "another program"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "Upgrade tightrein"),
        (lambda path: sql(path, "UPDATE entries SET body = '{' WHERE seq = 3"), "cannot be read"),
        (lambda path: sql(path, "DELETE FROM entries WHERE seq = 1"), "first entry"),
    ],
    ids=["header", "first table", "last page", "truncated", "half a header", "foreign", "newer", "entry", "lost entry"],
)
def test_a_journal_that_cannot_be_trusted_is_refused_and_left_as_it_is(serve, folder, damage, message):
    server, ship = serve(shipping), tool(lambda: pytest.fail("It ran."), name="ship", effect="write")
    Agent(server.model(), tools=[ship]).run("Go.", id="r").pending[0].approve()
    sql(JOURNAL, "VACUUM INTO 'copy.db'")
    damage("copy.db")
    before = Path("copy.db").read_bytes()
    with pytest.raises(JournalError, match=message) as error:
        Agent(server.model(), tools=[ship], journal="copy.db").run("Go.", id="r")
    assert str(folder / "copy.db") in str(error.value)
    assert (sql(JOURNAL, "SELECT count(*) FROM runs"), len(server.requests)) == ([(1,)], 1)
    assert Path("copy.db").read_bytes() == before


@pytest.mark.parametrize("path", [".", "file/runs.db"])
def test_a_path_that_cannot_be_a_file_is_refused(serve, path):
    Path("file").touch()
    with pytest.raises(JournalError, match="TIGHTREIN_DB"):
        Agent(serve([]).model(), journal=path).run("Hi.")


@posix
@pytest.mark.parametrize("reopened", [False, True], ids=["alone", "and made again"])
def test_a_run_whose_journal_is_deleted_makes_no_further_write(serve, reopened):
    other, shipped = Agent(serve(["Hello."]).model()), []

    def tidy():
        shutil.rmtree(JOURNAL.parent)
        return reopened and contextvars.Context().run(other.run, "Hi.", id="other").output  # not as a child

    tools = [tidy, tool(lambda: shipped.append(1), name="ship", effect="write", approve=False)]
    with pytest.raises(JournalError, match="deleted or replaced"):
        Agent(serve([calls("tidy"), calls("ship"), "Done."]).model(), tools=tools).run("Go.")
    assert shipped == []
    assert not reopened or len(other.resume("other").steps) == 1


@posix
@pytest.mark.parametrize("existing", [False, True], ids=["no journal yet", "a journal"])
def test_a_read_only_folder_is_a_clear_error_before_any_effect(serve, existing):
    server = serve(shipping)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        output = in_child(
            server,
            f"""
os.chdir({folder!r})
Agent(model, tools=[ship], journal={"'first.db'" if existing else "':memory:'"}).run("Go.", id="first")
if {existing}:
    import sqlite3
    os.mkdir(".tightrein")
    sqlite3.connect("first.db").execute("VACUUM INTO '.tightrein/runs.db'")
    os.chmod(".tightrein/runs.db", 0o444), os.chmod(".tightrein", 0o555)
os.chmod(".", 0o555)
if os.getuid() == 0:
    os.setuid(65534)
print(refused("second"), shipped)""",
        )
        assert "writable" in output and "runs.db" in output and output.endswith(" [1]\n")
        assert len(server.requests) == 2
        assert not existing or sql(Path(folder, JOURNAL), "SELECT id, status FROM runs") == [("first", "done")]


@posix
def test_a_disk_that_fills_at_any_point_stops_the_run_and_loses_nothing(serve):
    """Each trial lets the log grow one page more, then frees the space and runs again."""
    output = in_child(
        serve(shipping),
        """
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for pages in range(200):
    os.environ["TIGHTREIN_DB"] = f"{pages}.db"
    agent.run("Go.", id="earlier")
    shipped.clear()
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{pages}.db-wal") + pages * 4096, unlimited[1]))
    error = refused("r")
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    if error is None:
        break
    assert "full" in error and f"{pages}.db" in error, error
    before, run = len(shipped), agent.run("Go.", id="r")
    print(before, len(shipped), run.pending[0].kind if run.pending else run.status, agent.resume("earlier").status)""",
    )
    assert set(output.splitlines()) == {"0 1 done done", "1 1 unknown done", "1 1 done done"}


@posix
def test_a_disk_that_is_full_from_the_start_leaves_a_journal_that_works_later(serve):
    server = serve(shipping)
    output = in_child(server, 'resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\nprint(refused("r"))')
    assert "full" in output and server.requests == []
    assert in_child(server, 'print(agent.run("Go.", id="r").status)') == "done\n"
    assert (JOURNAL.parent / ".gitignore").read_text() == "*\n"
