"""Paints a picture in layers. Each is the photo times a gain, plus an offset, so all have the photo's fine detail."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whitecap.arrays import Floats, Photo, Region, Size
from whitecap.imaging.fields import Field, planes_of
from whitecap.imaging.regions import used_columns, used_rows

STRIP = 1 << 16  # pixels that are painted at once, so that their floats stay in the CPU's cache


class Layer(NamedTuple):
    region: Region
    gain: Floats  # (1 or 3, h, w), on any grid
    offset: Floats  # (3, h, w), in levels of 255


def paint_layers(photo: Photo, layers: Sequence[Layer], noise: float, rng: np.random.Generator) -> Photo:
    """Each pixel is in one layer, and layers meet in a soft edge. `noise` is a standard deviation, in levels."""
    size = Size.of(photo)
    opacities = [_softened(layer.region) for layer in layers]
    spans = [used_rows(opacity) for opacity in opacities]
    gains = [Field(layer.gain, size, rows) for layer, rows in zip(layers, spans, strict=True)]
    offsets = [Field(layer.offset, size, rows) for layer, rows in zip(layers, spans, strict=True)]
    picture = np.empty_like(photo)
    height = max(STRIP // size.width, 1)
    for top in range(0, size.height, height):
        rows = slice(top, top + height)
        source = planes_of(photo[rows])
        uniform = rng.random(source.shape[1:], np.float32) - np.float32(0.5)
        strip = np.repeat(uniform[None] * np.float32(noise * 12**0.5) + np.float32(0.5), 3, axis=0)  # 0.5 rounds
        for gain, offset, opacity in zip(gains, offsets, opacities, strict=True):
            columns = used_columns(opacity[rows])
            if columns.stop > 0:
                painted = source[..., columns] * gain[rows, columns]
                painted += offset[rows, columns]
                painted *= opacity[rows, columns] * np.float32(1 / 16)
                strip[..., columns] += painted
        for channel, plane in enumerate(strip.clip(0, 255, out=strip)):
            picture[rows, :, channel] = plane
    return picture


def _softened(region: Region) -> np.ndarray:
    """In sixteenths: the region, blurred by (1, 2, 1) each way."""
    padded = np.pad(region.view(np.uint8), 1, "edge")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return np.asarray(rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:])
