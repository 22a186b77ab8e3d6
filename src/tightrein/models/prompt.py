"""A growing request. Each message is encoded once, and the bound on its tokens is kept as it grows."""

import zlib
from collections.abc import Iterable

from ..errors import ProviderError
from ..messages import Image, Message, Reply, User
from ..money import Price, Usage
from .deltas import Screen
from .opening import REQUEST_FRAMING, Mark, Opening
from .optional import closing_fields, drop_refused
from .replies import with_ids, written_calls
from .silent import check_not_truncated, check_tools_shown
from .wire import OnDelta, Reader, StreamFailed

__all__ = ["Mark", "Opening", "Prompt", "image_tokens"]

IMAGE_BYTES = 4_000  # of text that costs about as much as a picture
_MESSAGE_FRAMING = 8  # tokens that a chat template adds beyond the bytes that we send


class Prompt:
    on_delta: OnDelta | None = None  # when it is set, `send` streams
    most: int | None = None  # an output cap of this call's own
    last_count: tuple[int, int] | None = None  # the provider's tokens, and the size that they were counted at
    role = "act"
    spare = False
    text = ""
    without: tuple[str, ...] = ()
    _reader: Reader | None = None

    def __init__(self, opening: Opening, messages: Iterable[Message] = ()) -> None:
        self.opening, self._model = opening, opening.model
        self._messages = list(opening.messages)
        self._ids: set[str] = set()
        _, self.digest, self.input_bound, self.size = opening.mark
        self.name, self.retries = self._model.name, self._model.retries
        self.rate, self.bucket = self._model.rate, self._model.bucket
        self.timeout = self._model.timeout or self._model.provider.timeout
        self.extend(messages)

    @classmethod
    def alone(cls, opening: Opening, text: str) -> "Prompt":
        """A request of one message, which is recorded with it."""
        prompt = cls(opening, [User(text)])
        prompt.text = text
        return prompt

    @property
    def terms(self) -> tuple[str, str]:
        return self.opening.recorded

    @property
    def window(self) -> int:
        return self._model.transport.window or 0

    @property
    def streamed(self) -> bool:
        return self.on_delta is not None

    def extend(self, messages: Iterable[Message]) -> None:
        """The results of one reply must come in one call."""
        text_mode = self.opening.text_mode
        batch = list(map(text_mode.lower, messages) if text_mode else messages)
        for encoded in self.opening.wire.encode(batch):
            self._messages.append(encoded)
            self.digest = zlib.crc32(encoded, self.digest)
            self.input_bound += len(encoded) + _MESSAGE_FRAMING  # no token is shorter than a byte
            self.size += len(encoded)
        for message in batch:
            if isinstance(message, Reply):
                self._ids.update(call.id for call in message.calls)
                continue
            for image in message.images:
                in_base64 = (len(image.data) + 2) // 3 * 4
                self.input_bound += image_tokens(image) * self._model.provider.image_scale - in_base64
                self.size += IMAGE_BYTES - in_base64

    def counted(self, digest: int, usage: Usage) -> None:
        """Takes the provider's own count in place of the bound, if it counted exactly this prompt."""
        if digest == self.digest and not usage.estimated:
            self.input_bound = usage.input_tokens + REQUEST_FRAMING
            self.last_count = usage.input_tokens, self.size

    @property
    def tokens(self) -> int:
        """An estimate, for the window. Money is reserved by `input_bound`."""
        tokens, size = self.last_count or (0, 0)
        return tokens + (self.size - size) * 2 // 7 if self.size >= size else tokens * self.size // size

    def mark(self) -> Mark:
        return Mark(len(self._messages), self.digest, self.input_bound, self.size)

    def rewind(self, mark: Mark) -> None:
        count, self.digest, self.input_bound, self.size = mark
        del self._messages[count:]

    @property
    def cap(self) -> int:
        model = self._model
        cap, window = model.max_tokens or model.provider.default_cap, model.known_window
        cap = min(cap, max(self.most, model.least_cap)) if self.most else cap
        if window is None:
            return cap if model.max_tokens else min(cap, 4_096)
        # Some servers refuse input plus cap above the window. The bound is loose, so it never takes the cap to nothing.
        return min(cap, max(window - self.input_bound, window // 16, model.least_cap))

    def price(self, input_tokens: int, start: float, end: float) -> Price | None:
        return self._model.price_of(input_tokens, start, end)

    @property
    def reported_input(self) -> int | None:
        """The input tokens that the last request's stream had reported when it stopped."""
        return self._reader.input_tokens if self._reader else None

    def body(self, closing: dict[str, bytes]) -> bytes:
        # Joined once: copying the history is the only part of a step that grows with it.
        items = [*self._messages]
        items[0] = self.opening.head + items[0]
        items[-1] = b"".join([items[-1], b"]", *closing.values(), b"}"])
        return b",".join(items)

    async def send(self, cap: int) -> tuple[Reply, Usage | None]:
        self._reader = None
        opening, model, on_delta = self.opening, self._model, self.on_delta
        screen = Screen(on_delta, opening.protocol) if on_delta and opening.protocol else None
        while True:
            fields = closing_fields(opening, cap, streamed=on_delta is not None)
            self.without = tuple(sorted(model.refused)) if model.refused else ()
            try:
                reply, usage = await self._exchange(self.body(fields), screen.feed if screen else on_delta)
                break
            except StreamFailed as failed:
                raise model.transport.broke_off(failed.body) from None
            except ProviderError as error:
                # A refusal is free, so the same reservation covers the next request.
                if not drop_refused(model, error, list(fields)):
                    raise
        if model.provider.truncates and usage and model.speaks == "chat":
            check_not_truncated(self.name, self._messages, usage)
        if opening.text_mode:
            reply = opening.text_mode.lift(reply)
        elif opening.tools:
            if model.provider.drops_tools and model.speaks == "chat":
                await check_tools_shown(opening, self._messages, reply, usage)
            reply = written_calls(reply, opening.tools)
        if screen:
            screen.close(reply, text_mode=opening.text_mode is not None)
        return with_ids(reply, len(self._messages), self._ids), usage

    async def _exchange(self, body: bytes, on_delta: OnDelta | None) -> tuple[Reply, Usage | None]:
        wire, transport = self.opening.wire, self._model.transport
        if on_delta is None:
            return wire.parse(await transport.post(body))
        reader = self._reader = wire.reader(on_delta)
        whole = await transport.post(body, reader.feed)
        if not whole:
            return reader.finish()
        reply, usage = wire.parse(whole)
        if reply.reasoning:
            on_delta("reasoning", reply.reasoning)
        if reply.text:
            on_delta("text", reply.text)
        return reply, usage


def image_tokens(image: Image) -> int:
    """Twice the finest usual grid, a token for 28 by 28 pixels, on top of the dearest flat rate for a picture."""
    return 2 * -(-image.width // 28) * -(-image.height // 28) + 2_500
