"""A first look at sources, a window at a time, so that a large dataset starts as soon as a small one."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from scipy import ndimage

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

WINDOW = 256  # sources
SMALL_WIDTH = 1 / 8  # of the image


@dataclass(frozen=True, slots=True)
class SourceStats:
    source: Source
    size: Size = field(default=Size(1, 1))
    shares: dict[int, float] = field(default_factory=dict)  # of pixels, by class id
    small_objects: int = 0
    digest: str = ""
    fault: WhitecapError | None = None

    @property
    def class_ids(self) -> frozenset[int]:
        return frozenset(self.shares)


def survey(dataset: Dataset, sources: Sequence[Source]) -> list[SourceStats]:
    table, _ = dataset.ready_classes(), dataset.encoding  # decided once, before the threads ask

    def look(source: Source) -> SourceStats:
        try:
            mask, digest = dataset.read_mask(source), source.digest()
        except WhitecapError as error:
            return SourceStats(source, fault=error.with_traceback(None))
        return SourceStats(source, Size.of(mask), table.shares(mask), _small_objects(mask, table), digest)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(look, sources))


def most_useful_first(surveys: Sequence[SourceStats]) -> list[SourceStats]:
    """A source is worth more for each class that few others hold, and for its small obstacles."""
    holding = Counter(class_id for one in surveys for class_id in one.shares)

    def worth(one: SourceStats) -> float:
        return sum(math.log(len(surveys) / holding[class_id]) for class_id in one.shares) + math.log1p(
            one.small_objects
        )

    return sorted(surveys, key=worth, reverse=True)


def _small_objects(mask: Mask, table: ClassTable) -> int:
    coarse = mask[:: max(mask.shape[0] // 400, 1), :: max(mask.shape[1] // 500, 1)]
    boxes = ndimage.find_objects(ndimage.label(table.where(coarse, "object"))[0])
    return sum(box[1].stop - box[1].start < SMALL_WIDTH * coarse.shape[1] for box in boxes)
