"""The site, in the user's own browser profile. It meets a login page or a captcha by stopping."""

import contextlib
import os
import re
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from tightrein import ToolError

from .config import Kind, Selectors, Site

if TYPE_CHECKING:
    from playwright.async_api import Locator, Page

TIMEOUT = 1_800  # of a step; above the sum of the waits in it, since the runtime takes its own timeout for an unknown
_PROFILE_SECONDS, _LOGIN_SECONDS, _MOST_COMMENTS = 600, 540, 300
_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "microsoft-edge")


class Barred(ToolError):
    """The site wants a person."""


@dataclass(frozen=True)
class Comment:
    id: str
    author: str
    text: str


@dataclass
class _Visit:
    page: "Page"
    at: Selectors
    clicked: bool = False

    def shown(self, selector: str) -> "Locator":
        return self.page.locator(selector).filter(visible=True)

    async def reach(self, target: "Locator") -> "Locator":
        """Waits for it, or for a bar, which outranks it."""
        await (
            target.or_(self.shown(self.at.captcha)).or_(self.shown(self.at.logged_out)).first.wait_for(state="attached")
        )
        if await self.shown(self.at.captcha).count():
            raise Barred("The site shows a captcha.")
        if await self.shown(self.at.logged_out).count():
            raise Barred("The login has expired.")
        return target

    async def fill(self, selector: str, text: str) -> None:
        await (await self.reach(self.shown(selector))).fill(text)

    async def commit(self, button: str, fields: dict[str, str]) -> None:
        """The click that cannot be taken back, made only if the form holds what was approved."""
        await (await self.reach(self.shown(button))).click(trial=True)
        for selector, text in fields.items():
            if (await self.shown(selector).evaluate("box => box.value ?? box.innerText")).split() != text.split():
                raise ToolError(f"The site changed or cut the text in {selector}. Check the limits in the config.")
        self.clicked = True
        await self.shown(button).click()

    async def comments(self, address: str) -> "dict[Comment, Locator]":
        """Other people's on a note of the user's own, as far as the page shows them unasked."""
        await self.page.goto(address, wait_until="domcontentloaded")
        await self.reach(self.page.locator(self.at.note))
        if not await self.page.locator(self.at.own_note).count():  # a reply there would be unsolicited
            raise Barred(
                "The note is not shown as yours. Check the address, the account and own_note in the selectors."
            )
        found = {}
        for row in (await self.page.locator(self.at.comment).all())[:_MOST_COMMENTS]:
            author, text = await _text(row.locator(self.at.author)), await _text(row.locator(self.at.text))
            if not (id := await row.get_attribute(self.at.comment_id)):
                raise ToolError(f"A comment has no attribute {self.at.comment_id}. Check comment_id in the selectors.")
            if author and text and not await row.locator(self.at.own).count():
                # By its id, since a new comment may move it down.
                itself = self.page.locator(f'[{self.at.comment_id}="{re.sub(r"[^-0-9A-Za-z]", _escape, id)}"]')
                found[Comment(id, author, text[:1_000])] = self.page.locator(self.at.comment).and_(itself)
        return found


@dataclass(frozen=True)
class Browser:
    """A method raises `ToolError` if it did nothing, and `ConnectionError` if it failed after its click."""

    site: Site
    at: Selectors

    async def log_in(self, address: str) -> None:
        async with self._visit(headless=False) as visit, visit.page.expect_event("close", timeout=_LOGIN_SECONDS * 1e3):
            await visit.page.goto(address, wait_until="commit")

    async def publish(self, title: str, text: str, cover: bytes) -> str:
        """Returns the note's address, if the site gives it."""
        async with self._visit(self.site.headless) as visit:
            page, at = visit.page, self.at
            await page.goto(at.publish_page, wait_until="domcontentloaded")
            for selector in at.first_click:
                await (await visit.reach(visit.shown(selector))).last.click()
            upload = await visit.reach(page.locator(at.upload))
            if await visit.shown(at.uploaded).count():
                raise ToolError("The form holds a picture of an earlier draft. Remove it on the site.")
            await upload.set_input_files({"name": "cover.jpg", "mimeType": "image/jpeg", "buffer": cover})
            await visit.reach(visit.shown(at.uploaded))
            for selector, value in (fields := {at.title: title, at.body: text}).items():
                await visit.fill(selector, value)
            if await visit.shown(at.published).count():
                raise ToolError(f"{at.published} shows before the click. Check published in the selectors.")
            await visit.commit(at.publish, fields)
            await visit.reach(visit.shown(at.published))
            link = at.link and await page.locator(at.link).evaluate_all("links => links[0]?.getAttribute('href')")
            return urljoin(page.url, link) if link else ""

    async def look(self, address: str) -> tuple[Kind, str, list[Comment]]:
        """A note's kind, its likes as the site writes them, and its comments."""
        async with self._visit(self.site.headless) as visit:
            comments, page = await visit.comments(address), visit.page
            kind: Kind = "video" if await page.locator(self.at.video).count() else "image"
            return kind, (await _text(page.locator(self.at.likes)))[:20], [*comments]

    async def reply(self, address: str, comment: Comment, text: str) -> None:
        async with self._visit(self.site.headless) as visit:
            at = self.at
            if not (row := (await visit.comments(address)).get(comment)):
                raise ToolError("The comment was changed or is no longer shown.")
            await row.locator(at.reply).first.click()
            # Many sites have one box for comments and replies, which would post to everyone if the click were lost.
            to = await _text(await visit.reach(visit.shown(at.replying_to)))
            if not re.search(rf"(^|[\s@]){re.escape(comment.author)}\s?[:：]?$", to):
                raise ToolError("The reply box is not addressed to the comment's author.")
            await visit.fill(at.reply_box, text)
            alike = visit.shown(at.reply_shown).filter(has_text=text)
            before = await alike.count()
            await visit.commit(at.reply_send, {at.reply_box: text})
            await visit.reach(alike.nth(before))

    @contextlib.asynccontextmanager
    async def _visit(self, headless: bool) -> AsyncIterator[_Visit]:
        site, visit = self.site, None
        try:
            from filelock import AsyncFileLock
            from playwright.async_api import async_playwright

            if not (
                program := next(filter(None, map(shutil.which, [site.browser] if site.browser else _BROWSERS)), "")
            ):
                raise ToolError(f"{site.browser or 'Chromium'} was not found. Install it, or set site.browser.")
            site.profile.mkdir(0o700, parents=True, exist_ok=True)
            lock = AsyncFileLock(site.profile / "tightrein.lock", timeout=_PROFILE_SECONDS, run_in_executor=False)
            async with lock, async_playwright() as playwright:
                root = hasattr(os, "geteuid") and os.geteuid() == 0  # for whom Chromium has no sandbox
                context = await playwright.chromium.launch_persistent_context(
                    site.profile, executable_path=program, headless=headless, chromium_sandbox=not root
                )
                try:
                    context.set_default_timeout(site.wait_seconds * 1_000)
                    yield (visit := _Visit(context.pages[0], self.at))
                finally:
                    with contextlib.suppress(Exception):  # the outcome stands, however the browser ends
                        await context.close()
        except ImportError:
            raise ToolError('A site needs the extra "content": pip install ".[content]" in the checkout.') from None
        except Exception as error:
            why = " ".join(str(error).split())[:400]
            if visit and visit.clicked:
                raise ConnectionError(f"The click was made, but not confirmed. Look on the site. {why}") from None
            if "XServer" in str(error):
                why = "There is no screen for the browser. Log in on a desktop; the rest can use site.headless."
            raise (Barred if isinstance(error, Barred) else ToolError)(why) from None


async def _text(parts: "Locator") -> str:
    return " ".join("".join((await parts.all_inner_texts())[:1]).split())


def _escape(found: re.Match[str]) -> str:
    return f"\\{ord(found[0]):06x}"
