"""Fits a JSON Schema to the subset that a provider's structured output takes.

A rule that is left out moves into the description. The answer is still checked against the whole schema.
"""

from typing import Any, NamedTuple

from ..jsontext import to_text

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_SHAPE = {"type", "enum", "const", "properties", "required", "additionalProperties", "items", "anyOf", "oneOf"}
_UNSAID = _SHAPE | {"description", "title", "discriminator", "$defs", "$schema"}
_UNFIT = {"allOf", "prefixItems", "patternProperties"}


class Subset(NamedTuple):
    rules: frozenset[str]  # the keywords that it enforces, beyond a value's shape
    recursion: bool
    optional: int  # the most properties that may be left out; with none, they are made required
    unions: float
    properties: float
    choices: float  # enum values, over the whole schema
    depth: float


class _Unfit(Exception):
    pass


def fitted(schema: dict[str, Any], subset: Subset) -> dict[str, Any] | None:
    """None if the subset would shut out answers that the schema is there for, as with a dict of free keys."""
    fitter = _Fitter(schema.get("$defs", {}), subset)
    try:
        root = fitter.fit(fitter.target(schema["$ref"]) if "$ref" in schema else schema, (), 0)
    except _Unfit:
        return None
    if root.get("type") != "object" or any(count > getattr(subset, name) for name, count in fitter.counts.items()):
        return None
    return root | {"$defs": fitter.used} if fitter.used else root


class _Fitter:
    def __init__(self, definitions: dict[str, Any], subset: Subset) -> None:
        self._definitions, self._subset = definitions, subset
        self.used: dict[str, Any] = {}
        self.counts = dict.fromkeys(("optional", "unions", "properties", "choices"), 0)

    def target(self, reference: str) -> Any:
        if (found := self._definitions.get(reference.removeprefix("#/$defs/"))) is None:
            raise _Unfit
        return found

    def fit(self, node: Any, within: tuple[str, ...], depth: int) -> dict[str, Any]:
        if not isinstance(node, dict) or _UNFIT & node.keys() or depth > self._subset.depth:
            raise _Unfit
        if "$ref" in node:
            return self._reference(node["$ref"], within, depth)
        if options := node.get("anyOf") or node.get("oneOf"):
            fit: dict[str, Any] = {"anyOf": [self.fit(option, within, depth) for option in options]}
        elif "type" in node:
            fit = {key: node[key] for key in ("type", "enum", "const") if key in node}
        else:
            fit = _typed(node["enum"] if "enum" in node else [node["const"]] if "const" in node else [])
        types = fit["type"] if isinstance(fit.get("type"), list) else [fit.get("type")]
        self.counts["unions"] += "anyOf" in fit or len(types) > 1
        self.counts["choices"] += len(node.get("enum", ()))
        if "object" in types:
            fit |= self._object(node, within, depth + 1)
        if "array" in types:
            fit["items"] = self.fit(node.get("items"), within, depth + 1)
        rules = {key: value for key, value in node.items() if key not in _UNSAID}
        for key in list(rules):
            if "type" in fit and (key in self._subset.rules or (key == "format" and rules[key] in _FORMATS)):
                fit[key] = rules.pop(key)
        if description := f"{node.get('description', '')} {to_text(rules) if rules else ''}".strip():
            fit["description"] = description
        return fit

    def _reference(self, reference: str, within: tuple[str, ...], depth: int) -> dict[str, Any]:
        name = reference.removeprefix("#/$defs/")
        if name in within:
            if not self._subset.recursion:
                raise _Unfit
        elif name not in self.used:
            self.used[name] = self.fit(self.target(reference), (*within, name), depth)
        return {"$ref": reference}  # OpenAI refuses any keyword beside it

    def _object(self, node: dict[str, Any], within: tuple[str, ...], depth: int) -> dict[str, Any]:
        if node.get("additionalProperties", "properties" not in node) is not False:
            raise _Unfit
        given, required = node.get("properties", {}), node.get("required", [])
        properties = {name: self.fit(value, within, depth) for name, value in given.items()}
        if not self._subset.optional:
            # A default or an empty list can stand for "left out". Any other value would have to be made up.
            required = [n for n, v in given.items() if n in required or "default" in v or v.get("type") == "array"]
        self.counts["optional"] += len(given.keys() - set(required))
        self.counts["properties"] += len(given)
        return {"properties": properties, "required": list(required), "additionalProperties": False}


def _typed(values: list[Any]) -> dict[str, Any]:
    """An enum with its types named, which OpenAI asks of every schema."""
    names = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
    if not values or any(type(value) not in names for value in values):
        raise _Unfit
    types = list(dict.fromkeys(names[type(value)] for value in values))
    return {"type": types if len(types) > 1 else types[0], "enum": values}
