"""A run at set times."""

import inspect
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from ..agent.runnable import Runnable, scope_key
from ..durations import Duration, seconds
from ..errors import ConfigError
from ..gate.claims import Claim


@dataclass(frozen=True)
class Schedule:
    """In a file that is served, starts a run at each tick, once however many workers there are.

        morning = Schedule("0 8 * * 1-5", digest, "What is new?", zone="Asia/Shanghai")

    Args:
        cron: Five fields, or six with the seconds first.
        input: The run's input, or a function that makes it from the tick's time.
        name: Begins each run's id. By default it is the agent's.
        catch_up: A tick that was missed still runs this long after its time.
    """

    cron: str
    agent: Runnable[Any, Any]
    input: object
    _: KW_ONLY
    zone: str = "UTC"
    scope: str | None = None
    name: str = ""
    catch_up: Duration = "1h"

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Runnable):
            raise ConfigError(f"A schedule runs an agent, workflow or graph, not {self.agent!r:.80}.")
        object.__setattr__(self, "name", self.name or self.agent.name)
        seconds(self.catch_up, "catch_up=")
        try:
            ZoneInfo(self.zone)
        except (KeyError, ValueError, OSError, TypeError):
            raise ConfigError(f'zone={self.zone!r:.80} is not a time zone, such as "Asia/Shanghai".') from None
        try:
            first = next(self.ticks())
        except (CronSimError, StopIteration, AttributeError) as error:
            why = error if isinstance(error, CronSimError) else "It names no time"
            raise ConfigError(f'{self.cron!r:.80} is not a cron expression, such as "0 8 * * 1-5": {why}.') from None
        if not callable(self.input):
            self._claim(first)
            return
        Claim(self.agent.name, self._id(first), scope_key(self.scope))
        try:
            inspect.signature(self.input).bind(first)
            if inspect.iscoroutinefunction(self.input):
                raise TypeError
        except TypeError:
            raise ConfigError("A schedule's input function takes the tick's time, and is not async.") from None
        except ValueError:  # a built-in with no signature to check
            pass

    def ticks(self, after: datetime | None = None) -> Iterator[datetime]:
        """Its times, in its zone, after a moment: by default, now."""
        start = (after or datetime.now(UTC)).astimezone(ZoneInfo(self.zone))
        # In an hour that the clocks repeat, cronsim may begin with a time that has passed.
        return (tick for tick in CronSim(self.cron, start) if tick.timestamp() > start.timestamp())

    def _id(self, tick: datetime) -> str:
        return f"{self.name}-{tick.astimezone(UTC):%Y%m%dT%H%M%SZ}"

    def _claim(self, tick: datetime) -> Claim:
        input = self.input(tick) if callable(self.input) else self.input
        return self.agent._claim(input, self._id(tick), None, self.scope, None, None)
