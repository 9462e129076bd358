"""Opens picture files within the limits, upright, and at their full bit depth."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from whitecap.arrays import Photo, Size
from whitecap.errors import WhitecapError

MOST_PIXELS = 50_000_000
LARGEST_FILE = 256 << 20  # bytes
SENSOR_BITS = (8, 10, 12, 14, 16)
Picture = Path | NDArray[Any]


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
    if not isinstance(picture, Path):
        yield _from_array(picture)
        return
    try:
        require_within_limit(picture)
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        with Image.open(picture) as image:
            if image.width * image.height > MOST_PIXELS:
                raise _too_large(picture)
            yield image
    except Image.DecompressionBombError:
        raise _too_large(picture) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow's ways to say "damaged"
        raise WhitecapError(f"{picture} cannot be read as an image: {error}") from None


def require_within_limit(path: Path) -> None:
    if path.stat().st_size > LARGEST_FILE:
        raise _too_large(path)


def pixel_count(picture: Picture) -> int:
    """From its header. 0 if it cannot be opened."""
    with suppress(WhitecapError), opened(picture) as image:
        return image.width * image.height
    return 0


def orientation_of(image: Image.Image) -> int:
    found = exif_of(image).get(ExifTags.Base.Orientation, 1)
    return found if found in range(1, 9) else 1


def exif_of(image: Image.Image) -> Image.Exif:
    # The base method, as PNG's own decodes the whole image in search of a late EXIF block.
    return Image.Image.getexif(image)


def upright_size(image: Image.Image) -> Size:
    return Size(*image.size[::-1]) if orientation_of(image) > 4 else Size(*image.size)


def upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def deep_pixels(image: Image.Image, picture: Picture) -> NDArray[Any] | None:
    """The upright values of a picture with over 8 bits in a channel, and None for any other."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(upright(image))
    if not has_16_bit_colour(image):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Decoding in the other byte order gives the low one.
    with opened(picture) as again:
        again.tile = [_in_other_byte_order(tile) for tile in again.tile]  # type: ignore[attr-defined]
        low = np.asarray(upright(again))
    high = np.asarray(upright(image))
    return np.asarray(high.astype(np.uint16) << 8 | low)[..., :3]


def has_16_bit_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    return bool(tiles and re.fullmatch(r"RGB[AX]?;16[BLN]", _raw_mode(tiles[0])))


def sensor_bits(pixels: NDArray[Any]) -> int:
    """A camera's 10, 12 or 14 bits are stored in the low bits of a 16-bit file."""
    return next((bits for bits in SENSOR_BITS if pixels.max() < 1 << bits), SENSOR_BITS[-1])


def in_8_bits(pixels: NDArray[Any], bits: int) -> Photo:
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = pixels * 255
    levels = (pixels.clip(0, 65535).astype(np.uint16) >> (bits - 8)).astype(np.uint8)
    return np.asarray(Image.fromarray(levels).convert("RGB"))


def _too_large(path: Path) -> WhitecapError:
    return WhitecapError(f"{path} is past the limit of {MOST_PIXELS // 10**6} megapixels and {LARGEST_FILE >> 20} MB.")


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _in_other_byte_order(tile: Any) -> Any:
    mode = _raw_mode(tile)
    is_big_endian = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    swapped = mode[:-1] + ("L" if is_big_endian else "B")
    return tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.size and array.ndim == 2 and array.dtype.kind in "biu":
        return Image.fromarray(array if array.dtype == np.uint8 else array.astype(np.int32))
    if array.size and array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8:
        return Image.fromarray(array)
    raise WhitecapError(f"An array of {array.dtype} {array.shape} is neither (H, W) ids nor (H, W, 3) bytes.")
