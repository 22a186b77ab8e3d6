"""Getting one step's reply: from a rule, or from the first model that is up, fits the budget and takes the request."""

from ..errors import ContextOverflow, ProviderError
from ..gate.gate import Gate
from ..gate.model_calls import call_model
from ..gate.record import Request
from ..journal.entries import RULE, ModelIntent, ModelResult
from ..jsontext import to_text
from ..messages import Reply, ToolCall
from ..models.prompt import Prompt
from ..models.routing import Choice, Role
from ..money import Money, Usage
from ..tools.declare import tool
from .asides import prepare
from .context import Policy
from .conversation import Conversation
from .setup import Setup
from .steering import Steering
from .streaming import Feed

_SECONDS_WITH_A_SPARE = 120.0


class Asker:
    def __init__(self, gate: Gate, setup: Setup, conversation: Conversation, feed: Feed | None) -> None:
        self._gate, self._conversation, self._feed = gate, conversation, feed
        self.steering = Steering(gate, setup.route)
        self.policy = Policy(gate, setup.context, conversation, lambda: self.steering.choose("summarise").model)
        self._hold_back = bool(setup.toolbox.tools)  # without tools, every call is already the last one
        self._last: tuple[str, Choice] | None = None

    def choice(self, step: str, role: Role) -> Choice:
        """The one that answered this step, or, after a resume, the one that would."""
        return self._last[1] if self._last and self._last[0] == step else self.steering.choose(role)

    async def ask(self, step: str, role: Role) -> Request | str:
        """The request that was answered, or the name of the budget field that left no room for one."""
        gate, policy = self._gate, self.policy
        refused: tuple[int, ContextOverflow] | None = None
        while True:
            choice = self.steering.choose(role)
            self._last = step, choice
            if choice.ruled:
                return self._by_rule(choice)
            if gate.record.answered + self._hold_back >= gate.limits.steps:
                return "steps"
            await prepare(gate, choice.model)
            if isinstance(prompt := await policy.prompt(step, choice.model), str):
                return prompt
            if refused and refused[0] == prompt.digest:  # nothing more can be taken out
                raise refused[1]
            try:
                answer = await call_model(gate, step, self._ready(prompt, choice), hold_back=self._hold_back)
            except ContextOverflow as error:
                if not policy.overflowed(step, choice.model, prompt):
                    raise
                refused = prompt.digest, error
            except ProviderError as error:
                if not self.steering.around(choice, role, error):
                    raise
            else:
                if not isinstance(answer, str):
                    self.steering.answered(choice, answer)
                    policy.sent(prompt)
                    return answer
                if not (self.steering.around(choice, role, None) or policy.afford(choice.model)):
                    return answer

    def _ready(self, prompt: Prompt, choice: Choice) -> Prompt:
        model = choice.model
        prompt.on_delta = self._feed.delta if self._feed else None
        # With another provider to hand, the run's time is not spent on this one.
        prompt.retries = min(model.retries, 1) if choice.spare else model.retries
        prompt.timeout = model.timeout or (_SECONDS_WITH_A_SPARE if choice.spare else model.provider.timeout)
        return prompt

    def _by_rule(self, choice: Choice) -> Request:
        gate, (then, arguments) = self._gate, choice.ruled
        gate.check()
        if isinstance(then, str):
            reply = Reply(then)
        else:
            spec = tool(then).parameters.spec
            if not arguments and len(required := spec.parameters.get("required", ())) == 1:
                arguments = {required[0]: gate.record.started.input}
            reply = Reply(calls=(ToolCall("rule", spec.name, to_text(arguments)),))
        gate.append(ModelIntent("1", RULE, Usage(), Money()))
        gate.append(ModelResult("1", Usage(), Money(), reply))
        self.steering.ruled(choice, self._conversation.prompt(choice.model).tokens)
        return gate.record.requests["1"][-1]
