"""Matching the steps that a rerun body takes with those that it recorded."""

from collections import Counter, deque
from collections.abc import Iterator

from ..journal.entries import Invocation
from .record import CallState, Record


class Replay:
    """The recorded steps under one prefix that the body has not come to yet."""

    def __init__(self, record: Record, prefix: str) -> None:
        self._record, self._prefix = record, prefix
        self.unclaimed: dict[str, dict[int, deque[CallState]]] = {}  # by identity, then by place
        self.writes: Counter[str] = Counter()  # how many of them may have written, by name
        self._wrote: set[CallState] = set()
        self._numbers: Counter[str] = Counter()
        for state in record.under.get(prefix, ()):
            if call := state.call:
                self.unclaimed.setdefault(call.identity, {}).setdefault(call.after, deque()).append(state)
                if record.may_have_written(state):
                    self._wrote.add(state)
                    self.writes[call.tool] += 1

    def claim(self, call: Invocation, *, anywhere: bool = False) -> CallState | None:
        """The identical call that was made from the same place."""
        if not (places := self.unclaimed.get(call.identity)):
            return None
        at = next(iter(places)) if anywhere and call.after not in places else call.after
        if at not in places:
            return None
        state = places[at].popleft()
        if not places[at]:
            del places[at]
        if not places:
            del self.unclaimed[call.identity]
        self.writes[call.tool] -= state in self._wrote
        return state

    def new_key(self, call: Invocation) -> str:
        base = f"{self._prefix}{call.tool.replace('/', '_')[:64]}-{call.identity[:6]}"
        while True:
            self._numbers[base] += 1
            if (key := f"{base}-{self._numbers[base]}") not in self._record.calls:
                return key

    def unclaimed_writes(self) -> Iterator[CallState]:
        states = (state for places in self.unclaimed.values() for states in places.values() for state in states)
        return (state for state in states if state in self._wrote)
