"""The names of products, lines, classes and months, in the ways that people write them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import date
from difflib import get_close_matches

from tightrein.kit.tables import folded

CHINESE = re.compile(r"[\u4e00-\u9fff]")
_LINE = r"^(?:production )?line(?:[\W_]+|(?=\d))(?=\w{1,3}$)|(?<=[a-z\d一二三四五六七八九十]) *号?(?:生?产)?线$"
_MONTHS = "jan(?:uary)? feb(?:ruary)? mar(?:ch)? apr(?:il)? may june? july? aug(?:ust)? sep(?:t|tember)? oct(?:ober)? "
_MONTHS += "nov(?:ember)? dec(?:ember)?"
_SPAN = r"[\d一二三四五六七八九十] *[-~/、到至和与及] *\d+ *月|"
_SPAN += r"\b(since|before|after|until)\b|以来|截[至止]|月份?[之以][前后]"
_COUNTED = "一 二 三 四 五 六 七 八 九 十 十一 十二"


class Names:
    def __init__(self, spellings: Mapping[str, list[str]]) -> None:
        self._groups = {_bare(each): [name, *more] for name, more in spellings.items() for each in (name, *more)}

    def key(self, name: str) -> str:
        """Equal for all spellings of one name."""
        return _bare(self.spellings(name)[0])

    def spellings(self, name: str) -> list[str]:
        return self._groups.get(_bare(name), [name])

    def shown(self, name: str, language: str) -> str:
        return min(self.spellings(name), key=lambda each: bool(CHINESE.search(each)) != (language == "zh"))

    def pattern(self, name: str) -> str:
        """Finds it as whole words in a `plain` text."""
        words = (re.findall(r"[a-z]+|\d+(?:\.\d+)*|[^\W_]", plain(each)) for each in (name, *self.spellings(name)))
        spelled = "|".join(r"[\W_]*".join(map(re.escape, each)) for each in words)
        return rf"(?<![a-z\d])(?:{spelled})s?(?![a-z])(?!(?<=\d)\.?\d)"

    def among(self, names: Iterable[str], text: str, *, lines: bool = False) -> list[str]:
        """Those that the text names, but for one that is part of another."""
        found, flat = {}, folded(text)
        for name in names:
            key = self.key(name)
            if (key if lines else not re.fullmatch(r"[a-z]?|\d\d?", key)) and any(
                folded(_bare(each)) in flat for each in self.spellings(name)
            ):
                # A line called 2 or A must be called a line.
                short = lines and (key.isdigit() or len(key) == 1)
                pattern = (
                    rf"\bline\W*{key}(?![a-z\d])|(?<![a-z\d]){key} *号?(生?产)?线" if short else self.pattern(name)
                )
                if match := re.search(pattern, plain(text)):
                    found[key] = name, match[0]
        return [name for name, said in found.values() if not any(said in o and said != o for _, o in found.values())]

    def near(self, name: str, known: Mapping[str, str], cutoff: float) -> list[str]:
        """The keys of other names like it."""
        return get_close_matches(key := self.key(name), known.keys() - {key}, cutoff=cutoff)


def plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _bare(name: str) -> str:
    """A decimal point stays, since M1.6 is not M16."""
    return ".".join(map(folded, re.split(r"(?<=\d)\.(?=\d)", re.sub(_LINE, "", plain(name)))))


def shifted(month: str, by: int) -> str:
    year, number = divmod(int(month[:4]) * 12 + int(month[5:7]) - 1 + by, 12)
    return f"{year:04}-{number + 1:02}"


def month_in(text: str, today: date) -> str:
    """The one month that it names, as 2026-01, or "". With no year, it is the latest such month that has begun."""
    text, now = plain(text), f"{today:%Y-%m}"
    digits = str.maketrans("〇零一二三四五六七八九", "00123456789")
    text = re.sub(
        r"(?<!\d)(?:20|二[〇零])?([\d〇零一二三四五六七八九]{2})年", lambda y: f" 20{y[1].translate(digits)}年", text
    )
    for number, (english, chinese) in reversed([*enumerate(zip(_MONTHS.split(), _COUNTED.split(), strict=True), 1)]):
        text = re.sub(rf"\b{english}\b(?! (?:i|we|be)\b)\.?|{chinese}月", f" {number}月", text)
    text = re.sub(r"(?<=月) *['’](\d\d)\b", r" 20\1", text)
    text = re.sub(r"(?<![\w-])(\d\d?)/(20\d\d)\b", r"\2-\1", text)
    text = re.sub(r"(?<![a-z\d-])(20\d\d)(?:[-/.]|(?=\d\d\b))(\d\d?)(?![-/.]?\d)", r"\1年\2月", text)
    years = {int(year) for year in re.findall(r"(?<![a-z\d-])((?:19|20)\d\d)(?!\d)", text)}
    ago = ("this year|今年", "last year|去年", "(?<!大)前年", "大前年")
    years |= {today.year - by for by, words in enumerate(ago) if re.search(words, text)}
    found = {
        f"{year}-{number:02}"
        for number in map(int, re.findall(r"(?<!\d)(1[0-2]|0?[1-9]) *月", text))
        for year in years or [today.year - (number > today.month)]
    }
    relative = {"this month|本月|这个?月": 0, "(last|previous) month|(?<!上)上个?月": -1, "上上个?月": -2}
    found |= {shifted(now, by) for words, by in relative.items() if re.search(words, text)}
    return found.pop() if len(found) == 1 and not re.search(_SPAN, text) else ""
