"""Measures `Knowledge`: recall, empty results, and time and size at 100,000 chunks. See docs/documents.md."""

import argparse
import itertools
import json
import random
import re
import resource
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tightrein import Embeddings, Knowledge

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "retrieval"
LANGUAGES = ("en", "zh")
COMMON = {
    "en": ["first", "new time", "one first used", "world new states time year"],
    "zh": ["人", "一个", "可以使用", "中国人 一年 大 不"],
}


def load(language, kind):
    with open(DATA / f"{language}.{kind}.jsonl", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_articles(folder, paragraphs):
    """One Markdown file an article: its title as the heading, then its paragraphs."""
    folder.mkdir(exist_ok=True)
    for number, (title, group) in enumerate(itertools.groupby(paragraphs, lambda each: each["title"])):
        body = "\n\n".join(each["text"] for each in group)
        (folder / f"article{number}.md").write_text(f"# {title.replace('_', ' ')}\n\n{body}\n", encoding="utf-8")


def answers(hit, question, paragraphs):
    """Whether the hit is from the question's own paragraph, and from a part of it that holds the answer."""
    whole = paragraphs[question["paragraph_id"]].strip()
    shared = whole if whole in hit.text else next((part for part in hit.text.split("\n\n") if part in whole), "")
    return any(answer in shared for answer in question["answers"])


def title_of(question):
    return question["paragraph_id"].rpartition("#")[0]


def quality(language, folder, **options):
    paragraphs, questions = load(language, "paragraphs"), load(language, "questions")
    texts, titles = {each["id"]: each["text"] for each in paragraphs}, sorted({each["title"] for each in paragraphs})
    tuning, absent = titles[::2], titles[::3]
    write_articles(folder / "all", paragraphs)
    write_articles(folder / "some", [each for each in paragraphs if each["title"] not in absent])
    everything, some = (Knowledge(folder / name, index=folder / f"{name}.db", **options) for name in ("all", "some"))
    no_floor = Knowledge(folder / "some", index=folder / "some.db", **options | {"floor": 0})
    inside, outside = ([each for each in questions if (title_of(each) in absent) == out] for out in (False, True))

    def recall(knowledge, asked):
        return statistics.mean(any(answers(hit, q, texts) for hit in knowledge.search(q["question"])) for q in asked)

    def empty(asked):
        return statistics.mean(not some.search(each["question"]) for each in asked)

    return {
        "recall at 3": recall(everything, questions),
        "  tuning half": recall(everything, [each for each in questions if title_of(each) in tuning]),
        "  other half": recall(everything, [each for each in questions if title_of(each) not in tuning]),
        "left out: empty": empty(outside),
        "  not tuned on": empty([each for each in outside if title_of(each) not in tuning]),
        "kept: empty": empty(inside),
        "kept: recall": recall(some, inside),
        "  with no floor": recall(no_floor, inside),
    }


def write_filler(folder, language, chunks):
    """Paragraphs of the real ones' sizes: 85% their words at their frequencies, 15% a Zipf tail of invented words."""
    rng, texts = random.Random(0), [each["text"] for each in load(language, "paragraphs")]
    pattern, space = (r"\S+", " ") if language == "en" else (r"[\u4e00-\u9fff]{1,3}|[^\u4e00-\u9fff]+", "")
    real = [re.findall(pattern, text) for text in texts if 400 < len(text.encode()) < 1_800]
    words = [word for paragraph in real for word in paragraph]
    letters = string.ascii_lowercase if language == "en" else [chr(0x4E00 + 4 * step) for step in range(5_000)]
    tail = ["".join(rng.choices(letters, k=rng.randint(5, 9) if space else 2)) for _ in range(300_000)]
    odds = list(itertools.accumulate(1 / (rank + 100) for rank in range(len(tail))))

    def paragraph():
        size = len(rng.choice(real))
        drawn = rng.choices(words, k=size - size * 15 // 100) + rng.choices(tail, cum_weights=odds, k=size * 15 // 100)
        rng.shuffle(drawn)
        return space.join(drawn)

    for number in range(chunks // 20):
        (folder / f"filler{number}.txt").write_text("\n\n".join(paragraph() for _ in range(20)), encoding="utf-8")


def scale(language, folder):
    """Runs in a process of its own, so that the peak memory is that of indexing."""
    started = time.perf_counter()
    knowledge = Knowledge(folder / "large", index=folder / "large.db")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = knowledge.index.stat().st_size
    print(
        f"  indexing {time.perf_counter() - started:.0f} s, peak memory {peak / 1e6:.0f} MB, index {size / 1e6:.0f} MB"
    )
    paragraphs, questions = load(language, "paragraphs"), load(language, "questions")
    texts, found = {each["id"]: each["text"] for each in paragraphs}, {}
    kinds = {"questions": [each["question"] for each in questions], "paragraphs": texts.values()}
    for kind, queries in (kinds | {"common words": COMMON[language] * 10}).items():
        wall, cpu = [], []
        for query in queries:
            before = time.perf_counter(), time.thread_time()
            found[query] = knowledge.search(query)
            wall.append((time.perf_counter() - before[0]) * 1e3)
            cpu.append((time.thread_time() - before[1]) * 1e3)
        for clock, times in (("wall", sorted(wall)), ("CPU", sorted(cpu))):
            median, high = statistics.median(times), times[len(times) * 95 // 100]
            print(f"  {kind:13}{clock:5} median {median:5.1f} ms, 95th {high:5.1f} ms, worst {times[-1]:5.1f} ms")
    recall = statistics.mean(any(answers(hit, q, texts) for hit in found[q["question"]]) for q in questions)
    print(f"  recall at 3 among the filler {recall:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["quality", "scale"], help="by default both")
    parser.add_argument("--language", choices=LANGUAGES)
    parser.add_argument("--chunks", type=int, default=100_000)
    parser.add_argument("--floor", type=float)
    parser.add_argument("--embeddings", help="a model, for the quality part")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not DATA.is_dir():
        sys.exit("The questions and articles are not in ../shared/data/retrieval, so nothing was measured.")
    if given.folder:
        return scale(given.language, given.folder)
    options = {} if given.floor is None else {"floor": given.floor}
    options |= {"embeddings": Embeddings(given.embeddings)} if given.embeddings else {}
    for language in [given.language] if given.language else LANGUAGES:
        print(language, flush=True)
        with tempfile.TemporaryDirectory() as name:
            if given.part != "scale":
                for figure, value in quality(language, Path(name), **options).items():
                    print(f"  {figure:18}{value:.3f}", flush=True)
            if given.part != "quality":
                write_articles(Path(name, "large"), load(language, "paragraphs"))
                write_filler(Path(name, "large"), language, given.chunks)
                subprocess.run([sys.executable, __file__, "--language", language, "--folder", name], check=True)
    return None


if __name__ == "__main__":
    main()
