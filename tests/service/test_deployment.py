"""No container is started here. What the files name is checked against the program."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from postgres import sql
from served import serving, until

from tightrein import ask, step, workflow

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
FILES = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
OBJECTS = [each for file in FILES for each in yaml.safe_load_all(file.read_text())]
PODS = {each["metadata"]["name"]: each["spec"]["template"]["spec"] for each in OBJECTS if each["kind"] == "Deployment"}
APP = "from tightrein import workflow\n@workflow\nasync def echo(text: str) -> str:\n    return text\n"


def option(words, name):
    return float(words[words.index(name) + 1])


@pytest.mark.parametrize(("name", "said"), [("api", "Serving"), ("worker", "Working on")])
def test_each_command_starts_and_the_health_check_tells_a_server_that_answers(name, said, start):
    words = PODS[f"tightrein-{name}"]["containers"][0]["args"]
    assert [word.replace("${APP_TARGET:-app.py}", "app.py") for word in COMPOSE[name]["command"]] == words
    (process := start(words[0], APP, *words[2:])).said(said)
    if name == "api":
        check = json.loads(re.search(r"HEALTHCHECK.*\n *CMD (.*)", DOCKERFILE)[1])
        env = os.environ | {"TIGHTREIN_PORT": process.url.rpartition(":")[2]}
        assert subprocess.run([sys.executable, *check[1:]], env=env).returncode == 0
        assert repr(PODS["tightrein-api"]["containers"][0]["readinessProbe"]["httpGet"]["path"]) in check[2]


def test_every_variable_is_one_that_the_program_reads():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    read = {*re.findall(r"TIGHTREIN_(\w+)", source), *re.findall(r'_option\(\s*"(\w+)"', source)}
    files = [*FILES, ROOT / "Dockerfile", ROOT / "deploy/compose.yaml", ROOT / "docs/deployment.md"]
    assert {name for file in files for name in re.findall(r"TIGHTREIN_(\w+)", file.read_text())} <= read


def test_a_worker_has_time_to_drain_and_finish_a_write():
    pod = PODS["tightrein-worker"]
    needed = option(pod["containers"][0]["args"], "--drain") + 60  # a tool's default timeout
    assert min(pod["terminationGracePeriodSeconds"], int(COMPOSE["worker"]["stop_grace_period"][:-1])) > needed


def test_the_build_copies_only_what_exists_and_is_let_in():
    copied = {name for line in re.findall(r"^COPY (?!--)(.*) ", DOCKERFILE, re.MULTILINE) for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)


def test_the_scaler_counts_queued_and_running_runs_but_not_parked_ones(postgres, folder):
    def hold() -> None:
        until((folder / "go").exists)

    @workflow
    async def job(what: str) -> None:
        await (ask("Why?") if what == "park" else step(hold))

    (scaler,) = (each["spec"] for each in OBJECTS if each["kind"] == "ScaledObject")
    query = scaler["triggers"][0]["metadata"]["query"]
    assert scaler["scaleTargetRef"]["name"] in PODS
    with serving(job, slots=1) as host:
        for id, status in (("park", "waiting"), ("first", "running"), ("second", "queued")):
            host.call(host.submit(job._claim(id, id, None, None, None, None)))
            until(lambda id=id, status=status: job.get(id).status == status)
        assert sql(postgres, query) == [(2,)]
        (folder / "go").touch()
        until(lambda: sql(postgres, query) == [(0,)])
