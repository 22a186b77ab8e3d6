"""The `tightrein` command in the test's own process, which is quicker than starting one."""

import json

from typer.testing import CliRunner

from tightrein.cli.commands import app


def said(*words):
    """All that the command printed. Its errors are raised."""
    return CliRunner().invoke(app, words, catch_exceptions=False).output


def data(*words):
    return json.loads(said(*words, "--json"))
