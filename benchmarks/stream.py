"""Measures the client's CPU for each streamed chunk of text, in tightrein and its peers, and prints a Markdown report.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/stream.py

The server speaks chat completions, and sends about one token in each write. A contender must hand on every chunk
as it was sent. A figure is the CPU of one whole run, in every thread, over the number of its chunks.
"""

import argparse
import statistics
import sys

from contenders import CONTENDERS, PEERS
from race import cell, footer, positive, table, verdict, work
from worker import CHUNKS, GAP

# A checkpointer adds to a run, not to a chunk.
DEFAULT = [name for name in CONTENDERS if name != "langgraph-sqlite"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="streamed runs for each contender")
    parser.add_argument("--chunks", type=positive, default=CHUNKS, metavar="N", help="in each run")
    parser.add_argument("--gap", type=float, default=GAP, metavar="MS", help="the pause between chunks")
    options = parser.parse_args()
    shape = [f"--streams={options.rounds}", f"--chunks={options.chunks}", f"--gap={options.gap}"]
    samples = {}
    for name in options.only or DEFAULT:
        print(f"Streaming through {name}.", file=sys.stderr)
        samples[name] = work(name, *shape)["chunk"]
    rows = [[name, cell(figures, ".1f")] for name, figures in samples.items()]
    print(table(["Contender", "CPU a chunk (µs)"], rows), end="\n\n")
    medians = {name: statistics.median(figures) for name, figures in samples.items()}
    if "tightrein" in medians and (peers := [name for name in medians if name in PEERS]):
        fastest = min(peers, key=medians.get)
        share = medians["tightrein"] / medians[fastest]
        row = [
            "At most a third of the fastest peer's CPU a chunk",
            f"{share:.2f} of {fastest}'s",
            verdict(share <= 1 / 3),
        ]
        print(table(["Target", "Measured", "Result"], [row]), end="\n\n")
    print(f"Each run has {options.chunks} chunks, at least {options.gap:g} ms apart. {footer(options.rounds)}")


if __name__ == "__main__":
    main()
