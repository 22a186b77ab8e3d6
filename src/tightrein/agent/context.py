"""`Context`, and the policy that keeps a run's requests cheap and inside the window."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import ConfigError, ContextOverflow
from ..gate.gate import Gate
from ..gate.model_attempt import fit
from ..journal.entries import Compacted, Masked, Saved, Told
from ..messages import Result
from ..models.model import Model
from ..models.prompt import Prompt
from ..models.routing import Route, routed
from ..money import Money, Price
from .asides import prepare
from .conversation import Conversation
from .history import EXCERPT_BYTES, Block, size
from .long_input import condensed
from .masks import Masks
from .remembering import recall_again
from .steering import Steering
from .summaries import step_summary, summarised, unsummarised
from .task_state import with_record_of

_SMALLEST_EXCERPT = 512
_UNKNOWN_WINDOW = 32_000
_NO_LIMIT = 10**12
_MOST_OVERFLOWS = 8  # in one step; each takes a quarter or more off the request

log = logging.getLogger("tightrein")


@dataclass(frozen=True, kw_only=True)
class Context:
    """How an agent's history is kept small. The default needs no settings.

    Args:
        keep: How many of the newest steps are never masked.
        limit: Summarise above this many tokens, if that comes before two thirds of the window.
        every: Summarise each time that this many steps have gathered besides those, whatever their size.
        each_step: Replace each long result with a short summary once the model has read it.
        model: The model or route that writes summaries. By default the agent's own, or its `summarise` tier.
        off: Send the history untouched. A result is cut only where the budget could not pay for it.
    """

    keep: int = 3
    limit: int | None = None
    every: int | None = None
    each_step: bool = False
    model: Model | Route | str | None = None
    off: bool = False

    def __post_init__(self) -> None:
        for name in ("keep", "limit", "every"):
            value = getattr(self, name)
            if (value is not None or name == "keep") and not (type(value) is int and value > 0):
                raise ConfigError(f"Context({name}={value!r}) must be a whole number above zero.")
        if self.off and (self.limit or self.every or self.each_step):
            raise ConfigError("Context(off=True) makes no summaries, so it takes no limit, every or each_step.")
        if self.model is not None:
            object.__setattr__(self, "model", routed(self.model))


class Policy:
    """A `Context` at work in one run. Each change is an entry, so it is made once."""

    def __init__(self, gate: Gate, context: Context, conversation: Conversation, summariser: Steering) -> None:
        self._gate, self._context, self._conversation, self._summariser = gate, context, conversation, summariser
        self._masks = Masks(conversation, context.keep)
        self._windows: dict[int, int] = {}  # by model, what its overflows have shown
        self._taken: dict[int, int] = {}  # by model, the most tokens that it has answered
        self._refused: dict[str, list[int]] = {}  # by step, the digests of the prompts that overflowed
        self._no_summaries = False  # a summarising call failed, so none is tried until one is needed
        self._spared_tokens = 0
        self._spared: Money | None = Money()

    def excerpt_bytes(self, model: Model, results: int) -> int:
        """What each of a reply's results is cut to."""
        if self._context.off:
            return _NO_LIMIT
        free = self._window(model) - self._fixed(self._conversation.prompt(model))
        return min(EXCERPT_BYTES, max(free // 2 // max(results, 1), _SMALLEST_EXCERPT))

    def restart(self) -> None:
        self._conversation.rebuild()
        self._masks.reset()

    async def prompt(self, step: str, model: Model) -> Prompt | str:
        """The request for this step, or the budget field that ran out while an input was being read in parts."""
        context, conversation = self._context, self._conversation
        if context.off:
            return conversation.prompt(model)
        window, refused = self._window(model), self._refused.get(step)
        # An estimate can be a third too high, and an input that fits must not be cut on its word.
        too_long = (fixed := self._fixed(prompt := conversation.prompt(model))) > window * 3 // 2 and not refused
        if too_long and (spent := await self._condense(model)):
            return spent
        if context.each_step:
            await self._summarise_last_read(step)
        if too_long or context.each_step:
            fixed = self._fixed(prompt := conversation.prompt(model))
        limit = min(window * 2 // 3, context.limit or _NO_LIMIT)
        # Where the instructions or the input pass the limit, the history still needs some room to grow in.
        room = max(limit - fixed, min(limit // 3, (window - fixed) * 2 // 3), 0)
        crowded = prompt.tokens > fixed + room
        prompt = self._mask(step, prompt, anyway=crowded)
        if (crowded and prompt.tokens > fixed + room * 3 // 4) or refused:
            needed = bool(refused) or prompt.tokens > window
            await self._compact(step, self._to_keep(model, room, needed=needed), room, needed=needed)
        elif context.every and sum(bool(block.step) for block in conversation.blocks) >= context.every + context.keep:
            await self._compact(step, context.keep, room, needed=False)
        else:
            return prompt
        if conversation.prompt(model).tokens > (most := fixed + room if refused else window):
            self._shrink(model, lambda prompt: prompt.tokens <= most, or_least=True)
        if refused and conversation.prompt(model).digest in refused and (spent := await self._condense(model)):
            return spent
        return conversation.prompt(model)

    def overflowed(self, step: str, model: Model, prompt: Prompt) -> bool:
        """Notes that the provider refused this prompt as too long, and says whether to try a shorter one."""
        refused = self._refused.setdefault(step, [])
        taken = 0 if refused else min(self._taken.get(id(model), 0), prompt.tokens)
        self._windows[id(model)] = min(self._window(model), max(prompt.tokens * 3 // 4, taken))
        refused.append(prompt.digest)
        if len(refused) == 1:
            log.warning('About %d tokens were too many for "%s". Set Model(..., window=).', prompt.tokens, model.name)
        return not self._context.off and len(refused) <= _MOST_OVERFLOWS

    def afford(self, model: Model) -> bool:
        """Cuts the newest results until the budget can pay for them, if it then can."""
        return self._shrink(model, lambda prompt: bool(fit(self._gate, prompt, hold_back=True)[0].cap))

    def _shrink(self, model: Model, fits: Callable[[Prompt], bool], *, or_least: bool = False) -> bool:
        conversation, last = self._conversation, self._conversation.blocks[-1]
        sizes = [len(message.text.encode()) for message in last.messages if isinstance(message, Result)]
        if last.turn is not conversation.turn or (limit := max(sizes, default=0)) <= _SMALLEST_EXCERPT:
            return False
        before = self._gate.record.told.get(str(last.step)) or Told(str(last.step))
        had_handles, limit = conversation.has_handles, min(limit, before.excerpt or limit)
        while limit > _SMALLEST_EXCERPT:
            limit = max(limit * 2 // 3, _SMALLEST_EXCERPT)
            conversation.retell(told := replace(before, excerpt=limit, at=round(time.time(), 3)))
            if fits(conversation.prompt(model)) or (or_least and limit == _SMALLEST_EXCERPT):
                self._gate.append(told)
                return True
        # The run stops whatever is cut, so its wrap-up, and a resume with more budget, get more.
        conversation.retell(before)
        conversation.has_handles = had_handles
        return False

    def sent(self, prompt: Prompt) -> None:
        """Takes note of a request that was answered, and of what the masks kept out of it."""
        model = id(prompt.opening.model)
        self._taken[model] = max(self._taken.get(model, 0), prompt.tokens)
        if self._conversation.hidden:
            counted, among = prompt.last_count or (prompt.tokens, prompt.size)
            tokens = self._conversation.hidden * counted // among
            self._spared_tokens += tokens
            self._spare(prompt, tokens, 0)

    def close(self) -> None:
        if self._spared_tokens:
            reason = "old results and arguments were sent as stubs"
            self._gate.append(Saved("", "masks", reason, self._spared_tokens, self._spared))

    def _window(self, model: Model) -> int:
        return self._windows.get(id(model)) or model.known_window or _NO_LIMIT

    def _fixed(self, prompt: Prompt) -> int:
        """The tokens that no summary takes away: the instructions, the tools, this input and the pinned block."""
        return (prompt.opening.mark.size + self._conversation.fixed) * prompt.tokens // prompt.size

    async def _readable(self) -> int:
        """The bytes of text that an aside can be given: a third of the window in any common script."""
        await prepare(self._gate, model := self._summariser.writer)
        return self._windows.get(id(model)) or model.known_window or _UNKNOWN_WINDOW

    def _price(self, prompt: Prompt) -> Price | None:
        return prompt.price(prompt.tokens, now := time.time(), now)

    def _spare(self, prompt: Prompt, warm: int, cold: int) -> None:
        """Counts `warm` cached tokens as saved, and `cold` ones that had to be cached anew as spent."""
        if (price := self._price(prompt)) is None or self._spared is None:
            self._spared = None
        else:
            units = (warm * price.cached.units - cold * price.cache_write.units) // 10**6
            self._spared += Money.of(units, price.input.currency)

    def _mask(self, step: str, prompt: Prompt, *, anyway: bool) -> Prompt:
        gate, model = self._gate, prompt.opening.model
        if not self._masks.may_be_due(anyway=anyway):
            return prompt
        bound, head = prompt.input_bound, prompt.opening.mark.input_bound
        left = gate.limits.steps - gate.record.answered
        if not (batch := self._masks.due(step, self._price(prompt), left, anyway=anyway)):
            return prompt
        gate.append(batch)
        prompt = self._conversation.prompt(model)
        # Taking text out adds no tokens, so the provider's count still bounds all but the stubs and the new tool.
        added = sum(len(stub.encode()) for stub in batch.stubs.values()) * 2
        prompt.input_bound = min(prompt.input_bound, bound + added + prompt.opening.mark.input_bound - head)
        chilled = max(self._masks.chilled, 0) * prompt.tokens // prompt.size
        self._spare(prompt, chilled, chilled)
        return prompt

    async def _summarise_last_read(self, step: str) -> None:
        gate, conversation, blocks = self._gate, self._conversation, self._conversation.blocks
        # At the start of a turn, the last results that were read come before an answer and an input.
        index = len(blocks) - (2 if blocks[-1].step else 3)
        if index < conversation.masked_until:
            return
        block = blocks[index]
        long = [block.handle(n) for n, each in enumerate(block.messages) if type(each) is Result and size(each) > 800]
        if long and (summary := await step_summary(gate, f"{step}e", self._summariser, block, await self._readable())):
            stubs = {handle: f"[hidden, handle {handle}]" for handle in long}
            stubs[long[0]] += f" {summary}"
            gate.append(batch := Masked(step, stubs))
            conversation.mask(batch, index, index + 1)

    def _to_keep(self, model: Model, room: int, *, needed: bool) -> int:
        """How many of the newest blocks fill a third of `room` tokens. All, if too few would go to be worth a call."""
        blocks, prompt = self._conversation.blocks, self._conversation.prompt(model)
        sizes = self._conversation.sizes(model)
        inputs = {block.turn: each for block, each in zip(blocks, sizes, strict=True) if not block.step}
        third, keep, kept = room * prompt.size // max(prompt.tokens, 1) // 3, 0, 0
        total = sum(sizes) - inputs.pop(self._conversation.turn)
        for block, each in zip(reversed(blocks), reversed(sizes), strict=True):
            # An earlier input stays with any step of its turn, so it is counted with the first.
            more = each * bool(block.step) + inputs.pop(block.turn, 0)
            if keep and kept + more > third:
                break
            keep, kept = keep + 1, kept + more
        return keep if needed or total - kept >= third else len(blocks)

    async def _compact(self, step: str, keep: int, tokens: int, *, needed: bool) -> None:
        """Summarises all but the newest `keep` blocks, for a history that has `tokens` to grow in."""
        gate, conversation = self._gate, self._conversation
        if self._no_summaries and not needed:
            return
        most, room = await self._readable() * 4 // 3, min(max(tokens // 4, 300), 4_000)
        while part := self._oldest(keep, most):
            last, state = part[-1], with_record_of(conversation.state, part, room)
            try:
                read = await summarised(gate, step, self._summariser, state, part, room, most)
            except ContextOverflow:
                if (most := min(most, sum(block.size for block in part)) // 2) >= _SMALLEST_EXCERPT:
                    continue
                read = None
            if read is None and not needed:
                self._no_summaries = True
                return
            # A turn's input stays in view for as long as any of its steps does.
            turn = conversation.blocks[len(part)].turn
            state = read or unsummarised(state, part, room)
            handles = conversation.has_handles or any(isinstance(m, Result) for block in part for m in block.messages)
            upto = last.step if last.turn is turn else 0
            if lost := {fact for block in part if block.turn is not turn for fact in block.turn.record.recalled or ()}:
                await recall_again(gate, lost)
            gate.append(Compacted(step, turn.number or 0, turn.record.started.nonce, upto, state, handles))
            self.restart()
            log.info("Run %r: %d earlier messages and steps are now a summary.", gate.row.id, len(part))

    def _oldest(self, keep: int, room: int) -> list[Block]:
        """The first blocks that one call can read, if leaving them out takes any away."""
        old = self._conversation.blocks[:-keep]
        count, most = 0, room // 4  # of an input that stays in view, an excerpt will do
        for count, block in enumerate(old, 1):
            stays = not block.step and (block.summarised or block.turn is self._conversation.turn)
            if (room := room - (min(block.size, most) if stays else block.size)) < 0 and count > 2:
                count -= 1
                break
        if count and not old[count - 1].step and self._conversation.blocks[count].step:
            count -= 1  # an input that would stay anyway
        return old[:count]

    async def _condense(self, model: Model) -> str:
        """Reads the input in parts, if that would make room. Returns any budget field that ran out."""
        record, prompt = self._gate.record, self._conversation.prompt(model)
        room = min(max(self._window(model) - prompt.opening.mark.size * 2 // 7, 1_200), 200_000)
        if len((record.condensed or record.started.input).encode()) < max(prompt.size // 8, room * 3 // 2):
            return ""
        entry = await condensed(self._gate, self._summariser, min(await self._readable(), 400_000), room)
        if isinstance(entry, str):
            return entry
        self._gate.append(entry)
        self.restart()
        return ""
