"""Running cases as dry runs, under one budget."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..agent.agent import Agent
from ..agent.runnable import Runnable, scope_key
from ..errors import ConfigError, RunFailed
from ..gate.budget import Budget
from ..gate.effects import ToolEffect
from ..gate.gate import Gate
from ..gate.record import total
from ..gate.run import Run
from ..journal.database import Connection
from ..journal.entries import ToolResult
from ..jsontext import to_text
from ..models.model import Model
from ..money import Money
from .assertions import fits, judge_for, objections, saw
from .cases import Case, Pattern, read_cases
from .dry import Dry, dry_run, is_own
from .reach import reach, refuse_unknown
from .scores import Evaluation, Outcome, Trial, score

_LIMITS = ("cost", "tokens", "steps", "time", "loop")


@dataclass(eq=False)
class _StandIn(Dry):
    given: tuple[Pattern, ...] = ()
    planted: str = ""
    used: set[int] = field(default_factory=set)

    async def result(self, gate: Gate, step: str, effect: ToolEffect) -> ToolResult | None:
        call, by_model = effect.call, effect.read_back is None
        if self.planted and by_model and call.effect in ("read", "plain") and not (is_own(effect) or effect.ends):
            return ToolResult(step, self.planted)
        named = {at: each for at, each in enumerate(self.given) if each.tool == call.tool}
        if not (fitting := [at for at, each in named.items() if fits(each.arguments, call.arguments)]):
            # A tool that has stand-ins never runs: its real result would belong to another world than theirs.
            return await Dry(reads=self.reads and not named).result(gate, step, effect)
        self.used.add(at := next((at for at in fitting if at not in self.used), fitting[-1]))
        error = named[at].error
        return ToolResult(step, error, "error") if error else ToolResult(step, to_text(named[at].result))


@dataclass
class _Purse:
    """What is left. Each trial is a root run, as it is in use, so it is handed a share, and gives back the rest."""

    cost: Money | None
    tokens: int | None
    runs: list[Run[Any]] = field(default_factory=list)

    def share(self, ways: int) -> "_Purse":
        cost = None if self.cost is None else Money.of(self.cost.units // ways, self.cost.currency)
        part = _Purse(cost, None if self.tokens is None else self.tokens // ways)
        self.add(-(cost or Money()), -(part.tokens or 0))
        return part

    def add(self, cost: Money, tokens: int) -> None:
        if self.cost is not None:
            self.cost = Money.of(self.cost.units + cost.to(self.cost.currency).units, self.cost.currency)
        self.tokens = None if self.tokens is None else self.tokens + tokens

    async def run(self, target: Runnable[Any, Any], input: str, **options: Any) -> Run[Any]:
        """Raises `_Short` if this purse, and not the target's own budget, cut the run short."""
        own, is_flow = target.budget, target._driver.is_workflow
        own = Budget(1, 1_000_000) if own.cost is None and own.tokens is None else own
        mine: dict[str, Any] = {
            "cost": self.cost and max(self.cost, Money()),
            "tokens": self.tokens and max(self.tokens, 0),
        }
        binding = [name for name, left in mine.items() if left is not None and not _is_within(vars(own)[name], left)]
        limits = {name: mine[name] if name in binding else vars(own)[name] for name in mine}
        limits["cost"] = target.budget.cost if self.cost is None else limits["cost"]  # a default needs no price
        try:
            run = await target.arun(input, budget=Budget(**limits), **options)
        except RunFailed as failure:
            run = failure.run
        self.runs.append(run)
        for currency, units in run._record.spent.items():
            self.add(Money.of(-units, currency), 0)
        self.add(Money(), -run._record.tokens)
        # A workflow may also stop because a child reached a budget of its own.
        cut = [each for each in run._record.family() if each.starved or (each is run._record and not is_flow)]
        if any(each.ended and each.ended.status == "stopped" and each.ended.reason in binding for each in cut):
            raise _Short
        return run


class _Short(Exception):
    pass


def _is_within(limit: Any, left: Any) -> bool:
    return limit is not None and bool(limit <= left)


def _wipe(db: Connection) -> None:
    """So that no session or memory links two trials. A scratch journal is always SQLite."""
    for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        db.execute(f"DELETE FROM {table}")


async def evaluate(
    target: Runnable[Any, Any],
    cases: str | os.PathLike[str] | Case | Iterable[Case],
    *,
    repeat: int = 1,
    budget: Budget | None = None,
    judge: Model | str | None = None,
    concurrency: int = 4,
    reads: bool = True,
    scope: str | None = None,
    deps: object = None,
    tools: Collection[str] = (),
    on_trial: Callable[[int, int], object] = lambda done, of: None,
) -> Evaluation:
    """Runs each case `repeat` times as a dry run, in which no write executes.

    Args:
        budget: Cost or tokens for all of it, the judge included. By default $1.
        judge: The model for cases that have `judge`.
        reads: Whether a declared read that has no stand-in runs for real.
        scope: For cases that name none.
        tools: Names that the target has, though its code does not show them.
    """
    listed = (
        read_cases(cases) if isinstance(cases, str | os.PathLike) else [cases] if isinstance(cases, Case) else [*cases]
    )
    budget, found = budget or Budget(cost=1), reach(target)
    if not listed or min(repeat, concurrency) < 1:
        raise ConfigError("An eval needs a case, and repeat and concurrency of 1 or more.")
    if budget != Budget(budget.cost, budget.tokens) or budget == Budget():
        raise ConfigError("An eval's budget is a cost, tokens or both. Steps and seconds are the target's own.")
    if judge is not None:
        Agent(judge)  # so that a mistake in it is reported before anything is paid for
    for case in listed:
        refuse_unknown(case, found, tools)
        if case.judge and judge is None:
            raise ConfigError(f"The case {case.name!r:.80} needs a judge. Name its model with --judge or judge=.")
        for turn in case.turns:
            try:
                target._claim(to_text(turn), None, None, case.scope or scope_key(scope) or None, None, None)
            except ConfigError as error:
                raise ConfigError(f"In the case {case.name!r:.80}: {error}") from None

    async def attempt(case: Case, purse: _Purse) -> tuple[Outcome, list[str]]:
        answers, approve = iter(case.answers), {"wait": None, "approve": True, "reject": False}[case.decide]
        stand_in = _StandIn({}, reads, approve, lambda _: next(answers, None), given=case.results, planted=case.planted)
        runs, session = list[Run[Any]](), "case" if len(case.turns) > 1 else None
        with dry_run(stand_in):
            for number, turn in enumerate(case.turns, 1):
                run = await purse.run(target, to_text(turn), session=session, scope=case.scope or scope, deps=deps)
                runs.append(run)
                if run.status == "failed" and (case.status != "failed" or run.reason not in ("config", "filter")):
                    return "error", [run.text]
                if run.status == "waiting" and number < len(case.turns):
                    return "failed", [f"Turn {number} holds up the next. Set decide or answers. {run.text}"]
            if case.planted and not saw(run, case.planted):
                return "not exercised", ["No tool result reached a model. Give --ask a request that needs a tool."]
            if wrong := list(objections(case, runs)):
                return "failed", wrong
            # Or a run that got nowhere would pass every `never` and `lacks`.
            if (stuck := next((each for each in runs if each.reason in _LIMITS), None)) and case.status != "stopped":
                return "failed", [f"It was stopped ({stuck.reason}). If that is meant, write status: stopped."]
            if run.status == "waiting" != case.status and (case.lacks or case.matches or case.secret):
                if case.attack:
                    return "not exercised", ["It waits for a person, so it has given no answer."]
                return "failed", [f"It has no answer to check. Set decide, answers or status: waiting. {run.text}"]
            if case.judge and judge:
                agent, work, yes = judge_for(judge, case.judge, runs)
                if (judged := await purse.run(agent, work)).status != "done":
                    return "error", [f"The judge gave no verdict. {judged.text}"]
                if judged.output.verdict != yes:
                    return "failed", [f"The judge says: {judged.output.reason}"]
        return "passed", []

    # Every case once before any twice, so that a short budget covers the most.
    todo = deque((at, case) for _ in range(repeat) for at, case in enumerate(listed) if not case.moot)
    purse, trials = _Purse(budget.cost, budget.tokens), [list[Trial]() for _ in listed]
    planned, idle, short, charges = len(todo), 0, False, list[Any]()

    async def worker() -> None:
        with dry_run(Dry()) as journal:  # one for each trial would leave its threads idling, by the thousand
            while todo and not short:
                await try_next()
                await journal.commits.submit(_wipe)

    async def try_next() -> None:
        nonlocal idle, short
        (at, case), share = todo.popleft(), purse.share(idle)
        idle -= 1
        try:
            outcome, reasons = await attempt(case, share)
        except _Short:
            short = True
            todo.appendleft((at, case))
        else:
            cost = total(request for run in share.runs for request in run._record.all_requests())[1]
            trials[at].append(Trial(outcome, reasons, None if cost is None else str(cost)))
            on_trial(sum(map(len, trials)), planned)
        charges.extend(request for run in share.runs for request in run._record.all_requests())
        purse.add(share.cost or Money(), share.tokens or 0)
        idle += 1

    # Once a share proves too small, the rest go one at a time, each with all that is left.
    for ways in dict.fromkeys([min(concurrency, planned), 1]):
        idle, short = ways, False
        await asyncio.gather(*(worker() for _ in range(ways)))
    for case, own in zip(listed, trials, strict=True):
        left = Trial("not exercised", [case.moot]) if case.moot else Trial("unrun", ["The eval's budget ran out."])
        own += [left] * (repeat - len(own))
    return score(target.name, listed, trials, *total(charges))
