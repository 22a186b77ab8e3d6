"""The search terms of Chinese and English text, found with no model and no dictionary."""

import functools
import operator
import re
import unicodedata

_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_RUNS = f"([{_CJK}]+)|([^\\W_{_CJK}]+)"
_CODE = r"(?<![a-z0-9])[a-z]{1,12}-[0-9][a-z0-9]{0,20}"
_ACCENTS = "[\u0300-\u036f\u00ad\u200b-\u200d]"  # and the invisible marks that would part a word
_STOP_WORDS = """a about after all also am an and any are as at be been before being between both but by can could d did
    do does doing during each for from had has have having he her here him his how i if in into is it its ll m many me
    might much must my no nor not of on onto or our re s shall she should so some such t than that the their them then
    there these they this those to ve was we were what when where whether which while who whom whose why will with
    would you your"""
_STOPS = frozenset(_STOP_WORDS.split())
_ASKING = "为什么|什么样|什么时候|什么|怎么样|怎么|怎样|如何|多少|哪里|哪儿|哪些|哪个|哪一|是否|请问|[哪谁吗呢]"
_PARTICLES = frozenset("的了是在和与及或也都就而被把着之其这那有为于个我你他她它们")


def terms(text: str, *, starts: tuple[str, ...] = ("",)) -> list[str]:
    """Stemmed words, and each Chinese character and pair of neighbours, with repeats and without stop words.

    `terms("Refunded 退款单")` is `["refund", "退", "款", "单", "退款", "款单"]`.
    A code is also taken whole: `XR-20` gives `xr20` too.
    Only words with one of the `starts` are stemmed.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text)))
        text = re.sub(_ASKING, " ", text)
    text = text.casefold()
    found = [code.replace("-", "") for code in re.findall(_CODE, text)] if "-" in text else []
    for run, word in re.findall(_RUNS, text):
        if run:
            found += [character for character in run if character not in _PARTICLES]
            found += map(operator.add, run, run[1:])
        elif word not in _STOPS:
            found.append(_stem(word[:64]) if word.startswith(starts) else word)
    return found


def is_cjk(term: str) -> bool:
    return bool(re.match(f"[{_CJK}]", term))


@functools.lru_cache(1 << 16)
def _stem(word: str) -> str:
    if not (word.isascii() and word.isalpha()):
        return word
    import snowballstemmer

    return str(snowballstemmer.stemmer("english").stemWord(word))  # a new one each time: it is not safe across threads
