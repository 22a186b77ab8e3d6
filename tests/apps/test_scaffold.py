import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from loopback import says

from tightrein import Budget, ConfigError, RunFailed, Sandbox
from tightrein.apps import scaffold
from tightrein.apps.scaffold import Config, make
from tightrein.testing import check

SAMPLE = Path(scaffold.__file__).parent / "sample"
GOOD = {
    "models.py": """from django.db import models


class Note(models.Model):
    text = models.CharField(max_length=200)
""",
    "views.py": """from django.contrib.auth.decorators import login_required
from django.http import JsonResponse

from notes.models import Note


@login_required
def add(request):
    return JsonResponse({"id": Note.objects.create(text=request.POST["text"]).id})
""",
    "urls.py": """from django.urls import path

from notes import views

urlpatterns = [path("add/", views.add)]
""",
    "tests.py": """from django.contrib.auth.models import User
from django.test import TestCase


class Notes(TestCase):
    def test_add(self):
        self.client.force_login(User.objects.create(username="u"))
        self.assertEqual(self.client.post("/notes/add/", {"text": "好"}).json(), {"id": 1})
""",
}
BROKEN = GOOD["views.py"].replace("objects", "object")


@pytest.fixture(autouse=True)
def project(folder):
    try:
        Sandbox("probe", backend="bubblewrap")
    except ConfigError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"bubblewrap does not work here: {error}")
    return Path(shutil.copytree(SAMPLE / "project", folder / "site"))


def coder(blame="views.py", **versions):
    """Gives the versions of each file in turn, and then the last again."""

    def reply(request):
        system, asked = request["messages"][0]["content"], request["messages"][-1]["content"]
        if system.startswith("Name a new"):
            return '{"name": "notes"}'
        if system.startswith("A Django app fails"):
            return json.dumps({"files": [blame]})
        name = re.sub(r"test_\d", "tests", re.search(r"^Write (\w+)\.py of the app", asked, re.MULTILINE)[1])
        left = versions.get(name) or [GOOD[f"{name}.py"]]
        return f"Here it is.\n```python\n{left.pop(0) if len(left) > 1 else left[0]}```"

    return reply


def app(server, **keys):
    return make(Config(**{"project": "site", "model": server.model(), "name": "notes", **keys}))


def tree(folder):
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def cli(*arguments, before="", **options):
    program = f"{before}\nfrom tightrein.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, input="", **options
    )


def test_a_failure_is_mended_and_exactly_the_approved_diff_is_applied(serve, project):
    settings = project / "mysite/settings.py"
    settings.write_bytes(b"\xef\xbb\xbf" + settings.read_bytes().replace(b"\n", b"\r\n"))
    settings.chmod(0o600)
    (project / "test_old.py").write_text("import unittest\nclass Old(unittest.TestCase):\n def test_it(self): 1 / 0\n")
    with closing(sqlite3.connect(project / "db.sqlite3")) as db:
        db.execute("create table mine (x)")
    server, was = serve(coder(views=[BROKEN, GOOD["views.py"]])), tree(project)

    run = app(server, name=None).run("Users add notes.")
    shown = run.pending[0].arguments
    assert run.status == "waiting" and tree(project) == was
    assert "not counted: test_old.Old.test_it" in shown["summary"]
    assert "[DATABASE, write] + notes/views.py:9" in shown["summary"]
    assert Path(shown["saved"]).read_text().endswith(shown["diff"])
    failure = server.requests[-1]["messages"][-1]["content"].partition("Failure:")[2]
    assert 'File "notes/views.py", line 9' in failure and "has no attribute 'object'" in failure
    assert "site-packages" not in failure and "ZeroDivision" not in failure
    assert {request["temperature"] for request in server.requests} == {0.1}
    assert not any(b"sample-only" in data for data in tree(Path(".tightrein")).values())

    run.pending[0].approve()
    shutil.rmtree("scaffold-out")
    assert app(serve([]), name=None).resume(run.id).output.startswith("Applied")
    now, added = tree(project), b'sessions",\r\n    "notes",\r\n'
    assert {name for name in now if now[name] != was.get(name)} == set(shown["digests"])
    assert now["mysite/settings.py"] == was["mysite/settings.py"].replace(b'sessions",\r\n', added)
    assert settings.stat().st_mode & 0o777 == 0o600 and now["db.sqlite3"] == was["db.sqlite3"]
    assert all(now[f"notes/{name}"].decode() == text for name, text in GOOD.items())
    assert b"CreateModel" in now["notes/migrations/0001_initial.py"]


def test_a_kill_in_the_middle_of_applying_is_completed_on_resume(serve, folder):
    server, sample = serve(coder()), tree(SAMPLE / "project")
    env = os.environ | {"TIGHTREIN_MODEL": "test-model", "TIGHTREIN_BASE_URL": server.url}
    assert "Waiting for approval" in (first := cli("run", "scaffold", "--id", "r", env=env)).stdout + first.stderr
    make(Config(project="site", model=server.model())).get("r").pending[0].approve()
    kill = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename' and str(args[1]).endswith('views.py') "
        "and os.kill(os.getpid(), 9))"
    )
    assert cli("resume", "r", before=kill, env=env).returncode == -signal.SIGKILL
    copy, asked = folder / "scaffold-project", len(server.requests)
    assert (copy / "notes/models.py").exists() and not (copy / "notes/views.py").exists()
    assert tree(copy)["mysite/settings.py"] == sample["mysite/settings.py"]
    assert "Applied" in cli("resume", "r", env=env).stdout and len(server.requests) == asked
    assert not list(copy.rglob("*.draft")) and tree(SAMPLE / "project") == sample
    assert tree(copy)["mysite/settings.py"].count(b'"notes"') == 1
    assert tree(copy)["notes/views.py"].decode() == GOOD["views.py"]


def test_the_samples_cases_tell_a_good_model_from_a_bad_one(serve):
    def sample(script):
        return make(Config.read(SAMPLE / "scaffold.yaml").model_copy(update={"model": serve(script).model()}))

    assert check(sample(coder()), SAMPLE / "cases.yaml").pass_rate == 1
    with pytest.raises(AssertionError, match="没有权限检查"):
        check(sample(coder(views=[GOOD["views.py"].replace("@login_required\n", "")])), SAMPLE / "cases.yaml")
    assert not Path("scaffold-project").exists() and not Path("scaffold-out").exists()


def test_the_code_sees_no_secret_and_writes_only_in_its_app(serve, project, monkeypatch):
    (project / ".env").write_text("KEY=hush")
    (project / "secrets.json").write_text("hush")
    (project / "live").write_bytes(b"SQLite format 3\0")
    Path("outside").write_text("hush")
    (project / "link").symlink_to(Path("outside").absolute())
    monkeypatch.setenv("MY_TOKEN", "hush")
    with (project / "mysite/settings.py").open("a") as file:
        file.write("import os\nSECRET_KEY = os.environ['KEY']\nDATABASES['default']['ENGINE'] = 'no.such.engine'\n")
    looks = f"""
    def test_confined(self):
        import os, socket
        for name in (".env", "secrets.json", "live", "link", {str(project)!r}):
            self.assertFalse(os.path.exists(name), name)
        self.assertNotIn("MY_TOKEN", os.environ)
        self.assertEqual([name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))], [])
        self.assertRaises(OSError, open, "mysite/urls.py", "a")
        open("notes/stray.py", "w").close()
"""
    server = serve(coder(tests=[GOOD["tests.py"] + looks]))
    with pytest.raises(RunFailed, match=r"(?s)before any change.*KeyError: 'KEY'.*env:"):
        app(server).run("Notes.")
    assert server.requests == []
    run = app(server, env={"KEY": "stand-in"}, mends=0).run("Notes.")
    assert run.status == "waiting", run.text
    assert "notes/stray.py" not in run.pending[0].arguments["digests"]


@pytest.mark.parametrize("split", [False, True])
def test_a_real_projects_secrets_reach_neither_the_model_nor_the_journal(serve, split):
    subprocess.run([sys.executable, "-m", "django", "startproject", "shop"], check=True)
    base = Path("shop/shop/settings.py")
    text = base.read_text() + "DATABASES['default']['PASSWORD'] = 'hush-db'\n"
    if split:
        base.unlink()
        (base := Path("shop/shop/settings/base.py")).parent.mkdir()
        base.with_name("__init__.py").write_text("from .dev import *\n")
        base.with_name("dev.py").write_text("from .base import *\nINSTALLED_APPS = INSTALLED_APPS + []\n")
        base.with_name("prod.py").write_text("from .base import *\nEMAIL_HOST_PASSWORD = 'hush-mail'\n")
    base.write_text(text)
    base.with_suffix(".py.orig").write_text(text)
    shows = """
    def test_shows(self):
        import pathlib, re
        from django.conf import settings
        text = "".join(each.read_text() for each in pathlib.Path("shop").rglob("*.py*"))
        self.assertFalse([settings.SECRET_KEY, *re.findall("(?:SECRET_KEY|PASSWORD'?]?) = .*", text)])
"""
    server = serve(coder(tests=[GOOD["tests.py"] + shows]))
    assert app(server, project="shop", name=None, mends=1).run("Notes.").status == "handed_off"
    seen = json.dumps(server.requests).encode() + b"".join(tree(Path(".tightrein")).values())
    assert b"SECRET_KEY = 'xxx" in seen and b"hush" not in seen and b"django-insecure" not in seen
    (run := (flow := app(serve(coder()), project="shop")).run("Notes.")).pending[0].approve()
    assert flow.resume(run.id).status == "done"
    assert base.read_text().replace('    "notes",\n', "") == text != base.read_text()


@pytest.mark.parametrize(
    ("tests", "why"),
    [
        (["import os\n"], "has no tests"),
        ([GOOD["tests.py"], GOOD["tests.py"].replace("test_add", "test_other")], "no attribute 'object'"),
        ([GOOD["tests.py"], GOOD["tests.py"].replace("self.assertEqual", "return\n        print")], "no attribute"),
        ([GOOD["tests.py"].replace("self.client.force", "self.skipTest('x')\n        self.client.force")], "skipped"),
    ],
    ids=["none", "deleted", "emptied", "skipped"],
)
def test_work_that_never_passes_is_kept_and_not_offered(serve, project, tests, why):
    was = tree(project)
    run = app(serve(coder("tests.py", views=[BROKEN], tests=tests)), mends=len(tests) - 1).run("用户可以添加笔记")
    assert (run.status, len(run.pending), tree(project)) == ("handed_off", 0, was)
    assert "不提交审批" in run.text and why in run.text
    assert "+class Note(" in next(Path("scaffold-out").iterdir()).read_text()


def test_a_spent_budget_keeps_the_draft_and_more_budget_mends_on(serve):
    script = coder(views=[BROKEN, GOOD["views.py"]])
    flow = app(serve(lambda request: says(script(request), usage=(1000, 200))), budget=Budget(tokens=6500))
    run = flow.run("Notes.")
    assert (run.status, run.reason) == ("stopped", "tokens") and "The diff is kept" in run.text
    assert flow.resume(run.id, budget=Budget(tokens=50_000)).status == "waiting"


def test_a_reply_cut_off_after_its_file_is_used_and_one_cut_off_within_it_is_mended(serve):
    def rambling(request):
        text = coder()(request)
        return says(text.removesuffix("```") if len(server.requests) == 2 else f"{text}\nAlso", finish="length")

    run = app(server := serve(rambling)).run("Notes.")
    assert run.status == "waiting" and len(server.requests) == 5
    assert "views.py is not valid Python" in server.requests[-1]["messages"][-1]["content"]
    run.pending[0].approve()
    assert app(server).resume(run.id).status == "done" and len(server.requests) == 5


def test_a_named_app_keeps_its_tests_and_a_file_changed_since_is_refused(serve, project):
    (first := app(serve(coder())).run("Notes.")).pending[0].approve()
    app(serve([])).resume(first.id)
    lossy = GOOD["models.py"].replace("text = models.CharField(max_length=200)", "pass")
    views = GOOD["views.py"].replace('text=request.POST["text"]', "")
    flow = app(serve(coder(models=[lossy], views=[views.replace("add(request)", "add()"), views])))
    run = flow.run("Notes have no text.")
    shown = run.pending[0].arguments
    assert "can lose data] + notes/migrations/0002_remove_note_text.py" in shown["summary"]
    assert {Path(each).name for each in shown["digests"]} == {
        "models.py",
        "views.py",
        "test_2.py",
        "0002_remove_note_text.py",
    }
    (project / "notes/views.py").write_text("# mine\n")
    was = tree(project)
    run.pending[0].approve()
    run = flow.resume(run.id)
    assert run.status == "handed_off" and "notes/views.py changed after" in run.text and tree(project) == was


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"project": "probe"}, "no manage.py"),
        ({"python": "site/manage.py"}, "does not run as a Python"),
        ({"python": "bare/bin/python"}, r'pip install "\.\[scaffold\]"'),
        ({"python": "bare/bin/python", "name": None}, "Django is missing"),
        ({"name": "json"}, "already the name"),
        ({"name": "mysite"}, "root URLconf"),
        ({"name": "linked"}, "symbolic link"),
    ],
)
def test_a_mistake_is_named_before_a_model_is_paid(serve, project, keys, why):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    (project / "linked").symlink_to(Path("probe").absolute())
    with pytest.raises(RunFailed, match=why):
        app(serve([]), **keys).run("Notes.")
