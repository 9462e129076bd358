"""Whether an object can be seen: it must differ from the water and sky beside it by more than those vary."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Photo, Region
from whitecap.imaging.regions import Box, Part, dilated, grown

MOST_SIDE = 64  # pixels to which an object and its surroundings are reduced
AVERAGED = 4  # pixels along each side of a reduced one, that are enough to average the ripples
FEWEST_AROUND = 8  # reduced pixels. An object with less water and sky beside it cannot be lost in them
QUANTILE = 0.75  # of an object's pixels, which may look like the background
MARGIN = 1.8  # times the background's own variation
LEAST_CONTRAST = 3  # levels of 255, below which no difference shows
WIDE = 1 / 8  # of the picture. The background of a wider object varies mostly from side to side, which hides nothing
WIDE_CONTRAST = 10  # levels, at which such an object shows


def is_visible(photos: Sequence[Photo], part: Part, background: Region) -> bool:
    """In each of the photos. `background` is the open water and sky."""
    view = _View.of(part, background)
    if np.count_nonzero(view.around) < FEWEST_AROUND:
        return True
    is_wide = part.width > WIDE * background.shape[1]
    return all(_stands_out(*view.differences(photo), is_wide) for photo in photos)


def _stands_out(own: Floats, around: Floats, is_wide: bool) -> bool:
    if is_wide and np.quantile(np.abs(own).max(axis=1), QUANTILE) > WIDE_CONTRAST:
        return True
    # Mahalanobis distances: waves change the water's brightness far more than its colour.
    covariance = np.cov(around.T) + LEAST_CONTRAST**2 * np.eye(3)
    whitening = np.linalg.cholesky(np.linalg.inv(covariance))
    distance, usual = (np.quantile(np.linalg.norm(one @ whitening, axis=1), QUANTILE) for one in (own, around))
    return bool(distance > MARGIN * max(usual, 1))


class _View(NamedTuple):
    """An object and its surroundings, reduced."""

    box: Box  # with a stride
    factor: int
    own: Region
    around: Region

    @classmethod
    def of(cls, part: Part, background: Region) -> "_View":
        thickness = part.thickness()
        rows, columns = grown(part.box, max(round(2 * thickness), 8))
        height, width = background.shape
        box = slice(rows.start, min(rows.stop, height)), slice(columns.start, min(columns.stop, width))
        factor = max(int(min(thickness / 4, max(side.stop - side.start for side in box) / MOST_SIDE)), 1)
        stride = max(factor // AVERAGED, 1)
        thinned = tuple(slice(side.start, side.stop, stride) for side in box)
        own = part.within(box)[::stride, ::stride]
        around = background[thinned] & ~dilated(own, 1)

        factor //= stride
        own_share = _reduced(own * np.uint8(255), factor)
        return cls(thinned, factor, own_share >= own_share.max() / 2, _reduced(around * np.uint8(255), factor) == 255)

    def differences(self, photo: Photo) -> tuple[Floats, Floats]:
        """How each pixel differs from the background's mean in its row: (pixels, 3) for the part, and around it."""
        pixels = _reduced(photo[self.box], self.factor).astype(np.float32)
        differences = pixels - _row_means(pixels, self.around)[:, None]
        return differences[self.own], differences[self.around]


def _reduced(picture: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).reduce(factor))


def _row_means(pixels: Floats, known: Region) -> Floats:
    """(rows, 3). Water and sky change with the row, and most of all at the horizon."""
    counts = known.sum(axis=1)
    rows = np.flatnonzero(counts)
    means = np.einsum("yxc,yx->cy", pixels[rows], known[rows]) / counts[rows]
    return np.stack([np.interp(np.arange(len(known)), rows, channel) for channel in means], axis=1)
