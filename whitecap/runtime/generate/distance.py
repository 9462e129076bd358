"""What follows from a flat sea: how far away things are, how hazy, and where they are mirrored."""

import numpy as np
from scipy import ndimage

from whitecap.arrays import Floats, Region, Size
from whitecap.imaging.fields import smoothed

NEAR_WATER = 8  # times as near as the horizon, at the bottom of the picture
REFLECTION_REACH = 0.25  # of the picture's height, at most


def rows_of(size: Size) -> Floats:
    """(h, w): each cell's row, as a share of the height."""
    return np.broadcast_to(np.linspace(0, 1, size.height, dtype=np.float32)[:, None], size[::-1])


def feet_of(obstacles: Region) -> Floats:
    """The row at which each column of them ends. It is averaged widely, or a boat would unveil the trees above it."""
    size = Size.of(obstacles)
    ends = np.where(obstacles, np.float32(1), rows_of(size))
    feet = np.minimum.accumulate(ends[::-1], axis=0)[::-1]
    return np.asarray(smoothed(feet[None], obstacles, size.width / 5)[0])


def distances(rows: Floats, horizon: Floats) -> Floats:
    """Of what stands on the water at these rows, where the horizon's is 1. Both are shares of the height."""
    horizon = np.linspace(horizon[0], horizon[-1], rows.shape[1], dtype=np.float32)
    below = ((rows - horizon) / np.maximum(1 - horizon, 0.05)).clip(0)
    return np.asarray(1 / (1 + (NEAR_WATER - 1) * below))


def clarity(haze: float, distance: Floats) -> Floats:
    """The share of the light that comes through."""
    return np.asarray((1 - haze) ** distance, np.float32)


def mirrored(obstacles: Region) -> Floats:
    """How surely each cell lies in an obstacle's reflection, which is about as long as the obstacle is high."""
    rows = np.arange(len(obstacles), dtype=np.int16)[:, None]
    waterline = np.maximum.accumulate(np.where(obstacles, rows, -1), axis=0)
    top = np.maximum.accumulate(np.where(obstacles, -1, rows), axis=0)
    height = waterline - np.take_along_axis(top, waterline.clip(0), axis=0)
    reach = np.minimum(1.5 * height, REFLECTION_REACH * len(obstacles)).clip(1e-3)
    left = (waterline + reach - rows) * (waterline >= 0)  # rows, to the end of the last obstacle's reflection
    left_of_any = np.maximum.accumulate(left + rows, axis=0) - rows  # a buoy does not end the shore's
    weight = (1.2 * np.maximum(left / reach, left_of_any / np.maximum.accumulate(reach, axis=0))).clip(0, 1)
    return np.asarray(ndimage.uniform_filter1d(weight.astype(np.float32), max(obstacles.shape[1] // 64, 1), axis=1))
