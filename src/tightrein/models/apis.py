"""What goes with each wire format, whoever serves it."""

import importlib
from collections.abc import Mapping
from typing import NamedTuple

from .providers import Api, Provider
from .wire import Wire


class ApiFacts(NamedTuple):
    module: str
    wire_class: str
    marker: bytes  # what every reply holds, and an error under status 200 does not
    cap_parameters: tuple[str, ...] = ()  # none, where it is the provider's row that knows
    least_cap: int = 1
    headers: Mapping[str, str] = {}

    def wire(self, name: str, model_id: str, provider: Provider) -> Wire:
        module = importlib.import_module(f".{self.module}", __package__)  # only the format in use is loaded
        wire: Wire = getattr(module, self.wire_class)(name, model_id, provider)
        return wire


APIS: dict[Api, ApiFacts] = {
    "chat": ApiFacts("chat", "ChatWire", b'"choices"'),
    "responses": ApiFacts("responses", "ResponsesWire", b'"output"', ("max_output_tokens",), least_cap=16),
    "messages": ApiFacts(
        "anthropic", "AnthropicWire", b'"content"', ("max_tokens",), headers={"anthropic-version": "2026-10-21"}
    ),
}
