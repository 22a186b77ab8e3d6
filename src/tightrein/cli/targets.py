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
from ..agent.agent import Agent
from ..agent.runnable import Runnable
from ..errors import ConfigError
from ..gate.claims import SAMPLE
from . import render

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
    if source in READY:  # the user's config, or else the sample
        own = next(filter(os.path.isfile, (source + suffix for suffix in _YAML)), None)
        return source, os.path.abspath(own) if own else source + SAMPLE, name
    return source, os.path.abspath(source) if source.lower().endswith((".py", *_YAML)) else source, name


def _contents(source: str) -> Mapping[str, object]:
    if source.lower().endswith(_YAML):
        return _from_yaml(Path(source))
    if source.endswith(".py"):
        return _with_parts(vars(_from_file(Path(source))))
    if (name := source.removesuffix(SAMPLE)) in READY:
        from ..kit import sample

        render.say(f"Using the bundled {name} and its sample. For your own: tightrein new {name}.yaml --from {name}")
        return _configured(ready(name), sample(name))
    return _with_parts(vars(_from_module(source)))


def ready(name: str) -> ModuleType:
    if name not in READY:
        raise ConfigError(f"There is no app {name!r:.80}. Use one of {', '.join(sorted(READY))}.")
    return importlib.import_module(f"{apps.__name__}.{name}")


def _from_yaml(path: Path) -> Mapping[str, object]:
    from ..flows.nocode import parts

    if (name := _app_of(path)) is None:
        try:
            runnables, schedules = parts.load(path)
        except ConfigError as error:
            hint = f" If it is an app's config, begin it with the line app: NAME, one of {', '.join(sorted(READY))}."
            raise ConfigError(f"{error}{hint * ('The file ' in str(error))}") from None
        return {**runnables, "_schedules": schedules}
    if name.startswith("."):  # a project's own copy of the code
        return _configured(_from_file(Path(os.path.abspath(path.parent / name), "__init__.py")), path)
    module = ready(name)
    if (copy := _app_of(path.with_name(f"{name}.yaml")) or "").startswith("."):
        render.say(f"Using the bundled {name}. For this project's code, write app: {copy} in {path.name}.", "yellow")
    return _configured(module, path)


def _app_of(path: Path) -> str | None:
    """What `app` names, in any encoding and after a full-width colon too: the app's reader says what is wrong."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        data = file.read(1 << 18).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
        if found := re.search(rb"(?:\A\{?\s*|[\r\n])[\"']?app[\"' ]*[:\xef][^\w.\r\n#]*([\w./-]*)", data):
            return name if (name := found[1].decode()).startswith(".") else name.lower()
    return None


def _configured(module: ModuleType, path: Path) -> Mapping[str, object]:
    """An app's `make` gives its workflow, or a list with that one first."""
    made = module.make(config := module.Config.read(path))
    app, *parts = made if isinstance(made, list) else [made]
    return _with_parts({"app": app, "parts": parts, "schedules": config.schedules(app)})


def _with_parts(contents: Mapping[str, object]) -> Mapping[str, object]:
    """Each of an app's `parts` goes by its name. An agent among them is not served: its callers would skip the app."""
    if not ("app" in contents and isinstance(parts := contents.get("parts"), list)):
        return contents
    named = {each.name: each for each in parts if isinstance(each, Runnable)}
    served = [name for name, each in named.items() if not isinstance(each, Agent)]
    return {"__all__": [*contents, *served], **named, **contents}


def _from_file(path: Path) -> ModuleType:
    # Its own name where that is free, so that a neighbour which imports it gets the same module.
    place = path.parent if path.name == "__init__.py" else path
    name = f"_target_{place.stem}" if place.stem in {*sys.modules, *sys.stdlib_module_names} else place.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise ConfigError(f"There is no file {path}.")
    sys.path.insert(0, str(place.parent))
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
        f"There is no module {name!r}. A target is file.py, file.yaml, a module or an app: {', '.join(sorted(READY))}."
    )
