"""Makes a file's tools and agents, each once, in whatever order they name each other."""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...agent.agent import Agent
from ...agent.context import Context
from ...agent.runnable import Runnable
from ...errors import ConfigError
from ...gate.budget import Budget
from ...gate.rates import Rate
from ...knowledge.knowledge import Knowledge
from ...knowledge.memory import Memory
from ...models.model import Model
from ...models.routing import Route
from ...tools.declare import Options, Tool, tool
from ...tools.mcp import McpServer
from ...tools.ready import hand_off
from ..schedule import Schedule
from . import conditions
from .fields import record_of, type_of
from .http import Request
from .nodes import graph
from .routes import route
from .source import Source
from .templates import Reader, filled, hidden

T = TypeVar("T")

_KINDS = ("tools", "knowledge", "mcp", "agents")

log = logging.getLogger("tightrein")


def load(path: str | os.PathLike[str]) -> tuple[dict[str, Runnable[Any, Any]], list[Schedule]]:
    source = Source(Path(path))
    root = source.root
    with source.at(root), contextlib.ExitStack() as servers:
        if not (root.get("agents") or "graph" in root):
            raise ConfigError("There is nothing to run. Add agents: or graph:")
        parts = Parts(source, servers)
        made: dict[str, Runnable[Any, Any]] = {name: parts.agent(name) for name in root.get("agents", ())}
        if "graph" in root and "app" in made:
            with source.at(root["agents"], "app"):
                raise ConfigError('"app" is the name by which the graph is run. Rename this agent.')
        made = {"app": graph(parts) if "graph" in root else next(iter(made.values()))} | made
        schedules = [parts.schedule(name, spec, made) for name, spec in root.get("schedules", {}).items()]
        parts.make_the_rest()
        servers.pop_all()  # they are closed here only after a mistake
    return made, schedules


class Parts:
    def __init__(self, source: Source, servers: contextlib.ExitStack) -> None:
        self.source, self._root, self._servers = source, source.root, servers
        self._made: dict[tuple[str, str], Any] = {}
        self._making: list[tuple[str, str]] = []
        journal = self.text(self._root, "journal") if "journal" in self._root else None
        is_file = journal not in (None, ":memory:") and "://" not in str(journal)
        self.journal = source.beside(str(journal)).absolute() if is_file else journal
        # Each name that can stand for tools: its section, its entry there, and which of a server's tools it is.
        self._names: dict[str, tuple[str, str, str | None]] = {"hand_off": ("tools of the library", "", None)}
        for kind in _KINDS:
            for name, spec in self._root.get(kind, {}).items():
                inner = {spec.get("prefix", "") + each: each for each in spec["tools"]} if kind == "mcp" else {}
                for called, each in [(name, None), *inner.items()]:
                    with source.at(self._root[kind], name):
                        if (taken := self._names.setdefault(called, (kind, name, each)))[:2] != (kind, name):
                            fix = "Give the server a prefix." if each else "Rename one."
                            raise ConfigError(f"{called!r} is already a name among the {taken[0]}. {fix}")

    def text(self, holder: Any, key: Any) -> str:
        return str(filled(Reader(at=self.source.at).read(holder, key)))

    def secret(self, holder: Any, key: Any) -> Any:
        return filled(Reader((), self.source.secrets, self.source.at).read(holder, key))

    def budget(self, spec: dict[str, Any]) -> Budget:
        with self.source.at(spec.get("budget")):
            own = Budget(**spec.get("budget", {}))
        return own if spec is self._root else own.over(self.budget(self._root))

    def rate(self, spec: dict[str, Any]) -> Rate | None:
        with self.source.at(spec.get("rate")):
            return Rate(**spec["rate"]) if "rate" in spec else None

    def schedule(self, name: str, spec: dict[str, Any], made: dict[str, Runnable[Any, Any]]) -> Schedule:
        with self.source.at(spec):
            agent = made[self.source.known(spec, "agent", made, "agent") if "agent" in spec else "app"]
            options = {key: spec[key] for key in ("zone", "scope", "catch_up") if key in spec}
            return Schedule(spec["cron"], agent, self.text(spec, "input"), name=name, **options)

    def model(self, name: str) -> Model | Route:
        return self._once("models", name, lambda: route(self, self._root["models"], name))

    def agent(self, name: str) -> Agent[Any]:
        return self._once("agents", name, partial(self._agent, name, self._root["agents"][name]))

    def output(self, name: str) -> Any:
        spec = self._root["agents"][name]
        with self.source.at(spec, "output"):
            given = spec.get("output", "text")
            return (
                str
                if given == "text"
                else record_of(given, self.source.at)
                if isinstance(given, dict)
                else type_of(given)
            )

    def tool(self, holder: Any, key: Any) -> Tool[..., Any]:
        found = self.tools(holder, key)
        if len(found) > 1:
            with self.source.at(holder, key):
                raise ConfigError(f"This is a server. Name one of its tools: {', '.join(each.name for each in found)}.")
        return found[0]

    def tools(self, holder: Any, key: Any) -> list[Tool[..., Any]]:
        with self.source.at(holder, key):
            return self._tools(self.source.known(holder, key, self._names, "tool"))

    def make_the_rest(self) -> None:
        """A mistake in a part that nothing uses yet is reported too."""
        if "model" in self._root:
            self._usual_model()
        for name in self._root.get("models", ()):
            self.model(name)
        for name, (kind, entry, _) in self._names.items():
            if kind in ("tools", "knowledge", "mcp") and (f"{kind} as tools", entry) not in self._made:
                self._tools(name)
                log.warning("%s: nothing uses %s. Add it to an agent's tools.", self.source.path, entry)

    def _tools(self, called: str) -> list[Tool[..., Any]]:
        kind, name, one = self._names[called]
        if kind not in _KINDS:
            return [hand_off]
        make = {"tools": self._http, "knowledge": self._knowledge, "mcp": self._mcp, "agents": self._delegate}[kind]
        with self.source.at(self._root[kind], name):
            made = self._once(f"{kind} as tools", name, partial(make, name, self._root[kind][name]))
        return [made[one]] if one else list(made.values())

    def _once(self, kind: str, name: str, make: Callable[[], T]) -> T:
        if (key := (kind, name)) not in self._made:
            chain = " > ".join(dict.fromkeys(each for _, each in self._making))
            if key in self._making or len(self._making) > 30:
                raise ConfigError(f"These use each other in a circle, or too deeply: {chain} > {name}. Remove a link.")
            self._making.append(key)
            self._made[key] = make()
            self._making.pop()
        return self._made[key]  # type: ignore[no-any-return]

    def _usual_model(self) -> Model | Route:
        return self._once(
            "", "model", partial(route, self, self._root, "model") if "model" in self._root else Model.from_env
        )

    def _agent(self, name: str, spec: dict[str, Any]) -> Agent[Any]:
        options: dict[str, Any] = {key: self.text(spec, key) for key in ("description", "instructions") if key in spec}
        for key, kind in (("context", Context), ("memory", Memory)):
            if (given := spec.get(key, False)) is not False:
                with self.source.at(spec if given is True else given):
                    given = {} if given is True else given
                    options[key] = kind(**given | ({"model": route(self, given, "model")} if "model" in given else {}))
        listed = spec.get("tools", [])
        options["tools"] = list(dict.fromkeys(each for n in range(len(listed)) for each in self.tools(listed, n)))
        with self.source.at(spec):
            model = route(self, spec, "model") if "model" in spec else self._usual_model()
            options |= {"output": self.output(name), "budget": self.budget(spec), "cache": spec.get("cache")}
            return Agent(model, name=name, rate=self.rate(spec), journal=self.journal, **options)

    def _delegate(self, name: str, _: Any) -> dict[str, Tool[..., Any]]:
        return {name: self.agent(name).as_tool()}

    def _http(self, name: str, spec: dict[str, Any]) -> dict[str, Tool[..., Any]]:
        with self.source.at(spec):
            request = Request(spec, Reader((), self.source.secrets, self.source.at))
            return {name: request.tool(self._options(spec, request.schema) | {"name": name})}

    def _knowledge(self, name: str, spec: Any) -> dict[str, Tool[..., Any]]:
        options = dict(spec) if isinstance(spec, dict) else {"path": spec}
        paths = options.pop("path")
        for key, read in (("description", self.text), ("embeddings", partial(route, self))):
            options |= {key: read(spec, key)} if key in options else {}
        if not isinstance(options.get("embeddings"), Model | None):
            raise ConfigError("embeddings takes one model, not a route.")
        found = [self.source.beside(path) for path in ([paths] if isinstance(paths, str) else paths)]
        return {name: Knowledge(found, name=name, **options).tool}

    def _mcp(self, _: str, spec: dict[str, Any]) -> dict[str, Tool[..., Any]]:
        rules = spec["tools"] if isinstance(spec["tools"], dict) else {name: {} for name in spec["tools"]}
        options: dict[str, Any] = {key: spec[key] for key in ("prefix", "trust_hints", "timeout") if key in spec}
        options |= {key: self.secret(spec, key) for key in ("url", "headers", "env") if key in spec}
        options |= {
            "allow": rules,
            "effects": {name: rule["effect"] for name, rule in rules.items() if "effect" in rule},
        }
        if "url" in spec:
            server = McpServer.http(**options)
        else:
            args = [self.text(spec["args"], n) for n in range(len(spec.get("args", ())))]
            server = McpServer.stdio(self.text(spec, "command"), args, cwd=self.source.path.parent, **options)
        self._servers.enter_context(server)
        made = {}
        for name, rule in rules.items():
            with self.source.at(rule):
                own = self._options(rule, server[name].parameters.spec.parameters)
                made[name] = tool(server[name], **own | {"check": partial(_without, self.source.secrets)})
        return made

    def _options(self, spec: dict[str, Any], schema: dict[str, Any]) -> Options:
        options: Any = {key: spec[key] for key in spec.keys() & Options.__optional_keys__}
        if "description" in spec:
            options["description"] = self.text(spec, "description")
        if isinstance(approve := spec.get("approve"), str):
            options["approve"] = approve != "never"
        elif approve:
            listed = approve if isinstance(approve, list) else [approve]
            for each in listed:
                name = self.source.known(each, "when", schema["properties"], "parameter")
                conditions.check(self.source, each, schema["properties"][name])
            options["approve"] = lambda **arguments: any(
                conditions.holds(each, arguments.get(each["when"]), wary=True) is not False for each in listed
            )
        return options  # type: ignore[no-any-return]


def _without(secrets: set[str], result: Any) -> Any:
    if isinstance(result, list):
        return [_without(secrets, each) for each in result]
    return hidden(result, secrets) if isinstance(result, str) else result
