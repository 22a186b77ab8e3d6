"""How many of a sample of BFCL's tool-calling cases the model that the environment selects gets right.

    python benchmarks/tool_calls.py --count 30

A case is right if its first reply holds exactly the expected calls, in any order, with accepted values once
tightrein has repaired and validated them. Text is compared without regard to case or to runs of white space. This is
not BFCL's own checker, so the figure is not a leaderboard score. No tool runs: each call stops for approval.
"""

import argparse
import gzip
import itertools
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from race import positive, table

from tightrein import DEFAULT_INSTRUCTIONS, Agent, Budget, Model, RunFailed, tool

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "tool_calls" / "bfcl.jsonl.gz"


def same(value, accepted):
    """`accepted` is one accepted value. In an object, each field lists its own, with "" for leaving it out."""
    if isinstance(accepted, dict):
        if not isinstance(value, dict) or value.keys() - accepted.keys():
            return False
        return all(
            any(same(value[key], one) for one in each) if key in value else "" in each or not each
            for key, each in accepted.items()
        )
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(same, value, accepted))
    if isinstance(accepted, str):
        return isinstance(value, str) and value.casefold().split() == accepted.casefold().split()
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def fits(call, expected, defaults):
    # Validation fills in defaults, so a value that equals its default may have been left out.
    accepted = dict(expected["arguments"])
    arguments = {
        key: value
        for key, value in call.arguments.items()
        if not (key in defaults and value == defaults[key] and "" in accepted.get(key, [""]))
    }
    return call.tool == expected["name"] and call.status in ("waiting", "skipped") and same(arguments, accepted)


def is_right(calls, case):
    defaults = {
        spec["name"]: {
            key: field["default"] for key, field in spec["parameters"]["properties"].items() if "default" in field
        }
        for spec in (each["function"] for each in case["tools"])
    }
    return len(calls) == len(case["expected"]) and any(
        all(fits(call, expected, defaults[expected["name"]]) for call, expected in zip(calls, order, strict=True))
        for order in itertools.permutations(case["expected"])
    )


def first_calls(model, case, journal):
    said = {message["role"]: message["content"] for message in case["messages"]}
    tools = [
        tool(
            lambda **_: "", name=spec["name"], description=spec["description"], schema=spec["parameters"], approve=True
        )
        for spec in (each["function"] for each in case["tools"])
    ]
    instructions = f"{DEFAULT_INSTRUCTIONS}\n\n{said.get('system', '')}".strip()
    # With one step, the only call would be the last, which is told to answer without tools.
    agent = Agent(model, instructions=instructions, tools=tools, budget=Budget(steps=2), journal=journal)
    run = agent.run(said["user"])
    if not run.steps:
        sys.exit(f"The model was not called for {case['id']}. {run.text}")
    return run.steps[0].calls


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=positive, default=30, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=DATA, metavar="FILE", help="by default in ../shared")
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"{options.data} is missing. Name the file of cases with --data.")
    cases = [json.loads(line) for line in gzip.decompress(options.data.read_bytes()).splitlines()]
    random.Random(options.seed).shuffle(cases)  # so that a larger sample holds each smaller one
    model, asked, right = Model.from_env(temperature=0), Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases[: options.count]:
            try:
                calls = first_calls(model, case, Path(folder, "journal.db"))
            except RunFailed as error:
                sys.exit(f"{case['id']} failed, so there is no score. {error}")
            good = is_right(calls, case)
            asked[case["category"]] += 1
            right[case["category"]] += good
            made = "; ".join(f"{call.tool}({call.arguments})" for call in calls) or "no call"
            print(f"{'right' if good else 'WRONG'}  {case['id']}: {made:.300}", file=sys.stderr)
    rows = [[category, str(right[category]), str(asked[category])] for category in sorted(asked)]
    print(table(["Category", "Right", "Cases"], [*rows, ["all", str(right.total()), str(asked.total())]]))
    print(f"\nModel: {model.name}. Seed: {options.seed}.")


if __name__ == "__main__":
    main()
