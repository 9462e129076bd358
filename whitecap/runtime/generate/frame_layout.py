"""The layout of an unlabelled frame: what the head is sure is an obstacle, and where to paint water and sky."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from whitecap.arrays import Floats, Mask, Photo, Region, Size
from whitecap.datasets.classes import ClassTable
from whitecap.errors import WhitecapError
from whitecap.imaging.fields import no_wider, planes_of, size_of
from whitecap.imaging.guided_filter import fit_to_guide
from whitecap.imaging.regions import connected_parts, dilated, eroded
from whitecap.imaging.resize import resize_maps, resize_mask, resize_region
from whitecap.runtime.checks.checker import Checker
from whitecap.runtime.checks.reference import FEWEST_PAIRS

REAL, SURFACE, SKY = range(3)  # groups of classes. The real ones keep the frame's pixels
COARSE_WIDTH = 160  # cells
FINE_WIDTH = 960  # pixels, at which outlines are found
NEIGHBOURS = 12  # patches with the most similar features, that a patch takes advice from
UNSURE, SURE, CERTAIN = 0.3, 0.6, 0.9  # probabilities. An obstacle is sure all over, and certain somewhere
LEAST_OBSTACLE = 1 / 3000  # of the frame
DECIDED = 0.8  # a probability
MOST_UNDECIDED = 0.3  # of a frame that the head can read
LEAST_SURFACE = 0.05  # of it
LEAST_CONTRAST = 2  # levels, as a standard deviation


class FrameReader:
    def __init__(self, checker: Checker, table: ClassTable, waters: Sequence[str]) -> None:
        self._checker = checker
        self._ignore_id = table.ignore_id
        classes = [next((one for one in table if one.key == key), None) for key in checker.head_classes]
        known = {row: one for row, one in enumerate(classes) if one}
        surfaces = [*table.waters(waters), *table.with_role("ground")]
        self._ids = np.array([one.id if one else table.ignore_id for one in classes], np.uint8)
        self._surfaces = [row for row, one in known.items() if one in surfaces]
        self._skies = [row for row, one in known.items() if "sky" in one.ade20k and one not in surfaces]
        if not self._surfaces or len(known) == len(self._surfaces) + len(self._skies):
            raise WhitecapError(
                "--frames needs a head that knows water or ground, and a class of obstacles. That takes a bundle with "
                f"a checker, and at least {FEWEST_PAIRS} labelled photos that show both."
            )

    def layout_of(self, photo: Photo) -> tuple[Mask, str | None]:
        """A mask of the photo's size, and why the frame cannot be used, if it cannot."""
        picture = Image.fromarray(photo)
        prediction = self._checker.predict(picture)
        assert prediction.features is not None
        classes = _among_similar_patches(prediction.classes, prediction.features)
        surface = max(self._surfaces, key=lambda row: classes[row].sum())
        sky = max(self._skies, key=lambda row: classes[row].sum(), default=surface)
        is_painted = np.isin(np.arange(len(classes)), [surface, *self._skies])
        groups = np.stack([classes[~is_painted].sum(axis=0), classes[surface], classes[self._skies].sum(axis=0)])

        fine = picture.resize(no_wider(Size.of(photo), FINE_WIDTH), Image.Resampling.BILINEAR)
        groups, obstacle = _on_the_photos_edges(groups, np.sqrt(planes_of(np.asarray(fine)) / 255))
        is_below = _below_the_sky(groups, Size(*fine.size)) if self._skies else np.ones(obstacle.shape, bool)
        mask = np.where(is_below, self._ids[surface], self._ids[sky])
        sure = _sure_parts(obstacle)
        is_unsure = (obstacle > UNSURE) | resize_region(groups[SURFACE] > 0.5, Size.of(mask))
        mask[_thick(is_unsure & ~sure & ~is_below) | _holes(sure)] = self._ignore_id
        mask[sure] = resize_mask(self._real_ids(classes, is_painted), Size.of(mask))[sure]

        fault = None
        if np.asarray(fine)[::4, ::4].std(axis=(0, 1)).max() < LEAST_CONTRAST:
            fault = "the frame is blank"
        elif (undecided := np.mean(prediction.classes.max(axis=0) < DECIDED)) > MOST_UNDECIDED:
            fault = f"the head cannot read {undecided:.0%} of the frame"
        elif np.mean((mask == self._ids[surface])[::4, ::4]) < LEAST_SURFACE or groups[SURFACE].mean() < LEAST_SURFACE:
            fault = "the head finds no water or ground in the frame"
        return resize_mask(mask, Size.of(photo)), fault

    def _real_ids(self, classes: Floats, is_painted: Region) -> Mask:
        """Ignore, where the head cannot tell which class it is, or takes it for another kind of water or ground."""
        real = classes * ~is_painted[:, None, None]
        best = real.argmax(axis=0)
        is_clear = (real.max(axis=0) >= DECIDED * real.sum(axis=0)) & ~np.isin(best, [*self._surfaces, *self._skies])
        return np.where(is_clear, self._ids[best], np.uint8(self._ignore_id))


def _among_similar_patches(classes: Floats, features: Floats) -> Floats:
    """Label propagation. A head that has seen only low shores takes some patches of a tall one for sky."""
    rows, columns, width = features.shape
    centred = features.reshape(-1, width) - features.mean(axis=(0, 1))
    directions = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)
    neighbours = np.argpartition(-directions @ directions.T, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    own = spread = resize_maps(classes, Size(columns, rows)).reshape(len(classes), -1)
    for _ in range(3):
        spread = 0.25 * own + 0.75 * spread[:, neighbours].mean(axis=2)
    return (classes + 2 * resize_maps(spread.reshape(-1, rows, columns), size_of(classes))) / 3


def _on_the_photos_edges(groups: Floats, guide: Floats) -> tuple[Floats, Floats]:
    """The groups on a coarse grid, and the real one on the guide's. The second pass starts from the first's result."""
    coarse_guide = resize_maps(guide, no_wider(size_of(guide), COARSE_WIDTH))
    groups = resize_maps(groups, size_of(coarse_guide))
    for _ in range(2):
        fit = fit_to_guide(groups, coarse_guide, side=9, ridge=1e-3)
        sharpened = np.stack([fit.applied(coarse_guide, group) for group in range(len(groups))]).clip(1e-3) ** 2
        groups = sharpened / sharpened.sum(axis=0)
    return groups, fit.applied(guide, REAL)


def _below_the_sky(groups: Floats, size: Size) -> Region:
    """Each column is split once, so the sky's reflection is water. Obstacles count a little with the sky."""
    votes = groups[SKY] + 0.3 * groups[REAL] - groups[SURFACE]
    votes = resize_maps(votes, Size(votes.shape[1], size.height))
    span = votes.shape[1] // 16 | 1
    gains = np.pad(ndimage.uniform_filter1d(votes, span, axis=1).cumsum(axis=0), ((1, 0), (0, 0)))
    splits = ndimage.median_filter(gains.argmax(axis=0), span, mode="nearest")
    in_each_column = np.interp(np.linspace(0, 1, size.width), np.linspace(0, 1, len(splits)), splits)
    return np.asarray(np.arange(size.height)[:, None] >= in_each_column)


def _sure_parts(obstacle: Floats) -> Region:
    sure = np.zeros(obstacle.shape, bool)
    for part in connected_parts(obstacle > SURE):
        if np.count_nonzero(part.own) > LEAST_OBSTACLE * sure.size and obstacle[part.box][part.own].max() > CERTAIN:
            sure[part.box] |= part.own
    return sure


def _thick(region: Region) -> Region:
    """A thin rim is painted over, so that an obstacle's outline has a label on both sides."""
    reach = max(region.shape[1] // 200, 1)
    return dilated(eroded(region, reach), reach + 1) & region


def _holes(region: Region) -> Region:
    others, _ = ndimage.label(np.pad(~region, 1, constant_values=True))
    return np.asarray(others[1:-1, 1:-1] > 1)  # the first part is the one around the picture
