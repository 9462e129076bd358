"""Fits the head on real pairs, and sets its limits on pairs of sequences that it has not seen."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from whitecap.arrays import Floats
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.stats import SourceStats
from whitecap.engines.networks import Runner
from whitecap.files import whole_file
from whitecap.progress import Progress, log, track
from whitecap.runtime.checks.comparison import Look, Prediction, review
from whitecap.runtime.checks.features import CHECKER, Window, patch_features
from whitecap.runtime.checks.head import Head, fit_head
from whitecap.runtime.checks.reference import folds_of
from whitecap.runtime.checks.training_features import INTRUDER, TrainingFeatures
from whitecap.runtime.generate.composite import DRAWN_ROLES

VERSION = 1  # of the fitting; part of the cache's key
READING, CALIBRATING = "Reading reference photos", "Calibrating the check"  # stages of the progress
HEADS = ("classes", "whole_spots", "close_spots")
HEADS_FOLDER = "heads"  # in the bundle
HEAD_ARRAYS = 6
FEWEST_PAIRS = 8
ENOUGH_PAIRS, ENOUGH_AREA = 3, 0.02  # a class must be in so many pairs, and fill so much of one picture in all
# A limit never goes below the first, as few pairs may all be easy, nor above the second, as one may be mislabelled.
LIMITS = {"layout": (0.025, 0.05), "lost": (0.9, 0.95), "invented": (0.75, 0.97)}


@dataclass(frozen=True)
class FittedHead:
    names: tuple[str, ...]  # the classes that it has seen enough of
    # One head for the classes. Two more, for whole views and for close looks, tell objects from
    # waves, glitter and reflections, which the first often takes for shore.
    heads: dict[str, Head]
    limits: dict[str, float]

    def look_at(self, run: Runner, picture: Image.Image) -> Look:
        return self.look_with(partial(patch_features, run, picture))

    def look_with(self, features_of: Callable[[Window | None], Floats]) -> Look:
        def look(window: Window | None) -> Prediction:
            features, spotter = features_of(window), self.heads["close_spots" if window else "whole_spots"]
            return Prediction(self.heads["classes"](features), spotter(features)[INTRUDER], features)

        return look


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


def head_path(bundle: Bundle, pairs: Sequence[SourceStats], table: ClassTable) -> Path:
    features = next(graph.digest for graph in bundle.manifest.graphs if graph.name == CHECKER)
    key = [VERSION, features, classes_csv(table), [(pair.source.name, pair.digest) for pair in pairs]]
    return bundle.folder / HEADS_FOLDER / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.npz"


def read_head(path: Path, names: tuple[str, ...] = ()) -> FittedHead | None:
    """None if the file is missing or damaged."""
    try:
        with np.load(path) as stored:
            heads = {kind: Head([stored[f"{kind}{i}"] for i in range(HEAD_ARRAYS)]) for kind in HEADS}
            return FittedHead(names, heads, {kind: float(stored[kind]) for kind in LIMITS})
    except (OSError, EOFError, ValueError, KeyError, BadZipFile):
        return None


def cached_head(
    run: Runner, path: Path, dataset: Dataset, pairs: Sequence[SourceStats], progress: Progress
) -> FittedHead:
    if stored := read_head(path, well_seen(pairs, dataset.ready_classes())):
        return stored
    if path.exists():
        log.warning("%s is damaged, so the check is fitted again.", path)
    fitted = fit_and_calibrate(run, dataset, pairs, progress)
    with suppress(OSError):  # a read-only bundle works too, and fits at every start
        path.parent.mkdir(exist_ok=True)
        arrays: dict[str, Any] = {
            f"{kind}{i}": one for kind in HEADS for i, one in enumerate(fitted.heads[kind].weights)
        }
        arrays |= fitted.limits
        with whole_file(path) as file:
            np.savez(file, **arrays)
    return fitted


def fit_and_calibrate(run: Runner, dataset: Dataset, pairs: Sequence[SourceStats], progress: Progress) -> FittedHead:
    """Each limit lies between the two strongest doubts that right labels met, in sequences not fitted on."""
    names = well_seen(pairs, dataset.ready_classes())
    lessons = [TrainingFeatures(run, dataset, pair.source, names) for pair in track(pairs, READING, progress)]
    folds, doubts = folds_of([pair.source.name for pair in pairs]), []
    for fold in track([*sorted(set(folds)), None], CALIBRATING, progress):  # the last holds none out
        fitted = _fit([lesson for lesson, of in zip(lessons, folds, strict=True) if of != fold], names)
        held_out = (lesson for lesson, of in zip(lessons, folds, strict=True) if of == fold)
        doubts += [review(fitted.look_with(lesson.features), lesson.label).doubts for lesson in held_out]
    strongest = {kind: np.mean(sorted(one[kind].strength for one in doubts)[-2:]) for kind in LIMITS}
    return replace(fitted, limits={kind: float(np.clip(strongest[kind], *LIMITS[kind])) for kind in LIMITS})


def _fit(lessons: Sequence[TrainingFeatures], names: tuple[str, ...]) -> FittedHead:
    heads = {kind: fit_head([view for lesson in lessons for view in getattr(lesson, kind)]) for kind in HEADS}
    return FittedHead(names, heads, {})
