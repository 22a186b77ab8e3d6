"""Finding the files under some paths, and telling cheaply whether one has changed."""

import os
import stat
import time
from collections.abc import Iterable

_TICK = 2_000_000_000  # the coarsest clock of a file system, in nanoseconds
UNSETTLED = "unsettled"


def walk(roots: Iterable[str]) -> dict[str, str]:
    """The stamp of each file, by path. A folder that cannot be listed counts as a file, so that it gets named."""
    found: dict[str, str] = {}
    seen: set[tuple[int, int]] = set()
    waiting = list(roots)[::-1]
    while waiting:
        path = waiting.pop()
        try:
            facts = os.stat(path)
            if not stat.S_ISDIR(facts.st_mode):
                found[path] = _stamp(facts)
            elif (facts.st_dev, facts.st_ino) not in seen:  # links can make a circle
                seen.add((facts.st_dev, facts.st_ino))
                names = sorted(os.listdir(path), reverse=True)
                waiting += [os.path.join(path, name) for name in names if not name.startswith((".", "~$"))]
        except OSError as error:
            found[path] = f"error {error.errno}"
    return found


def _stamp(facts: os.stat_result) -> str:
    # A file this new could be changed again within the same tick, so its content is compared next time.
    if abs(time.time_ns() - facts.st_mtime_ns) < _TICK:
        return UNSETTLED
    return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
