"""A service for tests: in this process on a thread, or as a process of its own."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time

from tightrein.journal.store import open_store
from tightrein.service.host import Host
from tightrein.service.process import work
from tightrein.service.settings import Settings

TOKEN = "test-token-0123456789abcdef"


def until(condition, seconds=40):
    """Waits for a true value and returns it. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def serving(*runnables, declared=(), **settings):
    """Yields the host, with `.url` and `.call(coroutine)`, which runs on its loop. TOKEN is its admin's."""
    os.environ["TIGHTREIN_TOKEN"] = TOKEN
    host = Host(open_store(), {each.name: each for each in runnables}, Settings(**{"drain": 0} | settings), declared)
    listener, stop, ready = socket.create_server(("127.0.0.1", 0)), asyncio.Event(), threading.Event()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def main():
        host.loop = asyncio.get_running_loop()
        host.loop.call_soon(ready.set)
        with listener:  # or a service that fails to start would leave its clients waiting
            await work(host, listener, stop)

    host.call = lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, host.loop).result()
    (thread := threading.Thread(target=lambda: asyncio.run(main()))).start()
    ready.wait()
    try:
        yield host
    finally:
        host.loop.call_soon_threadsafe(stop.set)
        thread.join()
        os.environ.pop("TIGHTREIN_TOKEN", None)


class Process(subprocess.Popen):
    def __init__(self, command, target, *options, log, **env):
        self.log, port = log, ["--port", "0"] * (command == "serve" and "--port" not in options)
        with log.open("w") as out:
            super().__init__(
                [sys.executable, "-m", "tightrein", command, target, *port, *map(str, options)],
                env={**os.environ, "TIGHTREIN_TOKEN": TOKEN, "COLUMNS": "200", **env},
                stdout=out,
                stderr=out,
            )

    @property
    def url(self):
        return self.said(r"Serving .* at (http\S+)")[1]

    def said(self, pattern):
        """Waits until its log matches."""
        until(lambda: re.search(pattern, self.log.read_text()) or self.poll() is not None)
        found = re.search(pattern, self.log.read_text())
        assert found, self.log.read_text()
        return found

    def kill(self):
        super().kill()
        self.wait()
