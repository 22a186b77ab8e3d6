"""A draft on disk: its text, pictures bought for it, its cover candidates, and the chosen cover."""

import asyncio
import base64
import hashlib
import json
import logging
import re
import uuid
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from tightrein import ConfigError, Register, ToolError, image
from tightrein.kit import web

from .config import Covers, ImageApi
from .lettering import Font
from .topics import found, key_of

_BOUGHT = Register("content pictures")
_HUES = (0.02, 0.08, 0.13, 0.38, 0.48, 0.57, 0.72, 0.95)
_OWN_PICTURES = 2

log = logging.getLogger("tightrein")


def cover_name(data: bytes) -> str:
    """It holds the checksum, so an approval of the name is one of the picture."""
    return f"cover-{hashlib.sha256(data).hexdigest()[:24]}.jpg"


def own_pictures(folder: Path | None) -> list[Path]:
    files = [each for each in folder.glob("[!.]*") if re.search(r"(?i)png|jpe?g|webp", each.suffix)] if folder else []
    if folder and not files:
        raise ConfigError(f"covers.pictures: {folder} is not a folder with PNG, JPEG or WebP pictures.")
    return sorted(files)


async def buy(api: ImageApi, prompt: str, file: Path) -> str:
    """One request, counted against the day's limit before it is sent."""
    if not await asyncio.to_thread(_count, api.per_day):
        raise ToolError(f"Today's {api.per_day} pictures are used up (covers.api.per_day).")
    request = {"model": api.model, "prompt": prompt, "n": 1, "size": api.size}
    headers, url = (
        {"Authorization": f"Bearer {api.key.get_secret_value()}"},
        f"{api.url.rstrip('/')}/images/generations",
    )
    page = await web.fetch(url, private=True, headers=headers, json=request, timeout=180, limit=30_000_000)
    try:
        made = json.loads(page.data)["data"][0]
        if made.get("b64_json"):
            data = base64.b64decode(made["b64_json"])
        else:
            data = (await web.fetch(made["url"], allow=[urlsplit(url).netloc], limit=20_000_000)).data
        file = file.with_suffix("." + image(data).media_type.removeprefix("image/"))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError("The image API's answer holds no picture.") from None
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return str(file)


def _count(most: int) -> bool:
    today, mine = datetime.now(UTC).date(), uuid.uuid4().hex
    _BOUGHT.drop(older_than="2d")
    return any(mine in _BOUGHT.claim({f"{today} {number}": mine}).values() for number in range(most))


def save(settings: Covers, font: Font, folder: Path, title: str, text: str, bought: list[str]) -> str:
    """Returns the path of the cover with the best score."""
    from . import covers

    (folder / "candidates").mkdir(parents=True, exist_ok=True)
    (folder / "post.txt").write_text(f"{title}\n\n{text}\n", "utf-8")
    # Pictures whose names have the post's words, or else any: which ones differs from title to title.
    own = sorted(own_pictures(settings.pictures), key=lambda file: key_of(title, file.name))
    named = [file for file in own if found(re.findall(r"[^\W\d_]{2,}|[\u4e00-\u9fff]", file.stem), f"{title} {text}")]
    size, tags = (settings.width, settings.height), " ".join(re.findall(r"#\w+", text))
    made = [covers.poster(title, tags, font, size, _HUES[int(key_of(title), 16) % len(_HUES)])]
    for file in bought or (named or own)[:_OWN_PICTURES]:
        try:
            picture = covers.opened(image(file).data)
        except (ConfigError, OSError) as error:
            log.warning("No cover is made of %s. %s", file, error)
            continue
        made += [layout(title, tags, font, size, picture) for layout in (covers.photo, covers.card)]
    made.sort(key=lambda cover: -cover.score)
    for rank, cover in enumerate(made, 1):
        (folder / "candidates" / f"{rank}-{cover.layout}-{cover.score:.2f}.jpg").write_bytes(cover.jpeg)
    (chosen := folder / cover_name(made[0].jpeg)).write_bytes(made[0].jpeg)
    return str(chosen)
