"""The tools that a target can reach, so that a misspelt name in a case is an error and not a pass."""

import functools
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..agent.agent import Agent
from ..agent.runnable import Runnable
from ..errors import ConfigError
from ..flows.graph_edges import nearest
from ..flows.workflow import Workflow
from ..models.model import Model
from ..tools.declare import Tool
from .cases import Case


def reach(target: Runnable[Any, Any]) -> dict[str, list[object]]:
    """Tools, agents, workflows and steps by name. A workflow lists none, so whatever its code refers to is followed."""
    found: dict[str, list[object]] = {}
    seen: dict[tuple[int, bool], object] = {}
    stack: list[tuple[Any, bool]] = [(target, False)]
    while stack:
        each, in_flow = stack.pop()
        if (id(each), in_flow) in seen or isinstance(each, str | bytes | int | float | Model | ModuleType | type):
            continue
        seen[id(each), in_flow], names, below = each, list[str](), list[Any]()
        if isinstance(each, Agent):
            names, below = [each.name], [*each._setup.toolbox.tools.values(), *each._setup.rule_tools.tools.values()]
            below += [each._setup.checks]
        elif isinstance(each, Workflow):
            nodes = getattr(each, "nodes", {})
            names, below = [each.name, *nodes], [*nodes.values(), each.function]
        elif isinstance(each, Tool):
            names, below = [each.name], [each.function]
        elif isinstance(each, FunctionType):
            if (each.__module__ or "").partition(".")[0] not in sys.stdlib_module_names:
                names = [each.__name__, *(code.co_name for code in _code(each.__code__))] if in_flow else []
                below = _referred(each)
        elif isinstance(each, MethodType):
            below = [each.__func__, each.__self__]
        elif isinstance(each, functools.partial):
            below = [each.func, each.args, each.keywords]
        elif isinstance(each, dict | list | tuple | set | frozenset):
            below = list(each.values() if isinstance(each, Mapping) else each)
        elif type(each).__module__.partition(".")[0] not in sys.stdlib_module_names - {"types"}:
            below = [inspect.getattr_static(each, "__dict__", None) and vars(each)]
        for name in names if each is not target else names[1:]:
            found.setdefault(name, []).append(each)
        in_flow = isinstance(each, Workflow) or (in_flow and not isinstance(each, Agent | Tool))
        stack += [(inner, in_flow) for inner in below]
    return found


def _code(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in _code(each))


def _referred(function: FunctionType) -> list[object]:
    names = {name for code in _code(function.__code__) for name in code.co_names}
    module = function.__module__ or ""
    # The runtime's own globals lead to every run in the process. Its patterns hold their agents in closures.
    is_ours = module.startswith("tightrein.") and not module.startswith("tightrein.apps")
    held = [value for value in map(function.__globals__.get, names) if not is_ours or isinstance(value, Tool)]
    held += [cell.cell_contents for cell in function.__closure__ or () if not repr(cell).endswith("empty>")]
    attributes = (inspect.getattr_static(each, name, None) for each in held if each is not None for name in names)
    return [*held, *attributes, function.__defaults__, function.__kwdefaults__]


def refuse_unknown(case: Case, found: dict[str, list[object]], extra: Collection[str]) -> None:
    for each in (*case.calls, *case.never, *case.results):
        if each.tool in extra:
            continue
        if each.tool not in found:
            known = [name for name, things in found.items() if not all(map(inspect.isfunction, things))]
            raise ConfigError(
                f"The case {case.name!r:.80} names {each.tool!r:.80}, which the target does not have. "
                f"{nearest(each.tool, known)} If it is made while the target runs, name it with --tool."
            )
        if tools := [tool for tool in found[each.tool] if isinstance(tool, Tool)]:
            takes = [name for tool in tools for name in tool.parameters.spec.parameters.get("properties", ())]
            if takes and (wrong := [name for name in each.arguments if name not in takes]):
                raise ConfigError(
                    f"In the case {case.name!r:.80}, {each.tool} takes no {wrong[0]!r:.80}. {nearest(wrong[0], takes)}"
                )
