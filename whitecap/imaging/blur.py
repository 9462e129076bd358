"""A slight blur of a large photo."""

import math

import numpy as np
from numpy.typing import NDArray

from whitecap.arrays import Photo, Size, strips_of

UNIT = 256  # the sum of the weights, so that a weighted sum of bytes fits in 16 bits


def box_blurred(photo: Photo, radius: float) -> Photo:
    """As Pillow's BoxBlur, which takes five times as long for a radius of up to one pixel."""
    reach = math.ceil(radius)
    shares = np.minimum(radius + 1 - np.abs(np.arange(-reach, reach + 1)), 1) / (2 * radius + 1)
    weights = np.diff((UNIT * shares.cumsum()).round(), prepend=0).astype(np.uint16)
    padded = np.pad(photo, ((reach, reach), (reach, reach), (0, 0)), "edge")
    blurred = np.empty_like(photo)
    for rows in strips_of(Size.of(photo)):
        strip = padded[rows.start : rows.stop + 2 * reach].astype(np.uint16)
        down = _weighted_means(strip, weights)
        blurred[rows] = _weighted_means(down.swapaxes(0, 1), weights).swapaxes(0, 1)
    return blurred


def _weighted_means(levels: NDArray[np.uint16], weights: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Along the first axis, which loses one less than there are weights."""
    length = len(levels) - len(weights) + 1
    total = np.full_like(levels[:length], UNIT // 2)  # this rounds
    for shift, weight in enumerate(weights):
        total += weight * levels[shift : shift + length]
    total //= UNIT
    return total
