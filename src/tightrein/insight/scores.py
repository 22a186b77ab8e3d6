"""An eval's result, how sure its pass rate is, and how two results differ."""

import hashlib
import math
import re
from collections import Counter
from pathlib import Path
from typing import Literal, TypeAlias
from xml.etree import ElementTree

import msgspec

from ..errors import ConfigError
from ..money import Money, Usage
from .cases import Case

# In the order in which one trial's outcome stands for its case.
Outcome: TypeAlias = Literal["failed", "error", "unrun", "passed", "not exercised"]
OUTCOMES: tuple[Outcome, ...] = ("failed", "error", "unrun", "passed", "not exercised")
_Z, _NOISE = 1.96, 0.05


class Trial(msgspec.Struct, frozen=True):
    outcome: Outcome
    reasons: list[str]
    cost: str | None = None


class Score(msgspec.Struct, frozen=True):
    """A case's trials. `tried` leaves out those that were unrun or not exercised."""

    name: str
    digest: str  # tells whether the case itself has changed
    outcome: Outcome
    passed: int
    tried: int
    interval: tuple[float, float] | None
    trials: list[Trial]

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(reason for trial in self.trials for reason in trial.reasons))


class Evaluation(msgspec.Struct, frozen=True):
    """True if `ok`: something passed, and nothing failed, met an error or was left unrun."""

    target: str
    ok: bool
    pass_rate: float | None
    interval: tuple[float, float] | None
    cost: float | None
    currency: str | None
    tokens: int
    cases: list[Score]

    def __bool__(self) -> bool:
        return self.ok

    def summary(self) -> str:
        counts = Counter(case.outcome for case in self.cases)
        parts = [", ".join(f"{counts[each]} {each}" for each in OUTCOMES if counts[each])]
        if self.interval and self.pass_rate is not None:
            parts += ["Pass rate {:.0%} (95% interval {:.0%} to {:.0%})".format(self.pass_rate, *self.interval)]
        cost = "price unknown" if self.cost is None else f"{Money(self.cost).amount:.6f} {self.currency}"
        return ". ".join([*parts, f"{self.tokens:,} tokens, {cost}."])

    def __str__(self) -> str:
        lines = (f"{case.outcome}: {case.name}: {reason}" for case in self.cases for reason in case.reasons)
        return "\n".join([*lines, self.summary()])


def wilson(rate: float, count: int) -> tuple[float, float]:
    """The 95% interval."""
    middle, spread = rate + _Z**2 / (2 * count), _Z * math.sqrt((rate * (1 - rate) + _Z**2 / (4 * count)) / count)
    return abs(round((middle - spread) / (1 + _Z**2 / count), 4)), round((middle + spread) / (1 + _Z**2 / count), 4)


def score(target: str, cases: list[Case], trials: list[list[Trial]], usage: Usage, cost: Money | None) -> Evaluation:
    scores = []
    for case, own in zip(cases, trials, strict=True):
        counts = Counter(trial.outcome for trial in own)
        passed, tried = counts["passed"], counts["passed"] + counts["failed"] + counts["error"]
        # What is filled in from the target is left out, or a new prompt would make it another case.
        digest = hashlib.sha256(msgspec.json.encode(msgspec.structs.replace(case, secret=()))).hexdigest()[:12]
        interval = wilson(passed / tried, tried) if tried else None
        scores.append(Score(case.name, digest, min(counts, key=OUTCOMES.index), passed, tried, interval, own))
    # Repeats of a case tend to agree, so the sample is the cases. A rate varies no more than a pass or a fail does.
    rates = [each.passed / each.tried for each in scores if each.tried]
    rate = sum(rates) / len(rates) if rates else None
    ok = min((each.outcome for each in scores), key=OUTCOMES.index) == "passed"
    amount, currency = (None, None) if cost is None else (float(cost), cost.currency)
    interval = None if rate is None else wilson(rate, len(rates))
    return Evaluation(target, ok, rate, interval, amount, currency, usage.total_tokens, scores)


def load(path: Path) -> Evaluation:
    from ..knowledge.readers import decode  # PowerShell's > writes UTF-16

    try:
        return msgspec.json.decode(decode(path.read_bytes()).lstrip("\ufeff"), type=Evaluation)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is not a saved eval ({error}). Make one with `tightrein eval --save`.") from None


class Change(msgspec.Struct, frozen=True):
    name: str
    before: tuple[int, int]  # passes, and trials with a verdict
    after: tuple[int, int]
    worse: bool
    p: float
    beyond_noise: bool


class Comparison(msgspec.Struct, frozen=True):
    verdict: Literal["better", "worse", "within noise"]
    p: float
    compared: int
    changes: list[Change]
    left_out: dict[str, str]


def compare(before: Evaluation, after: Evaluation) -> Comparison:
    """Fisher's exact test for each case, allowing for their number, and a sign test over the cases."""
    old, new = ({case.name: case for case in each.cases} for each in (before, after))
    pairs, left_out = {}, {}
    for name in old | new:
        if name not in old or name not in new:
            left_out[name] = "only one eval has it"
        elif old[name].digest != new[name].digest:
            left_out[name] = "the case was changed"
        elif not (_verdicts(old[name])[1] and _verdicts(new[name])[1]):
            left_out[name] = "it has no verdict in one eval"
        else:
            pairs[name] = _verdicts(old[name]), _verdicts(new[name])
    if not pairs:
        raise ConfigError("The two evals have no case with a verdict in both. Run the same cases twice.")
    changes = []
    for name, ((was, first), (now, second)) in pairs.items():
        if was * second != now * first:
            p = _as_rare([math.comb(first, n) * math.comb(second, was + now - n) for n in range(was + now + 1)], was)
            changes.append(Change(name, *pairs[name], now * first < was * second, p, p * len(pairs) < _NOISE))
    worse = sum(change.worse for change in changes)
    p = _as_rare([math.comb(len(changes), n) for n in range(len(changes) + 1)], worse)
    direction: Literal["better", "worse"] = "worse" if 2 * worse > len(changes) else "better"
    return Comparison(direction if p < _NOISE else "within noise", p, len(pairs), changes, left_out)


def _verdicts(case: Score) -> tuple[int, int]:
    """An outage says nothing of a change."""
    return case.passed, sum(trial.outcome in ("passed", "failed") for trial in case.trials)


def _as_rare(ways: list[int], seen: int) -> float:
    return sum(each for each in ways if each <= ways[seen]) / sum(ways)


def junit(result: Evaluation) -> bytes:
    # Unrun is an error and not a skip, which a build would show as green.
    tags = {"failed": "failure", "error": "error", "unrun": "error", "not exercised": "skipped"}
    counts = Counter(tags.get(case.outcome) for case in result.cases)
    totals = {"failures": counts["failure"], "errors": counts["error"], "skipped": counts["skipped"]}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {key: str(count) for key, count in totals.items()})
    suite.attrib |= {"name": result.target, "tests": str(len(result.cases))}
    for case in result.cases:
        element = ElementTree.SubElement(suite, "testcase", classname=result.target, name=case.name)
        if tag := tags.get(case.outcome):
            message = f"{case.outcome}, {case.passed} of {case.tried} passed: {case.reasons[0]}"
            ElementTree.SubElement(element, tag, type=case.outcome, message=message).text = "\n".join(case.reasons)
    text = ElementTree.tostring(root, "unicode")
    return re.sub("[\x00-\x08\x0b-\x1f\ufffe\uffff]", lambda bad: ascii(bad[0])[1:-1], text).encode()  # XML has none
