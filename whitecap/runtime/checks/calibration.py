"""Fits the head on real pairs, and sets its thresholds on pairs of sequences that it has not seen."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from whitecap.arrays import Floats
from whitecap.engines.networks import Networks
from whitecap.files import partial_path, read_arrays, write_whole
from whitecap.progress import Progress, log
from whitecap.runtime.checks.comparison import compare
from whitecap.runtime.checks.head import Head, fit_head
from whitecap.runtime.checks.head_files import fitting_alone, head_bytes, read_head
from whitecap.runtime.checks.judges import HEADS, FittedHead, HeadPredictor
from whitecap.runtime.checks.reference import Reference, folds_of
from whitecap.runtime.checks.training_features import TrainingFeatures
from whitecap.threads import in_parallel, one_blas_thread

FITTING = "Fitting the check"  # a stage of the progress
# A threshold never goes below the first, as few pairs may all be easy, nor above the second, as one may be mislabelled.
THRESHOLD_RANGES = {"layout": (0.025, 0.05), "lost": (0.9, 0.95), "invented": (0.75, 0.97)}
PAIR_COST, HEAD_COST, VALIDATION_COST = 10, 6, 1  # roughly, in proportion, on a CPU
Item = TypeVar("Item")
Result = TypeVar("Result")


def cached_head(networks: Networks, reference: Reference, progress: Progress) -> FittedHead:
    path = reference.head_file
    if fitted := read_head(path, reference.classes):
        return fitted
    with fitting_alone(path, progress):
        return read_head(path, reference.classes) or _fitted_and_cached(networks, reference, progress)


def _fitted_and_cached(networks: Networks, reference: Reference, progress: Progress) -> FittedHead:
    path = reference.head_file
    if path.exists():
        log.warning("%s is damaged, so the check is fitted again.", path)
    unfinished = partial_path(path.with_suffix(""))
    with one_blas_thread():
        fitted = fit_and_calibrate(networks, reference, unfinished, progress)
    with suppress(OSError):  # a read-only bundle works too, and fits for every new output folder
        write_whole(path, head_bytes(fitted))
    shutil.rmtree(unfinished, ignore_errors=True)
    return fitted


def fit_and_calibrate(networks: Networks, reference: Reference, unfinished: Path, progress: Progress) -> FittedHead:
    """Each threshold is the mean of the two highest scores that right labels got from heads fitted without them.

    Features and heads are kept in the folder `unfinished` as they are made, so a fit that is stopped resumes.
    """
    rows = range(len(reference.sources))
    folds = folds_of([source.name for source in reference.sources])
    wanted_heads = [(fold, kind) for fold in [None, *sorted(set(folds))] for kind in HEADS]  # None holds no pair out
    total = len(rows) * (PAIR_COST + VALIDATION_COST) + len(wanted_heads) * HEAD_COST
    done = 0

    def each(work: Callable[[Item], Result], items: Sequence[Item], cost: int) -> list[Result]:
        nonlocal done
        results = []
        with closing(in_parallel(work, items)) as made:
            for result in made:
                results.append(result)
                done += cost
                progress(FITTING, done, total)
        return results

    def read_pair(row: int) -> TrainingFeatures:
        return TrainingFeatures(networks, reference, reference.sources[row], Store(unfinished, f"pair-{row}"))

    def fit(wanted: tuple[int | None, str]) -> Head:
        fold, kind = wanted
        views = [view for row in rows if folds[row] != fold for view in pairs[row].views[kind]]
        return Head(Store(unfinished, f"{kind}-{fold}")(lambda: fit_head(views).weights))

    def validate(row: int) -> dict[str, float]:
        without = {kind: heads[folds[row], kind] for kind in HEADS}
        comparison = compare(HeadPredictor(without, pairs[row].whole, pairs[row].close), pairs[row].label)
        return {kind: fault.score for kind, fault in comparison.faults.items()}

    progress(FITTING, 0, total)
    pairs = each(read_pair, rows, PAIR_COST)
    heads = dict(zip(wanted_heads, each(fit, wanted_heads, HEAD_COST), strict=True))
    scores = each(validate, rows, VALIDATION_COST)
    thresholds = {}
    for kind, (lowest, highest) in THRESHOLD_RANGES.items():
        two_highest = sorted(one[kind] for one in scores)[-2:]
        thresholds[kind] = float(np.clip(np.mean(two_highest), lowest, highest))
    return FittedHead(reference.classes, {kind: heads[None, kind] for kind in HEADS}, thresholds)


class Store:
    """Keeps the results of a fixed series of computations, each in a file of its own."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._count = 0

    def __call__(self, compute: Callable[[], list[Floats]]) -> list[Floats]:
        self._count += 1
        path = self._folder / f"{self._name}-{self._count}.npz"
        if stored := read_arrays(path):
            return list(stored.values())
        arrays = compute()
        with suppress(OSError):  # no sync: a file that a power cut tears fails its checksum, and is made again
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(path, *arrays)
        return arrays
