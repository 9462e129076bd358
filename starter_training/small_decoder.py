"""A decoder in TAESD's form that imitates the starters' VAE. Its encoder is as small as can be, and unused."""

import numpy as np
import torch
from diffusers import AutoencoderTiny

from starter_training.autoencoders import picture_error
from starter_training.loop import DEVICE, fit, to_tensor
from starter_training.teacher import Teacher, teacher_paths
from support import landscapes

BATCH, STEPS = 24, 10000


def small_decoder() -> AutoencoderTiny:
    """It learns on latents that the sampler made, as those are rougher than a photo's."""
    vae, rng = Teacher().models.vae.to(memory_format=torch.channels_last), np.random.default_rng(9)
    scale, photos = vae.config.scaling_factor, to_tensor([landscapes.draw_any_season(rng).photo for _ in range(600)])
    rendered = torch.cat([vae.encode(batch.to(DEVICE)).latent_dist.mean * scale for batch in photos.split(BATCH)])
    marine = teacher_paths()["paths"][:, -1].float()
    torch.manual_seed(0)
    model = AutoencoderTiny(
        encoder_block_out_channels=(4,) * 4,
        decoder_block_out_channels=(32,) * 4,
        num_encoder_blocks=(1,) * 4,
        num_decoder_blocks=(4, 3, 2, 1),
    ).to(DEVICE, memory_format=torch.channels_last)

    def loss_of(rng: np.random.Generator, _: float) -> torch.Tensor:
        latents = rendered if rng.random() < 0.25 else marine
        latent = latents[rng.integers(len(latents), size=BATCH)]
        latent = latent + rng.uniform(0, 0.1) * torch.randn_like(latent)
        with torch.autocast(DEVICE, torch.bfloat16):
            found = model.decoder(latent)
        return picture_error(found.float(), vae.decode(latent / scale).sample)

    def preview() -> torch.Tensor:
        return torch.cat([vae.decode(marine[:36:9] / scale).sample, model.decoder(marine[:36:9])])

    fit("small-decoder", model.decoder, loss_of, STEPS, 1.5e-3, preview)
    return model
