import asyncio
import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest

from tightrein import Agent, ConfigError, ToolError, tool
from tightrein.testing import ScriptedModel, call
from tightrein.tools.mcp import McpServer

SERVER = str(Path(__file__).with_name("test_mcp_server.py"))


def by_hand(*allow, **options):
    return McpServer.stdio(sys.executable, [SERVER], allow=allow, **options)


def noted(name):
    return Path(name).read_text().split() if Path(name).exists() else []


def alive():
    def exists(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    return [pid for pid in map(int, noted("pids")) if exists(pid)]


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def use(server, name, **arguments):
    return asyncio.run(server[name](**arguments))


def unasked(server, *script):
    """Runs the script with approvals off."""
    return Agent(ScriptedModel([*script, "Done."]), tools=[tool(t, approve=False) for t in server.tools]).run("Go.")


def calls(run):
    return [each for step in run.steps for each in step.calls]


def test_the_real_git_server_reads_freely_and_commits_only_once_approved(folder):
    def git(*arguments):
        return subprocess.run(["git", "-C", repo, *arguments], check=True, capture_output=True, text=True).stdout

    repo = str(folder / "repo")
    os.mkdir(repo)
    git("init")
    git("config", "user.name", "Li")
    git("config", "user.email", "li@example.com")
    git("commit", "--allow-empty", "-m", "First")
    Path(repo, "笔记.txt").write_text("x")
    git("add", ".")
    script = [
        call("git_log", repo_path=repo),
        call("git_reset", repo_path=repo),
        call("git_commit", repo_path=repo, message="Second"),
        "Done.",
    ]
    command = ["-m", "mcp_server_git", "--repository", repo]
    with McpServer.stdio(sys.executable, command, allow=["git_log", "git_commit"], trust_hints=True) as server:
        agent = Agent(ScriptedModel(script), tools=[*server.tools])
        run = agent.run("Commit it.")
        assert [pending.tool for pending in run.pending] == ["git_commit"]
        assert git("log", "--format=%s").split() == ["First"]
        run.pending[0].approve(by="li")
        logged, reset, committed = calls(agent.resume(run.id))
    assert "First" in logged.result and "no tool 'git_reset'" in reset.result and committed.status == "ok"
    assert git("log", "--format=%s").split() == ["Second", "First"]


def test_streamable_http_sends_headers_skips_the_proxy_and_notices_a_death(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # it refuses every connection
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, SERVER, "http", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            listener.close()
            try:
                with McpServer.http(url, headers={"Authorization": "Li"}, allow=["whoami", "die"]) as server:
                    run = unasked(server, call("whoami"), call("die"))
                    with pytest.raises(ToolError, match="was not run"):
                        use(server, "whoami")
            finally:
                process.kill()
    assert calls(run)[0].result == "Li"
    assert [pending.kind for pending in run.pending] == ["unknown"] and noted("calls") == ["die"]


def test_field_case_31_servers_close_in_any_order():
    async def main():
        a = await by_hand("echo").__aenter__()
        b = await by_hand("echo").__aenter__()
        assert len(alive()) == 2
        await a.aclose()
        said = await b["echo"](text="hi")
        await asyncio.create_task(b.aclose())
        return said

    assert asyncio.run(main()) == "hi"
    assert alive() == []


def test_field_case_32_a_dead_server_ends_the_call_at_once(caplog):
    with by_hand("die", "echo", timeout=60) as server:
        began = time.monotonic()
        run = unasked(server, call("die"))
        assert time.monotonic() - began < 2
        assert [pending.kind for pending in run.pending] == ["unknown"] and "Connection closed" in caplog.text
        assert noted("calls") == ["die"]
        assert use(server, "echo", text="back") == "back"
    assert len(noted("pids")) == 2 and alive() == []


def test_a_server_that_died_while_idle_is_started_again_and_a_failed_start_sends_nothing():
    with by_hand("echo", env={"GIVEN": "open-sesame"}) as server:
        Path("refuse").touch()
        os.kill(alive()[0], signal.SIGKILL)
        assert soon(lambda: not alive())
        time.sleep(0.1)
        (refused,) = calls(unasked(server, call("echo", text="hi")))
        assert refused.status == "error" and "bad token ***" in refused.result and noted("calls") == []
        Path("refuse").unlink()
        assert use(server, "echo", text="hi") == "hi"


@pytest.mark.parametrize(
    ("options", "effect"),
    [
        ({}, "write"),
        ({"trust_hints": True}, "read"),
        ({"effects": {"echo": "idempotent"}}, "idempotent"),
        ({"trust_hints": True, "effects": {"echo": "write"}}, "write"),
    ],
)
def test_a_hint_counts_only_when_trusted(options, effect):
    with by_hand("echo", **options) as server:
        run = Agent(ScriptedModel([call("echo"), "Done."]), tools=server.tools).run("Go.")
        assert server["echo"].effect == effect
    assert (run.status, noted("calls")) == (("waiting", []) if effect == "write" else ("done", ["echo"]))


def test_a_write_that_reports_an_error_is_not_sent_again():
    with by_hand("fail") as server:
        first, _ = calls(unasked(server, call("fail"), call("fail")))
    assert first.status == "failed" and "may have had some of its effect" in first.result
    assert noted("calls") == ["fail"]


def test_an_internal_error_leaves_a_write_unknown():
    with by_hand("broken") as server:
        assert [pending.kind for pending in unasked(server, call("broken")).pending] == ["unknown"]


def test_later_changes_to_the_list_add_nothing():
    with by_hand("grow", "die") as server:
        before = server.tools
        use(server, "grow")
        with pytest.raises(ConnectionError, match="Connection closed"):
            use(server, "die")
        _, extra = calls(unasked(server, call("grow"), call("extra")))
        assert server.tools == before and "no tool 'extra'" in extra.result


def test_names_are_made_portable_and_stay_apart():
    names = ["a.b", "a_b", "9/" + "x" * 80]
    with by_hand(*names) as server, by_hand("a.b", prefix="my_") as other:
        dotted, plain, long = (each.name for each in server.tools)
        assert dotted.startswith("a_b_") and plain == "a_b" and long.startswith("_9_x") and len(long) == 64
        assert [use(server, name) for name in names] == names and other["a.b"].name == "my_a_b"


def test_the_child_inherits_no_secret(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    with by_hand("env", env={"GIVEN": "yes"}) as server:
        seen = json.loads(use(server, "env"))
    assert seen["GIVEN"] == "yes" and "OPENAI_API_KEY" not in seen


def test_a_default_of_null_is_not_sent():
    with by_hand("echo") as server:
        assert calls(unasked(server, call("echo")))[0].result == "{}"


def test_each_kind_of_content():
    png = io.BytesIO()
    PIL.Image.new("RGB", (3, 2)).save(png, "PNG")
    content = [
        {"type": "text", "text": "Look."},
        {"type": "image", "mimeType": "image/png", "data": base64.b64encode(png.getvalue()).decode()},
        {"type": "image", "mimeType": "image/png", "data": "AAAA"},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
        {"type": "resource", "resource": {"uri": "note://1", "text": "A note."}},
        {"type": "resource_link", "name": "more", "uri": "note://2"},
    ]
    with by_hand("show") as server:
        text, picture = use(server, "show", text=json.dumps({"content": content}))
        assert use(server, "show", text=json.dumps({"content": [], "structuredContent": {"n": 1}})) == '{"n":1}'
        (shown,) = calls(unasked(server, call("show", text=json.dumps({"content": content[:2]}))))
    assert shown.status == "ok" and "Look." in shown.result and content[1]["data"] not in shown.result
    assert picture.data == png.getvalue()
    assert all(part in text for part in ("Look.", "image is left out", "audio is left out", "A note.", "note://2"))


def test_threads_share_one_child_and_a_closed_server_stays_closed():
    server, words = by_hand("echo"), list("abcdefgh")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda word: use(server, "echo", text=word), words)) == words
        list(pool.map(lambda _: server.close(), words))
    with pytest.raises(ToolError, match="has been closed"):
        use(server, "echo")
    assert len(noted("pids")) == 1 and alive() == []


def test_an_abandoned_call_is_cancelled_and_closing_ends_a_waiting_one():
    async def main():
        async with by_hand("hang", "echo") as server:
            waiting = asyncio.create_task(server["hang"]())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(server["hang"](), 0.2)
            assert soon(lambda: "notifications/cancelled" in noted("notices"))
        with pytest.raises(ConnectionError, match="Connection closed"):
            await asyncio.wait_for(waiting, 2)

    asyncio.run(main())


def test_a_server_that_ignores_its_closed_input_ends_with_the_interpreter():
    program = (
        "import sys; from tightrein.tools.mcp import McpServer; assert 'mcp' not in sys.modules\n"
        f"McpServer.stdio(sys.executable, [{SERVER!r}, 'stubborn'], allow=['echo']).tools"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=25)
    assert (ended.returncode, ended.stderr, len(noted("pids")), alive()) == (0, "", 1, [])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: by_hand("ecko"), "has no tool ecko. Choose allow= from: echo, die"),
        (lambda: by_hand(), "needs a list"),
        (lambda: McpServer.stdio("x", allow="echo"), "needs a list"),
        (lambda: by_hand("echo", effects={"die": "read"}), "names die"),
        (lambda: by_hand("echo", effects={"echo": "safe"}), "effect='safe'"),
        (lambda: by_hand("echo", trust=True), "no option trust"),
        (lambda: McpServer.http("example/mcp", allow=["echo"]), "must start with http"),
        (lambda: McpServer.stdio("./absent", allow=["echo"]), "cannot be reached.*absent"),
        (lambda: McpServer.stdio("sh", ["-c", "cat >/dev/null; :"], allow=["a"], timeout=0.3), "within 0.3 s"),
    ],
)
def test_mistakes_are_named_and_leave_no_child(make, words):
    with pytest.raises(ConfigError, match=words):
        make().tools  # noqa: B018
    assert alive() == []
