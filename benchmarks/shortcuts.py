"""Whether samples teach a segmenter that a seam, or a sharp patch, is an obstacle.

python -m benchmarks.shortcuts

LaRS's 50 pairs are split in two by sequence. A segmenter is trained at full resolution on crops of one half, or of
samples made from it. It is shown crops of the other half's water, some with a patch in the middle.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

import whitecap
from benchmarks.common import print_table
from benchmarks.trainings import BACKBONE, CLASSES, OBSTACLE, WATER, each_once, samples_of
from support.bundles import WORK
from support.data import lars_fold
from whitecap.arrays import Photo, Region, Size
from whitecap.datasets.records import read_records
from whitecap.evaluation.classical import augmented
from whitecap.evaluation.pairs import Pair, items_of
from whitecap.evaluation.statistics import Estimate
from whitecap.imaging.regions import Part, centre_of, connected_parts
from whitecap.imaging.resize import resize_photo
from whitecap.recipes.schema import SMALL_WIDTH
from whitecap.runtime.checks.comparison import class_indices
from whitecap.runtime.generate.composite import split_mask
from whitecap.training.deeplab import DeepLab, backbone_weights
from whitecap.training.loop import Checkpoints
from whitecap.training.segmenter import TrainedSegmenter, train_segmenter

ARMS = ("real pairs", "samples", "0.2.0's pasting, enlarged", "samples with nothing pasted", "real pairs and samples")
SIDE = 128  # pixels of a crop
STEPS, BATCH, SEEDS, VARIANTS = 400, 12, 3, 4
TEST_CROPS = 300


def pairs_of(dataset: whitecap.Dataset) -> list[Pair]:
    return [item.read(CLASSES, 4096) for item in items_of(dataset, len(dataset.sources), "the dataset")]


def make_samples(number: int) -> None:
    real = lars_fold(number)
    samples_of(real, f"shortcuts-{number}", count=VARIANTS, filter=False)
    bare = {"composite": {"placed_objects": 0, "water_patches": 0}}
    samples_of(real, f"shortcuts-{number}-bare", count=VARIANTS, recipe=bare, filter=False)
    masks = replace(real, sources=[replace(source, photo=None) for source in real.sources])
    samples_of(masks, f"shortcuts-{number}-paper", count=VARIANTS, recipe="marine-paper", filter=False)


def training_pairs(arm: str, number: int) -> list[Pair]:
    if arm == "real pairs":
        return pairs_of(lars_fold(number))
    if arm == "samples":
        return pairs_of(whitecap.Dataset.open(WORK / f"samples/shortcuts-{number}"))
    if arm == "samples with nothing pasted":
        return pairs_of(whitecap.Dataset.open(WORK / f"samples/shortcuts-{number}-bare"))
    if arm == "real pairs and samples":
        return training_pairs("real pairs", number) * VARIANTS + training_pairs("samples", number)
    return list(enlarged_pastes(number))


def enlarged_pastes(number: int) -> Iterator[Pair]:
    """The generated picture is enlarged, and the photo's small objects are pasted on it with only a gain."""
    real, folder = lars_fold(number), WORK / f"samples/shortcuts-{number}-paper"
    sources = {source.name: source for source in real.sources}
    for record in read_records(folder):
        mask, photo = real.read_mask(sources[record["source"]]), real.read_photo(sources[record["source"]])
        generated = resize_photo(np.asarray(Image.open(folder / record["image"])), Size.of(mask))
        composed = split_mask(mask, photo, real.ready_classes(), Size.of(mask), SMALL_WIDTH).compose(generated)
        label = class_indices(composed.label, real.ready_classes(), CLASSES)
        yield Pair(Image.fromarray(composed.image), Image.fromarray(label))


def small_obstacles(pair: Pair) -> list[Part]:
    parts = connected_parts(np.asarray(pair[1]) == OBSTACLE)
    return [part for part in parts if part.own.sum() >= 25 and max(part.own.shape) < SIDE * 3 // 4]


def is_found(model: TrainedSegmenter, photo: Image.Image, part: Part) -> bool:
    top, left = np.clip(np.array(centre_of(part.box)) - SIDE / 2, 0, np.array(photo.size[::-1]) - SIDE).astype(int)
    seen = model.probabilities(photo.crop((left, top, left + SIDE, top + SIDE))).argmax(0)
    return (seen[part.within((slice(top, top + SIDE), slice(left, left + SIDE)))] == OBSTACLE).mean() >= 0.5


def water_crops(pairs: list[Pair], rng: np.random.Generator) -> list[Photo]:
    corners = []
    for _, mask in pairs:
        is_water = np.asarray(mask)[::8, ::8] == WATER
        corners.append(8 * np.argwhere(ndimage.minimum_filter(is_water, SIDE // 8 + 3, mode="constant")) - SIDE // 2)
    crops = []
    for index in rng.choice([index for index, found in enumerate(corners) if len(found)], TEST_CROPS):
        top, left = rng.choice(corners[index])
        crops.append(np.asarray(pairs[index][0].crop((left, top, left + SIDE, top + SIDE))))
    return crops


def blob(rng: np.random.Generator) -> Region:
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    radii = rng.uniform(8, 28) * np.array([1, rng.uniform(0.4, 1)]) * rng.uniform(0.7, 1.2, (9, 1))
    outline = Image.new("1", (SIDE, SIDE))
    ImageDraw.Draw(outline).polygon((SIDE / 2 + radii * np.c_[np.cos(angles), np.sin(angles)]).ravel().tolist(), 1)
    return np.asarray(outline)


def trained_and_tested(arm_index: int, number: int, seed: int) -> dict[str, float]:
    pairs = training_pairs(ARMS[arm_index], number)
    centres = [(pair, np.array(centre_of(part.box)[::-1])) for pair in pairs for part in small_obstacles(pair)]

    def crop_for(row: int, rng: np.random.Generator) -> Pair:
        """A third of the crops are near a small obstacle, as too few would be by chance."""
        if row % 3 == 0:
            pair, centre = centres[rng.integers(len(centres))]
            centre = centre + rng.uniform(-0.4, 0.4, 2) * SIDE
        else:
            pair = pairs[rng.integers(len(pairs))]
            centre = rng.uniform(SIDE / 2, np.array(pair[0].size) - SIDE / 2)
        return augmented(pair, centre, np.exp(rng.uniform(-0.3, 0.3)), Size(SIDE, SIDE), rng)

    def draw(rng: np.random.Generator) -> list[Pair]:
        return [crop_for(row, rng) for row in range(BATCH)]

    checkpoints = Checkpoints(WORK / f"results/shortcuts/{arm_index}-{number}-{seed}.pt", STEPS, {})
    model = train_segmenter(draw, partial(DeepLab, len(CLASSES), backbone_weights(BACKBONE)), STEPS, seed, checkpoints)
    test, rng = pairs_of(lars_fold(1 - number)), np.random.default_rng(0)
    crops = water_crops(test, rng)
    blobs = [blob(rng) for _ in crops]
    cases: dict[str, list[Photo]] = {
        "bare water": crops,
        "water pasted on water": [],
        "soft water": [],
        "a sharp patch": [],
    }
    for crop, other, own in zip(crops, crops[1:] + crops[:1], blobs, strict=True):
        toned = (other * crop.mean((0, 1)) / other.mean((0, 1)).clip(1)).clip(0, 255).astype(np.uint8)
        cases["water pasted on water"].append(np.where(own[..., None], toned, crop))
        soft = np.asarray(Image.fromarray(crop).filter(ImageFilter.GaussianBlur(3)))
        cases["soft water"].append(soft)
        cases["a sharp patch"].append(np.where(own[..., None], crop, soft))
    figures = {}
    for case, photos in cases.items():
        seen = [model.probabilities(Image.fromarray(photo)).argmax(0) == OBSTACLE for photo in photos]
        figures[case] = 100 * float(np.mean([one[own].mean() >= 0.25 for one, own in zip(seen, blobs, strict=True)]))
    found = [is_found(model, pair[0], part) for pair in test for part in small_obstacles(pair)]
    return figures | {"small obstacles found": 100 * float(np.mean(found))}


def main() -> None:
    for number in range(2):
        make_samples(number)
    jobs = [(arm, number, seed) for seed in range(SEEDS) for arm in range(len(ARMS)) for number in range(2)]
    results = each_once(trained_and_tested, jobs, WORK / "results/shortcuts")
    cases = list(results[jobs[0]])
    rows = [
        [name, *(f"{Estimate.of([one[case] for job, one in results.items() if job[0] == arm]):.1f}" for case in cases)]
        for arm, name in enumerate(ARMS)
    ]
    print_table(["trained on", *cases], rows)


if __name__ == "__main__":
    main()
