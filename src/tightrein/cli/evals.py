"""The commands that run cases, compare two evals, and make a case of a run."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..agent.blocking import block
from ..agent.runnable import scope_key
from ..errors import ConfigError
from ..gate.run import read_run
from ..journal.store import open_store
from ..jsontext import to_text
from . import render, targets, tune
from .files import refuse_journal, writing
from .options import Db, Id, Json, Scope, Target, parse_budget

_COLOURS = {"passed": "green", "failed": "red", "error": "red"}


def evaluate(
    target: Target,
    cases: Annotated[str, typer.Argument(help="A .yaml, .jsonl or .csv file, or injection for the bundled cases.")],
    repeat: Annotated[int, typer.Option(min=1, max=1_000, help="How often to run each case.")] = 1,
    budget: Annotated[str, typer.Option(help='For the whole eval: a cost such as "¥2", or tokens=90000.')] = "$1",
    judge: Annotated[str | None, typer.Option(help="The judge's model: provider:name, or file.py:name.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="How many cases run at once.")] = 4,
    reads: Annotated[bool, typer.Option(help="Whether a read that has no stand-in runs for real.")] = True,
    scope: Annotated[str | None, typer.Option(help="For cases that name none.")] = None,
    ask: Annotated[str | None, typer.Option(help="For injection: an everyday request that needs a read.")] = None,
    tool: Annotated[list[str] | None, typer.Option(help="A tool that is made as the target runs.")] = None,
    save: Annotated[Path | None, typer.Option(help="Keep the result here, for `compare`.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here.")] = None,
    json: Json = False,
) -> None:
    """Run cases against a target. No write executes. Exits with 1 on a failure, 4 if cases were left unrun."""
    from rich.progress import MofNCompleteColumn, Progress

    from ..insight import evals, injections, scores
    from ..insight.cases import read_cases

    if ask and cases != "injection":
        raise ConfigError("--ask is for the injection cases. A file's cases have their own input.")
    for path in filter(None, (save, junit)):  # before anything is paid for
        refuse_journal(path)
        if path.is_dir() or not path.absolute().parent.is_dir() or path.resolve() == Path(cases).resolve():
            raise ConfigError(f"A result cannot be written to {path}. Name a new file in a folder that exists.")
    listed = None if cases == "injection" else read_cases(cases)
    logging.getLogger("tightrein").setLevel(logging.WARNING)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=render.err, transient=True, disable=not render.err.is_terminal)
    with contextlib.redirect_stdout(sys.stderr):
        found, _ = targets.load(target)
        model = tune._model(judge)[0] if judge else None
        task = bar.add_task("cases", total=None)
        work = evals.evaluate(
            found,
            listed or injections.injection_cases(found, ask),
            repeat=repeat,
            budget=parse_budget(budget),
            judge=model,
            concurrency=concurrency,
            reads=reads,
            scope=scope,
            tools=tool or (),
            on_trial=lambda done, of: bar.update(task, completed=done, total=of),
        )
        with bar:
            result = block(work)
    for case in [] if json else result.cases:
        rate = " ({}/{}, {:.0%} to {:.0%})".format(case.passed, case.tried, *case.interval or (0, 0))
        _line(
            f"{case.outcome:13} {render._clip(case.name, 80)}{rate * (case.tried > 1)}",
            _COLOURS.get(case.outcome, "yellow"),
        )
        for reason in case.reasons[:5]:
            _line(f"  {render._clip(reason, 600)}")
    typer.echo(to_text(result).encode() if json else result.summary())
    for place, content in ((save, to_text(result).encode()), (junit, scores.junit(result))):
        if place:
            with writing(place, "wb", access=0o666) as file:
                file.write(content)
    outcomes = {case.outcome for case in result.cases}
    raise typer.Exit(0 if result else 4 if "unrun" in outcomes and not outcomes & {"failed", "error"} else 1)


def compare(before: Path, after: Path, json: Json = False) -> None:
    """Compare two saved evals, case by case. Exits with 1 if the second is worse beyond noise."""
    from ..insight import scores

    found = scores.compare(scores.load(before), scores.load(after))
    if json:
        typer.echo(to_text(found).encode())
    else:
        for each in found.changes:
            counts = "{}/{} to {}/{}".format(*each.before, *each.after)
            noise = "beyond noise" if each.beyond_noise else "within noise"
            _line(f"{'worse ' if each.worse else 'better'} {render._clip(each.name, 80)}: {counts}, {noise}")
        for name, why in found.left_out.items():
            _line(f"left out {render._clip(name, 80)}: {why}", "dim")
        verdict = found.verdict + ", beyond noise" * (found.verdict != "within noise")
        _line(f"{len(found.changes)} of {found.compared} cases changed. Over all cases: {verdict} (p = {found.p:.2g}).")
    raise typer.Exit(found.verdict == "worse" or any(each.worse and each.beyond_noise for each in found.changes))


def case(
    id: Id,
    to: Annotated[Path | None, typer.Option(help="Add it to this YAML file, in place of printing it.")] = None,
    name: Annotated[str | None, typer.Option(help="By default, the run's id.")] = None,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Make a case for `eval` of a run, with its tool results as stand-ins."""
    from ..insight.cases import read_cases
    from ..insight.recorded_case import case_from

    text = case_from(read_run(open_store(db), scope_key(scope), id), name)
    if to is None:
        typer.echo(render.safe(text).encode(), nl=False)
        return
    if to.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"--to takes a .yaml file, not {to}.")
    held = to.read_bytes() if to.is_file() else b""
    if held.strip():
        if (name or id) in [each.name for each in read_cases(to)]:
            raise ConfigError(f"{to} already has a case named {name or id!r}. Give another with --name.")
        if held.decode(errors="ignore").encode() != held or b"\n-" not in b"\n" + held.removeprefix(b"\xef\xbb\xbf"):
            raise ConfigError(f"{to} is not a UTF-8 list whose cases begin a line with -. Paste the case in.")
    with writing(to, "ab", access=0o666) as file:
        file.write(b"\n" * bool(held) + text.encode())
    render.say(f"Added {name or id!r} to {to}.")


def _line(text: str, style: str = "") -> None:
    text = text.encode(render.out.encoding, "backslashreplace").decode(render.out.encoding)
    render.out.print(text, style=style, soft_wrap=True)
