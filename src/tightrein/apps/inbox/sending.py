"""A reply in its thread, and its way out. `ToolError` means that it surely did not go."""

import contextlib
import os
import smtplib
from email.header import Header
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from pathlib import Path

from tightrein import ToolError

from .config import Config, Server

_SECONDS = 60


def compose(config: Config, id: str, to: str, subject: str, body: str, thread: list[str]) -> bytes:
    message = EmailMessage(SMTP.clone(cte_type="7bit", refold_source="none"))
    message["From"], message["To"] = Address(config.name, addr_spec=config.address), to
    message["Date"] = formatdate(localtime=True)
    # Raw, or Python would lose spaces in the subject, and encode a long id so that the reply leaves its thread.
    message.set_raw("Subject", Header(subject, header_name="Subject").encode(linesep="\r\n"))
    message.set_raw("Message-ID", f"<{id}@{config.address.partition('@')[2]}>")
    if thread:
        message.set_raw("In-Reply-To", thread[-1])
        message.set_raw("References", "\r\n ".join(thread))
    message.set_content(body)
    return message.as_bytes()


def keep(file: Path, data: bytes) -> str:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        (part := file.with_suffix(".part")).write_bytes(data)
        os.replace(part, file)
    except OSError as error:
        raise ToolError(f"{file} cannot be written: {error.strerror}.") from None
    return str(file)


def submit(server: Server, sender: str, to: str, data: bytes) -> str:
    smtp: smtplib.SMTP | None = None
    begun = False
    try:
        if server.tls == "implicit":
            smtp = smtplib.SMTP_SSL(server.host, server.port or 465, timeout=_SECONDS, context=server.context())
        else:
            smtp = smtplib.SMTP(server.host, server.port or (25 if server.tls == "none" else 587), timeout=_SECONDS)
        if server.tls == "starttls":
            smtp.starttls(context=server.context())
        smtp.ehlo_or_helo_if_needed()
        if server.password:
            smtp.login(server.user or sender, server.password.get_secret_value())
        _accepted(*smtp.mail(sender))
        _accepted(*smtp.rcpt(to))
        begun = True
        _accepted(*smtp.data(data))
        return to
    except (OSError, UnicodeError) as error:  # smtplib's own errors are among these
        if begun and not (isinstance(error, smtplib.SMTPResponseException) and 400 <= error.smtp_code < 600):
            raise ConnectionError(f"The mail was handed over, but not confirmed by {server.why(error)}") from None
        raise ToolError(f"Not sent. {server.why(error)}") from None
    finally:
        if smtp:
            with contextlib.closing(smtp), contextlib.suppress(OSError):
                smtp.quit()


def _accepted(code: int, text: bytes) -> None:
    if not 200 <= code < 300:
        raise smtplib.SMTPResponseException(code, text.decode(errors="replace"))
