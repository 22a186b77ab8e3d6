"""What a digest remembers. An item moves from waiting to chosen, and is then owed to each channel until it is sent.

Each move writes the new place before it clears the old one, so a crash loses nothing and any method may be repeated.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace

from tightrein import Register

DAY = 86_400
SENT, REFUSED = "sent", "refused"  # a delivery's other state is "run ID": that run has it, and the outcome is not known
_COMPARED_DAYS = 14  # for which a sent item keeps its near copies out


@dataclass(frozen=True)
class Story:
    key: str
    feed: str  # a hash of its address
    source: str
    title: str
    link: str
    text: str
    date: float
    since: float  # when it began to wait, or was chosen
    kept: bool = False  # by the model
    brief: str = ""
    to: list[str] = field(default_factory=list)


class Ledger:
    def __init__(self, name: str, outlets: list[str]) -> None:
        self._outlets = outlets
        self.seen, self.feeds, self.waiting, self.chosen, self._deliveries = (
            Register(f"{name}/{part}") for part in ("seen", "feeds", "waiting", "chosen", "deliveries")
        )

    def admit(self, stories: Iterable[Story]) -> None:
        self.waiting.claim({each.key: asdict(each) for each in stories})

    def choose(self, stories: list[Story], kept: list[str], refused: list[str]) -> None:
        """Keeps the model's verdicts, so that none is paid for twice, and owes these stories to every channel."""
        self.waiting.drop(refused)
        self.waiting.put({key: value | {"kept": True} for key, value in self.waiting.get(kept).items()})
        still = self.waiting.get(each.key for each in stories)  # a run that is resumed late finds them gone
        now, to = time.time(), self._outlets
        self.chosen.claim({each.key: asdict(replace(each, since=now, to=to)) for each in stories if each.key in still})
        self.waiting.drop(still)

    def owed(self, outlet: str) -> tuple[list[Story], Counter[str]]:
        """What may be sent there, oldest first, and how many items each run holds."""
        due = [each for each in load(self.chosen) if outlet in each.to]
        found = self._deliveries.get(f"{each.key} {outlet}" for each in due)
        held = Counter(state.removeprefix("run ") for state in found.values() if state not in (SENT, REFUSED))
        free = [each for each in due if found.get(f"{each.key} {outlet}", REFUSED) == REFUSED]
        return sorted(free, key=lambda each: (each.since, -each.date)), held

    def take(self, outlet: str, stories: list[Story], run: str) -> list[Story]:
        """Those of the stories that this run, and so no other, may send there."""
        wanted = {f"{key} {outlet}": f"run {run}" for key in self.chosen.get(each.key for each in stories)}
        self._deliveries.claim(dict.fromkeys(wanted, REFUSED))
        now = self._deliveries.put(wanted, expecting=REFUSED)
        return [each for each in stories if now.get(f"{each.key} {outlet}") == f"run {run}"]

    def settle(self, run: str, state: str, outlet: str = "", keys: Collection[str] = ()) -> int:
        """Ends a run's hold on these items, or on all that it has. Returns how many it had."""
        found = self._deliveries.get([f"{key} {outlet}" for key in keys] or None)
        held = {key: state for key, holder in found.items() if holder == f"run {run}"}
        return len(self._deliveries.put(held, expecting=f"run {run}"))

    def prune(self) -> None:
        """Forgets what every channel has had for long enough. Nothing that is owed or held is forgotten."""
        states, before, live, done = self._deliveries.get(), time.time() - _COMPARED_DAYS * DAY, set(), []
        for each in load(self.chosen):
            sent = all(states.get(f"{each.key} {name}") == SENT for name in each.to if name in self._outlets)
            if sent and each.since < before:
                done.append(each.key)
            else:
                live.add(each.key)
        self.waiting.drop([*live, *done])
        self.chosen.drop(done)
        self._deliveries.drop(key for key in states if key.partition(" ")[0] not in live)


def load(register: Register) -> list[Story]:
    return [Story(**value) for value in register.get().values()]
