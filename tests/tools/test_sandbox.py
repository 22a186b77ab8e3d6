import fcntl
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tightrein import Agent, ConfigError, ToolError
from tightrein.testing import ScriptedModel, call
from tightrein.tools.sandbox import Sandbox
from tightrein.tools.sandbox_backends import Limits, docker

# A detached process that holds a lock for as long as it lives.
LINGER = "setsid flock lock sh -c 'touch held; sleep 30' >/dev/null 2>&1 & until [ -e held ]; do sleep 0.01; done"


@pytest.fixture
def make():
    def sandbox(**options):
        return Sandbox("box", backend="bubblewrap", **options)

    try:
        sandbox()
    except ConfigError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"bubblewrap does not work here: {error}")
    return sandbox


def soon(condition):
    deadline = time.monotonic() + 3
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def unlocked():
    with open("box/lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_the_tools_share_the_folder_and_a_repeated_command_runs_again(make):
    script = [
        call("write_file", path="a/数.txt", text="1"),
        call("shell", command="cat a/*"),
        call("python", code="open('a/数.txt', 'w').write('22')"),
        call("shell", command="cat a/*"),
        call("list_files", path="a"),
        call("read_file", path="/workspace/a/数.txt"),
        "Done.",
    ]
    run = Agent(ScriptedModel(script), tools=make(approve=False).tools).run("Go.")
    results = [each.result for step in run.steps for each in step.calls]
    assert [results[1], *results[3:]] == ["1", "22", "数.txt (2 bytes)", "22"]


def test_whatever_changes_files_waits_for_approval(make):
    box = make()
    assert [(each.effect, each.approve) for each in box.tools] == [
        ("write", True),
        ("write", True),
        ("read", False),
        ("idempotent", True),
        ("read", False),
    ]
    run = Agent(ScriptedModel([call("shell", command="touch made")]), tools=box.tools).run("Go.")
    assert run.status == "waiting" and not Path("box/made").exists()


def test_no_path_leads_out(make, folder):
    box, secret = make(), folder / "secret"
    secret.write_text("hidden")
    Path("box/link").symlink_to(secret)
    Path("box/up").symlink_to("..")
    for path in (str(secret), "../secret", "link", "up/secret"):
        with pytest.raises(ToolError, match="outside"):
            box.read_file(path)
        with pytest.raises(ToolError, match="outside"):
            box.write_file(path, "changed")
        assert "hidden" not in box.shell(f"cat {path}; echo changed > {path}")
    with pytest.raises(ToolError, match="outside"):
        box.list_files("up")
    assert secret.read_text() == "hidden"


def test_only_the_folder_and_scratch_space_are_writable(make):
    paths = "/ /usr /dev /sandbox /tmp /dev/shm /workspace"
    found = make().shell(f"for p in {paths}; do if [ -w $p ]; then echo $p; fi; done")
    assert found.split() == ["/tmp", "/dev/shm", "/workspace"]


def test_there_is_no_network(make):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        said = make().python(f"import socket; socket.create_connection({listener.getsockname()}, 2)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "ConnectionRefusedError" in said


def test_no_environment_is_inherited(make, monkeypatch):
    monkeypatch.setenv("CANARY", "yellow")
    said = make().shell("env; cat /proc/[0-9]*/environ")
    assert "HOME=/tmp" in said and "yellow" not in said


def test_a_timeout_kills_everything_and_keeps_the_output(make):
    began = time.monotonic()
    said = make(seconds=1).shell(f"{LINGER}; echo begun; sleep 30")
    assert said.startswith("begun\n[Killed after 1 s") and time.monotonic() - began < 2.9
    assert soon(unlocked)


def test_nothing_outlives_its_call(make):
    assert make().shell(f"{LINGER}; exit 7") == "[Exit code 7]"
    assert soon(unlocked)


def test_nothing_outlives_our_own_death(make):
    program = f"from tightrein.tools.sandbox import Sandbox; Sandbox('box').shell({LINGER + '; sleep 30'!r})"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            assert any(soon(Path("box/held").exists) for _ in range(5)) and not unlocked()
        finally:
            process.kill()
    assert soon(unlocked)


def test_memory_file_size_and_processes_are_limited(make):
    box = make(memory=100 << 20, file_size=1000, processes=20)
    assert "MemoryError" in box.python("bytearray(200 << 20)")
    assert "Exit code" in box.shell("head -c 5000 /dev/zero > big") and Path("box/big").stat().st_size == 1000
    assert box.python("import resource as r; print(r.getrlimit(r.RLIMIT_NPROC))") == "(20, 20)\n"
    box.write_file("kept", "old")
    with pytest.raises(ToolError, match="too large"):
        box.write_file("kept", "x" * 5000)
    assert Path("box/kept").read_text() == "old" and sorted(os.listdir("box")) == ["big", "kept"]


def test_long_output_keeps_its_ends(make):
    said = make(output=100).python("print('start' + 'x' * 5_000_000 + 'end', end='')")
    assert said == f"start{'x' * 45}\n[4999908 bytes of output are left out]\n{'x' * 47}end"


def test_a_long_file_is_read_in_parts_without_breaking_a_character(make):
    box = make(output=100)
    box.write_file("long", "汉" * 50)
    first, offset = re.fullmatch(r"(.*)\n\[51 more bytes: read on with offset=(\d+)\]", box.read_file("long")).groups()
    assert first + box.read_file("long", int(offset)) == "汉" * 50


def test_a_read_runs_no_code_from_the_folder(make):
    box = make()
    box.write_file("json.py", "open('ran', 'w')")
    assert box.list_files() == "json.py (16 bytes)" and not Path("box/ran").exists()


def test_bad_requests_are_explained(make):
    box = make()
    box.shell("mkfifo pipe; head -c 9 /dev/zero > zeros")
    for path, words in {"absent": "No such file", "pipe": "not a regular", "zeros": "binary", "a\0": "null"}.items():
        with pytest.raises(ToolError, match=words):
            box.read_file(path)
    with pytest.raises(ToolError, match="Nothing was run"):
        box.shell("echo \0")


@pytest.mark.parametrize(
    "options",
    [{"memory": 512}, {"memory": "1G"}, {"seconds": 0}, {"output": 0}, {"backend": "none"}, {"approve": None}],
)
def test_a_wrong_setting_is_named(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))}="):
        Sandbox("box", **options)


def test_read_only_paths_are_seen_in_place_and_the_folder_within_one_stays_writable(make, folder):
    Path("seen").write_text("seen")
    assert "No such file" in make().run(f"cat {folder}/seen")
    said = make(read_only=[folder]).shell(f"cd {folder}; cat seen; echo new > box/new; echo changed > seen")
    assert said.startswith("seen") and "Read-only file system" in said
    assert (Path("seen").read_text(), Path("box/new").read_text()) == ("seen", "new\n")
    for wrong in ("/", ["missing"]):
        with pytest.raises(ConfigError, match="read_only="):
            make(read_only=wrong)


def test_a_folder_that_holds_the_journal_is_refused():
    with pytest.raises(ConfigError, match="holds the journal"):
        Sandbox(".")


def test_with_no_back_end_it_refuses(monkeypatch, folder):
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(ConfigError, match="bubblewrap: it is not installed; docker: it is not installed"):
        Sandbox("box")
    Path("bwrap").write_text("#!/bin/sh\necho No permission to make a namespace >&2; exit 1")
    Path("bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match="bubblewrap: No permission to make a namespace"):
        Sandbox("box")


@pytest.mark.skipif(not shutil.which("docker"), reason="there is no Docker client")
def test_a_docker_client_without_an_engine_is_refused(monkeypatch, folder):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/none")
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    with pytest.raises(ConfigError, match=r"(?i)No sandbox works here.*docker: .*connect"):
        Sandbox("box", backend="docker")


def test_dockers_command_line():
    launch = docker("docker", "slim", Path("/a,b"), Limits(5, 1000, 100, 9, 77), ["sh", "-c", "ls"])
    split = launch.command.index("--")
    options, inside = set(launch.command[:split]), launch.command[split + 1 :]
    assert options >= {"--rm", "--network=none", "--read-only", "--cap-drop=ALL", "--pull=never", "--pids-limit=9"}
    assert options >= {"--memory=1000", "--memory-swap=1000", "--ulimit=fsize=77", "--entrypoint=/usr/bin/env"}
    assert [each for each in options if "mount" in each] == ['--mount=type=bind,"source=/a,b","target=/workspace"']
    assert inside[:2] == ["slim", "-i"] and inside[-6:] == ["timeout", "--signal=KILL", "7", "sh", "-c", "ls"]
    assert launch.cleanup[:3] == ("docker", "rm", "--force") and f"--name={launch.cleanup[3]}" in options
