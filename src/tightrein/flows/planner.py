"""Plan and execute: a strong model plans, a cheaper one takes the steps, and code decides what follows a failure."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..agent.agent import Agent
from ..errors import Block, ConfigError, ContentFiltered, ContextOverflow, HandOff, StepRefused
from ..gate.budget import Budget
from ..gate.run import Out
from ..journal.store import Location
from ..models.model import Model
from ..models.routing import Choice, Role, Route, Routed, Situation, Tiers, choose, routed
from ..tools.declare import tool
from . import plans
from .parallel import check_count
from .plans import Outcome, Plan, PlanStep, sections
from .steps import frame_for, step
from .teams import handing_off
from .workflow import Workflow

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from ..agent.runnable import Runnable

_PLAN = (
    "Write a plan for the goal, in the goal's language: as few steps as will do, and at most %d. A worker with the "
    "tools listed takes each step. `id` counts from 1. `task` is a sentence that says what to do. `needs` holds the "
    "ids of the earlier steps whose results it needs; steps that need none run in parallel. Add no step for the final "
    'answer. The form is: {"steps": [{"id": 1, "task": "...", "needs": []}, {"id": 2, "task": "...", "needs": [1]}]}'
)
_REPLAN = (
    "Plan only what is left, another way. Repeat nothing that is done or has run: the workers will see those results. "
    "If there is no other way, give no steps."
)
_WORK = (
    "You take one step of a plan. Do that step and no other, then reply with its result, with the facts that later "
    "steps need. Repeat nothing that has already run. If the step cannot be done, call give_up."
)
_ANSWER = (
    "Answer the goal, in its language, from the work shown and nothing else. Say plainly what was not done, and never "
    "claim a step that failed or was skipped."
)


@tool(effect="read", ends="handed_off")
def give_up(reason: str) -> str:
    """Say that this step cannot be done, and why."""
    return reason


class _Tier:
    """A route held to one role. Left alone, `Tiers` would give each worker's first step to the strong model."""

    def __init__(self, route: Routed, role: Role) -> None:
        self.members: tuple[Model | Route, ...] = (routed(route),)
        self.name, self._role = self.members[0].name, role

    def choose(self, now: Situation) -> Choice:
        role = now.role if now.role == "summarise" else self._role
        return choose(self.members[0], replace(now, role=role))._replace(role=role)


def planner(
    model: Routed,
    worker: "Routed | None" = None,
    *,
    name: str = "planner",
    description: str = "",
    instructions: str = "",
    tools: Iterable["Callable[..., Any] | Runnable[Any, Any]"] = (),
    output: "TypeForm[Out] | None" = None,
    steps: Sequence[str | PlanStep] | None = None,
    approve: bool | Callable[..., object] = False,
    max_steps: int = 8,
    replans: int = 2,
    budget: Budget | None = None,
    step_budget: Budget | None = None,
    journal: Location = None,
) -> Workflow[str, Out]:
    """A workflow that plans for a goal, carries the plan out and answers. It is `done` only if its last plan is.

    Args:
        model: Plans and answers. Without `worker` it takes the steps too; of a `Tiers`, the `act` tier does.
        worker: Takes the steps, each as a child with `tools`.
        instructions: Told to all of them.
        steps: A fixed plan, which no model writes or changes.
        approve: Whether a person must approve each plan, or a function of `steps` that says.
        replans: How many more plans may follow failures and rejections.
        step_budget: The limits of each step, within `budget`.
    """
    check_count("planner(max_steps=)", max_steps, 1)
    check_count("planner(replans=)", replans, 0)
    route = model if worker is None else Tiers(plan=model, act=worker)
    frame_of_steps = None if steps is None else plans.fixed(steps)
    if not isinstance(tools, Iterable):
        raise ConfigError("planner(tools=) takes a list of functions. Write tools=[...].")

    def agent(part: str, role: Role, task: str, **options: Any) -> Agent[Any]:
        told = f"{task}\n\n{instructions}".strip()
        return Agent(_Tier(route, role), name=f"{name}.{part}", instructions=told, **options)

    doer = agent("step", "act", _WORK, tools=[*tools, give_up], budget=step_budget)
    typed, in_words = agent("answer", "plan", _ANSWER, output=output), agent("answer", "plan", _ANSWER)
    specs = [tool(each).parameters.spec for each in doer.tools[:-1]]
    abilities = [f"- {s.name}({', '.join(s.parameters.get('properties', ()))}): {s.description}" for s in specs]

    @tool(effect="read", name="plan", approve=approve)
    async def accept(steps: list[PlanStep]) -> str:
        """Lets a plan begin."""
        return plans.listed(steps)

    async def write(goal: str, log: list[Outcome], rejections: list[str]) -> list[PlanStep]:
        def validate(plan: Plan) -> None:
            plans.check(plan["steps"], 0 if log or rejections else 1, max_steps)

        author = agent("plan", "plan", _PLAN % max_steps, output=Plan, validate=validate)
        run = await author.arun(
            sections(goal=goal, tools=abilities, work_so_far=log, rejected_plans=rejections, now=_REPLAN * bool(log))
        )
        plan: list[PlanStep] = run.output["steps"] if run.status == "done" or not (log or rejections) else []
        return plan

    async def pursue(goal: str) -> Any:
        if not goal.strip():
            raise ConfigError("The goal is empty, so there is nothing to plan.")
        frame = frame_for("planner()")
        log: list[Outcome] = []
        rejections: list[str] = []
        left: list[Outcome] = []
        for _ in range(1 if frame_of_steps else replans + 1):
            if not (plan := frame_of_steps or await write(goal, log, rejections)):
                break
            try:
                await step(accept, plan)
            except StepRefused as refusal:
                why = frame.gate.record.calls[refusal.step].decided[0].text
                left = [Outcome(each["task"], "rejected", why) for each in plan]
                rejections.append(f"{plans.listed(plan)}\nA person rejected this plan: {why}")
                if why.strip():
                    continue
                break
            outcomes = await _carry_out(doer, goal, plan, log)
            log, left = log + outcomes, [each for each in outcomes if each.status != "done"]
            # A new plan must not find a way round a person's no.
            if not left or frame.starved or any(each.status == "rejected" for each in left):
                break
        text = ""
        if log and not frame.starved:
            answer = await (in_words if left else typed).arun(
                sections(goal=goal, work=log, rejected_plans=rejections, not_done=[each.task for each in left])
            )
            if not (left or frame.starved):
                return answer.output
            text = answer.text if answer.status == "done" else ""
        # The list is code's, so it is there whatever the model claims.
        undone = [f"- {each.task} ({each.status}) {each.text[:300]}".rstrip() for each in left]
        text = f"{text}\n\n{sections(work=() if text else log, not_done=undone)}".strip()
        if frame.starved:
            return text
        stop = Block(text)
        stop.reason = "rejected" if any(each.status == "rejected" for each in left) else "incomplete"
        raise stop

    pursue.__annotations__["return"] = output or str
    about = description or f"Give a goal to {name}, which plans it and carries it out."
    return Workflow(pursue, name=name, description=about, budget=budget, journal=journal)


async def _carry_out(doer: Agent[Any], goal: str, plan: list[PlanStep], earlier: list[Outcome]) -> list[Outcome]:
    """Each step begins as soon as those that it needs are done."""
    brief = partial(sections, goal=goal, earlier_work=earlier, plan=plans.listed(plan))

    async def take(this: PlanStep) -> Outcome:
        needed = [await tasks[need] for need in dict.fromkeys(this["needs"])]
        if any(each.status != "done" for each in needed):
            return Outcome(this["task"], "skipped", "It needs a step that was not done.")
        try:
            run = await doer.arun(brief(results_that_it_needs=needed, your_step=plans.listed([this])))
        except (ContentFiltered, ContextOverflow) as failure:  # any other is no fault of the plan's, and can be resumed
            run = failure.run
        if run.status == "handed_off" and {each.tool for each in handing_off(run)} != {"give_up"}:
            raise HandOff(run.text)
        return plans.outcome_of(this["task"], run)

    tasks = {each["id"]: asyncio.ensure_future(take(each)) for each in plan}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    if errors := [error for task in tasks.values() if (error := task.exception())]:
        raise BaseExceptionGroup("Steps of the plan failed", errors)
    return [task.result() for task in tasks.values()]
