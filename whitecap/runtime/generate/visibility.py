"""Whether an object can be seen: it must differ from the water and sky beside it by more than those vary."""

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Photo, Region
from whitecap.imaging.regions import Part, dilated, grown

MOST_SIDE = 64  # pixels to which an object and its surroundings are reduced
AVERAGED = 4  # pixels along each side of a reduced one, that are enough to average the ripples
FEWEST_AROUND = 8  # reduced pixels. An object with less water and sky beside it cannot be lost in them
QUANTILE = 0.75  # of an object's pixels, which may look like the background
MARGIN = 1.8  # times the background's own variation
LEAST_CONTRAST = 3  # levels of 255, below which no difference shows
WIDE = 1 / 8  # of the picture. The background of a wider object varies mostly from side to side, which hides nothing
WIDE_CONTRAST = 10  # levels, at which such an object shows


def is_visible(photo: Photo, part: Part, background: Region) -> bool:
    """`background` is the open water and sky."""
    own, around = _differences(photo, part, background)
    if len(around) < FEWEST_AROUND:
        return True
    if part.width > WIDE * photo.shape[1] and np.quantile(np.abs(own).max(axis=1), QUANTILE) > WIDE_CONTRAST:
        return True
    # Mahalanobis distances: waves change the water's brightness far more than its colour.
    covariance = np.cov(around.T) + LEAST_CONTRAST**2 * np.eye(3)
    whitening = np.linalg.cholesky(np.linalg.inv(covariance))
    distance, usual = (np.quantile(np.linalg.norm(one @ whitening, axis=1), QUANTILE) for one in (own, around))
    return bool(distance > MARGIN * max(usual, 1))


def _differences(photo: Photo, part: Part, background: Region) -> tuple[Floats, Floats]:
    """How each pixel differs from the background's mean in its row: (pixels, 3) for the part, and around it."""
    thickness = part.thickness()
    rows, columns = grown(part.box, max(round(2 * thickness), 8))
    height, width = background.shape
    box = slice(rows.start, min(rows.stop, height)), slice(columns.start, min(columns.stop, width))
    factor = max(int(min(thickness / 4, max(side.stop - side.start for side in box) / MOST_SIDE)), 1)
    stride = max(factor // AVERAGED, 1)
    thinned = np.s_[::stride, ::stride]
    own = part.within(box)[thinned]
    around = background[box][thinned] & ~dilated(own, 1)

    factor //= stride
    pixels = _reduced(photo[box][thinned], factor).astype(np.float32)
    own_share = _reduced(own * np.uint8(255), factor)
    around = _reduced(around * np.uint8(255), factor) == 255
    differences = pixels - _row_means(pixels, around)[:, None] if around.any() else pixels
    return differences[own_share >= own_share.max() / 2], differences[around]


def _reduced(picture: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).reduce(factor))


def _row_means(pixels: Floats, known: Region) -> Floats:
    """(rows, 3). Water and sky change with the row, and most of all at the horizon."""
    counts = known.sum(axis=1)
    rows = np.flatnonzero(counts)
    means = np.einsum("yxc,yx->cy", pixels[rows], known[rows]) / counts[rows]
    return np.stack([np.interp(np.arange(len(known)), rows, channel) for channel in means], axis=1)
