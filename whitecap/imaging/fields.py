"""Fields: values such as a gain or a tint, which are known on a coarse grid and vary smoothly over a picture."""

from functools import lru_cache

import numpy as np
from scipy import ndimage

from whitecap.arrays import Floats, Photo, Region, Size
from whitecap.imaging.resampling import BICUBIC, Block, block_for, with_width
from whitecap.imaging.resize import resize_maps


def planes_of(photo: Photo) -> Floats:
    """(H, W, 3) bytes to (3, H, W). numpy is many times as fast along a long last axis."""
    return photo.transpose(2, 0, 1).astype(np.float32, order="C")


def photo_of(planes: Floats) -> Photo:
    return np.dstack(list((planes + np.float32(0.5)).clip(0, 255).astype(np.uint8)))


def size_of(planes: Floats) -> Size:
    return Size(planes.shape[2], planes.shape[1])


def coarser(size: Size, factor: float) -> Size:
    return Size(*(max(round(side / factor), 1) for side in size))


def no_wider(size: Size, width: int) -> Size:
    return coarser(size, max(size.width / width, 1))


def mean_over(planes: Floats, region: Region) -> Floats:
    """(planes, 1, 1)"""
    weights = region.ravel().astype(np.float32)
    return np.asarray(planes.reshape(len(planes), -1) @ weights / weights.sum())[:, None, None]


def local_means(planes: Floats, known: Region, size: Size) -> Floats:
    """On a grid of `size`, the means of the known pixels. A cell that has none takes the nearest that has."""
    weighted = np.empty((1 + len(planes), *known.shape), np.float32)
    weighted[0] = known
    np.multiply(planes, weighted[0], out=weighted[1:])
    sums = resize_maps(weighted, size)
    weights = sums[0]
    means: Floats = sums[1:] / np.maximum(weights, 1e-12)
    if (weights > 0).all():
        return means
    rows, columns = ndimage.distance_transform_edt(weights <= 0, return_distances=False, return_indices=True)
    return np.asarray(means[:, rows, columns])


def smoothed(planes: Floats, known: Region, factor: float) -> Floats:
    """The known pixels, blurred over `factor` pixels and carried on into the others."""
    size = size_of(planes)
    return resize_maps(local_means(planes, known, coarser(size, factor)), size)


class Field:
    """Enlarges (planes, h, w) bicubically. It gives a few rows at a time, which keeps memory small."""

    def __init__(self, planes: Floats, size: Size, rows: slice) -> None:
        """Only `rows` of the result will be asked for."""
        self._heights = planes.shape[1], size.height
        top, bottom, _ = rows.indices(size.height)
        self._first = _strip_block(top, top + 1, *self._heights).sources.start
        end = _strip_block(bottom - 1, bottom, *self._heights).sources.stop
        self._wide = with_width(planes[:, self._first : end], size.width, BICUBIC)

    def __getitem__(self, box: tuple[slice, slice]) -> Floats:
        rows, columns = box
        _, used, weights = _strip_block(rows.start, rows.stop, *self._heights)
        return np.asarray(weights @ self._wide[:, used.start - self._first : used.stop - self._first, columns])


@lru_cache(maxsize=4096)
def _strip_block(top: int, bottom: int, source: int, target: int) -> Block:
    return block_for(slice(top, bottom), source, target, BICUBIC)
