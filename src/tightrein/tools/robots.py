"""Posting to chat robots. apprise fixes their hosts, misses Feishu's refusals, and revives Slack's mentions."""

import base64
import hmac
import re
import time
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

import msgspec

from ..errors import ConfigError, ToolError
from ..masking import mask

# By the path of its address: its name, and the bytes of text that one message can take.
_KINDS = {
    r"/open-apis/bot/v2/hook/.+": ("Feishu", 9_000),
    r"/robot/send": ("DingTalk", 9_000),
    r"/cgi-bin/webhook/send": ("WeCom", 2_048),
    r"/services/T\w+/B\w+/\w+": ("Slack", 4_000),
}
_SECONDS = 5.0


class Robot:
    def __init__(self, url: str) -> None:
        self._url, _, fragment = url.partition("#")
        try:
            parts = urlsplit(self._url)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError("A channel's address has no valid host or port.") from None
        found = (kind for path, kind in _KINDS.items() if re.fullmatch(path, parts.path))
        self._kind, self._room = next(found, ("JSON", 0))
        self.name, self._secret = f"{self._kind} at {parts.hostname}", unquote(fragment.removeprefix("secret="))
        if fragment and not (re.fullmatch("secret=.+", fragment) and self._kind in ("Feishu", "DingTalk")):
            raise ConfigError("Only a Feishu or DingTalk address takes anything after a #, and that is secret=...")

    async def send(self, title: str, text: str) -> None:
        if self._kind == "JSON":
            await post(self.name, self._url, msgspec.json.encode({"title": title, "text": text}), {})
            return
        for sent, part in enumerate(_parts(self._whole(title, text), self._room)):
            try:
                url, message = self._request(part)
                self._check(await post(self.name, url, msgspec.json.encode(message), {}))
            except ToolError as error:
                if not sent:
                    raise
                raise ConnectionError(f"Only the first {sent} of the message's parts arrived. {error}") from None

    def fits(self, title: str, text: str) -> bool:
        return self._kind == "JSON" or len(self._whole(title, text).encode()) <= self._room

    def _whole(self, title: str, text: str) -> str:
        whole = f"{title}\n{text}".strip()
        return whole if self._kind == "Slack" else inert(whole)

    def _request(self, text: str) -> tuple[str, dict[str, Any]]:
        if self._kind == "Slack":
            return self._url, {"text": escape(text, quote=False), "mrkdwn": False, "unfurl_links": False}
        now = str(int(time.time() * (1 if self._kind == "Feishu" else 1000)))
        stamped = f"{now}\n{self._secret}".encode()
        key, signed = (stamped, b"") if self._kind == "Feishu" else (self._secret.encode(), stamped)
        proof = {"timestamp": now, "sign": signature(key, signed)} if self._secret else {}
        if self._kind == "Feishu":
            return self._url, {"msg_type": "text", "content": {"text": text}, **proof}
        return f"{self._url}&{urlencode(proof)}".rstrip("&"), {"msgtype": "text", "text": {"content": text}}

    def _check(self, reply: bytes) -> None:
        """All but Slack refuse under status 200."""
        try:
            said = {"code": 0} if reply == b"ok" else msgspec.json.decode(reply, type=dict[str, Any])
            code = said["errcode" if "errcode" in said else "code"]
        except (ValueError, KeyError):
            raise ConnectionError(f"{self.name} did not answer as a robot does.") from None
        if code not in (0, "0"):
            secrets = [self._secret, *(each for each in re.split("[/?&=]", self._url) if len(each) > 12)]
            why = mask(f"{code} {said.get('errmsg') or said.get('msg')}", secrets)
            raise ToolError(f"{self.name} refused the message: {why!r:.300}")


def inert(text: str) -> str:
    """The text as it reads, but with no tag, named link or mention that a chat would act on."""
    mention = r"(?<![a-z0-9/])@|@(?=all|everyone|here|channel|所有人)|\](?=\()"
    return re.sub(mention, "\\g<0>\u200b", text.replace("<", "＜"), flags=re.IGNORECASE)


def signature(key: bytes, message: bytes) -> str:
    return base64.b64encode(hmac.digest(key, message, "sha256")).decode()


def _parts(text: str, room: int) -> Iterator[str]:
    while text:
        part = text[:room].encode()[:room].decode(errors="ignore")
        if part != text and (end := part.rfind("\n")) > len(part) // 2:
            part = part[: end + 1]
        yield part
        text = text[len(part) :]


async def post(name: str, url: str, body: bytes, headers: Mapping[str, str]) -> bytes:
    """The start of the reply. Raises `ToolError` if the JSON was not taken, `ConnectionError` if it may have been."""
    from urllib.request import getproxies, proxy_bypass

    import aiohttp

    parts, reply = urlsplit(url), b""
    direct = parts.hostname in ("127.0.0.1", "::1", "localhost") or proxy_bypass(parts.hostname or "")
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS, connect=_SECONDS * 0.8)) as session,
            session.post(
                url,
                data=body,
                headers={"Content-Type": "application/json; charset=utf-8", **headers},
                proxy=None if direct else getproxies().get(parts.scheme),
                allow_redirects=False,
            ) as response,
        ):
            while len(reply) < 4096 and (piece := await response.content.read(4096)):
                reply += piece
    except (aiohttp.ClientError, OSError, ValueError) as error:  # its message may quote the URL
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.InvalidURL):
            raise ToolError(f"{name} cannot be reached ({type(error).__name__}).") from None
        raise ConnectionError(f"{name} did not answer ({type(error).__name__}).") from None
    if response.status >= 300:
        raise (ToolError if response.status < 500 else ConnectionError)(f"{name} answered {response.status}.")
    return reply
