"""Pastes a sample's water on other places of its water, so that a seam or a change of texture is no cue."""

import math
from functools import lru_cache

import numpy as np

from whitecap.arrays import Floats, Photo, Region, Size
from whitecap.imaging.fields import planes_of
from whitecap.imaging.regions import used_rows
from whitecap.imaging.resampling import BICUBIC, with_height
from whitecap.runtime.generate.lighting import BLACK_LEVEL

TRIES = 20  # to find open water for a box
HEIGHTS = (1 / 150, 1 / 28)  # shares of the picture's width, like those of small obstacles
LEAST_HEIGHT = 4  # pixels
ASPECTS = (0.8, 2.2)  # its width over its height
BUMPS = 4  # of its outline, along each side
WAVE_GAINS = (1, 2.5)
# Of the covered water's. A smoother patch looks like a floating slab and a rougher one like debris.
LEAST_CONTRAST, MOST_CONTRAST = 0.5, 1.8
FAINT = 2  # levels of 255 that a patch may vary by on any water
Box = tuple[slice, slice]


def paste_water(image: Photo, water: Region, mean: float, rng: np.random.Generator) -> Photo:
    """A copy with up to about `mean` patches. Each has a hard edge and other waves, in the colour of what it covers."""
    if not water.any():
        return image
    patched = image.copy()
    free = water.copy()
    rows = used_rows(water)
    for _ in range(rng.poisson(mean)):
        height = max(_log_uniform(HEIGHTS, rng) * image.shape[1], LEAST_HEIGHT)
        size = Size(round(height * rng.uniform(*ASPECTS)), round(height))
        source = _box_within(water, rows, size, rng)
        target = _box_within(free, rows, size, rng)
        if source is None or target is None:
            continue
        own = _outline(size, rng)
        covered = _pixels(image[target], own)
        colour = covered.mean(axis=1, keepdims=True)
        waves = _waves(_pixels(image[source], own), colour) * _log_uniform(WAVE_GAINS, rng)
        contrast = np.sqrt(np.square(covered - colour).mean(axis=1)).mean()
        own_contrast = np.sqrt(np.square(waves).mean())
        if own_contrast < LEAST_CONTRAST * contrast:
            continue
        most = MOST_CONTRAST * contrast + FAINT
        waves *= most / max(own_contrast, most)
        for channel, levels in enumerate((colour + waves).round().clip(0, 255)):
            patched[(*target, channel)][own] = levels
        free[target] = False
    return patched


def _box_within(region: Region, rows: slice, size: Size, rng: np.random.Generator) -> Box | None:
    for top, left in rng.integers((rows.start, 0), (rows.stop, region.shape[1]), (TRIES, 2)).tolist():
        box = slice(top, top + size.height), slice(left, left + size.width)
        if np.count_nonzero(region[box]) == size.width * size.height:
            return box
    return None


def _outline(size: Size, rng: np.random.Generator) -> Region:
    """An ellipse with a few bumps."""
    down, y = _axis(size.height)
    across, x = _axis(size.width)
    bumps = down @ rng.random((BUMPS, BUMPS), np.float32) @ across.T
    return np.asarray(np.sqrt(x**2 + y[:, None] ** 2) < 0.55 + bumps / 2)


@lru_cache(maxsize=1024)
def _axis(length: int) -> tuple[Floats, Floats]:
    """The weights that spread the bumps along it, and its positions from -1 to 1."""
    return with_height(np.eye(BUMPS), length, BICUBIC), np.linspace(-1, 1, length, dtype=np.float32)


def _pixels(photo: Photo, own: Region) -> Floats:
    """(3, N)"""
    return planes_of(photo).reshape(3, -1).compress(own.ravel(), axis=1)


def _waves(pixels: Floats, colour: Floats) -> Floats:
    """How these pixels would differ from `colour`, if that were their mean."""
    mean = pixels.mean(axis=1, keepdims=True)
    return np.asarray((pixels - mean) * ((colour + BLACK_LEVEL) / (mean + BLACK_LEVEL)))


def _log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(limits[0]), math.log(limits[1])))
