"""Compares a judge's reading of a picture with its label: pixel by pixel, then object by object."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.special import expit, logit

from whitecap.arrays import Floats, Mask, Region, Size, enlarged
from whitecap.datasets.classes import ClassTable
from whitecap.runtime.checks.features import WHOLE, Window, on_grid
from whitecap.runtime.checks.segmenters import UNSEEN
from whitecap.runtime.generate.composite import DRAWN_ROLES, EIGHT_NEIGHBOURS, Box, grown

# Lengths are pixels of the grid WHOLE, onto which every picture is stretched.
NARROWEST, THINNEST = WHOLE.width / 40, 3  # objects that can be verified; a margin below 1/32
CLOSE_SIDE = WHOLE.width / 8  # a close look is at least this wide, and three times its object
CLEARANCE = 8  # around a labelled object, where its blur and its reflection begin
SPECK = 5  # an invented object must fill a square of this side
NOT_CLEAR = -3  # the log-odds that pixels outside the clear lend to a square on its border
SUSPECTS = 4  # places in open water or ground that get a close look
CONFIDENT = 0.1  # a pixel's label is disputed where the judge gives it less than this
WATERS = frozenset({"water", "sea", "river", "lake"})


class Prediction(NamedTuple):
    classes: Floats  # probabilities (classes, h, w)
    intruder: Floats  # (h, w): the probability of an object, where the label says that there is none
    features: Floats | None = None  # DINOv2's, if the judge reads them


Look = Callable[[Window | None], Prediction]  # at the whole picture, or at a window of it


@dataclass(frozen=True)
class Label:
    """A mask on the grid, in the terms of one judge."""

    indices: Mask  # into the judge's classes; UNSEEN where it has no say
    objects: list[tuple[str, Box, Region]]  # those that it can verify: class, box, pixels in the box
    unverified: list[Box]  # too small
    clear: Region  # water or ground that should hold no object
    free_standing: Region  # small objects with only that around them
    object_indices: list[int]

    @classmethod
    def of(cls, mask: Mask, judged: Region, table: ClassTable, names: Sequence[str]) -> "Label":
        grid, known = on_grid(mask), [one for one in table if one.key in names]
        indices = np.where(on_grid(judged.view(np.uint8)), class_indices(grid, table, names), np.uint8(UNSEEN))
        objects, unverified = [], []
        for one in (one for one in known if one.role == "object"):
            parts, _ = ndimage.label((grid == one.id) & (indices != UNSEEN), EIGHT_NEIGHBOURS)
            for number, box in enumerate(ndimage.find_objects(parts), 1):
                own = parts[box] == number
                if own.shape[1] >= NARROWEST and own.sum() / max(own.shape) >= THINNEST:
                    objects.append((one.name, box, own))
                else:
                    unverified.append(box)
        passable = np.isin(grid, [one.id for one in known if one.role == "ground" or WATERS & set(one.ade20k)])
        # An ignored area may hold anything, such as the own bow. An ignored line is only a blended edge.
        things = table.where(grid, "object", "keep") | ndimage.minimum_filter(table.where(grid, "ignore"), SPECK)
        clear = passable & ~ndimage.maximum_filter(things, 2 * CLEARANCE + 1) & (indices != UNSEEN)
        free_standing = np.zeros_like(clear)
        for _, box, own in objects:
            free_standing[box] |= own & bool(window_on(box) and passable[grown(box, CLEARANCE)].mean() > 0.3)
        object_indices = sorted({names.index(one.key) for one in known if one.role == "object"})
        return cls(indices, objects, unverified, clear, free_standing, object_indices)


@dataclass(frozen=True)
class Doubt:
    """How strongly, from 0 to 1, the judge doubts the label in one way."""

    strength: float = 0.0
    reason: str = ""


@dataclass(frozen=True)
class Findings:
    agreement: float | None  # mean IoU over the classes judged
    disputed: Region  # on the grid
    doubts: dict[str, Doubt]  # "lost", "invented" and "layout"
    object_scores: list[float]  # how surely each object that can be verified is there
    features: Floats | None


def review(look: Look, label: Label) -> Findings:
    reading, judged = look(None), label.indices != UNSEEN
    whole, (intruder,) = enlarged(reading.classes, WHOLE), enlarged(reading.intruder[None], WHOLE)
    of_label = np.take_along_axis(whole, np.where(judged, label.indices, 0)[None], axis=0)[0]
    disputed, objectness = judged & (of_label < CONFIDENT), whole[label.object_indices].sum(0)

    lost = []
    for name, box, own in label.objects:
        seen = objectness
        if window := window_on(box):
            seen = _both(objectness, look(window).classes[label.object_indices].sum(0), window)
        lost.append(Doubt(1 - float(np.quantile(seen[box][own], 0.75)), f"lost object: {name} {_at(*_centre(box))}"))
    invented, log_odds = [], enlarged(_log_odds(reading.intruder)[None], WHOLE)[0]
    likely = np.zeros_like(judged)
    for window in suspects(intruder, label.clear):
        odds = _both(log_odds, _log_odds(look(window).intruder), window)[window.box]
        solid = expit(ndimage.uniform_filter(np.where(label.clear[window.box], odds, NOT_CLEAR), SPECK))
        likely[window.box] |= solid > 0.5
        y, x = map(int, np.unravel_index(solid.argmax(), solid.shape))
        invented.append(Doubt(float(solid.max()), f"invented object: {_at(window.top + y, window.left + x)}"))
    share = float(disputed.sum() / judged.size)
    # A likely object that is too doubtful to reject the picture must not be labelled water either.
    disputed |= ndimage.maximum_filter(likely, 2 * CLEARANCE + 1) & label.clear
    doubts = {
        "layout": Doubt(share, f"wrong layout: {share:.1%} of the pixels contradict the label"),
        "lost": max(lost, key=lambda doubt: doubt.strength, default=Doubt()),
        "invented": max(invented, key=lambda doubt: doubt.strength, default=Doubt()),
    }
    counts = confusion(label.indices, whole.argmax(0), len(whole))
    return Findings(
        mean_iou(counts) if judged.any() else None,
        disputed,
        doubts,
        [1 - one.strength for one in lost],
        reading.features,
    )


def window_on(box: Box) -> Window | None:
    """None for an object so large that the whole view shows it as well."""
    side = max(3 * max(axis.stop - axis.start for axis in box), CLOSE_SIDE)
    return Window.around(*_centre(box), side) if side < WHOLE.width / 2 else None


def suspects(objectness: Floats, clear: Region) -> Iterator[Window]:
    """Windows on the places in `clear` that look most like an object."""
    left = ndimage.uniform_filter(objectness * clear, SPECK) * clear
    for _ in range(SUSPECTS):
        y, x = map(int, np.unravel_index(left.argmax(), left.shape))
        if left[y, x] <= 0:
            return
        yield Window.around(y, x, CLOSE_SIDE)
        left[grown((slice(y, y), slice(x, x)), round(CLOSE_SIDE / 3))] = 0


def class_indices(mask: Mask, table: ClassTable, names: Sequence[str]) -> Mask:
    """Class ids as positions in `names`, matched by name."""
    index_of = np.full(256, UNSEEN, np.uint8)
    for one in table.with_role(*DRAWN_ROLES):
        if one.key in names:
            index_of[one.id] = names.index(one.key)
    return index_of[mask]


def confusion(truth: Mask, found: np.ndarray, classes: int) -> np.ndarray:
    """Pixel counts (true class, found class)."""
    judged = truth < classes
    return np.bincount(truth[judged].astype(int) * classes + found[judged], minlength=classes**2).reshape(classes, -1)


def class_ious(counts: np.ndarray) -> Floats:
    """NaN for a class that the truth does not hold."""
    hits, present = np.diagonal(counts, axis1=-2, axis2=-1), counts.sum(-1)
    return np.asarray(np.where(present > 0, hits / np.maximum(present + counts.sum(-2) - hits, 1), np.nan))


def mean_iou(counts: np.ndarray) -> float:
    return float(np.nanmean(class_ious(counts)))


def _both(whole: Floats, close: Floats, window: Window) -> Floats:
    """The mean of two looks: the whole has the context, and the close one the detail."""
    both = whole.copy()
    both[window.box] = (both[window.box] + enlarged(close[None], Size(window.side, window.side))[0]) / 2
    return both


def _log_odds(probabilities: Floats) -> Floats:
    return np.asarray(logit(probabilities.clip(1e-6, 1 - 1e-6)))


def _centre(box: Box) -> tuple[float, float]:
    return (box[0].start + box[0].stop) / 2, (box[1].start + box[1].stop) / 2


def _at(y: float, x: float) -> str:
    return f"at {x / WHOLE.width:.0%} across and {y / WHOLE.height:.0%} down"
