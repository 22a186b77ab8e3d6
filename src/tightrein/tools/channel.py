"""Messages to people: a chat group, a mailbox, or any other service that apprise knows."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from ..errors import ConfigError, ToolError
from ..jsontext import to_text
from ..masking import mask
from .robots import Robot, inert

_APPRISE_SECONDS = 15


class Channel:
    """Where messages go: `Channel(os.environ["TEAM_CHAT"]).send("Digest", text)`. No error or log shows the URL.

    `url` is a Feishu, DingTalk, WeCom or Slack robot's own address, any other http(s) address to post JSON to, or an
    apprise URL such as `mailtos://...`. A robot's signing secret goes after its address, as `#secret=...`.
    """

    def __init__(self, url: str) -> None:
        if not (isinstance(url, str) and (parts := re.fullmatch(r"([a-zA-Z]\w{1,20})://\S+", url))):
            raise ConfigError("A channel is a URL with no space in it, such as https://... or mailtos://...")
        self._url, self._scheme = url, parts[1].lower()
        self._robot = Robot(url) if self._scheme in ("http", "https") else None
        self.name = self._robot.name if self._robot else f"{self._scheme}://"  # fit to show
        if self._scheme == "feishu":
            raise ConfigError("apprise takes Feishu's refusals for success. Give the robot's own https address.")
        if not self._robot:
            self._apprise()

    async def asend(self, title: str, text: str, *, html: str | None = None) -> None:
        """Sends `text` as plain text, in which no mention or markup works. An e-mail has `html` instead, if given.

        Raises `ToolError` if nothing was sent, and `ConnectionError` if that is not known.
        """
        title, text = " ".join(re.sub(r"[\0-\x1f\x7f]", " ", to_text(title)).split())[:200], to_text(text)
        if not text.strip():
            raise ToolError("The message is empty, so nothing was sent.")
        if self._robot:
            return await self._robot.send(title, text)
        pool = ThreadPoolExecutor(1)  # its own, so that a silent server holds none of the threads that the loop shares
        sending = pool.submit(self._notify, title, text, html)
        pool.shutdown(wait=False)
        return await asyncio.wrap_future(sending)

    def send(self, title: str, text: str, *, html: str | None = None) -> None:
        """`asend`, blocking."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, self.asend(title, text, html=html)).result()

    def fits(self, title: str, text: str) -> bool:
        """Whether a robot takes this as one message, which arrives whole or not at all."""
        return not self._robot or self._robot.fits(to_text(title), to_text(text))

    def _notify(self, title: str, text: str, html: str | None) -> None:
        mail = self._scheme in ("mailto", "mailtos")
        if not (mail or self._scheme in ("json", "jsons")):
            title, text = inert(title), inert(text)
        body, form = (to_text(html), "html") if html and mail else (text, "text")
        # A mail reader would decode "=?" in a subject, to a line break if it says so.
        result = self._apprise().notify(body, title.replace("=?", "= ?"), body_format=form, timeout=_APPRISE_SECONDS)
        if not result:
            pieces = re.split(r"[/:@?&=#]", self._url)[1:]
            said = mask(" ".join(entry.message for entry in result.logs()), [*pieces, *map(unquote, pieces)])
            raise ConnectionError(f"The channel {self.name} did not confirm the message. {said[:300]}".rstrip())

    def _apprise(self) -> Any:
        try:
            import apprise
        except ImportError:
            raise ConfigError(
                f'{self.name} needs the extra "notify": pip install ".[notify]" in the checkout.'
            ) from None
        logging.getLogger("apprise").propagate = False  # its lines quote the URL
        sender = apprise.Apprise(asset=apprise.AppriseAsset(app_id="tightrein", http_redirects=False))
        if not sender.add(self._url):
            raise ConfigError(f"apprise cannot use this {self.name} URL. See its manual for that service's form.")
        return sender

    def __repr__(self) -> str:
        return f"<Channel {self.name}>"
