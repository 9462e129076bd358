"""Resizing of photos, masks and maps of scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from whitecap.arrays import Floats, Mask, Photo, Region, Size
from whitecap.imaging.resampling import BILINEAR, Kernel, with_height, with_width


def resize_photo(photo: Photo, size: Size) -> Photo:
    if Size.of(photo) == size:
        return photo
    return np.asarray(Image.fromarray(photo).resize(size, Image.Resampling.LANCZOS))


def resize_maps(maps: NDArray[Any], size: Size, kernel: Kernel = BILINEAR) -> Floats:
    """(..., h, w)"""
    # Changing the width costs more, so that is done while there are the fewest rows.
    if size.height < maps.shape[-2]:
        return with_width(with_height(maps, size.height, kernel), size.width, kernel)
    return with_height(with_width(maps, size.width, kernel), size.height, kernel)


def resized_planes(photo: Photo, size: Size, kernel: Kernel) -> Floats:
    """(H, W, 3) bytes to (3, h, w)."""
    rows = with_height(photo.reshape(len(photo), -1), size.height, kernel).reshape(size.height, -1, 3)
    return with_width(np.ascontiguousarray(rows.transpose(2, 0, 1)), size.width, kernel)


def nearest_indices(source: int, target: int) -> NDArray[np.intp]:
    """Along one axis, the source pixel under the centre of each target pixel."""
    return (2 * np.arange(target) + 1) * source // (2 * target)


def resize_mask(mask: Mask, size: Size) -> Mask:
    rows = nearest_indices(mask.shape[0], size.height)
    columns = nearest_indices(mask.shape[1], size.width)
    if size.width == mask.shape[1]:
        return mask.take(rows, axis=0)
    if size.height < len(mask):
        return mask.take(rows, axis=0).take(columns, axis=1)
    return mask.take(columns, axis=1).take(rows, axis=0)


def resize_region(region: Region, size: Size) -> Region:
    return resize_mask(region.view(np.uint8), size).view(bool)
