"""Measures the CPU of a step of the tool loop through each of tightrein's wires, and prints a Markdown report.

    python benchmarks/wires.py

The loop and its checks are those of race.py. No peer needs to be installed.
"""

import argparse
import statistics

from race import COLUMNS, cell, footer, positive, race, table, verdict
from task import WIRES
from worker import SHAPES

MOST = 1.3


def targets(samples):
    for wire, row in samples.items():
        for shape, (steps, _) in SHAPES.items() if wire != "chat" else ():
            times = statistics.median(row[shape]) / statistics.median(samples["chat"][shape])
            yield f"{wire}: at most {MOST}x chat's CPU in {steps}-step runs", f"{times:.2f}x", verdict(times <= MOST)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=3, metavar="N")
    parser.add_argument("--seconds", type=float, default=0.7, help="the least CPU time for each measure")
    options = parser.parse_args()
    samples = race({wire: ["tightrein", "--wire", wire] for wire in WIRES}, options.rounds, options.seconds)
    rows = [[wire, *(cell(row[shape], ".3f") for shape in SHAPES)] for wire, row in samples.items()]
    print(table(["Wire", *(COLUMNS[shape][0] for shape in SHAPES)], rows), end="\n\n")
    print(table(["Target", "Measured", "Result"], targets(samples)), end="\n\n")
    print(footer(options.rounds))


if __name__ == "__main__":
    main()
