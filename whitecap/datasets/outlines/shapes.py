"""What the outline formats share: their result, and the order in which shapes are drawn."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco

from whitecap.arrays import Mask, Region, Size
from whitecap.datasets.classes import USUAL_IGNORE_ID, ClassTable, LabelClass
from whitecap.datasets.images import MOST_PIXELS
from whitecap.datasets.masks import unknown_label
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

Shape = tuple[int, Any]  # a class id, and COCO's polygons or run lengths


class Outlines(NamedTuple):
    sources: list[Source]
    classes: ClassTable
    classes_from: Path
    by_name: bool = False  # its shapes name their class, so any table's ids will do


def table_of(names: Iterable[tuple[Any, Any]]) -> ClassTable:
    classes = [LabelClass(int(class_id), str(name)) for class_id, name in names]
    if all(one.id != USUAL_IGNORE_ID for one in classes):
        classes.append(LabelClass(USUAL_IGNORE_ID, "unlabelled"))
    return ClassTable(tuple(one.completed() for one in classes))


def draw(shapes: Sequence[Shape], size: Size, table: ClassTable, name: str) -> Mask:
    """Small shapes lie on large ones, but scenery never lies on an object. What no shape covers is ignore."""
    if not all(outline for _, outline in shapes):  # it would get the label of whatever lies under it
        raise WhitecapError(
            f"{name} has an object with no polygon and no run-length mask. Boxes alone are no segmentation labels."
        )
    if unknown := sorted({class_id for class_id, _ in shapes} - {one.id for one in table}):
        raise unknown_label(name, f"the class {unknown[0]}", [LabelClass(class_id, "") for class_id in unknown])
    require_size(size, name)
    mask = np.full(size[::-1], table.ignore_id, np.uint8)
    objects = np.zeros(mask.shape, bool)
    encoded = [(table[class_id], _checked(_run_lengths, name, outline, size)) for class_id, outline in shapes]
    for one, runs in sorted(encoded, key=lambda pair: -int(coco.area(pair[1]))):
        inside = _checked(coco.decode, name, runs) > 0
        if one.is_scenery:
            inside &= ~objects
        elif one.role != "ignore":
            objects |= inside
        mask[inside] = one.id
    return mask


def object_regions(shapes: Sequence[Shape], size: Size, table: ClassTable) -> Iterator[Region]:
    """The smallest first. The shapes have been drawn before, so they are sound."""
    encoded = [_run_lengths(outline, size) for class_id, outline in shapes if table[class_id].role == "object"]
    for runs in sorted(encoded, key=lambda runs: int(coco.area(runs))):
        yield coco.decode(runs) > 0


def require_size(size: Size, name: str) -> None:
    if min(size) < 1 or size.width * size.height > MOST_PIXELS:
        raise WhitecapError(f"{name} is {size}, past the limit of {MOST_PIXELS // 10**6} megapixels.")


def run_lengths_of(region: Region) -> Any:
    return coco.encode(np.asfortranarray(region, np.uint8))


def _checked(work: Callable[..., Any], name: str, *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception as error:  # pycocotools raises the base class itself
        raise WhitecapError(f"{name} has an outline that cannot be drawn: {error}") from None


def _run_lengths(outline: Any, size: Size) -> Any:
    if isinstance(outline, list):
        polygons = [polygon for polygon in outline if len(polygon) >= 6]
        return coco.merge(coco.frPyObjects(polygons, size.height, size.width))
    if list(outline["size"]) != [size.height, size.width]:
        raise ValueError(f"its mask is {outline['size']}, and the image {size}")
    return coco.frPyObjects(outline, size.height, size.width) if isinstance(outline["counts"], list) else outline
