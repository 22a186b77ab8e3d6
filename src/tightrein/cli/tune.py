"""The command that finds the steps which a cheaper model could take."""

import contextlib
import json as stdlib_json
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from rich.table import Table
from rich.text import Text

from ..agent.runnable import scope_key
from ..errors import ConfigError
from ..journal.store import open_store
from ..jsontext import to_text
from ..models.model import Model
from ..models.routing import Role
from ..money import Money
from . import render, targets
from .options import Db, Json, Limits, Target, parse_budget

if TYPE_CHECKING:
    from ..insight.tune import Kind, Tuning

_VERDICTS = {
    "too few": "too few steps to tell: {0} to choose with and {1} held out, where each half needs {least}. "
    "Only distinct steps with a price count, and one from each run or session.",
    "none": "stays. No model was both cheaper and at {agreement:.0%}.",
    "failed": "stays. {model} was chosen, but fell short on the held-out steps.",
    "likely": "{model} is at {agreement:.0%} or more, but its interval reaches lower. More steps would settle it.",
    "confirmed": "{model} keeps {agreement:.0%}, over the whole interval.",
}


def tune(
    target: Target,
    tried: Annotated[list[str], typer.Option("--try", metavar="MODEL", help="provider:name, or file.py:a_model.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="Further models to try.")] = None,
    agreement: Annotated[float, typer.Option(help="The share of steps on which a model must agree.")] = 0.9,
    sample: Annotated[int, typer.Option(min=20, help="The most steps of each kind to ask again.")] = 100,
    seed: int = 0,
    budget: Limits = None,
    scope: Annotated[str | None, typer.Option(help="Whose runs. Without it, those that have no scope.")] = None,
    all_scopes: Annotated[bool, typer.Option("--all-scopes", help="Sample every scope's runs.")] = False,
    json: Json = False,
    db: Db = None,
) -> None:
    """Ask recorded steps of cheaper models, and print the routing that keeps an agreement. Changes nothing."""
    from ..insight import tune as insight

    if not 0 < agreement <= 1:
        raise ConfigError(f"--agreement {agreement:g} must be a share above 0 and at most 1, such as 0.9.")
    if all_scopes and scope is not None:
        raise ConfigError("Give --scope or --all-scopes, and not both.")
    names, within = list(dict.fromkeys([*tried, *(more or ())])), None if all_scopes else scope_key(scope)
    with contextlib.redirect_stdout(sys.stderr):
        found, _ = targets.load(target)
        models, code = zip(*map(_model, names), strict=True)
    options: dict[str, Any] = {"agreement": agreement, "sample": sample, "seed": seed, "budget": parse_budget(budget)}
    result = insight.tune(open_store(db or found.journal), found.name, models, scope=within, **options)
    facts = _facts(result, [model.name for model in models], code)
    if json:
        print(to_text(facts))
    else:
        _print(result, facts, agreement, insight.LEAST)
    render.say(f"Asking cost {result.asking.cost:.6f}, in {result.asking.usage.requests} requests.", "dim")
    if result.asking.status == "stopped":
        render.say(f"Not all of the sample was asked. {result.asking.text}", "yellow")
        raise typer.Exit(1 if result.asking.reason == "provider" else 4)


def _model(name: str) -> tuple[Model, str]:
    """The model, and how code refers to it."""
    source, _, variable = name.rpartition(":")
    if not source.endswith(".py"):
        return Model(name), stdlib_json.dumps(name)
    path = os.path.abspath(source)  # the target's own file is not run a second time
    loaded = (vars(each) for each in [*sys.modules.values()] if getattr(each, "__dict__", {}).get("__file__") == path)
    if not isinstance(found := (next(loaded, None) or targets._contents(path)).get(variable), Model):
        raise ConfigError(f"{name}: {source} has no Model named {variable!r}.")
    return found, variable


def _routing(kinds: "list[Kind]", code: tuple[str, ...]) -> dict[str, str]:
    """By agent. A role that is left out falls to `act`, so one that was not measured is named if `act` moves."""
    moved: dict[str, dict[str, str]] = {}
    for kind in kinds:
        if kind.moves and kind.chosen is not None:
            moved.setdefault(kind.agent, {})[kind.role] = code[kind.chosen]
    routing = {}
    for agent, roles in moved.items():
        act = roles.get("act", "current")
        others = [f"{role}={model}" for role in get_args(Role) if (model := roles.get(role, "current")) != act]
        routing[agent] = f"Tiers({', '.join([f'act={act}', *others])})"
    return routing


def _facts(result: "Tuning", names: list[str], code: tuple[str, ...]) -> dict[str, Any]:
    cost = sum((kind.cost for kind in result.kinds), Money())
    kinds = []
    for kind in result.kinds:
        tried = [
            {"model": name}
            | {
                half: {"steps": score.steps, "agreed": score.agreed, "interval": score.interval}
                | {"cost": float(score.cost.to(cost.currency)), "recorded_cost": float(score.was.to(cost.currency))}
                for half, score in zip(("choosing", "held_out"), scores, strict=True)
            }
            for name, scores in zip(names, kind.scores, strict=True)
        ]
        chosen = None if kind.chosen is None else names[kind.chosen]
        kinds.append({"agent": kind.agent, "role": kind.role, "verdict": kind.verdict, "model": chosen, "tried": tried})
    saving = sum((kind.saving for kind in result.kinds), Money())
    amounts = {"recorded_cost": cost, "saving": saving, "cost": result.asking.cost or Money()}
    facts = {"runs": result.runs, "kinds": kinds, "routing": _routing(result.kinds, code), "currency": cost.currency}
    facts |= {name: float(amount.to(cost.currency)) for name, amount in amounts.items()}
    return facts | {"stopped": result.asking.reason}


def _print(result: "Tuning", facts: dict[str, Any], agreement: float, least: int) -> None:
    rows, lines = Table(box=None, pad_edge=False), []
    for title in ("kind", "model", "choosing", "held out", "95% interval", "cost"):
        rows.add_column(title, overflow="fold", no_wrap=title != "model")
    for kind, told in zip(result.kinds, facts["kinds"], strict=True):
        title = f"{kind.agent}, {kind.role}"
        for tried, (first, held) in zip(told["tried"], kind.scores, strict=True):
            if held.steps:
                share = f"{tried['held_out']['cost'] / tried['held_out']['recorded_cost']:.0%}" if held.was else ""
                counts = (f"{score.agreed}/{score.steps}" for score in (first, held))
                cells = title, tried["model"], *counts, "{:.0%} to {:.0%}".format(*held.interval), share
                rows.add_row(*(Text(render.safe(cell)) for cell in cells))
        sizes = [score.steps for score in kind.scores[0]] if kind.scores[0][0].steps else map(len, kind.halves)
        verdict = _VERDICTS[kind.verdict].format(*sizes, least=least, agreement=agreement, model=told["model"])
        lines.append(f"{title}: {verdict}")
    if rows.rows:
        render.out.print(rows)
    for agent, code in facts["routing"].items():
        lines += ["", f"# For {agent}. `current` is the model or route that it has now.", f"model = {code}"]
    if facts["routing"]:
        saving, cost = (Money(f"{facts[name]:.12f} {facts['currency']}") for name in ("saving", "recorded_cost"))
        share = facts["saving"] / facts["recorded_cost"]
        lines += ["", f"Projected saving: {saving:.6f} of the {cost:.6f} that {result.runs} runs cost ({share:.0%})."]
    else:
        lines.append("No change of routing is supported.")
    print(render.safe("\n".join(lines)))
