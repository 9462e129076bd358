"""Scores segmenters on test frames, with intervals over seeds and over the frames' sequences."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import stdtrit

from whitecap.arrays import Floats, Mask, Size
from whitecap.datasets.classes import LabelClass
from whitecap.evaluation.marine_metrics import USUAL, MarineCounts, MarineTruth, marine_measures, recall_at
from whitecap.evaluation.pairs import Pair
from whitecap.evaluation.statistics import Estimate
from whitecap.imaging.resize import resize_maps
from whitecap.runtime.checks.metrics import best_index, class_ious, confusion

Segmenter = Callable[[Image.Image], Floats]  # probabilities (classes, h, w) that span the photo
Measures = dict[str, float]
RESAMPLES = 300
EQUAL_ALARMS = "recall at equal false alarms"


class Counts(NamedTuple):
    """What one segmenter made of each test frame. The frames are the first axis of every array."""

    pixels: Floats  # (frames, true class, found class)
    marine: MarineCounts | None

    def of_frames(self, rows: Sequence[int]) -> "Counts":
        marine = MarineCounts(*(one[list(rows)] for one in self.marine)) if self.marine else None
        return Counts(self.pixels[list(rows)], marine)


def joined(parts: Sequence[Counts]) -> Counts:
    marine = [part.marine for part in parts if part.marine]
    together = MarineCounts(*map(np.concatenate, zip(*marine, strict=True))) if marine else None
    return Counts(np.concatenate([part.pixels for part in parts]), together)


class Scorer:
    """The labels are indices into `classes`. The marine measures apply where they show water and no ground."""

    def __init__(self, pairs: Sequence[Pair], classes: Sequence[LabelClass], waters: Sequence[str]) -> None:
        self.pairs = pairs
        self.classes = classes
        self._water = [index for index, one in enumerate(classes) if set(waters) & set(one.ade20k)]
        self._open = sorted({*self._water, *(index for index, one in enumerate(classes) if "sky" in one.ade20k)})
        self.obstacle = [index for index in range(len(classes)) if index not in self._open]
        pixels = np.sum([pair.label.histogram() for pair in pairs], axis=0)
        self.present = [index for index in range(len(classes)) if pixels[index]]
        has_ground = any(classes[index].role == "ground" for index in self.present)
        is_marine = self.obstacle and set(self._water) & set(self.present) and not has_ground
        labels = [np.asarray(pair.label) for pair in pairs] if is_marine else []
        self._truths = [MarineTruth(np.isin(one, self._water), np.isin(one, self.obstacle)) for one in labels]

    def count(self, segmenter: Segmenter, row: int) -> tuple[Counts, Mask]:
        """For one frame. Also the classes that were found."""
        photo, label = self.pairs[row]
        probabilities = segmenter(photo)
        if probabilities.shape[1:] != photo.size[::-1]:
            probabilities = resize_maps(probabilities, Size(*photo.size))
        _, found = best_index(probabilities)
        pixels = confusion(np.asarray(label), found, len(self.classes))[None].astype(float)
        if not self._truths:
            return Counts(pixels, None), found
        obstacle, other = (probabilities[group].max(axis=0) + 1e-12 for group in (self.obstacle, self._open))
        marine = self._truths[row].counts(np.isin(found, self._water), np.log(obstacle / other))
        return Counts(pixels, MarineCounts(*(one[None] for one in marine))), found

    def measures(self, counts: Counts, weights: Floats, baseline: Counts | None = None) -> Measures:
        """`weights` say how often each frame counts. Without a baseline, one false alarm in a frame is allowed."""
        all_ious = class_ious(np.tensordot(weights, counts.pixels, 1))
        ious = {f"IoU {self.classes[index].key}": 100 * float(all_ious[index]) for index in self.present}
        known = [iou for iou in ious.values() if iou >= 0]
        measures = {"mIoU": float(np.mean(known)) if known else np.nan} | ious
        if counts.marine is None:
            return measures
        total = MarineCounts(*(np.tensordot(weights, one, 1) for one in counts.marine))
        frames = float(weights.sum())
        measures |= marine_measures(total, frames)
        if baseline and baseline.marine:
            allowed = np.tensordot(weights, baseline.marine.false_alarms, 1)[USUAL]
            return measures | {EQUAL_ALARMS: recall_at(total, allowed)}
        return measures | {"recall at one false alarm in a frame": recall_at(total, frames)}


Table = dict[str, dict[str, Estimate]]  # by arm, then by measure


def estimates(scorer: Scorer, arms: Mapping[str, Sequence[Counts]], sequences: Sequence[int]) -> tuple[Table, Table]:
    """Each arm's measures, and its changes against the first arm. An arm has the counts of each of its seeds."""
    _, sequence_of_frame = np.unique(sequences, return_inverse=True)
    count = int(sequence_of_frame.max()) + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weightings = np.vstack([np.ones(count), draws])[:, sequence_of_frame]  # the test set itself comes first
    first, *others = arms
    baselines: Sequence[Counts | None] = arms[first] if others else [None] * len(arms[first])

    values = {}  # (weightings, seeds, measures) for each arm
    names = list(scorer.measures(arms[first][0], weightings[0], baselines[0]))
    for arm, seeds in arms.items():
        with_baselines = list(zip(seeds, baselines, strict=True))
        rows = [[scorer.measures(own, weights, other) for own, other in with_baselines] for weights in weightings]
        values[arm] = np.array([[list(measures.values()) for measures in row] for row in rows])

    def by_measure(array: Floats) -> dict[str, Estimate]:
        return {name: _estimate(array[..., index], count) for index, name in enumerate(names)}

    changes = {arm: by_measure(values[arm] - values[first]) for arm in others}
    return {arm: by_measure(array) for arm, array in values.items()}, changes


def _estimate(values: Floats, sequences: int) -> Estimate:
    """From (weightings, seeds). The margin over seeds and the bootstrap's over sequences add as variances do."""
    over_seeds = Estimate.of(values[0])
    resampled = values[1:].mean(axis=1)
    resampled = resampled[~np.isnan(resampled)]
    if sequences < 2 or len(resampled) == 0:
        return Estimate(over_seeds.mean, np.inf)
    over_sequences = stdtrit(sequences - 1, 0.975) * resampled.std() * (sequences / (sequences - 1)) ** 0.5
    return Estimate(over_seeds.mean, float(np.hypot(over_seeds.margin if values.shape[1] > 1 else 0, over_sequences)))
