"""Races one tool loop through tightrein and its peers, each in a fresh process, and prints a Markdown report.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/race.py

To profile one contender, see worker.py.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import sqlite3
import statistics
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from contenders import CONTENDERS, PEERS
from worker import HERE, SECONDS

COLUMNS = {
    "short": ("CPU a step, 10-step runs (ms)", ".2f"),
    "long": ("CPU a step, 100-step runs (ms)", ".2f"),
    "start": ("CPU to first answer (s)", ".2f"),
    "memory": ("Peak resident (MB)", ".1f"),
    "journal": ("Journal / own text", ".2f"),
}
TIMES_LESS = {
    "short": (3, "3x less CPU a step in 10-step runs"),
    "long": (6, "6x less CPU a step in 100-step runs"),
    "start": (2, "Half the CPU to the first answer"),
}


def work(name, *options):
    # pip compiles what it installs. Without a bytecode cache, an editable install would be compiled at every start.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([sys.executable, HERE / "worker.py", name, *options], capture_output=True, text=True, env=env)
    if done.returncode:
        missing = "ModuleNotFoundError" in done.stderr
        advice = "Run: pip install . -r benchmarks/requirements.txt" if missing else ""
        sys.exit(f"{name} failed.\n{done.stderr[-4000:]}{advice}")
    return json.loads(done.stdout.splitlines()[-1])


def race(entrants, rounds, seconds):
    """Takes each entrant's arguments to the worker. Returns its figures, as a list over the rounds for each column."""
    names = list(entrants)
    print("Starting each contender once, uncounted, to fill the bytecode and file caches.", file=sys.stderr)
    for name in names:
        work(*entrants[name], "--measure")
    samples = {name: {} for name in names}
    for number in range(rounds):
        # Rounds alternate direction, so that a machine that drifts favours no one.
        for name in reversed(names) if number % 2 else names:
            print(f"Round {number + 1} of {rounds}: {name}", file=sys.stderr)
            for column, value in work(*entrants[name], "--seconds", str(seconds)).items():
                samples[name].setdefault(column, []).append(value)
    return samples


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def cell(values, spec):
    if not values:
        return "-"
    median, low, high = (format(pick(values), spec) for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low}-{high})"


def targets(samples):
    medians = {name: {key: statistics.median(each) for key, each in row.items()} for name, row in samples.items()}
    ours, peers = medians["tightrein"], [name for name in medians if name in PEERS]
    for column, (wanted, target) in TIMES_LESS.items():
        if peers:
            best, fastest = min((medians[name][column], name) for name in peers)
            yield target, f"{best / ours[column]:.2f}x less than {fastest}", verdict(best >= wanted * ours[column])
        else:
            yield target, "no peer was run", "-"
    yield "Under 70 MB resident", f"{ours['memory']:.1f} MB", verdict(ours["memory"] < 70)
    yield "A journal at most 4x the runs' own text", f"{ours['journal']:.2f}x", verdict(ours["journal"] <= 4)


def verdict(met):
    return "met" if met else "**missed**"


def hardware():
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()} {platform.release()}"


def versions():
    yield f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    pinned = re.findall(r"^[\w-]+", (HERE / "requirements.txt").read_text(), re.MULTILINE)
    for package in ["tightrein", "aiohttp", "pydantic", *pinned]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{package} {metadata.version(package)}"


def footer(rounds):
    return (
        f"Rounds: {rounds}. Each figure is the median, with the range in brackets.\n\n"
        f"Hardware: {hardware()}.\n\nVersions: {', '.join(versions())}."
    )


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--rounds", type=positive, default=5, metavar="N")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the least CPU time for each measure")
    options = parser.parse_args()
    samples = race(
        {name: [name] for name in CONTENDERS if name in (options.only or CONTENDERS)}, options.rounds, options.seconds
    )
    rows = [[name, *(cell(row.get(key), spec) for key, (_, spec) in COLUMNS.items())] for name, row in samples.items()]
    print(table(["Contender", *(title for title, _ in COLUMNS.values())], rows), end="\n\n")
    if "tightrein" in samples:
        print(table(["Target", "Measured", "Result"], targets(samples)), end="\n\n")
    print(footer(options.rounds))


if __name__ == "__main__":
    main()
