"""The marine paper's Table 1 in small: each of its segmenters on MaSTr1325's held-out recordings.

python -m benchmarks.table_1 [SEGMENTER...]

It trains and scores as `evaluate` does, on the starter's pictures, with one seed. It resumes.
"""

import sys
import time

import whitecap
from benchmarks.common import print_table
from benchmarks.trainings import CLASSES, each_once, samples_of
from support.bundles import WORK
from support.data import held_out_mastr
from whitecap.api import BACKBONES
from whitecap.datasets.sources import spread
from whitecap.evaluation.held_out import HeldOut
from whitecap.evaluation.pairs import items_of, samples_in
from whitecap.evaluation.scoring import estimates
from whitecap.evaluation.training_sets import TrainingSet
from whitecap.progress import silent
from whitecap.recipes.schema import WATERS
from whitecap.training.trainer import SegmenterTrainer

PAIRS, TESTS, WIDTH = 100, 100, 256
STEPS = {"deeplabv3plus": 300, "mask2former": 200, "sam-adapter": 100}
RECIPES = {"Traditional": None, "Default Gen": "default-gen", "Our Gen": "marine-paper"}
MEASURES = ("mIoU", "obstacle recall", "obstacle F1")


def real_pairs() -> whitecap.Dataset:
    trained, _ = held_out_mastr()
    return whitecap.Dataset(spread(trained.sources, PAIRS), trained.classes)


def trained_and_tested(kind: str, setting: str) -> list[str]:
    test = held_out_mastr()[1]
    classes = [next(one for one in test.ready_classes() if one.key == name) for name in CLASSES]
    held_out = HeldOut(items_of(test, TESTS, "test"), classes, WATERS, WIDTH, silent)
    added = samples_in(WORK / f"samples/table-1-{RECIPES[setting]}") if RECIPES[setting] else []
    folder = WORK / "results/table-1"
    trainer = SegmenterTrainer(kind, CLASSES, held_out.usual_size, STEPS[kind], BACKBONES[kind], folder)
    start = time.monotonic()
    segmenter = trainer.train(TrainingSet(items_of(real_pairs(), PAIRS, "train"), added), 0, silent)
    seconds = time.monotonic() - start
    counts = held_out.outcome_of(segmenter, silent).counts
    results = estimates(held_out.scorer, {setting: [counts]}, held_out.sequences)[0][setting]
    return [*(f"{results[measure]:.1f}" for measure in MEASURES), f"{seconds:.0f}"]


def main(kinds: list[str]) -> None:
    for recipe in filter(None, RECIPES.values()):
        samples_of(real_pairs(), f"table-1-{recipe}", recipe=recipe, filter=False)
    jobs = [(kind, setting) for setting in RECIPES for kind in kinds]
    results = each_once(trained_and_tested, jobs, WORK / "results/table-1")
    print_table(
        ["segmenter", "setting", *MEASURES, "seconds to train"], [[*job, *results[job]] for job in sorted(jobs)]
    )


if __name__ == "__main__":
    main(sys.argv[1:] or list(STEPS))
