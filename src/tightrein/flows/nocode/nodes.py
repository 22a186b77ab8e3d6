"""A file's graph: its nodes, the results that they can name, and its edges."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from ...errors import ConfigError, HandOff, StepFailed, StepRefused
from ...images import Content
from ..graph import Graph
from ..graph_edges import END, Branch, nearest
from ..steps import step
from ..waits import ask
from . import conditions
from .fields import checked_name, described, type_of
from .templates import Reader, filled, written

if TYPE_CHECKING:
    from .parts import Parts


@dataclass
class State:
    """A graph's output. `results` holds each node's latest by its name, and `text` the last node's."""

    input: str
    results: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    refused: bool = False


class _OfText(Graph[State]):
    def _content(self, input: object) -> Content:
        # A message that looks like JSON must not be taken for the state, or it could supply a node's result.
        text = input.input if isinstance(input, State) else written(input)
        if not text.strip():
            raise ConfigError(f"The input of the graph {self.name!r} is empty. Give it a message.")
        return super()._content({"input": text})


def graph(parts: "Parts") -> Graph[State]:
    source, spec = parts.source, parts.source.root["graph"]
    nodes, maker = spec["nodes"], _Nodes(parts, spec["nodes"])
    options = {key: source.known(spec, key, nodes, "node") for key in ("start", "fallback") if key in spec}
    options |= {key: parts.text(spec, key) for key in ("name", "description") if key in spec}
    options = {"start": next(iter(nodes)), "name": source.path.stem} | options
    bodies = {name: maker.body(name, node) for name, node in nodes.items()}
    edges = {name: maker.edge(node) for name, node in nodes.items()}
    budget, rate = parts.budget(spec), parts.rate(spec)
    try:
        made = _OfText(State, bodies, edges, budget=budget, rate=rate, journal=parts.journal, **options)
    except ConfigError as error:
        blamed = [name for name in re.findall(r"'(\w+)'", str(error).partition("\n")[2]) if name in nodes]
        with source.at(nodes, next(iter(blamed), None)):
            raise ConfigError(str(error).replace("a Branch", "a conditional edge")) from None
    maker.refuse_names_that_come_later(made)
    return made


class _Nodes:
    def __init__(self, parts: "Parts", nodes: dict[str, Any]) -> None:
        self._parts, self._source, self._nodes = parts, parts.source, nodes
        self._schemas: dict[str, dict[str, Any]] = {"input": {}}
        self._uses: dict[str, set[str]] = {}
        for name, node in nodes.items():
            with self._source.at(nodes, name):
                if checked_name(name) in ("input", END):
                    raise ConfigError(f"{name} has a meaning of its own. Rename the node.")
                self._schemas[name] = described(self._type(node)) if node.keys() & {"agent", "question"} else {}

    def body(self, name: str, node: dict[str, Any]) -> Callable[[State], Awaitable[object]]:
        reader = Reader(self._schemas, None, self._source.at, self._schema)
        [kind] = node.keys() & {"agent", "tool", "question", "say", "hand_off"}
        key, default = {"agent": ("input", "{input}"), "tool": ("arguments", {})}.get(kind, (kind, ""))
        given = reader.read(node if key in node else {key: default}, key)
        agent = self._parts.agent(node["agent"]) if kind == "agent" else None
        tool, answer = self._tool(node) if kind == "tool" else None, self._type(node)
        self._uses[name] = {each.partition(".")[0] for each in reader.used} - {"input"}

        async def run(state: State) -> dict[str, Any]:
            look, refused = partial(self._needed, state), False
            if tool:
                try:
                    result = await step(tool, **filled(given, look))
                except StepRefused as refusal:
                    if "refused" not in node:
                        raise
                    result, refused = str(refusal), True
            elif kind == "hand_off":
                raise HandOff(given.text(look))
            else:
                text = given.text(look)
                result = await step(agent, text) if agent else await ask(text, answer) if kind == "question" else text
            return {"results": state.results | {name: result}, "text": written(result), "refused": refused}

        return run

    def edge(self, node: dict[str, Any]) -> str | Branch[State]:
        known = partial(self._source.known, names=[*self._nodes, END], kind="node")
        ways = node.get("next", END)
        if isinstance(ways, str):
            target = known(node, "next") if "next" in node else END
            if "refused" not in node:
                return target
            ways = [{"to": target}]
        labels = []
        for position, way in enumerate(ways):
            compared = conditions.comparisons(way)
            with self._source.at(way, "when"):
                if "when" in way:
                    conditions.check(self._source, way, self._schema(way["when"]))
                elif compared or position < len(ways) - 1:
                    raise ConfigError("This edge needs when: and what to compare. Only the last can do without.")
            words = [f"{key} {', '.join(each) if isinstance(each, list) else each}" for key, each in compared.items()]
            labels.append(f"{way['when']} {' and '.join(words)}" if words else "otherwise")
        targets: dict[str, str] = {"refused": known(node, "refused")} if "refused" in node else {}
        for label, way in zip(labels, ways, strict=True):
            targets.setdefault(label, known(way, "to"))

        def choose(state: State) -> str:
            if state.refused:
                return "refused"
            for label, way in zip(labels, ways, strict=True):
                value = _value(state, way["when"]) if "when" in way else None
                # What cannot be told must not fall through to a later edge, which may be the one that pays.
                if (verdict := conditions.holds(way, value)) is None:
                    return f"none, as {way['when']} is {written(value)[:80] or 'missing'}"
                if verdict:
                    return label
            return f"none, after {state.text[:80]}"

        return Branch(choose, targets)

    def refuse_names_that_come_later(self, graph: Graph[State]) -> None:
        ahead = {
            name: {edge} if isinstance(edge, str) else {*edge.targets.values(), graph.fallback or END}
            for name, edge in graph.edges.items()
        }
        for used in {each for names in self._uses.values() for each in names}:
            reached, fresh = set[str](), ahead[used]
            while fresh:
                reached |= fresh
                fresh = {after for each in fresh for after in ahead.get(each, ())} - reached
            for name in (name for name, names in self._uses.items() if used in names and name not in reached):
                with self._source.at(self._nodes, name):
                    raise ConfigError(f"{name} uses {{{used}}}, but {used} never runs before it. Change their order.")

    def _type(self, node: dict[str, Any]) -> Any:
        if "agent" in node:
            return self._parts.output(self._source.known(node, "agent", self._source.root.get("agents", ()), "agent"))
        with self._source.at(node, "answer"):
            return str if node.get("answer", "text") == "text" else type_of(node["answer"])

    def _tool(self, node: dict[str, Any]) -> Any:
        tool, given = self._parts.tool(node, "tool"), node.get("arguments", {})
        schema = tool.parameters.spec.parameters
        for name in given:
            with self._source.at(given, name):
                if name not in schema["properties"]:
                    raise ConfigError(f"{tool.name} has no parameter {name!r}. {nearest(name, schema['properties'])}")
        with self._source.at(node, "tool"):
            if missing := [name for name in schema.get("required", ()) if name not in given]:
                raise ConfigError(f"{tool.name} needs {', '.join(missing)}. Give that under arguments:")
            if tool.ends:
                raise ConfigError(f"{tool.name} ends an agent's run, but not a graph's. Use a say or hand_off node.")
        return tool

    def _schema(self, path: str) -> dict[str, Any]:
        """That of `node.field`. It is empty where only the run can tell, as for a tool's result."""
        name, *fields = path.split(".")
        if name not in self._schemas:
            raise ConfigError(f"There is no node {name!r:.80}. {nearest(name, self._schemas)}")
        schema = self._schemas[name]
        for each in fields:
            known = schema.get("properties", {})
            if schema and each not in known and not ("items" in schema and each.isdecimal()):
                raise ConfigError(f"{name} has no field {each!r:.80}. {nearest(each, known)}")
            schema = known.get(each, schema.get("items", {}))
        return schema

    def _needed(self, state: State, path: str) -> Any:
        """A node that has not run gives nothing, as in the first round of a cycle. So does an optional field."""
        value, name = _value(state, path), path.partition(".")[0]
        if value is None and (name == "input" or name in state.results) and not self._schemas[name]:
            raise StepFailed(f"{{{path}}} has no value. {name} is: {written(_value(state, name))[:200]}")
        return value


def _value(state: State, path: str) -> Any:
    name, *fields = path.split(".")
    value: Any = state.input if name == "input" else state.results.get(name)
    if fields and isinstance(value, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(value)
    for each in fields:
        if isinstance(value, list):
            value = value[int(each)] if each.isdecimal() and int(each) < len(value) else None
        else:
            value = value.get(each) if isinstance(value, dict) else None
    return value
