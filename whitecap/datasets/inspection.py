"""`inspect`: what a dataset holds, and a class table that lists every value in its masks."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.masks import Encoding, UnknownLabelError
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.progress import Progress, track
from whitecap.threads import in_parallel


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset
    classes: ClassTable  # the dataset's, plus a nameless class for each value that it lacks
    encoding: Encoding | None  # None for outlines
    shares: dict[int, float]  # of the pixels of the average mask
    masks_with: Counter[int]
    faults: list[str]  # one for each source that cannot be read

    @property
    def lacking_a_role(self) -> list[LabelClass]:
        """A class that no pixel has needs none."""
        return [one for one in self.classes if not one.role and self.masks_with[one.id]]


def inspect_dataset(dataset: Dataset, progress: Progress) -> Inspection:
    if len(dataset.generated) < len(dataset.sources):
        dataset = dataset.real()
    encoding = None if hasattr(dataset.sources[0].mask, "draw") else dataset.encoding
    table = dataset.classes
    totals: Counter[int] = Counter()
    masks_with: Counter[int] = Counter()
    faults = []

    def shares_in(source: Source) -> dict[int, float] | WhitecapError:
        """By the table as it is at the time."""
        listed = table
        try:
            shares = listed.shares(dataset.read_ids(source, listed))
        except WhitecapError as error:
            return error.with_traceback(None)
        fault = dataset.photo_fault(source)
        return WhitecapError(fault) if fault else shares

    results = in_parallel(shares_in, dataset.sources)
    for source, result in zip(track(dataset.sources, "Reading masks and photos", progress), results, strict=True):
        if isinstance(result, UnknownLabelError):  # a thread may have read it before the table last grew
            result = shares_in(source)
        if isinstance(result, UnknownLabelError) and result.unlisted:
            table = _widened(table, result.unlisted)
            result = shares_in(source)
        if isinstance(result, WhitecapError):
            faults.append(str(result))
        else:
            totals.update(result)
            masks_with.update(result.keys())
    read = len(dataset.sources) - len(faults)
    if read == 0:
        raise WhitecapError(f"No source could be read. {faults[0]}")
    shares = {class_id: total / read for class_id, total in totals.items()}
    classes = ClassTable(tuple(sorted(table, key=lambda one: one.id)))
    return Inspection(dataset, classes, encoding, shares, masks_with, faults)


def _widened(table: ClassTable, unlisted: tuple[LabelClass, ...]) -> ClassTable:
    used = {one.id for one in table}
    free = (class_id for class_id in count() if class_id not in used)
    return ClassTable((*table, *(one if one.id >= 0 else replace(one, id=next(free)) for one in unlisted)))
