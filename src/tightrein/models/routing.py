"""Routes: each stands where a model does, and chooses one for each call. They nest."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

from ..errors import ConfigError
from .model import Model

Role: TypeAlias = Literal["plan", "act", "summarise", "classify"]
Routed: TypeAlias = "Model | Route | str"

_RESTART = ""


@dataclass(frozen=True)
class Situation:
    """All that a choice depends on. Models are known by `id`, since two may compare equal."""

    input: str
    role: Role = "act"
    first: bool = False  # nothing has been asked yet
    failures: tuple[str, ...] = ()  # each led to an escalation, but for an empty one, which is a fresh start
    restarted: bool = False
    left: float = 1.0  # the share of the budget
    down: frozenset[int] = frozenset()  # in this step
    too_dear: frozenset[int] = frozenset()
    matched: dict[int, Any] = field(default_factory=dict)  # by set of rules, kept for the run


class Choice(NamedTuple):
    model: Model
    measure: str = ""  # "" where it is the model that would have been used anyway
    reason: str = ""
    instead_of: Model | None = None
    checks: tuple[Callable[[Any], object], ...] = ()
    escalates: bool = False  # a failure leads to another model
    restarts: bool = False  # drift leads to a cleaned context
    spare: bool = False  # an outage leads to another model
    steps_down: bool = False  # a call that barely fits the budget leads to another model
    ruled: Any = None  # a reply that needs no model
    role: str = ""  # where a route chose by another than the one that it was asked for

    def by(self, measure: str, reason: str, instead_of: "Choice") -> "Choice":
        """Savings are counted once, against the model that would be used with no route at any level."""
        reason = self.reason if self.ruled or reason in self.reason else "; ".join(filter(None, [reason, self.reason]))
        return self._replace(measure=measure, reason=reason, instead_of=instead_of.instead_of or instead_of.model)


@runtime_checkable
class Route(Protocol):
    members: tuple["Model | Route", ...]

    @property
    def name(self) -> str: ...

    def choose(self, now: Situation) -> Choice: ...


def routed(given: Routed) -> Model | Route:
    if isinstance(given, list | tuple | set):
        raise ConfigError(
            f"A {type(given).__name__} is not a model. Give several as the arguments of a route: "
            "Fallback(first, second) or Cascade(cheap, dear)."
        )
    return given if isinstance(given, Model | Route) else Model(given)


def choose(route: Model | Route, now: Situation) -> Choice:
    return Choice(route) if isinstance(route, Model) else route.choose(now)


def walk(route: Model | Route) -> Iterator[Model | Route]:
    yield route
    for member in () if isinstance(route, Model) else route.members:
        yield from walk(member)


def _members(route: object, given: Sequence[Routed]) -> tuple[tuple[Model | Route, ...], str]:
    kind = type(route).__name__
    if len(given) < 2:
        raise ConfigError(f"{kind}(...) takes two models or more, each as an argument of its own.")
    members = tuple(map(routed, given))
    return members, f"{kind}({', '.join(member.name for member in members)})"


class Tiers:
    """A model for each role. One that is left out falls to `act`.

    Args:
        act: Takes the steps.
        plan: Writes plans, and takes an agent's first step and the one after a loop warning.
        summarise: Writes summaries and memories.
        classify: Answers for an agent that has no tools and whose output is one of a few values.
    """

    def __init__(
        self,
        *,
        act: Routed,
        plan: "Routed | None" = None,
        summarise: "Routed | None" = None,
        classify: "Routed | None" = None,
    ) -> None:
        given = {"plan": plan, "summarise": summarise, "classify": classify}
        self._roles = {"act": routed(act)} | {role: routed(each) for role, each in given.items() if each is not None}
        self.members = tuple(self._roles.values())
        self.name = f"Tiers({', '.join(f'{role}={model.name}' for role, model in self._roles.items())})"

    def choose(self, now: Situation) -> Choice:
        role = now.role if now.role in self._roles else "act"
        # Without tiers, the model that plans would have to do everything.
        strongest = self._roles.get("plan", self._roles["act"])
        return choose(self._roles[role], now).by("tiers", f"the {role} tier", choose(strongest, now))


class Cascade:
    """Tries the cheapest model first, and goes on to the next when its work fails validation or a check.

    Args:
        check: Takes the answer of any model but the last, and returns False or raises `ValueError` to go on.
    """

    def __init__(self, *models: Routed, check: Callable[[Any], object] | None = None) -> None:
        self.members, self.name = _members(self, models)
        if check is not None and not callable(check):
            raise ConfigError(f"Cascade(check={check!r:.80}) must be a function.")
        self.checks = () if check is None else (check,)

    def choose(self, now: Situation) -> Choice:
        failures, last = now.failures, self.members[-1]
        reason = next((f"escalated: {why}" for why in reversed(failures) if why), "the cheapest model goes first")
        dearest = choose(last, replace(now, failures=()))
        for member in self.members[:-1]:
            # A route within this one uses up failures of its own.
            passed = (n for n, why in enumerate(failures) if why and not _escalates(member, now, failures[:n]))
            used = next(passed, None)
            if used is None:
                choice = choose(member, replace(now, failures=failures)).by("cascade", reason, dearest)
                return choice._replace(escalates=True, checks=choice.checks + self.checks)
            failures = failures[used + 1 :]
        return choose(last, replace(now, failures=failures)).by("cascade", reason, dearest)


def _escalates(route: Model | Route, now: Situation, failures: tuple[str, ...]) -> bool:
    return choose(route, replace(now, failures=failures)).escalates


class Fallback:
    """Uses the first model, and the next while that one's provider is down or out of credit."""

    def __init__(self, *models: Routed) -> None:
        self.members, self.name = _members(self, models)

    def choose(self, now: Situation) -> Choice:
        choices = [choose(member, now) for member in self.members]
        if choices[0].ruled:  # it needs no provider
            return choices[0]
        untried = [choice for choice in choices if id(choice.model) not in now.down] or choices[:1]
        choice = next((each for each in untried if each.model.outage.until < time.monotonic()), untried[0])
        if choice is not choices[0]:
            choice = choice.by("fallback", choices[0].model.outage.cause, choices[0])
        return choice._replace(spare=choice.spare or len(untried) > 1)


class StepDown:
    """Uses `model` until less than `below` of the budget is left, or a call to it no longer fits; then `cheaper`."""

    def __init__(self, model: Routed, cheaper: Routed, *, below: float = 0.3) -> None:
        self.members, self.name = _members(self, (model, cheaper))
        if not (type(below) in (int, float) and 0 <= below <= 1):
            raise ConfigError(f"StepDown(below={below!r}) must be a share of the budget, from 0 to 1.")
        self._below = below

    def choose(self, now: Situation) -> Choice:
        usual = choose(self.members[0], now)
        if id(usual.model) in now.too_dear:
            reason = f"a call to {usual.model.name} does not fit the budget"
        elif now.left < self._below:
            reason = f"{now.left:.0%} of the budget is left"
        else:
            # Where `cheaper` would be the same model, or has no more room, the call is worth trying as it is.
            other = choose(self.members[1], now).model
            has_other = other is not usual.model and id(other) not in now.too_dear | now.down
            return usual._replace(steps_down=usual.steps_down or has_other)
        return choose(self.members[1], now).by("step down", reason, usual)


class FreshStart:
    """When a run on `model` drifts, it is tried once more on `cheaper`, with a cleaned context.

    Drift is an answer that fails validation, or a loop warning. Writes that were made are listed, and not repeated.
    """

    def __init__(self, model: Routed, cheaper: Routed) -> None:
        self.members, self.name = _members(self, (model, cheaper))

    def choose(self, now: Situation) -> Choice:
        if _RESTART not in now.failures:
            usual = choose(self.members[0], now)
            return usual._replace(restarts=usual.restarts or not (now.restarted or usual.escalates))
        at = now.failures.index(_RESTART)
        usual = choose(self.members[0], replace(now, failures=now.failures[:at]))
        choice = choose(self.members[1], replace(now, failures=now.failures[at + 1 :]))
        return choice.by("fresh start", "the run had drifted", usual)
