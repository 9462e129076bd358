"""Compares a judge's prediction for a picture with its label: pixel by pixel, then object by object."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy import ndimage
from scipy.special import expit, logit

from whitecap.arrays import Floats, Mask, Region, Size
from whitecap.bundle.graphs import WHOLE
from whitecap.datasets.classes import DRAWN_ROLES, NO_INDEX, ClassTable, indexed
from whitecap.imaging.regions import Box, Part, centre_of, connected_parts, dilated, eroded, grown
from whitecap.imaging.resize import resize_maps, resize_region
from whitecap.runtime.checks.features import Window, on_grid
from whitecap.runtime.checks.metrics import best_index, confusion, mean_iou

# Lengths are pixels of the grid WHOLE, onto which every picture is stretched.
NARROWEST = WHOLE.width / 40  # object that can be verified; a margin below 1/32
THINNEST = 3
CLOSE_SIDE = WHOLE.width / 8  # a close look is at least this wide, and three times its object
CLEARANCE = 8  # around a labelled object, where its blur and its reflection begin
SPECK = 5  # an invented object must fill a square of this side
NOT_CLEAR = -3  # the log-odds that pixels outside the clear lend to a square on its border
SUSPECTS = 4  # places in open water or ground that always get a close look
MOST_SUSPECTS = 12  # where glitter or reflections look like objects too, and would take all of those
CONFIDENT = 0.1  # a pixel's label is disputed where the judge gives it less than this


class Prediction(NamedTuple):
    classes: Floats  # probabilities (classes, h, w)
    false_object: Floats  # (h, w): the probability of an object, where the label says that there is none
    features: Floats | None = None  # DINOv2's, if the judge reads them


class Predictor(Protocol):
    """One judge's predictions for one picture."""

    def whole(self) -> Prediction: ...

    def close(self, windows: Sequence[Window]) -> list[Prediction]: ...


@dataclass(frozen=True)
class Label:
    """A mask on the grid, in the terms of one judge."""

    indices: Mask  # into the judge's classes; NO_INDEX where it has no say
    objects: list[tuple[str, Part]]  # those that it can verify, with their class
    unverified: list[Box]  # too small
    clear: Region  # water or ground that should hold no object
    free_standing: Region  # small objects with only that around them
    object_indices: list[int]

    @classmethod
    def of(cls, mask: Mask, judged: Region, table: ClassTable, names: Sequence[str], waters: Sequence[str]) -> "Label":
        grid = on_grid(mask)
        indices = np.where(resize_region(judged, WHOLE), class_indices(grid, table, names), np.uint8(NO_INDEX))
        has_index = indices != NO_INDEX
        known = [one for one in table if one.key in names]
        object_classes = [one for one in known if one.role == "object"]
        objects, unverified = [], []
        for one in object_classes:
            for part in connected_parts((grid == one.id) & has_index):
                if part.width >= NARROWEST and part.thickness() >= THINNEST:
                    objects.append((one.name, part))
                else:
                    unverified.append(part.box)
        passable = table.where_any(grid, [one for one in known if one.role == "ground" or one in table.waters(waters)])
        # An ignored area may hold anything, such as the own bow. An ignored line is only a blended edge.
        occupied = table.where(grid, "object", "keep") | eroded(table.where(grid, "ignore"), SPECK // 2)
        clear = passable & ~dilated(occupied, CLEARANCE) & has_index
        free_standing = np.zeros_like(clear)
        for _, part in objects:
            if window_on(part.box) and passable[grown(part.box, CLEARANCE)].mean() > 0.3:
                free_standing[part.box] |= part.own
        object_indices = sorted({names.index(one.key) for one in object_classes})
        return cls(indices, objects, unverified, clear, free_standing, object_indices)


@dataclass(frozen=True)
class Fault:
    """One way in which a picture may differ from its label."""

    score: float = 0.0  # from 0 to 1
    reason: str = ""


@dataclass(frozen=True)
class Comparison:
    agreement: float | None  # mean IoU over the classes judged
    disputed: Region  # on the grid
    faults: dict[str, Fault]  # the likeliest of each kind: "layout", "lost" and "invented"
    object_scores: list[float]  # how surely each object that can be verified is there
    features: Floats | None


def compare(predictor: Predictor, label: Label) -> Comparison:
    whole = predictor.whole()
    classes = resize_maps(whole.classes, WHOLE)
    object_windows = [window for _, part in label.objects if (window := window_on(part.box))]
    suspect_windows = list(suspects(resize_maps(whole.false_object, WHOLE), label.clear, MOST_SUSPECTS))
    windows = object_windows + suspect_windows
    close = dict(zip(windows, predictor.close(windows), strict=True))

    lost = [_lost(name, part, classes, close, label.object_indices) for name, part in label.objects]
    invented, likely_objects = _invented(whole, {window: close[window] for window in suspect_windows}, label.clear)
    contradicted = np.zeros_like(label.clear)
    for index, probability in enumerate(classes):
        contradicted |= (label.indices == index) & (probability < CONFIDENT)
    share = np.count_nonzero(contradicted) / contradicted.size
    faults = {
        "layout": Fault(share, f"wrong layout: {share:.1%} of the pixels contradict the label"),
        "lost": max(lost, key=lambda fault: fault.score, default=Fault()),
        # Further suspects can only become ignore, or a picture with much glitter would be rejected more often.
        "invented": max(invented[:SUSPECTS], key=lambda fault: fault.score, default=Fault()),
    }
    # A likely object that is too doubtful to reject the picture must not be labelled water either.
    disputed = contradicted | (dilated(likely_objects, CLEARANCE) & label.clear)
    counts = confusion(label.indices, best_index(classes)[1], len(classes))
    agreement = mean_iou(counts) if counts.any() else None
    return Comparison(agreement, disputed, faults, [1 - fault.score for fault in lost], whole.features)


def window_on(box: Box) -> Window | None:
    """None for an object so large that the whole view shows it as well."""
    side = max(3 * max(axis.stop - axis.start for axis in box), CLOSE_SIDE)
    return Window.around(*centre_of(box), side) if side < WHOLE.width / 2 else None


def suspects(objectness: Floats, clear: Region, most: int = SUSPECTS) -> Iterator[Window]:
    """Windows on the places in `clear` that look most like an object. Past the first few, only on likely ones."""
    left = ndimage.uniform_filter(objectness * clear, SPECK) * clear
    for number in range(most):
        y, x = divmod(int(left.argmax()), left.shape[1])
        if left[y, x] <= (0 if number < SUSPECTS else 0.5):
            return
        yield Window.around(y, x, CLOSE_SIDE)
        left[grown((slice(y, y), slice(x, x)), round(CLOSE_SIDE / 3))] = 0


def class_indices(mask: Mask, table: ClassTable, names: Sequence[str]) -> Mask:
    """Class ids as positions in `names`, matched by name."""
    return indexed(mask, {one.id: one.key for one in table.with_role(*DRAWN_ROLES)}, names)


def _lost(name: str, part: Part, classes: Floats, close: dict[Window, Prediction], object_indices: list[int]) -> Fault:
    objectness = classes[object_indices].sum(0)
    if window := window_on(part.box):
        objectness[window.box] = _mean_of_views(objectness, close[window].classes[object_indices].sum(0), window)
    seen = float(np.quantile(objectness[part.box][part.own], 0.75))
    return Fault(1 - seen, f"lost object: {name} {_at(*centre_of(part.box))}")


def _invented(whole: Prediction, close: dict[Window, Prediction], clear: Region) -> tuple[list[Fault], Region]:
    """The likeliest spot of each window, and all pixels where an object is more likely than not."""
    log_odds = resize_maps(_log_odds(whole.false_object), WHOLE)
    faults, likely = [], np.zeros_like(clear)
    for window, prediction in close.items():
        odds = _mean_of_views(log_odds, _log_odds(prediction.false_object), window)
        solid = expit(ndimage.uniform_filter(np.where(clear[window.box], odds, NOT_CLEAR), SPECK))
        likely[window.box] |= solid > 0.5
        y, x = divmod(int(solid.argmax()), window.side)
        faults.append(Fault(float(solid.max()), f"invented object: {_at(window.top + y, window.left + x)}"))
    return faults, likely


def _mean_of_views(whole: Floats, close: Floats, window: Window) -> Floats:
    """Within the window. The whole view has the context, and the close one the detail."""
    return np.asarray((whole[window.box] + resize_maps(close, Size(window.side, window.side))) / 2)


def _log_odds(probabilities: Floats) -> Floats:
    return np.asarray(logit(probabilities.clip(1e-6, 1 - 1e-6)))


def _at(y: float, x: float) -> str:
    return f"at {x / WHOLE.width:.0%} across and {y / WHOLE.height:.0%} down"
