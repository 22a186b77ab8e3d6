"""A font that has the title's characters, and the title broken into lines that fill a box."""

import contextlib
import importlib.util
import re
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise
from typing import TYPE_CHECKING

from tightrein import ConfigError

from .config import Covers

if TYPE_CHECKING:
    from PIL.ImageFont import FreeTypeFont

LEADING = 1.28
# Pillow looks for these in the system's font folders. Each has the number of its Simplified Chinese or bold face.
_CHINESE = {
    "NotoSansCJK-Bold.ttc": 2,
    "NotoSansSC-Bold.otf": 0,
    "SourceHanSansSC-Bold.otf": 0,
    "msyhbd.ttc": 0,
    "Hiragino Sans GB.ttc": 2,
    "STHeiti Medium.ttc": 1,
    "simhei.ttf": 0,
    "wqy-microhei.ttc": 0,
    "wqy-zenhei.ttc": 0,
}
_LATIN = {"DejaVuSans-Bold.ttf": 0, "arialbd.ttf": 0, "Arial Bold.ttf": 0}


@dataclass(frozen=True)
class Font:
    path: str
    index: int

    def at(self, size: float) -> "FreeTypeFont":
        from PIL import ImageFont

        return ImageFont.truetype(self.path, size, self.index, layout_engine=ImageFont.Layout.BASIC)

    def drawable(self, text: str) -> str:
        """Without the characters that would be drawn as boxes."""
        face = self.at(24)
        box, shown = bytes(face.getmask("\U0010ffff")), (each for each in text if each.isprintable())
        return " ".join("".join(each for each in shown if each == " " or bytes(face.getmask(each)) != box).split())

    def lacks(self, text: str) -> str:
        """The letters and digits that it cannot draw. An emoji is only left out."""
        return "".join(each for each in text if each.isalnum() and not self.drawable(each))


def find_font(covers: Covers, chinese: bool) -> Font:
    if not all(map(importlib.util.find_spec, ("PIL", "rjieba"))):
        raise ConfigError('Covers need the extra "content": pip install ".[content]" in the checkout.')
    known = {str(covers.font): covers.font_index} if covers.font else _CHINESE if chinese else _CHINESE | _LATIN
    for name, index in known.items():
        with contextlib.suppress(OSError):
            if not (font := Font(str(Font(name, index).at(24).path), index)).lacks("汉字" if chinese else "Aa"):
                return font
    kind = "font with Chinese characters" if chinese else "font"
    problem = f"covers.font: {covers.font} is not a {kind}." if covers.font else f"No {kind} was found for the covers."
    raise ConfigError(f"{problem} Install Noto Sans CJK (fonts-noto-cjk), or set covers.font to a font file.")


def fit(title: str, font: Font, width: float, height: float, largest: float) -> tuple[list[str], int]:
    """The lines and their size. It breaks between words, best after punctuation, and prefers even lines."""
    import rjieba

    words = [""]
    for word in rjieba.cut(title):
        opens, last = word[0] in "([（【《「“‘#¥$", words[-1][-1:]
        latin = word.isascii() and last.isascii() and last != " "
        tied = not last or latin or last.isdigit() or last in "([（【《「“‘’#¥$" or word in "的了里们吧吗呢啦"
        words += [words.pop() + word] if tied or not (opens or word[0].isalnum()) else [word]
    face = font.at(100)
    edges = [0, *accumulate(face.getlength(word) / 100 for word in words)]
    ease = [
        1 if re.search(r"[，。！？：；、｜,.!?:;|] ?$", word) else 0.84 if word[-1] == " " else 0.8 for word in words
    ]

    def judge(cuts: tuple[int, ...]) -> tuple[float, float, tuple[int, ...]]:
        widths = [edges[end] - edges[start] for start, end in pairwise((0, *cuts, len(words)))]
        score = size = min(largest, width / max(widths), height / (len(widths) * LEADING))
        for cut in cuts:
            score *= ease[cut - 1] ** 0.7
        return score * (min(widths) / max(widths)) ** 0.2, size, cuts

    _, size, cuts = max(judge(each) for count in range(4) for each in combinations(range(1, len(words)), count))
    return ["".join(words[start:end]).strip() for start, end in pairwise((0, *cuts, len(words)))], max(int(size), 1)
