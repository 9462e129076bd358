"""`inspect`: what a dataset holds, and a class table that lists every value in its masks."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from whitecap.arrays import Size
from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.masks import Encoding, UnknownLabelError
from whitecap.datasets.obstacle_sizes import SIZES, counts_by_size, object_widths
from whitecap.datasets.sources import Source
from whitecap.datasets.stats import SourceStats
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
    frame_sizes: Counter[Size]
    obstacle_sizes: dict[str, int]  # how many are small, medium and large
    unlabelled: list[Path]  # photos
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
    frame_sizes: Counter[Size] = Counter()
    widths: list[float] = []

    def stats_of(source: Source) -> SourceStats:
        """By the table as it is at the time."""
        listed = table
        try:
            mask = dataset.read_ids(source, listed)
        except WhitecapError as error:
            return SourceStats(source, fault=error.with_traceback(None))
        if fault := dataset.photo_fault(source):
            return SourceStats(source, fault=WhitecapError(fault))
        return SourceStats(source, Size.of(mask), listed.shares(mask), object_widths(mask, listed))

    results = in_parallel(stats_of, dataset.sources)
    for source, stats in zip(track(dataset.sources, "Reading masks and photos", progress), results, strict=True):
        if isinstance(stats.fault, UnknownLabelError):  # a thread may have read it before the table last grew
            stats = stats_of(source)
        if isinstance(stats.fault, UnknownLabelError) and stats.fault.unlisted:
            table = _widened(table, stats.fault.unlisted)
            stats = stats_of(source)
        if stats.fault:
            faults.append(str(stats.fault))
        else:
            totals.update(stats.shares)
            masks_with.update(stats.shares.keys())
            frame_sizes[stats.size] += 1
            widths += stats.object_widths
    read = len(dataset.sources) - len(faults)
    if read == 0:
        raise WhitecapError(f"No source could be read. {faults[0]}")
    shares = {class_id: total / read for class_id, total in totals.items()}
    classes = ClassTable(tuple(sorted(table, key=lambda one: one.id)))
    obstacles = dict(zip(SIZES, counts_by_size(widths), strict=True))
    return Inspection(
        dataset, classes, encoding, shares, masks_with, frame_sizes, obstacles, dataset.unlabelled(), faults
    )


def _widened(table: ClassTable, unlisted: tuple[LabelClass, ...]) -> ClassTable:
    used = {one.id for one in table}
    free = (class_id for class_id in count() if class_id not in used)
    return ClassTable((*table, *(one if one.id >= 0 else replace(one, id=next(free)) for one in unlisted)))
