"""A mask file's pixels, before anything is known of what they mean."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from whitecap.arrays import Region
from whitecap.datasets.classes import Colour
from whitecap.datasets.images import Picture, deep_pixels, exif_of, opened, orientation_of, upright
from whitecap.errors import WhitecapError

WHITE = 0xFFFFFF
GREY = 0x010101  # a grey level times this is its colour
Colours = NDArray[np.uint32]  # 0xRRGGBB


@dataclass(frozen=True)
class MaskFile:
    name: str
    values: NDArray[Any]  # (H, W) upright: grey levels, palette indices or colours
    palette: Colours | None = None  # 256 entries, where the values are indices
    is_coloured: bool = False  # the values are colours
    transparent: Region | None = None
    orientation: int = 1
    description: str = ""  # Whitecap's own masks state their encoding here

    @cached_property
    def used(self) -> NDArray[Any]:
        """The distinct values."""
        values = self.values if self.transparent is None or self.palette is not None else self.values[~self.transparent]
        return distinct(values)

    @cached_property
    def used_palette(self) -> dict[int, int]:
        return {} if self.palette is None else {int(index): int(self.palette[index]) for index in self.used}

    @property
    def is_grey(self) -> bool:
        return not self.is_coloured and all(colour % GREY == 0 for colour in self.used_palette.values())

    @property
    def repeats_a_colour(self) -> bool:
        """As where a palette is padded with black. Such an entry's colour does not tell its class."""
        return self.palette is not None and any(
            colour in self.palette[:index] for index, colour in self.used_palette.items()
        )

    @property
    def has_no_spare_colour(self) -> bool:
        return self.palette is not None and set(self.palette.tolist()) <= {0, *self.used_palette.values()}


def read_mask_file(picture: Picture, name: str) -> MaskFile:
    with opened(picture) as image:
        _refuse_unfit_storage(image, picture, name)
        orientation = orientation_of(image)
        description = str(exif_of(image).get(ExifTags.Base.ImageDescription, ""))
        if (deep := deep_pixels(image, picture)) is not None:
            return MaskFile(name, _one_channel(deep, name), orientation=orientation, description=description)
        image = upright(image)
        values, palette = _values_and_palette(image)
        transparent = _transparent(image, values, name) if image.has_transparency_data else None
        is_coloured = values.dtype == np.uint32
        visible = values if transparent is None else values[~transparent]
        if is_coloured and not (distinct(visible) % GREY).any():  # grey, saved as RGB
            values, is_coloured = (values & 255).astype(np.uint8), False
        return MaskFile(name, values, palette, is_coloured, transparent, orientation, description)


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """`np.unique`, several times as fast on a mask, which is made of long runs."""
    flat = values.ravel()
    return np.unique(np.append(flat[:-1][flat[:-1] != flat[1:]], flat[-1:]))


def pack(colour: Colour) -> int:
    return int.from_bytes(bytes(colour), "big")


def unpack(value: Any) -> Colour:
    return int(value) >> 16, int(value) >> 8 & 255, int(value) & 255


def _values_and_palette(image: Image.Image) -> tuple[NDArray[Any], Colours | None]:
    if image.mode in ("L", "LA"):
        return np.asarray(image.getchannel(0)), None
    if image.mode not in ("1", "P", "PA"):
        return (np.asarray(image.convert("RGB").convert("RGBX")).view(">u4")[..., 0] >> 8).astype(np.uint32), None
    palette = np.zeros(256, np.uint32)
    if image.mode == "1":
        palette[1] = WHITE
        return np.asarray(image.convert("L")) & 1, palette
    entries = np.array(image.getpalette() or [], np.uint32).reshape(-1, 3)
    palette[: len(entries)] = entries @ np.array([1 << 16, 1 << 8, 1], np.uint32)
    return np.asarray(image.getchannel(0)), palette


def _transparent(image: Image.Image, values: NDArray[Any], name: str) -> Region | None:
    transparent: Region = np.asarray(image.convert("RGBA").getchannel("A")) < 255
    if not transparent.any():
        return None
    if image.mode != "P" and (transparent.all() or len(distinct(values)) == 1):
        raise WhitecapError(
            f"{name} seems to hold its label in the alpha channel: it is all of one colour, or nowhere opaque. "
            "Save the label as an opaque mask, with one value or colour for each class."
        )
    return transparent


def _one_channel(pixels: NDArray[Any], name: str) -> NDArray[Any]:
    if pixels.ndim == 2:
        return pixels
    if (pixels != pixels[..., :1]).any():
        raise WhitecapError(f"{name} is a colour mask with 16 bits in a channel. Save it with 8.")
    return pixels[..., 0]


def _refuse_unfit_storage(image: Image.Image, picture: Picture, name: str) -> None:
    is_lossy = image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))
    if image.format == "WEBP" and isinstance(picture, Path):
        is_lossy = b"VP8L" not in picture.read_bytes()
    if is_lossy:
        raise WhitecapError(
            f"{name} is a JPEG or another lossy file, whose compression changes labels. Export the masks again "
            "as PNG from the labelling tool: converting these files would keep their noise."
        )
    if getattr(image, "n_frames", 1) > 1:
        raise WhitecapError(f"{name} holds several layers. Merge them into one mask, with a value for each class.")
