"""Messages to people: a chat group, a mailbox, or any other service that apprise knows."""

import asyncio
import contextlib
import logging
import re
import smtplib
import ssl
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast
from urllib.parse import unquote

from ..errors import ConfigError, ToolError
from ..jsontext import to_text
from ..masking import mask
from .robots import Robot, inert

_SECONDS = 15
_MAIL_OPTIONS = "from_addr cc bcc reply_to smtp_host headers names pgp pgp_mode tzinfo"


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
        mail = self._scheme in ("mailto", "mailtos")
        sending = pool.submit(self._mail, title, text, html) if mail else pool.submit(self._notify, title, text)
        pool.shutdown(wait=False)
        return await asyncio.wrap_future(sending)

    def send(self, title: str, text: str, *, html: str | None = None) -> None:
        """`asend`, blocking."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, self.asend(title, text, html=html)).result()

    def fits(self, title: str, text: str) -> bool:
        """Whether a robot takes this as one message, which arrives whole or not at all."""
        return not self._robot or self._robot.fits(to_text(title), to_text(text))

    def _notify(self, title: str, text: str) -> None:
        if self._scheme not in ("json", "jsons"):
            title, text = inert(title), inert(text)
        result = self._apprise().notify(text, title, body_format="text", timeout=_SECONDS)
        if not result:
            said = self._masked(entry.message for entry in result.logs())
            raise ConnectionError(f"The channel {self.name} did not confirm the message. {said}".rstrip())

    def _mail(self, title: str, text: str, html: str | None) -> None:
        """apprise reads the URL and writes the mails. It does not send them, as it cannot say how far it got."""
        box, faults, handed = self._apprise()[0], list[str](), 0

        def accepted(code: int, said: bytes) -> bool:
            if not 200 <= code < 300:
                faults.append(f"The server answered {code} {said.decode(errors='replace')!r}.")
            return 200 <= code < 300

        mails = box.prepare_emails(
            subject=title.replace("=?", "= ?"),  # which a mail reader would decode, to a line break if it says so
            body=to_text(html) if html else text,
            notify_format="html" if html else "text",
            to=box.targets,
            **{key: getattr(box, key) for key in _MAIL_OPTIONS.split()},
        )
        try:
            with _session(box) as smtp:
                for mail in mails:  # one for each address in to=
                    if accepted(*smtp.mail(box.from_addr[1])) and sum(accepted(*smtp.rcpt(to)) for to in mail.to_addrs):
                        handed += 1
                        try:
                            code, said = smtp.data(mail.body)
                        except smtplib.SMTPDataError as error:  # it would not let the mail begin
                            code, said = error.smtp_code, cast(bytes, error.smtp_error)
                        if accepted(code, said):
                            continue
                        handed -= 400 <= code < 600
                    smtp.rset()
        except smtplib.SMTPResponseException as error:
            faults.append(f"The server answered {error.smtp_code} {error.smtp_error!r}.")
        except Exception as error:  # its message may quote the password
            faults.append(f"It failed with {type(error).__name__}.")
        if not handed:
            raise ToolError(f"The channel {self.name} sent nothing. {self._masked(faults)}")
        if faults:
            raise ConnectionError(f"The channel {self.name} did not confirm every mail. {self._masked(faults)}")

    def _masked(self, lines: Iterable[str]) -> str:
        pieces = re.split(r"[/:@?&=#]", self._url)[1:]
        return mask(" ".join(lines), [*pieces, *map(unquote, pieces)])[:300]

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


@contextlib.contextmanager
def _session(box: Any) -> Iterator[smtplib.SMTP]:
    tls = ssl.create_default_context()
    if not box.verify_certificate:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    smtp = (
        smtplib.SMTP_SSL(box.smtp_host, box.port, timeout=_SECONDS, context=tls)
        if box.secure_mode == "ssl"
        else smtplib.SMTP(box.smtp_host, box.port, timeout=_SECONDS)
    )
    with contextlib.closing(smtp):
        if box.secure_mode == "starttls":
            smtp.starttls(context=tls)
        smtp.ehlo_or_helo_if_needed()
        if box.user and box.password:
            smtp.login(box.user, box.password)
        yield smtp
        with contextlib.suppress(OSError):  # the mails have been taken, whatever it says now
            smtp.quit()
