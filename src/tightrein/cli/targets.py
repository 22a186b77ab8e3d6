"""Finding the agent, workflow or graph that a TARGET names."""

import contextlib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import apps
from ..agent.runnable import Runnable
from ..errors import ConfigError

READY = {app.name for app in pkgutil.iter_modules(apps.__path__)}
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
    if source in READY and os.path.isfile(f"{source}.yaml"):  # the user's config, in place of the sample
        return source, os.path.abspath(f"{source}.yaml"), name
    return source, os.path.abspath(source) if source.lower().endswith((".py", *_YAML)) else source, name


def _contents(source: str) -> Mapping[str, object]:
    if source.lower().endswith(_YAML):
        if ready := _app_of(Path(source)):
            return _configured(ready, Path(source))
        from ..flows.nocode import parts

        runnables, schedules = parts.load(source)
        return {**runnables, "_schedules": schedules}
    if source.endswith(".py"):
        return vars(_from_file(Path(source)))
    if source == "support":
        return vars(importlib.import_module(f"{apps.__name__}.{source}"))
    if source in READY:
        return _configured(source, Path(apps.__path__[0], source, "sample", f"{source}.yaml"))
    return vars(_from_module(source))


def _app_of(path: Path) -> str | None:
    """The ready app whose config this is, if it is one."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if found := re.search(rb"^(?:\xef\xbb\xbf)?app *: *[\"']?([\w-]+)", file.read(1 << 18), re.MULTILINE):
            if (name := found[1].decode()) not in READY:
                raise ConfigError(f"{path}: there is no app {name!r}. Use one of {', '.join(sorted(READY))}.")
            return name
    return None


def _configured(name: str, path: Path) -> Mapping[str, object]:
    """An app's `make` gives its workflow, or a list with that one first."""
    module = importlib.import_module(f"{apps.__name__}.{name}")
    made = module.make(config := module.Config.read(path))
    app, *others = made if isinstance(made, list) else [made]
    return {"app": app, **{each.name: each for each in others}, "_schedules": config.schedules(app)}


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
