"""The real pairs that the head is fitted on: which they are, and how they split by sequence."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from whitecap.bundle.graphs import CHECKER
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.classes import DRAWN_ROLES, ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sources import Source, spread
from whitecap.datasets.stats import SourceStats, StatsReader
from whitecap.progress import Progress, log, track
from whitecap.recipes.schema import WATERS, Recipe
from whitecap.runtime.checks.head_files import cache_path
from whitecap.threads import in_parallel

VERSION = 1  # of the fitting; part of the cache's key
POOL = 200  # pairs that are looked at, spread over the dataset
PAIRS_PER_CLASS = 6
FEWEST_PAIRS = 8
ENOUGH_PAIRS = 3  # that a class must be in
ENOUGH_AREA = 0.02  # of one picture, that a class must fill in all
FOLDS = 4


@dataclass(frozen=True)
class Reference:
    dataset: Dataset
    sources: list[Source]
    classes: tuple[str, ...]  # that it shows enough of
    waters: tuple[str, ...]
    head_file: Path


def choose_reference(bundle: Bundle, recipe: Recipe, read_stats: StatsReader, progress: Progress) -> Reference:
    """Photos are decoded to make sure that they can be, unless a head has been fitted on just these."""
    dataset, count = read_stats.dataset, recipe.check.reference_pairs
    table = dataset.ready_classes()
    some = spread([source for source in dataset.sources if source.photo is not None], max(POOL, count))
    stats = zip(track(some, "Choosing the check's reference", progress), read_stats(some), strict=True)
    pool = [one for _, one in stats if not one.fault]
    decoded: set[str] = set()
    while True:
        pairs = covering_every_class(pool, count)
        sources = [pair.source for pair in pairs]
        head_file = _head_file(bundle, sources, table, recipe.waters)
        untried = [source for source in sources if source.name not in decoded]
        if head_file.exists() or not untried:
            return Reference(dataset, sources, well_seen(pairs, table), recipe.waters, head_file)
        faults = in_parallel(dataset.photo_fault, untried)
        for source, fault in zip(track(untried, "Decoding the check's reference", progress), faults, strict=True):
            decoded.add(source.name)
            if fault:
                log.warning("The check is fitted without one pair. %s", fault)
                pool = [one for one in pool if one.source is not source]


def covering_every_class(pool: Sequence[SourceStats], count: int) -> list[SourceStats]:
    """In the dataset's order. Rare classes are served first."""
    holding = Counter(class_id for one in pool for class_id in one.class_ids)
    chosen: set[int] = set()
    for class_id in sorted(holding, key=lambda class_id: (holding[class_id], class_id)):
        rows = [row for row, one in enumerate(pool) if class_id in one.class_ids]
        lacking = min(PAIRS_PER_CLASS - len(chosen.intersection(rows)), count - len(chosen))
        chosen.update(spread([row for row in rows if row not in chosen], max(lacking, 0)))
    chosen.update(spread([row for row in range(len(pool)) if row not in chosen], count - len(chosen)))
    return [pool[row] for row in sorted(chosen)]


def well_seen(pairs: Sequence[SourceStats], table: ClassTable) -> tuple[str, ...]:
    """No class, unless there are two to tell apart."""
    keys = {one.id: one.key for one in table.with_role(*DRAWN_ROLES)}
    in_pairs = Counter(key for pair in pairs for key in {keys.get(class_id) for class_id in pair.class_ids})
    area = dict.fromkeys(keys.values(), 0.0)
    for pair in pairs:
        for class_id in keys.keys() & pair.class_ids:
            area[keys[class_id]] += pair.shares[class_id]
    names = tuple(key for key in area if in_pairs[key] >= ENOUGH_PAIRS and area[key] >= ENOUGH_AREA)
    return names if len(pairs) >= FEWEST_PAIRS and len(names) >= 2 else ()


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


def _head_file(bundle: Bundle, sources: Sequence[Source], table: ClassTable, waters: tuple[str, ...]) -> Path:
    features = next(graph.digest for graph in bundle.manifest.graphs if graph.name == CHECKER)
    pairs = list(in_parallel(lambda source: (source.name, source.digest()), sources))
    key: list[object] = [VERSION, features, classes_csv(table), pairs]
    if waters != WATERS:
        key.append(waters)
    return cache_path(bundle, hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24])
