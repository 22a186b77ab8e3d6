import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from loopback import calls, says

PROJECT = Path(__file__).resolve().parents[1]


def do(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, input="", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs from the package index; set CI=true to run it")
def test_the_app_runs_with_no_extra_from_a_wheel_and_from_a_git_url(serve, folder):
    source = folder / "source"
    shutil.copytree(PROJECT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    do(*git, "init"), do(*git, "add", "."), do(*git, "commit", "-m", "test")
    do(sys.executable, "-m", "venv", "venv")
    pip, tightrein = folder / "venv/bin/pip", folder / "venv/bin/tightrein"
    do(pip, "wheel", "--no-deps", source)
    apps = [path for path in source.glob("src/tightrein/apps/**/*") if path.is_file()]
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:  # a build leaves out what .gitignore matches
        assert {path.relative_to(source / "src").as_posix() for path in apps} - {*wheel.namelist()} == set()

    for package, order in ((next(folder.glob("*.whl")), "A1001"), (f"git+{source.as_uri()}", "A1005")):
        do(pip, "install", package)
        server = serve([calls("reship", order_id=order), calls("answer_customer")])
        env = os.environ | {"TIGHTREIN_MODEL": "a-model-with-no-listed-price", "TIGHTREIN_BASE_URL": server.url}
        command = [tightrein, "run", "support:parcel", f"{order} is lost", "--id", order]
        parked = subprocess.run(command, env=env, input="", capture_output=True, text=True)
        assert (parked.returncode, "parcel on a-model-with-no-listed-price" in parked.stderr) == (3, True)
        do(tightrein, "approve", order)
        assert f"replacement for order {order}" in do(tightrein, "resume", order, env=env)
        local = subprocess.run([*command[:-1], f"local-{order}"], input="", capture_output=True, text=True)
        assert (local.returncode, 'needs the extra "local"' in local.stderr) == (1, True)
        assert "en/refunds.md" in do(tightrein, "run", "support", "How long do refunds take?")
        assert "zh/buying.md" in do(tightrein, "run", "support", "怎么开发票？")
        server = serve([says("No.")] * 12)  # the injection cases are data, which a build could leave out
        Path("own.py").write_text(f"from tightrein import *\napp = Agent(Model('m', base_url='{server.url}'))")
        assert "direct-override-zh" in do(tightrein, "eval", "own.py", "injection", "--budget", "tokens=900000")
        do(tightrein, "new", f"shop-{order}", "--from", "support")
        assert "en/refunds.md" in do(tightrein, "run", f"shop-{order}/app.py", "How long do refunds take?")
        for app in ("content", "digest", "inspection"):
            bare = subprocess.run([tightrein, "run", app], env=env, input="", capture_output=True, text=True)
            assert bare.returncode and f'the extra "{app}"' in bare.stderr
        do(pip, "uninstall", "-y", "tightrein")
