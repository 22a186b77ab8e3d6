"""A route at work in one run: each choice, what makes the next one differ, and what it saved."""

import logging
import time
from dataclasses import replace

from ..errors import OutOfCredit, ProviderError
from ..gate.gate import Gate
from ..gate.record import Request
from ..journal.entries import Saved
from ..models.model import Model
from ..models.routing import Choice, Role, Route, Situation
from ..money import Money, Usage

_OUTAGE_SECONDS = 30

log = logging.getLogger("tightrein")


class Steering:
    def __init__(self, gate: Gate, route: Model | Route) -> None:
        self._gate, self._route = gate, route
        self._fixed = Choice(route) if isinstance(route, Model) else None
        self._now = Situation(gate.record.started.input)

    def choose(self, role: Role) -> Choice:
        if self._fixed:
            return self._fixed
        assert not isinstance(self._route, Model)
        record = self._gate.record
        now = replace(
            self._now,
            role=role,
            first=not record.answer("1"),
            failures=tuple(told.escalated for told in record.told.values() if told.escalated),
            restarted=record.restarted is not None,
            left=self._gate.limits.share_left(record.spent, record.tokens),
        )
        return self._route.choose(now)

    def around(self, choice: Choice, role: Role, error: ProviderError | None) -> bool:
        """Whether there is another model for a step that met this error, or, with none, did not fit the budget."""
        now, model = self._now, choice.model
        if error is None:
            self._now = replace(now, too_dear=now.too_dear | {id(model)})
        elif error.transient or isinstance(error, OutOfCredit):
            model.outage.until, model.outage.cause = time.monotonic() + _OUTAGE_SECONDS, str(error)
            self._now = replace(now, down=now.down | {id(model)})
        other = self.choose(role).model
        if other is model or id(other) in self._now.down | self._now.too_dear:
            return False
        if error:
            log.warning('%s Going on with "%s".', error, other.name)
        return True

    def answered(self, choice: Choice, request: Request) -> None:
        if self._now.down:
            self._now = replace(self._now, down=frozenset())
        if choice.measure:
            charge = request.charge
            usual = _cost(choice.instead_of, charge.usage)
            saved = None if usual is None or charge.cost is None else usual - charge.cost
            self._gate.append(Saved(charge.step, choice.measure, choice.reason, cost=saved))

    def ruled(self, choice: Choice, tokens: int) -> None:
        """The call that was not made is priced by its input alone."""
        self._gate.append(Saved("1", "rule", choice.reason, tokens, _cost(choice.instead_of, Usage(tokens))))

    def wasted(self, choice: Choice, request: Request, why: str) -> None:
        """An answer that was not used saved nothing: all of its cost is lost."""
        usual = _cost(choice.instead_of, request.charge.usage)
        self._gate.append(Saved(request.intent.step, choice.measure, f"not used: {why}", cost=usual and -usual))


def _cost(model: Model | None, usage: Usage) -> Money | None:
    price = model.price_of(usage.input_tokens, now := time.time(), now) if model else None
    return price.of(usage) if price else None
