"""`step`: a call that a workflow makes once, however often its body is rerun."""

import inspect
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

import msgspec

from ..agent.runnable import Runnable
from ..errors import ConfigError, StepFailed, StepRefused
from ..gate.frames import Frame, current
from ..gate.tool_calls import Action, ToolEffect, Unusable, call_tool
from ..images import Content
from ..journal.entries import Invocation, ToolResult
from ..jsontext import to_text
from ..masking import describe
from ..tools.declare import Tool, declared_within, is_async, tool
from ..tools.identity import checksum
from ..tools.parameters import Invalid
from ..tools.toolbox import bind_values
from .values import Codec, result_codec

P = ParamSpec("P")
R = TypeVar("R")
In = TypeVar("In")

_codecs: weakref.WeakKeyDictionary[Callable[..., Any], Codec] = weakref.WeakKeyDictionary()


@overload
async def step(function: Runnable[In, R], input: In, /) -> R: ...
@overload
async def step(function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
async def step(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
async def step(function: Tool[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
async def step(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a tool or function through the gate, and returns its result as the journal holds it.

    A tool keeps its effect, approval, retries and fallback. An agent or workflow runs as a child, and gives its output.
    Raises `StepFailed` if the call raised, and `StepRefused` if it raised `ToolError` or a person rejected it.
    """
    frame = frame_for("step()")
    if isinstance(function, Runnable):
        return (await function.arun(*args, **kwargs)).output
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise ConfigError(
            f"step() takes a function and then its arguments, as in step(fetch, url), not {function!r:.80}."
        )
    declared = function if isinstance(function, Tool) else tool(function) if declared_within(function) else None
    name = declared.name if declared else _name(function)
    codec = _codec(function, name)
    present = partial(_present, codec, declared.check if declared else None)
    effect = (
        _of_tool(declared, args, kwargs, present) if declared else _of_function(function, name, args, kwargs, present)
    )
    result = await frame.take(effect.call, lambda key, call: call_tool(frame.gate, key, replace(effect, call=call)))
    return value_of(result, name, codec)


def frame_for(what: str) -> Frame:
    if (frame := current.get()) is None:
        raise ConfigError(f"{what} works only inside a run. Put it in an async function under @workflow, and run that.")
    return frame


def value_of(result: ToolResult, name: str, codec: Codec) -> Any:
    if result.outcome == "ok":
        try:
            return codec.load(result.text)
        except ValueError as error:
            raise StepFailed(f"The recorded result of {name} does not fit its annotation: {error}") from None
    kind = StepRefused if result.outcome in ("error", "rejected") else StepFailed
    failure = kind(result.text if kind is StepRefused else f"{name} failed. {result.text}")
    failure.step, failure.rejected = result.step, result.outcome == "rejected"
    raise failure


def _of_tool(
    declared: Tool[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], present: Callable[[Any], Content]
) -> ToolEffect:
    hidden = {*declared.parameters.hidden, *declared.fixed}
    signature = inspect.signature(declared.function).parameters
    names = [name for name in declared.parameters.spec.parameters.get("properties", ()) if name not in hidden]
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        raise ConfigError(f"step({declared.name}, ...) has too many arguments. It takes: {', '.join(names) or 'none'}.")
    given = dict(zip(names, args, strict=False)) | kwargs
    arguments = to_text(given)
    try:
        values = declared.parameters.validate(arguments)
        # JSON would turn a date into a string, with no annotation to turn it back.
        values |= {
            k: v for k, v in given.items() if k in signature and signature[k].annotation is inspect.Parameter.empty
        }
        effect = bind_values(declared, values, arguments, present)
    except Invalid as error:
        raise StepRefused(f"{declared.name}: {error}") from None
    # An explicit step is never merged with another, and its result is JSON where a model's is text.
    effect.repeat, effect.keep = True, None
    effect.cache = effect.cache and effect.cache._replace(code=f"{effect.cache.code} step")
    return effect


def _of_function(
    function: Callable[..., Any],
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    present: Callable[[Any], Content],
) -> ToolEffect:
    """Its arguments reach it as they are, so they need not be JSON."""
    fixed = (function.args, function.keywords) if isinstance(function, partial) else ()
    shown = {str(position): value for position, value in enumerate(args, 1)} | kwargs
    call = Invocation(name, _shown(shown), checksum(name, [fixed, shown]), "plain", 0)

    async def awaited(value: Awaitable[Any]) -> Content:
        return present(await value)

    def run(_: object) -> Any:
        value = function(*args, **kwargs)
        return awaited(value) if inspect.isawaitable(value) else present(value)

    return ToolEffect(call, Action(run, is_async(function)), 60.0, False, None, None, True, None)


def _shown(arguments: dict[str, Any]) -> dict[str, Any]:
    """For a person to read. An object such as a client is named, not laid open: it may hold a key, or be used up."""

    def named(value: Any) -> Any:
        return value.model_dump() if hasattr(value, "model_dump") else f"<{type(value).__name__}>"

    shown = {}
    for key, value in arguments.items():
        try:
            text = msgspec.json.encode(value, enc_hook=named)
            shown[key] = msgspec.json.decode(text) if len(text) <= 2_000 else f"{text[:2_000].decode(errors='ignore')}…"
        except (TypeError, ValueError, RecursionError):
            shown[key] = f"<{type(value).__name__}>"
    return shown


def _present(codec: Codec, check: Callable[[Any], object] | None, value: object) -> Content:
    if inspect.isgenerator(value):
        value = list(value)
    try:
        checked = check(value) if check else None
        return Content(codec.dump(value if checked is None else checked))
    except Exception as error:
        raise Unusable(f"The call ran, but its result cannot be used. {describe(error)}") from None


def _name(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _codec(function: Callable[..., Any], name: str) -> Codec:
    key = getattr(function, "__func__", function)
    try:
        return _codecs.get(key) or _codecs.setdefault(key, result_codec(function, name))
    except TypeError:  # a built-in, which takes no weak reference
        return result_codec(function, name)
