import asyncio
import functools
import inspect
import socket

import pytest

from tightrein import Agent, ConfigError, hand_off, tool
from tightrein.testing import ScriptedModel, call


def pay(order: str, amount: int = 1):
    """Pays."""
    return f"{order} {amount}"


async def later(value):
    return value


async def stream():
    yield 1


def connect(to: socket.socket): ...
def many(*orders: str): ...
def positional(order, /): ...


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


write = tool(pay, effect="write", approve=lambda amount: amount >= 200)


def test_outside_a_run_a_tool_is_the_plain_function():
    assert write("A1", amount="unchecked") == "A1 unchecked"
    assert (write.__name__, write.__doc__, inspect.signature(write)) == ("pay", "Pays.", inspect.signature(pay))
    assert asyncio.run(tool(effect="read")(later)(3)) == 3


def test_a_tool_without_self_can_be_a_class_attribute():
    class Desk:
        small = tool(functools.partial(pay, amount=2))

    assert Desk().small("A1") == "A1 2"


@pytest.mark.parametrize(
    ("function", "options", "told"),
    [
        ("read", {}, "is not a tool"),
        (dict, {}, "is not a tool"),
        (lambda: 1, {}, "name="),
        (pay, {"name": "退款"}, "ASCII"),
        (pay, {"name": 5}, "ASCII"),
        (pay, {"efect": "read"}, "no option efect"),
        (pay, {"effect": "delete"}, '"idempotent"'),
        (pay, {"ends": "failed"}, '"handed_off"'),
        (pay, {"timeout": 0}, "positive"),
        (pay, {"timeout": "5"}, "positive"),
        (pay, {"check": later}, "check="),
        (pay, {"check": True}, "check="),
        (pay, {"approve": None}, "Give a function"),
        (pay, {"approve": lambda amout=0: False}, "'amout'.*amount, order"),
        (pay, {"require": lambda id: None}, "'id'"),
        (pay, {"effect": "write", "fallback": pay}, "cannot have a fallback"),
        (pay, {"effect": "read", "fallback": write}, "fallback that is a write"),
        (pay, {"effect": "read", "fallback": functools.partial(write, amount=1)}, "fallback that is a write"),
        (pay, {"schema": "{}"}, "mapping"),
        (pay, {"schema": {"properties": {"order": {"type": "text"}}}}, r"wrong at \$.properties.order.type"),
        (pay, {"schema": {"properties": {"id": {}}}}, "needs 'order'"),
        (stream, {}, "async generator"),
        (connect, {}, "deps="),
        (many, {}, "named arguments only"),
        (positional, {}, "named arguments only"),
    ],
)
def test_a_mistake_in_a_declaration_is_named_before_any_run(function, options, told):
    with pytest.raises(ConfigError, match=told):
        Agent(ScriptedModel([]), tools=[tool(function, **options)])


def test_two_tools_cannot_share_a_name():
    with pytest.raises(ConfigError, match="Two tools are named 'pay'"):
        Agent(ScriptedModel([]), tools=[pay, write])


@pytest.mark.parametrize(
    ("wrapped", "arguments", "status"),
    [
        (tool(write, timeout=5), {"amount": 500}, "waiting"),
        (logged(write), {"amount": 500}, "waiting"),
        (logged(write), {"amount": 5}, "done"),
        (functools.partial(write, amount=500), {}, "waiting"),
        (functools.partial(write, amount=5), {}, "done"),
    ],
)
def test_a_write_keeps_its_approval_rule_under_a_partial_or_a_decorator(wrapped, arguments, status):
    run = Agent(ScriptedModel([call("pay", order="A1", **arguments), "ok"]), tools=[wrapped]).run("go")
    assert run.status == status
    assert run.steps[0].calls[0].status == ("ok" if status == "done" else "waiting")


def test_a_decorator_cannot_show_the_model_what_a_partial_fixed():
    model = ScriptedModel("ok")
    Agent(model, tools=[tool(logged(functools.partial(pay, amount=5)), name="pay")]).run("go")
    assert list(model.requests[0]["tools"][0]["function"]["parameters"]["properties"]) == ["order"]


def test_hand_off_ends_the_run_with_its_reason():
    run = Agent(ScriptedModel(call("hand_off", reason="No such order.")), tools=[hand_off]).run("go")
    assert (run.status, run.reason) == ("handed_off", "No such order.")
