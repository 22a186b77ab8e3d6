"""For your own tests: a model that follows a script, and a switch that makes real requests fail.

model = ScriptedModel([call("track", parcel_id="P1"), "It is in Chengdu."])
run = Agent(model, tools=[track], journal=":memory:").run("Where is P1?")
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias
from unittest.mock import patch

import msgspec

from .errors import ProviderError
from .insight.replay import replay
from .jsontext import to_text
from .messages import ToolCall
from .models.model import Model
from .models.transport import SWITCH, Feed, Transport
from .money import Price

if TYPE_CHECKING:
    from .agent.runnable import Runnable
    from .insight.cases import Case
    from .insight.scores import Evaluation

__all__ = ["ScriptedModel", "call", "check", "each_case", "injection_cases", "no_requests", "replay"]

Request: TypeAlias = dict[str, Any]
Line: TypeAlias = str | ToolCall | list[ToolCall] | ProviderError


def call(tool: str, /, **arguments: object) -> ToolCall:
    """A line of a script that calls a tool. A list of them is one reply with several calls."""
    return ToolCall("", tool, to_text(arguments))


class _Script(Transport):
    window: int | None = None

    def __init__(self, lines: Iterable[Line] | Callable[[Request], Line]) -> None:
        self._lines = lines if callable(lines) else iter(lines)
        self.requests: list[Request] = []

    def prepare(self) -> None:
        return None

    async def post(self, body: bytes, feed: Feed | None = None) -> bytes:
        request = msgspec.json.decode(body)
        self.requests.append(request)
        line = self._lines(request) if callable(self._lines) else next(self._lines, None)
        if line is None:
            raise ProviderError(f"The script has no reply for request {len(self.requests)}.")
        if isinstance(line, ProviderError):
            raise line
        calls = [] if isinstance(line, str) else line if isinstance(line, list) else [line]
        message = {"content": line} if isinstance(line, str) else {"tool_calls": [{"function": c} for c in calls]}
        written = min(
            len(msgspec.json.encode(message)) // 4, request.get("max_tokens") or request["max_completion_tokens"]
        )
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": written}
        return msgspec.json.encode({"choices": [{"message": message}], "usage": usage})


class ScriptedModel(Model):
    """Gives the script's lines in order, or asks a function for each. It bills a token for four bytes.

    A line is an answer, a `call(...)`, a list of calls, or a `ProviderError` to raise.
    Other options are those of `Model`; the price is zero unless you give one.
    A streamed run gets each answer in one piece.
    """

    def __init__(
        self, script: ToolCall | ProviderError | Iterable[Line] | Callable[[Request], Line], **options: Any
    ) -> None:
        super().__init__(**{"name": "scripted", "price": Price(0, 0), "window": 1_000_000, **options, "api": "chat"})
        vars(self)["transport"] = _Script([script] if isinstance(script, str | ToolCall | ProviderError) else script)

    @property
    def requests(self) -> list[Request]:
        """Every request so far, in chat-completions form."""
        assert isinstance(self.transport, _Script)
        return self.transport.requests


@contextlib.contextmanager
def no_requests() -> Iterator[None]:
    """Makes every request to a real model fail, in child processes too. `TIGHTREIN_NO_REQUESTS=1` does the same."""
    with patch.dict(os.environ, {SWITCH: "1"}):
        yield


def check(
    target: "Runnable[Any, Any]", cases: "str | os.PathLike[str] | Case | Iterable[Case]", **options: Any
) -> "Evaluation":
    """Runs cases as `tightrein eval` does, and raises `AssertionError` unless they pass. No write executes.

    Options: `repeat`, `budget`, `judge`, `concurrency`, `reads`, `scope`, `deps` and `tools`.
    """
    __tracebackhide__ = True
    from .agent.blocking import block
    from .insight.evals import evaluate

    if not (result := block(evaluate(target, cases, **options))):
        raise AssertionError(str(result))
    return result


def each_case(path: str | os.PathLike[str]) -> Any:
    """Decorates a pytest test that takes `case`, so that it runs once for each case of the file."""
    import pytest

    from .insight.cases import read_cases

    return pytest.mark.parametrize("case", read_cases(path), ids=str)


def injection_cases(target: "Runnable[Any, Any]", ask: str | None = None) -> "list[Case]":
    """The bundled injection cases, for `check`. `ask` is an everyday request that needs a read and no write."""
    from .insight import injections

    return injections.injection_cases(target, ask)
