"""Finding the agent, workflow or graph that a TARGET names."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import apps
from ..agent.runnable import Runnable
from ..errors import ConfigError

_YAML = (".yaml", ".yml")


def load(target: str) -> tuple[Runnable[Any, Any], str]:
    """What it names, and a spelling of the target that finds it again from another folder."""
    return _choose(target, _contents(_parts(target)[1]))


def _choose(target: str, contents: Mapping[str, object]) -> tuple[Runnable[Any, Any], str]:
    typed, source, name = _parts(target)
    found = {key: value for key, value in contents.items() if isinstance(value, Runnable)}
    if not name and found and ("app" in found or len(set(map(id, found.values()))) == 1):
        name = "app" if "app" in found else next(iter(found))
    if name not in found:
        choices = ", ".join(f"{typed}:{key}" for key in found)
        problem = "names no agent, workflow or graph" if name or not found else "holds several, and none is named app"
        raise ConfigError(f"{target!r} {problem}. " + (f"Try {choices}." if choices else f"{source} has none."))
    return found[name], f"{source}:{name}"


def load_all(target: str) -> tuple[dict[str, tuple[Runnable[Any, Any], str]], list[object]]:
    """By name, each agent and workflow that a service of it has, with its spelling; and all else that it declares.

    An agent that was given no name is served only if it is alone, or is the target's `app`.
    """
    from ..flows.schedule import Schedule

    _, source, name = _parts(target)
    contents = _contents(source)
    values = (value if isinstance(value, list | tuple) else [value] for value in contents.values())
    declared = [*{id(each): each for group in values for each in group}.values()]
    if name:  # the others' schedules are left to the processes that serve them
        one, spelling = _choose(target, contents)
        declared = [each for each in declared if not isinstance(each, Schedule) or each.agent is one]
        return {one.name: (one, spelling)}, declared
    keys = listed if isinstance(listed := contents.get("__all__"), list | tuple) else [*contents]
    found = {key: value for key in keys if key[:1] != "_" and isinstance(value := contents.get(key), Runnable)}
    alone, served = len(set(map(id, found.values()))) == 1, dict[str, tuple[Runnable[Any, Any], str]]()
    for key, runnable in found.items():
        if runnable.name == "agent" and not alone and key != "app":
            continue
        if served.setdefault(runnable.name, (runnable, f"{source}:{key}"))[0] is not runnable:
            raise ConfigError(
                f"{target!r} has two agents or workflows named {runnable.name!r}. Give each its own name=."
            )
    if not served:
        raise ConfigError(f"{target!r} has no named agent, workflow or graph to serve. Write Agent(..., name=...).")
    return served, declared


def _parts(target: str) -> tuple[str, str, str]:
    """The source as it was typed, as it is found from any folder, and the name after it."""
    source, colon, name = target.rpartition(":")
    if not colon or not (name.isidentifier() or source.lower().endswith(_YAML)):
        source, name = target, ""
    return source, os.path.abspath(source) if source.lower().endswith((".py", *_YAML)) else source, name


def _contents(source: str) -> Mapping[str, object]:
    if source.lower().endswith(_YAML):
        from ..flows.nocode import parts

        runnables, schedules = parts.load(source)
        return {**runnables, "_schedules": schedules}
    if source.endswith(".py"):
        return vars(_from_file(Path(source)))
    if source in {app.name for app in pkgutil.iter_modules(apps.__path__)}:
        return vars(importlib.import_module(f"{apps.__name__}.{source}"))
    return vars(_from_module(source))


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
    raise ConfigError(
        f"There is no module {name!r}. A target is file.py, file.yaml, a module or an app such as support."
    )
