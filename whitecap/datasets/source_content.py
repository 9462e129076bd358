"""What a source shows, in a form that stays the same when its files are saved again."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from whitecap.arrays import Mask, Photo, Size
from whitecap.datasets.sources import Source

THUMBNAIL = Size(32, 24)  # at most
LEAST_CELL = 16  # pixels along each side of a thumbnail's pixel, over which compression's errors cancel
TOLERANCE = 3  # levels of 255, by which saving a JPEG again may move a thumbnail's pixel
LOSSY = (".jpg", ".jpeg", ".webp")


class Content(NamedTuple):
    label: str  # a hash of the class ids
    size: str | None = None  # of the photo, if there is one
    thumbnail: str = ""  # grey levels, in hex
    pixels: str | None = None  # a hash. A lossy file has none, as its pixels change whenever it is saved

    @classmethod
    def of(cls, source: Source, mask: Mask, photo: Photo | None) -> "Content":
        if photo is None:
            return cls(_hash(mask))
        size = Size.of(photo)
        cells = Size(*(max(min(most, side // LEAST_CELL), 1) for most, side in zip(THUMBNAIL, size, strict=True)))
        rows = photo[:: max(size.height // (cells.height * LEAST_CELL), 1)]
        thumbnail = Image.fromarray(rows).convert("L").resize(cells, Image.Resampling.BOX)
        is_lossy = isinstance(source.photo, Path) and source.photo.suffix.lower() in LOSSY
        return cls(_hash(mask), str(size), thumbnail.tobytes().hex(), None if is_lossy else _hash(photo))

    def has_photo_of(self, other: "Content") -> bool:
        if self.size is None or self.size != other.size:
            return False
        if self.pixels and other.pixels:
            return self.pixels == other.pixels
        own, others = (np.frombuffer(bytes.fromhex(one.thumbnail), np.uint8).astype(int) for one in (self, other))
        return bool(np.abs(own - others).max() <= TOLERANCE)

    def is_like(self, other: "Content") -> bool:
        """A photo that has come or gone makes no label wrong."""
        return self.label == other.label and (None in (self.size, other.size) or self.has_photo_of(other))


def _hash(pixels: Mask | Photo) -> str:
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()[:16]
