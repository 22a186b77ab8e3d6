"""The command lines that confine a program: bubblewrap's and Docker's."""

import contextlib
import math
import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

WORK = "/workspace"
_ENVIRONMENT = (
    "PATH=/sandbox:/usr/local/bin:/usr/bin:/bin",
    "HOME=/tmp",
    "LANG=C.UTF-8",
    "PYTHONDONTWRITEBYTECODE=1",
    "MALLOC_ARENA_MAX=2",  # each thread's arena would count 64 MB against the memory limit
)
# Not all of /etc, which holds credentials.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int
    output: int
    processes: int
    file_size: int


@dataclass(frozen=True)
class Launch:
    """`cleanup` ends whatever killing the command itself leaves behind."""

    command: list[str]
    environment: dict[str, str]
    cleanup: tuple[str, ...] = ()

    def clean_up(self) -> None:
        if self.cleanup:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # the timer inside still ends it
                subprocess.run(self.cleanup, env=self.environment, capture_output=True, timeout=10, check=False)


def _mounts(folder: Path, read_only: Sequence[str]) -> list[tuple[str, str, bool]]:
    """Each source, its place inside, and whether it can be written. The folder can, wherever it is seen."""
    places = [WORK, str(folder)] if any(map(folder.is_relative_to, read_only)) else [WORK]
    return [(path, path, False) for path in read_only] + [(str(folder), place, True) for place in places]


def bubblewrap(
    program: str, folder: Path, limits: Limits, command: Sequence[str], read_only: Sequence[str] = ()
) -> Launch:
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    line = [program, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    line += ["--die-with-parent", "--new-session", "--hostname", "sandbox"]
    line += ["--proc", "/proc", "--dev", "/dev"]
    for path in ("/tmp", "/dev/shm"):  # first, or they would hide an interpreter that lies under them
        line += ["--size", str(limits.memory), "--tmpfs", path]
    # Only the interpreter and its libraries, since its prefix may be as wide as a home folder.
    for path in dict.fromkeys((*_SYSTEM, python, *(f"{sys.base_prefix}/{lib}" for lib in ("lib", sys.platlibdir)))):
        line += ["--ro-bind-try", path, path]
    line += ["--symlink", python, "/sandbox/python3", "--symlink", python, "/sandbox/python"]
    for source, place, writable in _mounts(folder, read_only):
        line += ["--bind" if writable else "--ro-bind", source, place]
    line += ["--chdir", WORK]
    for path in ("/proc", "/dev", "/"):  # the last two are memory with no limit on its size
        line += ["--remount-ro", path]
    line += ["--", "/usr/bin/env", "-i", *_ENVIRONMENT, "prlimit", f"--as={limits.memory}"]
    line += [f"--nproc={limits.processes}", f"--fsize={limits.file_size}", "--core=0", "--"]
    # bubblewrap itself is process 1 inside, where its environment could be read.
    return Launch([*line, *_timed(limits, command)], {})


def docker(
    program: str, image: str, folder: Path, limits: Limits, command: Sequence[str], read_only: Sequence[str] = ()
) -> Launch:
    name = f"tightrein-{uuid.uuid4().hex}"
    line = [program, "run", "--rm", "--interactive", "--init", "--pull=never", f"--name={name}", "--log-driver=none"]
    line += ["--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    line += [f"--user={os.getuid()}:{os.getgid()}", f"--pids-limit={limits.processes}"]
    line += [f"--memory={limits.memory}", f"--memory-swap={limits.memory}"]
    line += [f"--ulimit=fsize={limits.file_size}", "--ulimit=core=0", f"--tmpfs=/tmp:exec,size={limits.memory}"]
    for source, place, writable in _mounts(folder, read_only):
        fields = (f"source={source}".replace('"', '""'), f"target={place}".replace('"', '""'))  # a line of CSV
        line += ['--mount=type=bind,"{}","{}"'.format(*fields) + ("" if writable else ",readonly")]
    line += [f"--workdir={WORK}"]
    # The client adds its proxy settings to a container, so the environment is emptied inside.
    line += ["--entrypoint=/usr/bin/env", "--", image, "-i", *_ENVIRONMENT]
    return Launch([*line, *_timed(limits, command)], dict(os.environ), (program, "rm", "--force", name))


def _timed(limits: Limits, command: Sequence[str]) -> list[str]:
    """A second timer, inside, for when this process is stopped or a container outlives it."""
    return ["timeout", "--signal=KILL", str(math.ceil(limits.seconds) + 2), *command]
