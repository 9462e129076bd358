"""Paints a picture in layers. Each is the photo times a gain, plus an offset, so all have the photo's fine detail."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whitecap.arrays import Floats, Photo, Region, Size, strips_of
from whitecap.imaging.fields import Field, planes_of
from whitecap.imaging.regions import grown, used_columns


class Layer(NamedTuple):
    region: Region
    gain: Floats  # (1 or 3, h, w), on any grid
    offset: Floats  # (3, h, w), in levels of 255


def paint_layers(photo: Photo, layers: Sequence[Layer], noise: float, rng: np.random.Generator) -> Photo:
    """Each pixel is in one layer, and layers meet in a soft edge. `noise` is a standard deviation, in levels."""
    size = Size.of(photo)
    picture = np.empty_like(photo)
    fields = [_Fields.of(layer, size) for layer in layers]
    for rows in strips_of(size):
        strip = _painted_strip(planes_of(photo[rows]), rows, fields)
        strip += _noise(strip.shape[1:], noise, rng) + np.float32(0.5)  # 0.5 rounds
        for channel, plane in enumerate(strip.clip(0, 255, out=strip).astype(np.uint8)):
            picture[rows, :, channel] = plane
    return picture


class _Fields(NamedTuple):
    """A layer at the picture's size."""

    region: Region
    gain: Field
    offset: Field

    @classmethod
    def of(cls, layer: Layer, size: Size) -> "_Fields":
        strips = [rows for rows in strips_of(size) if layer.region[grown((rows,), 1)].any()]
        rows = slice(strips[0].start, strips[-1].stop)
        return cls(layer.region, Field(layer.gain, size, rows), Field(layer.offset, size, rows))


def _painted_strip(source: Floats, rows: slice, layers: Sequence[_Fields]) -> Floats:
    (reached,) = grown((rows,), 1)  # by a soft edge
    own_rows = slice(rows.start - reached.start, rows.stop - reached.start)
    strip = np.zeros(source.shape, np.float32)
    for region, gain, offset in layers:
        around = region[reached]
        if not around.any():
            continue
        (columns,) = grown((used_columns(around),), 1)
        painted = offset[rows, columns]
        painted += source[..., columns] * gain[rows, columns]
        if around.all():
            return painted
        painted *= _softened(around[:, columns])[own_rows]
        strip[..., columns] += painted
    return strip


def _noise(shape: tuple[int, ...], deviation: float, rng: np.random.Generator) -> Floats:
    """Uniform, from random bytes, which are drawn far faster than floats."""
    levels = np.frombuffer(rng.bytes(math.prod(shape)), np.uint8).reshape(shape) - np.float32(127.5)
    return np.asarray(levels * np.float32(deviation * 12**0.5 / 256))


def _softened(region: Region) -> Floats:
    """Its opacity, once it is blurred by (1, 2, 1) each way."""
    padded = np.pad(region.view(np.uint8), 1, "edge")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return np.asarray((rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) * np.float32(1 / 16))
