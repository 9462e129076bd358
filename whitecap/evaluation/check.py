"""`check`: scores any labelled dataset as a run scores its samples."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whitecap.bundle.engines import build_missing, open_networks
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sample import Status
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.progress import Progress, track
from whitecap.recipes.schema import GenerateRecipe
from whitecap.runtime.checks.checker import Checker, require_a_judge


@dataclass(frozen=True)
class Score:
    source: str
    status: Status
    agreement: float | None  # mean IoU of the judge's reading with the label
    ignored: float | None  # the share of pixels that a run would set to ignore
    reason: str | None


class Check(Iterator[Score]):
    def __init__(self, bundle: Bundle, dataset: Dataset, reference: Dataset, engine: str, progress: Progress) -> None:
        recipe, self._dataset = bundle.manifest.recipe, dataset
        words = recipe.check.obstacles if isinstance(recipe, GenerateRecipe) else recipe.filter.obstacles
        self._checker = Checker(bundle, dataset.ready_classes(), reference, recipe.check, words)
        self.judges = self._checker.judges()
        require_a_judge(self.judges)
        self.networks = open_networks(bundle, engine)
        build_missing(bundle, self.networks, bundle.default_sizes, 1, progress)
        self._checker.start(self.networks, progress)
        self._scores = map(self._score, track(dataset.sources, "Checking", progress))

    def __next__(self) -> Score:
        return next(self._scores)

    def _score(self, source: Source) -> Score:
        try:
            mask, photo = self._dataset.read_mask(source), self._dataset.read_photo(source)
            if photo is None:
                raise WhitecapError(f"{source.name} has no photo.")
            checked = self._checker(photo, mask, np.ones(mask.shape, bool))
        except WhitecapError as error:
            return Score(source.name, "failed", None, None, str(error))
        scores = checked.scores()
        status: Status = "rejected" if checked.fault else "kept"
        return Score(source.name, status, scores.get("agreement"), scores["ignored"], checked.fault)
