"""A route at work in one run: each choice, what makes the next one differ, and what it saved."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from ..errors import OutOfCredit, ProviderError
from ..gate.gate import Gate
from ..gate.model_attempt import fit
from ..gate.model_calls import call_model
from ..gate.record import Request
from ..gate.retries import backoff
from ..journal.entries import Saved
from ..messages import Reply
from ..models.model import Model
from ..models.prompt import Prompt
from ..models.routing import Choice, Role, Route, Situation
from ..money import Money, Usage

_OUTAGE_SECONDS = 30
_SECONDS_WITH_A_SPARE = 120.0
_ROOMY_CAP = 1_000  # with fewer tokens a reply may well be cut, and the last of the money spent on it
_UNUSED = "not used: "

log = logging.getLogger("tightrein")


class Steering:
    def __init__(self, gate: Gate, route: Model | Route) -> None:
        self._gate, self._route = gate, route
        self._fixed = Choice(route) if isinstance(route, Model) else None
        self._down: frozenset[int] = frozenset()
        self._too_dear: frozenset[int] = frozenset()
        self._matched: dict[int, object] = {}

    @property
    def writer(self) -> Model:
        """The model that a summary would go to now."""
        return self.choose("summarise").model

    def choose(self, role: Role, failures: tuple[str, ...] = ()) -> Choice:
        """`failures` are those of one call, which the journal does not hold against the run."""
        if self._fixed:
            return self._fixed
        assert not isinstance(self._route, Model)
        record = self._gate.record
        restart = record.restarted and record.restarted.step
        recorded = (told.escalated for step, told in record.told.items() if told.escalated or step == restart)
        now = Situation(
            record.started.input,
            role,
            first=role != "summarise" and not record.answer("1"),
            failures=(*recorded, *failures),
            restarted=bool(restart),
            left=self._gate.limits.share_left(record.spent, record.tokens),
            down=self._down,
            too_dear=self._too_dear,
            matched=self._matched,
        )
        return self._route.choose(now)

    def send(self, step: str, choice: Choice, prompt: Prompt, hold_back: bool) -> Awaitable[Request | str]:
        """`call_model`, and the record of why it was this model."""
        if self._fixed:
            return call_model(self._gate, step, prompt, hold_back=hold_back)
        return self._send(step, choice, prompt, hold_back)

    async def call(
        self,
        step: str,
        role: Role,
        prompt_for: Callable[[Model], Awaitable[Prompt | None]],
        *,
        hold_back: bool,
        flaw: Callable[[Reply], str] = lambda _: "",
    ) -> Request | str:
        """Takes a call that is not a step of the loop along the route. `prompt_for` gives None where none fits."""
        failures: tuple[str, ...] = ()
        while True:
            choice = self.choose(role, failures)
            try:
                if prompt := await prompt_for(choice.model):
                    prompt.role = choice.role or role
                answer = await self.send(step, choice, prompt, hold_back) if prompt else "cost"
            except ProviderError as error:
                if self.around_outage(choice, role, error, failures):
                    continue
                raise
            if isinstance(answer, str):
                if self.around_cost(choice, role, failures):
                    continue
                return answer
            assert answer.result and answer.result.reply
            if not (why := choice.escalates and flaw(answer.result.reply)):
                return answer
            self.wasted(answer, why)
            failures += (why,)

    def around_outage(self, choice: Choice, role: Role, error: ProviderError, failures: tuple[str, ...] = ()) -> bool:
        """Whether there is another model for a call that met this error."""
        if error.transient or (error.status or 0) >= 500 or isinstance(error, OutOfCredit):
            outage, full = choice.model.outage, error.reason == "rate" and not error.status
            outage.cause = str(error)
            if not full:  # a bucket of our own has room again in a moment
                outage.until = time.monotonic() + max(_OUTAGE_SECONDS, error.retry_after or 0)
            self._down |= {id(choice.model)}
            if id(other := self.choose(role, failures).model) not in self._down:
                log.log(logging.DEBUG if full else logging.WARNING, '%s Going on with "%s".', error, other.name)
                return True
        self._down = frozenset()
        return False

    def around_cost(self, choice: Choice, role: Role, failures: tuple[str, ...] = ()) -> bool:
        """Whether there is another model for a call that does not fit the budget. The run then stays with it."""
        before, self._too_dear = self._too_dear, self._too_dear | {id(choice.model)}
        if id(self.choose(role, failures).model) in self._too_dear | self._down:
            self._too_dear = before
        return self._too_dear != before

    def ruled(self, choice: Choice, tokens: int) -> None:
        """The call that was not made is priced by its input alone."""
        self._gate.append(Saved("1", "rule", choice.reason, tokens, _cost(choice.instead_of, Usage(tokens))))

    def wasted(self, request: Request, why: str) -> None:
        """A reply that was not used saved nothing, and all of its cost is lost. This takes its saving back."""
        step, paid = request.intent.step, request.charge.cost
        claimed = next((saved for saved in reversed(self._gate.record.saved) if saved.step == step), None)
        if claimed and not claimed.reason.startswith(_UNUSED):
            cost = None if claimed.cost is None or paid is None else -(claimed.cost + paid)
            self._gate.append(Saved(step, claimed.measure, _UNUSED + why, -claimed.tokens, cost))

    async def _send(self, step: str, choice: Choice, prompt: Prompt, hold_back: bool) -> Request | str:
        gate, model = self._gate, choice.model
        # With another provider to hand, the run's time is not spent on this one.
        prompt.retries, prompt.spare = 0 if choice.spare else model.retries, choice.spare
        prompt.timeout = model.timeout or (_SECONDS_WITH_A_SPARE if choice.spare else model.provider.timeout)
        if choice.steps_down:
            cap, limit = fit(gate, prompt, hold_back=hold_back)[0]
            if limit == "cost" and cap < _ROOMY_CAP:
                return limit
        try:
            answer = await call_model(gate, step, prompt, hold_back=hold_back)
        except ProviderError as error:
            # One more try keeps the provider's cache through a blip, if it costs neither money nor a long wait.
            blip = error.transient and not (error.billed or error.retry_after or error.reason == "rate")
            if not (choice.spare and model.retries and blip):
                raise
            await gate.within(None, asyncio.sleep(backoff(1, 0.5)))
            answer = await call_model(gate, step, prompt, hold_back=hold_back)
        if not isinstance(answer, str):
            self._down, model.outage.until = frozenset(), 0.0
            if choice.measure:
                usual, paid = _cost(choice.instead_of, answer.charge.usage), answer.charge.cost
                saved = None if usual is None or paid is None else usual - paid
                gate.append(Saved(step, choice.measure, choice.reason, cost=saved))
        return answer


def _cost(model: Model | None, usage: Usage) -> Money | None:
    price = model.price_of(usage.input_tokens, now := time.time(), now) if model else None
    return price.of(usage) if price else None
