"""Finding the agent that a TARGET names."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import apps
from ..agent.agent import Agent
from ..errors import ConfigError


def load(target: str) -> tuple[Agent[Any], str]:
    """The agent, and a spelling of the target that finds it again from another folder."""
    source, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        source, name = target, ""
    if source.endswith(".py"):
        source = os.path.abspath(source)
        module = _from_file(Path(source))
    elif source in {app.name for app in pkgutil.iter_modules(apps.__path__)}:
        module = importlib.import_module(f"{apps.__name__}.{source}")
    else:
        module = _from_module(source)
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if name not in agents:
        choices = ", ".join(f"{target.removesuffix(f':{name}')}:{key}" for key in agents)
        raise ConfigError(f"{target!r} names no agent. " + (f"Try {choices}." if choices else f"{source} has none."))
    return agents[name], f"{source}:{name}"


def _from_file(path: Path) -> ModuleType:
    # Its own name where that is free, so that a neighbour which imports it gets the same module.
    name = f"_target_{path.stem}" if path.stem in {*sys.modules, *sys.stdlib_module_names} else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise ConfigError(f"There is no file {path}.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        if all(part.isidentifier() for part in name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports is missing
    raise ConfigError(f"There is no module {name!r}. A target is file.py:name, module:name or support:parcel.")
