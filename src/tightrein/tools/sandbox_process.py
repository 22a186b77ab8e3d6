"""Runs a confining command to its end, within the limits on time and output."""

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile
import time
from typing import NamedTuple

from .sandbox_backends import Launch


class Ended(NamedTuple):
    code: int | None  # None if it ran out of time
    output: str


class NotStarted(Exception):
    """Nothing ran."""


class _Excerpt:
    """The start and the end of a stream, in bounded memory."""

    def __init__(self, size: int) -> None:
        self._first, self._last = size - size // 2, size // 2
        self._kept, self._dropped = bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (extra := len(self._kept) - self._first - self._last) > 0:
            del self._kept[self._first : self._first + extra]
            self._dropped += extra

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes of output are left out]\n".encode() if self._dropped else b""
        return (self._kept[: self._first] + gap + self._kept[self._first :]).decode(errors="replace")


def run(launch: Launch, stdin: bytes, seconds: float, output: int) -> Ended:
    """Blocks on purpose: bubblewrap dies with the thread that started it."""
    try:
        with tempfile.TemporaryFile() as source:  # unlike a pipe, it cannot fill up and block us
            source.write(stdin)
            source.seek(0)
            process = subprocess.Popen(
                launch.command,
                env=launch.environment,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        raise NotStarted(str(error)) from None
    excerpt, deadline, code = _Excerpt(output), time.monotonic() + seconds, None
    with process:
        assert process.stdout
        try:
            if _drain(process.stdout.fileno(), excerpt, deadline):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    code = process.wait(max(0, deadline - time.monotonic()))
        finally:
            if code is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                launch.clean_up()
                _drain(process.stdout.fileno(), excerpt, time.monotonic() + 2)  # it closes when the last one dies
    return Ended(code, excerpt.text())


def _drain(pipe: int, excerpt: _Excerpt, deadline: float) -> bool:
    """Whether the pipe closed in time."""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0 and selector.select(left):
            if not (data := os.read(pipe, 1 << 16)):
                return True
            excerpt.add(data)
    return False
