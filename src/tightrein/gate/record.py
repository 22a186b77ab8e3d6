"""What a run's entries add up to. A live run and a reader of the journal fold them the same way."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..journal.entries import (
    Asked,
    Compacted,
    Condensed,
    Decided,
    Dropped,
    Ended,
    Entry,
    Imported,
    Masked,
    ModelIntent,
    ModelResult,
    Noted,
    Opened,
    Picture,
    Recalled,
    Reopened,
    Restarted,
    Saved,
    Started,
    Told,
    ToolIntent,
    ToolResult,
    Waited,
    is_aside,
)
from ..journal.store import Row, Store, Tree
from ..messages import Image
from ..money import Money, Usage
from .budget import Budget
from .states import CHANGES as CHANGES, CallState as CallState, Request as Request, Writes

if TYPE_CHECKING:
    from .gate import Gate


class Record:
    """`spent`, `tokens` and `writes` take in the runs below it."""

    started: Started
    parent: "Record | None" = None
    notes: tuple[Noted, ...] = ()
    imported: Imported | None = None
    starved: "Gate | None" = None  # the run above whose budget has just stopped this one

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.opened: Opened | None = None
        self.ended: Ended | None = None
        self.requests: dict[str, list[Request]] = {}
        self.calls: dict[str, CallState] = {}
        self.under: dict[str, list[CallState]] = {}  # by the prefix of their keys
        self.children: dict[str, tuple[Row, Record]] = {}  # by step
        self.writes = Writes()
        self.dropped: set[str] = set()  # steps
        self.told: dict[str, Told] = {}
        self.masked: list[Masked] = []
        self.compacted: Compacted | None = None
        self.restarted: Restarted | None = None
        self.condensed = ""
        self.recalled: tuple[str, ...] | None = None
        self.saved: list[Saved] = []
        self.images: dict[Picture, Image | None] = {}  # None until it is loaded
        self.stops: set[str] = set()  # the turns after which the run was once stopped
        self.spent: dict[str, int] = {}  # units by currency, unsettled reservations included
        self.tokens = 0
        self.answered = 0
        self.had_defaults = False  # whether it was once opened with neither a cost nor a token limit
        self.last_reason = ""  # why it last ended, before any cancellation
        self.seconds = 0.0
        self.last_like: dict[str, CallState] = {}  # by identity, the last call that ran or was rejected
        self.last_begun = ""  # a step
        self._turn = ""
        self._clock, self._ticking = 0.0, False
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, ModelIntent):
            self.requests.setdefault(entry.step, []).append(Request(entry))
            self._charge(entry, 1)
        elif isinstance(entry, ModelResult):
            self._settle(entry)
        elif isinstance(entry, ToolIntent):
            state = self._state(entry.step)
            state.call, self.last_begun = entry.call, entry.step
            state.intents.append(entry)
            self._note_write(state)
        elif isinstance(entry, ToolResult):
            self._close(entry)
        elif isinstance(entry, Asked):
            state = self._state(entry.step)
            state.call, state.asked[entry.tries] = entry.call, entry
            self._note_write(state)
        elif isinstance(entry, Told):
            self.told[entry.step] = entry
        elif isinstance(entry, Masked):
            self.masked.append(entry)
        elif isinstance(entry, Saved):
            self.saved.append(entry)
        elif isinstance(entry, Opened):
            self.opened, self.ended, self._clock, self._ticking = entry, None, entry.at, True
            self.had_defaults |= entry.cost is None and entry.tokens is None
        elif isinstance(entry, Waited):
            self._clock = entry.at
        elif isinstance(entry, Ended):
            self._end(entry)
        elif isinstance(entry, Started):
            self.started = entry
            self.had_defaults |= entry.default_cost
            self.images |= dict.fromkeys(entry.images)
        elif isinstance(entry, Reopened):
            self._reopen(self._state(entry.step))
        elif isinstance(entry, Dropped):
            self.dropped.add(entry.step)
        elif isinstance(entry, Compacted):
            self.compacted = entry
        elif isinstance(entry, Restarted):
            self.restarted = entry
        elif isinstance(entry, Condensed):
            self.condensed = entry.text
        elif isinstance(entry, Recalled):
            self.recalled = entry.facts
        elif isinstance(entry, Noted):
            self.notes += (entry,)
            return
        elif isinstance(entry, Imported):
            self.imported = entry
            return
        else:
            decided = self._state(entry.step).decided
            # The first decision wins, but a late success shows that "it did not happen" was wrong.
            if entry.tries not in decided or decided[entry.tries].verdict == "retried":
                decided[entry.tries] = entry
            return  # not the owner's entry, so it says nothing of the run's clock
        if self._ticking:
            self.seconds += max(entry.at - self._clock, 0)
            self._clock = entry.at

    @property
    def budget(self) -> Budget | None:
        last = self.opened or self.started.budget
        return Budget(last.cost, last.tokens, last.steps, last.seconds) if last else None

    def seconds_by(self, ended: Ended | None) -> float:
        """The time on its clock, once it has ended this way."""
        timed = self._ticking and ended and ended.status != "cancelled"  # anyone may cancel, later
        return self.seconds + (max(ended.at - self._clock, 0) if timed and ended else 0)

    def adopt(self, row: Row, child: "Record") -> None:
        """Takes in a child, in place of any earlier reading of it."""
        _, earlier = self.children.get(child.started.step) or (None, None)
        self.children[child.started.step] = row, child
        if earlier is child:
            return
        for record, sign in ((earlier, -1), (child, 1)):
            if record:
                record.parent = self if record is child else None
                self._count(
                    sign * record.tokens, [(currency, sign * units) for currency, units in record.spent.items()]
                )
        for record in child.family():
            for state in record.calls.values():
                record._note_write(state)

    def family(self) -> Iterator["Record"]:
        """This record and all below it."""
        yield self
        for _, child in self.children.values():
            yield from child.family()

    def all_requests(self) -> Iterator[Request]:
        return (request for record in self.family() for requests in record.requests.values() for request in requests)

    def may_have_written(self, state: CallState) -> bool:
        """Whether the call, or one inside it, has had an effect or was put to a person as one."""
        if child := self.children.get(state.step):
            return any(map(child[1].may_have_written, child[1].under.get("", ())))
        return state.may_have_written or any(map(self.may_have_written, self.under.get(f"{state.step}/", ())))

    def leaves_open(self, state: CallState) -> bool:
        """Whether the call, or one inside it, is a write that waits for a person or whose outcome is not known."""
        if state.result or state.step in self.dropped:
            return False
        if child := self.children.get(state.step):
            return child[0].status != "cancelled" and any(map(child[1].leaves_open, child[1].under.get("", ())))
        asked = state.may_have_written and bool(state.asked or (state.call and state.call.effect == "write"))
        return asked or any(map(self.leaves_open, self.under.get(f"{state.step}/", ())))

    def answer(self, step: str) -> Request | None:
        """The attempt that brought this step's reply."""
        requests = self.requests.get(step)
        return requests[-1] if requests and requests[-1].result and requests[-1].result.reply else None

    def pictured(self, pictures: tuple[Picture, ...]) -> tuple[Image, ...]:
        return tuple(filter(None, map(self.images.get, pictures))) if pictures else ()

    def partial_answer(self) -> str:
        """The last reply, if it is an answer that the output cap cut short."""
        request = self.answer(self._turn)
        reply = request.result.reply if request and request.result else None
        return reply.text.strip() if reply and reply.cut and not reply.calls and not reply.flaw else ""

    def _state(self, step: str) -> CallState:
        if (state := self.calls.get(step)) is None:
            state = self.calls[step] = CallState(step)
            self.under.setdefault(step[: step.rfind("/") + 1], []).append(state)
        return state

    def _note_write(self, state: CallState) -> None:
        if state.call and state.call.effect in CHANGES:
            record: Record | None = self
            while record:
                record.writes.note((self.started.nonce, state.step), state.call, state)
                record = record.parent

    def _reopen(self, state: CallState) -> None:
        if (tries := len(state.intents)) and state.result and state.result.outcome == "error":  # nothing happened
            state.decided[tries] = Decided(state.step, tries, "retried")
        state.result = None

    def _end(self, entry: Ended) -> None:
        self.seconds, self.ended, self._ticking = self.seconds_by(entry), entry, False
        self.last_reason = self.last_reason if entry.status == "cancelled" else entry.reason
        if entry.status == "stopped":
            self.stops.add(self._turn)

    def _count(self, tokens: int, spent: Iterable[tuple[str, int]]) -> None:
        record: Record | None = self
        while record:
            record.tokens += tokens
            for currency, units in spent:
                record.spent[currency] = record.spent.get(currency, 0) + units
            record = record.parent

    def _charge(self, charge: ModelIntent | ModelResult, sign: int) -> None:
        cost = charge.cost
        self._count(sign * charge.usage.total_tokens, () if cost is None else [(cost.currency, sign * cost.units)])

    def _settle(self, result: ModelResult) -> None:
        requests = self.requests.get(result.step)
        if not requests or requests[-1].result:
            return  # its intent was refused because the run had just been cancelled
        requests[-1].result = result
        self._charge(requests[-1].intent, -1)
        self._charge(result, 1)
        if result.reply:
            self.answered += bool(result.usage.requests) and not is_aside(result.step)
            self._turn = result.step if result.step.isdigit() else self._turn

    def _close(self, result: ToolResult) -> None:
        state = self._state(result.step)
        state.result, state.call = result, result.cached or result.refused or state.call
        for picture in result.images:
            self.images.setdefault(picture)
        if state.call and not result.repeat_of and result.outcome in ("ok", "failed", "rejected"):
            self.last_like[state.call.identity] = state
        self._note_write(state)


def fold(store: Store, tree: Tree) -> Record:
    """The record of the tree's first run, with the others below it."""
    records: dict[int | None, Record] = {}
    for row, bodies in tree:
        records[row.key] = record = Record(store.decode_run(bodies))
        if row.parent in records:
            records[row.parent].adopt(row, record)
    return records[tree[0][0].key]


def total(requests: Iterable[Request]) -> tuple[Usage, Money | None]:
    """The usage and cost of some requests. The cost is None if one that was billed has no price."""
    charges = [request.charge for request in requests if request.charge.usage.requests]
    costs = [charge.cost for charge in charges if charge.cost is not None]
    usage = sum((charge.usage for charge in charges), Usage())
    return usage, sum(costs[1:], costs[0] if costs else Money()) if len(costs) == len(charges) else None
