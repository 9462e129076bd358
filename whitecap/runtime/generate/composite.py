"""Splits a mask into what the generator draws and what is carried over from the source photo."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from whitecap.arrays import CELL, Mask, Photo, Region, Size, nearest_indices, resize_photo
from whitecap.datasets.classes import ClassTable

DRAWN_ROLES = ("scene", "object", "ground", "vegetation")
EIGHT_NEIGHBOURS = np.ones((3, 3), bool)
SURROUND = 6  # pixels around a pasted object whose tone it is matched to
BLACK_LEVEL = 16  # keeps the ratio of two dark tones within reason
Box = tuple[slice, ...]


@dataclass(frozen=True)
class Composite:
    """All at the sample's size."""

    label: Mask
    drawn: Region  # where the generator's pixels carry a label
    kept: Region  # the source's pixels, unchanged
    small: NDArray[np.int32]  # each small object that is pasted has its own number; 0 is none
    photo: Photo | None
    objects: dict[str, int]  # how many are drawn, pasted and ignored

    def scene(self) -> Mask:
        """The classes to draw. Every other pixel takes the nearest of them."""
        if self.drawn.all():
            return self.label
        nearest = ndimage.distance_transform_edt(~self.drawn, return_distances=False, return_indices=True)
        return np.asarray(self.label[nearest[0], nearest[1]])

    def compose(self, generated: Photo) -> Photo:
        if self.photo is None:
            return generated
        image = np.where(self.kept[..., None], self.photo, generated)
        for number, box in enumerate(ndimage.find_objects(self.small), 1):
            if box:
                around = grown(box, SURROUND)
                own, surround = self.small[around] == number, self.drawn[around]
                image[around][own] = _in_tone(self.photo[around], image[around], surround)[own]
        return image


def nearest_in_aspect(source: Size, sizes: list[Size]) -> Size:
    return min(sizes, key=lambda size: abs(np.log(size.width / size.height * source.height / source.width)))


def lay_out(mask: Mask, photo: Photo | None, table: ClassTable, size: Size, small_width: float) -> Composite:
    grid = np.ix_(nearest_indices(mask.shape[0], size.height), nearest_indices(mask.shape[1], size.width))
    small_at_source, large_count = _small_objects(mask, table, size, small_width)
    label, small = mask[grid], small_at_source[grid]
    # Interpolation would thin a small object's colour with the water around it.
    pixels = None if photo is None else np.where(small[..., None], photo[grid], resize_photo(photo, size))
    boxes = ndimage.find_objects(small_at_source)
    for number in np.setdiff1d(np.arange(1, len(boxes) + 1), small):  # fell between the samples
        y, x = _central_pixel(small_at_source[boxes[number - 1]] == number, boxes[number - 1])
        target = y * size.height // mask.shape[0], x * size.width // mask.shape[1]
        label[target], small[target] = mask[y, x], number
        if pixels is not None and photo is not None:
            pixels[target] = photo[y, x]

    drawn, kept = table.where(label, *DRAWN_ROLES) & (small == 0), table.where(label, "keep")
    if photo is None:
        label[kept] = table.ignore_id
        for box in filter(None, ndimage.find_objects(small)):
            label[box], drawn[box] = table.ignore_id, False
    pasted = 0 if photo is None else len(boxes)
    objects = {"drawn": large_count, "pasted": pasted, "ignored": len(boxes) - pasted}
    return Composite(label, drawn, kept, small * (photo is not None), pixels, objects)


def grown(box: Box, margin: int) -> Box:
    rows, columns = (slice(max(side.start - margin, 0), side.stop + margin) for side in box)
    return rows, columns


def _small_objects(mask: Mask, table: ClassTable, size: Size, small_width: float) -> tuple[NDArray[np.int32], int]:
    """Found at the source's size, where none has been lost yet. Also counts the other objects."""
    small, small_count, large_count = np.zeros(mask.shape, np.int32), 0, 0
    x_scale, y_scale = size.width / mask.shape[1], size.height / mask.shape[0]
    for one in table.with_role("object"):
        if not (of_class := mask == one.id).any():
            continue
        parts, _ = ndimage.label(of_class, EIGHT_NEIGHBOURS)
        for number, box in enumerate(ndimage.find_objects(parts), 1):
            own = parts[box] == number
            height, width = own.shape[0] * y_scale, own.shape[1] * x_scale
            thickness = own.sum() * x_scale * y_scale / max(height, width)
            if width < small_width * size.width or (small_width and thickness < CELL):
                small_count += 1
                small[box][own] = small_count
            else:
                large_count += 1
    return small, large_count


def _central_pixel(own: Region, box: Box) -> tuple[int, int]:
    points = np.argwhere(own)
    y, x = points[np.square(points - points.mean(0)).sum(1).argmin()]
    return box[0].start + y, box[1].start + x


def _in_tone(source: Photo, generated: Photo, surround: Region) -> Photo:
    """`source` under the generated light. A gain, so that an object keeps its contrast."""
    if not surround.any():
        return source
    gain = (generated[surround].mean(0) + BLACK_LEVEL) / (source[surround].mean(0) + BLACK_LEVEL)
    toned: Photo = (source * gain).round().clip(0, 255).astype(np.uint8)
    return toned
