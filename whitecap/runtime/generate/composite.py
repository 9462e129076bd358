"""A sample at the model's size, as the paper makes it. Only small objects and the own hull come from the photo."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from whitecap.arrays import CELL, Mask, Photo, Region, Size
from whitecap.datasets.classes import DRAWN_ROLES, ClassTable
from whitecap.datasets.records import Record
from whitecap.imaging.regions import Part, connected_parts, grown
from whitecap.imaging.resize import nearest_indices, resize_mask, resize_photo
from whitecap.runtime.generate.lighting import BLACK_LEVEL

SURROUND = 6  # pixels around a pasted object whose tone it is matched to


class Composed(NamedTuple):
    image: Photo
    label: Mask
    drawn: Region  # where the generator's pixels carry a label, which the check must confirm
    details: Record


class Composite(Protocol):
    """What the generator is to draw, and how its picture becomes a sample."""

    @property
    def scene(self) -> Mask: ...

    @property
    def scene_classes(self) -> ClassTable: ...

    def compose(self, generated: Photo) -> Composed: ...


@dataclass(frozen=True)
class ModelSizeComposite:
    label: Mask
    scene_classes: ClassTable
    drawn: Region
    kept: Region  # the source's pixels, unchanged
    small: NDArray[np.int32]  # each small object that is pasted has its own number; 0 is none
    photo: Photo | None
    objects: dict[str, int]  # how many are drawn, pasted and ignored

    @cached_property
    def scene(self) -> Mask:
        return nearest_classes(self.label, self.drawn)

    def compose(self, generated: Photo) -> Composed:
        image = generated.copy()
        if self.photo is not None:
            image[self.kept] = self.photo[self.kept]
            for number, box in enumerate(ndimage.find_objects(self.small), 1):
                if box:
                    around = grown(box, SURROUND)
                    own = self.small[around] == number
                    image[around][own] = _in_tone(self.photo[around], image[around], self.drawn[around])[own]
        return Composed(image, self.label, self.drawn, {"objects": self.objects})


def nearest_classes(label: Mask, drawn: Region) -> Mask:
    """Every pixel that is not drawn takes the class of the nearest one that is."""
    if drawn.all():
        return label
    nearest = ndimage.distance_transform_edt(~drawn, return_distances=False, return_indices=True)
    return np.asarray(label[nearest[0], nearest[1]])


def is_small(part: Part, source: Size, size: Size, small_width: float) -> bool:
    """Too narrow or too thin to be left to a generator that works at `size`."""
    x_scale = size.width / source.width
    y_scale = size.height / source.height
    is_thin = small_width > 0 and part.thickness(x_scale, y_scale) < CELL
    return is_thin or part.width * x_scale < small_width * size.width


def split_mask(
    mask: Mask, photo: Photo | None, table: ClassTable, size: Size, small_width: float
) -> ModelSizeComposite:
    small_parts, large_count = _small_objects(mask, table, size, small_width)
    label = resize_mask(mask, size)
    pixels = None if photo is None else resize_photo(photo, size).copy()
    small = np.zeros(label.shape, np.int32)
    for number, part in enumerate(small_parts, 1):
        at_source, at_size = _sampled_pixels(part, Size.of(mask), size)
        label[at_size] = mask[at_source]
        small[at_size] = number
        if pixels is not None and photo is not None:  # interpolation would thin its colour with the water's
            pixels[at_size] = photo[at_source]

    drawn = table.where(label, *DRAWN_ROLES) & (small == 0)
    kept = table.where(label, "keep")
    if photo is None:
        label[kept] = table.ignore_id
        for box in filter(None, ndimage.find_objects(small)):
            label[box] = table.ignore_id
            drawn[box] = False
        small[:] = 0
    pasted = 0 if photo is None else len(small_parts)
    objects = {"drawn": large_count, "pasted": pasted, "ignored": len(small_parts) - pasted}
    return ModelSizeComposite(label, table, drawn, kept, small, pixels, objects)


def _small_objects(mask: Mask, table: ClassTable, size: Size, small_width: float) -> tuple[list[Part], int]:
    """Found at the source's size, where none has been lost yet. Also counts the other objects."""
    parts = [part for one in table.with_role("object") for part in connected_parts(mask == one.id)]
    small = [part for part in parts if is_small(part, Size.of(mask), size, small_width)]
    return small, len(parts) - len(small)


Points = tuple[NDArray[np.intp], NDArray[np.intp]]  # rows and columns


def _sampled_pixels(part: Part, source: Size, size: Size) -> tuple[Points, Points]:
    """Its pixels that a resize samples, and where they go. One that falls between the samples keeps its centre."""
    ys, xs = part.box
    rows = nearest_indices(source.height, size.height)
    columns = nearest_indices(source.width, size.width)
    in_rows = np.flatnonzero((rows >= ys.start) & (rows < ys.stop))
    in_columns = np.flatnonzero((columns >= xs.start) & (columns < xs.stop))
    y, x = np.nonzero(part.own[np.ix_(rows[in_rows] - ys.start, columns[in_columns] - xs.start)])
    if len(y) > 0:
        return (rows[in_rows[y]], columns[in_columns[x]]), (in_rows[y], in_columns[x])
    points = np.argwhere(part.own)
    y, x = (points[[np.square(points - points.mean(0)).sum(1).argmin()]] + [ys.start, xs.start]).T
    return (y, x), (y * size.height // source.height, x * size.width // source.width)


def _in_tone(source: Photo, generated: Photo, surround: Region) -> Photo:
    """`source` under the generated light. A gain, so that an object keeps its contrast."""
    if not surround.any():
        return source
    gain = (generated[surround].mean(0) + BLACK_LEVEL) / (source[surround].mean(0) + BLACK_LEVEL)
    toned: Photo = (source * gain).round().clip(0, 255).astype(np.uint8)
    return toned
