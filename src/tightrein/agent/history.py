"""A run's entries as the messages that a model is sent."""

from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from ..gate.record import CallState, Record
from ..gate.run import Run
from ..journal.entries import ModelResult, Told, ToolResult
from ..messages import Message, Reply, Result, User

EXCERPT_BYTES = 16_000


def after_reply(record: Record, step: str, reply: Reply, told: Told | None, status: str = "") -> Iterator[Message]:
    """What follows a reply: a result for each call, then any note. `status` closes the calls that have no result."""
    for position, call in enumerate(reply.calls, 1):
        state = record.calls.get(f"{step}.{position}")
        if state and state.result:
            text = _result_text(state.result, (told and told.excerpt) or EXCERPT_BYTES)
            yield Result(call, text, record.pictured(state.result.images))
        else:
            yield Result(call, _unanswered(state, status))
    if told and told.note:
        yield User(told.note)


def task(record: Record) -> User:
    return User(record.started.input, record.pictured(record.started.images))


def so_far(record: Record, status: str = "") -> Iterator[Message | ModelResult]:
    """The conversation of one run. Each reply comes after the entry that counted the prompt before it."""
    yield task(record)
    for step, requests in record.requests.items():
        result = requests[-1].result
        if result and result.reply and step.isdigit():
            yield result
            yield result.reply
            yield from after_reply(record, step, result.reply, record.told.get(step), status)


def ended_turn(run: Run[object]) -> Iterator[Message | ModelResult]:
    """An earlier turn of a session, ending with the text that the user was given."""
    items = list(so_far(run._record, f"{run.status} ({run.reason})" if run.reason != run.status else run.status))
    # Whatever the provider or the budget would not take must not be sent again with every later turn.
    reason = run._record.last_reason
    if reason in ("filter", "overflow", "cost", "tokens") and len(items) == 1:
        return iter(())
    for position, item in takewhile(lambda pair: not isinstance(pair[1], Reply), reversed([*enumerate(items)])):
        if isinstance(item, Result) and reason in ("filter", "overflow"):
            items[position] = Result(item.call, "This call was answered, but the provider refused its result.")
        elif isinstance(item, Result | User) and item.images and reason == "provider":
            items[position] = replace(item, text=f"{item.text}\n(The images could not be sent.)", images=())
    last = items[-1]
    if run.status in ("done", "stopped", "handed_off"):
        if isinstance(last, Reply):
            as_written = last.text.strip() == run.text or (run._ended and run._ended.output)
            items[-1] = last if as_written else Reply(run.text, reasoning=last.reasoning, origin=last.origin)
        else:
            items.append(Reply(run.text))
    return iter(items)


def excerpt(text: str, limit: int, whole: str) -> str:
    """The start and the end of a text that is over `limit` bytes, and a line that says so."""
    if len(text) * 4 <= limit or len(data := text.encode()) <= limit:
        return text
    notice = f"\n[... Cut: this is an excerpt of {len(data):,} bytes. {whole} ...]\n"
    room = max(limit - len(notice), 8)
    return data[: room * 3 // 4].decode(errors="ignore") + notice + data[-room // 4 :].decode(errors="ignore")


def _result_text(result: ToolResult, limit: int) -> str:
    text = excerpt(result.text, limit, f"The whole result is stored as step {result.step}.")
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
