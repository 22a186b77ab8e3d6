"""Notices a run that is going round in circles."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_WARN, _STOP = 3, 5
_REPEATING = (
    "You are repeating yourself: the same calls keep giving the same results. Do not make them again. "
    "Make a new plan, or answer with what you have."
)
_FAILING = "{} has failed in {} replies, with no success between. Take another way, or hand off and say why."
_REPLY = "Your reply"


class Seen(NamedTuple):
    """One call. `what` stands for its arguments and result, and is None if the tool may repeat."""

    tool: str
    what: Hashable
    failed: bool


class Alarm(NamedTuple):
    note: str
    stop: bool


class Loops:
    def __init__(self) -> None:
        self._calls: deque[Hashable] = deque(maxlen=2 * _STOP)
        self._reply: Hashable = None
        self._same_replies = 0
        self._failures: Counter[str] = Counter()

    def see(self, calls: Sequence[Seen]) -> Alarm | None:
        """Takes the calls of one reply."""
        del self._failures[_REPLY]
        return self._count(calls)

    def see_unusable(self) -> Alarm | None:
        """Takes a reply that is neither calls nor an answer."""
        return self._count([Seen(_REPLY, None, failed=True)])

    def _count(self, calls: Sequence[Seen]) -> Alarm | None:
        watched = tuple(dict.fromkeys((call.tool, call.what) for call in calls if call.what is not None))
        alarm = self._repeats(watched) if watched else None
        succeeded = {call.tool for call in calls if not call.failed}
        for tool in succeeded:
            del self._failures[tool]
        for tool in dict.fromkeys(call.tool for call in calls if call.tool not in succeeded):
            self._failures[tool] += 1
            count = self._failures[tool]
            if count >= _WARN and not (alarm and alarm.stop):
                alarm = Alarm(_FAILING.format(tool, count), count >= _STOP)
        return alarm

    def _repeats(self, reply: tuple[Hashable, ...]) -> Alarm | None:
        self._calls.extend(reply)
        self._same_replies = self._same_replies + 1 if reply == self._reply else 1
        self._reply = reply
        same = max(self._times(1), self._same_replies)
        alternating = self._times(2) if same == 1 or len(reply) > 1 else 0
        if same >= _WARN or alternating >= 2:
            return Alarm(_REPEATING, max(same, alternating) >= _STOP)
        return None

    def _times(self, period: int) -> int:
        """How many times in a row the last `period` calls have been made."""
        calls, matched = self._calls, 0
        while matched + period < len(calls) and calls[-1 - matched] == calls[-1 - matched - period]:
            matched += 1
        return matched // period + 1
