"""Which ground is repainted, and how much of it the new surface covers."""

import re

import numpy as np
from scipy import ndimage

from whitecap.arrays import Floats, Mask, Region, Size
from whitecap.datasets.classes import ClassTable, readable
from whitecap.errors import WhitecapError
from whitecap.imaging.fields import coarser
from whitecap.imaging.resize import resize_maps, resize_region
from whitecap.recipes.schema import Surface

MARKING = re.compile("marking|mkgs|crossing")
GRID_SIDE = 384  # cells along the photo's longer side, on which the cover is drawn
EDGE_SCALES = (3, 7, 18)  # cells; the sizes of the edge's bends
PATCH_SCALES = (4, 10, 24, 56)
FORESHORTENING = 2.5  # a round patch on the ground is this many times as wide as high


def require_ground(table: ClassTable, surface: Surface) -> None:
    for one in map(table.require, surface.covers or ()):
        if one.role != "ground" or one.phrase == readable(surface.name):
            raise WhitecapError(
                f"surface.covers names '{one.name}', which is no other ground class. "
                "If it is ground, give it that role in the class table."
            )


def choose_ground(mask: Mask, table: ClassTable, surface: Surface, rng: np.random.Generator) -> list[str]:
    """The recipe's classes, or a random subset of those present that covers enough. Empty if they cover too little."""
    shares: dict[str, float] = {}
    for class_id, share in table.shares(mask).items():
        one = table[class_id]
        if one.role == "ground" and one.phrase != readable(surface.name):
            shares[one.phrase] = shares.get(one.phrase, 0) + share
    markings = [name for name in shares if MARKING.search(name)]
    if surface.covers:
        surfaces = [name for name in shares if name in map(readable, surface.covers)]
        fewest = max(len(surfaces), 1)
    else:
        surfaces = [str(name) for name in rng.permutation([name for name in shares if name not in markings])]
        fewest = rng.binomial(len(surfaces), 0.5) or 1
    for count in range(fewest, len(surfaces) + 1):
        chosen = surfaces[:count]
        if any("road" in one.ade20k for one in table if one.phrase in chosen):  # markings go with their surface
            chosen += [name for name in markings if name not in chosen]
        if sum(shares[name] for name in chosen) >= surface.min_region:
            return sorted(chosen)
    return []


def covered_part(ground: Region, surface: Surface, rng: np.random.Generator) -> Region:
    """It keeps back from the ground's edge by a varying distance, as an annotator's straight lines would be a cue."""
    full = Size.of(ground)
    size = coarser(full, max(max(full) / GRID_SIDE, 1))
    coarse = resize_region(ground, size)
    margins = []  # each is positive where the ground is covered
    if surface.rough_edge and coarse.any() and not coarse.all():
        depth = ndimage.distance_transform_edt(coarse) - 0.5
        margins.append(
            depth - surface.rough_edge * size.width * (0.55 + 0.3 * _noise(size, EDGE_SCALES, rng)).clip(0.05)
        )
    if surface.patchiness and coarse.any():
        height = _noise(size, PATCH_SCALES, rng)
        margins.append(PATCH_SCALES[0] * (height - np.quantile(height[coarse], surface.patchiness)))
    if not margins:
        return ground
    return np.asarray(ground & (resize_maps(np.minimum.reduce(margins), full) > 0))


def _noise(size: Size, scales: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """Smooth, and of unit variance. Its larger features are the stronger ones."""
    total = np.zeros(size[::-1], np.float32)
    for scale in scales:
        shape = round(size.height * FORESHORTENING / scale) + 2, size.width // scale + 2
        total += scale**0.75 * resize_maps(rng.standard_normal((1, *shape), np.float32), size)[0]
    return np.asarray(total / (total.std() + 1e-6))
