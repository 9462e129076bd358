"""The label check: false alarms with right labels, and recall of planted faults.

python -m benchmarks.label_check BUNDLE samples|photos [SEED]

`samples` plants the faults in the bundle's own unchecked samples, at their full size. `photos` uses the real photos.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageEnhance
from scipy import ndimage

import whitecap
from benchmarks.common import print_table
from support.data import held_out_mastr, lars
from support.tools import read_mask, read_photo
from whitecap.arrays import Mask, Photo, Size
from whitecap.bundle.graphs import TOKENS, WHOLE
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sources import spread
from whitecap.datasets.stats import StatsReader
from whitecap.engines.networks import Networks
from whitecap.engines.selection import open_engine
from whitecap.imaging.regions import grown
from whitecap.imaging.resize import resize_mask
from whitecap.progress import silent
from whitecap.runtime.checks.checker import Checker
from whitecap.runtime.checks.reference import folds_of
from whitecap.runtime.generate.condition import afloat_parts
from whitecap.threads import one_blas_thread

OBSTACLE, WATER, SKY = 0, 1, 2
WIDTHS = (8, 16, 32, 64)  # an object is one over this of the image's width
USUAL_BRIGHTNESS = 128
Pair = tuple[Photo, Mask]


def cut_outs(sources: list[whitecap.Source], table: ClassTable) -> list[Image.Image]:
    """Real obstacles that lie mostly against water, with their label as the alpha channel."""
    found = []
    for source in sources:
        mask, photo = read_mask(source, table), read_photo(source)
        parts, _ = ndimage.label(mask == OBSTACLE)
        for number, (rows, columns) in enumerate(ndimage.find_objects(parts), 1):
            own = parts[rows, columns] == number
            whole = columns.start > 0 and columns.stop < mask.shape[1] and rows.stop < mask.shape[0]
            if whole and own.shape[1] >= 24 and 0.3 < own.shape[0] / own.shape[1] < 2 and own.mean() > 0.45:
                found.append(Image.fromarray(np.dstack([photo[rows, columns], own * np.uint8(255)])))
    return found


def planted(pair: Pair, cut_out: Image.Image, width: int, rng: np.random.Generator) -> Pair | None:
    """The photo with the object on open water, and the label with it. None where there is no room."""
    photo, mask = pair
    side = round(mask.shape[1] / width)
    thing = cut_out.resize((side, max(round(side * cut_out.height / cut_out.width), 1)), Image.Resampling.LANCZOS)
    gap = mask.shape[1] // 50
    room = ndimage.minimum_filter(mask == WATER, (thing.height + 2 * gap, side + 2 * gap), mode="constant")
    if not room.any():
        return None
    y, x = (rng.choice(np.argwhere(room)) - (thing.height // 2, side // 2)).tolist()
    picture, label = Image.fromarray(photo), mask.copy()
    light = min(photo.mean() / USUAL_BRIGHTNESS, 1)  # a sunlit boat in a night picture would be too easy to find
    picture.paste(ImageEnhance.Brightness(thing).enhance(light), (x, y), thing)
    label[y : y + thing.height, x : x + side][np.asarray(thing)[..., 3] > 127] = OBSTACLE
    return np.asarray(picture), label


def cases(pair: Pair, other: Mask, things: list[Image.Image], rng: np.random.Generator) -> Iterator[tuple[str, Pair]]:
    photo, mask = pair
    yield "mask of another scene", (photo, resize_mask(other, Size.of(mask)))
    parts, _ = ndimage.label(afloat_parts(mask == OBSTACLE, mask != OBSTACLE), np.ones((3, 3)))
    for number, box in enumerate(ndimage.find_objects(parts), 1):  # no pasting, so no edge to give it away
        own, around = parts == number, grown(box, mask.shape[1] // 100)
        surround = mask[around][~own[around]]
        if box[1].stop - box[1].start >= mask.shape[1] / 32 and np.isin(surround, (WATER, 255)).mean() > 0.9:
            unlabelled = np.where(ndimage.binary_dilation(own, iterations=3) & (mask != SKY), np.uint8(WATER), mask)
            yield "real obstacle labelled as water, from 1/32", (photo, unlabelled)
    for width in WIDTHS:
        if both := planted(pair, things[rng.integers(len(things))], width, rng):
            yield f"obstacle pasted on the water, 1/{width}", (both[0], mask)
            yield f"obstacle labelled on bare water, 1/{width}", (photo, both[1])


def splits() -> Iterator[tuple[str, whitecap.Dataset, list[whitecap.Source]]]:
    """A name, the reference, and test pairs of other sequences."""
    everything = lars()
    folds = folds_of([source.name for source in everything.sources], 5)
    for fold in range(5):
        rest, test = (
            [s for s, f in zip(everything.sources, folds, strict=True) if (f == fold) == held] for held in (False, True)
        )
        yield "LaRS", whitecap.Dataset(rest, everything.classes), test
    trained, held_out = held_out_mastr()
    yield "MaSTr1325", trained, spread(held_out.sources, 60)


class Remembering(Networks):
    """Many cases share their photo, and so their whole view."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(open_engine("auto", bundle.folder), bundle.folder, bundle.manifest.graphs)
        self._whole_views: dict[int, dict] = {}

    def __call__(self, name: str, /, **given: np.ndarray) -> dict:
        if len(given["position_index"]) < TOKENS[WHOLE]:
            return super().__call__(name, **given)
        key = hash(given["patches"].tobytes())
        if key not in self._whole_views:
            self._whole_views = dict(list(self._whole_views.items())[-16:]) | {key: super().__call__(name, **given)}
        return self._whole_views.get(key) or super().__call__(name, **given)


def outcomes_of(checker: Checker, pair: Pair, faulty_cases: Iterator[tuple[str, Pair]]) -> list[tuple[str, float]]:
    everywhere = np.ones(pair[1].shape, bool)
    right = checker.check(*pair, everywhere)
    found = [
        ("right labels: pairs rejected", right.fault is not None),
        ("right labels: pixels ignored", right.doubtful.mean()),
    ]
    for case, faulty in faulty_cases if right.fault is None else ():
        result = checker.check(*faulty, everywhere)
        found.append((case, result.fault is not None))
        if "scene" not in case:
            planted_at = (faulty[1] != pair[1]) | (faulty[0] != pair[0]).any(2)
            ignored = (result.doubtful | result.unverified)[planted_at].mean() > 0.5
            found.append((f"{case}: rejected or ignored", result.fault is not None or ignored))
    return found


def test_pairs(bundle: Bundle, test: whitecap.Dataset, pictures: str, seed: int) -> list[Pair]:
    if pictures == "photos":
        return [(test.read_photo(source), test.read_mask(source)) for source in test.sources]
    as_checked = {"composite": {"water_patches": 0}}  # a run pastes those after its check
    samples = whitecap.run(bundle, test, plan="small-10", seed=seed, filter=False, recipe=as_checked)
    return [(sample.image, sample.mask) for sample in samples]


@one_blas_thread()
def main(folder: str, pictures: str, seed: int = 0) -> None:
    bundle = Bundle.open(folder)
    networks, outcomes = Remembering(bundle), defaultdict(lambda: defaultdict(list))
    for name, reference, test in splits():
        table, rng = reference.ready_classes(), np.random.default_rng(seed)
        checker = Checker(bundle, networks, bundle.manifest.recipe, table, StatsReader(reference))
        checker.start(silent)
        things = cut_outs([source for source in lars().sources if source not in reference.sources], lars().classes)
        for pair in test_pairs(bundle, whitecap.Dataset(test, reference.classes), pictures, seed):
            other = read_mask(reference.sources[rng.integers(len(reference.sources))], table)
            for case, outcome in outcomes_of(checker, pair, cases(pair, other, things, rng)):
                outcomes[case][name].append(outcome)
    rows = [
        [case, *(f"{np.mean(v):.1%} of {len(v)}" for v in by_set.values())] for case, by_set in sorted(outcomes.items())
    ]
    print_table(["case", "LaRS", "MaSTr1325"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
