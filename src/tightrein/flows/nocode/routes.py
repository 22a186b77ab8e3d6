"""A file's models and routes."""

from typing import TYPE_CHECKING, Any

from ...errors import ConfigError
from ...jsontext import to_text
from ...models.model import Model
from ...models.routing import Cascade, Fallback, FreshStart, Route, StepDown, Tiers
from ...models.rules import Rules, When
from ...money import Price
from .fields import pattern

if TYPE_CHECKING:
    from .parts import Parts

_OF_LISTS: dict[str, Any] = {"cascade": Cascade, "fallback": Fallback, "step_down": StepDown, "fresh_start": FreshStart}


def route(parts: "Parts", holder: Any, key: Any) -> Model | Route:
    source, spec = parts.source, holder[key]
    if isinstance(spec, str):
        with source.at(holder, key):
            if ":" in spec or not (named := source.root.get("models")):
                return Model(_located(parts, parts.text(holder, key)))
            return parts.model(source.known(holder, key, named, "model"))
    with source.at(spec):
        if "name" in spec:
            options = spec | {each: parts.secret(spec, each) for each in ("base_url", "api_key") if each in spec}
            if rate := parts.rate(spec):
                options["rate"] = rate
            if "price" in spec:
                with source.at(spec, "price"):
                    options["price"] = Price(**spec["price"])
            return Model(**options | {"name": _located(parts, parts.text(spec, "name"))})
        if "rules" in spec:
            rules: dict[When, object] = {}
            otherwise = route(parts, spec, "otherwise")
            for rule in spec["rules"]:
                with source.at(rule):
                    when, then = _rule(parts, rule)
                    Rules({when: then}, otherwise=otherwise)  # so that a mistake has this line
                    rules.setdefault(when, then)
            return Rules(rules, otherwise=otherwise)
        if "tiers" in spec:
            return Tiers(**{role: route(parts, spec["tiers"], role) for role in spec["tiers"]})
        [kind] = spec.keys() & _OF_LISTS.keys()
        options = {each: spec[each] for each in spec if each != kind}
        if "check" in spec:
            with source.at(spec, "check"):
                wanted = pattern(spec["check"])
            options["check"] = lambda answer: bool(wanted.search(to_text(answer)))
        made: Route = _OF_LISTS[kind](*(route(parts, spec[kind], n) for n in range(len(spec[kind]))), **options)
        return made


def _rule(parts: "Parts", rule: dict[str, Any]) -> tuple[When, object]:
    with parts.source.at(rule, "pattern"):
        when = (*rule.get("keywords", ()), *([pattern(rule["pattern"])] if "pattern" in rule else ()))
    if not when:
        raise ConfigError("A rule needs keywords or a pattern, to say when it applies.")
    if "tool" in rule:
        return when, parts.tool(rule, "tool")
    return when, route(parts, rule, "model") if "model" in rule else parts.text(rule, "answer")


def _located(parts: "Parts", name: str) -> str:
    return f"local:{parts.source.beside(name[6:]).absolute()}" if name.startswith("local:.") else name
