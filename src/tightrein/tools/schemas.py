"""Walks over a JSON Schema: tidying one for models, and the coercions that it makes safe."""

from collections.abc import Iterator
from typing import Any

from ..jsontext import read

_ONE = ("items", "additionalProperties")
_MANY = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "$defs")
_KINDS: dict[str, type | tuple[type, ...]] = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
}


def _walk(node: Any, skip: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        children = [node.get(key) for key in _ONE]
        children += [child for key in _MANY if key not in skip for child in node.get(key, ())]
        children += [child for key in _NAMED for child in node.get(key, {}).values()]
        for child in children:
            yield from _walk(child, skip)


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
        for node in _walk(tidied, skip=("allOf", "anyOf", "oneOf")):
            if (node.get("properties") or node is tidied) and not node.keys() & set(_MANY):
                node.setdefault("additionalProperties", False)
    return tidied


def allows_extras(schema: dict[str, Any]) -> bool:
    return any("properties" in node and node.get("additionalProperties") for node in _walk(schema))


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
        if any(isinstance(decoded, _KINDS.get(kind, ())) for kind in kinds):
            value = decoded
    elif type(value) is int and set(kinds) <= {"string", "null"} and "string" in kinds:
        return str(value)
    if isinstance(value, list):
        return [coerce(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        fields, required = schema.get("properties", {}), schema.get("required", ())
        return {
            key: coerce(item, fields.get(key, schema.get("additionalProperties")))
            for key, item in value.items()
            if item is not None or key in required or not _refuses_null(fields.get(key))
        }
    return value


def _types(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _refuses_null(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(_types(schema)) and "null" not in _types(schema)
