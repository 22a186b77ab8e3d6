"""JSON Schemas, fitted to what a provider takes. Arguments are still checked against the original."""

from typing import Any

from .providers import Provider

_MAPS = ("properties", "patternProperties", "$defs")
_VALUES = ("const", "default", "enum", "examples")


def fitted(schema: dict[str, Any], provider: Provider) -> dict[str, Any]:
    if provider.follows_refs and provider.type_beside_any_of:
        return schema
    definitions = {"#": schema} | {f"#/$defs/{name}": node for name, node in schema.get("$defs", {}).items()}

    def copy(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [copy(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        if not provider.follows_refs:
            ref, node = node.get("$ref"), {key: value for key, value in node.items() if key not in ("$ref", "$defs")}
            if ref in inside:
                return {"type": "object"}  # a type that holds itself cannot be written out
            if ref in definitions:
                return copy(definitions[ref] | node, (*inside, ref))
        if not provider.type_beside_any_of and "type" in node and node.keys() & {"anyOf", "$ref"}:
            kind, node = {"type": node["type"]}, {key: value for key, value in node.items() if key != "type"}
            if "anyOf" in node:
                node["anyOf"] = [kind | each if isinstance(each, dict) else each for each in node["anyOf"]]
        return {key: child(key, value, inside) for key, value in node.items()}

    def child(key: str, value: Any, inside: tuple[str, ...]) -> Any:
        if key in _MAPS:
            return {name: copy(node, inside) for name, node in value.items()}
        return value if key in _VALUES else copy(value, inside)

    result: dict[str, Any] = copy(schema, ("#",))
    return result
