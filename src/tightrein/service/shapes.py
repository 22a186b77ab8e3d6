"""What the API takes and gives."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from pydantic import BaseModel, Field

from ..flows.workflow import Workflow
from ..gate.pending import Pending
from ..gate.run import Run, ToolStep
from ..journal.entries import Status
from ..journal.store import Row
from ..jsontext import to_text
from ..masking import describe
from ..money import Money
from .host import Host

T = TypeVar("T")
Name = Annotated[str, Field(min_length=1, max_length=512)]

log = logging.getLogger("tightrein")


class Allowed(BaseModel, extra="forbid", strict=True):
    cost: str | float | None = Field(None, examples=["$0.05"])
    tokens: int | None = Field(None, ge=0)
    steps: int | None = Field(None, ge=0)
    seconds: float | None = Field(None, ge=0)


class Task(BaseModel, extra="forbid"):
    agent: str
    input: Any = Field(description="Text, or any JSON that the agent's input schema allows.")
    id: Name | None = None
    session: Name | None = None
    scope: Name | None = None
    budget: Allowed | None = Field(None, description="It can only lower the agent's own.")
    webhook: str | None = Field(None, max_length=2048)


class Decision(BaseModel, extra="forbid"):
    step: str
    tries: int | None = Field(None, description="The pending's. Without it, the first at that step is meant.")
    action: Literal["approve", "reject", "resolve", "retry", "answer"]
    value: Any = Field(None, description="The reason to reject, the result to resolve with, or the answer.")


class Problem(BaseModel):
    detail: str


class Page(BaseModel, Generic[T]):
    items: list[T]
    cursor: str | None = Field(description="Send it back for the next page. Null on the last.")


class AgentInfo(BaseModel):
    name: str
    kind: Literal["agent", "workflow", "graph"]
    description: str
    input_schema: dict[str, Any]


class Cost(BaseModel):
    amount: float
    currency: str
    text: str = Field(description='Exact, such as "$0.00042".')


class PendingInfo(BaseModel):
    run: str
    scope: str | None
    agent: str
    step: str
    tries: int
    kind: Literal["approval", "unknown", "question", "timer"]
    tool: str
    arguments: dict[str, Any]
    note: str
    since: datetime
    until: datetime | None


class RunItem(BaseModel):
    id: str
    scope: str | None
    agent: str
    session: str | None
    status: Status
    reason: str | None
    created: datetime
    input: str
    cost: Cost | None = Field(description="With its children's. Null where a price is unknown.")


class RunInfo(RunItem):
    text: str | None = Field(description="The answer, or what is awaited. Null while it is queued or running.")
    output: Any = Field(description="A typed answer.")
    usage: dict[str, int]
    calls: list[ToolStep]
    pending: list[PendingInfo]


def cost_of(money: Money | None) -> Cost | None:
    return None if money is None else Cost(amount=float(money), currency=money.currency, text=str(money))


def item_of(host: Host, row: Row, reason: str | None, input: str, cost: Money | None, *, whole: bool) -> RunItem:
    if row.status == "handed_off" and not whole and is_guarded(host, row):
        reason = None  # it is the model's own words, to the staff
    known = {"scope": row.scope or None, "reason": reason, "input": input, "cost": cost_of(cost)}
    return RunItem.model_validate(row._asdict() | known)


def pending_of(run: Run[Any], pending: Pending) -> PendingInfo:
    fields = vars(pending) | {"arguments": _shallow(pending.arguments)}
    return PendingInfo(run=run.id, scope=run.scope, agent=run.agent, tries=pending._tries, **fields)


def public_text(runnable: object) -> Callable[[Run[Any]], str] | None:
    """The method by which an agent or a workflow words all that its callers are told, if it has one."""
    return getattr(runnable, "public_text", None)


def is_guarded(host: Host, row: Row) -> bool:
    """Whether code may refuse or rewrite what the run says. So it may for a child, or an agent that is not known."""
    runnable = host.runnables.get(row.agent)
    return bool(row.parent or not runnable or "reasoning" in runnable._driver.held or public_text(runnable))


def text_of(host: Host, run: Run[Any], *, whole: bool = False) -> str | None:
    """No guard has seen a cancelled run's text, which lists results, or a failed one's, which may quote an answer."""
    if run.status in ("queued", "running"):
        return None
    if whole or not is_guarded(host, run._row):
        return run.text
    if word := public_text(runnable := host.runnables.get(run.agent)):
        try:
            return to_text(word(host.runnables[run.agent]._driver.typed(run)))
        except Exception as error:
            log.error("The public_text of %r failed on run %r: %s", runnable, run.id, describe(error))
    return f"The run is {run.status}." if word or run.status in ("cancelled", "failed") else run.text


def info_of(host: Host, run: Run[Any], *, whole: bool = False) -> RunInfo:
    """Unless `whole`, a guarded run shows no text but what it ended with. A tool's result may be a refused answer."""
    held, ended = not whole and is_guarded(host, run._row), run._ended
    runnable, text = host.runnables.get(run.agent), text_of(host, run, whole=whole)
    output = ended.output if ended and run.status == "done" and (ended.output == text or not held) else ""
    return RunInfo(
        **vars(item_of(host, run._row, run.reason, run.input, run.cost, whole=whole)),
        text=text,
        output=_loaded(runnable, output) if output else None,
        usage=msgspec.structs.asdict(run.usage),
        calls=[] if held else [replace(each, arguments=_shallow(each.arguments)) for each in run.calls],
        pending=[] if held and public_text(runnable) else [pending_of(run, each) for each in run.pending],
    )


def _shallow(value: Any, depth: int = 64) -> Any:
    """With all below this depth as JSON text, since pydantic writes no value that is nested very deeply."""
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return to_text(value)
    if isinstance(value, list):
        return [_shallow(each, depth - 1) for each in value]
    return {name: _shallow(each, depth - 1) for name, each in value.items()}


def _loaded(runnable: object, output: str) -> object:
    try:
        return (
            output
            if isinstance(runnable, Workflow) and runnable._output.is_text
            else _shallow(msgspec.json.decode(output))
        )
    except msgspec.DecodeError:
        return output
