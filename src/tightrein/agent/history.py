"""A run's entries as the messages that a model is sent."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ..gate.record import CallState, Record
from ..gate.run import Run
from ..journal.entries import RULE, ModelResult, Told, ToolResult
from ..journal.store import Row
from ..messages import Message, Reply, Result, User
from ..models.prompt import IMAGE_BYTES

EXCERPT_BYTES = 16_000


@dataclass(slots=True)
class Block:
    """An input (step 0), or a reply with its results and note. It is sent or left out whole."""

    turn: "Turn"
    step: int
    messages: list[Message]
    counted: ModelResult | None = None  # the provider's count of the prompt before it
    has_handle: bool = False
    summarised: bool = False  # an input that a summary has taken in, which stays for the sake of its later steps

    @property
    def size(self) -> int:
        return sum(map(size, self.messages))

    def handle(self, position: int) -> str:
        return f"{self.turn.prefix}{self.step}.{position}"


class Turn:
    """One run's part of a conversation."""

    def __init__(self, row: Row, record: Record) -> None:
        self.number, self.record = row.turn, record
        self.prefix = handle_prefix(record.started.nonce) if row.session else ""

    def input(self) -> Block:
        record = self.record
        parts = [record.condensed or record.started.input]
        if record.recalled:
            parts.insert(0, "\n- ".join(["[Remembered from earlier conversations]", *record.recalled]))
        if record.restarted:
            parts.append(record.restarted.note)
        return Block(self, 0, [User("\n\n".join(parts), record.pictured(record.started.images))])

    def step(self, step: str, told: Told | None, status: str = "") -> Block | None:
        """A reply and what follows it, unless it is not sent. `status` closes the calls that have no result."""
        record, request = self.record, self.record.answer(step)
        if not (request and request.result and (reply := request.result.reply)):
            return None
        if (record.restarted and int(step) <= int(record.restarted.step)) or (
            told and told.escalated and not reply.calls
        ):
            return None
        block = Block(self, int(step), [reply], request.result)
        for position, call in enumerate(reply.calls, 1):
            state = record.calls.get(f"{step}.{position}")
            if state and (result := state.result):
                text = self._shown(result, told.excerpt if told else 0)
                block.has_handle |= text is not result.text
                block.messages.append(Result(call, _framed(result, text), record.pictured(result.images)))
            else:
                block.messages.append(Result(call, _unanswered(state, status)))
        if request.intent.model == RULE and reply.calls:  # the model has no such tool
            block.messages = [User(f"({next(lines(block.messages[1:]))})")]
        if told and told.note:
            block.messages.append(User(told.note))
        return block

    def blocks(self, status: str = "") -> list[Block]:
        told = self.record.told
        steps = (self.step(step, told.get(step), status) for step in self.record.requests if step.isdigit())
        return [self.input(), *filter(None, steps)]

    def _shown(self, result: ToolResult, limit: int) -> str:
        if not (limit or result.kept):
            return result.text
        handle = f"handle {self.prefix}{result.step}"
        text = f"{result.kept}\n[Other fields: {handle}]" if result.kept else result.text
        return excerpt(text, limit, f"The whole has the {handle}.") if limit else text


def handle_prefix(nonce: str) -> str:
    """Tells a session's turns apart, by something that does not change when they are put in another order."""
    return f"{nonce[:6]}/"


def ended_turn(run: Run[object]) -> list[Block]:
    """An earlier turn of a session, ending with the text that the user was given."""
    turn = Turn(run._row, run._record)
    blocks = turn.blocks(f"{run.status} ({run.reason})" if run.reason != run.status else run.status)
    # Whatever the provider or the budget would not take must not be sent again with every later turn.
    reason = run._record.last_reason
    if reason in ("filter", "overflow", "cost", "tokens", "cap") and len(blocks) == 1:
        return []
    messages = blocks[-1].messages
    for position, item in enumerate(messages):
        if isinstance(item, Result) and reason in ("filter", "overflow"):
            messages[position] = Result(item.call, "This call was answered, but the provider refused its result.")
        elif isinstance(item, Result | User) and item.images and reason == "provider":
            messages[position] = replace(item, text=f"{item.text}\n(The images could not be sent.)", images=())
    last = messages[-1]
    if run.status in ("done", "stopped", "handed_off"):
        if isinstance(last, Reply):
            as_written = last.text.strip() == run.text or (run._ended and run._ended.output)
            messages[-1] = last if as_written else Reply(run.text, reasoning=last.reasoning, origin=last.origin)
        else:
            blocks.append(Block(turn, blocks[-1].step + 1, [Reply(run.text)]))
    return blocks


def size(message: Message) -> int:
    """About the bytes that a message adds to a request."""
    if isinstance(message, Reply):
        return len(message.text.encode()) + sum(len(call.arguments.encode()) for call in message.calls) + 16
    return len(message.text.encode()) + len(message.images) * IMAGE_BYTES + 16


def lines(messages: Iterable[Message]) -> Iterator[str]:
    """Messages as a transcript. With no calls in it, every server takes it and any part can be cut."""
    for message in messages:
        if isinstance(message, User):
            yield f"User: {message.text}"
        elif isinstance(message, Result):
            yield f"You called {message.call.name}({message.call.arguments}) and got: {message.text}"
        elif message.text:
            yield f"You: {message.text}"


def excerpt(text: str, limit: int, whole: str = "") -> str:
    """The start and the end of a text that is over `limit` bytes, and a line that says so."""
    if len(text) * 4 <= limit or len(data := text.encode()) <= limit:
        return text
    notice = f"\n[... Cut: this is an excerpt of {len(data):,} bytes. {whole} ...]\n"
    room = max(limit - len(notice), 8)
    return data[: room * 3 // 4].decode(errors="ignore") + notice + data[-room // 4 :].decode(errors="ignore")


def shortened(texts: list[str], limit: int) -> list[str]:
    """Cuts the long texts first, so that each stays in view for as long as it can."""
    sizes, room = sorted(len(text.encode()) + 1 for text in texts), limit
    for position, each in enumerate(sizes):
        if each > (share := room // (len(sizes) - position)):
            return [excerpt(text, max(share, 200)) for text in texts]
        room -= each
    return texts


def _framed(result: ToolResult, text: str) -> str:
    if result.outcome in ("error", "failed"):
        text = f"Error: {text}"
    elif len(text) < 100 and text.strip() in ("", "[]", "{}"):
        text = f"{text.strip()} (The call succeeded, and its result is empty.)".lstrip()
    if result.repeat_of:
        return f"Not run again: you already made this exact call, and the tool is not repeat=True. It gave: {text}"
    return text


def _unanswered(state: CallState | None, status: str) -> str:
    if state and state.intents and state.intents[-1].call.effect != "read":
        return f"Outcome unknown: the run was {status} after this call began. Do not assume that it did not happen."
    return f"No result: this call was cancelled, because the run was {status}."
