"""`Agent`: a model, its instructions and its tools, and the ways to run them."""

import secrets
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from ..durations import seconds
from ..errors import ConfigError
from ..events import Event
from ..gate.budget import Budget
from ..gate.claims import Claim
from ..gate.run import Out, Run, load_run
from ..images import content
from ..journal.store import Location, open_store
from ..jsontext import to_text
from ..knowledge.memory import Memory
from ..models.model import Model
from ..models.routing import Route, routed
from ..tools.toolbox import Toolbox
from .blocking import block
from .checks import Checks, Guard
from .context import Context
from .output import Output
from .runner import Runner
from .setup import DEFAULT_INSTRUCTIONS, Setup
from .streaming import Emit, blocking_events, events

if TYPE_CHECKING:
    from typing_extensions import TypeForm


@dataclass(frozen=True, init=False, eq=False)
class Agent(Generic[Out]):
    """An agent. It is immutable, and safe to share across tasks and threads.

        agent = Agent("deepseek:deepseek-flash", tools=[track, refund], budget=Budget(cost="¥0.50"))
        run = agent.run("Where is order A1001?", id="ticket-42")

    Args:
        model: A `Model`, "provider:name", or a route such as `Cascade(...)`.
        name: Runs belong to an agent by its name, so give each agent that shares a journal its own.
        instructions: The system prompt. It replaces `DEFAULT_INSTRUCTIONS`.
        tools: Functions, plain or declared with `@tool`. No other tool can run.
        output: The type of the answer: a pydantic model, dataclass, list, union or literal.
        validate: Takes the answer, and raises `ValueError` to have the model asked once more.
        input_guards: Each takes the input before any model does, and may raise `Block` or `HandOff`.
        output_guards: Likewise for the text that the run ends with, before the caller sees it.
        budget: The limits of each run.
        context: How the history is kept small.
        memory: Carries conclusions and preferences from run to run, within a scope.
        cache: How long the answer to an identical input is reused, such as "1h". Only runs that just read are kept.
        finish: Takes a run that is ending as done, stopped or handed off, and returns the text that it ends with.
        journal: A SQLite file or ":memory:". By default `TIGHTREIN_DB`, else `.tightrein/runs.db`.
    """

    model: Model | Route
    name: str
    instructions: str
    tools: tuple[Callable[..., Any], ...]
    budget: Budget
    finish: Callable[[Run[Any]], str] | None
    journal: Location

    def __init__(
        self,
        model: Model | Route | str,
        *,
        name: str = "agent",
        instructions: str = DEFAULT_INSTRUCTIONS,
        tools: Iterable[Callable[..., Any]] = (),
        output: "TypeForm[Out] | None" = None,
        validate: Callable[[Out], object] | None = None,
        input_guards: Iterable[Guard] = (),
        output_guards: Iterable[Guard] = (),
        budget: Budget | None = None,
        context: Context | None = None,
        memory: Memory | None = None,
        cache: str | float | timedelta | None = None,
        finish: Callable[[Run[Any]], str] | None = None,
        journal: Location = None,
    ) -> None:
        self._runner: Runner
        model, budget, context = routed(model), budget or Budget(), Context() if context is None else context
        for option, value, kind in (
            ("name", name, str),
            ("instructions", instructions, str),
            ("budget", budget, Budget),
            ("context", context, Context),
            ("memory", Memory() if memory is None else memory, Memory),
        ):
            if not isinstance(value, kind):
                raise ConfigError(f"Agent({option}={value!r:.80}) must be a {kind.__name__}.")
        tools = _functions("tools", tools)
        for option, function in (("validate", validate), ("finish", finish)):
            if function is not None and not callable(function):
                raise ConfigError(f"Agent({option}={function!r:.80}) must be a function.")
        guards = _functions("input_guards", input_guards), _functions("output_guards", output_guards)
        checks = Checks(None if output in (None, str) else Output(output), validate, *guards, finish)
        setup = Setup(model, to_text(instructions), Toolbox(tools), checks, context)
        setup.rule_tools  # noqa: B018  (so that a mistake in one is reported now)
        runner = Runner(setup, budget, memory, 0 if cache is None else seconds(cache))
        vars(self).update(model=model, name=name, instructions=instructions, tools=tools, budget=budget)
        vars(self).update(finish=finish, journal=journal, _runner=runner)

    async def arun(
        self,
        input: object,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> Run[Out]:
        """Runs the agent until it ends or must wait for a person.

        The input is text, or a list of texts and images. Anything else is sent as JSON.

        Args:
            id: The same id returns the finished run, or resumes it.
            session: Carries a conversation across runs.
            scope: A user or tenant. Ids and sessions never cross it.
            budget: Limits for this run, over the agent's.
            deps: Reaches tools as `Call.deps`, and is not recorded.
        """
        return await self._advance(self._claim(input, id, session, scope, budget, deps))

    def run(
        self,
        input: object,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> Run[Out]:
        """`arun`, blocking. It also works where an event loop is running, as in Jupyter."""
        return block(self.arun(input, id=id, session=session, scope=scope, budget=budget, deps=deps))

    def astream(
        self,
        input: object,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> AsyncGenerator[Event, None]:
        """`arun`, as `tightrein.events`. Closing the stream early interrupts the run, which can be resumed."""
        return events(partial(self._advance, self._claim(input, id, session, scope, budget, deps)))

    def stream(
        self,
        input: object,
        *,
        id: str | None = None,
        session: str | None = None,
        scope: str | None = None,
        budget: Budget | None = None,
        deps: object = None,
    ) -> Generator[Event, None, None]:
        """`astream`, blocking."""
        return blocking_events(partial(self._advance, self._claim(input, id, session, scope, budget, deps)))

    async def aresume(
        self, id: str, *, scope: str | None = None, budget: Budget | None = None, deps: object = None
    ) -> Run[Out]:
        """Continues a waiting, failed, crashed or stopped run. `budget` is the new total, not an addition."""
        return await self._advance(Claim(self.name, id, scope_key(scope), budget=budget, deps=deps))

    def resume(
        self, id: str, *, scope: str | None = None, budget: Budget | None = None, deps: object = None
    ) -> Run[Out]:
        """`aresume`, blocking."""
        return block(self.aresume(id, scope=scope, budget=budget, deps=deps))

    async def aget(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """Reads a run as it stands, without advancing it: to decide its pendings from another process, say."""
        claim = Claim(self.name, id, scope_key(scope))
        return self._runner.checks.typed(await load_run(open_store(self.journal), claim.scope, claim.id))

    def get(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """`aget`, blocking."""
        return block(self.aget(id, scope=scope))

    async def acancel(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """Cancels a run for good, from any process. No new effect starts; a running write finishes and is recorded."""
        # Checked first: a value that SQLite refuses would fail the commit that other runs share.
        store, key = open_store(self.journal), Claim(self.name, id, scope_key(scope)).scope
        if store.database.exists():
            await store.commits.submit(lambda db: store.cancel(db, key, id), synced=True)
        return await self.aget(id, scope=scope)

    def cancel(self, id: str, *, scope: str | None = None) -> Run[Out]:
        """`acancel`, blocking."""
        return block(self.acancel(id, scope=scope))

    def _claim(
        self, input: object, id: str | None, session: str | None, scope: str | None, budget: Budget | None, deps: object
    ) -> Claim:
        text, images = content("" if input is None else input)
        id = new_id() if id is None else id
        return Claim(self.name, id, scope_key(scope), text, session, budget, deps, images=images)

    async def _advance(self, claim: Claim, emit: Emit | None = None) -> Run[Out]:
        return await self._runner.advance(open_store(self.journal), claim, emit)


def _functions(option: str, given: Iterable[Callable[..., Any]]) -> tuple[Callable[..., Any], ...]:
    functions = tuple(given) if isinstance(given, Iterable) else None
    if functions is None or not all(map(callable, functions)):
        raise ConfigError(f"Agent({option}=) takes a list of functions. Write {option}=[...].")
    return functions


def new_id() -> str:
    return secrets.token_hex(8)


def scope_key(scope: str | None) -> str:
    if scope is not None and not scope:
        # An empty tenant id is a bug upstream, and would put the run among the unscoped ones.
        raise ConfigError(f"scope={scope!r} is empty. Give a user or tenant id as a string, or leave scope out.")
    return scope or ""
