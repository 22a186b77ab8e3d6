"""Whether two replies to one request say the same, judged with no model."""

import re
from collections import Counter
from functools import cache
from typing import Any

from ..agent.output import Output
from ..jsontext import read
from ..knowledge.terms import terms
from ..messages import Reply

_OVERLAP = 0.6
_LONGEST_VALUE = 80  # characters; a longer string in a typed answer is prose


def agree(recorded: Reply, new: Reply, *, typed: bool) -> bool:
    if new.cut or new.flaw or any(call.flaw for call in new.calls):
        return False
    if recorded.calls or new.calls:
        ours, theirs = ([(call.name, read(call.arguments)) for call in reply.calls] for reply in (recorded, new))
        return all(ours.count(call) == theirs.count(call) for call in ours + theirs)
    if not typed:
        return _same_prose(recorded.text, new.text)
    try:
        return _same_value(*(read(_any().find(reply.text)) for reply in (recorded, new)))
    except ValueError:
        return False


@cache
def _any() -> Output:
    return Output(Any)


def _same_value(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_same_value(a.get(key), b.get(key)) for key in a | b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_value, a, b))
    if isinstance(a, str) and isinstance(b, str) and len(a) > _LONGEST_VALUE:
        return _same_prose(a, b)
    return bool(a == b)


def _same_prose(a: str, b: str) -> bool:
    if set(re.findall(r"\d+", a)) != set(re.findall(r"\d+", b)):
        return False
    ours, theirs = Counter(terms(a)), Counter(terms(b))
    if not (ours and theirs):  # such as "No."
        return re.findall(r"\w+", a.casefold()) == re.findall(r"\w+", b.casefold())
    return 2 * (ours & theirs).total() >= _OVERLAP * (ours.total() + theirs.total())
