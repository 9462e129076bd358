"""What the starter's samples are worth to a real segmenter, with `evaluate`'s own training and measures.

python -m benchmarks.usefulness [ARM]...

It is trained on 200 MaSTr1325 pairs and tested on LaRS's 50. Those are in two folds by recording. A fold is tested by
trainings that had the other fold's photos as their frames, and never its labels. Settings were chosen on fold 0.
Changes are against the first arm.
"""

import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import whitecap
from benchmarks.common import print_table
from benchmarks.trainings import BACKBONE, CLASSES, PLAN, each_once, samples_of, starter
from support.bundles import WORK
from support.data import held_out_mastr, lars, lars_fold
from whitecap.arrays import Size
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import DRAWN_ROLES
from whitecap.datasets.sources import spread
from whitecap.evaluation.held_out import HeldOut
from whitecap.evaluation.pairs import items_of, samples_in
from whitecap.evaluation.scoring import EQUAL_ALARMS, Counts, estimates, joined
from whitecap.evaluation.training_sets import TrainingSet
from whitecap.imaging.resize import resize_maps
from whitecap.progress import silent
from whitecap.recipes.schema import WATERS
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.settings import Settings
from whitecap.training.trainer import SegmenterTrainer

MASTR_SIZE = Size(256, 192)
PAIRS, STEPS, WIDTH, SEEDS = 200, 300, 640, 3
CONFIDENT = 0.8  # the probability from which self-training believes the head
FOLDS = (0, 1)
MEASURES = ("mIoU", "obstacle recall", "false alarms in a frame", "obstacle F1", EQUAL_ALARMS)
SELF_TRAINING = "self-training"


class Arm(NamedTuple):
    samples: str = ""  # a key of RECIPES
    has_frames: bool = False


RECIPES = {
    "paper": "marine-paper",
    "default": "marine",
    "drawn": {"composite": {"real_obstacles": 0}},
    "exact": "marine",
    "distilled": "marine",
}
PLANS = {"exact": "exact", "distilled": "distilled+int8"}  # of those that do not take the usual one
ARMS = {
    "classical": Arm(),
    "marine-paper": Arm("paper"),
    "default": Arm("default"),
    "default with frames": Arm("default", has_frames=True),
    SELF_TRAINING: Arm(has_frames=True),
    "drawn obstacles": Arm("drawn"),
    "exact": Arm("exact"),
    "distilled": Arm("distilled"),
}


@cache
def real_pairs() -> whitecap.Dataset:
    """In their own 4:3 shape again."""
    dataset, _ = held_out_mastr()
    sources = [
        whitecap.Source(
            source.name,
            np.asarray(Image.fromarray(dataset.read_mask(source)).resize(MASTR_SIZE, Image.Resampling.NEAREST)),
            np.asarray(Image.fromarray(dataset.read_photo(source)).resize(MASTR_SIZE, Image.Resampling.LANCZOS)),
        )
        for source in spread(dataset.sources, PAIRS)
    ]
    return replace(dataset, sources=sources, classes=dataset.ready_classes())


def frames_for(fold: int) -> Path:
    """The other fold's photos, and nothing else."""
    folder = WORK / f"frames-for-{fold}"
    folder.mkdir(parents=True, exist_ok=True)
    for source in lars_fold(1 - fold).sources:
        shutil.copyfile(source.photo, folder / source.photo.name)
    return folder


def folder_of(arm: Arm, fold: int) -> Path:
    return WORK / "samples" / "-".join([arm.samples or SELF_TRAINING, *([str(fold)] if arm.has_frames else [])])


def make_samples(arm: Arm) -> None:
    """A run with frames extends a copy of the one without, which gives the same samples as one run."""
    plain = samples_of(real_pairs(), arm.samples, PLANS.get(arm.samples, PLAN), recipe=RECIPES[arm.samples])
    for fold in FOLDS if arm.has_frames else ():
        if not (folder := folder_of(arm, fold)).exists():
            shutil.copytree(plain, folder)
        samples_of(real_pairs(), folder.name, recipe=RECIPES[arm.samples], frames=frames_for(fold))


def label_frames() -> None:
    """For self-training: each frame as it is, with what the same head is confident of as its label."""
    checker = SampleMaker(Bundle.open(starter()), real_pairs(), Settings()).checker
    checker.start(silent)
    assert checker.head_classes == CLASSES
    for fold in FOLDS:
        folder = folder_of(ARMS[SELF_TRAINING], fold)
        shutil.copytree(frames_for(fold), folder / "images", dirs_exist_ok=True)
        (folder / "masks").mkdir(exist_ok=True)
        for path in (folder / "images").iterdir():
            photo = Image.open(path).convert("RGB")
            classes = resize_maps(checker.predict(photo).classes, Size(*photo.size))
            label = np.where(classes.max(axis=0) > CONFIDENT, classes.argmax(axis=0), 255).astype(np.uint8)
            Image.fromarray(label).save(folder / f"masks/{path.stem}.png")


def held_out(folds: tuple[int, ...]) -> HeldOut:
    items = [item for fold in folds for item in items_of(lars_fold(fold), PAIRS, "LaRS")]
    return HeldOut(items, lars().ready_classes().with_role(*DRAWN_ROLES), WATERS, WIDTH, silent)


def trained_and_tested(name: str, seed: int, *folds: int) -> Counts:
    arm, test = ARMS[name], held_out(folds)
    folder = folder_of(arm, folds[0])
    added = samples_in(folder) if arm.samples else []
    if name == SELF_TRAINING:
        added = items_of(whitecap.Dataset.open(folder, "lars"), PAIRS, name)
    trainer = SegmenterTrainer("deeplabv3plus", CLASSES, Size(WIDTH, 360), STEPS, BACKBONE, WORK / "results/usefulness")
    segmenter = trainer.train(TrainingSet(items_of(real_pairs(), PAIRS, "MaSTr1325"), added), seed, silent)
    return test.outcome_of(segmenter, silent).counts


def main(names: list[str]) -> None:
    for name in names:
        if name == SELF_TRAINING:
            label_frames()
        elif ARMS[name].samples:
            make_samples(ARMS[name])
    tests = {name: [(fold,) for fold in FOLDS] if ARMS[name].has_frames else [FOLDS] for name in names}
    jobs = [(name, seed, *folds) for seed in range(SEEDS) for name in names for folds in tests[name]]
    results = each_once(trained_and_tested, jobs, WORK / "results/usefulness")

    by_seed = {
        name: [joined([results[(name, seed, *folds)] for folds in tests[name]]) for seed in range(SEEDS)]
        for name in names
    }
    test, first = held_out(FOLDS), len(lars_fold(0).sources)
    everything = range(len(test.items))
    for title, rows in (("fold 1", everything[first:]), ("fold 0", everything[:first]), ("both folds", everything)):
        arms = {name: [counts.of_frames(rows) for counts in seeds] for name, seeds in by_seed.items()}
        values, changes = estimates(test.scorer, arms, [test.sequences[row] for row in rows])
        table = [[name, *(f"{values[name][one].mean:.1f}" for one in MEASURES)] for name in names]
        table += [[f"{name}, change", *(f"{changes[name][one]:+.1f}" for one in MEASURES)] for name in changes]
        obstacles = arms[names[0]][0].marine.obstacles.sum()
        print_table([f"{title}: {len(rows)} frames, {obstacles:.0f} obstacles", *MEASURES], table)


if __name__ == "__main__":
    main(list(dict.fromkeys(sys.argv[1:] or ARMS)))
