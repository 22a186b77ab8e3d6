"""The journal's format: one JSON object for each thing that happened, holding only what was new.

A model call's `step` is its turn ("3"), with a letter for a wrap-up ("3w") or an aside ("3s1" for a summary, "m" for
memory). A tool call's is its turn and position ("3.1"). A workflow's step has its name, a hash of its arguments and a
number ("refund-9f2c1a-1"), after the key of any step that it is inside and a slash.
"""

import time
from typing import Any, Literal, TypeAlias

import msgspec

from ..errors import JournalError
from ..messages import Reply
from ..money import Money, Usage

Status: TypeAlias = Literal["queued", "running", "waiting", "done", "stopped", "handed_off", "failed", "cancelled"]
Effect: TypeAlias = Literal["read", "idempotent", "write", "plain", "child", "question", "timer", "node"]
Ending: TypeAlias = Literal["done", "handed_off"]
# After "error" nothing has happened. After "failed" the tool has run, and may have had its effect.
Outcome: TypeAlias = Literal["ok", "error", "failed", "rejected", "cancelled"]
# "refused" comes only from a tool that raised ToolError after its timeout.
Verdict: TypeAlias = Literal["approved", "rejected", "resolved", "retried", "refused", "answered"]
RULE = "rule"  # stands as the model of a reply that a rule gave


class _Entry(msgspec.Struct, tag_field="kind", kw_only=True, omit_defaults=True, frozen=True, gc=False):
    at: float = msgspec.field(default_factory=lambda: round(time.time(), 3))


class Allowance(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    cost: Money | None = None
    tokens: int | None = None
    steps: int | None = None
    seconds: float | None = None


class Picture(msgspec.Struct, frozen=True, gc=False):
    """Names a row of the images table."""

    digest: str
    media_type: str
    width: int
    height: int


class Started(_Entry, tag="started", frozen=True):
    input: str
    nonce: str  # makes idempotency keys unique across journals
    deps: bool = False
    target: str = ""  # where the command line found the agent
    budget: Allowance | None = None  # the caller's, which must hold even if the run dies before it is opened
    images: tuple[Picture, ...] = ()
    step: str = ""  # in its parent
    default_cost: bool = False  # it holds beside the caller's limit on tokens


class Opened(_Entry, tag="opened", frozen=True):
    """An owner took the run up, with this budget. The run's clock starts again."""

    cost: Money | None = None
    tokens: int | None = None
    steps: int | None = None
    seconds: float | None = None
    turn: int = 0  # its place in its session, which a resume can change


class Waited(_Entry, tag="waited", frozen=True):
    """The time since the entry before does not count against the budget."""

    cause: str


class ModelIntent(_Entry, tag="model_intent", frozen=True):
    """A request is about to be sent. Its reservation stands as its charge until a `ModelResult` settles it."""

    step: str
    model: str
    usage: Usage
    cost: Money | None = None
    limit: str = ""  # the budget field that lowered the output cap
    opening: str = ""  # names a row of the openings table
    role: str = "act"
    streamed: bool = False
    text: str = ""  # the one message of an aside or a wrap-up, unless the step's last attempt had the same
    window: int = 0  # where only loading the model tells it


class ModelResult(_Entry, tag="model_result", frozen=True):
    step: str
    usage: Usage
    cost: Money | None = None
    reply: Reply | None = None
    error: str = ""
    digest: int = 0  # of the prompt that `usage` counts
    without: tuple[str, ...] = ()  # optional fields that were left out, since the server refuses them
    cause: str = ""  # of a provider's error: "outage" if it may pass, or else its reason


class Invocation(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A tool and its validated arguments. Calls with equal values share an `identity`."""

    tool: str
    arguments: dict[str, Any]
    identity: str
    effect: Effect
    schema: int  # a checksum
    after: int = 0  # a checksum of its place in the body


class ToolIntent(_Entry, tag="tool_intent", frozen=True):
    step: str
    call: Invocation
    key_of: str = ""  # an earlier step whose idempotency key this call reuses


class ToolResult(_Entry, tag="tool_result", frozen=True):
    step: str
    text: str
    outcome: Outcome = "ok"
    repeat_of: str = ""  # the step that answered for this one
    ends: Ending | None = None
    images: tuple[Picture, ...] = ()
    kept: str = ""  # the fields of `text` that the tool's keep= names, where that is less than all of it
    cached: Invocation | None = None  # the call, if the cache answered it, so that it has no intent
    refused: Invocation | None = None  # likewise a workflow's step that its tool's require= refused


class Asked(_Entry, tag="asked", frozen=True):
    """A person must decide: an approval before the first try, an unknown outcome after any other."""

    step: str
    tries: int
    call: Invocation
    note: str = ""


class Decided(_Entry, tag="decided", frozen=True):
    step: str
    tries: int
    verdict: Verdict
    by: str | None = None
    text: str = ""


class Reopened(_Entry, tag="reopened", frozen=True):
    """This step's failure ended its workflow, so a resume takes the step up again."""

    step: str


class Dropped(_Entry, tag="dropped", frozen=True):
    """The body cancelled its wait for this step, so on a resume the result is held back while it may do so again.

    `each` marks with it the item at which it gave up, which is no step.
    """

    step: str


class Told(_Entry, tag="told", frozen=True):
    """What the model is told after a turn besides its results, and the bytes that each result is cut to."""

    step: str
    note: str = ""
    excerpt: int = 0
    escalated: str = ""  # why the next model takes over; it is not shown a reply that made no calls


class Masked(_Entry, tag="masked", frozen=True):
    """From this step on, these texts are sent in place of old ones.

    Each is keyed by its handle: "3.1" for a result, "3.1a" for its call's arguments, "3.0" for the words beside it.
    """

    step: str
    stubs: dict[str, str]


class TaskState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is pinned in place of the part of a conversation that is no longer sent."""

    goal: str = ""
    preferences: tuple[str, ...] = ()
    done: tuple[tuple[Effect, str], ...] = ()
    unlisted: int = 0  # calls that `done` has no room for
    plan: str = ""
    to_do: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()
    summary: str = ""
    unread: tuple[str, ...] = ()  # the user's messages that no summarising call has read


class Compacted(_Entry, tag="compacted", frozen=True):
    """From this step on, `state` is sent in place of all turns before `turn`, and of run `run` up to step `upto`."""

    step: str
    turn: int
    run: str  # a nonce
    upto: int
    state: TaskState
    handles: bool = False  # whether a tool's result is among what is left out


class Restarted(_Entry, tag="restarted", frozen=True):
    """The run drifted at this step. Its steps so far are no longer sent, and `note` follows its input."""

    step: str
    note: str


class Condensed(_Entry, tag="condensed", frozen=True):
    """The input is too big for the window, so this is sent in its place."""

    text: str


class Recalled(_Entry, tag="recalled", frozen=True):
    """Facts from long-term memory, sent with the input."""

    facts: tuple[str, ...]


class Saved(_Entry, tag="saved", frozen=True):
    """A choice that was made to cut the bill, and what it saved. `cost` is negative if it cost more."""

    step: str
    measure: str
    reason: str
    tokens: int = 0
    cost: Money | None = None


class Noted(_Entry, tag="noted", frozen=True):
    """A person's remark on the run. Anyone may add one at any time, and the run never acts on it."""

    text: str
    verdict: Literal["good", "bad"] | None = None
    by: str | None = None


class Imported(_Entry, tag="imported", frozen=True):
    """The run is a copy from another journal, where it may go on. So nobody may own it here."""

    session: str | None = None  # its name there
    masked: bool = False


class Ended(_Entry, tag="ended", frozen=True):
    status: Status
    reason: str = ""
    text: str = ""
    output: str = ""  # a typed answer, as JSON


Entry: TypeAlias = (
    (Started | Opened | Waited | Ended | Noted | Imported)
    | (ModelIntent | ModelResult | ToolIntent | ToolResult | Asked | Decided | Reopened | Dropped)
    | (Told | Masked | Compacted | Restarted | Condensed | Recalled | Saved)
)

_ENCODER = msgspec.json.Encoder(enc_hook=str)
_DECODER: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry, dec_hook=lambda _, text: Money(text))


def is_aside(step: str) -> bool:
    """Whether a model call keeps house, and so is neither a turn nor a wrap-up."""
    return not step.removesuffix("w").isdigit()


def encode(entry: Entry) -> str:
    return _ENCODER.encode(entry).decode()


def decode(body: str, journal: str) -> Entry:
    try:
        return _DECODER.decode(body)
    except (msgspec.DecodeError, TypeError) as error:
        raise JournalError(
            f"The journal {journal} holds an entry that cannot be read ({error}). Restore it from a backup."
        ) from None
