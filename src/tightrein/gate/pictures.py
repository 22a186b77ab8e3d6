"""Images are stored once, by their content. Entries only name them."""

import hashlib
from collections.abc import Sequence

from ..errors import JournalError
from ..journal.entries import Picture
from ..journal.store import Store
from ..messages import Image
from .record import Record


def name(images: Sequence[Image]) -> dict[Picture, Image]:
    return {Picture(hashlib.sha256(i.data).hexdigest(), i.media_type, i.width, i.height): i for i in images}


async def load(store: Store, records: Sequence[Record]) -> None:
    """Reads the images that these runs name and do not yet hold."""
    missing = {picture for record in records for picture, image in record.images.items() if image is None}
    if not missing:
        return
    data = await store.commits.submit(lambda db: {picture: store.image(db, picture) for picture in missing})
    for picture, found in data.items():
        if found is None:
            raise JournalError(f"The journal {store.path} has lost an image. Restore it from a backup.")
        image = Image(found, picture.media_type, picture.width, picture.height)
        for record in records:
            if picture in record.images:
                record.images[picture] = image
