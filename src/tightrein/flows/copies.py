"""Near copies: two texts of which one holds a good share of the other's runs of four words or characters."""

import re
import zlib
from array import array
from collections import Counter
from collections.abc import Collection, Set

from ..errors import ConfigError
from .figures import plain
from .numerals import HAN

_RUN = 4
_FEW = 16  # runs; a phrase shorter than this is not copied just because a long text has it too
_MOST_HOLDERS = 32  # of one run; a footer that every text has must not make the work quadratic


class NearCopies:
    """Finds near copies among many texts, Chinese or English, in time linear in their total length.

        seen = NearCopies()
        fresh = [item for item in items if seen.add(item.text) is None]

    `share` is how much of the shorter text the other must hold. Lower it for whole pages from different sites.
    """

    def __init__(self, share: float = 0.5) -> None:
        if not 0 < share <= 1:
            raise ConfigError(f"NearCopies(share={share!r}) must be above 0 and at most 1.")
        self._share = share
        self._texts: list[array[int]] = []
        self._holders: dict[int, tuple[int, ...]] = {}

    def add(self, text: str) -> int | None:
        """Takes a text in. Returns the position of an earlier one that it is a near copy of, or None."""
        own = runs(words(text))
        likely = Counter(holder for run in own for holder in self._holders.get(run, ())).most_common(8)
        original = next((holder for holder, _ in likely if overlap(own, self._texts[holder], self._share)), None)
        # The lowest hashes are a sample that two copies draw alike.
        for run in sorted(own)[: max(_FEW, len(own) // 4)]:
            if len(holders := self._holders.get(run, ())) < _MOST_HOLDERS:
                self._holders[run] = (*holders, len(self._texts))
        self._texts.append(array("I", own))
        return original


def words(text: str) -> list[str]:
    return re.findall(rf"[{HAN}]|[^\W_{HAN}]+", plain(text).casefold())


def runs(tokens: list[str]) -> set[int]:
    starts = range(max(len(tokens) - _RUN + 1, bool(tokens)))
    return {zlib.crc32(" ".join(tokens[start : start + _RUN]).encode()) for start in starts}


def overlap(one: Set[int], other: Collection[int], share: float) -> bool:
    small, large = sorted([len(one), len(other)])
    return small > 0 and sum(run in one for run in other) >= share * min(max(small, _FEW), large)
