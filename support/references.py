"""The methods written plainly on diffusers and transformers, with none of Whitecap's code.

Tests compare with these, and benchmarks race them.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionAdapterPipeline,
    StableDiffusionControlNetPipeline,
    StableDiffusionInpaintPipeline,
    T2IAdapter,
    UNet2DConditionModel,
)
from PIL import Image
from transformers import CLIPSegForImageSegmentation, CLIPSegProcessor, CLIPTextModel, CLIPTokenizer

NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def _pipeline(kind, base, **parts):
    kinds = {"unet": UNet2DConditionModel, "vae": AutoencoderKL, "text_encoder": CLIPTextModel}
    parts |= {name: model.from_pretrained(base / name, dtype=torch.float32) for name, model in kinds.items()}
    parts["tokenizer"] = CLIPTokenizer.from_pretrained(base / "tokenizer")
    pipeline = kind(**parts, scheduler=DDIMScheduler.from_pretrained(base / "scheduler"), **NO_SAFETY_CHECKER)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def controlnet_pipeline(base, controlnet):
    return _pipeline(
        StableDiffusionControlNetPipeline,
        base,
        controlnet=ControlNetModel.from_pretrained(controlnet, dtype=torch.float32),
    )


def adapter_pipeline(base, adapter):
    return _pipeline(StableDiffusionAdapterPipeline, base, adapter=T2IAdapter.from_pretrained(adapter))


def inpainting_pipeline(models):
    pipeline = _pipeline(StableDiffusionInpaintPipeline, models / "base")
    # The method takes the mean of the VAE's posterior, where the pipeline would sample it.
    scale = pipeline.vae.config.scaling_factor
    pipeline._encode_vae_image = lambda image, generator: pipeline.vae.encode(image).latent_dist.mean * scale
    return pipeline


def draw(seed, step, role, shape):
    return torch.from_numpy(np.random.default_rng([seed, step, role]).standard_normal(shape, np.float32))[None]


@torch.no_grad()
def algorithm_2(pipe, condition, prompt, seed, steps=20, fault=None):
    """All four branches in one batch at every step. Returns the image and each step's `s` and COD."""
    y_p, y_u = pipe.encode_prompt(prompt, pipe.device, 1, True, "")
    condition = condition[:, ::-1] if fault == "flipped mask" else condition
    mask = torch.from_numpy(condition / np.float32(255)).permute(2, 0, 1)[None].repeat(4, 1, 1, 1).to(y_p)
    z = draw(seed, 0, 0, (4, mask.shape[2] // 8, mask.shape[3] // 8)).to(y_p)
    s, sigma_r, trace = 0.1, 0.0 if fault == "no sigma_r" else 0.1, []
    pipe.scheduler.set_timesteps(steps)
    for step, t in enumerate(pipe.scheduler.timesteps):
        gamma = float(np.clip((0.9 - t.item() / 1000) / (0.9 - 0.6), 0, 1))
        scale = 1.0 if fault == "frozen lambda" else 0.6 + 0.4 * gamma
        n, e_p, e_u, n_1, n_2 = (draw(seed, step, role, y_p.shape[1:]).to(y_p) for role in (1, 2, 3, 4, 5))
        a, kept = s * (1 - gamma) ** 0.5, gamma**0.5
        y = torch.cat(
            [
                kept * y_p + a * n_1,
                kept * y_p + a * n_2,
                kept * y_u + a * n + sigma_r * e_u,
                kept * y_p - a * n + sigma_r * e_p,
            ]
        )
        latents = z.repeat(4, 1, 1, 1)
        if isinstance(pipe, StableDiffusionAdapterPipeline):
            features = [scale * feature for feature in pipe.adapter(mask)]
            eps = pipe.unet(latents, t, y, down_intrablock_additional_residuals=features)
        else:
            down, middle = pipe.controlnet(latents, t, y, mask, scale, return_dict=False)
            eps = pipe.unet(latents, t, y, down_block_additional_residuals=down, mid_block_additional_residual=middle)
        first, second, negative, positive = eps.sample.chunk(4)
        cod = torch.linalg.norm(first - second).item()
        trace.append((s, cod))
        z = pipe.scheduler.step(negative + 7.5 * (positive - negative), t, z).prev_sample
        if fault != "dead controller":
            s = float(np.clip(s + 0.01 * (0.1 - cod), 0.05, 0.5))
    image = pipe.image_processor.postprocess(pipe.vae.decode(z / pipe.vae.config.scaling_factor).sample)[0]
    return np.asarray(image), trace


@contextmanager
def pooled_keys(pipe, height, width):
    """Self-attention over (height, width) tokens takes its keys and values from a nearest-neighbour halving."""

    def pooling(layer, arguments, options):
        if (tokens := arguments[0]).shape[1] == height * width:
            halved = torch.nn.functional.interpolate(tokens.mT.unflatten(2, (height, width)), scale_factor=0.5)
            options = options | {"encoder_hidden_states": halved.flatten(2).mT}
        return arguments, options

    with ExitStack() as hooks:
        for name, layer in (*pipe.unet.named_modules(), *pipe.controlnet.named_modules()):
            if name.endswith("attn1"):
                hooks.enter_context(layer.register_forward_pre_hook(pooling, with_kwargs=True))
        yield


def inpaint(pipe, photo, region, noise, prompt, negative, steps=20, strength=1.0):
    """Pixels in -1..1, one image for each row of `noise`, with the mask grown to whole latent cells."""
    height, width = region.shape
    cells = region.reshape(height // 8, 8, width // 8, 8).any(axis=(1, 3))
    # `latents=` would not be added to the photo's own latent.
    with mock.patch(f"{type(pipe).__module__}.randn_tensor", return_value=noise):
        images = pipe(
            prompt,
            Image.fromarray(photo),
            Image.fromarray(cells.repeat(8, 0).repeat(8, 1)),
            negative_prompt=negative,
            height=height,
            width=width,
            strength=strength,
            num_inference_steps=steps,
            num_images_per_prompt=len(noise),
            output_type="pt",
        ).images
    return 2 * images.numpy() - 1


def controlnet_plus_plus_loss(unet, controlnet, vae, scheduler, segmenter, batch, t, noise, scale):
    """The diffusion loss, plus the consistency of the one-step estimates up to timestep 200. All are decoded."""
    noisy = scheduler.add_noise(batch.latent, noise, t)
    down, middle = controlnet(noisy, t, batch.text, batch.condition, return_dict=False)
    found = unet(
        noisy, t, batch.text, down_block_additional_residuals=down, mid_block_additional_residual=middle
    ).sample
    is_epsilon = scheduler.config.prediction_type == "epsilon"
    plain = torch.nn.functional.mse_loss(found, noise if is_epsilon else scheduler.get_velocity(batch.latent, noise, t))
    clean = torch.cat([scheduler.step(found[[i]], t[i], noisy[[i]]).pred_original_sample for i in range(len(t))])
    logits = segmenter((vae.decode(clean / vae.config.scaling_factor).sample / 2 + 0.5).clamp(0, 1))
    each = [torch.nn.functional.cross_entropy(logits[[i]], batch.label[[i]], ignore_index=255) for i in range(len(t))]
    return plain + scale * torch.stack(each)[t <= 200].mean()


def load_clipseg(folder):
    return CLIPSegForImageSegmentation.from_pretrained(folder).eval(), CLIPSegProcessor.from_pretrained(folder)


@torch.no_grad()
def clipseg_scores(model, processor, tile, phrases):
    inputs = processor(text=list(phrases), images=[tile] * len(phrases), padding=True, return_tensors="pt")
    return model(**inputs).logits.sigmoid().numpy()
