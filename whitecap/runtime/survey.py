"""A first look at sources, a window at a time, so that a large dataset starts as soon as a small one."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sources import Source, read_mask
from whitecap.errors import WhitecapError

WINDOW = 256  # sources
SMALL_WIDTH = 1 / 8  # of the image


@dataclass(frozen=True, slots=True)
class Survey:
    source: Source
    size: Size = field(default=Size(1, 1))
    shares: dict[int, float] = field(default_factory=dict)  # of pixels, by class id
    small_objects: int = 0
    digest: str = ""
    fault: WhitecapError | None = None

    @property
    def class_ids(self) -> frozenset[int]:
        return frozenset(self.shares)


def survey(sources: Sequence[Source], table: ClassTable) -> list[Survey]:
    def look(source: Source) -> Survey:
        try:
            mask = read_mask(source, table)
        except WhitecapError as error:
            return Survey(source, fault=error.with_traceback(None))
        return Survey(source, Size.of(mask), table.shares(mask), _small_objects(mask, table), source_digest(source))

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(look, sources))


def most_useful_first(surveys: Sequence[Survey]) -> list[Survey]:
    """A source is worth more for each class that few others hold, and for its small obstacles."""
    holding = Counter(class_id for one in surveys for class_id in one.shares)

    def worth(one: Survey) -> float:
        return sum(math.log(len(surveys) / holding[class_id]) for class_id in one.shares) + math.log1p(
            one.small_objects
        )

    return sorted(surveys, key=worth, reverse=True)


def _small_objects(mask: Mask, table: ClassTable) -> int:
    coarse = mask[:: max(mask.shape[0] // 400, 1), :: max(mask.shape[1] // 500, 1)]
    boxes = ndimage.find_objects(ndimage.label(table.where(coarse, "object"))[0])
    return sum(box[1].stop - box[1].start < SMALL_WIDTH * coarse.shape[1] for box in boxes)


def source_digest(source: Source) -> str:
    """The mask's and the photo's, with a dash between."""
    pictures = (picture for picture in (source.mask, source.photo) if picture is not None)
    data = (one.tobytes() if isinstance(one, np.ndarray) else one.read_bytes() for one in pictures)
    return "-".join(hashlib.sha256(one).hexdigest()[:12] for one in data)
