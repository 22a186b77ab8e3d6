"""`Sandbox`: shell, Python and file tools that are confined to one folder."""

import json
import math
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..errors import ConfigError, ToolError
from .declare import Tool, tool

if TYPE_CHECKING:
    from .sandbox_backends import Launch
    from .sandbox_process import Ended

_MB = 1 << 20
_START = 20  # seconds allowed for a back end to start and stop


class Sandbox:
    """Tools for running a model's code with no network and none of our environment. It never runs unconfined.

    Args:
        folder: The only place where changes last. It is created if need be.
        read_only: More files and folders that code may read, each at its own path, such as a virtual environment.
        seconds: For one call, after which all that it started is killed.
        memory: In bytes: for each process under bubblewrap, and for all together under Docker.
        output: The bytes kept of what a call prints.
        processes: How many processes and threads may run at once.
        file_size: The bytes that one file may grow to.
        approve: Whether a person must approve `shell`, `python` and `write_file`.
        backend: Left out, the first that works of "bubblewrap" and "docker".
        image: Docker's image, which must have been pulled.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        read_only: Sequence[str | os.PathLike[str]] = (),
        seconds: float = 30,
        memory: int = 1024 * _MB,
        output: int = 15_000,
        processes: int = 128,
        file_size: int = 256 * _MB,
        approve: bool = True,
        backend: Literal["bubblewrap", "docker"] | None = None,
        image: str = "python:3.13-slim",
    ) -> None:
        from .sandbox_backends import WORK, Limits

        self.folder = Path(folder).expanduser().resolve()
        self._limits = Limits(seconds, memory, output, processes, file_size)
        self._refuse_mistakes(approve, backend)
        if isinstance(read_only, str | os.PathLike) or not all(map(os.path.exists, read_only)):
            raise ConfigError(f"The sandbox has read_only={read_only!r}. Give a list of paths that exist.")
        self._read_only = [os.path.abspath(path) for path in read_only]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"The sandbox's folder cannot be made: {error}. Give a folder you can write.") from None
        self.backend, self._launch = self._choose(backend, image)

        timeout = seconds + _START
        where = (
            f"It starts in {WORK}, and only files there last between calls. "
            f"There is no network, and it is killed after {seconds:g} s."
        )
        # The same command means something new once files have changed, so it is not answered from the journal.
        code = partial(tool, effect="write", approve=approve, repeat=True, timeout=timeout)
        self.shell: Tool[[str], str] = code(self.run, name="shell", description=f"Run a sh command. {where}")
        self.python: Tool[[str], str] = code(
            self._python, name="python", description=f"Run a Python program and get what it prints. {where}"
        )
        self.read_file = tool(self._read_file, name="read_file", effect="read", timeout=timeout)
        self.write_file = tool(
            self._write_file, name="write_file", effect="idempotent", approve=approve, timeout=timeout
        )
        self.list_files = tool(self._list_files, name="list_files", effect="read", timeout=timeout)

    @property
    def tools(self) -> tuple[Tool[..., str], ...]:
        return self.shell, self.python, self.read_file, self.write_file, self.list_files

    def __repr__(self) -> str:
        return f"Sandbox({str(self.folder)!r}, backend={self.backend!r})"

    def run(self, command: str) -> str:
        """What `shell` does, for the body of a tool of your own, which declares the effect."""
        return self._report(self._run(["sh", "-c", "--", command]))

    def _python(self, code: str) -> str:
        return self._report(self._run(["python3", "-u", "-"], code))

    def _read_file(self, path: str, offset: int = 0) -> str:
        """Read a text file of the working folder.

        Args:
            offset: The byte to start from, for reading on in a long file.
        """
        size = self._limits.output
        # Room for the note at the end, and for bad bytes, each of which becomes three.
        return self._files(3 * size + 200, action="read", path=path, offset=offset, size=size)

    def _write_file(self, path: str, text: str) -> str:
        """Create or replace a text file in the working folder, and any folders above it."""
        return self._files(self._limits.output, action="write", path=path, text=text)

    def _list_files(self, path: str = ".") -> str:
        """List the working folder, or a folder within it."""
        return self._files(self._limits.output, action="entries", path=path)

    def _files(self, output: int, **request: Any) -> str:
        from . import sandbox_files

        # -I, or a json.py in the folder would run in a read, which nobody approves.
        program = ["python3", "-I", "-S", "-c", Path(sandbox_files.__file__).read_text(encoding="utf-8")]
        ended = self._run(program, json.dumps(request), output)
        if ended.code == sandbox_files.REFUSED:
            raise ToolError(f"{request['path']!r:.200}: {ended.output}")
        if ended.code != 0:
            raise RuntimeError(f"The sandbox's file tool failed. {self._report(ended)}")
        return ended.output

    def _run(self, command: Sequence[str], stdin: str = "", output: int | None = None) -> "Ended":
        from .sandbox_process import NotStarted, run

        limits = self._limits
        try:
            return run(self._launch(command), stdin.encode(errors="replace"), limits.seconds, output or limits.output)
        except NotStarted as error:
            raise ToolError(f"Nothing was run: {error}. If the command is very long, put it in a file.") from None

    def _report(self, ended: "Ended") -> str:
        if ended.code == 0:
            return ended.output
        late = f"Killed after {self._limits.seconds:g} s. What it had changed by then stays changed."
        return f"{ended.output.rstrip()}\n[{late if ended.code is None else f'Exit code {ended.code}'}]".lstrip("\n")

    def _refuse_mistakes(self, approve: object, backend: object) -> None:
        least = {"memory": 32 * _MB, "output": 100, "processes": 8, "file_size": 1}
        for name, floor in least.items():
            if type(value := getattr(self._limits, name)) is not int or value < floor:
                unit = "" if name == "processes" else " bytes"
                raise ConfigError(f"The sandbox has {name}={value!r}. Give a whole number, at least {floor:,}{unit}.")
        if not (isinstance(seconds := self._limits.seconds, int | float) and 0 < seconds < math.inf):
            raise ConfigError(f"The sandbox has seconds={seconds!r}. Give a positive number.")
        if not isinstance(approve, bool):
            raise ConfigError("The sandbox's approve= is True or False. For a rule: tool(sandbox.shell, approve=...).")
        if backend not in (None, "bubblewrap", "docker"):
            raise ConfigError(f'The sandbox has backend={backend!r}. Use "bubblewrap" or "docker".')
        journal = os.environ.get("TIGHTREIN_DB") or ".tightrein/runs.db"
        if journal != ":memory:" and "://" not in journal and Path(journal).resolve().is_relative_to(self.folder):
            raise ConfigError(
                f"The sandbox's folder {self.folder} holds the journal, where its code could forge approvals. "
                "Give it a subfolder, or move the journal with TIGHTREIN_DB."
            )

    def _choose(self, wanted: str | None, image: str) -> tuple[str, Callable[[Sequence[str]], "Launch"]]:
        """Tries each back end for real: one that is installed may still lack its namespaces or its engine."""
        from .sandbox_backends import bubblewrap, docker
        from .sandbox_process import NotStarted, run

        failures = []
        for name, program in (("bubblewrap", "bwrap"), ("docker", "docker")):
            if wanted not in (None, name):
                continue
            if os.name != "posix" or not (path := shutil.which(program)):
                failures.append(f"{name}: it is not installed" if os.name == "posix" else f"{name}: it needs Unix")
                continue
            confine = partial(bubblewrap, path) if name == "bubblewrap" else partial(docker, path, image)
            launch = partial(confine, self.folder, self._limits, read_only=self._read_only)
            try:
                code, said = run(launch(["python3", "-I", "-S", "-c", "print('confined')"]), b"", _START, 600)
            except NotStarted as error:
                code, said = None, str(error)
            if code == 0 and "confined" in said:
                return name, launch
            failures.append(f"{name}: {' '.join(said.split()) or 'it did not answer'}")
        raise ConfigError(
            f"No sandbox works here, and code is never run without one ({'; '.join(failures)}). Install bubblewrap 0.8 "
            f"or newer and allow it user namespaces, or start Docker and run: docker pull {image}"
        )
