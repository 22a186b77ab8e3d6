"""The fields that end a request: its cap, and those that it can do without if the server refuses them."""

import logging
import re

from ..errors import ProviderError
from .model import Model
from .opening import Opening

_UNKNOWN_FIELD = (
    r"(?i)unsupported|not support|unknown|unrecogni[sz]ed|unexpected|extra|not (permitted|allowed)|deprecated"
    r"|same time|both|不支持"
)
_ABOUT_SIZE = r"(?i)too (large|small)|\brange|at (most|least)|(less|greater) than|exceed"
_ABOUT_FORMAT = r"(?i)response_format|json_schema|json_object|grammar|text\.format|output_(config|format)|schema"

log = logging.getLogger("tightrein")


def closing_fields(opening: Opening, cap: int, *, streamed: bool) -> dict[str, bytes]:
    """Encoded fields by the names under which `Model.refused` knows them. Billed output stays within `cap`."""
    model, provider = opening.model, opening.model.provider
    if cap < model.least_cap:
        raise ProviderError(f'"{model.name}" cannot be held to {cap} output tokens. It needs {model.least_cap}.')
    cap -= provider.overshoot
    fields = {}
    if provider.thinking_cap:
        fields[provider.thinking_cap] = b',"%s":%d' % (provider.thinking_cap.encode(), cap // 2)
        cap -= cap // 2
    for name in opening.caps:
        fields[name] = b',"%s":%d' % (name.encode(), cap)
    if model.temperature is not None:
        if provider.temperature:
            fields["temperature"] = b',"temperature":%a' % model.temperature
        else:
            _refuse(model, "temperature")
    for name, hold in opening.formats.items():
        if name not in model.refused:
            fields[name] = hold
            break
    if streamed:
        fields |= opening.stream_fields
    return {name: field for name, field in fields.items() if name not in model.refused} if model.refused else fields


def drop_refused(model: Model, error: ProviderError, sent: list[str]) -> bool:
    """Notes the field that the server objects to, if the request can do without it. One cap always stays."""
    if type(error) is not ProviderError or error.status not in (400, 422):
        return False
    field = _objected_to(str(error).partition(" answered ")[2], sent, model.cap_parameters)
    # Another run may have dropped the other cap meanwhile.
    if not field or model.refused | {field} >= set(model.cap_parameters):
        return False
    _refuse(model, field)
    return True


def _objected_to(said: str, sent: list[str], cap_parameters: tuple[str, ...]) -> str:
    for name in sent:
        if name in ("temperature", "stream_options") and name in said.lower():
            return name
        if name.startswith("format ") and re.search(_ABOUT_FORMAT, said):
            return name
    caps = [name for name in sent if name in cap_parameters]
    # An objection to the value drops nothing: the server may ignore the other cap, and then none would hold.
    if len(caps) < 2 or not re.search(_UNKNOWN_FIELD, said) or re.search(_ABOUT_SIZE, said):
        return ""
    # In "X is not supported, use Y", the first one named is the one refused.
    return min((name for name in caps if name in said), key=said.index, default="")


def _refuse(model: Model, field: str) -> None:
    if field == "temperature" and field not in model.refused:
        log.warning('"%s" does not take temperature=%s, so it is left out.', model.name, model.temperature)
    model.refused.add(field)
