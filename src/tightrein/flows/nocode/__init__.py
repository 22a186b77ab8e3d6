"""Agents, tools and a graph that are defined in a YAML file."""

import os
from typing import Any

from ...agent.runnable import Runnable


def load_yaml(path: str | os.PathLike[str]) -> dict[str, Runnable[Any, Any]]:
    """The agents of a YAML file by name, and under "app" its graph, or else its first agent.

        run = load_yaml("desk.yaml")["app"].run("Where is order A1001?")

    Raises `ConfigError`, naming the line and the fix. The file's MCP servers are started, and run until Python exits.
    """
    from .parts import load

    return load(path)[0]
