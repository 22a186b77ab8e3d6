"""From the bytes of a mail to its text, or to the reason why it cannot be read."""

import codecs
import email
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.header import decode_header
from email.message import Message
from email.policy import Compat32
from email.utils import getaddresses

from tightrein import ConfigError, document

from .config import ADDRESS, naming_the_extra

MOST_BYTES, MOST_TEXT = 25 << 20, 12_000

# Mail programs write the wider set under the narrower one's name, or under a name that Python lacks.
_CHARSETS = {
    **dict.fromkeys(["gb2312", "gbk", "x-gbk"], "gb18030"),
    **dict.fromkeys(["windows-874", "tis-620", "iso8859-11"], "cp874"),
    **dict.fromkeys(["shift_jis", "windows-31j", "x-sjis"], "cp932"),
    "ascii": "utf-8",
    "iso8859-1": "cp1252",
    "euc_kr": "cp949",
    "big5": "cp950",
    "iso2022_jp": "iso2022_jp_ext",
}
_WORD = r"=\?[\w*.:-]{1,40}\?[bBqQ]\?[ ->@-~]*\?="
_DAMAGE = {
    "CloseBoundaryNotFoundDefect": "it is cut short",
    "StartBoundaryNotFoundDefect": "its parts cannot be found",
    "MissingHeaderBodySeparatorDefect": "a header is broken",
    "InvalidBase64CharactersDefect": "its base64 is damaged",
    "InvalidBase64LengthDefect": "its base64 is damaged",
}


@dataclass
class Mail:
    key: str = ""  # the same for a second delivery
    senders: list[str] = field(default_factory=list)
    subject: str = ""
    text: str = ""
    attachments: list[str] = field(default_factory=list)
    attached: str = ""  # the text of its PDFs
    thread: list[str] = field(default_factory=list)  # message ids, its own last
    problem: str = ""


class _Verbatim(Compat32):
    def header_fetch_parse(self, name: str, value: str) -> str:
        return re.sub(r"\r?\n", "", value)


def read(raw: bytes) -> tuple[Mail, Message]:
    """Never raises: what cannot be read has a `problem`. The message is for its headers."""
    head, *rest = re.split(rb"\r?\n\r?\n", raw.removeprefix(codecs.BOM_UTF8).lstrip(), maxsplit=1)
    # Python takes a header with an illegal name for the start of the body.
    lines = (re.sub(rb"^([\w-]+)[ \t]+:", rb"\1:", line) for line in re.split(rb"\r?\n(?![ \t])", head[: 1 << 18]))
    head = b"\n".join(line for line in lines if re.match(rb"[!-9;-~]+:", line) or b":" not in line) + b"\n\n"
    mail, headers, body = Mail(), email.message_from_bytes(head, policy=_Verbatim()), b"".join(rest)
    try:
        own = _ids(headers, "Message-ID")[:1]
        mail.thread = own and [*(_ids(headers, "References") or _ids(headers, "In-Reply-To"))[-20:], *own]
        mail.senders = addresses(headers, "From")
        mail.subject = _words(headers.get("Subject", ""))[:500]
        if len(raw) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MB")
        _fill(mail, email.message_from_bytes(head + body, policy=_Verbatim()))
    except Exception as error:  # parsers raise anything at all on damaged input
        mail.problem = str(error)[:300] or type(error).__name__
    # The text counts too, since some programs give every mail one Message-ID.
    content = (body if mail.problem else (mail.text + mail.attached).encode()).split()
    same = [mail.senders, mail.thread[-1:] or headers.get("Date"), mail.subject, mail.attachments]
    mail.key = hashlib.sha256(ascii(same).encode() + b"".join(content)).hexdigest()
    mail.text, mail.attached = mail.text[:MOST_TEXT], mail.attached[:MOST_TEXT]
    return mail, headers


def addresses(headers: Message, name: str) -> list[str]:
    """Names stay encoded while the header is split, so that none can pass for an address."""
    if len(value := ",".join(headers.get_all(name, []))) > 600:  # deeply nested comments would overflow the parser
        return ["?"]
    found = (address for _, address in getaddresses([value]))
    usable = (each if re.fullmatch(ADDRESS, each) else "?" for each in found if "@" in each)
    return [*{each.lower(): each for each in usable}.values()]


def _ids(headers: Message, name: str) -> list[str]:
    return re.findall(r"<[!-;=?-~]{1,250}>", headers.get(name, ""))


def _fill(mail: Mail, message: Message) -> None:
    texts, attached, problems = [], [], list[str]()
    for part in _parts(message):
        kind, name = part.get_content_type(), _words(part.get_filename() or "", "replace")[:200]
        if kind in ("text/plain", "text/html") and not name and part.get_content_disposition() != "attachment":
            texts.append(_text(part))
        elif kind.startswith("multipart/") and not any(texts):
            raise ValueError("its parts cannot be found")
        else:
            mail.attachments.append(name or kind)
            if (kind == "application/pdf" or name.lower().endswith(".pdf")) and not problems:
                try:
                    with naming_the_extra():
                        attached.append(f"[{name}]\n{document('.'.join([name, 'pdf']), _bytes(part))}")
                except ConfigError as error:
                    problems.append(str(error).replace(".pdf.pdf", ".pdf", 1))
    mail.text, mail.attached = "\n\n".join(filter(None, texts)), "\n\n".join(attached)
    for part in message.walk():
        problems += filter(None, (_DAMAGE.get(type(defect).__name__) for defect in part.defects))
    if problems:
        raise ValueError(problems[0])
    if re.search(
        r"[\0-\x08\x0e-\x1f\x80-\x9f\ud800-\udfff\ufffd]|锟斤拷|[ÂÃ][\xa0-\xbf]|â€|[ä-è][\xa0-\xbf]{2}", mail.text
    ):
        raise ValueError("its text is garbled")
    if not (mail.text or mail.attached):
        raise ValueError("it has no text")
    if len(mail.text) + len(mail.attached) > MOST_TEXT:
        raise ValueError(f"it has over {MOST_TEXT:,} characters")


def _parts(part: Message) -> Iterator[Message]:
    """One of each set of alternatives. A forwarded mail is an attachment, since its words are not the sender's."""
    inner = part.get_payload() if part.is_multipart() else None
    if part.get_content_maintype() != "multipart" or not isinstance(inner, list):
        yield part
        return
    parts = [each for each in inner if isinstance(each, Message)]
    if part.get_content_subtype() == "alternative":
        plain = [each for each in parts if each.get_content_type() == "text/plain" and _bytes(each).strip()]
        rich = [each for each in parts if each.get_content_type() == "text/html" or each.is_multipart()]
        # Apple Mail keeps attachments inside the rich form.
        mixed = [each for each in rich if each.get_content_subtype() == "mixed"]
        parts = (mixed or plain or rich or parts)[:1]
    for each in parts:
        yield from _parts(each)


def _bytes(part: Message) -> bytes:
    encoding = part.get("Content-Transfer-Encoding", "").strip().lower()
    if encoding not in ("", "7bit", "8bit", "binary", "base64", "quoted-printable"):
        raise ValueError(f"it has the unknown transfer encoding {encoding!a:.40}")
    del part["Content-Transfer-Encoding"]
    part["Content-Transfer-Encoding"] = encoding  # with a space after it, Python would leave the text encoded
    return data if isinstance(data := part.get_payload(decode=True), bytes) else b""


def _text(part: Message) -> str:
    text = _decode(_bytes(part), part.get_content_charset())
    if part.get_content_subtype() == "html":
        try:
            return document("body.html", text.encode("utf-8-sig"))
        except ConfigError as error:
            if "holds no text" not in str(error):
                raise
            return ""
    return "\n".join(line.rstrip() for line in text.splitlines()).strip()


def _words(value: str, errors: str = "strict") -> str:
    def decoded(run: re.Match[str]) -> str:
        return "".join(_decode(data, (label or "").split("*")[0], errors) for data, label in decode_header(run[0]))

    text = _decode(value[:4_000].encode(errors="surrogateescape"), None, errors)
    text = re.sub(rf"{_WORD}(\s*{_WORD})*", decoded, text)
    return " ".join(re.sub(r"[\0-\x1f\x7f-\x9f\ud800-\udfff]", " ", text).split())


def _decode(data: bytes, label: str | None, errors: str = "strict") -> str:
    label = label or "utf-8"
    try:
        name = codecs.lookup(_CHARSETS.get(label, label)).name
        return data.decode(_CHARSETS.get(name, name), errors)
    except LookupError:
        raise ValueError(f"it has the unknown charset {label!a:.40}") from None
    except UnicodeError:
        raise ValueError(f"its text is not in {label}") from None
