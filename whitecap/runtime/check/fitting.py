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

import numpy as np
from PIL import Image

from whitecap.arrays import Floats
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.classes import ClassTable
from whitecap.engines.networks import Networks, Runner
from whitecap.files import whole_file
from whitecap.progress import Progress, track
from whitecap.runtime.check.features import CHECKER, Window, patch_features
from whitecap.runtime.check.head import Head, fit_head
from whitecap.runtime.check.lessons import INTRUDER, Lesson
from whitecap.runtime.check.reference import folds_of
from whitecap.runtime.check.review import Look, Reading, review
from whitecap.runtime.layout import DRAWN_ROLES
from whitecap.runtime.survey import Survey

VERSION = 1  # of the fitting; part of the cache's key
READING, CALIBRATING = "Reading reference photos", "Calibrating the check"  # stages of the progress
HEADS = ("classes", "whole_spots", "close_spots")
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
        def look(window: Window | None) -> Reading:
            features, spotter = features_of(window), self.heads["close_spots" if window else "whole_spots"]
            return Reading(self.heads["classes"](features), spotter(features)[INTRUDER], features)

        return look


def well_seen(pairs: Sequence[Survey], table: ClassTable) -> tuple[str, ...]:
    """No class, unless there are two to tell apart."""
    keys = {one.id: one.key for one in table.with_role(*DRAWN_ROLES)}
    in_pairs = Counter(key for pair in pairs for key in {keys.get(class_id) for class_id in pair.class_ids})
    area = dict.fromkeys(keys.values(), 0.0)
    for pair in pairs:
        for class_id in keys.keys() & pair.class_ids:
            area[keys[class_id]] += pair.shares[class_id]
    names = tuple(key for key in area if in_pairs[key] >= ENOUGH_PAIRS and area[key] >= ENOUGH_AREA)
    return names if len(pairs) >= FEWEST_PAIRS and len(names) >= 2 else ()


def cached_head(
    networks: Networks, folder: Path, pairs: Sequence[Survey], table: ClassTable, progress: Progress
) -> FittedHead:
    key = [VERSION, networks.graphs[CHECKER].digest, classes_csv(table), [(p.source.name, p.digest) for p in pairs]]
    path = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.npz"
    if path.exists():
        with np.load(path) as stored:
            heads = {kind: Head([stored[key] for key in stored if key.startswith(kind)]) for kind in HEADS}
            return FittedHead(well_seen(pairs, table), heads, {kind: float(stored[kind]) for kind in LIMITS})
    fitted = fit_and_calibrate(networks, pairs, table, progress)
    with suppress(OSError):  # a read-only bundle works too, and fits at every start
        folder.mkdir(exist_ok=True)
        arrays: dict[str, Any] = {
            f"{kind}{i}": one for kind in HEADS for i, one in enumerate(fitted.heads[kind].weights)
        }
        arrays |= fitted.limits
        with whole_file(path) as file:
            np.savez(file, **arrays)
    return fitted


def fit_and_calibrate(run: Runner, pairs: Sequence[Survey], table: ClassTable, progress: Progress) -> FittedHead:
    """Each limit lies between the two strongest doubts that right labels met, in sequences not fitted on."""
    names = well_seen(pairs, table)
    lessons = [Lesson(run, pair.source, table, names) for pair in track(pairs, READING, progress)]
    folds, doubts = folds_of([pair.source.name for pair in pairs]), []
    for fold in track([*sorted(set(folds)), None], CALIBRATING, progress):  # the last holds none out
        fitted = _fit([lesson for lesson, of in zip(lessons, folds, strict=True) if of != fold], names)
        held_out = (lesson for lesson, of in zip(lessons, folds, strict=True) if of == fold)
        doubts += [review(fitted.look_with(lesson.features), lesson.label).doubts for lesson in held_out]
    strongest = {kind: np.mean(sorted(one[kind].strength for one in doubts)[-2:]) for kind in LIMITS}
    return replace(fitted, limits={kind: float(np.clip(strongest[kind], *LIMITS[kind])) for kind in LIMITS})


def _fit(lessons: Sequence[Lesson], names: tuple[str, ...]) -> FittedHead:
    heads = {kind: fit_head([view for lesson in lessons for view in getattr(lesson, kind)]) for kind in HEADS}
    return FittedHead(names, heads, {})
