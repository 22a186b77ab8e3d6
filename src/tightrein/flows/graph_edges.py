"""A graph's edges: what they can be, the mistakes that they can hold, and their picture."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final, Generic, TypeAlias, TypeVar

from ..errors import ConfigError
from ..tools.declare import is_async

S = TypeVar("S")

END: Final = "END"


@dataclass(frozen=True, init=False)
class Branch(Generic[S]):
    """A conditional edge. `choose` takes the state and returns one of `targets`, or one of its keys.

    Branch(lambda ticket: ticket.kind, ["refund", "policy"])
    Branch(lambda draft: draft.score >= 8, {True: END, False: "rewrite"})
    """

    choose: Callable[[S], object]
    targets: Mapping[Any, str]

    def __init__(self, choose: Callable[[S], object], targets: Iterable[str] | Mapping[Any, str]) -> None:
        if not callable(choose) or is_async(choose):
            raise ConfigError("A Branch takes a plain function of the state. Ask a model in a node, and keep its word.")
        if isinstance(targets, str) or not isinstance(targets, Iterable):
            raise ConfigError(f"A Branch takes a list or a dict of targets, not {targets!r:.80}.")
        named = dict(targets) if isinstance(targets, Mapping) else {target: target for target in targets}
        object.__setattr__(self, "choose", choose)
        object.__setattr__(self, "targets", MappingProxyType(named))

    def target(self, choice: object) -> str | None:
        try:
            return self.targets.get(choice) or self.targets.get(getattr(choice, "value", choice))  # an enum's
        except TypeError:  # a list, say
            return None


Edges: TypeAlias = Mapping[str, str | Branch[Any]]


def mistakes(nodes: Collection[str], edges: Edges, start: str | None, fallback: str | None) -> list[str]:
    """All that is wrong with the shape. Paths are followed only once every name is right."""
    if found := list(_wrong_names(nodes, edges, start, fallback)):
        return found
    assert start
    ahead: dict[str, list[str]] = {name: [] for name in [*nodes, END]}
    behind: dict[str, list[str]] = {name: [] for name in ahead}
    for source, _, target in _arrows(edges):
        ahead[source].append(target)
        behind[target].append(source)  # the fallback is no way to the end: a run may never take it
    if fallback:
        for source, edge in edges.items():
            ahead[source] += [fallback] if isinstance(edge, Branch) else []
    reached, ending = _reach(start, ahead), _reach(END, behind)
    found = [
        f"Nothing leads from the start to {name!r}. Add an edge, or remove it." for name in nodes if name not in reached
    ]
    if trapped := ", ".join(repr(name) for name in nodes if name not in ending):
        found.append(f"No path leads from {trapped} to END. Add a Branch that can leave.")
    return found


def nearest(name: object, known: Collection[str]) -> str:
    folded = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(str(name).casefold(), folded, 1)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"There are: {', '.join(known) or 'none'}."


def mermaid(nodes: Iterable[str], edges: Edges, start: str, fallback: str | None) -> str:
    # A name is only ever a quoted label, since as an id it could be a keyword or hold syntax.
    ids = {name: f"n{number}" for number, name in enumerate(nodes, 1)}
    lines = ['first(["START"])', *(f"{id}[{_quoted(name)}]" for name, id in ids.items()), 'last(["END"])']
    ids[END] = "last"
    lines.append(f"first --> {ids[start]}")
    for source, label, target in _arrows(edges):
        arrow = "-->" if label is None else "-.->" if label == target else f"-.->|{_quoted(label)}|"
        lines.append(f"{ids[source]} {arrow} {ids[target]}")
    if fallback:
        branching = (source for source, edge in edges.items() if isinstance(edge, Branch))
        lines += [f'{ids[source]} -.->|"anything else"| {ids[fallback]}' for source in branching]
    return "\n    ".join(["flowchart TD", *lines])


def _wrong_names(nodes: Collection[str], edges: Edges, start: str | None, fallback: str | None) -> Iterator[str]:
    if start is None:
        yield f"It has no start. Pass start= with one of its nodes: {', '.join(nodes) or 'it has none'}."
    for option, name in (("start", start), ("fallback", fallback)):
        if name is not None and not (isinstance(name, str) and name in nodes):
            yield f"{option}={name!r:.80} is not a node. {nearest(name, nodes)}"
    for source, edge in edges.items():
        if source not in nodes:
            yield f"An edge leaves {source!r:.80}, which is not a node. {nearest(source, nodes)}"
        if not isinstance(edge, str | Branch):
            yield f"The edge from {source!r} is {edge!r:.80}. Give a node's name, END or Branch(function, targets)."
    for source, _, target in _arrows(edges):
        if target != END and not (isinstance(target, str) and target in nodes):
            hint = nearest(target, [*nodes, END])
            yield f"The edge from {source!r} leads to {target!r:.80}, which is not a node. {hint}"
    for name in nodes:
        if name not in edges or getattr(edges[name], "targets", None) == {}:
            yield f"{name!r} has no way out. Give it an edge, to END if it is the last."


def _arrows(edges: Edges) -> Iterator[tuple[str, str | None, str]]:
    """Source, label and target. A fixed edge has no label."""
    for source, edge in edges.items():
        if isinstance(edge, Branch):
            yield from ((source, str(getattr(key, "value", key)), target) for key, target in edge.targets.items())
        elif isinstance(edge, str):
            yield source, None, edge


def _reach(origin: str, neighbours: dict[str, list[str]]) -> set[str]:
    seen, open = {origin}, [origin]
    while open:
        fresh = set(neighbours[open.pop()]) - seen
        seen |= fresh
        open += fresh
    return seen


def _quoted(text: str) -> str:
    # Mermaid reads "direction TB" even between quotes, and underscores around a word as emphasis.
    escaped = re.sub(r"[^\w ]|(?<=direction) |\b_|_\b", lambda mark: f"#{ord(mark[0])};", text)
    return f'"{escaped if escaped.strip() else "#32;"}"'
