"""Getting one step's reply: from a rule, or from the first model that is up, fits the budget and takes the request."""

from ..errors import ContextOverflow, ProviderError
from ..gate.gate import Gate
from ..gate.record import Request
from ..journal.entries import RULE, ModelIntent, ModelResult
from ..jsontext import to_text
from ..messages import Reply, ToolCall
from ..models.routing import Choice, Role, routed
from ..money import Money, Usage
from .asides import prepare
from .context import Policy
from .conversation import Conversation
from .setup import Setup
from .steering import Steering
from .streaming import Feed


class Asker:
    def __init__(self, gate: Gate, setup: Setup, conversation: Conversation, feed: Feed | None) -> None:
        self._gate, self._setup, self._conversation = gate, setup, conversation
        self._on_delta = feed.delta if feed else None
        self.steering = Steering(gate, setup.route)
        writers = Steering(gate, routed(setup.context.model or setup.route))
        self.policy = Policy(gate, setup.context, conversation, writers)
        self._hold_back = bool(setup.toolbox.tools)  # without tools, every call is already the last one
        self._last: tuple[str, Choice] | None = None

    def choice(self, request: Request, role: Role) -> Choice:
        """The one that answered this request, or, after a resume, the one that would."""
        last = self._last
        choice = last[1] if last and last[0] == request.intent.step else self.steering.choose(role)
        # A rule's reply is not a model's work, so no route checks it or holds it against one.
        return Choice(choice.model) if request.intent.model == RULE else choice

    async def ask(self, step: str, role: Role) -> Request | str:
        """The request that was answered, or the name of the budget field that left no room for one."""
        gate, policy, steering = self._gate, self.policy, self.steering
        refused: tuple[int, ContextOverflow] | None = None
        while True:
            choice = steering.choose(role)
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
            prompt.on_delta, prompt.role = self._on_delta, choice.role or role
            try:
                answer = await steering.send(step, choice, prompt, self._hold_back)
            except ContextOverflow as error:
                if not policy.overflowed(step, choice.model, prompt):
                    raise
                refused = prompt.digest, error
            except ProviderError as error:
                if not steering.around_outage(choice, role, error):
                    raise
            else:
                if not isinstance(answer, str):
                    policy.sent(prompt)
                    return answer
                if answer == "cap" or not (steering.around_cost(choice, role) or policy.afford(choice.model)):
                    return answer

    def _by_rule(self, choice: Choice) -> Request:
        gate, (then, pattern, arguments) = self._gate, choice.ruled
        gate.check()
        if isinstance(then, str):
            reply = Reply(then)
        else:
            spec = self._setup.rule_specs[id(then)]
            if not pattern.groupindex and len(required := spec.parameters.get("required", ())) == 1:
                arguments = {required[0]: gate.record.started.input}
            reply = Reply(calls=(ToolCall("rule", spec.name, to_text(arguments)),))
        gate.append(ModelIntent("1", RULE, Usage(), Money()))
        gate.append(ModelResult("1", Usage(), Money(), reply))
        self.steering.ruled(choice, self._conversation.prompt(choice.model).tokens)
        return gate.record.requests["1"][-1]
