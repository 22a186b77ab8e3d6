"""What the checks that run an agent more than once have in common."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from ..agent.agent import Agent
from ..errors import ConfigError, HandOff, ToolError
from ..gate.frames import current
from ..gate.run import Run
from ..jsontext import to_text
from ..masking import mask
from ..tools.declare import tool
from .steps import step

T = TypeVar("T")

CHECK = "check_answer"  # the name of a check's step


class Verdict(NamedTuple, Generic[T]):
    """True if the check `passed`. Otherwise `reason` says why not. `runs` are those that were asked for an answer."""

    value: T
    passed: bool
    reason: str
    runs: tuple[Run[Any], ...]

    def __bool__(self) -> bool:
        return self.passed


async def objection(check: Callable[[Any], object], value: object) -> str:
    """What a user's function has against an answer, or "". In a run it is a step, so a resume takes the same branch."""

    async def judge(answer: str) -> str:
        try:
            verdict = await asyncio.to_thread(check, value)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
        except (ValueError, ToolError, HandOff) as refusal:
            verdict = mask(str(refusal))
        if not isinstance(verdict, bool | str | None):  # a score of 0.1 is true
            raise TypeError(f"A check returns True, False or what is wrong, not {verdict!r:.80}.")
        return "" if verdict is None or verdict is True else verdict or "It failed a check."

    if current.get() is None:
        return await judge("")
    return await step(tool(judge, effect="read", name=CHECK, description="Checks an answer."), to_text(value))


def refuse_writers(agent: Agent[Any], what: str) -> None:
    """An answer that may be thrown away must not have acted, and two tries seldom spell a write alike."""
    if not isinstance(agent, Agent):
        raise ConfigError(f"{what} cannot tell whether {agent!r:.80} only reads. Give it an Agent that does.")
    fix = f"{what} runs {agent.name!r} more than once, so it may only read. Act on the result afterwards"
    if agent._memory:
        raise ConfigError(f"{fix}, and leave out memory=, which would keep an answer that was refused.")
    for each in (*agent._setup.toolbox.tools.values(), *agent._setup.rule_tools.tools.values()):
        if each.effect != "read":
            raise ConfigError(f'{fix}, or declare {each.name!r} with effect="read" if that is all it does.')
        if child := getattr(each.function, "runnable", None):
            refuse_writers(child, what)
