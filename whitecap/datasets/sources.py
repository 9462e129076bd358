"""One labelled picture, from files, from outlines or from arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.images import opened, orientation_of, pixel_count, require_within_limit, upright_size
from whitecap.errors import WhitecapError
from whitecap.files import sha256_of

Item = TypeVar("Item")
FILE_OR_ARRAY = (Path, str, np.ndarray)
PIXELS_AT_START = 64 * 1920 * 1080


class Drawing(Protocol):
    """A mask that is stored as outlines."""

    def draw(self, table: ClassTable) -> Mask: ...

    def read_bytes(self) -> bytes:
        """What it is drawn from."""


class Unlabelled:
    """In place of a frame's mask."""

    def draw(self, table: ClassTable) -> Mask:
        raise WhitecapError("A frame has no label.")

    def read_bytes(self) -> bytes:
        return b""


UNLABELLED = Unlabelled()


@dataclass(frozen=True, slots=True)
class Source:
    """`name` identifies it in records and seeds. Arrays are (H, W) ids and (H, W, 3) RGB bytes."""

    name: str
    mask: Path | NDArray[Any] | Drawing
    photo: Path | NDArray[Any] | None = None
    split: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise WhitecapError(f"A source's name is text, and not {self.name!r:.40}.")
        if not (isinstance(self.mask, FILE_OR_ARRAY) or hasattr(self.mask, "draw")):
            raise WhitecapError(f"The mask of {self.name} is neither a path nor a numpy array.")
        if not (self.photo is None or isinstance(self.photo, FILE_OR_ARRAY)):
            raise WhitecapError(f"The photo of {self.name} is neither a path nor a numpy array.")
        if isinstance(self.mask, str):
            object.__setattr__(self, "mask", Path(self.mask))
        if isinstance(self.photo, str):
            object.__setattr__(self, "photo", Path(self.photo))

    @property
    def is_frame(self) -> bool:
        return isinstance(self.mask, Unlabelled)

    def digest(self) -> str:
        """The mask's and the photo's, with a dash between."""
        pictures = [picture for picture in (self.mask, self.photo) if picture is not None]
        try:
            return "-".join(_sha256(one)[:12] for one in pictures)
        except OSError as error:
            raise WhitecapError(f"{self.name} cannot be read: {error}") from None


def _sha256(picture: Path | NDArray[Any] | Drawing) -> str:
    if isinstance(picture, Path):
        require_within_limit(picture)
        return sha256_of(picture)
    return hashlib.sha256(picture.tobytes() if isinstance(picture, np.ndarray) else picture.read_bytes()).hexdigest()


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count`, evenly spaced: neighbouring frames show the same scene."""
    count = min(count, len(items))
    return [items[index] for index in np.linspace(0, len(items), count, endpoint=False).astype(int)]


def spread_photos(sources: Sequence[Source], count: int) -> list[Source]:
    """Of those with a photo, as many as can be decoded at a run's start: at most `count`, and fewer if large."""
    some = spread([source for source in sources if source.photo is not None], count)
    pixels = next(filter(None, (pixel_count(one.photo) for one in some if one.photo is not None)), 1)
    return spread(some, max(PIXELS_AT_START // pixels, 1))


def fitted_to_photo(mask: Mask, mask_orientation: int, source: Source) -> Mask:
    """Some labelling tools show a photo as stored and some as EXIF turns it. The size tells which."""
    if source.photo is None:
        return mask
    with opened(source.photo) as photo:
        orientation, stored, upright = orientation_of(photo), photo.size, upright_size(photo)
    if orientation not in (1, mask_orientation) and Size.of(mask) == stored:
        if upright == stored:
            raise WhitecapError(
                f"{source.photo} is turned by an EXIF tag, and its size does not tell whether its mask "
                "was drawn before or after the turn. Save the photo as the mask has it, without the tag."
            )
        image = Image.fromarray(mask)
        image.getexif()[ExifTags.Base.Orientation] = orientation
        return np.asarray(ImageOps.exif_transpose(image))
    if Size.of(mask) != upright:
        raise WhitecapError(f"{source.name} is {Size.of(mask)}, but its photo is {upright}.")
    return mask
