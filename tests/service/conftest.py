import pytest
from served import Process


@pytest.fixture
def start(folder):
    """Starts `tightrein serve` or `tightrein worker` on an app's source, and ends it after the test."""
    processes = []

    def launch(command, source=None, *options, **env):
        if source is not None:
            (folder / "app.py").write_text(source)
        processes.append(Process(command, "app.py", *options, log=folder / f"{command}-{len(processes)}.log", **env))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
