"""All the choosing that needs no model: what is new, what has the keywords, and what is no copy."""

import hashlib
import re
import time
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tightrein import NearCopies

from .config import Config
from .ledger import DAY, Ledger, Story, load
from .sources import Source

_REMEMBER = "90d"  # after an item has left its feed
_UNDATED = 5  # taken from a feed that is read for the first time
_LONGEST_TEXT, _COMPARED = 600, 200  # characters
_TRACKING = re.compile(r"^https?://(www\.)?|[?&#](utm_\w+|fbclid|gclid|spm)=[^&#]*")
_HAN = "\u3040-\u30ff\u4e00-\u9fff"


@dataclass
class Intake:
    stories: list[Story] = field(default_factory=list)  # this run's share of those that wait, in their turn
    counts: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def sift(config: Config, ledger: Ledger, sources: list[Source], problems: list[str]) -> Intake:
    ledger.prune()
    now, counts, marks, reads = time.time(), Counter[str](), dict[str, int](), dict[str, object]()
    wanted, unwanted, fresh = _pattern(config.keywords), _pattern(config.exclude), list[Story]()
    for source in sources:
        name, items = _hash(source.address), source.feed.items if source.feed else []
        last = ledger.feeds.get([name]).get(name)
        counts.update(feeds=bool(source.feed), items=len(items))
        repeats, twins, keys = Counter(item.id for item in items), Counter((i.link, i.title) for i in items), []
        for item in items:
            # Two keys, since some feeds change an item's id and others its title. Some give many items one id,
            # or one title and link, as notices have.
            by_id = _hash(name, item.id, (item.title, item.link, item.summary) if repeats[item.id] > 1 else "")
            text = item.summary if twins[item.link, item.title] > 1 or not item.link else ""
            keys.append((by_id, _hash(_TRACKING.sub("", item.link).rstrip("/") + text, _fold(item.title))))
        # A feed that is down still has the items that it had.
        present = [key for pair in keys for key in pair] or (last["keys"] if last else [])
        marks |= (seen := ledger.seen.get(present))
        if items or last:
            reads[name] = {"at": now if items else last["at"], "keys": present}  # type: ignore[index]
        oldest, undated = (last["at"] if last else now) - config.days * DAY, 0
        for item, pair in zip(items, keys, strict=True):
            undated += not item.date  # these keep their feed's order
            date, words = item.date.timestamp() if item.date else now - undated, _fold(f"{item.title} {item.summary}")
            if any(key in seen for key in pair):
                counts["seen"] += 1
            elif date < oldest or (not (item.date or last) and undated > _UNDATED):
                counts["old"] += 1
            elif (wanted and not wanted.search(words)) or (unwanted and unwanted.search(words)):
                counts["keywords"] += 1
                continue  # not remembered, so that other keywords can still find it
            else:
                title, text = item.title or item.summary[:80] or item.link, item.summary[:_LONGEST_TEXT]
                label = (source.feed and source.feed.title) or source.label
                fresh.append(Story(pair[1], name, label[:40], title, item.link, text, min(date, now), now))
            marks |= dict.fromkeys(pair, 1)
    originals = _originals(load(ledger.chosen) + load(ledger.waiting), fresh) if fresh else []
    ledger.admit(originals)  # first, so that nothing is marked as seen that a crash could lose
    for register, values in ((ledger.seen, marks), (ledger.feeds, reads)):
        register.put(values)
        register.drop(older_than=_REMEMBER)

    waiting = _in_turn(load(ledger.waiting))
    ready = [each for each in waiting if each.kept or not config.interests][: config.max_items]
    share = ready + [each for each in waiting if config.interests and not each.kept][: config.max_judged]
    stale = {each.key for each in waiting if each.since < now - config.wait_days * DAY} - {each.key for each in share}
    ledger.waiting.drop(stale)
    if stale:
        problems = [*problems, f"{len(stale)} items waited {config.wait_days} days for room, and are given up."]
    counts.update(copies=len(fresh) - len(originals), waiting=len(waiting) - len(stale))
    return Intake(share, dict(counts), problems)


def _originals(known: list[Story], fresh: list[Story]) -> list[Story]:
    copies, stories, keys, originals = NearCopies(), known + fresh, set[str](), []
    for position, story in enumerate(stories):
        like = copies.add(f"{story.title} {story.text[:_COMPARED]}")
        if position >= len(known) and story.key not in keys and (like is None or not _same(story, stories[like])):
            originals.append(story)
        keys.add(story.key)
    return originals


def _same(one: Story, other: Story) -> bool:
    """Whether near copies are one piece of news, and not two from one template, as a project's releases are."""
    a, b = (set(re.findall(rf"[{_HAN}]|\d+(?:\.\d+)*|[^\W\d{_HAN}]+", _fold(each.title))) for each in (one, other))
    if one.feed == other.feed:
        return a == b and one.text == other.text
    numbers = all(any(word[0].isdigit() for word in only) for only in (a - b, b - a))
    return not numbers and 2 * len(a & b) >= min(len(a), len(b))


def _in_turn(stories: list[Story]) -> list[Story]:
    """Each feed's newest, then each feed's next, so that a busy feed does not crowd out a quiet one."""
    turns, ranked = defaultdict[str, int](int), []
    for story in sorted(stories, key=lambda each: -each.date):
        turns[story.feed] += 1
        ranked.append((turns[story.feed], story))
    return [story for _, story in sorted(ranked, key=lambda each: each[0])]


def _pattern(keywords: list[str]) -> re.Pattern[str] | None:
    """A Latin keyword is a whole word or its plural: "AI" is not in "said"."""
    words = [re.escape(word) for word in map(_fold, keywords) if word]
    words = [re.sub("^[a-z0-9]", r"(?<![a-z0-9])\g<0>", re.sub("[a-z]$", r"\g<0>(e?s)?(?![a-z])", w)) for w in words]
    return re.compile("|".join(words)) if words else None


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii([str(part) for part in parts]).encode()).hexdigest()[:24]
