"""A mask's objects, one by one. Instance labels tell apart those that touch, and never change a pixel's class."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from whitecap.arrays import Mask, Region, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.images import opened
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.imaging.regions import Part, connected_parts, part_around

# LaRS's kinds of dynamic obstacle, by the red level of its panoptic masks. Green and blue number the instances.
LARS_KINDS = {11: "boat", 12: "row boat", 13: "paddle board", 14: "buoy", 15: "swimmer", 16: "animal", 17: "float"}
LARS_KINDS |= {19: ""}  # "other"


class InstanceLabelError(WhitecapError):
    """It fails one sample, not the run."""


class Instance(NamedTuple):
    part: Part
    class_id: int
    is_labelled: bool = False  # as an instance. Otherwise it is a connected part of its class
    kind: str = ""  # a common name that says more than its class does


@runtime_checkable
class HasInstances(Protocol):
    def object_regions(self, table: ClassTable) -> Iterator[Region]:
        """The smallest first."""


def instances_in(source: Source, mask: Mask, table: ClassTable) -> list[Instance]:
    """Every pixel of a class with the role `object` is in just one."""
    left = table.where(mask, "object")
    instances = []
    for labelled, kind in _labelled_parts(source, Size.of(mask), table):
        box = labelled.box
        for class_id in np.unique(mask[box][labelled.own & left[box]]).tolist():
            own = labelled.own & left[box] & (mask[box] == class_id)
            left[box] &= ~own
            instances.append(Instance(part_around(own, box), class_id, True, kind))
    for one in table.with_role("object"):
        instances += [Instance(part, one.id) for part in connected_parts(left & (mask == one.id))]
    return instances


def outline_digest(part: Part, class_id: int) -> str:
    """It changes if this object's label does, and not with the rest of its mask."""
    facts = [class_id, *(int(edge) for side in part.box for edge in (side.start, side.stop))]
    return hashlib.sha256(str(facts).encode() + part.own.tobytes()).hexdigest()[:8]


def panoptic_file(source: Source) -> Path | None:
    if isinstance(source.mask, Path) and source.mask.parent.name == "semantic_masks":
        path = source.mask.parent.with_name("panoptic_masks") / source.mask.name
        return path if path.is_file() else None
    return None


def _labelled_parts(source: Source, size: Size, table: ClassTable) -> Iterator[tuple[Part, str]]:
    if path := panoptic_file(source):
        yield from _lars_parts(path, size)
    elif isinstance(source.mask, HasInstances):
        for region in source.mask.object_regions(table):
            if region.any() and Size.of(region) == size:  # a mask that was turned to fit its photo has another size
                yield part_around(region), ""


def _lars_parts(path: Path, size: Size) -> Iterator[tuple[Part, str]]:
    try:
        with opened(path) as image:
            red, green, blue = map(np.asarray, image.convert("RGB").split())
    except WhitecapError as error:
        raise InstanceLabelError(str(error)) from None
    if Size.of(red) != size:
        raise InstanceLabelError(f"{path} is {Size.of(red)}, but its semantic mask is {size}.")
    for group in connected_parts(red >= min(LARS_KINDS)):
        box = group.box
        ids = red[box].astype(np.int32) << 16 | green[box].astype(np.int32) << 8 | blue[box]
        for one in np.unique(ids[group.own]).tolist():
            if one >> 16 in LARS_KINDS:
                yield part_around(group.own & (ids == one), box), LARS_KINDS[one >> 16]
