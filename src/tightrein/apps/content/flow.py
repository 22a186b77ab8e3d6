"""The workflow: topics, a post and a cover for each, and the site if there is one."""

import asyncio
from typing import Any

from tightrein import Budget, Call, ConfigError, HandOff, Register, StepRefused, Workflow, step, tool, workflow

from . import drafts
from .browser import TIMEOUT, Browser
from .config import Config, Selectors
from .labels import labels
from .lettering import find_font
from .outlet import Outlet
from .topics import AUTO, USED, Picked, Topic, key_of, pick
from .writing import finished, read_samples, write_post

_FREED = Register("content freed topics")
_LONGEST_TOPIC = 2_000


def make(config: Config) -> list[Workflow[str, Any]]:
    """`content`, and with a site also `login` and `watch`."""
    samples, api, budget = read_samples(config.samples), config.covers.api, config.budget.over(Budget(tokens=200_000))
    language = config.language_of(*samples)
    font, say = find_font(config.covers, language == "zh"), labels(language)
    drafts.own_pictures(config.covers.pictures)  # a wrong folder is named before anything is spent
    outlet = config.site and Outlet(config, Browser(config.site, Selectors.read(config.site.selectors)), say)

    @tool(effect="read")  # it writes only to the journal, and gives the same when it is run again
    async def pick_topics(given: str, call: Call[None]) -> Picked:
        """Topics that no other run has used."""
        return await pick(config, given, call.key)

    @tool(effect="idempotent")
    def free_topic(title: str, call: Call[None]) -> None:
        """Lets a later run have a topic, but only once, or one that cannot be written would head every run."""
        if call.key in _FREED.claim({key_of(title): call.key}).values():
            USED.drop([key_of(title)])

    @tool(effect="write", approve=False, timeout=300)
    async def buy_picture(prompt: str, folder: str, number: int) -> str:
        """Has the image API make one picture, and gives its file."""
        assert api
        return await drafts.buy(api, prompt, config.drafts / folder / f"picture-{number}")

    @tool(effect="idempotent", timeout=300)
    def save_draft(folder: str, title: str, text: str, pictures: list[str]) -> str:
        """Writes the post and its covers to disk, and gives the chosen cover's file."""
        return drafts.save(config.covers, font, config.drafts / folder, title, text, pictures)

    async def post_on(topic: Topic, chosen: bool) -> tuple[bool, str]:
        if isinstance(post := await write_post(config, samples, font, topic), str):
            if chosen:
                await step(free_topic, topic.title)
            return False, say["unwritten"].format(topic.title, post)
        (title, text), pictures, notes = finished(post, config.limits), list[str](), list[str]()
        for number in range(api.per_post if api else 0):
            try:
                prompt = f"{api and api.style} No text, letters or logos. It illustrates: {title}"
                pictures.append(await step(buy_picture, prompt, topic.folder, number + 1))
            except StepRefused as refusal:  # it may have been billed, so it is not asked for again
                notes.append(f"covers.api: {refusal}")
                break
        cover = await step(save_draft, topic.folder, title, text, pictures)
        notes.append(say["draft"].format(config.drafts / topic.folder / "post.txt", cover))
        if outlet:
            notes.append(await outlet.publish(title, text, cover))
        return True, "\n\n".join([title, text, *notes])

    @workflow(budget=budget)
    async def content(topic: str = AUTO) -> str:
        """Drafts posts on new topics, or on the one given, and after approval publishes and watches them."""
        if len(topic) > _LONGEST_TOPIC:
            raise ConfigError(f"A topic is at most {_LONGEST_TOPIC:,} characters.")
        picked = await step(pick_topics, topic := topic.strip() or AUTO)
        ends = await asyncio.gather(*(post_on(each, topic == AUTO) for each in picked.topics))
        report = "\n\n".join([*([text for _, text in ends] or [say["none"]]), *picked.problems])
        if ends and not any(written for written, _ in ends):
            raise HandOff(report)
        return report

    return [content, *(_site_workflows(outlet, budget) if outlet else [])]


def _site_workflows(outlet: Outlet, budget: Budget) -> list[Workflow[str, Any]]:
    at = outlet.browser.at

    def checked(note: str) -> str:
        if not at.is_note(note := note.strip()):
            raise ConfigError(f"{note!r:.200} is not a note's address, which begins with {at.note_pages}.")
        return note

    @workflow
    async def login(page: str = at.login_page) -> str:
        """Opens the profile in a window until you close it: log in there, or pass a captcha."""
        window = tool(outlet.browser.log_in, effect="idempotent", timeout=TIMEOUT)
        await step(window, page if page in (at.login_page, at.publish_page) else checked(page))
        return outlet.say["closed"]

    @workflow(budget=budget)
    async def watch(note: str) -> str:
        """Watches one of your notes that is already published, such as a video."""
        return await outlet.watch(checked(note))

    return [login, watch]
