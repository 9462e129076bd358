"""The real pairs that the head is fitted on: which they are, and how they split by sequence."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sources import Source
from whitecap.runtime.survey import Survey, survey

POOL = 200  # pairs that are looked at, spread over the dataset
PAIRS_PER_CLASS = 6
FOLDS = 4
Item = TypeVar("Item")


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count`, evenly spaced: neighbouring frames show the same scene."""
    return (
        [items[index] for index in np.unique(np.linspace(0, len(items), count, endpoint=False).astype(int))]
        if items
        else []
    )


def reference_pairs(sources: Sequence[Source], table: ClassTable, count: int) -> list[Survey]:
    """In the dataset's order. Rare classes are served first."""
    pool = survey(spread([source for source in sources if source.photo is not None], max(POOL, count)), table)
    pool = [one for one in pool if not one.fault]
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
