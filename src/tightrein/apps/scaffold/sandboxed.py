"""A throw-away copy of the project, without its secrets, and running Django on it in the sandbox."""

import fnmatch
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tightrein import Sandbox, ToolError

from .config import Config
from .masking import mask
from .patch import Patch, inside

_LEFT_OUT = (
    *(".*", "*.env", "env.*", "*secret*", "*credential*", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ed25519*"),
    *("settings.ini", "*.sqlite*", "*.db", "*.db-*", "*.dump", "*.bak", "*.log", "node_modules", "__pycache__"),
    *("media", "scaffold.yaml", "*.pyc", "*.py.*", "*.py~"),
)
_MOST_BYTES = 200 << 20
_WHERE = (
    "import json, os, site, sys; print(json.dumps([os.path.realpath(sys._base_executable),"
    " sys.base_prefix + '/lib', sys.base_prefix + '/lib64', *site.getsitepackages()]))"
)


class Report(BaseModel):
    error: str = ""
    passed: list[str] = []
    failed: dict[str, str] = {}
    migrations: dict[str, str] = {}
    settings: list[str] = []
    urls: str = ""
    routed: bool = False
    installed: bool = False
    taken: bool = False
    labels: list[str] = []


def copy(config: Config, root: Path, to: Path) -> None:
    """Links are copied as links, so one that leads out leads nowhere in the sandbox."""
    size, ours = 0, {config.out.resolve(), to.resolve()}

    def unwanted(path: Path) -> bool:
        nonlocal size
        names = (path.name.lower(), path.relative_to(root).as_posix())
        usual = () if path.suffix == ".py" or os.path.exists(path / "__init__.py") else _LEFT_OUT  # code is imported
        if path in ours or any(fnmatch.filter(names, each) for each in (*usual, *config.exclude)):
            return True
        if path.is_symlink():
            return False
        if not path.is_file():
            return not path.is_dir() or (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
        with path.open("rb") as file:
            if file.read(16) == b"SQLite format 3\0":
                return True
        if (size := size + max(path.stat().st_size, 4096)) > _MOST_BYTES:
            raise ToolError(f"The project passes 200 MB at {path}. List what tests do not need under exclude:.")
        return False

    shutil.copytree(root, to, True, lambda folder, names: [each for each in names if unwanted(Path(folder, each))])


def run(config: Config, root: Path, app: str, patch: Patch | None = None, *, test: bool = True) -> Report:
    """Each call makes its own copy, so a resume needs nothing from an earlier one."""
    python = config.python or min(root.glob("*venv/bin/python"), default=Path(sys.executable))
    try:
        program, *folders = json.loads(subprocess.check_output([python, "-I", "-c", _WHERE], timeout=30))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise ToolError(f"python: {python} does not run as a Python interpreter ({type(error).__name__}).") from None
    with tempfile.TemporaryDirectory(prefix="scaffold-") as made:
        temporary = Path(made).resolve()
        copy(config, root, work := temporary / "project")
        (patch or Patch()).apply(work)
        mask(work, folder := inside(work, app.replace(".", "/")))
        tests = [*config.tests, app] if config.tests and folder.exists() else config.tests
        request = {"root": str(work), "env": config.env, "sites": folders[2:], "app": app, "migrate": bool(patch)}
        (temporary / "request").write_text(json.dumps(request | {"tests": tests if test else None}))
        script = shutil.copy(Path(__file__).with_name("confined.py"), temporary)
        box = Sandbox(
            folder,
            read_only=[temporary, program, *filter(os.path.exists, folders)],
            seconds=config.seconds,
            memory=4 << 30,
            output=8 << 20,
            backend="bubblewrap",
        )
        said = box.run(shlex.join([program, "-S", str(script), str(temporary / "request")])).replace(f"{work}/", "")
    try:
        report = Report.model_validate_json(said)
    except ValidationError:
        return Report(error=f"The tests did not finish. {said[-300:]}")
    report.error, report.failed = excerpt(report.error), {test: excerpt(text) for test, text in report.failed.items()}
    return report


def excerpt(output: str) -> str:
    """Of a traceback, the project's last frames and the error, without Django's own frames or earlier causes."""
    last = output.rpartition("Traceback (most recent call last):\n")[2]
    frame = r'^  File "(.*?)".*\n(?:    .*\n|  \[Previous.*\n)*'
    own = [each[0] for each in re.finditer(frame, last, re.MULTILINE) if not re.match(r"[/<]|manage\.py", each[1])]
    error = re.sub(frame, "", last, flags=re.MULTILINE).strip()
    return re.sub(r"(?m)^ +[~^]+\n", "", "".join(own[-3:]))[-800:] + error[:800]
