"""Finding measurements in a text, and comparing each with its limits in exact arithmetic."""

import re
from dataclasses import dataclass
from decimal import Decimal
from unicodedata import normalize

from tightrein import ConfigError
from tightrein.kit.tables import Column, Table

from .history import PRODUCT
from .names import Names, plain

_COLUMNS = {
    "product": Column(PRODUCT, optional=True, blank=True),
    "feature": Column("feature|characteristic|measurement|check|检验项目|项目|特性"),
    # Not optional, or under an unusual header it would be passed over, and so would every part that is too small.
    "min": Column("min|minimum|lower limit|lsl|下限|最小值", "number", blank=True, shared=True),
    "max": Column("max|maximum|upper limit|usl|limit|上限|最大值", "number", blank=True, shared=True),
    "unit": Column("unit|units|单位", blank=True),
    "clause": Column("clause|standard|reference|条款|标准|依据", optional=True, blank=True),
}
_SIZES = {
    "length": "1 mm 毫米 millimeter|10 cm 厘米|1000 m 米|0.001 μm um 微米 micron|0.01 丝|25.4 inch inches 英寸",
    "area": "1 mm2 平方毫米|100 cm2 平方厘米",
    "mass": "1 g 克 gram|1000 kg 千克 公斤|0.001 mg 毫克",
    "force": "1 n 牛|1000 kn 千牛",
    "torque": "1 n·m n.m 牛米",
    "pressure": "1 pa|1000 kpa 千帕|1000000 mpa 兆帕|100000 bar",
    "angle": "1 ° deg degree 度",
    "heat": "1 °c 摄氏度",
    "share": "1 %",
}
_UNITS = {
    unit: (kind, Decimal(size))
    for kind, sizes in _SIZES.items()
    for size, *units in map(str.split, sizes.split("|"))
    for unit in units
}
_VAGUE = r"(?:(?<![a-z\d.-])\d[\d.,]*(?: *(?:[–~x×*/±到至]|to)|-)"
_VAGUE += r"|[<>≤≥±]=?|(?:over|under|above|below|beyond|than|least|most|up to|exceed(?:s|ed|ing)?|limit by|spec by)"
_VAGUE += r"(?: by)?|(?:超[过出差标]|[大小高低多少]于|[至最][少多]|不[到足]|偏[大小厚薄长短]|多出)了?) *"
_VAGUE_AFTER = r" *(?:以[上下内]|多(?!处)|[余+±]|开外|or (?:more|less)|too\b|(?:over|under|above|below|beyond|out of)"
_VAGUE_AFTER += r"(?: (?:the |its )?(?:limit|spec|tol|max|min|nominal)| ?size|(?! *\w)))"
_LISTED = r"(?:[、~至到]|实测|\b(?:to|measured|actual))[ :为是]*$"
_LINK = r"(?:[ :=]|is|of|was|about|measure[sd]|reads|为|是|约|达|实测)*"


@dataclass
class Limit:
    product: str
    feature: str
    min: Decimal | None
    max: Decimal | None
    unit: str
    clause: str


@dataclass
class Comparison:
    measured: str
    verdict: str  # a key of words.yaml
    limit: Limit | None = None
    converted: str = ""


def read_limits(table: Table) -> list[Limit]:
    limits = [Limit(**row | {"unit": row["unit"].rstrip(".。")}) for row in table.rows(_COLUMNS)]
    for each in limits:
        if each.min is each.max is None or (each.min is not None and each.max is not None and each.min > each.max):
            raise ConfigError(f"{table.path}: {each.feature!r} needs a min or a max, with the min below the max.")
    return limits


def compare(text: str, limits: list[Limit], guesses: list[tuple[str, str]], names: Names) -> list[Comparison]:
    """Numbers and units come from the text alone. `guesses` give the feature of a value that no name precedes."""
    units = sorted({*_UNITS, *(plain(each.unit) for each in limits)} - {""}, key=len, reverse=True)
    number = r"(?<![a-z\d.])(?P<number>[-−]?(?:\d+(?:,\d{3})*(?:[.,]\d+)?|\.\d+))"
    quantity = re.compile(
        rf"(?P<vague>{_VAGUE})?{number} *(?:(?P<unit>{'|'.join(map(re.escape, units))})s?(?![a-z\d/]))?"
    )
    guessed = [
        (match.group("number", "unit"), name) for name, value in guesses if (match := quantity.search(plain(value)))
    ]
    found, typed = [], text
    for match in quantity.finditer(text := plain(text)):
        before, after = text[: match.start()], text[match.end() :]
        named = [each for each in limits if re.search(rf"{names.pattern(each.feature)}{_LINK}$", before)]
        longest = max((each.feature for each in named), key=len, default="")
        # Two features may have the same value, and then it is held to the limits of both.
        features = [longest] if longest else [name for value, name in guessed if value == match.group("number", "unit")]
        applying = [each for each in limits if names.key(each.feature) in map(names.key, features)]
        # A bare number that looks measured is listed, or the part would pass on its other values.
        decimal = "." in match["number"] and not re.match(r"\.\d", after)
        if applying or match["unit"] or decimal or (re.search(_LISTED, before) and not after[:1].isalnum()):
            found += [_judge(match, each, typed) for each in applying] or [Comparison(match[0].strip(), "no_limit")]
    compared = {names.key(each.limit.feature) for each in found if each.limit}
    missed = {*map(names.key, names.among((each.feature for each in limits), text))} - compared
    return found + [Comparison("", "no_value", each) for each in limits if names.key(each.feature) in missed]


def _judge(match: re.Match[str], limit: Limit, typed: str) -> Comparison:
    said, number, unit = match[0].strip(), match["number"].replace("−", "-"), match["unit"] or ""
    (kind, size), (wanted, per) = (_UNITS.get(each, (each, Decimal(1))) for each in (unit, plain(limit.unit)))
    if match["vague"] or re.match(_VAGUE_AFTER, match.string[match.end() :]):
        return Comparison(said, "vague", limit)
    if (number[0] == "-" and limit.min is None) or ("," in number and not re.fullmatch(r"-?(\d+,\d\d?|0,\d+)", number)):
        return Comparison(said, "vague", limit)  # the minus may be a dash, and 1,200 may be 1.2
    other_prefix = rf"{re.escape(match['number'])}\s*{limit.unit[:1].swapcase()}"  # mΩ is a billionth of MΩ
    if kind != wanted or (unit[:1] == "m" and unit not in _UNITS and re.search(other_prefix, normalize("NFKC", typed))):
        return Comparison(said, "other_unit", limit)
    value = Decimal(number.replace(",", ".")) * size
    outside = (limit.min is not None and value < limit.min * per) or (limit.max is not None and value > limit.max * per)
    converted = f"{round(value / per, 6).normalize():f} {limit.unit}" if size != per and abs(value) < 10**15 else ""
    return Comparison(said, "fails" if outside else "meets", limit, converted)
