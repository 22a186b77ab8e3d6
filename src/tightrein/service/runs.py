"""Submitting a run, reading it, and steering it."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException

from ..agent.runnable import Runnable
from ..errors import AlreadyDecided, ConfigError
from ..flows.graph import Graph
from ..flows.workflow import Workflow
from ..gate.budget import Budget, Limits
from ..gate.claims import Claim
from ..gate.pending import Pending
from ..gate.run import Run, read_run
from ..journal.store import Row
from ..journal.tokens import Token
from . import webhooks
from .access import Approver, Caller, Found, Served, Submitter, within
from .host import Host
from .shapes import AgentInfo, Decision, RunInfo, Task, info_of

router = APIRouter()


@router.get("/agents")
async def list_agents(host: Served, _: Caller) -> list[AgentInfo]:
    """The agents and workflows that this service runs."""
    return [
        AgentInfo(
            name=name,
            kind="graph" if isinstance(each, Graph) else "workflow" if isinstance(each, Workflow) else "agent",
            description=each.description,
            input_schema=each._input.schema if isinstance(each, Workflow) else {"type": "string"},
        )
        for name, each in host.runnables.items()
    ]


@router.post("/runs", status_code=202)
async def submit_run(host: Served, caller: Submitter, task: Task) -> RunInfo:
    """Answers once the task is on disk. The same `id` again gives the same run."""
    scope, runnable = within(caller, task.scope), served(host, task.agent)
    budget = Budget(**vars(task.budget)) if task.budget else None
    claim = _lowered(runnable, runnable._claim(task.input, task.id, task.session, scope, budget, None))
    if task.webhook is not None:
        webhooks.check(task.webhook, host.settings)
    run, _ = await host.submit(claim, task.webhook)
    return info_of(host, run, whole=caller.role != "submit")


def served(host: Host, name: str) -> Runnable[Any, Any]:
    if name not in host.runnables:
        raise HTTPException(404, f"There is no agent {name!r:.80}. This service has: {', '.join(host.runnables)}.")
    return host.runnables[name]


def _lowered(runnable: Runnable[Any, Any], claim: Claim) -> Claim:
    asked, own = claim.budget or Budget(), runnable.budget
    most = Limits(own, is_workflow=runnable._driver.is_workflow)
    for name, value in vars(asked).items():
        if None not in (value, limit := getattr(most, name)) and value > limit:
            raise HTTPException(403, f"budget.{name}: {value} is over the agent's {limit}. It can only be lowered.")
    if own.cost is not None or own.tokens is not None or (asked.cost is None and asked.tokens is None):
        return claim
    # Either limit alone would lift the other's default.
    return replace(claim, budget=asked.over(Budget(tokens=most.tokens)), default_cost=asked.cost is None)


async def load(host: Host, row: Row) -> Run[Any]:
    return await asyncio.to_thread(read_run, host.store, row.scope, row.id)


@router.get("/runs/{id}")
async def get_run(host: Served, caller: Caller, row: Found) -> RunInfo:
    return await _info(host, caller, row)


async def _info(host: Host, caller: Token, row: Row) -> RunInfo:
    return await asyncio.to_thread(info_of, host, await load(host, row), whole=caller.role != "submit")


@router.post("/runs/{id}/cancel")
async def cancel_run(host: Served, caller: Caller, row: Found) -> RunInfo:
    """No new effect starts, and a running write finishes. A run that has ended stays as it is."""
    _refuse_child(row)
    await host.store.commits.submit(lambda db: host.store.cancel(db, row.scope, row.id), synced=True)
    return await _info(host, caller, row)


@router.post("/runs/{id}/resume", status_code=202)
async def resume_run(host: Served, caller: Submitter, row: Found) -> RunInfo:
    """Queues a failed or stopped run again, with the budget that it had."""
    if row.status not in ("failed", "stopped"):
        raise HTTPException(409, f"Run {row.id!r} is {row.status}. Only a failed or stopped run can be resumed.")
    if not host.can_advance(await load(host, row)):
        raise HTTPException(
            409, f"Run {row.id!r} is a child or a copy, needs deps, or has an agent that is not served."
        )
    if not await host.store.commits.submit(lambda db: host.store.requeue(db, row), synced=True):
        raise HTTPException(409, f"Run {row.id!r} has just been resumed or cancelled by someone else.")
    return await _info(host, caller, row)


@router.post("/runs/{id}/decisions")
async def decide(host: Served, caller: Approver, row: Found, decision: Decision) -> RunInfo:
    """Records the first decision on a pending, in the token's name, and queues the run."""
    _refuse_child(row)
    run, action = await load(host, row), decision.action
    if action in ("resolve", "answer") and "value" not in decision.model_fields_set:
        raise ConfigError(f"value: It is needed to {action}.")
    here = [each for each in (*run.pending, *_decided(run)) if each.step == decision.step]
    if not here and run.status == "cancelled":
        raise AlreadyDecided(f"Run {run.id!r} was cancelled, so it needs no decision.")
    if decision.tries is None:  # so that a decision which is sent twice cannot land on the next pending
        here.sort(key=lambda each: ((each.kind == "unknown") != (action in ("resolve", "retry")), each._tries))
    if not (pending := next((each for each in here if decision.tries in (None, each._tries)), None)):
        raise HTTPException(404, f"Run {run.id!r} has no such pending at step {decision.step!r:.80}. Read it again.")
    value = "" if action == "reject" and decision.value is None else decision.value
    await host.adopt(run)
    values = () if action in ("approve", "retry") else (value,)
    await asyncio.to_thread(partial(getattr(pending, action), *values, by=caller.name))
    return await _info(host, caller, row)


def _decided(run: Run[Any], path: str = "") -> Iterator[Pending]:
    """The pendings that were. Deciding one again raises, and names who was first."""
    for state in run._record.calls.values():
        yield from (
            Pending(run._store, run._row, each, path) for each in state.asked.values() if each.tries in state.decided
        )
    for child in run.children:
        yield from _decided(child, f"{path}{child._record.started.step}/")


def _refuse_child(row: Row) -> None:
    if row.parent:
        raise HTTPException(409, f"Run {row.id!r} is a child. Send this to its root.")
