"""The trainings of `evaluate --segmenter`. Each has a checkpoint that is named after all that decides it."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from whitecap.arrays import Size
from whitecap.checkpoints.hub import quieten_libraries
from whitecap.evaluation.classical import random_crop
from whitecap.evaluation.pairs import Item, Pair
from whitecap.evaluation.scoring import Segmenter
from whitecap.evaluation.training_sets import TrainingSet
from whitecap.files import make_folder, write_whole
from whitecap.progress import Progress, silent
from whitecap.training.deeplab import deeplab_on
from whitecap.training.loop import Checkpoints
from whitecap.training.mask2former import mask2former_on
from whitecap.training.networks import onnx_of
from whitecap.training.sam_adapter import sam_adapter_on
from whitecap.training.segmenter import TrainedSegmenter, train_segmenter

VERSION = 1  # of the training; part of a checkpoint's name
BATCH = 8
SAVE_EVERY = 100  # steps
MEMORY = 2 << 30  # bytes, for pairs that have been read
# Each segmenter's title, and what gives its constructor and its pretrained weights from a backbone's name.
SEGMENTERS = {
    "deeplabv3plus": ("DeepLabV3+", deeplab_on),
    "mask2former": ("Mask2Former", mask2former_on),
    "sam-adapter": ("SAM-Adapter", sam_adapter_on),
}


class SegmenterTrainer:
    def __init__(self, kind: str, names: Sequence[str], size: Size, steps: int, backbone: str, folder: Path) -> None:
        """`size` is the test frames' usual one."""
        quieten_libraries()
        title, load = SEGMENTERS[kind]
        new_network, pretrained = load(backbone)
        self._new_network = partial(new_network, len(names))
        self._names = names
        self._size = size
        self._steps = steps
        self._folder = folder
        self._read = lru_cache(MEMORY // (5 * size.width**2))(partial(Item.read, names=names, most_width=size.width))
        self._digest = cache(lambda item: item.source.digest())
        weights = hashlib.sha256()
        for tensor in pretrained.values():
            weights.update(tensor.numpy().tobytes())
        self._settings = [VERSION, list(names), size.width, steps, weights.hexdigest()]
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
        self.description = f"{title} on {backbone}, for {steps} steps of {BATCH} crops, on {device}"
        self.caveat = ""

    def train(self, data: TrainingSet, seed: int, progress: Progress) -> Segmenter:
        return self._trained(data, seed, progress).probabilities

    def save(self, data: TrainingSet, seed: int, arm: str) -> Path | None:
        words = "-".join(re.findall(r"\w+", arm)[-3:])[-60:]
        path = self._folder / f"{words}-{self._key(data, seed)[:8]}.onnx"
        if not path.exists():
            write_whole(path, onnx_of(self._trained(data, seed, silent).mean.module, self._size, self._names))
        return path

    def _trained(self, data: TrainingSet, seed: int, progress: Progress) -> TrainedSegmenter:
        def draw(rng: np.random.Generator) -> list[Pair]:
            pools = [data.real, data.added or data.real] * (BATCH // 2)
            return [random_crop(self._read(pool[rng.integers(len(pool))]), self._size.width, rng) for pool in pools]

        make_folder(self._folder / "trainings")
        checkpoints = Checkpoints(self._folder / "trainings" / f"{self._key(data, seed)}.pt", SAVE_EVERY, {})
        return train_segmenter(draw, self._new_network, self._steps, seed, checkpoints, progress)

    def _key(self, data: TrainingSet, seed: int) -> str:
        tables = {str(item.dataset.ready_classes()) for items in data for item in items}
        pairs = [[(self._digest(item), item.ignored_boxes) for item in items] for items in data]
        return hashlib.sha256(json.dumps([self._settings, seed, sorted(tables), pairs]).encode()).hexdigest()[:24]
