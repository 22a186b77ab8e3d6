"""What a tool computes with: its code and the values bound into it, as a hash that is equal in every process."""

import copyreg
import dis
import hashlib
import logging
import secrets
import threading
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

log = logging.getLogger("tightrein")


def code_hash(name: str, *functions: object) -> str:
    try:
        return _hash([(each, type(each).__call__) for each in functions if each is not None], {})
    except Exception as error:  # a connection, say: nothing tells it from another, so it equals none
        log.warning(
            f"The tool {name!r} holds a value that cannot be compared ({error}), so no other process or declaration "
            "shares its cached results. Give the object that holds the value a cache_identity attribute."
        )
        return secrets.token_hex(16)


def _hash(value: Any, seen: dict[int, tuple[object, str]]) -> str:
    if type(value) in _SCALARS:
        return repr(value)
    if id(value) not in seen:
        seen[id(value)] = value, "cycle"  # holds the value, so that its id is not used again
        parts = [_hash(part, seen) for part in _parts(value)]
        form = f"{type(value).__name__}{sorted(parts) if type(value) in (set, frozenset) else parts}"
        seen[id(value)] = value, hashlib.blake2b(form.encode(), digest_size=16).hexdigest()
    return seen[id(value)][1]


def _parts(value: Any) -> Iterable[object]:
    if type(value) in (dict, list, tuple, set, frozenset):
        return list(value.items() if type(value) is dict else value)
    if isinstance(value, CodeType):  # without its place in the file, so that a new comment changes nothing
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        named = [_global(value, name) for name in _global_names(value.__code__)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, named
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type):
        own = vars(value).items() if "<locals>" in value.__qualname__ else ()  # one function's classes share a name
        return value.__module__, value.__qualname__, {k: v for k, v in own if _is_data(v) or type(v) is FunctionType}
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, _LOCKS):
        return ()
    if hasattr(value, "cache_identity"):
        return type(value), value.cache_identity
    # The state that `copy` would carry over.
    reduce = copyreg.dispatch_table.get(type(value))
    state = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(state, str):
        return getattr(value, "__module__", None), state, getattr(value, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _global(function: FunctionType, name: str) -> object:
    value = function.__globals__.get(name)
    if callable(value) and hasattr(value, "__qualname__"):
        return value if value.__module__ == function.__module__ else (value.__module__, value.__qualname__)
    if _is_data(value) or isinstance(value, ModuleType | PurePath) or hasattr(value, "cache_identity"):
        return value
    # Most are clients and loggers, whose insides differ in each process.
    settings = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_" and type(v) in _SCALARS}
    return PurePath(function.__code__.co_filename).name, type(value), settings


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def _is_data(value: Any) -> bool:
    if type(value) in (dict, list, tuple, set, frozenset):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    return type(value) in _SCALARS
