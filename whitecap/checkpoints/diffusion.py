"""A recipe's diffusion models: checked for fit on their configs, then loaded, with any LoRA merged."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from pydantic import ValidationError
from transformers import CLIPTextModel, CLIPTokenizer

from whitecap.arrays import CELL
from whitecap.bundle.noise_schedule import NoiseSchedule
from whitecap.bundle.palette import Palette
from whitecap.checkpoints.conditioners import UNSUPPORTED, Config, fitting_kind, palette_of
from whitecap.checkpoints.hub import Checkpoint
from whitecap.errors import WhitecapError
from whitecap.recipes.schema import Models

INPUT_CHANNELS = {"generate": 4, "repaint": 9}  # an inpainter also takes the mask and the masked photo


@dataclass(frozen=True)
class Diffusion:
    tokenizer: Any
    text_encoder: Any
    unet: Any
    vae: Any
    conditioner: Any  # a ControlNet or a T2I-Adapter. None for an inpainter
    palette: Palette | None
    noise_schedule: NoiseSchedule


def load_diffusion(method: str, models: Models, may_lack_conditioner: bool = False) -> Diffusion:
    base = Checkpoint.named("--base", models.base)
    control = Checkpoint.named("--controlnet", models.controlnet) if models.controlnet else None
    lora = Checkpoint.named("--lora", models.lora) if models.lora else None
    if (control is not None) != (method == "generate") and not may_lack_conditioner:
        raise WhitecapError(f"The method '{method}' {'takes no' if control else 'needs a'} --controlnet.")
    unet, vae = base.config(UNet2DConditionModel, "unet"), base.config(AutoencoderKL, "vae")
    _check_base(method, base, unet, vae)
    kind = fitting_kind(control, base, unet, vae) if control else None
    diffusion = Diffusion(
        noise_schedule=_noise_schedule(base),
        palette=palette_of(control) if control else None,
        tokenizer=base.processor(CLIPTokenizer, "tokenizer"),
        conditioner=control.model(kind) if control else None,
        text_encoder=base.model(CLIPTextModel, "text_encoder"),
        vae=base.model(AutoencoderKL, "vae"),
        unet=base.model(UNet2DConditionModel, "unet"),
    )
    if lora:
        _merge_lora(diffusion, lora)
    return diffusion


def _check_base(method: str, base: Checkpoint, unet: Config, vae: Config) -> None:
    if unet["in_channels"] != INPUT_CHANNELS[method]:
        raise WhitecapError(
            f"The UNet of {base.location} takes {unet['in_channels']} channels, and the method '{method}' "
            f"needs {INPUT_CHANNELS[method]}. Pass {'a text-to-image' if method == 'generate' else 'an inpainting'} "
            "checkpoint as --base."
        )
    if 2 ** (len(vae["block_out_channels"]) - 1) != CELL or any(map(unet.get, UNSUPPORTED)):
        raise WhitecapError(f"{base.location} is not built like Stable Diffusion 1.5 or 2, as --base must be.")


def _noise_schedule(base: Checkpoint) -> NoiseSchedule:
    try:
        return NoiseSchedule.model_validate(base.config(DDIMScheduler, "scheduler"))
    except ValidationError as error:
        fault = error.errors()[0]
        raise WhitecapError(
            f"The scheduler of {base.location} has an unsupported {fault['loc'][0]}: {fault['msg']}."
        ) from None


def _merge_lora(diffusion: Diffusion, lora: Checkpoint) -> None:
    def fingerprint() -> list[float]:
        weights = [*diffusion.unet.parameters(), *diffusion.text_encoder.parameters()]
        return sorted(weight.sum(dtype=torch.float64).item() for weight in weights)

    kind: Any = StableDiffusionPipeline
    parts = diffusion.vae, diffusion.text_encoder, diffusion.tokenizer, diffusion.unet
    pipeline, before = kind(*parts, None, None, None, requires_safety_checker=False), fingerprint()
    with lora.explained():
        pipeline.load_lora_weights(lora.location, **lora.where())
        pipeline.fuse_lora(safe_fusing=True)
        pipeline.unload_lora_weights()
    if fingerprint() == before:
        raise WhitecapError(f"The LoRA {lora.location} changes no weight of this base. It is for another model.")
    pipeline.unet.requires_grad_(False)
    pipeline.text_encoder.requires_grad_(False)
