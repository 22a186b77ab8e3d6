"""One pass over the new mail. A mail counts as seen only once a rule has dropped it, or it has a run of its own."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from tightrein import (
    Call,
    HandOff,
    NoOutput,
    Register,
    RunFailed,
    Workflow,
    each,
    start,
    step,
    tool,
    workflow,
)
from tightrein.kit import Language, progress

from . import rules
from .config import Config, naming_the_extra
from .desk import Job, desk
from .drafts import Drafter
from .labels import label
from .mail import Mail, read
from .orders import Order, Orders
from .sources import Folder, Mailbox, digest

Outcome = Literal["drafted", "person", "dropped", "known", "left"]

_PAGE, _AT_ONCE, _LISTED = 50, 4, 20


@dataclass
class Item:
    place: str
    dropped: str = ""  # the rule
    mail: Mail = field(default_factory=Mail)
    doubt: str = ""
    orders: list[Order] = field(default_factory=list)


@dataclass
class Page:
    items: list[Item]
    statuses: list[str]


@dataclass
class Report:
    drafted: int
    person: int
    dropped: int
    known: int
    left: int
    text: str


def make(config: Config) -> list[Workflow[Any, Any]]:
    drafter, inbox_mail, taken = Drafter(config), desk(config), Register("inbox mail")
    source: Folder | Mailbox
    if imap := config.imap:
        user = imap.user or config.address
        source = Mailbox(imap, user, Register(f"inbox {digest(config.address, imap.host, user, imap.mailbox)}"))
    else:
        assert config.folder
        source = Folder(config.folder, Register(f"inbox {digest(config.address, str(config.folder))}"))

    @functools.lru_cache(maxsize=1)
    def orders_for(run_id: str) -> Orders:
        with naming_the_extra():
            return Orders(config.orders)

    # These three note things in the register, but are reads: they are safe to repeat, and a dry run needs them.
    @tool(effect="read", timeout=600)
    def list_mail(files: str) -> list[str]:
        """Where the mail is that no run has seen to."""
        return source.new(files)

    @tool(effect="read", timeout=1800)
    def read_mail(places: list[str], call: Call) -> Page:
        """Reads these mails, applies the rules, and looks up each sender's orders."""
        items, orders = [], orders_for(call.run_id)
        for place, raw in source.fetch(places):
            if isinstance(raw, OSError):
                items.append(Item(place, mail=Mail(digest(place), problem=str(raw.strerror))))
                continue
            mail, headers = read(raw)
            if rule := rules.dropped(mail, headers, config):
                items.append(Item(place, rule, Mail(senders=mail.senders[:1], subject=mail.subject)))
            elif mail.problem or (doubt := rules.doubt(mail, headers)):
                items.append(Item(place, mail=mail, doubt="" if mail.problem else doubt))
            else:
                own = orders.of(mail.senders[0], f"{mail.subject}\n{mail.text}\n{mail.attached}")
                items.append(Item(place, mail=mail, doubt="foreign" * (own is None), orders=own or []))
        return Page(items, sorted(orders.statuses)[:100])

    @tool(effect="read")
    def take_mail(id: str) -> Literal["mine", "known", "busy"]:
        """Takes a mail for this run, unless another has it."""
        return "mine" if taken.hold(id) else "known" if taken.get([id]).get(id) == "done" else "busy"

    @tool(effect="idempotent")
    def mark_seen(ids: list[str], places: list[str]) -> None:
        """Notes that these mails need no other run."""
        taken.put(dict.fromkeys(ids, "done"))
        source.seen.put(dict.fromkeys(map(digest, places), 1))

    async def prepare(item: Item, statuses: list[str], language: Language) -> Job:
        job = Job(item.mail, source.show(item.place), language)
        try:
            if item.mail.problem or item.doubt:
                raise HandOff(item.doubt or f"unreadable {item.mail.problem}")
            job.draft = f"{await drafter.draft(item.mail, item.orders, statuses)}\n\n{config.name}".strip()
        except HandOff as handed:
            name, _, detail = str(handed).partition(" ")
            job.why = ": ".join(filter(None, [label(name, language), detail]))
        return job

    @workflow(budget=config.budget)
    async def inbox(files: str = "*") -> Report:
        """Sorts the new mail, and puts each draft and each hand-off before a person."""
        counts, begun, lines, errors = Counter[Outcome](), set[str](), list[str](), list[Exception]()
        language = config.language_of(config.notes, config.name)

        async def handle(statuses: list[str], item: Item) -> tuple[Outcome, str]:
            """What became of it, and what to list."""
            if (hold := await step(take_mail, id := run_id(item))) != "mine":
                return "known", hold
            job = await prepare(item, statuses, language)
            new = await start(inbox_mail, job, id=id)
            await step(mark_seen, [id], [])
            return ("known", "") if not new else ("drafted" if job.draft else "person", _entry(job, id))

        places = await step(list_mail, files)
        with progress("inbox", len(places)) as advance:
            for at in range(0, len(places), _PAGE):
                page, fresh, seen = await step(read_mail, places[at : at + _PAGE]), [], []
                for item in page.items:
                    if item.dropped or item.mail.key in begun:  # a copy's fate is that of the first
                        counts["dropped" if item.dropped else "known"] += 1
                        seen.append(item.place)
                    else:
                        begun.add(item.mail.key)
                        fresh.append(item)
                results = await each(functools.partial(handle, page.statuses), fresh, limit=_AT_ONCE)
                errors += (failed := [result for result in results if isinstance(result, Exception)])
                for item, result in zip(fresh, results, strict=True):
                    if not isinstance(result, Exception):
                        counts[result[0]] += 1
                        seen += [item.place] * (result[1] != "busy")
                        lines += [result[1]] * (result[0] != "known" and len(lines) < _LISTED)
                if any(isinstance(error, NoOutput) for error in failed):  # the budget is spent
                    break
                await step(mark_seen, [], seen)
                if len(failed) > _PAGE // 2:  # an outage
                    break
                for _ in page.items:
                    advance()
        left = len(places) - counts.total()
        totals = {name: counts[name] for name in ("drafted", "person", "dropped", "known")} | {"left": left}
        more = counts["drafted"] + counts["person"] - len(lines)
        lines += [label("more", language).format(more)] * bool(more)
        lines.append(label("summary", language).format(**totals))
        fault = next((error for error in errors if not isinstance(error, NoOutput)), None)
        if errors:
            lines[-1] += f" {label('left', language)} {fault or label('spent', language)}"
        if fault:
            raise RunFailed("\n\n".join(lines))
        return Report(**totals, text="\n\n".join(lines))

    def run_id(item: Item) -> str:
        return f"mail-{digest(config.address.lower(), item.mail.key)}"

    return [inbox, inbox_mail]


def _entry(job: Job, id: str) -> str:
    # Quoted, so that no line of a draft can pass for one of ours.
    text = "\n".join(f"  | {line}".rstrip() for line in (job.draft or job.why).splitlines())
    return f"{job.heading}\n{text}\n  {id}"
