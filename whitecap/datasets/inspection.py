"""`inspect`: what a dataset holds, and a class table that lists every value in its masks."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

import numpy as np

from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.masks import UnknownLabelError, class_colours, label_values
from whitecap.datasets.sources import Source, opened, read_mask
from whitecap.errors import WhitecapError
from whitecap.progress import Progress, track


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset
    classes: ClassTable  # the dataset's, plus a nameless class for each value that it lacks
    shares: dict[int, float]  # of the pixels of the average mask
    masks_with: Counter[int]
    faults: list[str]  # one for each source that cannot be read


def inspect_dataset(dataset: Dataset, progress: Progress) -> Inspection:
    table, faults = dataset.classes, []
    totals: dict[int, float] = {}
    masks_with: Counter[int] = Counter()
    for source in track(dataset.sources, "Reading masks", progress):
        try:
            try:
                mask = read_mask(source, table)
            except UnknownLabelError:
                table = _widened(table, source)
                mask = read_mask(source, table)
        except WhitecapError as error:
            faults.append(str(error))
            continue
        for class_id, share in table.shares(mask).items():
            totals[class_id] = totals.get(class_id, 0) + share
            masks_with[class_id] += 1
    if (read := len(dataset.sources) - len(faults)) == 0:
        raise WhitecapError(f"No mask could be read. {faults[0]}")
    shares = {class_id: total / read for class_id, total in totals.items()}
    return Inspection(dataset, ClassTable(tuple(sorted(table, key=lambda one: one.id))), shares, masks_with, faults)


def _widened(table: ClassTable, source: Source) -> ClassTable:
    used = {one.id for one in table}
    with opened(source.mask) as image:
        values, are_colours = label_values(image, table)
    if are_colours:
        colours = class_colours(values, [one.colour for one in table if one.colour])
        free = (class_id for class_id in count() if class_id not in used)
        new = [LabelClass(next(free), "", colour) for colour in colours]
    else:
        ids = [int(value) for value in np.unique(values) if value not in used]
        new = [LabelClass(class_id, "") for class_id in ids]
    if len(used) + len(new) > 256 or len(new) > 150:
        raise WhitecapError(f"{source.name} holds too many different values to be a mask.")
    return ClassTable((*table, *new))
