"""Puts repainted pixels into a photo. No pixel outside the region changes."""

import numpy as np
from PIL import Image

from whitecap.arrays import Photo, Region
from whitecap.imaging.regions import eroded


class BlendMask:
    """Blends over `width` pixels inside the region's edge. The photo's own border is no edge."""

    def __init__(self, region: Region, width: int) -> None:
        core, depth = region, region.astype(np.uint8)
        for _ in range(width):
            core = eroded(core, 1)
            depth += core
        self.region = region
        self.core = core
        self.band: Region = region & ~core
        opacity_at_depth = (np.arange(width + 2) / (width + 1) * 255).round().astype(np.uint8)
        self._opacity = Image.fromarray(opacity_at_depth.take(depth))

    def paste(self, photo: Photo, painted: Photo) -> Photo:
        return np.array(Image.composite(Image.fromarray(painted), Image.fromarray(photo), self._opacity))


def pasted(photo: Photo, region: Region, onto: Photo) -> Photo:
    """With a hard edge. Pillow does this several times as fast as numpy's indexing."""
    return np.array(Image.composite(Image.fromarray(photo), Image.fromarray(onto), Image.fromarray(region)))
