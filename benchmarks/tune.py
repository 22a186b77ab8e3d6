"""`tightrein tune` across two local model sizes: records runs on the larger, then tries the smaller.

    python benchmarks/tune.py --count 24 --db tune.db

A run names the kind of answer that an XQuAD question wants (a `classify` step), then answers it from its paragraph (an
`act` step). Local models are free, so the prices are nominal: in proportion to the models' parameters.
"""

import argparse
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import Literal

from cascade import DATA, INSTRUCTIONS, LARGE, SMALL, load
from race import positive

from tightrein import Agent, Model, Price, workflow

large = Model(LARGE, price=Price(1.7, 1.7), temperature=0, max_tokens=32)
small = Model(SMALL, price=Price(0.36, 0.36), temperature=0, max_tokens=32)
sorter = Agent(
    large,
    name="sorter",
    instructions="Say what kind of answer the question wants. Do not answer it.",
    output=Literal["person", "place", "time", "number", "other"],
)
reader = Agent(large, name="reader", instructions=INSTRUCTIONS)


@workflow
async def app(case: dict[str, str]) -> str:
    kind = await sorter.arun(case["question"])
    answer = await reader.arun(f"Paragraph: {case['paragraph']}\nQuestion: {case['question']}\nAnswer:")
    return f"{kind.text}: {answer.text}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=positive, default=24)
    parser.add_argument("--db", default="tune.db", help="runs that it already holds are not made again")
    options = parser.parse_args()
    if not DATA.is_dir():
        print(f"Skipped: {DATA} is missing.")
        return
    os.environ["TIGHTREIN_DB"] = options.db
    paragraphs = {row["id"]: row["text"] for row in load(DATA / "en.paragraphs.jsonl")}
    # Short paragraphs, since reading the prompt is most of a local model's time.
    questions = [row for row in load(DATA / "en.questions.jsonl") if len(paragraphs[row["paragraph_id"]]) < 500]
    for number, row in enumerate(random.Random(0).sample(questions, options.count)):
        run = app.run({"question": row["question"], "paragraph": paragraphs[row["paragraph_id"]]}, id=f"q{number}")
        print(row["question"], run.text, file=sys.stderr)
    here = Path(__file__).resolve()
    words = ["tune", str(here), "--try", f"{here}:small", "--agreement", "0.8"]
    sys.exit(subprocess.run([sys.executable, "-m", "tightrein", *words]).returncode)


if __name__ == "__main__":
    main()
