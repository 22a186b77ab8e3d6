"""What an agent is made of, and the openings of its requests, which all of its runs share."""

import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..errors import ConfigError
from ..jsontext import to_text
from ..messages import ToolSpec
from ..models.model import Model
from ..models.prompt import Opening
from ..models.routing import Cascade, Role, Route, walk
from ..models.rules import Rules
from ..tools.code_hash import code_hash
from ..tools.declare import Tool, tool
from ..tools.toolbox import Toolbox
from .checks import Checks
from .context import Context
from .reader import read_result

DEFAULT_INSTRUCTIONS = (
    "Do not repeat an action that failed: try another way. Answer as soon as you have enough. "
    "If the material you have does not tell, say so instead of guessing."
)


@dataclass(frozen=True)
class Setup:
    route: Model | Route
    instructions: str
    toolbox: Toolbox
    checks: Checks
    context: Context
    _openings: dict[tuple[int, bool], Opening] = field(default_factory=dict)

    @cached_property
    def rule_tools(self) -> Toolbox:
        """Only a rule can call these."""
        return Toolbox(self._dispatch[0])

    @property
    def rule_specs(self) -> dict[int, ToolSpec]:
        """By the id of the function that a rule names."""
        return self._dispatch[1]

    @cached_property
    def role(self) -> Role:
        """That of a step which begins no plan."""
        output = self.checks.output
        return "classify" if output and output.is_choice and not self.toolbox.tools else "act"

    @cached_property
    def identity(self) -> str:
        """Differs between two agents that could answer the same input differently."""
        models = [
            (m.name, m.base_url, m.temperature, m.max_tokens) if isinstance(m, Model) else m.name
            for m in walk(self.route)
        ]
        rules = [repr(each) for each in walk(self.route) if isinstance(each, Rules)]
        validate, output = self.checks.validate, self.checks.output
        code = [each.code_hash for each in (*self.toolbox.tools.values(), *self.rule_tools.tools.values())]
        code += [code_hash("validate=", validate)] if validate else []
        code += [code_hash("check=", *each.checks) for each in walk(self.route) if isinstance(each, Cascade)]
        parts = [models, rules, code, self.instructions, self.toolbox.specs, output and output.schema]
        return hashlib.sha256(to_text(parts).encode()).hexdigest()

    def tools(self, has_handles: bool) -> Toolbox:
        return self._with_reader if has_handles else self.toolbox

    def openings(self, first_input: str) -> Callable[[Model, bool], Opening]:
        own: dict[tuple[int, bool], Opening] = {}

        def opening(model: Model, has_handles: bool) -> Opening:
            # The text protocol speaks the language of the agent's own instructions, or else the user's.
            by_input = model.uses_text and self.instructions in ("", DEFAULT_INSTRUCTIONS)
            made, key = own if by_input else self._openings, (id(model), has_handles)
            if key not in made:
                specs: tuple[Any, ...] = self.tools(has_handles).specs
                if len(specs) > (model.provider.most_tools or len(specs)):
                    specs = self.toolbox.specs
                schema = self.checks.output.schema if self.checks.output else None
                language_of = first_input if by_input else self.instructions
                made[key] = Opening(model, self.instructions, specs, language_of, schema)
            return made[key]

        return opening

    @cached_property
    def _with_reader(self) -> Toolbox:
        tools = self.toolbox.tools
        return Toolbox([*tools.values(), read_result]) if tools and read_result.name not in tools else self.toolbox

    @cached_property
    def _dispatch(self) -> tuple[list[Tool[..., Any]], dict[int, ToolSpec]]:
        calls = [call for route in walk(self.route) if isinstance(route, Rules) for call in route.calls]
        declared: dict[object, Tool[..., Any]] = {}
        specs = {}
        for pattern, function in calls:
            key = function if inspect.ismethod(function) else id(function)  # a method is made anew each time
            if key not in declared:
                declared[key] = function if isinstance(function, Tool) else tool(function)
            specs[id(function)] = spec = Toolbox([declared[key]]).specs[0]
            _refuse_unless_filled(spec, pattern)
        return list(declared.values()), specs


def _refuse_unless_filled(spec: ToolSpec, pattern: re.Pattern[str]) -> None:
    takes, required = spec.parameters.get("properties", {}), spec.parameters.get("required", ())
    if unknown := [name for name in pattern.groupindex if name not in takes]:
        raise ConfigError(
            f"A rule's pattern has the group {unknown[0]!r}, which the tool {spec.name!r} does not take. "
            f"It takes: {', '.join(takes) or 'nothing'}."
        )
    missing = [name for name in required if name not in pattern.groupindex]
    if missing and (pattern.groupindex or len(missing) > 1):
        raise ConfigError(
            f"A rule calls the tool {spec.name!r}, and nothing gives it {missing[0]!r}. "
            f"Use a pattern with a group for each required parameter: (?P<{missing[0]}>...)."
        )
