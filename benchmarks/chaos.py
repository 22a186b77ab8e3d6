"""Runs with writes on four workers and PostgreSQL, under SIGKILL, SIGSTOP past the lease and a crash of the database.

Usage: python benchmarks/chaos.py [--tasks 2000] [--seed 1]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from fleet_faults import Chaos
from postgres import Cluster

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster() as cluster,
        Chaos(Path(folder), cluster, given.tasks, given.seed) as chaos,
    ):
        found = chaos.run(workers=4, slots=50, seconds=max(given.tasks // 20, 10), gap=3)
    for name, value in found.items():
        print(f"| {name} | {value} |")
    passed = found["billed under the cap"] > found["cap"]
    sys.exit(bool(found["lost"] or found["paid twice"] or found["done but unpaid"] or passed))
