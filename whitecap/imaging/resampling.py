"""Resizing along one axis, with Pillow's weights. As a few small matrix products it is several times as fast."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whitecap.arrays import Floats

# Pixels of one block, along the longer of its two sides. Longer ones multiply more zeros, and shorter ones
# take more calls.
BLOCK_HEIGHT = 32
BLOCK_WIDTH = 128  # rows lie one after the other in memory, so narrow blocks are slow to read


class Kernel(NamedTuple):
    width: int  # pixels
    weight_at: Callable[[Any], Any]  # a distance from its centre


def _cubic(x: Any) -> Any:
    return np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


BOX = Kernel(1, np.ones_like)
BILINEAR = Kernel(2, lambda x: 1 - x)
BICUBIC = Kernel(4, _cubic)


class Block(NamedTuple):
    """Some pixels of the result, and the few of the source that they are mixed from."""

    targets: slice
    sources: slice
    weights: Floats  # (targets, sources)


def block_for(targets: slice, source: int, target: int, kernel: Kernel) -> Block:
    """To reduce, the kernel is widened, so that every pixel counts."""
    # Positions are whole numbers of 1 / (2 * target) pixels. With rounding, a pixel could fall between two boxes.
    centres = (2 * np.arange(target)[targets, None] + 1) * source
    pixel = 2 * target
    widening = max(source, target)
    reach = kernel.width * widening
    firsts = ((centres - reach + target) // pixel).clip(0)
    ends = ((centres + reach + target) // pixel).clip(0, source)
    taps = np.arange(firsts.min(), ends.max())
    distances = np.abs(taps * pixel + target - centres) / (2 * widening)
    weights = kernel.weight_at(distances) * ((taps >= firsts) & (taps < ends))
    weights /= weights.sum(axis=1, keepdims=True)
    return Block(targets, slice(int(firsts.min()), int(ends.max())), weights.astype(np.float32))


def with_height(planes: NDArray[Any], height: int, kernel: Kernel) -> Floats:
    """(..., h, w). Bytes become floats one block at a time, which keeps them in the CPU's cache."""
    resized = np.empty((*planes.shape[:-2], height, planes.shape[-1]), np.float32)
    for targets, sources, weights in _blocks(planes.shape[-2], height, kernel, BLOCK_HEIGHT):
        np.matmul(weights, planes[..., sources, :].astype(np.float32, copy=False), out=resized[..., targets, :])
    return resized


def with_width(planes: NDArray[Any], width: int, kernel: Kernel) -> Floats:
    """(..., h, w)"""
    resized = np.empty((*planes.shape[:-1], width), np.float32)
    for targets, sources, weights in _blocks(planes.shape[-1], width, kernel, BLOCK_WIDTH):
        np.matmul(planes[..., sources].astype(np.float32, copy=False), weights.T, out=resized[..., targets])
    return resized


@lru_cache(maxsize=256)
def _blocks(source: int, target: int, kernel: Kernel, length: int) -> list[Block]:
    step = max(min(length * target // source, length), 1)
    return [block_for(slice(start, start + step), source, target, kernel) for start in range(0, target, step)]
