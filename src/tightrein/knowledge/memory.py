"""`Memory`: what an agent keeps about a user from one run to the next, and which of it bears on a request."""

import math
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import ConfigError
from ..journal import facts
from ..journal.database import Connection
from ..journal.facts import Fact, Kind
from ..journal.store import Location, open_store
from ..jsontext import to_text
from ..masking import mask
from ..models.model import Model
from ..models.routing import Route, routed
from .terms import terms

_TOPIC_BYTES, _TEXT_BYTES = 80, 400
# `mask` knows "password: x". People also say it in a sentence.
_SPOKEN = re.compile(
    r"(?i)((?:\b(?:password|passphrase|passcode|pin|(?:api|access|secret)[ _-]?(?:key|token)) (?:\w+ ){0,4}?is:? "
    r"|(?:密码|密钥|口令)[是为][:：]? ?))[^\s，。；]+"
)


@dataclass(frozen=True, init=False)
class Memory:
    """Long-term memory of each scope's preferences and conclusions: `Agent(..., memory=Memory())`.

    The facts are in the journal, so give `facts`, `add` and `forget` the agent's `journal=` if it has one.

    Args:
        recall: The most facts that are sent with one input.
        model: Picks out the facts after a run. By default the agent's summarising model.
        single_user: Runs with no scope share one memory. Otherwise they have none, since they may be anyone's.
    """

    recall: int
    model: Model | Route | None
    single_user: bool

    def __init__(self, *, recall: int = 5, model: Model | Route | str | None = None, single_user: bool = False) -> None:
        if type(recall) is not int or recall < 0:
            raise ConfigError(f"Memory(recall={recall!r}) must be a whole number, zero or more.")
        if not isinstance(single_user, bool):
            raise ConfigError(f"Memory(single_user={single_user!r}) must be True or False.")
        model = None if model is None else routed(model)
        vars(self).update(recall=recall, model=model, single_user=single_user)

    def facts(self, *, scope: str | None = None, journal: Location = None) -> list[Fact]:
        """A scope's facts, newest first."""
        key, database = self._key(scope), open_store(journal).database
        return database.read(lambda db: facts.held(db, key)) if database.exists() else []

    def add(
        self, topic: str, text: str, *, kind: Kind = "conclusion", scope: str | None = None, journal: Location = None
    ) -> None:
        """Stores a fact in place of any on that topic. A "preference" is recalled whatever the request is about."""
        key, fact = self._key(scope), checked(Fact(topic, kind, text, _now()))

        def write(db: Connection) -> None:
            facts.lock(db, key)
            older = on_topic(facts.held(db, key), fact.topic)
            facts.keep(db, key, replace(fact, topic=older.topic, at=max(fact.at, older.at)) if older else fact)

        open_store(journal).database.write(write)

    def forget(self, topic: str, *, scope: str | None = None, journal: Location = None) -> bool:
        """Removes the fact on a topic, and says whether there was one. The runs in which it was said are kept."""
        return bool(_forget(self._key(scope), to_text(topic), journal))

    def forget_all(self, *, scope: str | None = None, journal: Location = None) -> int:
        """Removes all of a scope's facts, and says how many there were."""
        return _forget(self._key(scope), None, journal)

    def _key(self, scope: str | None) -> str:
        if scope is None and not self.single_user:
            raise ConfigError("Say whose memory is meant with scope=, or use Memory(single_user=True).")
        if scope is not None and not (isinstance(scope, str) and 0 < len(scope) <= 512 and scope.isprintable()):
            raise ConfigError(f"scope={scope!r:.80} must be a string of 1 to 512 printable characters.")
        return scope or ""


def _forget(scope: str, topic: str | None, journal: Location) -> int:
    def write(db: Connection) -> int:
        facts.lock(db, scope)
        gone = facts.held(db, scope)
        if topic is not None:
            if not (found := on_topic(gone, topic)):
                return 0
            gone = [found]
        for fact in gone:
            facts.drop(db, scope, fact.topic, fact.at)
        facts.mark_forgetting(db, scope, _now())
        return len(gone)

    database = open_store(journal).database
    return database.write(write) if database.exists() else 0


def _now() -> float:
    return round(time.time(), 3)  # as a run's start is, with which it is compared


def masked(text: str) -> str:
    return _SPOKEN.sub(r"\1***", mask(text))


def checked(fact: Fact) -> Fact:
    """The fact as it is stored: one line, with no credential. A long one is refused, since a cut could reverse it."""
    topic, text = (" ".join(masked(to_text(part)).replace("\0", " ").split()) for part in (fact.topic, fact.text))
    topic = _plain(topic)
    if mask(probe := f"{topic}: x") != probe and "***" not in text:  # the topic names a credential, so this is one
        text = "***"
    if fact.kind not in facts.MOST:
        raise ConfigError(f'A fact\'s kind is "preference" or "conclusion", not {fact.kind!r:.80}.')
    for name, value, most in (("topic", topic, _TOPIC_BYTES), ("text", text, _TEXT_BYTES)):
        if not 0 < (size := len(value.encode())) <= most:
            raise ConfigError(f"A fact's {name} must take 1 to {most} bytes, and this one takes {size}.")
    return replace(fact, topic=topic, text=text)


def on_topic(held: Sequence[Fact], topic: str) -> Fact | None:
    """The fact whose topic has these words, in any case and order."""
    words = _words(topic)
    return next((fact for fact in held if _words(fact.topic) == words), None)


def _plain(topic: str) -> str:
    return re.sub(r"[\s_:-]+", " ", unicodedata.normalize("NFKC", topic).lower()).strip()


def _words(topic: str) -> list[str]:
    # Not `terms`, which would take "plan a" for "plan". Numbers keep their order: 3 4 is not 4 3.
    words = re.sub(r"\b(?:of|the|for|user(?:'s)?) |^用户的?", "", _plain(topic)).split()
    return sorted(words, key=lambda word: "" if word.isdigit() else word)


def related(held: Sequence[Fact], text: str) -> list[Fact]:
    """The facts that share words with the text, best first. A word that few facts have counts for more."""
    wanted = set(terms(text))
    shared = [wanted.intersection(terms(str(fact))) for fact in held]
    counts = Counter(term for each in shared for term in each)
    scores = [math.fsum(math.log(1 + len(held) / counts[term]) for term in each) for each in shared]
    floor = max(scores, default=0) / 4
    return [fact for score, fact in sorted(zip(scores, held, strict=True), key=lambda pair: -pair[0]) if score > floor]


def relevant(held: Sequence[Fact], text: str, most: int) -> list[Fact]:
    """The newest preferences have half of the places, and any that related facts leave."""
    preferences, half = [fact for fact in held if fact.kind == "preference"], (most + 1) // 2
    return list(dict.fromkeys([*preferences[:half], *related(held, text), *preferences[half:]]))[:most]
