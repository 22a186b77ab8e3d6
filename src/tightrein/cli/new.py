"""`new`: a ready app copied out as a project, or only its config."""

import contextlib
import importlib.util
import json
import keyword
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import ConfigError
from . import hints, render, targets

_APP = '''\
"""What `tightrein run`, `serve` and `eval` load. The code is in {package}/, and the settings in {app}.yaml."""

from pathlib import Path

from {package} import Config, make

config = Config.read(Path(__file__).with_name("{app}.yaml"))
made = make(config)
app, *parts = made if isinstance(made, list) else [made]  # `app.py:NAME` runs a part
schedules = config.schedules(app)
'''
_README = """\
# {package}

A copy of tightrein's `{app}` app. An edit here takes effect at the next run.

```sh
{commands}
```

| Path | What it is |
|---|---|
| `{app}.yaml` | The settings. Its paths are relative to it. Give a secret as `${{NAME}}`, an environment variable. |
| `{package}/` | The code. A config whose first key is `app: ./{package}` runs it. |
| `app.py` | Reads the settings, and declares the app and its schedules. |
| `cases.yaml` | The eval cases. They are written for the sample input, which is all else here. |

Runs, and what the app remembers between them, are kept in `.tightrein/` under the folder that you run it from. So keep
to one folder, or set `TIGHTREIN_DB`.
"""


def new(
    name: Annotated[Path, typer.Argument(help="The project's folder, or FILE.yaml for a config alone.")],
    app: Annotated[str, typer.Option("--from", help=f"One of {', '.join(sorted(targets.READY))}.")] = "",
) -> None:
    """Copy a ready app out as a project that you can edit, or write a config for it."""
    from ..kit import sample

    if not app:
        raise ConfigError(f"Name the app to copy with --from: {', '.join(sorted(targets.READY))}.")
    paths = {*_paths(targets.ready(app).Config.read(config := sample(app)))}
    if os.path.lexists(name):
        raise ConfigError(f"{name} is already there, and nothing is overwritten. Choose another name.")
    # The desk answers a message, where the others have work of their own.
    input = ["How long do refunds take?"] * (app == "support")
    if name.suffix.lower() in (".yaml", ".yml"):
        text, borrowed = _starter(config, paths)
        with _whole(name) as draft:
            draft.write_text(text, encoding="utf-8")
        note = f" Until you change them, these lines name bundled sample input: {borrowed}." * bool(borrowed)
        render.say(f"Wrote {name}.{note} Next:\n  {shlex.join([*hints.program(), 'run', str(name), *input])}")
        return
    outputs = (path for path in paths if path.is_relative_to(Path.cwd()) and not path.is_relative_to(config.parents[1]))
    written = {".tightrein", *(part for path in outputs for part in path.relative_to(Path.cwd()).parts[:1])}
    package = _package(name.name, {*written, *os.listdir(config.parent)})
    commands = [["run", "app.py", *input], ["eval", "app.py", "cases.yaml"], ["serve", "app.py"]]
    words = {"app": app, "package": package, "commands": "\n".join(shlex.join(["tightrein", *c]) for c in commands)}
    with _whole(name) as draft:
        _copy(config.parent, draft)
        _copy(config.parents[1], draft / package, but=config.parent)
        for file, text in {
            config.name: re.sub(r"(?m)^app: *\w+", f"app: ./{package}", config.read_text(encoding="utf-8"), count=1),
            "app.py": _APP.format(**words),
            "README.md": _README.format(**words),
            ".gitignore": "__pycache__/\n.env\n.venv/\n" + "".join(f"/{each}\n" for each in sorted(written)),
        }.items():
            (draft / file).write_text(text, encoding="utf-8")
    first, *rest = hints.program()
    program = [os.path.abspath(first) if os.sep in first else first, *rest]  # it must hold after the cd
    lines = [["cd", str(name)], *([*program, *each] for each in commands)]
    render.say(f"Made {name} from {app}. Next:" + "".join(f"\n  {shlex.join(line)}" for line in lines))


def _package(name: str, taken: set[str]) -> str:
    package = name.lower().replace("-", "_")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
        why = "Use up to 64 English letters, digits, - and _, a letter first, since its code is imported by that name."
    elif keyword.iskeyword(package) or package in {"app", *taken} or _is_installed(package):
        why = f"Python or the project already has a {package}. Try my-{name}."
    else:
        return package
    raise ConfigError(f"{name!r:.80} cannot name a project. {why}")


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)  # a plain folder has no origin


def _copy(source: Path, to: Path, but: Path | None = None) -> None:
    """Without the files' modes, since an installed package may be read-only."""
    to.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path != but and path.name not in ("__pycache__", ".tightrein"):
            (_copy if path.is_dir() else shutil.copyfile)(path, to / path.name)


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """Gives a place to make it in. It gets its name only once it is complete."""
    try:
        with tempfile.TemporaryDirectory(prefix=".new-", dir=path.parent) as scratch:
            yield (draft := Path(scratch, path.name))
            if os.path.lexists(path):
                raise FileExistsError(0, "It has just appeared")
            draft.rename(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be made: {error.strerror}. Nothing was written.") from None


def _paths(value: object) -> Iterator[Path]:
    """Every path that a config holds."""
    from ..kit import Section

    if isinstance(value, str | Path):
        yield Path(value)
    elif isinstance(value, Section | dict | list | tuple):
        for each in dict(value).values() if isinstance(value, Section | dict) else value:
            yield from _paths(each)


def _starter(config: Path, paths: set[Path]) -> tuple[str, str]:
    """The sample config with the paths that it reads made absolute, and the lines that have them."""
    import yaml

    text, lines = config.read_text(encoding="utf-8"), set[int]()
    tokens: list[Any] = [each for each in yaml.scan(text) if isinstance(each, yaml.ScalarToken)]
    for token in reversed(tokens):
        start, end, path = token.start_mark, token.end_mark, config.parent / token.value
        if path in paths and not text.startswith(":", end.index):  # a key may have its folder's name
            text = text[: start.index] + json.dumps(str(path), ensure_ascii=False) + text[end.index :]
            lines.add(start.line + 1)
    return text, ", ".join(map(str, sorted(lines)))
