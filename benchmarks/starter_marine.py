"""The marine starter's label agreement and diversity, for each part of the paper's method.

    python -m benchmarks.starter_marine

The segmenter is a ridge regression on DINOv2 patch features of 40 real photos. It is not the head
that `run` checks with, and no sample is checked or redrawn.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import whitecap
from benchmarks.common import print_table
from support.bundles import WORK, bundle
from support.data import held_out_mastr, lars
from support.tools import read_mask, read_photo
from whitecap.arrays import Mask, Photo
from whitecap.bundle.engines import open_networks
from whitecap.bundle.graphs import WHOLE
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.sources import spread
from whitecap.evaluation.statistics import Estimate
from whitecap.imaging.resize import resize_maps
from whitecap.runtime.checks.features import on_grid, whole_features
from whitecap.runtime.checks.head import Patches
from whitecap.runtime.checks.metrics import confusion, mean_iou

MASKS, VARIANTS, RESAMPLES = 24, 3, 2000
SETTINGS = {
    "plain": "prompt.style_bank = false\nannealing.enabled = false",
    "style bank": "annealing.enabled = false",
    "AAS": "prompt.style_bank = false",
    "both": "",
}
Reader = Callable[[Photo, Mask], tuple[np.ndarray, np.ndarray]]  # to a confusion matrix and unit features


def ridge_reader(folder: Path, real: whitecap.Dataset) -> Reader:
    networks, table = open_networks(Bundle.open(folder), "auto"), real.ready_classes()

    def features(photo: Photo) -> np.ndarray:
        last_layer, _ = np.split(whole_features(networks, Image.fromarray(photo)), 2, axis=2)
        return np.pad(last_layer, ((0, 0), (0, 0), (0, 1)), constant_values=1)

    views = [Patches.of(features(read_photo(s)), read_mask(s, table), 3) for s in spread(real.sources, 40)]
    x, y = np.concatenate([v.features for v in views], dtype=float), np.concatenate([v.shares.mean(1) for v in views])
    weights = np.linalg.solve(x.T @ x + 100 * np.eye(x.shape[1]), x.T @ y)

    def read(photo: Photo, mask: Mask) -> tuple[np.ndarray, np.ndarray]:
        patches = features(photo)
        found = resize_maps((patches @ weights).transpose(2, 0, 1), WHOLE).argmax(0)
        return confusion(on_grid(mask), found, 3), patches / np.linalg.norm(patches, axis=2, keepdims=True)

    return read


def measure(folder: Path, sources: list[whitecap.Source], table: object, read: Reader, recipe: str, count: int) -> dict:
    """By mask: the summed confusion matrix, and the mean feature and pixel distance between its variants."""
    (path := WORK / "setting.toml").write_text(recipe)
    counts, features, colours = [], [], []
    for source in sources:  # masks alone, so that every scored pixel is generated
        alone = whitecap.Dataset([whitecap.Source(source.name, source.mask)], table)
        made = [s for s in whitecap.run(folder, alone, count=count, recipe=path, filter=False) if s.image is not None]
        matrices, units = zip(*(read(sample.image, sample.mask) for sample in made), strict=True)
        pairs = list(itertools.combinations(range(len(made)), 2))
        counts.append(sum(matrices))
        if pairs:
            features.append(np.mean([1 - (units[a] * units[b]).sum(2).mean() for a, b in pairs]))
            colours.append(np.mean([np.abs(made[a].image.astype(int) - made[b].image).mean() for a, b in pairs]))
    return {"counts": np.array(counts), "features": np.array(features), "pixels": np.array(colours)}


def with_interval(counts: np.ndarray, baseline: np.ndarray | None = None) -> str:
    """mIoU in points, or its difference from `baseline`, with a bootstrap over masks."""

    def score(rows: np.ndarray) -> float:
        return 100 * (mean_iou(counts[rows].sum(0)) - (0 if baseline is None else mean_iou(baseline[rows].sum(0))))

    draws = np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))
    low, high = np.quantile([*map(score, draws)], [0.025, 0.975])
    return f"{score(np.arange(len(counts))):.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    folder, (trained, held_out) = bundle("starter-marine-paper", "marine-paper", starter=True), held_out_mastr()
    read, sources, table = ridge_reader(folder, trained), spread(held_out.sources, MASKS), held_out.ready_classes()
    results = {name: measure(folder, sources, table, read, recipe, VARIANTS) for name, recipe in SETTINGS.items()}
    plain, rows = results["plain"], []
    for name, result in results.items():
        rows.append([name, with_interval(result["counts"]), with_interval(result["counts"], plain["counts"])])
        for key, spec in (("features", ".3f"), ("pixels", ".1f")):
            rows[-1] += [
                format(Estimate.of(result[key]), spec),
                format(Estimate.of(result[key] - plain[key]), f"+{spec}"),
            ]
    against = "against plain"
    print_table(["setting", "mIoU", against, "feature distance", against, "pixel distance", against], rows)

    def real(sources: list[whitecap.Source], table: object) -> str:
        return with_interval(np.array([read(read_photo(s), read_mask(s, table))[0] for s in sources]))

    other = lars()
    on_lars = measure(folder, other.sources, other.classes, read, SETTINGS["both"], 1)
    rows = [["MaSTr1325, held out", real(sources, table), with_interval(results["both"]["counts"])]]
    rows += [["LaRS", real(other.sources, other.classes), with_interval(on_lars["counts"])]]
    print_table(["masks", "mIoU on the real photos", "mIoU on the starter's pictures"], rows)


if __name__ == "__main__":
    main()
