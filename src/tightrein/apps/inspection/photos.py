"""The photo that a request names. A request may come from any caller, so only the photos folder is looked in."""

import io
import os
import re
from pathlib import Path

from tightrein import ToolError, image

_ENDING = re.compile(r"(?i)(?<=\S)\.(jpe?g|png|webp|gif|heic|bmp|tiff?)(?![a-z\d])")
_BEFORE = re.compile(r"^|[\s\"'(:,;，。：；、（“]|照片|图片|见图")


def named(request: str, folder: Path | None) -> tuple[str, str]:
    """Its path within the folder, and the request without it."""
    if not (endings := [*_ENDING.finditer(request)]):
        return "", request
    if len(endings) > 1 or folder is None:
        raise ToolError(
            "A report takes one photo." if folder else "To name a photo, give photos: FOLDER in the config."
        )
    folder, end = folder.resolve(), endings[0].end()
    for before in _BEFORE.finditer(request, 0, end - 1):  # the longest first, since a name may have spaces
        name = request[before.end() : end].replace("\0", "")
        # A path from the current folder is what a shell completes.
        for path in (Path(os.path.realpath(base / name)) for base in (folder, Path())):
            if path.is_relative_to(folder) and os.path.isfile(path):
                return str(path.relative_to(folder)), request[: before.end()] + request[end:]
    raise ToolError(f"There is no photo {name!r} in the photos folder, {folder.name}. Put it there, and name it again.")


def scaled(path: Path) -> bytes:
    """An upright JPEG of at most 1,280 pixels a side, without the camera's notes, such as where it was."""
    data = image(path).data
    from PIL import Image, ImageOps

    try:
        (opened := Image.open(io.BytesIO(data))).thumbnail((1280, 1280))
        upright = ImageOps.exif_transpose(opened).convert("RGBA")
    except (OSError, SyntaxError) as error:
        raise ToolError(f"The photo {path.name} is damaged: {error}") from None
    (flat := Image.new("RGB", upright.size, "white")).paste(upright, mask=upright)
    flat.save(out := io.BytesIO(), "JPEG", quality=85)
    return out.getvalue()
