"""Starting a run at each tick of a schedule."""

import asyncio
import logging
import time
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile

from ..durations import seconds
from ..errors import ConfigError, JournalError, RunConflict
from ..flows.schedule import Schedule
from ..journal import notices
from ..journal.database import Connection
from ..masking import describe
from .host import Host, QueueFull
from .notices import pass_on_alerts

_AGAIN_SECONDS = 1.0
_NAP_SECONDS = 30.0  # the clock may be set, or the machine suspended, during a longer one

log = logging.getLogger("tightrein")


async def keep_time(host: Host) -> None:
    """Goes on until it is cancelled."""
    schedules: dict[tuple[str | None, str], Schedule] = {}
    for each in (each for each in host.declared if isinstance(each, Schedule)):
        if host.runnables.get(each.agent.name) is not each.agent:
            raise ConfigError(
                f"The schedule {each.name!r} runs {each.agent.name!r}, which is not served. Serve it too."
            )
        if schedules.setdefault((each.scope, each.name), each) is not each:
            raise ConfigError(f"Two schedules are named {each.name!r}. Give each its own name=.")
    async with asyncio.TaskGroup() as group:
        group.create_task(pass_on_alerts(host))
        for each in schedules.values():
            group.create_task(_follow(host, each))


async def _follow(host: Host, schedule: Schedule) -> None:
    key = repr((schedule.scope, schedule.name, schedule.cron, schedule.zone))  # new times make it a first start
    after, trouble = None, ""
    while True:
        try:
            if after is None:  # from just before the last tick, since its process may have died before it made the run
                after = (await host.store.commits.submit(lambda db: notices.last_tick(db, key)))[0] - 1
            now = time.time()
            if tick := _latest(schedule, max(after, now - seconds(schedule.catch_up) - 1), now):
                await _start(host, schedule, key, tick)
            elif (missed := next(schedule.ticks(datetime.fromtimestamp(after + 1, UTC)))).timestamp() < now:
                log.warning("The schedule %r missed %s, and it is too late to catch up.", schedule.name, missed)
            after, trouble = now, ""
            coming = next(schedule.ticks(datetime.fromtimestamp(now, UTC))).timestamp()
            await asyncio.sleep(min(coming - time.time(), _NAP_SECONDS))
        except (JournalError, QueueFull) as error:
            if trouble != (trouble := str(error)):
                log.error("The schedule %r is held up: %s", schedule.name, trouble)
            await asyncio.sleep(_AGAIN_SECONDS)


def _latest(schedule: Schedule, after: float, now: float) -> datetime | None:
    passed = takewhile(lambda tick: tick.timestamp() <= now, schedule.ticks(datetime.fromtimestamp(after, UTC)))
    return max(passed, key=datetime.timestamp, default=None)


async def _start(host: Host, schedule: Schedule, key: str, tick: datetime) -> None:
    wanted, ahead = await host.store.commits.submit(partial(_decide, host, schedule, key, tick))
    if ahead:
        log.warning("The schedule %r skips %s: its run %r has not ended.", schedule.name, tick, ahead)
    try:
        if wanted:
            await host.submit(await asyncio.to_thread(schedule._claim, tick))
    except (JournalError, QueueFull):
        raise
    except RunConflict:  # another process was first, and its function gave another input
        pass
    except Exception as error:
        log.error("The schedule %r skips %s: %s", schedule.name, tick, describe(error))


def _decide(host: Host, schedule: Schedule, key: str, tick: datetime, db: Connection) -> tuple[bool, str]:
    """Whether the tick's run is yet to be made, or the run that is in its way. The first process to ask decides."""
    (last, last_id), id = notices.last_tick(db, key), schedule._id(tick)
    row = host.store.find(db, schedule.scope or "", last_id)
    if tick.timestamp() <= last:
        return last_id == id and not row, ""
    ahead = last_id if row and row.status in ("queued", "running") else ""
    notices.mark_tick(db, key, tick.timestamp(), ahead or id)
    return not ahead, ahead
