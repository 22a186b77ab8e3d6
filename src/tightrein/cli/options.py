"""The arguments and options that several commands take."""

import os
import re
from typing import Annotated, Any

import typer

from ..errors import ConfigError
from ..gate.budget import Budget

Target = Annotated[str, typer.Argument(help="file.py, file.yaml, a module or an app such as support. :name picks one.")]
Id = Annotated[str, typer.Argument(help="The run's id.")]
Scope = Annotated[str | None, typer.Option(help="The user or tenant that the run belongs to.")]
Session = Annotated[str | None, typer.Option(help="The conversation that this turn belongs to.")]
Limits = Annotated[str | None, typer.Option(help='A cost such as 0.5 or "¥2", or "cost=0.5,steps=8,tokens=9000".')]
Db = Annotated[str | None, typer.Option(help="The journal's path or URL, over the target's own and TIGHTREIN_DB.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str | None, typer.Option(help="Who decides. By default, the user who is logged in.")]
Which = Annotated[str | None, typer.Option(help="Its step, such as 3.1, if several are pending.")]


def start_telemetry() -> None:
    if setting := os.environ.get("TIGHTREIN_TELEMETRY"):
        from ..insight.telemetry import from_setting

        from_setting(setting)


def parse_budget(text: str | None) -> Budget | None:
    if text is None or "=" not in text:
        return None if text is None else Budget(cost=text)
    fields: dict[str, Any] = {}
    for part in re.split(r"[,，;\s]+(?=\w+ *=)", text.strip()):
        name, _, value = (piece.strip() for piece in part.partition("="))
        if name not in ("cost", "tokens", "steps", "seconds"):
            raise ConfigError(f"--budget has no field {name!r}. Use cost, tokens, steps or seconds.")
        try:
            fields[name] = value if name == "cost" else float(value)
        except ValueError:
            raise ConfigError(f"--budget {name}={value} must be a number.") from None
    return Budget(**fields)
