"""The VAE that both starters share."""

from functools import cache

import numpy as np
import torch
from diffusers import AutoencoderKL
from numpy.typing import NDArray
from torch.nn import functional

from starter_training import seascapes
from starter_training.loop import fit, to_tensor
from support import landscapes


@cache
def _pictures() -> tuple[list[NDArray[np.uint8]], list[NDArray[np.uint8]]]:
    rng = np.random.default_rng(0)
    marine = [seascapes.draw(rng).photo for _ in range(2000)]
    return marine, [landscapes.draw_any_season(rng).photo for _ in range(600)]


def _crops(rng: np.random.Generator, progress: float) -> torch.Tensor:
    """Tall strips, whose GroupNorm statistics are near a whole picture's, and at last whole ones."""
    marine, rendered = _pictures()
    pictures = marine if rng.random() < 0.75 else rendered
    count, width = (6, 32) if progress < 0.85 else (2, pictures[0].shape[1])
    lefts = rng.integers(0, pictures[0].shape[1] - width + 1, count)
    return to_tensor([pictures[rng.integers(len(pictures))][:, x : x + width] for x in lefts])


def picture_error(found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Pixels and edges, and the amount of texture, which pixel errors alone would blur away."""
    loss = (found - wanted).abs().mean()
    for axis in (2, 3):
        edges = found.diff(dim=axis), wanted.diff(dim=axis)
        energy = [functional.avg_pool2d(edge.abs(), 8) for edge in edges]
        loss = loss + (edges[0] - edges[1]).abs().mean() + (energy[0] - energy[1]).abs().mean()
    return loss


@cache
def vae() -> AutoencoderKL:
    torch.manual_seed(0)
    model = AutoencoderKL(
        block_out_channels=(16, 16, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=2,
        mid_block_add_attention=False,
        sample_size=256,
    ).to(memory_format=torch.channels_last)

    def loss_of(rng: np.random.Generator, progress: float) -> torch.Tensor:
        pictures = _crops(rng, progress)
        latent = model.encode(pictures).latent_dist.mean
        # A fixed noise level keeps the decoder tolerant of what a small denoiser gets wrong.
        decoded = model.decode(latent + 0.05 * torch.randn_like(latent)).sample
        return picture_error(decoded, pictures) + 2e-3 * latent.square().mean()

    def preview() -> torch.Tensor:
        pictures = to_tensor(_pictures()[0][:4])
        return torch.cat([pictures, model(pictures).sample])

    fit("vae", model, loss_of, steps=8000, rate=1.5e-3, preview=preview)
    model.requires_grad_(False)
    spread = model.encode(to_tensor(_pictures()[0][:48])).latent_dist.mean.square().mean().sqrt()
    model.register_to_config(scaling_factor=round(1 / spread.item(), 3))
    return model


def encode(pictures: torch.Tensor) -> torch.Tensor:
    return vae().encode(pictures).latent_dist.mean * vae().config.scaling_factor


def decode(latents: torch.Tensor) -> torch.Tensor:
    return vae().decode(latents / vae().config.scaling_factor).sample
