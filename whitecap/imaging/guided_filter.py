"""The guided filter of He, Sun and Tang: it moves the edges of a coarse map onto those of a picture."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from whitecap.arrays import Floats
from whitecap.imaging.fields import size_of
from whitecap.imaging.resize import resize_maps


class LinearFit(NamedTuple):
    """Around each cell, a map as a linear function of the guide's colour."""

    slopes: Floats  # (3, maps, h, w)
    offsets: Floats  # (maps, h, w)

    def applied(self, guide: Floats, index: int) -> Floats:
        """One of the maps. The guide may be finer than the one that was fitted on."""
        slopes = resize_maps(self.slopes[:, index], size_of(guide))
        offset = resize_maps(self.offsets[index], size_of(guide))
        return np.asarray(np.einsum("cyx,cyx->yx", slopes, guide) + offset)


def fit_to_guide(maps: Floats, guide: Floats, side: int, ridge: float) -> LinearFit:
    """A ridge regression in every square of `side` cells. `guide` is (3, h, w)."""

    def mean(planes: Floats) -> Floats:
        return ndimage.uniform_filter(planes, side, axes=(-2, -1))

    guide_mean = mean(guide)
    maps_mean = mean(maps)
    covariance = mean(guide[:, None] * maps) - guide_mean[:, None] * maps_mean
    variance = mean(guide[:, None] * guide) - guide_mean[:, None] * guide_mean
    by_cell = 2, 3, 0, 1  # this order of axes is its own inverse
    regularised = variance.transpose(by_cell) + ridge * np.eye(3, dtype=np.float32)
    slopes = np.linalg.solve(regularised, covariance.transpose(by_cell)).transpose(by_cell)
    offsets = maps_mean - (slopes * guide_mean[:, None]).sum(axis=0)
    return LinearFit(mean(slopes), mean(offsets))
