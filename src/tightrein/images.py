"""Reading a picture for a model."""

import io
import os
from pathlib import Path

from .errors import ConfigError
from .messages import Image

_FORMATS = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_LARGEST = 20 << 20


def image(source: bytes | str | os.PathLike[str]) -> Image:
    """A PNG, JPEG, GIF or WebP picture of up to 20 MB, from its bytes or its path: `agent.run(["What is it?", image(p)])`."""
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
