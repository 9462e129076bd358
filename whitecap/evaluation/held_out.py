"""The test frames in memory, what segmenters make of them, and the frames on which they do worst."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import LabelClass
from whitecap.evaluation.leaks import sequences_of
from whitecap.evaluation.marine_metrics import USUAL
from whitecap.evaluation.pairs import Item
from whitecap.evaluation.scoring import Counts, Scorer, Segmenter, joined
from whitecap.progress import Progress, track
from whitecap.report.evaluation import ShownFrame
from whitecap.threads import in_parallel

MOST_SHOWN = 12


class Outcome(NamedTuple):
    counts: Counts
    found: list[Mask]  # each frame's classes


class HeldOut:
    def __init__(
        self,
        items: Sequence[Item],
        classes: Sequence[LabelClass],
        waters: Sequence[str],
        width: int,
        progress: Progress,
    ) -> None:
        names = [one.key for one in classes]
        with closing(in_parallel(lambda item: item.read(names, width), items)) as read:
            pairs = [pair for _, pair in zip(track(items, "Reading test photos", progress), read, strict=True)]
        self.items = items
        self.scorer = Scorer(pairs, classes, waters)
        self.sequences = sequences_of([item.record.get("source", item.name) for item in items])
        self.usual_size = Size(*sorted(pair.photo.size for pair in pairs)[len(pairs) // 2])

    def outcome_of(self, segmenter: Segmenter, progress: Progress) -> Outcome:
        frames = [self.scorer.count(segmenter, row) for row in track(range(len(self.items)), "Testing", progress)]
        return Outcome(joined([counts for counts, _ in frames]), [found for _, found in frames])

    def method(self) -> str:
        return (
            f"The test has {len(self.items)} frames in {len(set(self.sequences))} sequences, "
            f"mostly scored at {self.usual_size}."
        )

    def worst_frames(self, outcomes: Mapping[str, Outcome]) -> list[ShownFrame]:
        """For the last of the segmenters: those with the most missed obstacles, then those with the lowest mIoU."""
        counts = list(outcomes.values())[-1].counts
        rows = range(len(self.items))
        mious = np.nan_to_num(
            [self.scorer.measures(counts.of_frames([row]), np.ones(1))["mIoU"] for row in rows], nan=100
        )
        marine = counts.marine
        missed = (marine.obstacles - marine.found[:, USUAL]).sum(axis=1) if marine else np.zeros(len(rows))

        def shown(row: int) -> ShownFrame:
            caption = f"mIoU {mious[row]:.1f}"
            if marine:
                caption += f", obstacles missed: {missed[row]:.0f}, false alarms: {marine.false_alarms[row, USUAL]:.0f}"
            photo, label = self.scorer.pairs[row]
            masks = {"label": np.asarray(label)} | {name: outcome.found[row] for name, outcome in outcomes.items()}
            return ShownFrame(self.items[row].name, caption, photo, masks)

        return [shown(row) for row in sorted(rows, key=lambda row: (-missed[row], mious[row]))[:MOST_SHOWN]]
