"""What `composite.real_obstacles` is worth to a real segmenter.

python -m benchmarks.real_obstacles [ARM]...

It is trained on 200 MaSTr1325 pairs with strong classical augmentation, and samples fill half of each batch. It is
tested on LaRS's 50 pairs.
"""

import sys
from dataclasses import replace

import numpy as np
from PIL import Image

import whitecap
from benchmarks.common import print_table
from benchmarks.trainings import OBSTACLE, WATER, Figures, each_once, pairs_of, samples_of
from support.bundles import WORK
from support.data import held_out_mastr, lars
from support.segmenter import IGNORE, augmented, train
from whitecap.arrays import Photo, Size
from whitecap.datasets.sources import spread
from whitecap.evaluation.marine_metrics import MarineTally
from whitecap.evaluation.statistics import Estimate
from whitecap.runtime.checks.metrics import confusion, mean_iou

SETS = {
    "paper": "marine-paper",
    "drawn": {"composite": {"real_obstacles": 0}},
    "real": {"composite": {"real_obstacles": 1}},
}
# The sets that each arm's samples are drawn from, evenly.
ARMS = {"classical": [], "half": ["drawn", "real"]} | {name: [name] for name in SETS}
SIZE, TEST_SIZE = Size(256, 192), Size(640, 368)
PAIRS, VARIANTS, STEPS, BATCH, SEEDS = 200, 2, 300, 8, 3


def real_pairs() -> whitecap.Dataset:
    """In their own 4:3 shape again."""
    dataset, _ = held_out_mastr()
    sources = [
        whitecap.Source(
            source.name,
            np.asarray(Image.fromarray(dataset.read_mask(source)).resize(SIZE, Image.Resampling.NEAREST)),
            np.asarray(Image.fromarray(dataset.read_photo(source)).resize(SIZE, Image.Resampling.LANCZOS)),
        )
        for source in spread(dataset.sources, PAIRS)
    ]
    return replace(dataset, sources=sources, classes=dataset.ready_classes())


def trained_and_tested(arm: str, seed: int) -> Figures:
    real = pairs_of(real_pairs())
    added = [pair for name in ARMS[arm] for pair in pairs_of(whitecap.Dataset.open(WORK / f"samples/mastr-{name}"))]

    def draw(rng: np.random.Generator, row: int) -> tuple[Photo, np.ndarray]:
        pairs = added if added and row % 2 else real
        centre = np.array(SIZE) * rng.uniform(0.35, 0.65, 2)
        return augmented(pairs[rng.integers(len(pairs))], centre, np.exp(rng.uniform(-0.1, 0.8)), SIZE, rng)

    model = train(draw, STEPS, BATCH, seed)
    counts, tally, test = np.zeros((3, 3), int), MarineTally(), pairs_of(lars(), TEST_SIZE)
    for photo, mask in test:
        truth, (seen,) = np.asarray(mask), model.probabilities([np.asarray(photo)]).argmax(1)
        counts += confusion(truth, seen, 3)
        tally.add(truth == WATER, truth == OBSTACLE, seen == WATER, (seen == OBSTACLE) & (truth != IGNORE))
    metrics = tally.metrics()
    return {
        "mIoU": 100 * mean_iou(counts),
        "recall": metrics["obstacle recall"],
        "false alarms in a frame": tally.false_alarms / len(test),
        "F1": metrics["obstacle F1"],
    }


def main(arms: list[str]) -> None:
    for name in dict.fromkeys(name for arm in arms for name in ARMS[arm]):
        samples_of(real_pairs(), f"mastr-{name}", recipe=SETS[name], count=VARIANTS, filter=False)
    results = each_once(
        trained_and_tested, [(arm, seed) for seed in range(SEEDS) for arm in arms], WORK / "results/real"
    )
    measures = list(results[arms[0], 0])
    rows = [
        [arm, *(f"{Estimate.of([results[arm, seed][one] for seed in range(SEEDS)]):.1f}" for one in measures)]
        for arm in arms
    ]
    print_table(["added", *measures], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARMS))
