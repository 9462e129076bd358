"""A recipe's diffusion models: checked for fit on their configs, then loaded, with any LoRA merged."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from pydantic import ValidationError
from transformers import CLIPTextModel, CLIPTokenizer

from whitecap.arrays import CELL
from whitecap.bundle.noise_schedule import NoiseSchedule
from whitecap.bundle.palette import PALETTE_FILE, Palette
from whitecap.checkpoints.hub import Checkpoint
from whitecap.errors import WhitecapError
from whitecap.recipes.schema import Models

INPUT_CHANNELS = {"generate": 4, "repaint": 9}  # an inpainter also takes the mask and the masked photo
MUST_MATCH = ("in_channels", "block_out_channels", "layers_per_block", "cross_attention_dim")
UNSUPPORTED = ("addition_embed_type", "class_embed_type", "time_cond_proj_dim", "global_pool_conditions")


@dataclass(frozen=True)
class Diffusion:
    tokenizer: Any
    text_encoder: Any
    unet: Any
    vae: Any
    controlnet: Any  # None for an inpainter
    palette: Palette | None
    noise_schedule: NoiseSchedule


def load_diffusion(method: str, models: Models) -> Diffusion:
    base = Checkpoint.named("--base", models.base)
    control = Checkpoint.named("--controlnet", models.controlnet) if models.controlnet else None
    lora = Checkpoint.named("--lora", models.lora) if models.lora else None
    if (control is not None) != (method == "generate"):
        raise WhitecapError(f"The method '{method}' {'takes no' if control else 'needs a'} --controlnet.")
    _check_fit(method, base, control)
    diffusion = Diffusion(
        noise_schedule=_noise_schedule(base),
        palette=_palette(control) if control else None,
        tokenizer=base.processor(CLIPTokenizer, "tokenizer"),
        controlnet=control.model(ControlNetModel) if control else None,
        text_encoder=base.model(CLIPTextModel, "text_encoder"),
        vae=base.model(AutoencoderKL, "vae"),
        unet=base.model(UNet2DConditionModel, "unet"),
    )
    if lora:
        _merge_lora(diffusion, lora)
    return diffusion


def _check_fit(method: str, base: Checkpoint, control: Checkpoint | None) -> None:
    unet, vae = base.config(UNet2DConditionModel, "unet"), base.config(AutoencoderKL, "vae")
    if unet["in_channels"] != INPUT_CHANNELS[method]:
        raise WhitecapError(
            f"The UNet of {base.location} takes {unet['in_channels']} channels, and the method '{method}' "
            f"needs {INPUT_CHANNELS[method]}. Pass {'a text-to-image' if control else 'an inpainting'} "
            "checkpoint as --base."
        )
    if 2 ** (len(vae["block_out_channels"]) - 1) != CELL or any(map(unet.get, UNSUPPORTED)):
        raise WhitecapError(f"{base.location} is not built like Stable Diffusion 1.5 or 2, as --base must be.")
    if control is None:
        return
    found = control.config(ControlNetModel)
    faults = [f"{key} is {found.get(key)}, not {unet[key]}" for key in MUST_MATCH if found.get(key) != unet[key]]
    faults += [f"it uses {key}" for key in UNSUPPORTED if found.get(key)]
    if len(found.get("conditioning_embedding_out_channels", ())) != len(vae["block_out_channels"]):
        faults.append("it does not reduce a condition image to the latent's size")
    if faults:
        raise WhitecapError(
            f"The ControlNet {control.location} does not fit the base {base.location}: {faults[0]}. "
            "Pass a ControlNet that was trained for this base."
        )


def _noise_schedule(base: Checkpoint) -> NoiseSchedule:
    try:
        return NoiseSchedule.model_validate(base.config(DDIMScheduler, "scheduler"))
    except ValidationError as error:
        fault = error.errors()[0]
        raise WhitecapError(
            f"The scheduler of {base.location} has an unsupported {fault['loc'][0]}: {fault['msg']}."
        ) from None


def _palette(control: Checkpoint) -> Palette | None:
    path = Path(control.location, PALETTE_FILE)
    with control.explained():
        if not path.parent.is_dir():
            try:
                path = Path(hf_hub_download(control.location, PALETTE_FILE, **control.where()))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError:  # the Hub did not answer, which does not mean that there is none
                name = PurePosixPath(control.folder, PALETTE_FILE).as_posix()
                if try_to_load_from_cache(control.location, name, revision=control.revision) is None:
                    raise
                return None  # the cache knows that there is none
        return Palette.model_validate_json(path.read_bytes()) if path.exists() else None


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
