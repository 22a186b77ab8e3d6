"""Stubs for old results and arguments, and the moment at which a batch of them pays."""

import re
from collections.abc import Container, Iterable
from typing import Any

import msgspec

from ..journal.entries import Masked
from ..jsontext import to_text
from ..messages import Message, Reply, ToolCall, User
from ..money import Price
from .conversation import Conversation
from .history import Block, size
from .reader import read_result
from .task_state import plan_in

_SMALLEST = 200  # bytes; the stub of a shorter text would save next to nothing
_RECENT_BYTES = 4_000
_PATIENCE = 2 / 3  # at 1, a run ends with much of its rent paid and no batch to show for it
_LEAST_HISTORY = 16_000  # bytes; a short conversation is never masked
_READER_BYTES = 500  # the tool that reads handles
_NAME = re.compile(r"[A-Za-z0-9_](?:[A-Za-z0-9_./@-]*[A-Za-z0-9_])|(?<=[\"“《：])[^\x00-\x7f\W]{2,12}(?!\w)")
_START = re.compile(r".{0,60}(?![A-Za-z0-9_./-])|")  # it ends between two names
_PLAIN_WORD = re.compile(r"[a-z]+").fullmatch
_COPIED = re.compile(r"\[(?:hidden, handle [\w/]+\.\d|\.\.\. Cut: this is an excerpt of \d)").search


class Masks:
    """Old blocks pay rent on each request. They are masked once the rent paid nears the price of a cold cache."""

    def __init__(self, conversation: Conversation, keep: int) -> None:
        self._conversation, self._keep = conversation, keep
        self.chilled = 0  # the bytes that the last batch took out of the provider's cache
        self.reset()

    def reset(self) -> None:
        """Begins again, after the conversation has."""
        self._old = 0  # the first block that is not old
        self._starts = [0]  # the bytes before each block, as it was when it came, and then all of them
        self._total = self._waiting = self._rent = 0
        self._names = _Names()
        self._stubbed = 0
        self._stubs: dict[str, str] = {}
        self._first = self._saving = self._weighted = 0  # of blocks with stubs: an index, bytes, and bytes by index

    def may_be_due(self, *, anyway: bool) -> bool:
        self._age()
        return self._waiting > 0 and (anyway or self._total >= _LEAST_HISTORY)

    def due(self, step: str, price: Price | None, requests_left: int, *, anyway: bool) -> Masked | None:
        """The batch to mask before this step, if it pays or is needed `anyway`."""
        conversation, starts = self._conversation, self._starts
        # With no price, the usual discount is assumed.
        warm, cold = (price.cached.units, price.cache_write.units) if price else (1, 10)
        first = not conversation.has_handles  # then a tool is added, which chills the whole request
        # Stubs take time to write, so first see whether the best case would pay.
        if not anyway and self._rent * warm <= (starts[-2] - starts[self._old]) * (cold - warm) * _PATIENCE:
            return None
        self._write_stubs()
        if not self._saving:
            return None
        saving, rent = self._saving - _READER_BYTES * first, self._saving * self._old - self._weighted
        self.chilled = starts[-2] - starts[0 if first else self._first] - saving
        cost = self.chilled * (cold - warm)
        if not anyway and min(rent, saving * requests_left) * warm <= max(cost, 0) * _PATIENCE:
            return None
        batch = Masked(step, self._stubs)
        conversation.mask(batch, self._first, self._old)
        self._stubs = {}
        self._first = self._saving = self._weighted = self._waiting = self._rent = 0
        return batch

    def _age(self) -> None:
        blocks, starts = self._conversation.blocks, self._starts
        for block in blocks[len(starts) - 1 :]:
            starts.append(starts[-1] + block.size)
            self._total += (starts[-1] - starts[-2]) * bool(block.step)
        while len(blocks) - self._old > self._keep and starts[-1] - starts[self._old + 1] >= _RECENT_BYTES:
            if self._old >= self._conversation.masked_until and len(blocks[self._old].messages) > 1:
                self._waiting += starts[self._old + 1] - starts[self._old]
            self._rent += self._waiting
            self._old += 1

    def _write_stubs(self) -> None:
        conversation = self._conversation
        for index in range(self._stubbed, self._old):
            block = conversation.blocks[index]
            reply = block.messages[0]
            if index < conversation.masked_until or not (isinstance(reply, Reply) and reply.calls):
                self._names.see(block.messages)
            elif saved := self._stub(block, reply):
                self._first = self._first or index
                self._saving += saved
                self._weighted += saved * index
        self._stubbed = self._old

    def _stub(self, block: Block, reply: Reply) -> int:
        """Writes the block's stubs, and returns the bytes that they save."""
        names, stubs, saved = self._names, self._stubs, 0
        texts: dict[str, tuple[str, str]] = {}
        if reply.text:
            names.new(plan := plan_in(reply.text))
            texts[block.handle(0)] = reply.text, self._shorter(reply.text, block.handle(0)) + f"\n{plan}" * bool(plan)
        for position, result in enumerate(block.messages[1 : len(reply.calls) + 1], 1):
            handle, arguments = block.handle(position), reply.calls[position - 1].arguments
            values = self._shorter(msgspec.json.decode(arguments), f"{handle}a")
            if len(arguments) * 4 >= _SMALLEST:
                texts[f"{handle}a"] = arguments, to_text(values)
            if (before := size(result)) < _SMALLEST:
                names.new(result.text)
            else:
                stubs[handle] = "Error: " * result.text.startswith("Error: ") + names.stub(handle, result.text)
                saved += before - size(User(stubs[handle]))
        for handle, (text, stub) in texts.items():
            if (gain := len(text.encode()) - len(stub.encode())) > _SMALLEST // 4:
                stubs[handle], saved = stub, saved + gain
        return saved

    def _shorter(self, value: Any, handle: str) -> Any:
        """Arguments keep their shape, and a long string its start."""
        if isinstance(value, dict):
            return {key: self._shorter(item, handle) for key, item in value.items()}
        if isinstance(value, list):
            return [self._shorter(item, handle) for item in value]
        if not isinstance(value, str):
            return value
        if len(value.encode()) < _SMALLEST:
            self._names.new(value)
            return value
        start = _START.match(value)[0].rstrip()  # type: ignore[index]
        self._names.new(start)
        return f"{start} {self._names.stub(handle, value)}".lstrip()


class _Names:
    """The names and numbers that stay in view."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def see(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.new(message.text)
            for call in message.calls if isinstance(message, Reply) else ():
                self.new(call.arguments)

    def stub(self, handle: str, text: str) -> str:
        names = " ".join(self.new(text, len(text.encode()) // 3))
        return f"[hidden, handle {handle}: {names}]" if names else f"[hidden, handle {handle}]"

    def new(self, text: str, room: int = 10**9) -> list[str]:
        """Those that are not yet in view, as far as there is room. Plain words give way first."""
        seen, found, number = self._seen, [], -2
        for name in dict.fromkeys(_NAME.findall(text)):
            if name.isdigit() and len(name) < 5:
                number, before = int(name), number
                if number == before + 1:
                    continue  # numbered lines
            if name not in seen and (len(name) > 5 or not _PLAIN_WORD(name)) and len(name) <= 200:
                found.append(name)
        kept = set()
        for name in sorted(found, key=lambda name: bool(_PLAIN_WORD(name))):
            if name not in seen and (cost := len(name.encode()) + 1) <= room:
                room -= cost
                kept.add(name)
                seen.update(re.split(r"[./@-]", name), name.split("/"), [name])
        return [name for name in found if name in kept]


def copies_a_stub(call: ToolCall, offered: Container[str]) -> bool:
    return read_result.name in offered and call.name != read_result.name and bool(_COPIED(call.arguments))
