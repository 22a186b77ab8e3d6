"""`Agent`: a model, its instructions and its tools, and the ways to run them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from ..durations import seconds
from ..errors import ConfigError
from ..gate.budget import Budget
from ..gate.rates import Rate, start_limit
from ..gate.run import Out, Run
from ..journal.store import Location
from ..jsontext import to_text
from ..knowledge.memory import Memory
from ..models.model import Model
from ..models.routing import Route, routed
from ..tools.toolbox import Toolbox
from .checks import Checks, Guard
from .context import Context
from .driver import Driver
from .output import Output
from .runnable import Runnable
from .runner import work
from .setup import DEFAULT_INSTRUCTIONS, Setup

if TYPE_CHECKING:
    from typing_extensions import TypeForm


@dataclass(frozen=True, init=False, eq=False)
class Agent(Runnable[object, Out]):
    """An agent. It is immutable, and safe to share across tasks and threads.

        agent = Agent("deepseek:deepseek-flash", tools=[track, refund], budget=Budget(cost="¥0.50"))
        run = agent.run("Where is order A1001?", id="ticket-42")

    Args:
        model: A `Model`, "provider:name", or a route such as `Cascade(...)`.
        name: Runs belong to an agent by its name, so give each agent that shares a journal its own.
        description: What it is for, told to an agent that has it as a tool.
        instructions: The system prompt. It replaces `DEFAULT_INSTRUCTIONS`.
        tools: Functions, plain or declared with `@tool`, and agents and workflows. No other tool can run.
        output: The type of the answer: a pydantic model, dataclass, list, union or literal.
        validate: Takes the answer, and raises `ValueError` to have the model asked once more.
        input_guards: Each takes the input before any model does, and may raise `Block` or `HandOff`.
        output_guards: Likewise for the text that the run ends with, before the caller sees it.
        budget: The limits of each run.
        rate: How fast its runs may start, such as `Rate(starts="10/s")`.
        context: How the history is kept small.
        memory: Carries conclusions and preferences from run to run, within a scope.
        cache: How long the answer to an identical input is reused, such as "1h". Only runs that just read are kept.
        finish: Takes a run that is ending as done, stopped or handed off, and returns the text that it ends with.
        journal: A SQLite file, ":memory:" or a PostgreSQL URL. By default `TIGHTREIN_DB`, else `.tightrein/runs.db`.
    """

    model: Model | Route
    name: str
    instructions: str
    tools: tuple[Callable[..., Any], ...]
    budget: Budget
    finish: Callable[[Run[Any]], str] | None
    journal: Location = field(repr=False)  # a URL may hold a password
    _setup: Setup = field(repr=False)
    _memory: Memory | None = field(repr=False)
    _cached: bool = field(repr=False)

    def __init__(
        self,
        model: Model | Route | str,
        *,
        name: str = "agent",
        description: str = "",
        instructions: str = DEFAULT_INSTRUCTIONS,
        tools: Iterable["Callable[..., Any] | Runnable[Any, Any]"] = (),
        output: "TypeForm[Out] | None" = None,
        validate: Callable[[Out], object] | None = None,
        input_guards: Iterable[Guard] = (),
        output_guards: Iterable[Guard] = (),
        budget: Budget | None = None,
        rate: Rate | None = None,
        context: Context | None = None,
        memory: Memory | None = None,
        cache: str | float | timedelta | None = None,
        finish: Callable[[Run[Any]], str] | None = None,
        journal: Location = None,
    ) -> None:
        model, budget, context = routed(model), budget or Budget(), Context() if context is None else context
        for option, value, kind in (
            ("name", name, str),
            ("description", description, str),
            ("instructions", instructions, str),
            ("budget", budget, Budget),
            ("context", context, Context),
            ("memory", Memory() if memory is None else memory, Memory),
        ):
            if not isinstance(value, kind):
                raise ConfigError(f"Agent({option}={value!r:.80}) must be a {kind.__name__}.")
        if isinstance(tools, Iterable):
            tools = [each.as_tool() if isinstance(each, Runnable) else each for each in tools]
        tools = _functions("tools", tools)
        for option, function in (("validate", validate), ("finish", finish)):
            if function is not None and not callable(function):
                raise ConfigError(f"Agent({option}={function!r:.80}) must be a function.")
        guards = _functions("input_guards", input_guards), _functions("output_guards", output_guards)
        checks = Checks(None if output in (None, str) else Output(output), validate, *guards, finish)
        setup = Setup(model, to_text(instructions), Toolbox(tools), checks, context)
        setup.rule_tools  # noqa: B018  (so that a mistake in one is reported now)
        run = partial(work, setup, memory, 0 if cache is None else seconds(cache, "Agent(cache=): "))
        parse, rate = checks.output.value if checks.output else None, start_limit(rate, f"the agent {name!r}")
        driver = Driver(run, budget, parse, checks.held, bool(guards[0]), rate=rate)
        vars(self).update(model=model, name=name, instructions=instructions, tools=tools, budget=budget)
        vars(self).update(finish=finish, journal=journal, description=description, _driver=driver)
        vars(self).update(_setup=setup, _memory=memory, _cached=cache is not None)


def _functions(option: str, given: Iterable[Any]) -> tuple[Callable[..., Any], ...]:
    functions = tuple(given) if isinstance(given, Iterable) else None
    if functions is None or not all(map(callable, functions)):
        raise ConfigError(f"Agent({option}=) takes a list of functions. Write {option}=[...].")
    return functions
