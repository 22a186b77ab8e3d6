"""Numbers that are written as words, which would otherwise slip past a check of digits."""

import re

HAN = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts that are read a character at a time
SCALES = {"十": 1, "百": 2, "千": 3, "万": 4, "亿": 8, "hundred": 2, "thousand": 3, "million": 6, "billion": 9}
SCALES |= {"trillion": 12, "k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9}

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL += " seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: n for words in (_SMALL.split(), "零一二三四五六七八九") for n, word in enumerate(words)} | {"两": 2}
_VALUES |= {word: n * 10 for n, word in enumerate(_TENS.split(), 2)}

_BIG = "(?:hundred|thousand|million|billion|trillion)"
_PART = rf"(?:(?:{_TENS})(?:[-\s](?:one two three four five six seven eight nine))?|{_SMALL})\b".replace(" ", "|")
# "One" and 一 are mostly not counts, and a lone Chinese digit is mostly part of a word, such as 三星.
_ENGLISH = (
    rf"(?ai)\b(?!one\b(?!\s+(?:{_BIG}|per\s?cent)))(?:{_PART}|a(?=\s{_BIG}))"
    rf"(?:(?:\s{_BIG}\b){{1,2}}(?:(?:(?<=hundred)\sand)?\s{_PART})?){{0,6}}"
)
_DIGIT = "[一二两三四五六七八九]"
_CHINESE = (
    f"(?:{_DIGIT}[十百千万亿]|十(?={_DIGIT}|[万亿]))[零一二两三四五六七八九十百千万亿]{{0,24}}(?<!千(?=[克米瓦]))"
    f"|(?<![0-9第])[二两三四五六七八九十](?=[个人名次家位种项台辆件倍成年月天元吨米]|千[克米瓦]|小时|公里|美元)"
)


def in_digits(text: str) -> str:
    """`in_digits("twenty-one, 三千万, 百分之五")` is `"21, 30000000, 5%"`, but for spaces."""
    text = re.sub(_ENGLISH, lambda match: _value(re.findall("[a-z]+", match[0].lower())), text)
    if text.isascii():
        return text
    text = re.sub(f"([零一二三四五六七八九十]{{1,3}})点({_DIGIT}{{1,4}})(?![十点刻])", _decimal, text)
    text = re.sub(
        "(?<=百分之)[一二两三四五六七八九十百]{1,5}|" + _CHINESE, lambda match: f" {_value([*match[0]])}", text
    )
    return re.sub(r"百分之\s*(\d+(?:\.\d+)?)", r" \1%", text)


def _decimal(match: re.Match[str]) -> str:
    return f" {_value([*match[1]])}.{''.join(str(_VALUES[digit]) for digit in match[2])}"


def _value(words: list[str]) -> str:
    parts: list[int] = []
    for word in words:
        if word in SCALES:
            scale, count = 10 ** SCALES[word], 0
            while parts and parts[-1] < scale:
                count += parts.pop()
            parts.append((count or 1) * scale)
        elif _VALUES.get(word):
            parts.append(_VALUES[word])
    if len(words) > 2 and words[-2] in ("百", "千", "万", "亿") and words[-1] in _VALUES and _VALUES[words[-1]]:
        parts[-1] *= 10 ** (SCALES[words[-2]] - 1)  # 一万二 is 12,000
    return str(sum(parts))
