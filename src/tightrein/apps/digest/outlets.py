"""Where a digest goes: a channel, or files in a folder."""

import hashlib
from dataclasses import replace
from datetime import datetime

from tightrein import Channel, ToolError

from .config import FOLDER, Config
from .editors import cut
from .render import Message

_PROBLEMS = 10  # that a message lists


def pack(config: Config, outlet: str, whole: Message) -> list[Message]:
    """Messages that each go in one request, so that when one is refused it is known which items did not arrive."""
    channel, messages = None if outlet == FOLDER else Channel(config.channels[outlet].get_secret_value()), []

    def fits(message: Message) -> bool:
        return channel is None or channel.fits(message.title, message.plain())

    last = replace(whole, stories=[], problems=[])
    for story in whole.stories:
        if last.stories and not fits(replace(last, stories=[*last.stories, story])):
            messages.append(last)
            last = replace(last, stories=[])
        while not fits(replace(last, stories=[story])) and len(story.title + story.brief) > 40:
            title, brief = (cut(each, max(20, len(each) * 3 // 4)) for each in (story.title, story.brief))
            story = replace(story, title=title, brief=brief)
        last = replace(last, stories=[*last.stories, story])
    for count in range(_PROBLEMS, -1, -1):
        more = [f"… (+{len(whole.problems) - count})"] * (len(whole.problems) > count)
        if fits(noted := replace(last, problems=whole.problems[:count] + more)):
            last = noted
            break
    return [*messages, last] if last.stories else []


async def send(config: Config, outlet: str, message: Message, run: str) -> str:
    """Says where it went. Raises `ToolError` only if nothing was sent."""
    if outlet != FOLDER or not config.folder:
        channel = Channel(config.channels[outlet].get_secret_value())
        await channel.asend(message.title, message.plain(), html=message.html())
        return outlet
    stem = f"{config.name}-{datetime.now():%Y%m%d-%H%M%S}-{hashlib.sha256(run.encode()).hexdigest()[:6]}"
    try:
        config.folder.mkdir(parents=True, exist_ok=True)
        for suffix, text in ((".html", message.html()), (".md", message.markdown())):
            (config.folder / f".{stem}{suffix}").write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ToolError(f"The folder cannot be written: {error.strerror}.") from None
    for suffix in (".html", ".md"):  # whole, or not there at all
        (config.folder / f".{stem}{suffix}").rename(config.folder / f"{stem}{suffix}")
    return f"{config.folder / stem}.md, .html"
