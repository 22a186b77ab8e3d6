"""A real, throw-away PostgreSQL, and the fixtures that put a test's journal in it.

Ask for `postgres` to run a test there, or for `each_journal` to run it on SQLite and there. Both set TIGHTREIN_DB,
which child processes inherit. `pytest --journal=postgres` runs any test there, but for those marked `sqlite`.
"""

import contextlib
import itertools
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "FAKE0042PASSWORD"


def programs():
    """The folder of initdb and pg_ctl, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("initdb") or (debian and debian[-1])
    return Path(found).resolve().parent if found else None


class Cluster:
    """A running server on loopback. `settings` go to postgresql.conf. Use it in a `with`, or call `close`."""

    def __init__(self, **settings):
        self.folder = Path(tempfile.mkdtemp(prefix="tightrein-postgres-"))
        self._user = "postgres" if os.getuid() == 0 else None  # it refuses to run as root
        self._numbers = itertools.count(1)
        if self._user:
            shutil.chown(self.folder, self._user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        (self.folder / "password").write_text(PASSWORD)
        self._run("initdb", "-U", "tightrein", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale", "-N")
        settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""} | settings
        with (self.folder / "data" / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self.start()

    def _run(self, program, *words):
        command = [programs() / program, "-D", "data", *words]
        done = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True, text=True)
        log = self.folder / "log"
        assert done.returncode == 0, done.stderr + (log.read_text()[-2000:] if log.exists() else "")

    @property
    def pid(self):
        """The postmaster's, or None while it is stopped."""
        file = self.folder / "data" / "postmaster.pid"
        return int(file.read_text().split()[0]) if file.exists() else None

    def start(self):
        self._run("pg_ctl", "-w", "-l", "log", "start")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the log."""
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def url(self, database):
        return f"postgresql://tightrein:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"journal{next(self._numbers)}"
        sql(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def close(self):
        if self.pid:
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def sql(url, statement):
    """Runs a statement on a connection of its own, and gives any rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


def in_journal(statement):
    """Runs a statement in the test's journal, of either kind, as another process would."""
    if "://" in (journal := os.environ.get("TIGHTREIN_DB", ".tightrein/runs.db")):
        return sql(journal, statement)
    with contextlib.closing(sqlite3.connect(journal)) as db, db:
        return db.execute(statement).fetchall()


@pytest.fixture(scope="session")
def cluster():
    if not programs():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PostgreSQL is not installed")
    with Cluster(fsync="off") as running:  # the server is crashed, but never the machine
        yield running


@pytest.fixture
def postgres(cluster, folder, monkeypatch):
    """The URL of a fresh database, which is the test's journal."""
    monkeypatch.setenv("TIGHTREIN_DB", url := cluster.new_database())
    yield url
    if not cluster.pid:
        cluster.start()
    sql(cluster.url("postgres"), f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def each_journal(request, folder, monkeypatch):
    """The journal's path or URL."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    monkeypatch.setenv("TIGHTREIN_DB", path := str(folder / ".tightrein" / "runs.db"))
    return path


@pytest.fixture(autouse=True)
def chosen_journal(request, folder):
    if request.config.getoption("journal") == "postgres" and "each_journal" not in request.fixturenames:
        if request.node.get_closest_marker("sqlite"):
            pytest.skip("it rests on SQLite")
        request.getfixturevalue("postgres")
