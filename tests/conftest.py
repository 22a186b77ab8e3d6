import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from loopback import Loopback
from postgres import chosen_journal, cluster, each_journal, postgres  # noqa: F401

from tightrein.journal.database import close_all

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--journal", choices=["sqlite", "postgres"], default="sqlite", help="Where tests keep their runs.")


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite: rests on the SQLite file or its timing, so --journal=postgres skips it")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, so with a journal of its own, and sees none of the user's settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("TIGHTREIN_") or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    yield tmp_path
    close_all()  # or the journals of thousands of tests would use up the file descriptors


@pytest.fixture
def serve():
    """Starts loopback servers, and fails the test if one was sent a request that a provider would refuse."""
    servers = []

    def start(script):
        servers.append(Loopback(script))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
    assert [objection for server in servers for objection in server.objections] == []


@pytest.fixture
def shared_data():
    data = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not data.is_dir():
        pytest.skip("the recorded data is not in ../shared/data")
    return data
