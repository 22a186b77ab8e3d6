"""`keep=`: the fields of a JSON result that the model is shown."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw

# One level at a time, with the values left as written, so that no number passes through a float.
_LEVEL: msgspec.json.Decoder[dict[str, Raw] | list[Raw]] = msgspec.json.Decoder(dict[str, Raw] | list[Raw])


def project(paths: Sequence[Sequence[str]], text: str) -> str:
    """The fields at these paths, as compact JSON. "" means that the text is to be shown whole."""
    found = False

    def pick(value: Raw, paths: Sequence[Sequence[str]]) -> object:
        nonlocal found
        if not all(paths):
            found = True
            return value
        if memoryview(value)[0] not in b"{[":
            return value
        level = _LEVEL.decode(value)
        if isinstance(level, list):
            return [pick(item, paths) for item in level]
        below = {key: [path[1:] for path in paths if path[0] == key] for key in level}
        return {key: pick(item, below[key]) for key, item in level.items() if below[key]}

    try:
        whole = msgspec.json.format(text.encode(), indent=-1)
        kept = msgspec.json.encode(pick(Raw(whole), paths))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ""
    return kept.decode() if found and len(kept) < len(whole) else ""
