"""Puts repainted pixels into a photo. No pixel outside the region changes."""

import numpy as np
from PIL import Image
from scipy import ndimage

from whitecap.arrays import Photo, Region


class BlendMask:
    """Blends over `width` pixels inside the region's edge. The photo's own border is no edge."""

    def __init__(self, region: Region, width: int) -> None:
        depth = np.full(region.shape, width + 1) if region.all() else ndimage.distance_transform_cdt(region)
        self.region = region
        self.core: Region = depth > width
        self.band: Region = region & ~self.core
        self._opacity = Image.fromarray((np.minimum(depth / (width + 1), 1) * 255).round().astype(np.uint8))

    def paste(self, photo: Photo, painted: Photo) -> Photo:
        return np.array(Image.composite(Image.fromarray(painted), Image.fromarray(photo), self._opacity))
