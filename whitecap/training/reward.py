"""ControlNet++'s reward: a frozen segmenter must find the mask again in the picture that one step predicts."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from whitecap.arrays import Size
from whitecap.datasets.classes import NO_INDEX
from whitecap.evaluation.classical import augmented
from whitecap.evaluation.pairs import Pair
from whitecap.progress import Progress
from whitecap.training.deeplab import DeepLab
from whitecap.training.loop import Checkpoints
from whitecap.training.segmenter import train_segmenter
from whitecap.training.training_set import TrainingSet

LATEST = 0.2  # of the timesteps. From more noise, one step's picture is too blurred to judge
SCALE = 0.5
SEGMENTER_FILE = "reward-segmenter.pt"
SEGMENTER_STEPS = 400
SAVE_EVERY = 100  # steps
BATCH = 8
CROP = Size(256, 192)  # at most
ZOOM = 0.2  # up or down
PAIRS_IN_MEMORY = 1000


class Reward:
    def __init__(self, vae: Any, segmenter: torch.nn.Module, device: torch.device) -> None:
        self._vae = vae.to(device)
        self._segmenter = segmenter.requires_grad_(False).to(device)
        if device.type == "cuda":
            vae.enable_gradient_checkpointing()

    def __call__(self, latents: Tensor, labels: Tensor) -> Tensor:
        """The sum, over the pictures, of each one's mean cross-entropy on its labelled pixels. It is scaled."""
        if len(latents) == 0:
            return latents.sum()
        pixels = self._vae.decode(latents / self._vae.config.scaling_factor).sample
        logits = self._segmenter((pixels / 2 + 0.5).clamp(0, 1)).float()
        entropy = functional.cross_entropy(logits, labels, ignore_index=NO_INDEX, reduction="none")
        labelled = (labels != NO_INDEX).sum((1, 2)).clamp(min=1)
        return SCALE * (entropy.sum((1, 2)) / labelled).sum()


def reward_segmenter(
    data: TrainingSet, backbone: dict[str, Tensor], out: Path, identity: dict[str, Any], progress: Progress
) -> torch.nn.Module:
    """Trained on the pairs that the conditioner is, at their size. It shares nothing with the label check."""
    size = Size(*map(min, CROP, data.size))
    read = lru_cache(PAIRS_IN_MEMORY)(data.photo_and_label)

    def crop(rng: np.random.Generator) -> Pair:
        pair = Pair(*map(Image.fromarray, read(int(rng.integers(data.first_held_out)))))
        centre = np.array(data.size) / 2 + np.subtract(data.size, size) / 2 * rng.uniform(-1, 1, 2)
        return augmented(pair, centre, float(np.exp(rng.uniform(-ZOOM, ZOOM))), size, rng)

    def report(stage: str, done: float, total: float) -> None:
        progress("Training the reward's segmenter", done, total)

    network = partial(DeepLab, len(data.class_names), backbone)
    checkpoints = Checkpoints(out / SEGMENTER_FILE, SAVE_EVERY, identity)
    trained = train_segmenter(
        lambda rng: [crop(rng) for _ in range(BATCH)], network, SEGMENTER_STEPS, 0, checkpoints, report
    )
    return trained.mean.module
