"""A first look at sources' masks, by which a run orders them and the check chooses its reference."""

import math
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from whitecap.arrays import Size
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.obstacle_sizes import object_widths
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.threads import in_parallel


@dataclass(frozen=True, slots=True)
class SourceStats:
    source: Source
    size: Size = field(default=Size(1, 1))
    shares: dict[int, float] = field(default_factory=dict)  # of pixels, by class id
    object_widths: tuple[float, ...] = ()  # as shares of the mask's width
    fault: WhitecapError | None = None

    @property
    def class_ids(self) -> frozenset[int]:
        return frozenset(self.shares)


class StatsReader:
    """Reads each mask once, however often it is asked for."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._known: dict[str, SourceStats] = {}

    def __call__(self, sources: Sequence[Source]) -> Generator[SourceStats, None, None]:
        self.dataset.ready_classes()
        self.dataset.decide_encoding()  # a fault in either is the dataset's, and not one source's
        return in_parallel(self._read, sources)

    def _read(self, source: Source) -> SourceStats:
        if source.name not in self._known:
            table = self.dataset.ready_classes()
            try:
                mask = self.dataset.read_mask(source)
                stats = SourceStats(source, Size.of(mask), table.shares(mask), object_widths(mask, table))
            except WhitecapError as error:
                stats = SourceStats(source, fault=error.with_traceback(None))
            self._known[source.name] = stats
        return self._known[source.name]


def most_useful_first(sources: Sequence[SourceStats], small_width: float) -> list[SourceStats]:
    """A source is worth more for each class that few others hold, and for its small obstacles."""
    holding = Counter(class_id for one in sources for class_id in one.shares)

    def worth(one: SourceStats) -> float:
        rarity = sum(math.log(len(sources) / holding[class_id]) for class_id in one.shares)
        return rarity + math.log1p(sum(width < small_width for width in one.object_widths))

    return sorted(sources, key=worth, reverse=True)
