"""Agreement between models or samples: a vote with a default branch, and a gate that hands off."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..agent.agent import Agent
from ..agent.runnable import Runnable
from ..agent.setup import DEFAULT_INSTRUCTIONS
from ..errors import ConfigError, HandOff, RunFailed
from ..gate.run import Run
from ..models.model import Model
from ..models.providers import LOCAL
from ..models.routing import Routed, walk
from ..tools.identity import checksum
from .figures import plain
from .parallel import is_fatal
from .verdicts import Verdict, objection, refuse_writers

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
Default = TypeVar("Default")

log = logging.getLogger("tightrein")


async def vote(
    voters: Sequence["Agent[T] | Routed"],
    input: object,
    *,
    default: Default,
    quorum: int | None = None,
    key: Callable[[T], object] | None = None,
    output: "TypeForm[T] | None" = None,
    instructions: str = DEFAULT_INSTRUCTIONS,
) -> Verdict[T | Default]:
    """Asks all the voters at once. The verdict's value is the answer that they agree on, or else `default`.

    Args:
        quorum: How many must agree. By default all. A tie is no agreement.
        key: Picks the part of an answer that must agree.
        output: With `instructions`, for the voters that are bare models.
    """
    if isinstance(voters, str) or not isinstance(voters, Sequence) or len(voters) < 2:
        raise ConfigError("A vote takes a list of two or more agents or models.")
    needed = len(voters) if quorum is None else quorum
    if not (isinstance(needed, int) and 2 <= needed <= len(voters)):
        raise ConfigError(f"quorum={quorum!r} must be a number of voters, from 2 to {len(voters)}.")
    agents = [
        each if isinstance(each, Runnable) else Agent(each, name=f"voter-{n}", instructions=instructions, output=output)
        for n, each in enumerate(voters, 1)
    ]
    _refuse_foregone(agents)
    runs = await asyncio.gather(*(_ballot(agent, input) for agent in agents))
    camps: dict[str, list[T]] = {}
    for answer in (run.output for run in runs if run.status == "done"):
        camps.setdefault(_canonical(key(answer) if key else answer), []).append(answer)
    first = max(camps.values(), key=len, default=[])
    if len(first) >= needed and sum(len(camp) == len(first) for camp in camps.values()) == 1:
        return Verdict(first[0], True, "", (*runs,))
    reason = f"{len(first)} of {len(runs)} agreed, " + ("in a tie." if len(first) >= needed else f"and {needed} must.")
    silent = [f"{run.agent} gave no answer: {run.status} ({run.reason})." for run in runs if run.status != "done"]
    return Verdict(default, False, " ".join([reason, *silent]), (*runs,))


async def confident(
    agents: Agent[T] | Sequence[Agent[T]],
    input: object,
    *,
    samples: int = 1,
    quorum: int | None = None,
    key: Callable[[T], object] | None = None,
    check: Callable[[T], object] | None = None,
) -> T:
    """The answer, if `samples` runs of each agent agree on it and `check` passes it. Otherwise it raises `HandOff`."""
    if not (isinstance(samples, int) and samples > 0):
        raise ConfigError(f"samples={samples!r} must be a whole number, 1 or more.")
    voters = [*agents] * samples if isinstance(agents, Sequence) else [agents] * samples
    if len(voters) == 1 and check is None:
        raise ConfigError("One answer is no ground for confidence. Give samples=3, several agents, or check=.")
    answer: Any
    if len(voters) == 1 and quorum is None:
        run = await _ballot(voters[0], input)
        answer, doubt = (run.output, "") if run.status == "done" else (None, f"It is {run.status} ({run.reason}).")
    else:
        answer, _, doubt, _ = await vote(voters, input, default=None, quorum=quorum, key=key)
    if doubt := doubt or (await objection(check, answer) if check else ""):
        raise HandOff(f"The answer is not certain enough. {doubt}")
    return answer  # type: ignore[no-any-return]


async def _ballot(agent: Agent[T], input: object) -> Run[T]:
    try:
        return await agent.arun(input)
    except RunFailed as failure:
        if is_fatal(failure):
            raise
        log.warning("%s failed, so it gives no answer: %s", agent.name, failure)
        return failure.run


def _canonical(value: object) -> str:
    return checksum("", " ".join(plain(value).casefold().split()).rstrip(".。!") if type(value) is str else value)


def _refuse_foregone(agents: list[Agent[Any]]) -> None:
    """Refuses voters whose agreement would show nothing."""
    seen: Counter[str] = Counter()
    for agent in agents:
        refuse_writers(agent, "A vote")
        models = [each for each in walk(agent.model) if isinstance(each, Model)]
        alike = repr([[(m.id, m.temperature) for m in models], agent.instructions, [*agent._setup.toolbox.tools]])
        seen[alike] += 1
        greedy = any(m.temperature == 0 or (m.temperature is None and m.provider is LOCAL) for m in models)
        if seen[alike] > 1 and (agent._cached or greedy):
            fix = "Leave out its cache=" if agent._cached else "Give its model a temperature above 0"
            raise ConfigError(f"Samples of {agent.name!r} would always agree. {fix}, or ask other models.")
