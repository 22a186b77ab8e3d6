import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from served import TOKEN, Process, until
from terminal import cli

from tightrein import ConfigError
from tightrein.cli import new, targets

SAMPLE = "Using the bundled support and its sample"


def edited_project():
    new.new(Path("my-shop"), "support")
    sentences = Path("my-shop/my_shop/sentences.py")
    sentences.write_text(sentences.read_text().replace("I cannot find order", "EDITED"))


def test_the_printed_commands_work():
    made = cli("new", "my-shop", "--from", "support")
    go, run, *_ = made.stderr.splitlines()[1:]
    assert "en/refunds.md" in subprocess.run(f"{go} && {run}", shell=True, capture_output=True, text=True).stdout
    names = ".gitignore .tightrein README.md app.py cases.yaml my_shop policies support.yaml"
    assert (os.listdir(), sorted({*os.listdir("my-shop")} - {"__pycache__"})) == (["my-shop"], names.split())


@pytest.mark.parametrize(
    ("inside", "target"),
    [(False, "my-shop/app.py"), (False, "my-shop/support.yaml"), (True, "support"), (True, "app")],
)
def test_every_way_to_run_a_project_runs_its_own_code(monkeypatch, inside, target):
    edited_project()
    monkeypatch.chdir("my-shop" if inside else ".")
    assert cli("run", target, "Refund B2002").stdout.startswith("EDITED B2002")


def test_a_config_in_a_project_that_names_the_bundled_app_is_told_so():
    edited_project()
    Path("my-shop/other.yaml").write_text("app: support\npolicies: policies\n")
    assert "write app: ./my_shop in other.yaml" in cli("run", "my-shop/other.yaml", "Refund B2002").stderr


def test_a_project_is_evaluated_and_served_from_another_folder(folder):
    edited_project()
    Path("cases.yaml").write_text("- {input: Refund B2002, contains: EDITED, never: pay_refund}")
    assert cli("eval", "my-shop/app.py", "cases.yaml").returncode == 0
    with Path("my-shop/support.yaml").open("a") as config:
        config.write("schedule: {cron: '* * * * * *', input: Refund B2002}")
    service = Process("serve", "my-shop/app.py", log=folder / "log")
    try:
        service.said("Serving desk at")
        until(lambda: "EDITED" in cli("runs", "--json").stdout)
    finally:
        service.kill()


@pytest.mark.parametrize(
    ("name", "app", "message"),
    [
        ("shop", "suport", "no app 'suport'. Use one of .*support"),
        ("shop", "", "--from: .*support"),
        ("taken", "support", "already there"),
        ("taken.yaml", "support", "already there"),
        ("no/shop", "support", "cannot be made"),
        *((name, "support", "English letters") for name in ("2shop", "my shop", "a.b", "店")),
        *((name, "support", "Try my-") for name in ("email", "yaml", "tightrein", "class", "app", "Policies")),
    ],
)
def test_a_bad_name_or_app_is_refused_and_nothing_is_written(name, app, message):
    Path("taken").mkdir()
    Path("taken.yaml").symlink_to("nowhere")
    with pytest.raises(ConfigError, match=message):
        new.new(Path(name), app)
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken.yaml"]


def test_a_copy_that_fails_half_way_leaves_nothing():
    limited = ["sh", "-c", 'ulimit -f 4 && exec "$@"', "sh", sys.executable, "-B", "-m", "tightrein"]
    done = subprocess.run([*limited, "new", "shop", "--from", "support"], capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stderr, os.listdir()) == (2, True, [])


def test_a_run_stays_with_the_sample_or_the_config_that_it_began_on():
    first = cli("run", "support", "Refund A1004", "--id", "t")
    assert (first.returncode, first.stderr.count(SAMPLE), cli("approve", "t").returncode) == (3, 1, 0)
    assert "bundled sample input: 2" in cli("new", "support.yaml", "--from", "support").stderr
    Path("support.yaml").write_text(Path("support.yaml").read_text() + "language: zh\n")
    for words in (["resume", "support", "t"], ["run", "support", "Refund A1004", "--id", "t"]):
        refused = cli(*words)
        assert "began on support@sample" in refused.stderr and SAMPLE not in refused.stderr
    assert cli("resume", "t").stdout == "We have refunded ¥399.00 for order A1004.\n"


def test_a_service_on_a_config_leaves_a_run_that_was_queued_on_the_sample(folder):
    service = Process("serve", "support", "--slots", 0, log=folder / "first")
    try:
        run = {"agent": "desk", "input": "Refund A1006", "id": "t"}
        httpx2.post(f"{service.url}/runs", json=run, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False)
    finally:
        service.kill()
    new.new(Path("support.yaml"), "support")
    worker = Process("worker", "support", log=folder / "second")
    try:
        worker.said("began on support@sample")
    finally:
        worker.kill()
    assert cli("resume", "t").stdout == "We have refunded ¥59.00 for order A1006.\n"


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("# 店铺\r\napp: support\r\npolicies: 政策\r\n", "utf-16", None),
        ("app: 'support' # 店铺\rpolicies: 政策\r", "utf-8-sig", None),
        ('{"app": "support", "policies": "政策"}', "utf-8", None),
        ("app: support\npolicies: 政策\n", "gbk", "line 2: .*Save the file as UTF-8"),
        ("policies: 政策\n", "utf-8", "begin it with the line app: NAME"),
        ("app：support\n# 店铺\npolicies: 政策\n", "utf-8", "line 1: .*full-width colon"),
        ("app:\xa0support\n# 店铺\npolicies: 政策\n", "utf-8", "line 1: .*no-break space"),
        ("app:\npolicies: 政策\n", "utf-8", "no app ''. Use one of"),
        ("app: Support\npolicies: 政策\n", "utf-8", None),
        ("app: suport\n", "utf-16", "no app 'suport'"),
        ("app: ./gone\n", "utf-8", "no file .*gone"),
    ],
)
def test_an_apps_config_is_recognised_however_it_was_saved(text, encoding, message):
    Path("政策").mkdir()
    Path("my.yml").write_bytes(text.encode(encoding))
    with pytest.raises(ConfigError, match=message) if message else contextlib.nullcontext():
        assert targets.load("my.yml")[0].name == "desk"
