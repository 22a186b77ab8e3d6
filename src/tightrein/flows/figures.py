"""A text as the words and numbers that carry its meaning, so that two spellings of one thing compare equal."""

import functools
import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from .numerals import HAN, SCALES, in_digits

# The spellings of one unit. A "_" is a space. Case counts in a single letter, and where a spelling has a capital.
_UNITS = """% percent per_cent pct|‰|pp percentage_point percentage_points 个百分点 百分点|bp bps basis_points 个基点
    |$ us$ usd dollar dollars us_dollars 美元|¥ rmb cny yuan 元 人民币 元人民币|€ eur euro euros 欧元|£ gbp 英镑
    |jpy yen 日元|hk$ hkd 港元 港币|A$ aud 澳元|C$ cad 加元|NT$ twd 新台币|₩ krw 韩元|₹ inr rupees 卢比|cent cents 美分
    |mg 毫克|g gram grams 克|kg kilogram kilograms 千克 公斤|斤|t ton tons tonne tonnes 吨|lb lbs pound pounds 磅|oz
    |nm 纳米|μm um 微米|mm 毫米|cm 厘米|m metre metres meter meters 米|km kilometres kilometers 千米 公里
    |mi mile miles 英里|ft foot feet 英尺|inch inches 英寸|km/h kph 公里/小时|mph|m/s|ml 毫升|l L litres liters 升
    |m^2 square_metres square_meters 平方米|km^2 square_kilometres square_kilometers 平方公里|m^3 立方米
    |亩|hectares 公顷|月|倍|成|°c 摄氏度|°f 华氏度|mW|W 瓦|kw 千瓦|MW 兆瓦|gw|kwh 千瓦时|MWh|gwh|KB kB|MB|Mb|GB|Gb|TB
    |ms 毫秒|second seconds 秒|min minute minutes 分钟|h hour hours 小时 个小时|day days 天
    |week weeks 周|month months 个月|year years 年"""
_MONEY = r"(?:US|HK|NT|A|C)?\$|[¥€£₩₹]|RMB|USD|CNY|EUR|GBP|JPY|HKD|人民币"
_RATIOS = ("%", "‰", "pp", "bp")
_LINKS = "a and are as at but by for from in is of on or than that the to was were when which while with"
_JOINS = "的和与及或至到是在为"
_COUNTED = "things"  # stands for the unit of a number that some other word follows


class Figure(NamedTuple):
    """`value` is text for a code, a version or a time. `unit` is empty where nothing says what is counted."""

    value: Fraction | str
    unit: str
    written: str

    def agrees(self, other: "Figure") -> bool:
        units = {self.unit, other.unit}
        return self.value == other.value and (len(units) == 1 or ("" in units and units.isdisjoint(_RATIOS)))


class Reading(NamedTuple):
    tokens: list[str]
    figures: dict[int, Figure]  # by their places among the tokens


def plain(text: str) -> str:
    """Without JSON escapes, invisible marks, full-width forms and runs of white space."""
    text = re.sub(r"(?<!\\)\\++u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
    text = re.sub(r"(?<!\\)\\++[nrt]", "\n", text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    for pattern, new in (
        ("[\\\\\u00ad\u200b-\u200d\u2060\ufeff]", ""),
        ("(?<=[0-9])[\u00a0\u2009\u202f](?=[0-9]{3}(?![0-9]))", ","),
        # Each of these would run two numbers together.
        ("(?<=[0-9])，|[¼-¾⅐-⅞①-⒛]", r" \g<0> "),
        ("(?<=[0-9])T(?=[0-9]{2}:)|(?<=[0-9]:[0-9]{2}):00", " "),
        ("[⁰¹²³⁴-⁹⁻]+", r"^\g<0>"),
    ):
        text = re.sub(pattern, new, text)
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    text = re.sub(r"\s{2,}|[^\S \n]", lambda space: "\n" if "\n" in space[0] else " ", text)
    return re.sub(r"\[[-\d.,]++\]", lambda array: array[0].replace(",", ", "), text)


def reading(text: str) -> Reading:
    """`reading("Up 1.2万 units!").tokens` is `["up", "12000", "units"]`."""
    text, (pattern, units) = in_digits(plain(text)), _grammar()
    tokens: list[str] = []
    figures: dict[int, Figure] = {}
    last, place = None, 0  # the number before this one
    for match in pattern.finditer(text):
        if not match["digits"]:
            token = match[0].casefold().replace("\n", " ")
            if match["code"]:
                figures[len(tokens)] = Figure(token, "", match[0])
            tokens.append(token)
            continue
        gap = text[last.end() : match.start()] if last and match.start() - last.end() < 6 else "far"
        scale, unit = _scale(match), _unit(match, units)
        value = Fraction(match["digits"].replace(",", "")) * scale
        if gap and (match["sign"] or match["minus"]):  # with no gap, it is the dash of a range or a date
            value = -value
        if last and not last["unit"]:
            first, _, written = figures[place]
            assert isinstance(first, Fraction)
            if not (gap or match["sign"]) and last["scale"] and 100 <= value < _scale(last):  # 1亿2000万
                value, unit = first + value * (1 if first > 0 else -1), unit or figures[place].unit
                del tokens[place:]
            elif (gap or match["sign"] or "").strip() in ("-", "–", "~", "to", "至", "到") and not _is_year(last):
                shared = scale if not last["scale"] and abs(first * scale) < abs(value) else 1  # 5 to 10 million
                figures[place] = Figure(
                    first * shared, figures[place].unit if unit in ("", _COUNTED) else unit, written
                )
        last, place = match, len(tokens)
        figures[place] = Figure(value, unit, match[0].strip())
        # The unit is a token of its own, so that a quote may end before it.
        tokens += [str(value), *dict.fromkeys(_named(each, units) for each in match.group("money", "unit") if each)]
    return Reading(tokens, figures)


def figures(text: str) -> list[Figure]:
    """The numbers in a text, as `evidence` and `corroborate` read them."""
    return [*reading(text).figures.values()]


def missing(wanted: list[Figure], among: list[Figure]) -> list[Figure]:
    return [figure for figure in wanted if not any(map(figure.agrees, among))]


def _scale(match: re.Match[str]) -> int:
    word = (match["scale"] or "").lower()
    return int(10 ** (SCALES.get(word) or sum(SCALES[character] for character in word)))


def _is_year(match: re.Match[str]) -> bool:
    return bool(re.fullmatch(r"(1\d|20)\d\d", match["digits"])) and not (match["scale"] or match["money"])


def _named(unit: str, units: dict[str, str]) -> str:
    return units.get(unit) or units.get(" ".join(unit.lower().split()), "")


def _unit(match: re.Match[str], units: dict[str, str]) -> str:
    text, start, end = match.string, match.start(), match.end()
    if written := match["money"] or match["unit"]:
        unit = _named(written, units)
        return "" if unit == "year" and _is_year(match) else unit
    if key := re.search(r'[_("]([a-z%]{2,}|%)[)"]*: ?"?\Z', text[max(start - 16, 0) : start]):  # "weight_kg": 12
        return _named(key[1], units)
    word = re.match(rf" ?([{HAN}]|[^\W\d_]+)", text[end : end + 16])
    return _COUNTED if word and not (word[1] in _LINKS.split() or word[1] in _JOINS or _is_year(match)) else ""


@functools.cache
def _grammar() -> tuple[re.Pattern[str], dict[str, str]]:
    units = {each.replace("_", " "): group.split()[0] for group in _UNITS.split("|") for each in group.split()}
    spelled = "|".join(
        (f"(?ai:{re.escape(unit)})" if unit.islower() and unit[1:] else re.escape(unit)).replace("\\ ", r"\s+")
        + "(?![A-Za-z])" * (unit[-1].isascii() and unit[-1].isalpha())
        for unit in sorted(units, key=len, reverse=True)
    )
    pattern = rf"""
        (?P<sign>(?<![A-Za-z])[-–]|负|零下|(?:minus|negative)\s)?
        (?:(?P<money>{_MONEY})\s?(?P<minus>-)?)?
        (?P<digits>(?>(?:\d{{1,3}}(?:,\d{{3}}){{1,12}}(?!\d)|\d{{1,40}})(?:\.\d{{1,40}})?|(?<![\w.)])\.\d{{1,40}})
            (?:[eE][-+]?\d{{1,2}}(?!\w))?+)
        (?!\d|[.^⁄]\d|\^-|\s\d⁄|:\d\d(?!\d)|(?<!,\d)(?<!,\d\d),\d\d?(?![\d,]))
        (?:(?:[多余]|\s*|-)(?P<scale>(?:[十百千]?万亿?|[十百千]?亿|千(?![克米瓦])|百(?!分))
            |(?:(?ai:hundred|thousand|million|billion|trillion|bn|mn)|(?<=\d)[kKMB]|(?(money)[mb]|(?!)))(?![A-Za-z])))?
        (?:(?:[多余]|\s*|-)(?!(?:{_MONEY})-?\d)(?P<unit>{spelled}))?
      | (?P<code>\d+(?:(?:[.:,⁄]|\s\d⁄|\^-?)\d+)*|[A-Za-z]++\d(?:[A-Za-z\d]|\.\d)*)
      | [{HAN}] | [^\W\d_{HAN}]+ | [<>≤≥≠±%] | !=
    """
    return re.compile(pattern, re.VERBOSE), units
