"""The run: collect, judge, sum up, and push to each channel what it is owed."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from tightrein import Budget, ConfigError, HandOff, StepRefused, ToolError, Workflow, step, this_call, tool, workflow
from tightrein.kit import Language

from .config import Config
from .editors import judge, sum_up
from .ledger import REFUSED, SENT, Ledger, Story
from .outlets import pack, send
from .render import LABELS, Message
from .sift import Intake, sift
from .sources import read_all

_CATCH_UP = 3  # digests' worth that a channel gets in one run, once it works again
_VERDICTS = {"arrived": SENT, "resend": REFUSED}
_HELD = (
    "{outlet}: run {run} holds {count} items that may not have arrived. If it has died or waits, look at the channel "
    'and resolve that run, or run this digest with the input "arrived {run}" or "resend {run}".'
)


@dataclass
class Plan:
    whole: Message  # every item that goes anywhere
    messages: dict[str, list[Message]]
    held: list[str]


def make(config: Config) -> Workflow[str, str]:
    ledger = Ledger(f"digest/{config.name}", config.outlets)

    # The steps that touch only the ledger are reads: they are safe to repeat, a dry run has a ledger of its own, and
    # a run that its budget has stopped must still keep what it paid for.
    @tool(effect="read", timeout=3_600)
    async def collect() -> Intake:
        """Reads the feeds, and sets what is new to wait."""
        return await asyncio.to_thread(sift, config, ledger, *await read_all(config))

    @tool(effect="read")
    def choose(stories: list[Story], verdicts: dict[str, bool | None], language: Language, problems: list[str]) -> Plan:
        """Owes these stories to every channel, and lays out all that each is owed."""
        ledger.choose(stories, *([key for key in verdicts if verdicts[key] is verdict] for verdict in (True, False)))
        today = datetime.now(ZoneInfo(config.schedule.zone) if config.schedule else None)
        blank = Message(f"{config.title or LABELS[language]['title']} {today:%Y-%m-%d}", language, [], problems)
        messages, held, going = {}, [], dict[str, Story]()
        for outlet in config.outlets:
            owed, holders = ledger.owed(outlet)
            owed = owed[: _CATCH_UP * config.max_items]
            going |= {story.key: story for story in owed}
            messages[outlet] = pack(config, outlet, replace(blank, stories=owed))
            held += [_HELD.format(outlet=outlet, run=run, count=count) for run, count in holders.items()]
        return Plan(replace(blank, stories=[*going.values()]), messages, held)

    @tool(effect="read")
    def settle(run: str, state: str, outlet: str = "", keys: tuple[str, ...] = ()) -> int:
        """Ends a run's hold on items."""
        return ledger.settle(run, state, outlet, keys)

    @tool(effect="write", approve=False)
    async def push(outlet: str, message: Message) -> str:
        """Sends those of the message's items that no other run has taken."""
        # They are taken in here, because a write that has begun is neither stopped nor cancelled.
        run, keys = this_call().run_id, [story.key for story in message.stories]
        if not (mine := await asyncio.to_thread(ledger.take, outlet, message.stories, run)):
            return ""
        try:
            place = await send(config, outlet, replace(message, stories=mine), run)
        except ToolError:
            await asyncio.to_thread(ledger.settle, run, REFUSED, outlet, keys)
            raise
        await asyncio.to_thread(ledger.settle, run, SENT, outlet, keys)
        return LABELS[message.language]["sent"].format(place, len(mine))

    async def deliver(outlet: str, messages: list[Message]) -> tuple[list[str], bool]:
        """What happened, and whether the channel refused."""
        lines = []
        for message in messages:
            try:
                lines.append(await step(push, outlet, message))
            except StepRefused as refusal:
                return [*lines, f"{outlet}: {refusal} The next run sends what is left."], True
            # If it was a person who said that the push arrived, the ledger has not heard yet.
            await step(settle, this_call().run_id, SENT, outlet, tuple(story.key for story in message.stories))
        return lines, False

    @workflow(budget=config.budget.over(None if config.budget.cost else Budget(tokens=300_000)))
    async def digest(request: str = "new") -> str:
        """Sends what is new in the feeds. "arrived RUN" or "resend RUN" first settles the items that a run holds."""
        verb, _, run = request.strip().partition(" ")
        if verb in _VERDICTS and run:
            if not await step(settle, run.strip(), _VERDICTS[verb]):
                raise ConfigError(f"Run {run!r:.80} holds no items of this digest.")
        elif request.strip() != "new":
            raise ConfigError(f'The input is "new", "arrived RUN" or "resend RUN", not {request!r:.80}.')
        intake: Intake = await step(collect)
        stories, problems, verdicts = intake.stories, intake.problems, dict[str, bool | None]()
        language = config.language_of(config.interests, config.title, *config.keywords, *(s.title for s in stories))
        if config.interests:
            verdicts = await judge(config, [story for story in stories if not story.kept], problems)
            unjudged = [story for story in stories if verdicts.get(story.key, False) is None]
            stories = [story for story in stories if story.kept or verdicts.get(story.key)] + unjudged
        stories = await sum_up(config, stories[: config.max_items], language, problems)
        plan: Plan = await step(choose, stories, verdicts, language, problems)
        ends = await asyncio.gather(*(deliver(*each) for each in plan.messages.items()))

        counts = Counter(intake.counts | {"unwanted": [*verdicts.values()].count(False)})
        counts["waiting"] -= counts["unwanted"] + len(stories)
        report = [LABELS[language]["counts"].format_map(counts), *(line for lines, _ in ends for line in lines if line)]
        if not counts["feeds"] or any(refused for _, refused in ends):
            raise HandOff("\n".join([*report, *plan.held, *problems]))
        body = [plan.whole.markdown()] if plan.whole.stories else [LABELS[language]["nothing"], *problems]
        return "\n\n".join(line.strip() for line in (*body, *report, *plan.held))

    return digest
