import re
import sys
from pathlib import Path

import pytest

from tightrein import ConfigError
from tightrein.cli import new, targets
from tightrein.insight.cases import read_cases
from tightrein.insight.reach import reach, refuse_unknown
from tightrein.kit import sample

APPS = ["content", "digest", "inbox", "inspection", "research", "scaffold", "support"]


def test_the_manual_lists_every_app():
    page = (Path(__file__).parents[2] / "docs/apps.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"(?m)^\| \[`(\w+)`\]", page)) == sorted(targets.READY) == APPS


@pytest.mark.parametrize("app", APPS)
def test_a_project_has_its_own_code_and_its_cases_fit_it(app, folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    new.new(Path(f"my-{app}"), app)
    try:
        found, _ = targets.load(f"my-{app}/app.py")
    finally:
        sys.modules.pop("app", None)
    assert Path(sys.modules[f"my_{app}"].__file__).is_relative_to(folder)
    assert [path for path in folder.rglob("*.py") if b"tightrein.apps" in path.read_bytes()] == []
    for case in read_cases(f"my-{app}/cases.yaml"):
        refuse_unknown(case, reach(found), ())


def test_what_a_project_writes_is_ignored_and_cannot_be_its_package():
    new.new(Path("mine"), "inbox")
    assert "/outbox" in Path("mine/.gitignore").read_text().split()
    with pytest.raises(ConfigError, match="already has"):
        new.new(Path("outbox"), "inbox")


@pytest.mark.parametrize("app", APPS)
def test_a_starter_config_is_one_file_and_means_what_the_sample_does(app):
    new.new(Path("mine.yaml"), app)
    read = targets.ready(app).Config.read
    assert (read("mine.yaml"), [*Path().iterdir()]) == (read(sample(app)), [Path("mine.yaml")])
