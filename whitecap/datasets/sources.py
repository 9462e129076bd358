"""One labelled picture, from files or from arrays, read upright and checked."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from whitecap.arrays import Mask, Photo, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.masks import label_values, to_ids
from whitecap.errors import WhitecapError

MOST_PIXELS = 50_000_000
LARGEST_FILE = 256 << 20  # bytes


class Drawing(Protocol):
    """A mask that is stored as outlines."""

    def draw(self) -> Mask: ...

    def read_bytes(self) -> bytes:
        """What it is drawn from."""


@dataclass(frozen=True, slots=True)
class Source:
    """`name` identifies it in records and seeds. Arrays are (H, W) ids and (H, W, 3) RGB bytes."""

    name: str
    mask: Path | NDArray[Any] | Drawing
    photo: Path | NDArray[Any] | None = None

    def __post_init__(self) -> None:
        for field in ("mask", "photo"):
            if isinstance(value := getattr(self, field), str):
                object.__setattr__(self, field, Path(value))


def read_mask(source: Source, table: ClassTable) -> Mask:
    """Upright, and known to fit its photo, which is not decoded."""
    with opened(source.mask) as image:
        if image.format == "JPEG":
            raise WhitecapError(f"{source.name} is a JPEG, whose compression changes labels. Use PNG masks.")
        upright = ImageOps.exif_transpose(image)
        if source.photo is not None:
            upright = _fitted_to_photo(upright, _orientation(image), source)
        return to_ids(*label_values(upright, table), table, source.name)


def read_photo(source: Source) -> Photo | None:
    if source.photo is None:
        return None
    with opened(source.photo) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return np.asarray(upright.convert("RGB"))


@contextmanager
def opened(picture: Path | NDArray[Any] | Drawing) -> Iterator[Image.Image]:
    if not isinstance(picture, Path):
        yield _from_array(picture if isinstance(picture, np.ndarray) else picture.draw())
        return
    too_large = WhitecapError(
        f"{picture} is past the limit of {MOST_PIXELS // 10**6} megapixels and {LARGEST_FILE >> 20} MB."
    )
    try:
        if picture.stat().st_size > LARGEST_FILE:
            raise too_large
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        with Image.open(picture) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's three ways to say "damaged"
        raise WhitecapError(f"{picture} cannot be read as an image: {error}") from None


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 2 and array.dtype.kind in "biu":
        return Image.fromarray(array if array.dtype == np.uint8 else array.astype(np.int32))
    if array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8:
        return Image.fromarray(array)
    raise WhitecapError(f"An array of {array.dtype} {array.shape} is neither (H, W) ids nor (H, W, 3) bytes.")


def upright_size(photo: Image.Image) -> Size:
    return Size(*(photo.size[::-1] if _orientation(photo) > 4 else photo.size))


def _orientation(image: Image.Image) -> int:
    # The base method, as PNG's own decodes the whole image in search of a late EXIF block.
    found = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return found if found in range(1, 9) else 1


def _fitted_to_photo(mask: Image.Image, mask_orientation: int, source: Source) -> Image.Image:
    """Some labelling tools show a photo as stored and some as EXIF turns it. The size tells which."""
    assert source.photo is not None
    with opened(source.photo) as photo:
        orientation, stored, upright = _orientation(photo), photo.size, upright_size(photo)
    if orientation not in (1, mask_orientation) and mask.size == stored:
        if upright == stored:
            raise WhitecapError(
                f"{source.photo} is turned by an EXIF tag, and its size does not tell whether its mask "
                "was drawn before or after the turn. Save the photo as the mask has it, without the tag."
            )
        mask.getexif()[ExifTags.Base.Orientation] = orientation
        return ImageOps.exif_transpose(mask)
    if mask.size != upright:
        raise WhitecapError(f"{source.name} is {Size(*mask.size)}, but its photo is {upright}.")
    return mask
