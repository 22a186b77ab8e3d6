"""Runs in the sandbox, under the project's interpreter: manage.py's check, makemigrations and test, and a report."""

import contextlib
import io
import json
import os
import runpy
import site
import sys
import traceback
import unittest
from importlib import import_module, util
from pathlib import Path
from typing import Any

report: "dict[str, Any]" = {"passed": [], "failed": {}}


class Result(unittest.TextTestResult):
    def addSuccess(self, test: unittest.TestCase) -> None:
        report["passed"].append(test.id())

    def stopTestRun(self) -> None:
        report["failed"] = {test.id(): text[-6000:] for test, text in self.errors + self.failures}


def manage(*arguments: str) -> None:
    sys.argv, said = ["manage.py", *arguments], io.StringIO()
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            runpy.run_path("manage.py", run_name="__main__")
    except SystemExit as ended:
        if ended.code and not report["failed"]:
            raise RuntimeError(f"manage.py {arguments[0]} failed:\n{said.getvalue()[-3000:]}") from None


def main(app: str, migrate: bool, tests: "list[str] | None") -> None:
    conf, runner = import_module("django.conf"), import_module("django.test.runner").DiscoverRunner
    load, label, folder = conf.Settings.__init__, app.rpartition(".")[2], Path(*app.split("."))

    def throw_away(self: Any, module: str) -> None:
        load(self, module)
        modules = [sys.modules[module], *sys.modules.values()]
        report["settings"] = [each.__file__ for each in modules if "INSTALLED_APPS" in getattr(each, "__dict__", ())]
        memory = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        self.DATABASES = {alias: dict(memory) for alias in ("default", *self.DATABASES)}
        self.CACHES = {alias: {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"} for alias in self.CACHES}
        self.LOGGING, self.MEDIA_ROOT, self.TEST_RUNNER = {}, "/tmp/media", "django.test.runner.DiscoverRunner"

    conf.Settings.__init__, runner.get_resultclass = throw_away, lambda self: Result
    manage("check")
    report["urls"], report["routed"] = import_module(conf.settings.ROOT_URLCONF).__file__, f"{app}.urls" in sys.modules
    apps = import_module("django.apps").apps
    own = next((each for each in apps.get_app_configs() if each.name == app), None)
    origin = getattr(util.find_spec(app), "origin", None) or os.getcwd()
    report["installed"], report["labels"] = bool(own), list(apps.app_configs)
    report["taken"] = not origin.startswith(os.getcwd()) or (not own and label in apps.app_configs)
    if migrate and own:
        old = set(folder.glob("migrations/*.py"))
        manage("makemigrations", own.label, "--noinput", "--no-header")
        report["migrations"] = {each.name: each.read_text() for each in set(folder.glob("migrations/*.py")) - old}
    if tests is not None:
        manage("test", "--noinput", *tests)


if __name__ == "__main__":
    request, out = json.loads(Path(sys.argv[1]).read_text()), os.fdopen(os.dup(1), "w")
    for stream in (1, 2):  # what the project prints is no part of the report
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.chdir(request.pop("root"))
    os.environ.update(request.pop("env"))
    sys.path[0] = os.getcwd()
    for each in request.pop("sites"):
        site.addsitedir(each)
    try:
        main(**request)
    except Exception:
        report["error"] = traceback.format_exc()
    print(json.dumps(report), file=out, flush=True)
    os._exit(0)  # a thread that a test left must not hold it up
