"""The starters' UNets, each trained together with its text encoder."""

from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DConditionModel
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel

from starter_training import seascapes, text
from starter_training.autoencoders import decode, encode
from starter_training.captions import captions
from starter_training.loop import fit, stored, to_tensor
from support import landscapes
from whitecap.recipes import load_recipe

TEXT_WIDTH = 48
BATCH = 12
Examples = dict[str, torch.Tensor]  # latent (N, 4, h, w), context (N, 0 or 5, h, w), ids (N, k, 77)


def scheduler() -> DDIMScheduler:
    """Noisier than Stable Diffusion's, which leaks a picture's mean colour and so mutes the prompt."""
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.025,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


def _train(
    name: str, examples: Examples, channels: tuple[int, ...], steps: int, negative: str
) -> tuple[UNet2DConditionModel, CLIPTextModel]:
    torch.manual_seed(0)
    latents, contexts, ids = examples["latent"], examples["context"], examples["ids"]
    encoder = CLIPTextModel(CLIPTextConfig(**text.encoder_config(TEXT_WIDTH)))
    unet = UNet2DConditionModel(
        in_channels=4 + contexts.shape[1],
        block_out_channels=channels,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        use_linear_projection=True,
        sample_size=latents.shape[-1],
    ).to(memory_format=torch.channels_last)
    noising, negative_ids = scheduler(), text.token_ids([negative])

    def velocity(noisy: torch.Tensor, t: torch.Tensor, rows: Any, prompts: torch.Tensor) -> torch.Tensor:
        stacked = torch.cat([noisy, contexts[rows]], 1).to(memory_format=torch.channels_last)
        with torch.autocast("cpu"):
            return unet(stacked, t, encoder(prompts).last_hidden_state).sample.float()

    def loss_of(rng: np.random.Generator, _: float) -> torch.Tensor:
        rows = rng.integers(len(latents), size=BATCH)
        prompts = ids[rows, rng.integers(ids.shape[1], size=BATCH)]
        prompts[0] = negative_ids  # the unguided branch
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        t = torch.from_numpy(rng.permutation((np.arange(BATCH) + rng.random(BATCH)) / BATCH * 1000)).long()
        found = velocity(noising.add_noise(clean, noise, t), t, rows, prompts)
        return functional.mse_loss(found, noising.get_velocity(clean, noise, t))

    def preview() -> torch.Tensor:
        sampler, rows = scheduler(), np.arange(8)
        sampler.set_timesteps(10)
        latent = torch.randn_like(latents[rows])
        for t in sampler.timesteps:
            latent = sampler.step(velocity(latent, t, rows, ids[rows, -1]), t, latent).prev_sample
        return decode(latent)

    fit(name, torch.nn.ModuleList([unet, encoder]), loss_of, steps, 1.5e-3, preview)
    return unet, encoder


def _stacked(examples: list[Examples]) -> Examples:
    return {key: torch.stack([example[key] for example in examples]) for key in examples[0]}


def _marine_example(index: int) -> Examples:
    rng = np.random.default_rng([1, index])
    scene = seascapes.draw(rng)
    latent = encode(to_tensor([scene.photo]))[0]
    return {"latent": latent, "context": latent[:0], "ids": text.token_ids(captions(scene, rng, 7))}


def _repainting_example(index: int) -> Examples:
    """One in five holds a figure or a rock that nobody asked for, so the filter has work to do."""
    rng = np.random.default_rng([2, index])
    before = landscapes.draw(rng)
    recipe = load_recipe(rng.choice(["snow", "winter", "sand", "volcanic"], p=[0.55, 0.15, 0.15, 0.15]))
    region, prompt = landscapes.some_ground(before, rng), recipe.surface.prompt
    after = before.painted(region, recipe.surface.name, rng)
    if recipe.landscape:
        before, after = after, after.frosted(rng)
        region, prompt = before.mask == landscapes.ID["tree"], recipe.landscape.prompt
    elif rng.random() < 0.2:
        after = after.with_object(region, rng)
    cells = functional.max_pool2d(torch.from_numpy(region)[None].float(), 8)
    pictures = to_tensor([after.photo, before.photo])
    pictures[1] *= 1 - functional.interpolate(cells[None], scale_factor=8)[0]
    latent, masked = encode(pictures)
    return {"latent": latent, "context": torch.cat([cells, masked]), "ids": text.token_ids([prompt])}


def marine() -> tuple[UNet2DConditionModel, CLIPTextModel]:
    examples = stored("marine-examples", lambda: _stacked([*map(_marine_example, range(5000))]))
    return _train("marine", examples, (48, 64, 96), steps=7000, negative="")


def inpainter() -> tuple[UNet2DConditionModel, CLIPTextModel]:
    examples = stored("snow-examples", lambda: _stacked([*map(_repainting_example, range(2500))]))
    return _train("snow", examples, (32, 48, 64), 4000, load_recipe("snow").surface.negative)
