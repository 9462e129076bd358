"""From maps of scores to classes, and from those to IoU."""

from collections.abc import Iterable, Sequence

import numpy as np

from whitecap.arrays import Floats, Mask


def best_index(maps: Sequence[Floats] | Floats, rising_indices: Iterable[int] | None = None) -> tuple[Floats, Mask]:
    """`max` and `argmax` over some of the maps. One map at a time stays in the CPU's cache, and is much faster."""
    top = np.full_like(maps[0], -np.inf)
    best = np.zeros(maps[0].shape, np.uint8)
    for index in range(len(maps)) if rising_indices is None else rising_indices:
        np.maximum(best, (maps[index] > top) * np.uint8(index), out=best)
        np.maximum(top, maps[index], out=top)
    return top, best


def confusion(truth: Mask, found: np.ndarray, classes: int) -> np.ndarray:
    """Pixel counts (true class, found class). A truth from `classes` up is no class."""
    pairs = truth.astype(np.uint16) * classes + found.astype(np.uint16)
    return np.bincount(pairs.ravel(), minlength=classes**2)[: classes**2].reshape(classes, classes)


def class_ious(counts: np.ndarray) -> Floats:
    """NaN for a class that the truth does not hold."""
    hits = np.diagonal(counts, axis1=-2, axis2=-1)
    present = counts.sum(-1)
    return np.asarray(np.where(present > 0, hits / np.maximum(present + counts.sum(-2) - hits, 1), np.nan))


def mean_iou(counts: np.ndarray) -> float:
    return float(np.nanmean(class_ious(counts)))
