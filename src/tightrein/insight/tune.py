"""Asks recorded steps of other models again, and finds the roles that a cheaper one could take. No tool is run."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

from ..agent.asides import prepare
from ..agent.blocking import block
from ..agent.driver import Driver
from ..agent.runnable import new_id
from ..errors import ConfigError, ContentFiltered, ContextOverflow, ProviderError
from ..gate.budget import Budget
from ..gate.claims import Claim
from ..gate.gate import Gate, Halt
from ..gate.model_calls import call_model
from ..gate.record import Record, total
from ..gate.run import Run, read_run
from ..journal.entries import RULE, Ended
from ..journal.sqlite import MEMORY
from ..journal.store import Store, open_store
from ..models.model import Model
from ..money import Money
from .agreement import agree
from .requests import Sent, request
from .scores import wilson

LEAST = 10  # steps of a kind in each half
_NEWEST = 2_000  # runs


@dataclass
class Score:
    """One model on one half of a kind's sample. `was` is what the same steps cost when they were recorded."""

    steps: int = 0
    agreed: int = 0
    cost: Money = field(default_factory=Money)
    was: Money = field(default_factory=Money)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.agreed / self.steps, self.steps) if self.steps else (0, 1)

    def keeps(self, agreement: float) -> bool:
        return self.agreed / self.steps >= agreement and self.cost < self.was


@dataclass
class Kind:
    """One agent's steps in one role. Pairs are the half that chooses, then the half that is held out."""

    agent: str
    role: str
    cost: Money = field(default_factory=Money)  # of all its steps in the runs that were read
    halves: tuple[list[Sent], list[Sent]] = field(default_factory=lambda: ([], []))
    scores: list[tuple[Score, Score]] = field(default_factory=list)  # for each model tried
    chosen: int | None = None
    verdict: str = "too few"  # or "none", "failed", "likely", "confirmed"
    saving: Money = field(default_factory=Money)

    @property
    def moves(self) -> bool:
        return self.verdict in ("likely", "confirmed")

    def decide(self, agreement: float) -> None:
        if min(score.steps for score in self.scores[0]) < LEAST:
            return
        passed = [index for index, (first, _) in enumerate(self.scores) if first.keeps(agreement)]
        self.chosen = min(passed, key=lambda index: self.scores[index][0].cost, default=None)
        # The held-out half can refuse the choice but never picks another, or it would not be held out.
        if self.chosen is None or not (held := self.scores[self.chosen][1]).keeps(agreement):
            self.verdict = "none" if self.chosen is None else "failed"
        else:
            self.verdict = "confirmed" if held.interval[0] >= agreement else "likely"
            self.saving = self.cost * (1 - float(held.cost.to(held.was.currency)) / float(held.was))


@dataclass(frozen=True)
class Tuning:
    kinds: list[Kind]
    runs: int
    asking: Run[Any]  # its own, which is `stopped` if it ended early


def tune(
    store: Store,
    name: str,
    models: Sequence[Model],
    *,
    scope: str | None,
    agreement: float,
    sample: int,
    seed: int,
    budget: Budget | None,
) -> Tuning:
    """`scope` is "" for the runs that have none, and None for all. `sample` is the most steps of each kind."""
    for model in models:
        if model.price_of(0, now := time.time(), now) is None:
            raise ConfigError(f'No price is known for "{model.name}". Try a Model(..., price=...), as file.py:name.')
    recent = partial(store.recent, limit=_NEWEST, agent=name, scope=scope)
    if not (rows := store.database.exists() and store.database.read(recent)):
        where = {None: "", "": " without a scope"}.get(scope, f" in scope {scope!r}")
        raise ConfigError(f"The journal {store.path} has no run of {name!r}{where}. Check --db, --scope, --all-scopes.")
    # A session's turns share their history, so they go to one half together.
    groups: dict[object, list[tuple[str, str]]] = {}
    for row in rows:
        groups.setdefault((row.scope, row.session) if row.session else row.key, []).append((row.scope, row.id))
    kinds = _sample(store, list(groups.values()), sample // 2, random.Random(seed))
    for kind in kinds:
        kind.scores = [(Score(), Score()) for _ in models]
    # In memory: the target's journal and its reports stay as they were, and no scope's text is copied.
    driver = Driver(partial(_ask_all, kinds, models), budget or Budget(), None, is_workflow=True)
    asking = block(driver.advance(open_store(MEMORY), Claim("tune", new_id(), "", name)))
    for kind in kinds:
        kind.decide(agreement)
    return Tuning(kinds, len(rows), asking)


def _sample(store: Store, groups: list[list[tuple[str, str]]], most: int, chance: random.Random) -> list[Kind]:
    """One step of a kind from each group, since those of one run are alike and an interval needs them independent."""
    kinds: dict[tuple[str, str], Kind] = {}
    seen: set[int] = set()
    chance.shuffle(groups)
    for position, group in enumerate(groups):
        steps = [step for place in group for step in _steps(read_run(store, *place))]
        chance.shuffle(steps)
        taken = set()
        for agent, run, step in steps:
            attempts = run._record.requests[step]
            key, cost = (agent, attempts[-1].intent.role), total(attempts)[1]
            kind, digest = kinds.setdefault(key, Kind(*key)), cost is not None and _usable(run._record, step)
            kind.cost += cost or 0
            half = kind.halves[position % 2]
            if digest and digest not in seen and key not in taken and len(half) < most:
                sent = request(run, step)
                if sent.exact:
                    half.append(sent)
                    seen.add(digest)
                    taken.add(key)
    return [kinds[key] for key in sorted(kinds)]


def _steps(run: Run[Any], above: str = "") -> Iterator[tuple[str, Run[Any], str]]:
    agent = above if above and run.agent.startswith(f"{above}.") else run.agent  # a planner's parts share its route
    for step, attempts in run._record.requests.items():
        if attempts[-1].intent.model != RULE:
            yield agent, run, step
    for child in run.children:
        yield from _steps(child, agent)


def _usable(record: Record, step: str) -> int:
    """The request's digest, or 0 unless it has a reply that the run took as it was."""
    result, told = record.requests[step][-1].result, record.told.get(step)
    if not (result and (reply := result.reply)) or (told and (told.note or told.escalated)):
        return 0
    return 0 if reply.cut or reply.flaw or any(call.flaw for call in reply.calls) else result.digest


async def _ask_all(kinds: list[Kind], models: Sequence[Model], gate: Gate, *_: object) -> Ended:
    enough = [kind for kind in kinds if min(map(len, kind.halves)) >= LEAST]
    queues = [[(kind, half, sent) for sent in kind.halves[half]] for kind in enough for half in (0, 1)]
    try:
        # In turns, so that a budget which runs out leaves every half about the same size.
        for kind, half, sent in (each for turn in zip_longest(*queues) for each in turn if each):
            answers = [await _ask(gate, sent, model) for model in models]
            for scores, (agreed, cost) in zip(kind.scores, answers, strict=True):
                score = scores[half]
                score.steps, score.agreed = score.steps + 1, score.agreed + agreed
                score.cost, score.was = score.cost + cost, score.was + (sent.attempt.charge.cost or 0)
    except Halt as halt:
        if halt.reason not in ("cost", "tokens", "steps", "time", "cap"):
            raise
        return Ended("stopped", halt.reason, f"Its budget of {halt.reason} ran out.")
    except ProviderError as error:
        return Ended("stopped", "provider", str(error))
    return Ended("done")


async def _ask(gate: Gate, sent: Sent, model: Model) -> tuple[bool, Money]:
    """Whether the model agrees, and what its reply cost."""
    limit = gate.record.opened.steps if gate.record.opened else None
    if limit is not None and len(gate.record.requests) >= limit:
        raise Halt("steps")
    await prepare(gate, model)
    prompt = sent.prompt(model)
    if sent.attempt.intent.role == "summarise":  # an aside has a cap of its own, and a step has its model's
        prompt.most = sent.attempt.intent.usage.output_tokens
    try:
        answer = await call_model(gate, str(len(gate.record.requests) + 1), prompt, hold_back=False)
    except (ContextOverflow, ContentFiltered):
        return False, sent.attempt.charge.cost or Money()  # it cannot take this step, which saves nothing
    if isinstance(answer, str):
        raise Halt(answer)
    new, recorded = (each.result and each.result.reply for each in (answer, sent.attempt))
    assert new and recorded
    if new.cut and answer.intent.limit:  # the budget's doing, not the model's
        raise Halt(answer.intent.limit)
    return agree(recorded, new, typed=sent.terms.output is not None), answer.charge.cost or Money()
