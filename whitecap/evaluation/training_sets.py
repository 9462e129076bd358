"""The training sets that are compared. They are matched by source: none sees a labelled pair that another does not."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sources import spread
from whitecap.errors import WhitecapError
from whitecap.evaluation.leaks import Digests, marks_of
from whitecap.evaluation.pairs import Item, items_of

CLASSICAL = "classical"
POOL = 2  # a seed draws its pairs from a pool this many times as large, where there are enough


class TrainingSet(NamedTuple):
    real: list[Item]
    added: list[Item]  # they fill half of each batch, if there are any


class TrainingSets:
    def __init__(self, train: Dataset, digests: Digests, generated: Mapping[str, Sequence[Item]], pairs: int) -> None:
        self._generated = generated
        self._marks = {name: marks_of(name, digest) for name, digest in digests.items()}
        sampled = {mark for samples in generated.values() for sample in samples for mark in _source_marks(sample)}
        # Sources that have samples come first, or a small draw might hold none.
        chosen = spread([one for one in train.sources if self._marks[one.name] & sampled], POOL * pairs)
        others = [one for one in train.sources if not self._marks[one.name] & sampled and one.photo is not None]
        chosen += spread(others, max(pairs - len(chosen), 0))
        self._pool = items_of(train, len(chosen), "--train", among=chosen)
        self.real_count = min(pairs, len(self._pool))

    def for_seed(self, seed: int) -> dict[str, TrainingSet]:
        rng = np.random.default_rng(seed)
        real = [self._pool[row] for row in sorted(rng.permutation(len(self._pool))[: self.real_count])]
        sets = {CLASSICAL: TrainingSet(real, [])}
        for folder, samples in self._generated.items():
            if not (added := self._matched(real, samples, rng)):
                raise WhitecapError(
                    f"No sample in {folder} was made from the {len(real)} pairs that were drawn from --train. "
                    "Name the dataset that it was made from, or raise --pairs."
                )
            sets[f"+ {folder}"] = TrainingSet(real, added)
        return sets

    def _matched(self, real: Sequence[Item], samples: Sequence[Item], rng: np.random.Generator) -> list[Item]:
        """The samples of these pairs, and the same share of those from frames. Other pairs' objects are ignored."""
        marks = {mark for item in real for mark in self._marks[item.name]}
        labelled = [one for one in samples if "frame" not in one.record]
        frames = [one for one in samples if "frame" in one.record]
        own = [one for one in labelled if _source_marks(one) & marks]
        count = round(len(frames) * len(own) / len(labelled)) if labelled else len(frames)
        names = {item.name for item in real} | {one.record["source"] for one in own}

        def without_others(sample: Item) -> Item:
            foreign = [tuple(one["box"]) for one in sample.record.get("placed", []) if one["from"] not in names]
            return replace(sample, ignored_boxes=tuple(foreign))

        return [*map(without_others, own + [frames[row] for row in sorted(rng.permutation(len(frames))[:count])])]


def _source_marks(sample: Item) -> set[str]:
    return marks_of(sample.record["source"], sample.record["source_digest"])
