"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Target = Annotated[str, typer.Argument(help="file.py, file.yaml, a module or an app such as support. :name picks one.")]
Id = Annotated[str, typer.Argument(help="The run's id.")]
Scope = Annotated[str | None, typer.Option(help="The user or tenant that the run belongs to.")]
Session = Annotated[str | None, typer.Option(help="The conversation that this turn belongs to.")]
Limits = Annotated[str | None, typer.Option(help='A cost such as 0.5 or "¥2", or "cost=0.5,steps=8,tokens=9000".')]
Db = Annotated[Path | None, typer.Option(help="The journal, over the target's own and TIGHTREIN_DB.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str | None, typer.Option(help="Who decides. By default, the user who is logged in.")]
Which = Annotated[str | None, typer.Option(help="Its step, such as 3.1, if several are pending.")]
