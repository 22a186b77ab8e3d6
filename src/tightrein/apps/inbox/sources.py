"""Where mail comes from. A place names one copy of a mail, and nothing at a source is ever changed."""

import base64
import contextlib
import datetime
import fnmatch
import hashlib
import imaplib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tightrein import Register, ToolError

from .config import Imap
from .mail import MOST_BYTES

_SECONDS = 60


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def _unseen(seen: Register, places: list[str]) -> list[str]:
    known = seen.get(map(digest, places))
    return [place for place in places if digest(place) not in known]


@dataclass
class Folder:
    path: Path
    seen: Register

    def new(self, pattern: str) -> list[str]:
        try:
            files = [each for each in os.scandir(self.path) if each.name.lower().endswith(".eml") and each.is_file()]
            stamps = {each.name: each.stat() for each in files if fnmatch.fnmatch(each.name, pattern)}
        except OSError as error:
            raise ToolError(f"The folder {self.path} cannot be read: {error.strerror}.") from None
        places = (f"{quote(os.fsencode(name))}?{at.st_size}-{at.st_mtime_ns}" for name, at in sorted(stamps.items()))
        return _unseen(self.seen, [*places])

    def fetch(self, places: list[str]) -> Iterator[tuple[str, bytes | OSError]]:
        for place in places:
            try:
                with (self.path / _name(place, "surrogateescape")).open("rb") as file:
                    yield place, file.read(min(os.fstat(file.fileno()).st_size, MOST_BYTES) + 1)
            except FileNotFoundError:
                continue  # a person has taken it
            except OSError as error:
                yield place, error

    def show(self, place: str) -> str:
        return _name(place, "replace")


def _name(place: str, errors: str) -> str:
    return unquote(place.partition("?")[0], errors=errors)


@dataclass
class Mailbox:
    server: Imap
    user: str
    seen: Register

    def new(self, pattern: str) -> list[str]:
        if pattern != "*":
            raise ToolError("The input picks files from a folder. With imap:, leave it out.")
        # Kept from the first run, so that no pause between two runs, however long, skips mail.
        first = self.seen.claim({"first run": time.time()})["first run"]
        since = datetime.date.fromtimestamp(first) - datetime.timedelta(self.server.days)
        with self._open() as (imap, validity):
            done = self.seen.get([validity]).get(validity, 0)
            wanted = (
                f"UID {done + 1}:* UNANSWERED UNDELETED SINCE {since.day}-{imaplib.Months[since.month]}-{since.year}"  # type: ignore[attr-defined]
            )
            found = b" ".join(filter(None, _ok(imap.uid("SEARCH", wanted)))).split()
        uids = sorted(uid for uid in map(int, found) if uid > done)  # `n:*` always holds the last one
        places = _unseen(self.seen, [f"{validity}/{uid}" for uid in uids])
        self.seen.put({validity: int(places[0].rpartition("/")[2]) - 1 if places else max(uids, default=done)})
        return places

    def fetch(self, places: list[str]) -> Iterator[tuple[str, bytes | OSError]]:
        with self._open() as (imap, validity):
            for place in places:
                listed, _, uid = place.rpartition("/")
                if listed != validity:
                    raise ToolError("The mailbox has been renumbered. The next run lists it again.")
                status, parts = imap.uid("FETCH", uid, f"(BODY.PEEK[]<0.{MOST_BYTES + 1}>)")
                if status != "OK":
                    yield place, OSError(0, f"the server said {parts[0]!r:.200}")
                yield from [(place, part[1]) for part in parts if isinstance(part, tuple)][:1]

    def show(self, place: str) -> str:
        return f"{self.server.mailbox}, UID {place.rpartition('/')[2]}"

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[imaplib.IMAP4, str]]:
        server = self.server
        imap: imaplib.IMAP4 | None = None
        try:
            if server.tls == "implicit":
                imap = imaplib.IMAP4_SSL(
                    server.host, server.port or 993, ssl_context=server.context(), timeout=_SECONDS
                )
            else:
                imap = imaplib.IMAP4(server.host, server.port or 143, _SECONDS)
            if server.tls == "starttls":
                imap.starttls(server.context())
            imap.login(_quoted(self.user), server.password.get_secret_value())
            with contextlib.suppress(imaplib.IMAP4.error):  # 163.com opens no mailbox without it; others may lack it
                imap.xatom("ID", '("name" "tightrein" "version" "1")')
            _ok(imap.select(_quoted(re.sub(r"&|[^ -~]+", _utf7, server.mailbox)), readonly=True))
            yield imap, str(int(imap.response("UIDVALIDITY")[1][0] or 0))
        except (OSError, UnicodeError, imaplib.IMAP4.error) as error:
            raise ToolError(f"The mailbox cannot be read at {server.why(error)}") from None
        finally:
            with contextlib.suppress(OSError, imaplib.IMAP4.error):
                imap.logout() if imap else None


def _ok(answer: tuple[str, list[Any]]) -> list[Any]:
    if answer[0] != "OK":
        raise imaplib.IMAP4.error(answer[1][0])
    return answer[1]


def _quoted(text: str) -> str:
    return '"{}"'.format(re.sub(r'(["\\])', r"\\\1", text))


def _utf7(found: re.Match[str]) -> str:
    """IMAP's own spelling of a mailbox's name."""
    return (
        "&-" if found[0] == "&" else f"&{base64.b64encode(found[0].encode('utf-16-be'), b'+,').decode().rstrip('=')}-"
    )
