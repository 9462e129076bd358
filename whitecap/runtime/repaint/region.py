"""Which ground is repainted."""

import re

import numpy as np

from whitecap.arrays import Mask
from whitecap.datasets.classes import ClassTable, readable
from whitecap.recipes.schema import Surface

MARKING = re.compile("marking|mkgs|crossing")


def choose_ground(mask: Mask, table: ClassTable, surface: Surface, rng: np.random.Generator) -> list[str]:
    """A random subset of the ground classes present, enlarged until it covers enough. Empty if none can."""
    shares: dict[str, float] = {}
    for class_id, share in table.shares(mask).items():
        one = table[class_id]
        if one.role == "ground" and one.phrase != readable(surface.name):
            shares[one.phrase] = shares.get(one.phrase, 0) + share
    markings = [name for name in shares if MARKING.search(name)]
    surfaces = [str(name) for name in rng.permutation([name for name in shares if name not in markings])]
    fewest = rng.binomial(len(surfaces), 0.5) or 1
    for count in range(fewest, len(surfaces) + 1):
        chosen = surfaces[:count]
        if any("road" in one.ade20k for one in table if one.phrase in chosen):  # markings go with their surface
            chosen += markings
        if sum(shares[name] for name in chosen) >= surface.min_region:
            return sorted(chosen)
    return []
