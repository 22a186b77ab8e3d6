"""A chat front end keeps no id and sends its whole history each time. This finds the session that it is in."""

import base64
import hashlib
import re
import time
from typing import Any, Literal

import msgspec
from pydantic import BaseModel

from ..agent.agent import Agent
from ..agent.runnable import Runnable
from ..errors import ConfigError
from ..gate.claims import Claim
from ..gate.record import fold
from ..gate.run import Run
from ..images import image
from ..journal.database import Connection
from ..journal.store import Row
from ..messages import Image
from .host import Host
from .shapes import public_text, text_of

AT_WORK = ("queued", "running")
_RETRY_SECONDS = 3600  # an SDK gives each try ten minutes
_NAMED = re.compile(r"\((?:Run )?(chat-[0-9a-f]{32}-[0-9a-f]{12})\b")


class Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: dict[str, Any] = {}

    def content(self) -> str | Image:
        if self.type == "text":
            return self.text
        if not (found := re.fullmatch(r"data:[^,]*;base64,([A-Za-z0-9+/]*)=*", str(self.image_url.get("url")))):
            raise ConfigError("image_url: It must be a data URL in base64. The service fetches no address.")
        return image(base64.b64decode(found[1] + "A==" if len(found[1]) % 4 == 1 else found[1] + "=="))


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else [Part(type="text", text=self.content or "")]


class Turn:
    """Its run's id begins with a digest of all that the user has said. Replies are left out: front ends tidy them."""

    def __init__(
        self, host: Host, runnable: Runnable[Any, Any], scope: str, whose: object, messages: list[Message]
    ) -> None:
        self._host, self._runnable, self._scope = host, runnable, scope
        self._messages = [each for each in messages if each.role in ("user", "assistant")]
        if not self._messages or self._messages[-1].role != "user":
            raise ConfigError("messages: The last one must be the user's.")
        said = [[part.model_dump() for part in each.parts] for each in self._messages if each.role == "user"]
        self._stem, self._before = (f"chat-{_digest(whose, runnable.name, each)[:32]}-" for each in (said, said[:-1]))

    def place(self, key: str, is_retry: bool, db: Connection) -> tuple[Row | None, str, str | None]:
        """The run that this same request has begun, if any. Else a new id, and the session that it continues."""
        store, last = self._host.store, next(iter(self._alike(db, self._stem)), None)
        id = self._stem + _digest(key or (last and last.id))[:12]
        if key:
            last = store.find(db, self._scope, id)
        if last and (
            key or last.status in (*AT_WORK, "waiting") or (is_retry and time.time() - last.created < _RETRY_SECONDS)
        ):
            return last, last.id, None
        while not key and (store.was_pruned(db, self._scope, id) or store.find(db, self._scope, id)):
            id = self._stem + _digest(id)[:12]
        return None, id, self._session(db)

    def _alike(self, db: Connection, stem: str) -> list[Row]:
        where = "WHERE scope = ? AND id BETWEEN ? AND ? AND agent = ? AND parent IS NULL ORDER BY created DESC LIMIT 20"
        return self._host.store.rows(db, where, self._scope, stem, f"{stem}g", self._runnable.name)

    def _session(self, db: Connection) -> str | None:
        """The one whose last turn gave the history's last reply. After an edit, or a second try, there is none."""
        store, before = self._host.store, self._messages[-2:-1]
        reply = "".join(part.text for each in before if each.role == "assistant" for part in each.parts).strip()
        named = _NAMED.findall(reply)
        for row in self._alike(db, named[-1] if named else self._before):
            if not store.rows(
                db, "WHERE scope = ? AND session = ? AND turn > ? LIMIT 1", row.scope, row.session, row.turn
            ):
                run: Run[Any] = Run(store, row, fold(store, store.tree(db, row)))
                if named or (reply.endswith(answer(self._host, run).strip()) if reply else row.status != "done"):
                    return row.session
        return None

    def claim(self, id: str, session: str | None) -> Claim:
        """A history that no session holds goes in as part of the input, where the input guards see it."""
        *earlier, last = self._messages
        parts: list[str | Image] = [part.content() for part in last.parts]
        if not any(isinstance(part, Image) or part.strip() for part in parts):
            raise ConfigError("messages: The last one is empty.")
        is_agent = isinstance(self._runnable, Agent)
        if earlier and is_agent and not session:
            told = [piece for each in earlier for piece in (f"[{each.role}]", *(part.content() for part in each.parts))]
            parts = ["The conversation so far:", *told, "[user, the message to answer]", *parts]
        if (pictured := any(isinstance(part, Image) for part in parts)) and not is_agent:
            raise ConfigError(f"The workflow {self._runnable.name!r} takes no image.")
        input = parts if pictured else "\n".join(map(str, parts))
        return self._runnable._claim(input, id, session or id, self._scope or None, None, None)


def answer(host: Host, run: Run[Any]) -> str:
    """A waiting run is named, so that the next message finds its session whatever it has come to by then."""
    bare = public_text(host.runnables.get(run.agent))  # its words may be in another language
    note = run.id if bare else f"Run {run.id} is waiting. Write again once it is decided."
    return (text_of(host, run) or "") + f"\n\n({note})" * (run.status == "waiting")


def _digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()
