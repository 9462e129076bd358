"""Puts repainted pixels into a photo. No pixel outside the region changes."""

import numpy as np
from scipy import ndimage

from whitecap.arrays import Photo, Region


class Stencil:
    """Blends over `width` pixels inside the region's edge. The photo's own border is no edge."""

    def __init__(self, region: Region, width: int) -> None:
        depth = np.full(region.shape, width + 1) if region.all() else ndimage.distance_transform_cdt(region)
        self.region = region
        self.core: Region = depth > width
        self.band: Region = region & ~self.core
        self._opacity = (depth[self.band] / (width + 1))[:, None]

    def paste(self, photo: Photo, painted: Photo) -> Photo:
        result = np.where(self.core[..., None], painted, photo)
        mixed = self._opacity * painted[self.band] + (1 - self._opacity) * photo[self.band]
        result[self.band] = mixed.round()
        return result
