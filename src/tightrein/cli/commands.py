"""The commands, their options and their exit codes."""

import contextlib
import logging
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import images
from ..agent.agent import Agent
from ..agent.runnable import Runnable, new_id, scope_key
from ..errors import ConfigError, RunFailed, SessionBusy, TightreinError
from ..flows import starts
from ..flows.graph import Graph
from ..gate.claims import Claim
from ..gate.pending import Pending
from ..gate.run import Run, read_run
from ..journal.store import Store, open_store
from ..jsontext import to_text
from ..models.catalogue import catalogue
from ..money import Money
from . import (
    caps,
    copy,
    debugging,
    evals,
    hints,
    live,
    memory,
    new,
    render,
    replay,
    reports,
    schema,
    serve,
    targets,
    tokens,
    tune,
)
from .options import By, Db, Id, Json, Limits, Scope, Session, Target, Which, parse_budget, start_telemetry

EXIT_CODES = {"done": 0, "failed": 1, "waiting": 3, "stopped": 4, "handed_off": 5, "cancelled": 6}
_MOST_STARTED = 20

app = typer.Typer(
    help="Run agents that cannot overspend, repeat no side effect, and pick up where they crashed.",
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage, 3 waiting, 4 stopped, 5 handed off, 6 cancelled.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def run(
    target: Target,
    input: Annotated[
        str | None, typer.Argument(help="Text or JSON, or - for standard input. A workflow may have a default.")
    ] = None,
    id: Annotated[str | None, typer.Option(help="The same id returns the finished run, or resumes it.")] = None,
    session: Session = None,
    scope: Scope = None,
    budget: Limits = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture to send. Can be repeated.")] = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Run an agent, workflow or graph, showing each step and its cost."""
    agent, target, store = _load(target, db)
    if (usual := agent._usual_input if input is None else input) is None:
        raise ConfigError(f'{agent.name} needs an input: tightrein run TARGET "..."')
    text = to_text(sys.stdin.read().removeprefix("\ufeff") if input == "-" else usual)
    if image and not isinstance(agent, Agent):
        raise ConfigError(
            f"--image is for an agent, and {agent.name} is a workflow. Give it the picture's path as input."
        )
    given = [text, *map(images.image, image)] if image else text
    claim = agent._claim(given, id or None, session, scope, parse_budget(budget), None)
    raise typer.Exit(_turn(agent, store, replace(claim, target=target), json))


@app.command()
def chat(target: Target, session: Session = None, scope: Scope = None, budget: Limits = None, db: Db = None) -> None:
    """Talk to an agent over many turns. Ctrl-D leaves."""
    agent, target, store = _load(target, db)
    session, limits = session or new_id(), parse_budget(budget)
    render.say(f"session {session}", "dim")
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` history and editing)
    with contextlib.suppress(EOFError):
        while (text := to_text(live.prompt("> "))) not in ("/exit", "/quit"):
            if text:
                _turn(agent, store, replace(agent._claim(text, None, session, scope, limits, None), target=target))


@app.command()
def draw(target: Target) -> None:
    """Print a graph as a Mermaid flowchart."""
    with contextlib.redirect_stdout(sys.stderr):
        found, _ = targets.load(target)
    if not isinstance(found, Graph):
        raise ConfigError(
            f"{found.name} is not a Graph, so its path is known only once it has run. `tightrein show ID` shows that."
        )
    print(found.mermaid())


@app.command()
def resume(
    names: Annotated[list[str], typer.Argument(metavar="[TARGET] ID", help="A run that began here knows its target.")],
    scope: Scope = None,
    budget: Limits = None,
    json: Json = False,
    db: Db = None,
) -> None:
    """Continue a waiting, stopped, failed or crashed run."""
    *given, id = names
    if len(given) > 1:
        raise ConfigError("resume takes ID, or TARGET and ID.")
    if given:
        target = given[0]
    elif (root := hints.root_of(read_run(open_store(db), scope_key(scope), id))).id == id:
        if root._record.imported:
            raise ConfigError(f"Run {id!r} was imported, so it can be read and replayed, but not resumed.")
        target = root._record.started.target
    else:
        raise ConfigError(f"Run {id!r} is a child, and goes on only under its root. Resume {root.id!r}.")
    if not target:
        raise ConfigError(f"Run {id!r} was started from Python, so name its target: tightrein resume file.py:name ID")
    agent, target, store = _load(target, db)
    store = store if given else open_store(db)
    claim = Claim(agent.name, id, scope_key(scope), budget=parse_budget(budget), target=target)
    raise typer.Exit(_turn(agent, store, claim, json))


@app.command()
def runs(
    status: Annotated[str | None, typer.Option(help="Only runs with this status, such as waiting.")] = None,
    scope: Annotated[str | None, typer.Option(help="Only this scope's runs.")] = None,
    session: Annotated[str | None, typer.Option(help="Only this session's runs.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many to list.")] = 20,
    json: Json = False,
    db: Db = None,
) -> None:
    """List the newest runs. `show` has their children."""
    if status not in (None, "queued", "running", *EXIT_CODES):
        raise ConfigError(f"There is no status {status!r}. Use queued, running, {', '.join(EXIT_CODES)}.")
    store, found = open_store(db), []
    if store.database.exists():
        rows = store.database.read(lambda db: store.recent(db, limit, status=status, scope=scope, session=session))
        found = [read_run(store, row.scope, row.id) for row in rows]
    if json:
        print(to_text([render.as_json(each, steps=False) for each in found]))
    elif found:
        render.out.print(render.table(found))
    else:
        render.say(f"No such runs are in {store.path}.")


@app.command()
def show(
    id: Id,
    step: Annotated[str | None, typer.Option(help="Print the request and reply of a step: 3, or 1.1/2.")] = None,
    scope: Scope = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long text.")] = False,
    json: Json = False,
    db: Db = None,
) -> None:
    """Show a run's steps and children, with arguments, results, tokens, cost and time."""
    found = read_run(open_store(db), scope_key(scope), id)
    if step is not None:
        from .step import show_step

        show_step(found, step, full=full, json=json)
    elif json:
        print(to_text(render.as_json(found)))
    else:
        render.out.print(render.tree(found, None if full else 200))


@app.command()
def approve(id: Id, step: Which = None, by: By = None, scope: Scope = None, db: Db = None) -> None:
    """Approve a waiting call. `resume` then makes it."""
    with _deciding("approval", "Approved", id, step, scope, db) as pending:
        pending.approve(by=by or live.user())


@app.command()
def reject(
    id: Id,
    reason: Annotated[str, typer.Argument(help="The model is told it.")] = "",
    step: Which = None,
    by: By = None,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Reject a waiting call."""
    with _deciding("approval", "Rejected", id, step, scope, db) as pending:
        pending.reject(reason, by=by or live.user())


@app.command()
def resolve(
    id: Id,
    result: Annotated[str | None, typer.Argument(help="The call did happen, and this was its result.")] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="It did not, and its process has ended. Run it again.")
    ] = False,
    step: Which = None,
    by: By = None,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Settle a call whose outcome is unknown."""
    if retry == (result is not None):
        raise ConfigError("Give the call's RESULT if it happened, or --retry if it did not.")
    with _deciding("unknown", "To be run again:" if retry else "Resolved", id, step, scope, db) as pending:
        pending.retry(by=by or live.user()) if retry else pending.resolve(result, by=by or live.user())


@app.command(context_settings={"ignore_unknown_options": True})  # so that -5 is a value
def answer(
    id: Id,
    value: Annotated[str, typer.Argument(help="Text, a number, yes or no, or JSON, as the question asks.")],
    step: Which = None,
    by: By = None,
    scope: Scope = None,
    db: Db = None,
) -> None:
    """Answer a workflow's question. `resume` then goes on."""
    if re.fullmatch(r"--[a-z-]+(=.*)?", value) and "--" not in sys.argv:
        raise ConfigError(f"There is no option {value}. If it is the answer, put -- before it.")
    with _deciding("question", "Answered:", id, step, scope, db) as pending:
        pending.answer(value, by=by or live.user())


@app.command()
def cancel(id: Id, scope: Scope = None, db: Db = None) -> None:
    """Cancel a run for good. A write that is running finishes."""
    store, key = open_store(db), scope_key(scope)
    read_run(store, key, id)
    store.database.write(lambda db: store.cancel(db, key, id))
    found = read_run(store, key, id)
    if found.status != "cancelled":
        raise ConfigError(f"Run {id!r} has already ended as {found.status}.")
    render.err.print(render.summary(found))


app.command()(new.new)
app.command()(serve.serve)
app.command()(serve.worker)
app.add_typer(tokens.app, name="token")
app.command()(debugging.why)
app.command()(debugging.note)
app.command()(debugging.notes)
app.command()(debugging.export)
app.command("import")(debugging.import_)
app.command()(debugging.trace)
app.command()(memory.memory)
app.command()(memory.forget)
app.command()(schema.schema)
app.command()(replay.replay)
app.command("eval")(evals.evaluate)
app.command()(evals.compare)
app.command()(evals.case)
app.command()(tune.tune)
app.command()(reports.report)
app.command()(reports.estimate)
app.command()(reports.prune)
app.command()(copy.copy)
app.command()(caps.cap)


@app.command()
def models(
    containing: Annotated[str, typer.Argument(help="Only names that contain this, such as qwen.")] = "",
    currency: Annotated[str, typer.Option(help="USD or $, CNY or ¥.")] = "USD",
    json: Json = False,
) -> None:
    """List models with their windows and prices."""
    unit = Money(f"1 {currency}").currency
    listed = [row for row in catalogue() if containing.lower() in row[0].lower()]
    if json:
        print(to_text([render.price_json(name, window, price, unit) for name, window, price in listed]))
    else:
        render.out.print(render.price_table(listed, unit))


def _load(target: str, db: str | None) -> tuple[Runnable[Any, Any], str, Store]:
    with contextlib.redirect_stdout(sys.stderr):
        agent, target = targets.load(target)
    render.say(f"{agent.name} on {agent.model.name}" if isinstance(agent, Agent) else agent.name, "dim")
    return agent, target, open_store(db or agent.journal)


def _turn(agent: Runnable[Any, Any], store: Store, claim: Claim, json: bool = False, aside: bool = False) -> int:
    """The answer of a run `aside` stays off standard output, which is its starter's."""
    if not aside:
        start_telemetry()
    screen = live.Screen(json or aside)
    try:
        result = live.advance(agent, store, claim, screen)
    except RunFailed as failure:
        result = failure.run
    except SessionBusy as busy:
        render.say(str(busy), "yellow")
        hints.tell_how_to_continue(store, busy.run)
        return EXIT_CODES["waiting"]
    except KeyboardInterrupt:
        with contextlib.suppress(TightreinError):
            hints.tell_how_to_continue(store, read_run(store, claim.scope, claim.id))
        raise
    render.err.print(render.summary(result))
    if result.status == "failed":
        render.say(result.text, "red")
    if json:
        print(to_text(render.as_json(result)), flush=True)
    elif result.status != "failed" and not (aside or screen.answered):
        render.answer(result.text)
    _see_to_started(store, result)
    hints.tell_how_to_continue(store, result)
    return EXIT_CODES[result.status]


def _see_to_started(store: Store, starter: Run[Any]) -> None:
    """Asks about the runs that it left waiting, or says how to continue them."""
    waiting = starts.left_waiting(starter)
    for each in islice(waiting, _MOST_STARTED):
        if live.is_attended() and (runnable := starts.runnables.get(each.agent)):
            _turn(runnable, store, Claim(each.agent, each.id, each._row.scope), aside=True)
        else:
            hints.tell_how_to_continue(store, each)
    if next(waiting, None):
        render.say(f"More wait: {hints.command('runs', store, starter.scope, status='waiting')}")


@contextlib.contextmanager
def _deciding(kind: str, done: str, id: str, step: str | None, scope: str | None, db: str | None) -> Iterator[Pending]:
    store = open_store(db)
    found = read_run(store, scope_key(scope), id)
    matching = [pending for pending in found.pending if pending.kind == kind and step in (None, pending.step)]
    if len(matching) != 1:
        listed = "".join(f"\n  {shlex.quote(f'--step={pending.step}')}  {pending}" for pending in found.pending)
        problem = "Choose one with --step." if matching else f"It has no such undecided {kind}."
        raise ConfigError(f"Run {id!r} is {found.status}. {problem}{listed}")
    yield (one := matching[0])
    render.say(
        f"{done} {one.arguments['question']}" if kind == "question" else f"{done} {one.tool}({to_text(one.arguments)})."
    )
    hints.tell_how_to_continue(store, read_run(store, scope_key(scope), id))


def main() -> None:
    log = logging.getLogger("tightrein")
    log.addHandler(render.Progress())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="tightrein")
    except TightreinError as error:
        render.say(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
