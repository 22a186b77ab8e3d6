"""A caller of the HTTP API."""

import contextlib
import json
import secrets
from urllib.parse import quote

import httpx2
from served import TOKEN, serving, until

from tightrein.journal import tokens


class Client(httpx2.Client):
    def __init__(self, host):
        super().__init__(base_url=host.url, headers=bearer(TOKEN), timeout=60, trust_env=False)
        self.host = host

    def token(self, role, scope=None, name=None):
        """The headers of a new token."""
        secret = secrets.token_hex(16)
        token = tokens.Token(name or f"{role}-{secret[:6]}", role, scope)
        self.host.store.database.write(lambda db: tokens.add(db, token, secret))
        return bearer(secret)

    def submit(self, id, input="Hello", agent="agent", headers=None, **more):
        return self.post("/runs", json={"agent": agent, "input": input, "id": id, **more}, headers=headers)

    def reach(self, id, status, **params):
        """Waits for a run to have this status."""
        return until(lambda: (run := self.get(path(id), params=params).json())["status"] == status and run, 30)

    def decide(self, id, step, action, headers=None, **more):
        return self.post(path(id, "decisions"), json={"step": step, "action": action, **more}, headers=headers)

    @contextlib.contextmanager
    def events(self, id, after=None):
        """Yields an iterator of (id, name, data)."""
        with self.stream("GET", path(id, "events"), headers={"Last-Event-ID": after} if after else {}) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield _events(response.iter_lines())


def _events(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, fields[name] = line.partition(": ")
        else:
            yield (
                (fields["id"], fields["event"], json.loads(fields["data"]))
                if "id" in fields
                else (None, fields[""], {})
            )
            fields = {}


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def path(id, *more):
    return "/".join(["/runs", quote(id, safe=""), *more])


@contextlib.contextmanager
def api(*runnables, **settings):
    with serving(*runnables, **settings) as host, Client(host) as client:
        yield client
