import pytest
from conformance.profiles import PROFILES
from conformance.providers import WIRES


@pytest.fixture
def provider():
    """Starts a provider's stand-in, and fails the test if it was sent anything that breaks the provider's rules."""
    servers = []

    def start(prefix, script):
        server = WIRES[PROFILES[prefix].wire](prefix, script)
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()
    assert [objection for server in servers for objection in server.objections] == []
