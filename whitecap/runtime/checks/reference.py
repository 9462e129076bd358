"""The real pairs that the head is fitted on: which they are, and how they split by sequence."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np

from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sources import spread
from whitecap.datasets.stats import SourceStats, survey
from whitecap.progress import log

POOL = 200  # pairs that are looked at, spread over the dataset
PAIRS_PER_CLASS = 6
FOLDS = 4


def reference_pairs(
    dataset: Dataset, count: int, is_known_good: Callable[[list[SourceStats]], bool]
) -> list[SourceStats]:
    """Real pairs that can be read. Their photos are decoded to make sure, unless the choice `is_known_good`."""
    with_photos = [source for source in dataset.sources if source.photo is not None]
    pool = [one for one in survey(dataset, spread(with_photos, max(POOL, count))) if not one.fault]
    faults: dict[str, str | None] = {}
    while True:
        pairs = _covering_every_class(pool, count)
        untried = [pair.source for pair in pairs if pair.source.name not in faults]
        if not untried or is_known_good(pairs):
            return pairs
        with ThreadPoolExecutor(4) as threads:
            for source, fault in zip(untried, threads.map(dataset.photo_fault, untried), strict=True):
                faults[source.name] = fault
                if fault:
                    log.warning("The check is fitted without one pair. %s", fault)
        pool = [one for one in pool if not faults.get(one.source.name)]


def _covering_every_class(pool: list[SourceStats], count: int) -> list[SourceStats]:
    """In the dataset's order. Rare classes are served first."""
    holding = Counter(class_id for one in pool for class_id in one.class_ids)
    chosen: set[int] = set()
    for class_id in sorted(holding, key=lambda class_id: (holding[class_id], class_id)):
        rows = [row for row, one in enumerate(pool) if class_id in one.class_ids]
        lacking = min(PAIRS_PER_CLASS - len(chosen.intersection(rows)), count - len(chosen))
        chosen.update(spread([row for row in rows if row not in chosen], max(lacking, 0)))
    chosen.update(spread([row for row in range(len(pool)) if row not in chosen], count - len(chosen)))
    return [pool[row] for row in sorted(chosen)]


def sequence_of(name: str) -> str:
    """A source's path without its frame number."""
    return re.sub(r"\d+\D*$", "", name)


def folds_of(names: Sequence[str], count: int = FOLDS) -> list[int]:
    """Blocks of neighbours, which never split a sequence where the names tell enough of them apart."""
    lengths = [len(list(frames)) for _, frames in groupby(names, sequence_of)]
    if max(lengths) > len(names) / 2:
        lengths = [1] * len(names)
    starts = np.cumsum(lengths) - lengths
    return [int(fold) for fold in np.repeat(starts * count // len(names), lengths)]
