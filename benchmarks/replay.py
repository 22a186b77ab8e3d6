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

@tool(effect="read", ends="done")
def track(parcel_id: str) -> str:
    """Find where a parcel is."""
    return f"{parcel_id} is at the Chengdu depot."

@tool(effect="write", approve=False, ends="done")
def refund(parcel_id: str) -> str:
    """Refund a parcel."""
    open("refunds", "a").write(parcel_id)
    return f"{parcel_id} is refunded."

model = Model(MODEL, temperature=0, max_tokens=80)
app = Agent(model, instructions=PROMPT, tools=[track, refund], budget=Budget(steps=3))
'''
PROMPTS = {
    "app.py": "You help with parcels. Always call the track tool first.",
    "changed.py": "You help with parcels. Always call the refund tool first.",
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
            exits(0, "run", "app.py", "My parcel P1001 has not arrived.", "--id", "r"),
            exits(0, "replay", "app.py", "r", offline=True),
            exits(1, "replay", "changed.py", "r", offline=True),
            exits(0, "case", "r", "--to", "cases.yaml"),
            exits(0, "eval", "app.py", "cases.yaml"),
            exits(1, "eval", "changed.py", "cases.yaml"),
            exits(1, "replay", "changed.py", "r", "--live"),
        ]
        refunded = Path(folder, "refunds").exists()
    print(f"\n{sum(held)} of {len(held)} as expected. A refund was {'' if refunded else 'never '}made.")
    sys.exit(refunded or not all(held))


if __name__ == "__main__":
    main()
