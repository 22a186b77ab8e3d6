"""`step`: a call that a workflow makes once, however often its body is rerun."""

import inspect
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

import msgspec

from ..agent.runnable import Runnable
from ..errors import ConfigError, StepFailed, StepRefused
from ..gate.effects import Action, ToolEffect, Unusable
from ..gate.frames import Frame, current
from ..gate.run import Run
from ..gate.tool_calls import call_tool
from ..images import Content
from ..journal.entries import Invocation, ToolResult
from ..jsontext import to_text
from ..masking import describe
from ..tools.declare import Tool, declared_within, is_async, tool
from ..tools.identity import checksum
from ..tools.parameters import Invalid
from ..tools.toolbox import bind_values
from .arguments import essence, is_data, shown
from .values import Codec, result_codec

P = ParamSpec("P")
R = TypeVar("R")
In = TypeVar("In")

_codecs: weakref.WeakKeyDictionary[Callable[..., Any], Codec] = weakref.WeakKeyDictionary()


@overload
def step(function: Runnable[In, R], input: In, /) -> Coroutine[Any, Any, R]: ...
@overload
def step(function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...
@overload
def step(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...
@overload
def step(function: Tool[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]: ...
def step(function: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
    """Calls a tool or function through the gate, and returns its result as the journal holds it. Await it.

    A tool keeps its effect, approval, retries and fallback. An agent or workflow runs as a child, and gives its output.
    Raises `StepFailed` if the call raised, and `StepRefused` if it raised `ToolError` or a person rejected it.
    """
    if not (callable(function) or isinstance(function, Runnable)):
        if inspect.iscoroutine(function):
            function.close()
        raise ConfigError(
            "step() takes a function and then its arguments, as in step(fetch, url), "
            f"but was given a {type(function).__name__}, as by step(fetch(url))."
        )
    return noting(_step, f"step({getattr(function, 'name', None) or _name(function)})", function, args, kwargs)


def noting(begin: Callable[..., Coroutine[Any, Any, R]], what: str, *args: Any) -> Coroutine[Any, Any, R]:
    """A coroutine that the workflow must await, since a forgotten one would silently do nothing."""
    frame = current.get()
    if frame is None or (unawaited := frame.unawaited) is None:
        return begin(*args)

    async def begun() -> R:
        unawaited.pop(token, None)
        return await begin(*args)

    unawaited[token := object()] = (work := begun()), what
    return work


async def _step(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frame = frame_for("step()")
    if isinstance(function, Runnable):
        return (await function.arun(*args, **kwargs)).output
    if isinstance(getattr(function, "__self__", None), Runnable):
        raise ConfigError(f"step() takes the agent or workflow itself, not its .{_name(function)}: step(agent, input).")
    declared = function if isinstance(function, Tool) else tool(function) if declared_within(function) else None
    name = declared.name if declared else _name(function)
    codec = _codec(function, name)
    present = partial(_present, codec, declared.check if declared else None)
    effect = (
        _of_tool(declared, args, kwargs, present) if declared else _of_function(function, name, args, kwargs, present)
    )
    effect.read_back = codec.load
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
    parameters, hidden = declared.parameters, {*declared.parameters.hidden, *declared.fixed}
    names = [name for name in parameters.spec.parameters.get("properties", ()) if name not in hidden]
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        raise ConfigError(f"step({declared.name}, ...) has too many arguments. It takes: {', '.join(names) or 'none'}.")
    given = dict(zip(names, args, strict=False)) | kwargs
    objects = {key: value for key, value in given.items() if key in parameters.untyped and not is_data(value)}
    for key, value in given.items():
        if isinstance(value, Iterator) and key not in objects:  # validation may read it twice
            given[key] = list(value)
    try:
        # JSON is the second way, since it would spoil bytes and secrets.
        values = parameters.accept(given) or parameters.validate(to_text(given | shown(objects)))
        effect = bind_values(declared, values | shown(objects), to_text(dict.fromkeys(given, 1)), present, objects)
    except Invalid as error:
        raise StepRefused(f"{declared.name}: {error}") from None
    if objects:
        identity = checksum(effect.call.identity, essence(objects))
        # Two objects that look alike here may give different results.
        effect.call, effect.cache = msgspec.structs.replace(effect.call, identity=identity), None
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
    given = {str(position): value for position, value in enumerate(args, 1)} | kwargs
    call = Invocation(name, shown(given), checksum(name, essence([fixed, given])), "plain", 0)

    async def awaited(value: Awaitable[Any]) -> Content:
        return present(await value)

    def run(_: object) -> Any:
        value = function(*args, **kwargs)
        return awaited(value) if inspect.isawaitable(value) else present(value)

    return ToolEffect(call, Action(run, is_async(function)), 60.0, False, None, None, True, None)


def _present(codec: Codec, check: Callable[[Any], object] | None, value: object) -> Content:
    if inspect.isgenerator(value):
        value = list(value)
    try:
        value = value.output if isinstance(value, Run) else value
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
