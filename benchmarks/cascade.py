"""Accuracy and tokens of two local models on XQuAD's English questions: each alone, and as a cascade.

    python benchmarks/cascade.py --count 40

A model is given a paragraph and a question. The cascade keeps the small model's answer if it is a span of the
paragraph, of at most eight words; that check never sees the label. Answers are scored as in SQuAD 1.1.
"""

import argparse
import json
import random
import re
import string
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from race import positive, table

from tightrein import Agent, Cascade, Model

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "retrieval"
SMALL, LARGE = (f"local:HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
INSTRUCTIONS = """\
Answer the question with a few words copied from the paragraph. Do not write a sentence.

Example:
Paragraph: The bridge was opened in 1932 by Jack Lang.
Question: Who opened the bridge?
Answer: Jack Lang"""
MOST_WORDS = 8


def words(text):
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def is_short_span(paragraph, answer):
    said = words(answer)
    return 0 < len(said) <= MOST_WORDS and f" {' '.join(said)} " in f" {' '.join(words(paragraph))} "


def f1(answer, label):
    said, wanted = words(answer), words(label)
    return 2 * (Counter(said) & Counter(wanted)).total() / (len(said) + len(wanted))


def load(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def ask(model, paragraph, question):
    agent = Agent(model, instructions=INSTRUCTIONS, journal=":memory:")
    run = agent.run(f"Paragraph: {paragraph}\nQuestion: {question['question']}\nAnswer:")
    score = Counter(
        exact=any(words(run.text) == words(label) for label in question["answers"]),
        f1=max(f1(run.text, label) for label in question["answers"]),
    )
    for step in run.steps:
        score.update({(step.model, "calls"): 1, (step.model, "tokens"): step.usage.total_tokens})
    return run, score


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=positive, default=40, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=DATA, metavar="FOLDER", help="by default in ../shared")
    options = parser.parse_args()
    files = [options.data / f"en.{kind}.jsonl" for kind in ("paragraphs", "questions")]
    if missing := next((file for file in files if not file.is_file()), None):
        print(f"Skipped: {missing} is missing. Name the folder that holds it with --data.")
        return
    paragraphs, questions = {each["id"]: each["text"] for each in load(files[0])}, load(files[1])
    random.Random(options.seed).shuffle(questions)  # so that a larger sample holds each smaller one
    questions = questions[: options.count]
    small, large = (Model(name, temperature=0, max_tokens=48) for name in (SMALL, LARGE))
    scores = {"360M alone": Counter(), "1.7B alone": Counter(), "Cascade": Counter()}
    kept = Counter()
    for question in questions:
        paragraph = paragraphs[question["paragraph_id"]]
        cascade = Cascade(small, large, check=partial(is_short_span, paragraph))
        for name, model in zip(scores, (small, large, cascade), strict=True):
            run, score = ask(model, paragraph, question)
            scores[name].update(score)
            print(f"{'right' if score['exact'] else 'WRONG'}  {name}: {run.text!r:.100}", file=sys.stderr)
            if model is cascade and not score[LARGE, "calls"]:
                kept.update(answers=1, exact=score["exact"])
    count = len(questions)
    rows = [
        [name, f"{score['exact']:d} of {count}", f"{score['f1'] / count:.2f}"]
        + [f"{score[model, unit]:,}" for model in (SMALL, LARGE) for unit in ("calls", "tokens")]
        for name, score in scores.items()
    ]
    print(table(["Route", "Exact", "F1", "360M calls", "360M tokens", "1.7B calls", "1.7B tokens"], rows))
    print(f"\nThe check kept {kept['answers']} small answers, {kept['exact']} of them exact. Seed: {options.seed}.")


if __name__ == "__main__":
    main()
