"""A plan as data: what makes one valid, and how it and the outcomes of its steps are put in words."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from typing_extensions import TypedDict

from ..agent.history import excerpt
from ..errors import ConfigError
from ..gate.run import Run
from ..gate.states import CHANGES
from ..jsontext import to_text
from .retry import calls_within, was_rejected

_RESULT_BYTES = 16_000


class PlanStep(TypedDict):
    id: int
    task: str
    needs: list[int]


class Plan(TypedDict):
    steps: list[PlanStep]


class Outcome(NamedTuple):
    task: str
    status: str  # done, failed, rejected or skipped
    text: str
    writes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join([f"- [{self.status}] {self.task}", excerpt(self.text, _RESULT_BYTES), *self.writes])


def check(steps: Sequence[PlanStep], least: int, most: int) -> None:
    """Raises ValueError, in words for the model."""
    if not least <= len(steps) <= most:
        raise ValueError(f"The plan has {len(steps)} steps, and must have {least} to {most}")
    needs = {each["id"]: each["needs"] for each in steps}
    if len(needs) < len(steps):
        raise ValueError("Two steps have the same id")
    for each in steps:
        if not each["task"].strip():
            raise ValueError(f"Step {each['id']} has no task")
        if each["id"] in each["needs"]:
            raise ValueError(f"Step {each['id']} needs itself. List only other steps in needs, or [] for none")
        if unknown := [need for need in each["needs"] if need not in needs]:
            raise ValueError(f"Step {each['id']} needs step {unknown[0]}, which is not in this plan")
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise ValueError(f"Steps wait for each other in a circle: {' -> '.join(map(str, error.args[1]))}") from None


def fixed(given: Sequence[str | PlanStep]) -> list[PlanStep]:
    """A user's own plan. A step that is only text needs all those before it."""
    steps: list[PlanStep] = []
    try:
        if isinstance(given, str):
            raise TypeError
        for number, each in enumerate(given, 1):
            if isinstance(each, str):
                each = PlanStep(id=number, task=each, needs=[earlier["id"] for earlier in steps])
            steps.append(PlanStep(id=each["id"], task=each["task"], needs=list(each.get("needs", ()))))
        check(steps, 1, max(len(steps), 1))
    except (TypeError, KeyError, AttributeError):
        raise ConfigError('planner(steps=) takes a list of texts, or of {"id": 2, "task": "", "needs": [1]}.') from None
    except ValueError as error:
        raise ConfigError(f"planner(steps=): {error}.") from None
    return steps


def outcome_of(task: str, run: Run[Any]) -> Outcome:
    """Its writes are read from the journal, since a worker that failed may not mention them."""
    record, writes, rejected = run._record, [], {}
    for state in calls_within(record, (each.step for each in record.under.get("", ()))):
        call, result = state.call, state.result
        if not (call and result):
            continue
        shown = excerpt(f"{call.tool}({to_text(call.arguments)}): {result.text}", 600)
        if was_rejected(state):
            rejected[call.tool] = shown
        elif result.outcome == "ok":
            rejected.pop(call.tool, None)  # the worker did what the person asked for instead
        if call.effect in CHANGES and result.outcome in ("ok", "failed"):
            writes.append(f"{'Already ran' if result.outcome == 'ok' else 'May have run'}: {shown}")
    if rejected:
        return Outcome(task, "rejected", " ".join(rejected.values()), (*writes,))
    if run.status == "done":
        return Outcome(task, "done", run.text, (*writes,))
    why = f"Stopped ({run.reason}). " if run.status == "stopped" else ""
    return Outcome(task, "failed", why + run.text, (*writes,))


def listed(steps: Iterable[PlanStep]) -> str:
    return "\n".join(f"{each['id']}. {each['task']}" for each in steps)


def sections(**parts: str | Iterable[object]) -> str:
    """Each part that is not empty, under its name."""
    texts = {name: part if isinstance(part, str) else "\n".join(map(str, part)) for name, part in parts.items()}
    return "\n\n".join(f"{name.replace('_', ' ').capitalize()}:\n{text}" for name, text in texts.items() if text)
