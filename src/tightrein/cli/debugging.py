"""The commands that explain a run, annotate it, and take it elsewhere."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from ..agent.runnable import scope_key
from ..errors import ConfigError
from ..gate.run import read_run
from ..journal.entries import Noted
from ..journal.store import open_store
from ..jsontext import to_text
from . import hints, live, render
from .files import writing
from .options import Db, Id, Json, Scope

Good = Annotated[bool, typer.Option("--good", help="The verdict that the run went well.")]
Bad = Annotated[bool, typer.Option("--bad", help="The verdict that it did not.")]


def why(id: Id, scope: Scope = None, json: Json = False, db: Db = None) -> None:
    """Name what went wrong in a run, the steps that show it, and the setting to change."""
    from ..insight.why import why

    run = read_run(open_store(db), scope_key(scope), id)
    findings = why(run)
    if json:
        print(to_text({"id": run.id, "status": run.status, "reason": run.reason, "findings": findings}))
        return
    render.out.print(render.summary(run), soft_wrap=True)
    for each in findings:
        where = f" at step{'s' * (len(each.steps) > 1)} {', '.join(each.steps)}" if each.steps else ""
        title = f"\n{'Cause' if each.ended else 'Also'}: {each.kind}{where}{f' of {each.run}' * (each.run != run.id)}"
        setting = f"{each.setting} is {each.value}. " if each.value else ""
        lines = "".join(f"\n  {' '.join(line.split())}" for line in (each.what, setting + each.advice) if line)
        render.out.print(Text.assemble((render.safe(title), "bold"), render.safe(lines)), soft_wrap=True)
    if not findings:
        waits = f" {run.text}" if run.status == "waiting" else ""
        render.out.print(Text(render.safe(f"The journal shows nothing wrong.{waits}")), soft_wrap=True)


def note(
    id: Id,
    text: Annotated[str, typer.Argument(help="The remark.")] = "",
    good: Good = False,
    bad: Bad = False,
    by: Annotated[str | None, typer.Option(help="Who says so. By default, the user who is logged in.")] = None,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Attach a remark or a verdict to a run."""
    from ..insight.notes import add

    if good and bad:
        raise ConfigError("Give --good or --bad, and not both.")
    noted = Noted(to_text(text), "good" if good else "bad" if bad else None, to_text(by) if by else live.user())
    add(open_store(db), scope_key(scope), id, noted)
    render.say(f"Noted on run {id}.")


def notes(
    text: Annotated[str, typer.Argument(help="Only notes that hold each of these words.")] = "",
    good: Good = False,
    bad: Bad = False,
    scope: Annotated[str | None, typer.Option(help="Only this scope's notes.")] = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Search the notes on runs, newest first."""
    from ..insight.notes import search

    store, verdicts = open_store(db), ["good"] * good + ["bad"] * bad
    found = [each for each in search(store, text, scope) if not verdicts or each[1].verdict in verdicts]
    if json:
        print(to_text([{"id": row.id, "scope": row.scope or None} | render.note_json(each) for row, each in found]))
        return
    for row, each in found:
        run = render.safe(f"{row.id}{f' (scope {row.scope})' * bool(row.scope)}  ")
        render.out.print(Text.assemble((run, "bold"), render.note_line(each)), soft_wrap=True)
    if not found:
        render.say(f"No such notes are in {store.path}.")


def export(
    id: Id,
    file: Annotated[Path | None, typer.Argument(help="A new file. Without it, standard output.")] = None,
    mask: Annotated[bool, typer.Option("--mask", help="Mask personal data, and leave images out.")] = False,
    hide: Annotated[list[str] | None, typer.Option(help="Mask this word too. Can be repeated.")] = None,
    hide_pattern: Annotated[list[str] | None, typer.Option(help="Likewise for a regular expression.")] = None,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Write a run as one file, with its children, images, notes and earlier turns."""
    from ..insight import personal, transfer

    masker = personal.Masker(hide or (), hide_pattern or ()) if mask or hide or hide_pattern else None
    data = transfer.export(read_run(open_store(db), scope_key(scope), id), masker)
    if file is None:
        sys.stdout.buffer.write(data)
    else:
        with writing(file, "xb") as out:
            out.write(data)
    if masker:
        counts = ", ".join(f"{count} {kind}" for kind, count in masker.counts.items()) or "nothing"
        render.say(f"Masked {counts}. Images are left out. People's names, addresses and other numbers are not found:")
        render.say("read the file before you share it, and name them with --hide or --hide-pattern.")


def import_(
    file: Annotated[Path, typer.Argument(help="What `export` wrote.")],
    scope: Annotated[str | None, typer.Option(help="Put it in this scope, and not in its own.")] = None,
    db: Db = None,
) -> None:
    """Add an exported run to the journal. It can be read and replayed, and never continued."""
    from ..insight import transfer

    store = open_store(db)
    run = transfer.restore(store, transfer.read(file), None if scope is None else scope_key(scope))
    render.say(f"Imported run {run.id}. To see it:\n  {hints.command('show', store, run.scope, run.id)}")


def trace(
    id: Id,
    content: Annotated[bool, typer.Option("--content", help="With inputs, replies, arguments and results.")] = False,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Send a recorded run to OTEL_EXPORTER_OTLP_ENDPOINT as OpenTelemetry spans."""
    from ..insight import otel, spans, telemetry

    run = hints.root_of(read_run(open_store(db), scope_key(scope), id))
    news = telemetry.Follower(run._store, run._row, []).news(one_owner=False)
    found = [each for each in news if isinstance(each, spans.Span)]
    count = otel.deliver(found, content)
    render.say(f"Sent {count} spans" + (f" of trace {found[0].trace:032x}." if found else "."))
