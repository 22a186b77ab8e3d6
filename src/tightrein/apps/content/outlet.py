"""What happens on the site: publishing, watching a note, and answering its comments."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightrein import Call, NoOutput, ProviderError, Register, StepRefused, Tool, ToolError, ask, sleep, step, tool

from .browser import TIMEOUT, Barred, Browser, Comment
from .config import Config, Kind, Rule
from .drafts import cover_name
from .topics import found, key_of
from .writing import answer

_TAKEN = Register("content comments")
_TRIES = 10


@dataclass(frozen=True)
class Seen:
    at: float
    likes: str = ""
    comments: int = 0
    todo: list[tuple[Comment, str | None]] = field(default_factory=list)  # each with what its rule says to reply
    left: int = 0
    problem: str = ""
    barred: bool = False


def rule_for(rules: list[Rule], kind: Kind, text: str) -> Rule | None:
    """A hand-off outranks a reply. Otherwise the first that fits wins."""
    fitting = [rule for rule in rules if rule.notes in ("all", kind) and found(rule.keywords, text)]
    return min(fitting, key=lambda rule: rule.reply is not None, default=None)


class Outlet:
    def __init__(self, config: Config, browser: Browser, say: dict[str, str]) -> None:
        self.config, self.browser, self.say = config, browser, say
        self._publish = tool(self._publish_now, name="publish", effect="write", timeout=TIMEOUT)
        self._reply = tool(self._reply_now, name="reply", effect="write", timeout=TIMEOUT)
        self._look = tool(self._look_now, name="look", effect="read", timeout=TIMEOUT)

    async def publish(self, title: str, text: str, cover: str) -> str:
        address = await self._approved(self._publish, title=title, text=text, cover=cover)
        if address is None:
            return self.say["rejected"]
        while self.config.watch.hours and address != "-" and not self.browser.at.is_note(address):
            address = (await ask(self.say["address"].format(title))).strip()
        watched = self.config.watch.hours and address != "-"
        return self.say["published"].format(await self.watch(address) if watched else address).strip()

    async def watch(self, note: str) -> str:
        settings, looks, jobs = self.config.watch, list[Seen](), list[asyncio.Task[str]]()
        async with asyncio.TaskGroup() as group:  # each comment has a branch, so one that waits holds up nothing
            for rest in range(int(settings.hours * 60 / settings.every_minutes), -1, -1):
                while True:
                    seen = await step(self._look, note, settings.most_comments - len(jobs))
                    # Two failures in a row may be a bar that the selectors do not know.
                    stuck = seen.barred or bool(seen.problem and looks and looks[-1].problem)
                    if not (
                        stuck and await ask(self.say["barred"].format(seen.problem, self.say["login"], note), bool)
                    ):
                        break
                looks.append(seen)
                jobs += [group.create_task(self._attend(note, *each)) for each in seen.todo]
                if stuck or not rest or seen.at - looks[0].at >= settings.hours * 3_600:
                    break
                await sleep(settings.every_minutes * 60)
        good = [each for each in looks if not each.problem] or [Seen(0, "?")]
        counts = Counter(job.result() for job in jobs)
        line = self.say["watched"].format(note=note, first=good[0], last=good[-1], n=counts)
        return "\n".join([line, *dict.fromkeys(each.problem for each in looks if each.problem)])

    async def _attend(self, note: str, comment: Comment, reply: str | None) -> str:
        try:
            if reply:
                text = await answer(self.config, reply, comment.text)
                sent = await self._approved(self._reply, note=note, comment=comment, text=text)
                return "declined" if sent is None else "replied"
        except (NoOutput, ProviderError, StepRefused):
            pass  # a person does what the model or the browser could not
        await ask(self.say["yours"].format(comment.author, note, comment.text))
        return "handed"

    async def _approved(self, write: Tool[..., Any], **arguments: object) -> str | None:
        """None if a person rejects it. A try that sent nothing parks for approval again, and shows why."""
        cause = dict[str, str]()
        for rest in reversed(range(_TRIES)):
            try:
                return str(await step(write, **arguments, **cause)).strip()
            except StepRefused as refusal:
                if refusal.rejected:
                    break
                if not rest:
                    raise
                cause = {"last_try": self.say["again"].format(refusal)}
        return None

    async def _publish_now(self, title: str, text: str, cover: str, last_try: str = "") -> str:
        """Publishes a note with this title, text and cover."""
        try:
            data = Path(cover).read_bytes()
        except OSError as error:
            raise ToolError(f"The cover cannot be read: {error.strerror}.") from None
        if cover_name(data) != Path(cover).name:
            raise ToolError("The cover's file was changed after the draft was made. Its first candidate is a copy.")
        return await self._hinted(self.browser.publish(title, text, data))

    async def _reply_now(self, note: str, comment: Comment, text: str, last_try: str = "") -> str:
        """Sends this text as a reply under this comment."""
        return await self._hinted(self.browser.reply(note, comment, text))

    async def _hinted(self, act: Awaitable[str | None]) -> str:
        try:
            return await act or ""
        except Barred as bar:
            raise ToolError(f"{bar} {self.say['login']}") from None

    async def _look_now(self, note: str, room: int, call: Call[None]) -> Seen:
        """Reads a note, and takes up to `room` of the comments that have a rule and that no run has taken."""
        try:
            kind, likes, comments = await self.browser.look(note)
        except ToolError as error:
            return Seen(time.time(), problem=str(error), barred=isinstance(error, Barred))
        # Not by the address, since a note may have several.
        ruled = {
            key_of(each.id, each.author, each.text): (each, rule.reply)
            for each in comments
            if (rule := rule_for(self.config.watch.rules, kind, each.text))
        }
        taken = await asyncio.to_thread(_TAKEN.get, ruled)
        free = [key for key in ruled if taken.get(key, call.key) == call.key]
        free.sort(key=lambda key: ruled[key][1] is not None)
        owners = await asyncio.to_thread(_TAKEN.claim, dict.fromkeys(free[:room], call.key))
        todo = [ruled[key] for key, owner in owners.items() if owner == call.key]
        return Seen(time.time(), likes, len(comments), todo, len(free[room:]))
