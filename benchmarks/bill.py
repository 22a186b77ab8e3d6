"""Replays recorded runs through tightrein and the peers' trimming, and prints their bills as a Markdown report.

    pip install . -r benchmarks/requirements.txt
    python benchmarks/bill.py

The runs and the meter are read from ../shared, which is not part of this repository.
"""

import argparse
import asyncio
import logging
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import NamedTuple

from contenders import QUIET
from race import table, verdict, versions
from recorded import load, replayed, says_error, simulated
from trimmers import TRIMMERS

from tightrein import Context

MOST = {1: 0.45, 0.1: 0.75, 0.02: 1.00}  # by cache price, of the untouched bill on `long`
LEAST_IN_VIEW = 0.95
MOST_ADDED = 0.01  # on `support`
PRICES = [f"Cache price {price}" for price in MOST]


class Figure(NamedTuple):
    """A bill as a share of another, and the share of needed values in view."""

    bill: float
    in_view: float | None

    def __str__(self):
        return f"{self.bill:.3f}" + ("" if self.in_view is None else f" ({self.in_view:.1%})")

    @property
    def remembers(self):
        return self.in_view is not None and self.in_view >= LEAST_IN_VIEW


def figure(scores, against, price):
    bill = sum(score.bill(price) for score in scores) / sum(score.bill(price) for score in against)
    needed = sum(score.needed for score in scores)
    return Figure(bill, sum(score.in_view for score in scores) / needed if needed else 1)


@cache
def untouched(name):
    return [simulated(run, 1) for run in load(name)]


def replay(name, price=1, context=None, **options):
    async def each():
        return [await replayed(run, price, context, **options) for run in load(name)]

    return asyncio.run(each())


def off(name, **options):
    """With the policy off no request depends on the price, so one replay serves for all."""
    return replay(name, 1, Context(off=True), **options)


def events(scores):
    return sum((score.events for score in scores), Counter())


def counts(name, scores):
    seen, made, recorded = events(scores), *(sum(s.requests for s in side) for side in (scores, untouched(name)))
    return (
        f"{len(scores)} runs, {made:,} of {recorded:,} recorded requests made, {seen['asides']} other requests, "
        f"{sum(score.needed for score in scores):,} needed values. Of {seen['calls']:,} tool calls, the library "
        f"refused {seen['refused']} and added a note to {seen['empty']} empty results."
    )


def long_report(ours):
    runs, base, plain = load("long"), untouched("long"), off("long")
    summed = {price: figure(scores, base, price) for price, scores in ours.items()}
    rows = [
        ["Default policy", *map(str, summed.values())],
        ["Target", *(f"{most:.2f} ({LEAST_IN_VIEW:.0%}): {verdict(meets(summed[p], p))}" for p, most in MOST.items())],
        ["`Context(off=True)`", *(str(figure(plain, base, price)) for price in MOST)],
    ]
    for model in sorted({run["model"] for run in runs}):
        picked = [n for n, run in enumerate(runs) if run["model"] == model]
        cells = (figure([ours[price][n] for n in picked], [base[n] for n in picked], price) for price in MOST)
        rows.append([f"Default, the {len(picked)} runs of {model}", *map(str, cells)])
    single = [[figure([a], [b], price) for a, b in zip(ours[price], base, strict=True)] for price in MOST]
    rows += [
        ["Default, the dearest run", *(str(max(each)) for each in single)],
        ["Default, the run with least in view", *(str(min(each, key=lambda f: f.in_view)) for each in single)],
        ["Default, runs dearer than untouched", *(str(sum(f.bill > 1 for f in each)) for each in single)],
    ]
    yield "## `long`"
    yield "A cell is the bill as a share of the untouched history's, with the needed values in view in brackets."
    yield table(["tightrein", *PRICES], rows)
    yield counts("long", ours[1])


def meets(summed, price):
    return summed.bill <= MOST[price] and summed.remembers


def trimmed(name, setting):
    """No peer's trimming looks at prices, so one pass gives the figure at each."""
    print(f"{name}: {named(setting)}", file=sys.stderr)
    scores = [TRIMMERS[name][0](run, **setting) for run in load("long")]
    figures = {price: figure(scores, untouched("long"), price) for price in MOST}
    if "Summarization" in name and setting:  # what a stand-in keeps in view means nothing
        return {price: each._replace(in_view=None) for price, each in figures.items()}
    return figures


def named(setting):
    return f"`{', '.join(f'{key}={value!r}' for key, value in setting.items())}`" if setting else "default"


class Trial(NamedTuple):
    peer: str
    setting: dict
    figures: dict[float, Figure]


def cheapest(trials, price, *, remembering):
    fit = [trial for trial in trials if trial.figures[price].remembers or not remembering]
    return min(fit, key=lambda trial: trial.figures[price].bill, default=None)


def peers_report(ours, everything):
    jobs = [(name, setting) for name, (_, settings) in TRIMMERS.items() for setting in settings]
    with ProcessPoolExecutor() as pool:
        results = pool.map(trimmed, *zip(*jobs, strict=True))
        trials = [Trial(*job, figures) for job, figures in zip(jobs, results, strict=True)]
    summed, rows = {price: figure(ours[price], untouched("long"), price) for price in MOST}, []
    for name in TRIMMERS:
        own = [trial for trial in trials if trial.peer == name]
        best = [cheapest(own, price, remembering=each) for price in MOST for each in (True, False)]
        rivals = [trial for trial in own if any(f.bill <= summed[p].bill for p, f in trial.figures.items())]
        best.append(max(rivals, key=lambda trial: trial.figures[1].in_view or 0, default=None))
        for trial in own:
            if everything or not trial.setting or trial in best:
                in_view = trial.figures[1].in_view
                bills = (bold(f"{f.bill:.3f}", f.bill <= summed[price].bill) for price, f in trial.figures.items())
                rows.append([name, named(trial.setting), *bills, "unknown" if in_view is None else f"{in_view:.2%}"])
    yield "## The peers on `long`"
    yield f"{len(trials)} settings were tried. A bill in bold is as low as tightrein's, or lower."
    if not everything:
        yield (
            f"Shown: each default, the cheapest at any price with and without {LEAST_IN_VIEW:.0%} in view, "
            "and the one with most in view of those that have a bill in bold."
        )
    yield table(["Peer", "Setting", *PRICES, "In view"], rows)
    rows = []
    for price in MOST:
        best = cheapest(trials, price, remembering=True)
        theirs = best.figures[price]
        winner = "tightrein" if summed[price].remembers and summed[price].bill < theirs.bill else "**the peer**"
        rows.append([str(price), str(summed[price]), f"{theirs}: {best.peer}, {named(best.setting)}", winner])
    yield table(["Cache price", "tightrein", f"The cheapest peer with {LEAST_IN_VIEW:.0%} in view", "Cheaper"], rows)


def bold(text, stressed):
    return f"**{text}**" if stressed else text


def support_report():
    plain, ours = off("support"), {price: replay("support", price) for price in MOST}
    added = [figure(scores, plain, price) for price, scores in ours.items()]
    rows = [
        ["Default policy, against the policy off", *map(str, added)],
        [f"Target: at most {1 + MOST_ADDED}", *(verdict(each.bill <= 1 + MOST_ADDED) for each in added)],
        ["Default policy, against untouched", *(str(figure(ours[p], untouched("support"), p)) for p in MOST)],
    ]
    yield "## `support`"
    yield table(["tightrein", *PRICES], rows)
    yield counts("support", ours[1])


def exits_badly(result):
    return says_error(result) or (result.startswith("<returncode>") and not result.startswith("<returncode>0<"))


def loops_report():
    sets = [(f"`{name}`", name, says_error) for name in ("loop", "long", "support")]
    rows, notes = [], []
    for title, name, failed in [*sets, ("`long`, if a non-zero exit is an error", "long", exits_badly)]:
        scores = off(name, repeat=False, failed=failed)
        warned, stopped = (sum(bool(score.events[kind]) for score in scores) for kind in ("warnings", "stops"))
        saved = (f"{round(1 - figure(scores, untouched(name), price).bill, 3) + 0:.1%}" for price in MOST)
        rows.append([title, *map(str, (len(scores), warned, stopped)), *saved])
        if name == "loop":
            lost = sum(bool(run["success"] and s.events["stops"]) for run, s in zip(load(name), scores, strict=True))
            notes.append(f"On `loop`: {counts(name, scores)} Stopped runs that had succeeded as recorded: {lost}.")
    yield "## The loop rule"
    yield table(["Set", "Runs", "Warned", "Stopped", *(f"Saved at {price}" for price in MOST)], rows)
    yield from notes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", choices=["best", "all", "none"], default="best", help="which settings to show")
    options = parser.parse_args()
    os.environ.update(QUIET)
    logging.getLogger("tightrein").setLevel(logging.ERROR)  # the warnings are counted instead
    ours = {price: replay("long", price) for price in MOST}
    peers = () if options.peers == "none" else peers_report(ours, options.peers == "all")
    try:
        for report in (long_report(ours), peers, support_report(), loops_report()):
            for part in report:
                print(part, end="\n\n", flush=True)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Run: pip install . -r benchmarks/requirements.txt, or pass --peers none.")
    print(f"Versions: {', '.join(versions())}.")


if __name__ == "__main__":
    main()
