"""Ranking chunks by the terms that they share with a query, and leaving out those that share too little."""

import itertools
import math
import re
import sqlite3
from collections import Counter

from .blocks import SENTENCE_END
from .index import context
from .terms import is_cjk, terms

_POSTINGS = 25_000  # scored in one search, so that its time does not grow with the index
_LEADS = 48  # terms that candidates are found by
_CANDIDATES = 30
_K1, _B = 1.2, 0.75  # BM25's usual constants
_SENTENCE = 0.5  # the bonus for terms that meet in one sentence
_LONG = 6  # in rare words; a longer query is not expected to be matched in proportion


def ranked(db: sqlite3.Connection, query: str, k: int, floor: float) -> dict[int, float]:
    """The scores of the best chunks, by id. Each holds at least the share `floor` of what the query asks."""
    total, length, roots = db.execute("SELECT chunks, terms, roots FROM about").fetchone()
    counts = dict.fromkeys(terms(query), 0)
    for batch in (list(counts)[start : start + 500] for start in range(0, len(counts), 500)):
        counts.update(db.execute(f"SELECT * FROM counts WHERE term IN ({','.join('?' * len(batch))})", batch))
    weights = {term: math.log(1 + (total - n + 0.5) / (n + 0.5)) for term, n in counts.items() if n}
    # From 1 for a term in one chunk or none, towards 0 for one in all. The 10 keeps a tiny index from making every
    # term that it has look common.
    rarity = {term: (1 - math.log(n or 1, total + 10)) * _share(term) for term, n in counts.items()}
    wholes = sum(rarity.values()), sum(value for term, value in rarity.items() if not is_cjk(term))
    needed, needed_without_chinese = (floor * min(asked, math.sqrt(_LONG * asked)) for asked in wholes)
    # Stemming is slow and changes only a word's end, so words that cannot match are spared it.
    starts = tuple({term[:-2][:4] or term[0] for term in weights if not is_cjk(term)})
    scores = {}
    for id in _candidates(db, {term: counts[term] for term in weights}, max(_CANDIDATES, 2 * k)):
        path, heading, text = db.execute("SELECT path, heading, text FROM chunks WHERE id = ?", [id]).fetchone()
        sentences = [terms(sentence, starts=starts) for sentence in re.split(SENTENCE_END, text)]
        held = Counter(itertools.chain(terms(context(roots, path, heading)), *sentences))
        shared = sorted(held.keys() & weights.keys())
        # A name or a code in a Chinese question can find an English passage. A bare number says too little.
        foreign = not (all(map(str.isdigit, shared)) or any(map(is_cjk, held)))
        if sum(rarity[term] for term in shared) >= (needed_without_chinese if foreign else needed):
            damping = _K1 * (1 - _B + _B * held.total() * total / length)
            score = sum(weights[term] * held[term] * (_K1 + 1) / (held[term] + damping) for term in shared)
            together = max(math.fsum(weights[term] for term in weights.keys() & sentence) for sentence in sentences)
            scores[id] = score + _SENTENCE * together
    return scores


def _candidates(db: sqlite3.Connection, counts: dict[str, int], limit: int) -> list[int]:
    """The best chunks by the query's rarest terms. All its terms count once these are scored."""
    rarest = sorted(counts, key=counts.__getitem__)[:_LEADS]
    sums = itertools.accumulate(counts[term] for term in rarest)
    leads = [term for term, sum in zip(rarest, sums, strict=True) if sum <= _POSTINGS]
    found = _matching(db, leads, " OR ", limit) if leads else []
    if len(leads) < min(len(rarest), 2):
        # The terms are too common to go through one by one, so take the chunks that hold several.
        for size in range(min(len(rarest), 3), 0, -1):
            found += _matching(db, rarest[:size], " AND ", limit)
            if len(found) >= limit // 2:
                break
    return list(dict.fromkeys(found))


def _matching(db: sqlite3.Connection, wanted: list[str], joint: str, limit: int) -> list[int]:
    # A term holds only letters and digits, so in quotes it is never syntax.
    match = joint.join(f'"{term}"' for term in wanted)
    scored = "SELECT rowid AS id, bm25(postings) AS score FROM postings WHERE postings MATCH ? LIMIT ?"
    return [id for (id,) in db.execute(f"SELECT id FROM ({scored}) ORDER BY score LIMIT ?", [match, _POSTINGS, limit])]


def _share(term: str) -> float:
    """A Chinese word comes as three terms. Its pair says more than its two characters, which turn up anywhere."""
    return (0.25 if len(term) == 1 else 0.5) if is_cjk(term) else 1
