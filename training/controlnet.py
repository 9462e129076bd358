"""The marine starter's ControlNet, trained by `whitecap finetune` as a user's would be."""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import ControlNetModel, UNet2DConditionModel

import whitecap
from training import seascapes
from training.loop import WORK

PAIRS = 3000
STEPS = 4000


def _source(index: int) -> whitecap.Source:
    scene = seascapes.draw(np.random.default_rng([3, index]))
    return whitecap.Source(str(index), scene.mask, scene.photo)


def controlnet(base: Path) -> Path:
    """Under the same weathers as the base, or it would learn to turn every night into day."""
    torch.manual_seed(0)
    unet = UNet2DConditionModel.from_pretrained(base, subfolder="unet")
    fresh = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 16, 24, 48))
    for layer in (fresh.controlnet_cond_embedding.conv_in, *fresh.controlnet_cond_embedding.blocks):
        torch.nn.init.kaiming_normal_(layer.weight)  # by default the mask fades out over seven layers
    fresh.save_pretrained(WORK / "fresh-controlnet")

    def show(stage: str, done: float, total: float) -> None:
        if done % 250 == 0:
            print(f"controlnet: {stage} {done} of {total}", file=sys.stderr)

    dataset = whitecap.Dataset([*map(_source, range(PAIRS))], whitecap.read_classes("lars"))
    models = {"base": base, "controlnet": WORK / "fresh-controlnet"}
    training = {"steps": STEPS, "batch_size": 10, "learning_rate": 1.2e-3, "save_every": 250}
    out = WORK / "controlnet"
    print(whitecap.finetune("marine", dataset, out, size="256x192", progress=show, **models, **training))
    return out
