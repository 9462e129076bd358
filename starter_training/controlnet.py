"""The marine starter's ControlNet, trained by `whitecap finetune` as a user's would be."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from scipy import ndimage

import whitecap
from starter_training import seascapes
from starter_training.loop import SAVE_EVERY, WORK


def _any_scene(index: int) -> whitecap.Source:
    """Under the same weathers as the base, or the ControlNet would learn to turn every night into day."""
    scene = seascapes.draw(np.random.default_rng([3, index]))
    return whitecap.Source(str(index), scene.mask, scene.photo)


def _clear_scene(index: int) -> whitecap.Source:
    """The more obstacle-rich of two, with its obstacles darkened. So small a model loses faint ones."""
    rng = np.random.default_rng([7, index])
    scene = max((seascapes.draw(rng) for _ in range(2)), key=lambda one: (one.mask == seascapes.OBSTACLE).sum())
    shade = ndimage.uniform_filter(np.where(scene.mask == seascapes.OBSTACLE, rng.uniform(0.5, 0.75), 1), 2)
    return whitecap.Source(str(index), scene.mask, (scene.photo * shade[..., None]).astype(np.uint8))


def _finetune(
    base: Path, start: Path | None, name: str, source: Callable[[int], whitecap.Source], pairs: int, **options: Any
) -> Path:
    def show(stage: str, done: float, total: float) -> None:
        if done % SAVE_EVERY == 0:
            print(f"{name}: {stage} {done} of {total}", flush=True)

    dataset = whitecap.Dataset([*map(source, range(pairs))], whitecap.read_classes("lars"))
    options = {"batch_size": 10, "learning_rate": 1.2e-3, "save_every": SAVE_EVERY, "size": "256x192"} | options
    print(whitecap.finetune("marine", dataset, WORK / name, base=base, controlnet=start, progress=show, **options))
    return WORK / name


def first_stage(base: Path) -> Path:
    torch.manual_seed(0)
    unet = UNet2DConditionModel.from_pretrained(base, subfolder="unet")
    fresh = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 16, 24, 48))
    for layer in (fresh.controlnet_cond_embedding.conv_in, *fresh.controlnet_cond_embedding.blocks):
        torch.nn.init.kaiming_normal_(layer.weight)  # by default the mask fades out over seven layers
    fresh.save_pretrained(WORK / "fresh-controlnet")
    return _finetune(base, WORK / "fresh-controlnet", "controlnet", _any_scene, pairs=3000, steps=4000)


def controlnet(base: Path, reward: bool = True) -> Path:
    """Without the reward, its last stage is the baseline that `benchmarks.conditioners` compares with."""
    first, second = WORK / "controlnet", WORK / "controlnet-clear"
    if not (second / "config.json").exists():
        if not (first / "config.json").exists():
            first_stage(base)
        _finetune(base, first, second.name, _clear_scene, pairs=1600, steps=1500)
    name = "controlnet-reward" if reward else "controlnet-plain"
    return _finetune(base, second, name, _clear_scene, pairs=1600, steps=600, learning_rate=3e-4, reward=reward)


def adapter(base: Path) -> Path:
    return _finetune(base, None, "adapter", _clear_scene, pairs=1600, steps=1500, adapter=True)
