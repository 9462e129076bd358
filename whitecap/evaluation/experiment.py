"""`evaluate`: the marine paper's experiment, with a light head on frozen features for a segmenter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Mask
from whitecap.bundle.graphs import WHOLE
from whitecap.datasets.classes import DRAWN_ROLES, NO_INDEX, ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.records import RECORDS_FILE, read_records
from whitecap.datasets.sources import Source
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.evaluation.classical import augmented
from whitecap.evaluation.marine_metrics import MarineTally
from whitecap.evaluation.statistics import Estimate
from whitecap.imaging.resize import enlarged
from whitecap.progress import Progress, track
from whitecap.runtime.checks.comparison import class_indices
from whitecap.runtime.checks.features import on_grid, view, whole_features
from whitecap.runtime.checks.head import Head, Patches, fit_head
from whitecap.runtime.checks.metrics import class_ious, confusion
from whitecap.threads import one_blas_thread

REAL_ONLY, CLASSICAL = "real only", "+ classical"
MOST_TEST_PAIRS = 200
POOL = 2  # a seed draws its pairs from a pool this many times as large, where there are enough


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, dict[str, Estimate]]  # by training set, then by metric; shares are in percent
    real_pairs: int
    added_pairs: int
    test_pairs: int
    seeds: int
    engine: str  # and its device


@dataclass(frozen=True)
class Pairs:
    sources: list[Source]
    dataset: Dataset

    @classmethod
    def of(cls, dataset: Dataset, most: int, name: str) -> "Pairs":
        if not (sources := dataset.whole_pairs(most)):
            raise WhitecapError(f"{name} holds no mask with a photo that can be read.")
        return cls(sources, dataset)

    @property
    def table(self) -> ClassTable:
        return self.dataset.ready_classes()

    def read(self, row: int, names: Sequence[str]) -> tuple[Image.Image, Mask]:
        """On the grid, with the mask as indices into `names`."""
        source = self.sources[row]
        mask, photo = self.dataset.read_mask(source), self.dataset.read_photo(source)
        assert photo is not None
        return view(Image.fromarray(photo), None, WHOLE), class_indices(on_grid(mask), self.table, names)


def refuse_leaks(train: Dataset, generated: Sequence[Path], test: Dataset) -> None:
    """A frame is known by its photo's bytes, or by its mask's together with its file name."""

    def marks(name: str, digest: str) -> set[str]:
        mask, _, photo = digest.partition("-")
        return {f"{mask} {Path(name).name}", photo} - {""}

    tested = {mark: source.name for source in test.sources for mark in marks(source.name, source.digest())}
    used = {"--train": [(source.name, source.digest()) for source in train.sources]}
    for folder in generated:
        if not (folder / RECORDS_FILE).exists():
            raise WhitecapError(f"{folder} has no {RECORDS_FILE}, so its sources cannot be told from the test frames.")
        used[str(folder)] = [(r["source"], r["source_digest"]) for r in read_records(folder) if r["status"] == "kept"]
    for where, sources in used.items():
        if leaks := sorted({tested[mark] for source in sources for mark in marks(*source) if mark in tested}):
            raise WhitecapError(
                f"{len(leaks)} test frames, such as {leaks[0]}, are sources of {where}. "
                "That would flatter the result. Test on other recordings."
            )


@one_blas_thread()
def run_experiment(
    networks: Networks,
    real: Pairs,
    generated: Mapping[str, Pairs],
    test: Pairs,
    waters: Sequence[str],
    count: int,
    seeds: int,
    progress: Progress,
) -> Evaluation:
    """Every arm trains for the same number of steps, on a seed's real pairs and as many added ones."""
    classes = {one.key: one for pairs in (real, *generated.values()) for one in pairs.table.with_role(*DRAWN_ROLES)}
    names = list(classes)
    if not {one.key for one in test.table} & set(names):
        raise WhitecapError(f"The test set shares no class name with the training sets ({', '.join(names)}).")
    real_count = min(count, len(real.sources))
    added_count = min([count, *(len(pairs.sources) for pairs in generated.values())])

    def patches_of(pairs: Pairs, augment: bool = False) -> Callable[[int], Patches]:
        @cache
        def patches(row: int) -> Patches:
            picture, indices = pairs.read(row % len(pairs.sources), names)
            if augment:
                picture, indices = augmented(picture, indices, NO_INDEX, np.random.default_rng(row))
            return Patches.of(whole_features(networks, picture), indices, len(names))

        return patches

    test_rows = track(range(len(test.sources)), "Reading test photos", progress)
    validation_set = [
        (whole_features(networks, picture), truth) for picture, truth in (test.read(r, names) for r in test_rows)
    ]
    present = {names[index] for _, truth in validation_set for index in np.unique(truth) if index != NO_INDEX}
    water = [index for index, name in enumerate(names) if set(waters) & set(classes[name].ade20k)]
    is_marine = water and not any(classes[name].role == "ground" for name in present)

    real_patches, classical_patches = patches_of(real), patches_of(real, augment=True)
    generated_patches = {name: patches_of(pairs) for name, pairs in generated.items()}
    scores: dict[str, list[dict[str, float]]] = {}
    for seed in track(range(seeds), "Training and testing", progress):
        rng = np.random.default_rng(seed)
        rows = rng.permutation(len(real.sources))[:real_count].tolist()
        # A row past the end is the same pair under another draw.
        again = [rows[i % real_count] + i // real_count * len(real.sources) for i in range(added_count)]
        added = {REAL_ONLY: [], CLASSICAL: [*map(classical_patches, again)]}
        for name, patches in generated_patches.items():
            added[f"+ {name}"] = [*map(patches, rng.permutation(len(generated[name].sources))[:added_count].tolist())]
        for arm, more in added.items():
            head = fit_head([*map(real_patches, rows), *more], seed)
            metrics = _score(head, validation_set, names, water if is_marine else [])
            scores.setdefault(arm, []).append(metrics)
            metrics["mIoU against real only"] = metrics["mIoU"] - scores[REAL_ONLY][seed]["mIoU"]
    results = {arm: {key: Estimate.of([one[key] for one in runs]) for key in runs[0]} for arm, runs in scores.items()}
    return Evaluation(
        results,
        real_count,
        added_count,
        len(validation_set),
        seeds,
        f"{networks.engine.name} on {networks.engine.device}",
    )


def _score(
    head: Head, validation_set: Sequence[tuple[Floats, Mask]], names: list[str], water: list[int]
) -> dict[str, float]:
    counts, tally = np.zeros((len(names), len(names)), int), MarineTally()
    obstacle = [index for index, name in enumerate(names) if index not in water and name != "sky"]
    for features, truth in validation_set:
        found = enlarged(head(features), WHOLE).argmax(0)
        counts += confusion(truth, found, len(names))
        if water:
            tally.add(*(np.isin(labels, group) for labels in (truth, found) for group in (water, obstacle)))
    ious = {f"IoU {name}": 100 * float(iou) for name, iou in zip(names, class_ious(counts), strict=True) if iou >= 0}
    return ious | {"mIoU": float(np.mean(list(ious.values())))} | (tally.metrics() if water else {})
