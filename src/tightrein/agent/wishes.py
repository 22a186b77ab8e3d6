"""The user's standing wishes. Each is a sentence of the user's own, so no model or tool can put words there."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ..journal.entries import TaskState
from ..knowledge.terms import terms
from .history import excerpt

_SENTENCE = re.compile(r".+?(?:[。！？；]|[.!?](?=\s)|$)", re.MULTILINE)
_LANGUAGE = "Chinese|English|Japanese|Korean|French|German|Spanish|Portuguese|Italian|Russian|Arabic|Hindi"
_CUE = re.compile(
    rf"\b(?:(?:in|to|use) (?:{_LANGUAGE})|(?:{_LANGUAGE}),? please|from now on|going forward|no longer|I prefer"
    r"|instead|at most|(?:forget|scrap|ignore) (?:that|what))\b"
    r"|(?:^|, |please |you |and )(?:always|never|do not|don't|must)\b"
    r"|[用成说讲][中英日韩法德俄][文语]|以后|今后|从现在|一律|始终|务必|不要|不许|不准|不用再|不再|请用|改用|改成|[请，]别|^别|算了",
    re.IGNORECASE,
).search
_LONGEST, _PASTED = 400, 2_000  # characters, of a wish and of a message that is mostly other people's words


def revised(state: TaskState, said: Sequence[str], stated: Sequence[str], withdrawn: Collection[str]) -> list[str]:
    """The wishes after these messages, oldest first. A model names those `stated` and `withdrawn`.

    One stays until it is withdrawn and later words of the user bear that out, so forgetting one drops nothing.
    """
    known, unread = state.preferences, sentences(state.unread)
    everything, first_new = [*known, *unread, *sentences(said)], len(known) + len(unread)
    wishes = {*known, *worded_as_wishes(said), *(quote(each, everything) for each in stated)}

    def reversed_later(position: int) -> bool:
        wish, new = everything[position], everything[max(position + 1, first_new) :]
        words = set(terms(wish))
        if any(each in wishes or words.intersection(terms(each)) for each in new):
            return True
        return bool(quote(wish, [each for each in everything[position + 1 :] if each in wishes]))

    places = {each: position for position, each in enumerate(everything) if each in wishes}
    return [everything[n] for n in sorted(places.values()) if not (everything[n] in withdrawn and reversed_later(n))]


def worded_as_wishes(said: Sequence[str]) -> list[str]:
    """The sentences that are pinned on their wording alone, whatever a summarising model makes of them."""
    ends = (text if len(text) < _PASTED else f"{text[:300]}\n{text[-300:]}" for text in said)
    found = [each for each in sentences(list(ends)) if _CUE(each) and each[-1] not in "?？"]
    return [each for each in sentences(said) if each in found]


def sentences(said: Sequence[str]) -> list[str]:
    found = (each.strip() for text in said for each in _SENTENCE.findall(text))
    return [each for each in found if 0 < len(each) <= _LONGEST]


def quote(wish: str, among: Sequence[str]) -> str:
    """The whole sentence that a model's wording comes from, since a part of one can say the opposite."""
    wanted = set(terms(wish))
    shared = {each: len(wanted.intersection(terms(each))) for each in reversed(among)}
    best = max(shared, key=lambda each: (wish.strip() in each, shared[each]), default="")
    return best if best and shared[best] * 2 >= max(len(wanted), 1) else ""


def most_distinct(texts: Sequence[str], room: int) -> tuple[str, ...]:
    """Those that fit `room` bytes, in order. What is said again and again in like words goes first, oldest first."""
    kept = {
        short: {term for term in terms(short) if not term.isdigit()}
        for short in (excerpt(text, room // 2) for text in texts)
    }
    uses = Counter(term for words in kept.values() for term in words)
    over = sum(len(text.encode()) for text in kept) - room
    for text in sorted(kept, key=lambda text: sum(1 / uses[term] for term in kept[text]) / (len(kept[text]) or 1)):
        if over <= 0:
            break
        over -= len(text.encode())
        del kept[text]
    return tuple(kept)
