"""For benchmarks that train a segmenter: pairs in memory, and trainings that run side by side and resume."""

import json
import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import whitecap
from support.bundles import WORK, bundle
from support.segmenter import IGNORE, Pair
from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import ClassTable
from whitecap.runtime.checks.comparison import class_indices
from whitecap.threads import usable_cores

CLASSES = ("obstacle", "water", "sky")
OBSTACLE, WATER, SKY = range(3)
PLAN = "small-10"
Figures = dict[str, float]


def pairs_of(dataset: whitecap.Dataset, size: Size | None = None) -> list[Pair]:
    pairs = []
    for source in dataset.sources:
        photo = Image.fromarray(dataset.read_photo(source))
        mask = Image.fromarray(indices_of(dataset.read_mask(source), dataset.ready_classes()))
        if size:
            photo, mask = photo.resize(size, Image.Resampling.LANCZOS), mask.resize(size, Image.Resampling.NEAREST)
        pairs.append((photo, mask))
    return pairs


def indices_of(mask: Mask, table: ClassTable) -> Mask:
    indices = class_indices(mask, table, CLASSES)
    return np.where(indices < len(CLASSES), indices, np.uint8(IGNORE))


def samples_of(dataset: whitecap.Dataset, name: str, **options: object) -> whitecap.Dataset:
    """The starter's, made once and kept under work/."""
    folder = WORK / "samples" / name
    with whitecap.run(bundle("starter-marine", "marine", starter=True), dataset, folder, plan=PLAN, **options) as run:
        for _ in run:
            pass
    return whitecap.Dataset.open(folder)


def each_once(work: Callable[..., Figures], jobs: Sequence[tuple], folder: Path) -> dict[tuple, Figures]:
    """One process on each core. A job's figures are kept in `folder`, so a benchmark that was stopped goes on."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {job: folder / f"{'-'.join(map(str, job))}.json" for job in jobs}
    left = [(work, job, path) for job, path in paths.items() if not path.exists()]
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        pool.starmap(_store, left, chunksize=1)
    return {job: json.loads(path.read_text()) for job, path in paths.items()}


def _store(work: Callable[..., Figures], job: tuple, path: Path) -> None:
    torch.set_num_threads(1)
    figures = work(*job)
    path.write_text(json.dumps(figures))
    print(job, {name: round(value, 1) for name, value in figures.items()}, flush=True)
