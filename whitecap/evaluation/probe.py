"""The probe: a light head on frozen DINOv2 features. It stands in for a segmenter where there is no torch."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from whitecap.arrays import Floats
from whitecap.bundle.graphs import WHOLE
from whitecap.engines.networks import Networks
from whitecap.evaluation.classical import augmented
from whitecap.evaluation.pairs import Item, Pair
from whitecap.evaluation.scoring import Segmenter
from whitecap.evaluation.training_sets import TrainingSet
from whitecap.progress import Progress
from whitecap.runtime.checks.features import view, whole_features
from whitecap.runtime.checks.head import Patches, fit_head
from whitecap.runtime.diffusion.noise import sample_seed
from whitecap.threads import one_blas_thread


class ProbeTrainer:
    """Features are slow to compute, so a picture is augmented once, and not at each step.

    Every training has the real pairs, and as many augmented pictures: samples, or else the real pairs again.
    """

    def __init__(self, networks: Networks, names: Sequence[str]) -> None:
        self._networks = networks
        self._names = names
        self._patches = cache(self._read)
        self._test_features: dict[int, Floats] = {}  # by the photo's id; the experiment keeps its photos
        self.description = (
            f"a light head on frozen features, with the {networks.engine.name} engine on {networks.engine.device}"
        )
        self.caveat = (
            "This is a proxy. The check shares its features, which favours checked sets. "
            "--segmenter deeplabv3plus trains a real segmenter."
        )

    def train(self, data: TrainingSet, seed: int, progress: Progress) -> Segmenter:
        pool = data.added or data.real
        order = np.random.default_rng(seed).permutation(len(pool))
        wanted = [(item, 0) for item in data.real]
        wanted += [(pool[order[row % len(pool)]], 1 + row // len(pool)) for row in range(len(data.real))]
        views: list[Patches] = []
        for item, draw in wanted:
            progress("Training", len(views), len(wanted))
            views.append(self._patches(item, draw))
        with one_blas_thread():
            head = fit_head(views, seed)

        def segment(photo: Image.Image) -> Floats:
            if id(photo) not in self._test_features:
                self._test_features[id(photo)] = whole_features(self._networks, photo).astype(np.float16)
            return head(self._test_features[id(photo)])

        return segment

    def save(self, data: TrainingSet, seed: int, arm: str) -> Path | None:
        """A head is of no use without its features."""
        return None

    def _read(self, item: Item, draw: int) -> Patches:
        """Draw 0 is the pair as it is."""
        photo, label = item.read(self._names, 2 * WHOLE.width)
        pair = Pair(view(photo, None, WHOLE), label.resize(WHOLE, Image.Resampling.NEAREST))
        if draw:
            rng = np.random.default_rng(sample_seed(0, item.name, draw))
            pair = augmented(pair, np.array(WHOLE) * rng.uniform(0.45, 0.55, 2), rng.uniform(1, 1.3), WHOLE, rng)
        return Patches.of(whole_features(self._networks, pair.photo), np.asarray(pair.label), len(self._names))
