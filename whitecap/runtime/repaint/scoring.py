"""Which candidate wins, from what the filter saw in each and in the source photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from whitecap.arrays import Mask, Region
from whitecap.recipes.schema import Filter
from whitecap.runtime.checks.segmenters import UNSEEN, Vocabulary
from whitecap.runtime.generate.composite import EIGHT_NEIGHBOURS


@dataclass(frozen=True)
class Verdict:
    fault: str | None
    doubtful: Region  # repainted pixels whose label was not confirmed
    scores: dict[str, float]


class Novelty:
    """Finds obstacles that none of the word maps `before` showed within `reach` pixels."""

    def __init__(self, vocabulary: Vocabulary, before: Sequence[Mask], reach: int, least_pixels: int) -> None:
        self._vocabulary, self._least_pixels = vocabulary, least_pixels

        @cache
        def accounted_for(word: int) -> Region:
            shown = np.any([words == word for words in before], axis=0)
            return ndimage.maximum_filter(shown, 2 * reach + 1)

        self._accounted_for = accounted_for

    def fault(self, seen: Mask, changed: Region) -> str | None:
        new = np.zeros_like(changed)
        for word in self._vocabulary.obstacle_indices:
            if (shown := changed & (seen == word)).any():
                new |= shown & ~self._accounted_for(word)
        if np.count_nonzero(new) < max(self._least_pixels, 1):
            return None
        parts, _ = ndimage.label(new, EIGHT_NEIGHBOURS)
        areas = np.bincount(parts[new])
        if areas.max() < self._least_pixels:
            return None
        word = int(np.bincount(seen[parts == areas.argmax()]).argmax())
        return f"new obstacle: {self._vocabulary.words[word]} ({areas.max()} pixels)"


class Judge:
    """All maps hold word indices. `expected` is the source's label with the region set to `surface`."""

    def __init__(
        self, vocabulary: Vocabulary, settings: Filter, surface: str, expected: Mask, source_seen: Mask, reach: int
    ) -> None:
        self._surface, self._expected, self._settings = surface, expected, settings
        self._surface_index = vocabulary.words.index(surface)
        self._novelty = Novelty(vocabulary, [source_seen, expected], reach, settings.min_obstacle_pixels)

    def __call__(self, seen: Mask, region: Region, changed: Region) -> Verdict:
        """`region` should be the surface. No new obstacle may stand in `changed`."""
        confirmed = region & (seen == self._surface_index)
        coverage = _share(confirmed, region)
        compared = (seen != UNSEEN) & (self._expected != UNSEEN)
        fault = self._novelty.fault(seen, changed)
        if fault is None and coverage < self._settings.min_coverage:
            fault = f"low coverage: {self._surface} on {coverage:.0%} of the region"
        overlap = _share(seen == self._expected, compared)
        return Verdict(fault, region & ~confirmed, {"coverage": round(coverage, 4), "overlap": round(overlap, 4)})


def _share(part: Region, whole: Region) -> float:
    return int(np.count_nonzero(part & whole)) / (int(np.count_nonzero(whole)) or 1)
