"""`@tool`: a function, what kind of effect it has, and the rules around it."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from ..durations import Duration, seconds
from ..errors import ConfigError
from ..gate.frames import current
from ..gate.stand_in import refuse_if_dry
from ..journal.entries import Effect, Ending
from .code_hash import code_hash
from .keep import project
from .parameters import Parameters, fixed_in, layers, parameters_of

P = ParamSpec("P")
R = TypeVar("R")


class Options(TypedDict, total=False):
    effect: Literal["read", "idempotent", "write"]
    approve: bool | Callable[..., object]
    require: Callable[..., object]
    check: Callable[[Any], object]
    fallback: Callable[..., object]
    cache: Duration | None
    keep: Sequence[str] | None
    timeout: float
    repeat: bool
    ends: Ending
    name: str
    description: str
    schema: Mapping[str, Any]


def is_async(function: Callable[..., object]) -> bool:
    function = function.function if isinstance(function, Tool) else function
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def declared_within(function: object) -> "Tool[..., Any] | None":
    """The tool under any partials and decorators, which must not shed its effect or its approval."""
    return next((layer for layer in layers(function) if isinstance(layer, Tool)), None)


def _is_path(path: object) -> bool:
    return isinstance(path, str) and all(path.split("."))


@dataclass(frozen=True)
class Rule:
    """A function that takes some of a tool's parameters by name. `names` is None if it takes them all."""

    function: Callable[..., Any]
    names: tuple[str, ...] | None
    is_async: bool


class Tool(Generic[P, R]):
    """A declared tool. Called outside a run, it is the plain function."""

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        if not callable(function) or isinstance(function, type):
            raise ConfigError(f"{function!r} is not a tool. Give a function, and give options by name: effect=...")
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options
        self.fixed = fixed_in(function)
        self.name: str = options.get("name") or getattr(getattr(function, "func", function), "__name__", "")
        self.effect: Effect = options.get("effect", "plain")
        self.is_async = is_async(function)
        self.timeout = options.get("timeout", 60.0)
        self.repeat = options.get("repeat", False)
        self.ends = options.get("ends")
        self.check = options.get("check")
        self._refuse_mistakes()
        cache, keep = options.get("cache"), options.get("keep")
        self.cache = 0.0 if cache is None else seconds(cache, f"In the tool {self.name!r}, cache=")
        self.keep = functools.partial(project, [path.split(".") for path in keep]) if keep else None
        approve = options.get("approve", self.effect == "write")
        self.approve = approve if isinstance(approve, bool) else self._rule("approve", approve)
        self.require = self._rule("require", options["require"]) if "require" in options else None
        self.fallback = self._rule("fallback", options["fallback"]) if "fallback" in options else None
        if getattr(function, "__qualname__", "").split(".")[-2:-1] == ["<locals>"]:
            # Postponed annotations may name locals, which can be seen only now. Other tools are read on first use.
            with contextlib.suppress(NameError):
                self.parameters  # noqa: B018

    @functools.cached_property
    def parameters(self) -> Parameters:
        return parameters_of(self.function, self.name, self.options.get("description"), self.options.get("schema"))

    @property
    def cache_identity(self) -> object:
        """What stands for this tool in the code hash of one that wraps or calls it."""
        return self.function

    @functools.cached_property
    def code_hash(self) -> str:
        """Taken once, on first use: a counter or a pool that the tool changes must not make it another tool."""
        return code_hash(self.name, self.function, self.check)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        frame = current.get()
        if self.effect == "write" and frame and frame.reentrant and frame.gate.is_workflow:
            raise ConfigError(
                f"{self.name} is a write, and {frame.owner} is rerun on resume, so a direct call could repeat it. "
                f"Use `await step({self.name}, ...)`."
            )
        if self.effect != "read":
            refuse_if_dry(self.name)
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        if instance is None or not hasattr(self.function, "__get__") or isinstance(self.function, functools.partial):
            return self
        return Tool(self.function.__get__(instance, owner), self.options)

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"

    def _refuse_mistakes(self) -> None:
        options, fallback, keep = self.options, self.options.get("fallback"), self.options.get("keep")
        spare = declared_within(fallback)
        mistakes = {
            f"has no option {', '.join(options.keys() - Options.__optional_keys__)}": (
                options.keys() - Options.__optional_keys__
            ),
            "needs a name of 1 to 64 ASCII letters, digits, _ or -: pass tool(function, name=...)": (
                not (isinstance(self.name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", self.name))
            ),
            f'has effect={self.effect!r}: use "read", "idempotent" or "write"': (
                options.get("effect", "read") not in ("read", "idempotent", "write")
            ),
            f'has ends={self.ends!r}: use "done" or "handed_off"': self.ends not in (None, "done", "handed_off"),
            f"has timeout={self.timeout!r}: give a positive number of seconds": (
                not (isinstance(self.timeout, int | float) and self.timeout > 0)
            ),
            "needs a plain function as its check=, not an async one": (
                self.check is not None and (not callable(self.check) or is_async(self.check))
            ),
            'has cache=, but only a read can be cached: declare effect="read" if it changes nothing': (
                options.get("cache") is not None and self.effect != "read"
            ),
            f'has keep={keep!r}: give a list of fields, such as ["id", "items.sku"]': (
                keep is not None and not (isinstance(keep, list | tuple) and keep and all(map(_is_path, keep)))
            ),
            "needs a mapping as its schema=": not isinstance(options.get("schema", {}), Mapping),
            "is an async generator, whose body would never run: return a list": (
                inspect.isasyncgenfunction(self.function)
            ),
            "is a write, so it cannot have a fallback: one that failed may still have happened": (
                fallback and self.effect == "write"
            ),
            "has a fallback that is a write or needs approval, which would run here without it": (
                spare and (spare.effect == "write" or spare.approve or spare.require)
            ),
        }
        for mistake, made in mistakes.items():
            if made:
                raise ConfigError(f"The tool {self.name!r} {mistake}.")

    def _rule(self, option: str, function: object) -> Rule:
        if not callable(function):
            raise ConfigError(f"The tool {self.name!r} has {option}={function!r}. Give a function.")
        known = {*inspect.signature(self.function).parameters, *self.options.get("schema", {}).get("properties", ())}
        wanted = inspect.signature(function).parameters.values()
        rule = Rule(function, None, is_async(function))
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted):
            return rule
        for parameter in wanted:
            # A default does not excuse a name in a guard: `lambda amout=0: ...` would wave every call through.
            if parameter.name not in known and (option != "fallback" or parameter.default is parameter.empty):
                raise ConfigError(
                    f"{option}= of the tool {self.name!r} takes {parameter.name!r}, which the tool does not. "
                    f"It can take: {', '.join(sorted(known)) or 'nothing'}."
                )
        return replace(rule, names=tuple(parameter.name for parameter in wanted))


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Declares a tool. Its schema comes from the function's signature and docstring.

        @tool(effect="write", approve=lambda amount: amount >= 200)
        def refund(order_id: str, amount: Decimal) -> str:
            '''Pay an order back.'''

    Args:
        effect: "read" runs in parallel and is retried. "idempotent" is retried with the same `Call.key`. "write" is
            never retried and needs approval. Left out, the tool is never retried and needs none.
        approve: Whether a person must approve a call, or a function of any of its parameters that says.
        require: A function of any of its parameters that refuses a call before anyone is asked, by raising
            `ToolError` or returning False.
        check: Takes the result and returns what the model sees instead, or None to keep it. Raises to refuse it.
        fallback: A function of any of its parameters, whose result is used once the tool's tries are spent.
        cache: How long a read's result answers for identical calls in the same scope: "24h", seconds or a timedelta.
        keep: The fields of a JSON result that the model is shown, such as ["id", "items.sku"]. All of it is recorded.
        timeout: Seconds for one try. The default is 60.
        repeat: Lets identical calls run, and exempts them from loop detection: for polling and paging.
        ends: Ends the run as "done" or "handed_off" when the tool succeeds, with its result as the text.
        name: Replaces the function's name.
        description: Replaces the docstring.
        schema: A JSON Schema for the arguments, in place of the signature's.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if inner := declared_within(function):
        return Tool(inner.function if inner is function else function, inner.options | options)
    return Tool(function, options)
