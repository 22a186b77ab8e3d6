"""Any model request, rebuilt from the journal alone and checked against the digest that was recorded with its result.

`requests(run)` gives a `Sent` for each attempt of a run's own steps, and `request(run, step)` one step's last attempt.
`.body` is the wire's JSON, byte for byte. `.terms` (instructions, tools, output schema) and `.messages` are the same
request in no provider's format, and `.prompt(model)` puts it to another model.

A run that leaves its journal needs with it: its entries and its children's; the rows of `openings` that their
`ModelIntent.opening` name; the rows of `images` that they name; and, in a session, the same for the earlier turns,
with `turn` unchanged (`Opened.turn` and `Compacted.turn` refer to it). Both tables' rows are shared between runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from ..agent.conversation import Conversation
from ..agent.history import Turn
from ..agent.sessions import in_view
from ..errors import ConfigError, JournalError
from ..gate.record import Record, Request
from ..gate.run import Run
from ..journal.database import Connection
from ..journal.entries import RULE, Ended, Entry, ModelIntent, Opened
from ..journal.store import Row
from ..messages import Image, Message, User
from ..models.model import Model
from ..models.opening import Opening, Terms
from ..models.optional import closing_fields
from ..models.prompt import Prompt
from ..models.providers import COMPATIBLE, LOCAL, PROVIDERS


@dataclass(frozen=True)
class Sent:
    """One attempt at a model call. `attempt` has its intent and its result."""

    attempt: Request
    terms: Terms
    batches: tuple[tuple[Message, ...], ...]  # a wire encodes a reply and its results together

    @property
    def messages(self) -> list[Message]:
        return [message for batch in self.batches for message in batch]

    @property
    def body(self) -> bytes:
        prompt, intent = self.prompt(), self.attempt.intent
        return prompt.body(closing_fields(prompt.opening, intent.usage.output_tokens, streamed=intent.streamed))

    @property
    def exact(self) -> bool | None:
        """None if there is no digest to check against: the request is in flight, was not sent, or its owner died."""
        result = self.attempt.result
        return self.prompt().digest == result.digest if result and result.digest else None

    def prompt(self, model: Model | None = None) -> Prompt:
        """The request as `model` would be sent it. By default that is a stand-in for the one that was."""
        terms, language_of = self.terms, "中" * self.terms.chinese
        prompt = Prompt(Opening(model or self._model(), terms.instructions, terms.tools, language_of, terms.output))
        for batch in self.batches:
            prompt.extend(batch)
        return prompt

    def _model(self) -> Model:
        terms, provider = self.terms, PROVIDERS.get(self.terms.provider, COMPATIBLE)
        model = Model(
            terms.model,
            base_url=None if provider is LOCAL else "http://recorded.invalid",
            api=terms.api,
            tool_mode="text" if terms.text_mode else None,
            temperature=terms.temperature,
        )
        vars(model)["provider"] = provider.for_model(model.id)  # its address may have chosen it, and is not recorded
        model.refused.update(self.attempt.result.without if self.attempt.result else ())
        if not provider.for_model(model.id).temperature:
            model.refused.add("temperature")  # or the reader would be warned of it
        return model


def request(run: Run[Any], step: str) -> Sent:
    """The step's last attempt, which is the one that was answered if any was."""
    attempts = run._record.requests.get(step)
    if not attempts:
        steps = ", ".join(run._record.requests) or "none"
        raise ConfigError(f"Run {run.id!r} has no model call at step {step!r}. Its model calls: {steps}.")
    if attempts[-1].intent.model == RULE:
        raise ConfigError(f"A rule answered step {step} of run {run.id!r}, so no request was sent.")
    return list(requests(run, step))[-1]


def requests(run: Run[Any], step: str | None = None) -> Iterator[Sent]:
    """In the order that they were made. A child's are its own, and a rule's reply had no request."""
    store, source = run._store, _Source(run)
    entries = store.decode_run(store.database.read(lambda db: store.bodies(db, run._row.key)))
    attempts = {key: iter(each) for key, each in Record(entries).requests.items()}
    record, turn = Record(()), 0
    texts: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, Opened):
            turn = entry.turn
        elif isinstance(entry, ModelIntent) and entry.model != RULE and step in (None, entry.step):
            attempt, terms = next(attempts[entry.step]), source.terms(entry.opening)
            if entry.step.isdigit():
                yield source.step(attempt, terms, Turn(run._row._replace(turn=turn), record))
            else:
                texts[entry.step] = entry.text or texts.get(entry.step, "")
                yield Sent(attempt, terms, ((User(texts[entry.step]),),))
        record.add(entry)


class _Source:
    """What a run's requests draw on besides its own entries."""

    def __init__(self, run: Run[Any]) -> None:
        self._store, self._row = run._store, run._row
        self._others: list[tuple[Row, list[Entry]]] | None = None

    def terms(self, digest: str) -> Terms:
        sql = "SELECT body FROM openings WHERE digest = ?"
        found = self._store.database.read(lambda db: db.execute(sql, (digest,)).fetchall())
        try:
            return msgspec.json.decode(found[0][0] if found else "", type=Terms)
        except msgspec.DecodeError:
            lost = f"The journal {self._store.path} has lost the instructions and tools of run {self._row.id!r}."
            raise JournalError(f"{lost} Restore it from a backup.") from None

    def step(self, attempt: Request, terms: Terms, turn: Turn) -> Sent:
        past = self._past(turn.number, attempt.intent.at) if self._row.session else []
        for record in (turn.record, *(run._record for run in past)):
            self._load_images(record)
        # Whether the agent had guards is not recorded, so the digest decides.
        views = [in_view(past, guarded=guarded) for guarded in (False, True)]
        first = self._sent(attempt, terms, turn, views[0])
        if views[0] == views[1] or first.exact is not False:
            return first
        return self._sent(attempt, terms, turn, views[1])

    def _sent(self, attempt: Request, terms: Terms, turn: Turn, past: list[Run[Any]]) -> Sent:
        conversation = Conversation(turn, past, lambda *_: NotImplemented)
        for step in turn.record.requests:
            if step.isdigit() and int(step) < int(attempt.intent.step):
                conversation.add(step)
        return Sent(attempt, terms, tuple(tuple(block.messages) for block in conversation.blocks))

    def _past(self, before: int, at: float) -> list[Run[Any]]:
        """The earlier turns as they stood then. One that was resumed since has gone to the back of the session."""
        if self._others is None:
            self._others = self._store.database.read(self._read_others)
        turns: list[Run[Any]] = []
        for row, entries in self._others:
            record, number = Record(()), next((e.turn for e in entries if isinstance(e, Opened)), row.turn)
            if number >= before:
                continue
            for entry in entries:
                if isinstance(entry, Opened):
                    if entry.turn >= before:
                        break
                    number = entry.turn
                elif isinstance(entry, Ended) and entry.status == "cancelled" and entry.at > at:
                    break
                record.add(entry)
            status = record.ended.status if record.ended else row.status
            turns.append(Run(self._store, row._replace(turn=number, status=status, owner=None), record))
        return sorted(turns, key=lambda run: run._row.turn)

    def _read_others(self, db: Connection) -> list[tuple[Row, list[Entry]]]:
        store, rows = self._store, self._store.turns_before(db, self._row._replace(turn=2**31 - 1))
        found = ((row, store.bodies(db, row.key)) for row in rows if row.key != self._row.key)
        return [(row, store.decode_run(bodies)) for row, bodies in found if bodies]

    def _load_images(self, record: Record) -> None:
        for picture in [picture for picture, image in record.images.items() if image is None]:
            if data := self._store.database.read(partial(self._store.image, picture=picture)):
                record.images[picture] = Image(data, picture.media_type, picture.width, picture.height)
