"""The judges of repainted candidates: the filter for each, then the fitted head for the one that leads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whitecap.arrays import Mask, Photo, Region
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.progress import Progress
from whitecap.recipes.schema import RepaintRecipe
from whitecap.runtime.checks.checker import Checker
from whitecap.runtime.checks.segmenters import Filter
from whitecap.runtime.repaint.scoring import Judge, Verdict

FILTER_PATCHES = 22  # across one of CLIPSeg's tiles; it cannot place an edge more finely than one


@dataclass(frozen=True)
class Trial:
    """For the candidates of one photo."""

    filtered: Callable[[Photo, Region], Verdict]  # a picture, and the pixels that were repainted
    checked: Callable[[Photo, Verdict], Verdict]


class Jury:
    def __init__(
        self,
        bundle: Bundle,
        recipe: RepaintRecipe,
        dataset: Dataset,
        table: ClassTable,
        surface: LabelClass,
        sits: bool,
    ) -> None:
        self._settings, self._table, self._surface = recipe.filter, table, surface
        self._filter = Filter(bundle, table, recipe.filter.obstacles) if sits and bundle.manifest.filter else None
        if self._filter and surface.phrase not in (words := self._filter.vocabulary.words):
            raise WhitecapError(f"The filter cannot confirm '{surface.name}': its classes are {', '.join(words)}.")

        # The head has a say only if the dataset has enough of the real surface. It has seen no wintry trees.
        checker = (
            Checker(bundle, table, dataset, recipe.check, None)
            if sits and dataset.classes.named(surface.name)
            else None
        )
        self._checker = checker if checker and surface.key in checker.head_classes else None
        judge = "head" if self._checker else "filter" if self._filter else "none"
        self.judges = {surface.name: judge} if sits else {}

    def start(self, networks: Networks, progress: Progress) -> None:
        if self._filter:
            networks.load(self._filter.start(networks))
        if self._checker:
            self._checker.start(networks, progress)

    def trial(self, mask: Mask, photo: Photo, region: Region, vegetation: Region, scale: float) -> Trial:
        expected = np.where(region, np.uint8(self._surface.id), mask)
        watched = region | vegetation  # the same tiles for the source and every candidate
        if filter := self._filter:
            words, reach = filter.vocabulary.translate(expected, self._table), filter.segmenter.tile.width / scale
            source_seen = filter.see(photo, watched, scale)
            surface = self._surface.phrase
            judge = Judge(filter.vocabulary, self._settings, surface, words, source_seen, round(reach / FILTER_PATCHES))

        def filtered(image: Photo, changed: Region) -> Verdict:
            if filter is None:
                return Verdict(None, np.zeros_like(region), {})
            return judge(filter.see(image, watched, scale), region, changed)

        def checked(image: Photo, verdict: Verdict) -> Verdict:
            if self._checker is None or verdict.fault:
                return verdict
            found = self._checker(image, expected, region)
            return Verdict(found.fault, verdict.doubtful | found.doubtful, verdict.scores | found.scores())

        return Trial(filtered, checked)
