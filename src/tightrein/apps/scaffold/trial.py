"""The project as it stands, and whether a draft passes on it."""

import ast
import itertools
import re
from pathlib import Path

from pydantic import BaseModel

from tightrein import ToolError

from . import review, sandboxed, wiring
from .config import Config
from .patch import Patch, decoded, digest, encoding, inside, read

_MOST_CHARACTERS = 40_000
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Survey(BaseModel):
    app: str
    files: dict[str, str]  # the four that a model may write, as they are now
    digests: dict[str, str]
    wiring: Patch
    passed: list[str]
    failed: list[str]


class Trial(BaseModel):
    patch: Patch
    flags: list[tuple[str, str]] = []
    problems: list[str] = []
    blamed: str = ""  # the file to mend, where code can tell
    passed: int = 0


def checked(config: Config, root: Path, app: str, *, test: bool) -> sandboxed.Report:
    report = sandboxed.run(config, root, app, test=test)
    if "No module named 'django'" in report.error:
        raise ToolError(
            "Django is missing. Set python: to an interpreter that has it, or add the extra "
            '"scaffold": pip install ".[scaffold]" in the checkout.'
        )
    if report.error:
        raise ToolError(
            f"The project fails in the sandbox before any change:\n{report.error}\nThe sandbox has no .env, secrets "
            "or network, secrets in the settings read as xxx, and the project is read-only. "
            "Give stand-in values under env:, or its interpreter as python:."
        )
    return report


def survey(config: Config, root: Path, app: str) -> Survey:
    folder = inside(root, path := app.replace(".", "/"))
    if not folder.parent.is_dir():
        raise ToolError(f"name: there is no folder {folder.parent} to hold {app}.")
    if package := next((each for each in ("models", "views", "urls") if (folder / each).is_dir()), None):
        raise ToolError(f"{path}/{package} is a package, and scaffold writes only {package}.py. Name a new app.")
    report = checked(config, root, app, test=True)
    if report.taken or (root / f"{path}.py").exists():
        raise ToolError(f"{app} is already the name of another module or app. Set name: to something else.")
    # New tests get a file of their own, so that no model ever rewrites the user's.
    prefix = "tests/" if (folder / "tests").is_dir() else ""
    names = itertools.chain([] if prefix else ["tests.py"], (f"{prefix}test_{n}.py" for n in itertools.count(2)))
    tests = next(name for name in names if not (folder / name).exists())
    old = {name: read(root, f"{path}/{name}") for name in ("models.py", "views.py", "urls.py", tests)}
    if sum(len(data or b"") for data in old.values()) > _MOST_CHARACTERS:
        raise ToolError(f"The models, views and routes of {app} pass 40 KB, too much to rewrite. Name a new app.")
    patch = Patch()
    for done, add, what, places in (
        (report.installed, wiring.installed, "INSTALLED_APPS", report.settings),
        (report.routed, wiring.routed, "urlpatterns", [report.urls]),
    ):
        if not done:
            sources = ((each, read(root, each)) for each in places if not Path(each).is_absolute())
            edits = ((each, data, new) for each, data in sources if (new := add(decoded(data), app)))
            if not (edit := next(edits, None)):
                raise ToolError(f"No file of the project assigns {what} at its top level. Add {app} to it yourself.")
            patch.add(*edit, context=0)
    if f"{path}/urls.py" in (report.urls, *patch.digests):
        raise ToolError(f"{app} holds the root URLconf, which no model may write. Set name: to another app.")
    files, digests = {k: decoded(v) for k, v in old.items()}, {k: digest(v) for k, v in old.items()}
    return Survey(app=app, files=files, digests=digests, wiring=patch, passed=report.passed, failed=[*report.failed])


def fault(name: str, source: str) -> str:
    """Why a file is not worth running, if it is not."""
    try:
        ast.parse(source, name)
        if _HIDDEN.search(source) or encoding(source.encode()) != "utf-8":
            return f"{name} has control characters or a coding line, which could hide code from a reader."
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"{name} is not valid Python: {error}\n{getattr(error, 'text', '') or ''}"[:400]
    if name.startswith("test"):
        if not (counts := review.assertions(source)):
            return f"{name} has no tests. Write a TestCase class with test_ methods."
        if empty := [test for test, count in counts.items() if not count]:
            return f"These tests assert nothing: {', '.join(empty)}."
    return ""


def trial(config: Config, root: Path, before: Survey, files: dict[str, str]) -> Trial:
    path, patch, texts = before.app.replace(".", "/"), Patch(), {}

    def add(name: str, new: str) -> None:
        old = read(root, f"{path}/{name}")
        if digest(old) != before.digests.get(name, "none"):
            raise ToolError(f"{path}/{name} changed while this run was working on it. Start a new run.")
        patch.add(f"{path}/{name}", old, new)
        texts[f"{path}/{name}"] = decoded(old), new

    def whole() -> Patch:  # the wiring comes last, so that the project works at every point of applying it
        return Patch(diff=patch.diff + before.wiring.diff, digests=patch.digests | before.wiring.digests)

    lacking = {name: text for name, text in wiring.skeleton(before.app).items() if not (root / path / name).exists()}
    if (root / path / "models.py").exists():
        lacking.pop("apps.py", None)  # it could change the type of the keys that the app has
    for name, text in (lacking | files).items():
        add(name, text)
    for name, text in files.items():
        if text != before.files[name] and (why := fault(name, text)):
            return Trial(patch=whole(), problems=[why], blamed=name)
    report = sandboxed.run(config, root, before.app, whole())
    problems = [report.error] if report.error else []
    for name, text in sorted(report.migrations.items()):
        if not re.fullmatch(r"\d{4}\w*\.py", name) or fault(name, text):
            problems.append(f"makemigrations did not write {name!r:.80}. The app's code must not write files.")
        else:
            add(f"migrations/{name}", text)
    module = f"{before.app}.{[*files][-1].removesuffix('.py').replace('/', '.')}"
    new = [f"{module}.{test}" for test in review.assertions([*files.values()][-1])]
    alike = {
        text.splitlines()[-1]: f"{test}\n{text}" for test, text in report.failed.items() if test not in before.failed
    }
    problems += [*alike.values()][:3]
    if not problems and (unrun := sorted({*new, *before.passed} - {*report.passed})):
        problems = [f"These tests were skipped or did not run, and must pass: {', '.join(unrun[:10])}."]
    return Trial(patch=whole(), flags=review.flags(texts), problems=problems, passed=len(new))
