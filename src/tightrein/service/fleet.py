"""On PostgreSQL, Procrastinate delivers the visits. A job names a run and may arrive twice: the lease decides.

The journal stays the one truth. A job that is lost with its worker is made again by the next sweep.
"""

import asyncio
import contextlib
import hashlib
import logging
from typing import Any, cast

import procrastinate
import psycopg

from ..errors import JournalError
from ..journal import queue
from ..journal.database import Connection
from ..journal.store import Row
from ..masking import describe
from .worker import Worker

_TASK = "tightrein.visit"
_SWEEP_SECONDS = 1.0
_STALLED_SECONDS = 60
# Its own call raises on a job that is already there, which would undo the journal's transaction.
_DEFER = f"""INSERT INTO procrastinate_jobs (queue_name, task_name, queueing_lock, args, priority)
    SELECT 'tightrein-' || left(md5(agent), 16), '{_TASK}', 'run ' || key, jsonb_build_object('key', key),
    CASE since WHEN 0 THEN 1 ELSE 0 END FROM ({{runs}}) AS due
    WHERE NOT EXISTS (SELECT 1 FROM procrastinate_jobs WHERE queueing_lock = 'run ' || key AND status = 'todo')
    ON CONFLICT DO NOTHING"""

log = logging.getLogger("tightrein")


async def deliver(worker: Worker) -> None:
    """Keeps the worker's slots filled until it is cancelled."""
    store = worker.host.store
    await asyncio.to_thread(store.database.write, _install)
    store.announce = _announce
    for name in ("procrastinate", "psycopg.pool"):  # each outage is logged once, here
        logging.getLogger(name).setLevel(logging.CRITICAL)
    async with asyncio.TaskGroup() as group:
        group.create_task(_sweep(worker))
        if worker.host.settings.slots:
            group.create_task(_take_jobs(worker))


def _install(db: Connection) -> None:
    db.lock("procrastinate")
    sql = "SELECT 1 FROM pg_tables WHERE tablename = 'procrastinate_jobs' AND schemaname = current_schema()"
    if not db.execute(sql).fetchall():
        cast(Any, db).script(procrastinate.schema.SchemaManager.get_schema())


def _announce(db: Connection, row: Row) -> None:
    db.execute(_DEFER.format(runs="SELECT key, agent, 1 AS since FROM runs WHERE key = ?"), (row.key,))


async def _sweep(worker: Worker) -> None:
    """Makes a job for each run that wants one: a timer is due, its owner died, or a script decided its pending."""

    def sweep(db: Connection) -> None:
        agents = " ".join(worker.host.runnables)
        if db.execute("SELECT pg_try_advisory_xact_lock(hashtext(?))", (agents,)).fetchone()[0]:
            sql, values = queue.due_runs(worker.host.runnables)
            db.execute(_DEFER.format(runs=sql), values)

    while True:
        try:
            await worker.host.store.commits.submit(sweep)
        except JournalError as error:
            log.error("%s", error)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _take_jobs(worker: Worker) -> None:
    """Procrastinate's worker stops when it loses the database. The runs go on, and it is started again."""
    host, slots = worker.host, asyncio.Semaphore(worker.host.settings.slots)
    queues = [
        f"tightrein-{hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()[:16]}" for name in host.runnables
    ]

    async def visit(key: int) -> None:
        if key in worker.visits:  # a second job must not hold a slot for as long as the run lasts
            worker.visit(key)
            return
        await slots.acquire()  # some may still be held by runs from before an outage
        if not host.draining:
            (task := worker.visit(key)).add_done_callback(lambda _: slots.release())
            await asyncio.wait([task])

    while True:
        to = dict(cast(Any, host.store.database).settings)  # with keepalives, or a silent cut would stop it for long
        connector = procrastinate.PsycopgConnector(kwargs=to, min_size=1, max_size=2, timeout=5, configure=_set_up)
        app = procrastinate.App(connector=connector)
        app.task(name=_TASK)(visit)
        # Without some periodic task, its worker also fails to notice that its listener has died.
        tidy = app.task(name="tightrein.tidy", queue=queues[0], queueing_lock=queues[0], pass_context=True)(_tidy)
        app.periodic(cron="* * * * *", periodic_id=queues[0])(tidy)
        try:
            async with app.open_async():
                await app.run_worker_async(
                    queues=queues,
                    concurrency=host.settings.slots,
                    fetch_job_polling_interval=1,
                    shutdown_graceful_timeout=0,
                    delete_jobs="always",
                    install_signal_handlers=False,
                )
            why = "its connection was lost"
        except Exception as error:
            why = describe(error)
        if host.draining:
            return
        log.warning("Jobs cannot be fetched: %s. Trying again.", why)
        await asyncio.sleep(1)


async def _set_up(connection: psycopg.AsyncConnection[Any]) -> None:
    await connection.set_autocommit(True)  # so that a frozen worker holds no job's lock


async def _tidy(context: procrastinate.JobContext, timestamp: int) -> None:
    """A dead worker's jobs are only litter, since the sweep has made new ones."""
    jobs = context.app.job_manager
    for job in await jobs.get_stalled_jobs(task_name=_TASK, seconds_since_heartbeat=_STALLED_SECONDS):
        with contextlib.suppress(procrastinate.exceptions.ConnectorException):  # another worker was first
            await jobs.finish_job(job, procrastinate.jobs.Status.ABORTED, delete_job=True)
