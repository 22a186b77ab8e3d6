"""Sorts streamed text, so that a caller sees as the answer only what is the answer."""

from typing import Literal

from ..messages import Reply
from .wire import OnDelta

_OPEN, _CLOSE = "<think>", "</think>"


class Thinking:
    """Streams a leading <think> block as reasoning, wherever the pieces divide its tags."""

    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta, self._held = on_delta, ""
        self._place: Literal["before", "inside", "after"] = "before"

    def feed(self, piece: str) -> bool:
        """Returns whether the answer has begun, so that later pieces need not come here."""
        text = self._held + piece
        if self._place == "before":
            begun = text.lstrip()
            if begun.startswith(_OPEN):
                self._place, text = "inside", begun[len(_OPEN) :]
            elif _OPEN.startswith(begun):
                self._held = text
                return False
        if self._place == "inside":
            thought, closed, text = text.partition(_CLOSE)
            tag = thought.rfind("<")
            end = tag if not closed and tag >= 0 and _CLOSE.startswith(thought[tag:]) else len(thought)
            self._held = thought[end:]
            if end:
                self._on_delta("reasoning", thought[:end])
            if not closed:
                return False
            self._place = "after"
        if self._place == "after":
            text = text.lstrip()
        if text:
            self._on_delta("text", text)
        return bool(text)

    def close(self) -> None:
        if self._held:
            self._on_delta("reasoning" if self._place == "inside" else "text", self._held)


class Screen:
    """Holds back text that begins like protocol, until the whole reply shows what it was. "" begins every text."""

    def __init__(self, on_delta: OnDelta, protocol: tuple[str, ...]) -> None:
        self._on_delta, self._protocol = on_delta, protocol
        self._held = ""
        self._passing = self._holding = False

    def feed(self, kind: Literal["text", "reasoning"], piece: str) -> None:
        if self._passing or kind == "reasoning":
            self._on_delta(kind, piece)
        elif not self._holding:
            self._held += piece
            begun = self._held.lstrip().lower()
            if begun.startswith(self._protocol):
                self._holding = True
            elif not any(start.startswith(begun) for start in self._protocol):
                self._passing = True
                self._on_delta("text", self._held)

    def close(self, reply: Reply, *, text_mode: bool) -> None:
        if reply.text and not (self._passing or reply.flaw):
            self._on_delta("reasoning" if text_mode and reply.calls else "text", reply.text)
