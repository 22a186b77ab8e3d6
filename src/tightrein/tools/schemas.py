"""Walks over a JSON Schema: tidying one for models, and the coercions that it makes safe."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from ..jsontext import read

_ONE = ("items", "additionalProperties")
_MANY = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "$defs", "definitions")
_KINDS: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}

Path = tuple[str | int, ...]


def _walk(node: Any, whole: bool = False) -> Iterator[dict[str, Any]]:
    """`whole` leaves out the branches that describe only a part of a value."""
    if isinstance(node, dict):
        yield node
        branches = _MANY if not whole else ("prefixItems", *("anyOf", "oneOf") * ("properties" not in node))
        children = [node.get(key) for key in _ONE]
        children += [child for key in branches for child in node.get(key, ())]
        children += [child for key in _NAMED for child in node.get(key, {}).values()]
        for child in children:
            yield from _walk(child, whole)


def tidy(schema: dict[str, Any], *, close: bool = False) -> dict[str, Any]:
    """A copy without titles, which cost tokens, and with `$ref` inlined, which some providers cannot follow.

    `close` refuses unknown fields wherever the schema lists fields and does not say.
    """
    definitions = schema.get("$defs", {})

    def copy(node: Any, inside: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        name = node.get("$ref", "").removeprefix("#/$defs/")
        if name in definitions and name not in inside:
            return copy(definitions[name] | {k: v for k, v in node.items() if k != "$ref"}, (*inside, name))
        new = {key: value for key, value in node.items() if key not in ("title", "$defs", "discriminator")}
        new |= {key: copy(node[key], inside) for key in _ONE if key in node}
        new |= {key: [copy(child, inside) for child in node[key]] for key in _MANY if key in node}
        if "properties" in node:
            new["properties"] = {key: copy(child, inside) for key, child in node["properties"].items()}
        return new

    tidied: dict[str, Any] = copy(schema, ())
    if definitions and any("$ref" in node for node in _walk(tidied)):
        tidied["$defs"] = {name: copy(node, tuple(definitions)) for name, node in definitions.items()}
    if close:
        for node in _walk(tidied, whole=True):
            if (node.get("properties") or node is tidied) and not node.keys() & {*_MANY, "$ref", "if"}:
                node.setdefault("additionalProperties", False)
    return tidied


def allows_extras(schema: dict[str, Any]) -> bool:
    return any("properties" in node and node.get("additionalProperties") for node in _walk(schema))


def misfits(value: Any, schema: Any, root: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Unknown fields, and booleans in the place of numbers."""
    if not isinstance(schema, dict):
        return
    schema = root.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"), schema)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        kind = {dict: "object", list: "array", bool: "boolean"}.get(type(value))
        fitting = [branch for branch in branches if branch.get("type", kind) == kind] or branches
        yield from min((list(misfits(value, branch, root, path)) for branch in fitting), key=len) if kind else ()
    elif isinstance(value, bool) and schema.get("type") in ("integer", "number", "string", "null"):
        yield path, f"Input should be a valid {schema['type']}, not a boolean"
    elif isinstance(value, list):
        for position, (item, field) in enumerate(zip(value, _items(schema), strict=False)):
            yield from misfits(item, field, root, (*path, position))
    elif isinstance(value, dict):
        fields, others = schema.get("properties", {}), schema.get("additionalProperties")
        for key, item in value.items():
            if key not in fields and "properties" in schema and not others:
                yield (*path, key), "Extra inputs are not permitted"
            else:
                yield from misfits(item, fields.get(key, others), root, (*path, key))


def coerce(value: Any, schema: Any) -> Any:
    """Mends a value that has one reading under the schema: "5" for 5, 5 for "5", JSON in a string, a needless null."""
    if not isinstance(schema, dict):
        return value
    branches = [branch for branch in schema.get("anyOf", ()) if branch != {"type": "null"}]
    if len(branches) == 1:
        return coerce(value, branches[0])
    kinds = _types(schema)
    if isinstance(value, str) and kinds and "string" not in kinds:
        try:
            decoded = read(value)
        except ValueError:
            return value
        if any(type(decoded) in _KINDS.get(kind, ()) for kind in kinds):
            value = decoded
    elif type(value) is int and set(kinds) <= {"string", "null"} and "string" in kinds:
        return str(value)
    if isinstance(value, list):
        return list(map(coerce, value, _items(schema)))
    if isinstance(value, dict):
        fields, required = schema.get("properties", {}), schema.get("required", ())
        return {
            key: coerce(item, fields.get(key, schema.get("additionalProperties")))
            for key, item in value.items()
            if item is not None or key in required or not _refuses_null(fields.get(key))
        }
    return value


def _items(schema: dict[str, Any]) -> Iterator[Any]:
    return chain(schema.get("prefixItems", ()), repeat(schema.get("items")))


def _types(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _refuses_null(schema: Any) -> bool:
    if isinstance(schema, dict) and "anyOf" in schema:
        return all(map(_refuses_null, schema["anyOf"]))
    return isinstance(schema, dict) and bool(_types(schema)) and "null" not in _types(schema)
