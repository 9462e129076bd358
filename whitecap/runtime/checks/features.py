"""DINOv2's patch features of a whole picture, or of close looks at parts of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Mask, Size
from whitecap.bundle.graphs import CHECKER, CLOSE, CLOSE_LOOKS_AT_ONCE, FIRST_POSITION, PATCH, TOKENS, WHOLE
from whitecap.engines.networks import Networks
from whitecap.imaging.resize import resize_mask
from whitecap.runtime.diffusion.vae import finite


class Window(NamedTuple):
    """A square of a picture that has been stretched to the size WHOLE."""

    left: int
    top: int
    side: int

    @classmethod
    def around(cls, y: float, x: float, side: float) -> "Window":
        side = min(round(side), WHOLE.height)
        left = min(max(round(x - side / 2), 0), WHOLE.width - side)
        top = min(max(round(y - side / 2), 0), WHOLE.height - side)
        return cls(left, top, side)

    @property
    def box(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.side), slice(self.left, self.left + self.side)


def view(picture: Image.Image, window: Window | None, size: Size) -> Image.Image:
    """A window is cut from the picture at its own resolution. None is the whole picture."""
    if window is None:
        return picture.resize(size, Image.Resampling.BICUBIC)
    x_scale = picture.width / WHOLE.width
    y_scale = picture.height / WHOLE.height
    right = min((window.left + window.side) * x_scale, picture.width)
    bottom = min((window.top + window.side) * y_scale, picture.height)
    return picture.resize(size, Image.Resampling.BICUBIC, (window.left * x_scale, window.top * y_scale, right, bottom))


def checker_inputs(views: Sequence[Image.Image]) -> dict[str, np.ndarray]:
    """The views are of one size."""
    size = Size(*views[0].size)
    pixels = np.stack([np.asarray(view) for view in views])
    blocks = pixels.reshape(len(views), size.height // PATCH, PATCH, size.width // PATCH, PATCH, 3)
    patches = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(len(views), TOKENS[size], -1) / np.float32(255)
    return {"patches": patches, "position_index": np.arange(TOKENS[size], dtype=np.int32) + FIRST_POSITION[size]}


def whole_features(networks: Networks, picture: Image.Image) -> Floats:
    """(rows, columns, width)"""
    return _features(networks, [view(picture, None, WHOLE)], WHOLE)[0]


def close_features(networks: Networks, picture: Image.Image, windows: Sequence[Window]) -> list[Floats]:
    return _features(networks, [view(picture, window, CLOSE) for window in windows], CLOSE)


def on_grid(mask: Mask) -> Mask:
    return resize_mask(mask, WHOLE)


def _features(networks: Networks, views: Sequence[Image.Image], size: Size) -> list[Floats]:
    takes_batches = networks.graphs[CHECKER].inputs["patches"].dims[0] == "views"
    at_once = CLOSE_LOOKS_AT_ONCE if takes_batches else 1
    features: list[Floats] = []
    for start in range(0, len(views), at_once):
        inputs = checker_inputs(views[start : start + at_once])
        if not takes_batches:
            inputs["patches"] = inputs["patches"][0]
        batch = finite(networks(CHECKER, **inputs)["patch_features"], "checker's output")
        features.extend(batch.reshape(-1, size.height // PATCH, size.width // PATCH, batch.shape[-1]))
    return features
