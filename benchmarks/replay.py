"""Records a run on a real local model, replays it with no network, and makes a case that catches a prompt change.

python benchmarks/replay.py
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

APP = '''
from tightrein import Agent, Budget, Model, tool

@tool(effect="write", approve=False, ends="done")
def refund(parcel_id: str, dollars: int) -> str:
    """Refund a lost parcel."""
    with open("refunds", "a") as file:
        print(parcel_id, file=file)
    return f"{dollars} dollars are refunded for {parcel_id}."

model = Model(MODEL, temperature=0, max_tokens=120)
app = Agent(model, instructions=PROMPT, tools=[refund], budget=Budget(steps=3))
'''
PROMPTS = {
    "app.py": "You help with parcels. For a lost parcel, refund 20 dollars.",
    "changed.py": "You help with parcels. For a lost parcel, refund 50 dollars.",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    unplug = ["unshare", "-rn"]
    if not shutil.which("unshare") or subprocess.run([*unplug, "true"]).returncode:
        print("unshare does not work here, so only TIGHTREIN_NO_REQUESTS keeps the replays off the network.")
        unplug = []
    with tempfile.TemporaryDirectory() as folder:
        for name, prompt in PROMPTS.items():
            Path(folder, name).write_text(f"MODEL, PROMPT = {model!r}, {prompt!r}{APP}")

        def exits(code, *words, offline=False):
            env = os.environ | {"TIGHTREIN_DB": f"{folder}/runs.db", "TIGHTREIN_NO_REQUESTS": str(int(offline))}
            print(f"\n$ tightrein {' '.join(words)}", "(no network)" * offline, flush=True)
            began = time.monotonic()
            done = subprocess.run([*unplug * offline, sys.executable, "-m", "tightrein", *words], cwd=folder, env=env)
            print(f"exit {done.returncode} (expected {code}) in {time.monotonic() - began:.1f} s", flush=True)
            return done.returncode == code

        held = [
            exits(0, "run", "app.py", "My parcel P1001 is lost.", "--id", "r"),
            exits(0, "replay", "app.py", "r", offline=True),
            exits(1, "replay", "changed.py", "r", offline=True),
            exits(0, "case", "r", "--to", "cases.yaml"),
            exits(0, "eval", "app.py", "cases.yaml"),
            exits(1, "eval", "changed.py", "cases.yaml"),
            exits(1, "replay", "changed.py", "r", "--live"),
        ]
        ledger = Path(folder, "refunds")
        refunds = len(ledger.read_text().splitlines()) if ledger.exists() else 0
    print(f"\n{sum(held)} of {len(held)} as expected. Refunds made: {refunds}, where the recorded run makes 1.")
    sys.exit(refunds != 1 or not all(held))


if __name__ == "__main__":
    main()
