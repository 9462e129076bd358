"""DINOv2's patch features of a whole picture, or of a close look at part of it."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Mask, Size, resize_mask
from whitecap.engines.networks import Runner
from whitecap.runtime.diffusion.vae import finite

CHECKER = "checker"  # the graph
PATCH = 14  # pixels
WHOLE, CLOSE = Size(518, 392), Size(140, 140)
# One graph serves both views: it takes patches, and each one's row in a table of positions.
TOKENS = {size: size.width * size.height // PATCH**2 for size in (WHOLE, CLOSE)}
FIRST_POSITION = {WHOLE: 0, CLOSE: TOKENS[WHOLE]}


class Window(NamedTuple):
    """A square of a picture that has been stretched to the size WHOLE."""

    left: int
    top: int
    side: int

    @classmethod
    def around(cls, y: float, x: float, side: float) -> "Window":
        side = min(round(side), WHOLE.height)
        left, top = (int(np.clip(round(at - side / 2), 0, end - side)) for at, end in zip((x, y), WHOLE, strict=True))
        return cls(left, top, side)

    @property
    def box(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.side), slice(self.left, self.left + self.side)


def view(picture: Image.Image, window: Window | None, size: Size) -> Image.Image:
    """A window is cut from the picture at its own resolution."""
    if window is None:
        return picture.resize(size, Image.Resampling.BICUBIC)
    x, y = picture.width / WHOLE.width, picture.height / WHOLE.height
    right, bottom = (
        min((window.left + window.side) * x, picture.width),
        min((window.top + window.side) * y, picture.height),
    )
    return picture.resize(size, Image.Resampling.BICUBIC, (window.left * x, window.top * y, right, bottom))


def checker_inputs(image: Image.Image) -> dict[str, np.ndarray]:
    size = Size(*image.size)
    blocks = np.asarray(image).reshape(size.height // PATCH, PATCH, size.width // PATCH, PATCH, 3)
    patches = blocks.transpose(0, 2, 4, 1, 3).reshape(TOKENS[size], -1) / np.float32(255)
    return {"patches": patches, "position_index": np.arange(TOKENS[size], dtype=np.int32) + FIRST_POSITION[size]}


def patch_features(run: Runner, picture: Image.Image, window: Window | None = None) -> Floats:
    """(rows, columns, width)"""
    size = CLOSE if window else WHOLE
    features = run(CHECKER, **checker_inputs(view(picture, window, size)))["patch_features"]
    return finite(features, "checker's output").reshape(size.height // PATCH, size.width // PATCH, -1)


def on_grid(mask: Mask) -> Mask:
    return resize_mask(mask, WHOLE)
