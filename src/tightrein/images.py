"""Reading a picture for a model."""

import io
import os
from pathlib import Path
from typing import NamedTuple

from .errors import ConfigError
from .jsontext import to_text
from .messages import Image

_FORMATS = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_LARGEST = 20 << 20


def image(source: bytes | str | os.PathLike[str]) -> Image:
    """A PNG, JPEG, GIF or WebP picture of up to 20 MB, from its bytes or path: `agent.run(["Who?", image(path)])`."""
    try:
        import PIL.Image
    except ImportError:
        raise ConfigError('Images need the extra "images": pip install ".[images]" in the checkout.') from None
    name = "The image" if isinstance(source, bytes) else os.fspath(source)
    try:
        if (len(source) if isinstance(source, bytes) else os.path.getsize(source)) > _LARGEST:
            raise ConfigError(f"{name} is over 20 MB. Scale it down.")
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        with PIL.Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP"]) as opened:
            return Image(data, _FORMATS[opened.format or ""], *opened.size)
    except PIL.UnidentifiedImageError:
        raise ConfigError(f"{name} is not a PNG, JPEG, GIF or WebP picture. Convert it to one.") from None
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise ConfigError(f"{name} cannot be read: {error}") from None


class Content(NamedTuple):
    text: str
    images: tuple[Image, ...] = ()


def content(value: object) -> Content:
    """A value as text, and the images found anywhere in it, each leaving a label in its place."""
    found: dict[bytes, Image] = {}

    def label(each: object) -> str | None:
        if not isinstance(each, Image):
            return None
        found.setdefault(each.data, each)
        return f"[image {list(found).index(each.data) + 1}]"

    parts = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(part, str | Image) for part in parts) and any(isinstance(part, Image) for part in parts):
        value = "\n".join(label(part) or to_text(part) for part in parts)
    return Content(to_text(value, label), tuple(found.values()))
