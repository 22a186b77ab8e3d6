"""An agent's tools, and the binding of a model's call to one of them."""

from __future__ import annotations  # or the closures in `_bind` would build theirs on every call

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import msgspec

from ..errors import ConfigError, ToolError
from ..gate.call import Call
from ..gate.effects import Action, Caching, ToolEffect, Unusable
from ..images import Content, content
from ..journal.entries import Invocation
from ..jsontext import to_text
from ..masking import describe
from ..messages import ToolCall
from .declare import Rule, Tool, tool
from .identity import identity
from .parameters import Invalid


class Toolbox:
    def __init__(self, tools: Iterable[Callable[..., Any]]) -> None:
        self.tools: dict[str, Tool[..., Any]] = {}
        specs = []
        for given in tools:
            declared = given if isinstance(given, Tool) else tool(given)
            if self.tools.setdefault(declared.name, declared) is not declared:
                raise ConfigError(f"Two tools are named {declared.name!r}. Rename one: tool(function, name=...).")
            try:
                specs.append(declared.parameters.spec)
            except NameError as error:
                raise ConfigError(
                    f"An annotation of the tool {declared.name!r} cannot be resolved: {error}. "
                    "Import that name at run time, not under TYPE_CHECKING."
                ) from None
        self.specs = tuple({spec.name: spec for spec in specs}.values())

    def bind(self, call: ToolCall, recorded: Invocation | None) -> ToolEffect | str:
        """The effect that a call asks for, or the reason, in words for the model, why it cannot be made."""
        declared = self.tools.get(call.name)
        if declared is None:
            return f"There is no tool {call.name!r:.100}. The tools are: {', '.join(self.tools) or 'none'}."
        if call.flaw:
            return call.flaw
        try:
            effect = _bind(declared, call.arguments)
            if recorded and recorded.identity != effect.call.identity and recorded.schema == effect.call.schema:
                # A default such as today's date or a fresh id comes out differently each time.
                again = _bind(declared, to_text(recorded.arguments))
                return again if again.call.identity == recorded.identity else effect
            return effect
        except Invalid as error:
            return str(error)
        except Exception as error:  # from the user's own validator
            return f"Invalid arguments, so the call was not run. {describe(error)}"


def _bind(declared: Tool[..., Any], arguments: str) -> ToolEffect:
    values = declared.parameters.validate(arguments)
    return bind_values(declared, values, arguments, partial(_present, declared.check))


def bind_values(
    declared: Tool[..., Any],
    values: dict[str, Any],
    arguments: str,
    present: Callable[[Any], Content],
    objects: dict[str, Any] | None = None,
) -> ToolEffect:
    """`values` were validated from the JSON `arguments`. `present` makes the result text.

    The tool gets `objects` as they are, in place of the values that stand for them.
    """
    parameters = declared.parameters
    shown = msgspec.json.decode(to_text(_laid_open(values)))
    same = identity(declared.name, values, arguments)
    invocation = Invocation(declared.name, shown, same, declared.effect, parameters.checksum)

    def action(rule: Rule, then: Callable[[Any], Content] | None = None) -> Action:
        def function(call: Call) -> Any:
            # Copies, so that a rule or a failed try cannot change what was approved and recorded.
            given = {key: copy.deepcopy(value) if _is_compound(value) else value for key, value in values.items()}
            given |= dict.fromkeys(parameters.hidden, call)
            if objects:
                given |= objects
            if rule.function is not declared.function:
                given |= declared.fixed  # a rule sees what a partial has fixed, too
            value = rule.function(**(given if rule.names is None else {k: given[k] for k in rule.names if k in given}))
            if then is None:
                return value
            return _after(value, then) if inspect.isawaitable(value) else then(value)

        return Action(function, rule.is_async)

    return ToolEffect(
        invocation,
        run=action(Rule(declared.function, None, declared.is_async), present),
        timeout=declared.timeout,
        approve=declared.approve if isinstance(declared.approve, bool) else action(declared.approve),
        require=action(declared.require) if declared.require else None,
        fallback=action(declared.fallback, present) if declared.fallback else None,
        repeat=declared.repeat,
        ends=declared.ends,
        cache=Caching(declared.code_hash, declared.cache, bool(parameters.hidden)) if declared.cache else None,
        keep=declared.keep,
        module=declared.__module__ or "",
    )


def _is_compound(value: object) -> bool:
    if type(value) in (str, int, float, bool):
        return False
    return isinstance(value, (dict, list, tuple, set)) or hasattr(value, "model_dump") or is_dataclass(value)


def _laid_open(value: Any) -> Any:
    """Every field that the tool will get. A model's own dump can leave out some that an approver must see."""
    if not _is_compound(value) or isinstance(value, set):
        return value
    if isinstance(value, list | tuple):
        return list(map(_laid_open, value))
    if getattr(value, "__pydantic_root_model__", False):
        return _laid_open(value.root)
    if is_dataclass(value):
        return {field.name: _laid_open(getattr(value, field.name)) for field in fields(value)}
    return {key: _laid_open(item) for key, item in (value.items() if isinstance(value, dict) else value)}


async def _after(value: Any, then: Callable[[Any], Content]) -> Content:
    return then(await value)


def _present(check: Callable[[Any], object] | None, value: object) -> Content:
    if inspect.isgenerator(value):
        value = list(value)  # the tool's body has not run until now
    try:
        checked = check(value) if check else None
        value = value if checked is None else checked
        return content("" if value is None else value)
    except Exception as error:
        why = str(error) if isinstance(error, ToolError) else describe(error)
        raise Unusable(f"The call ran, but its result cannot be used. {why}") from None
