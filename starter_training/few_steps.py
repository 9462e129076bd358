"""A LoRA with which one unguided DDIM step of the marine starter lands where five guided ones did."""

from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model_state_dict
from torch.nn import functional

from starter_training.loop import DEVICE, fit
from starter_training.teacher import PROMPTS, STRIDE, Teacher, teacher_paths

RANK, BATCH, STEPS = 8, 256, 2000
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2", "time_emb_proj"]


def few_step_lora() -> dict[str, Any]:
    given, student = teacher_paths(), Teacher()
    unet, scheduler = student.models.unet, student.scheduler
    torch.manual_seed(0)
    unet.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS))
    timesteps = scheduler.timesteps[::STRIDE].to(DEVICE)
    # With alpha = cos(angle) and sigma = sin(angle), a DDIM step turns the latent towards its velocity.
    angles = scheduler.alphas_cumprod.to(DEVICE)[[*timesteps.tolist(), 0]].sqrt().acos()
    turns = angles.diff()[:, None, None, None]

    def velocity(z: torch.Tensor, step: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return student.velocity(z, timesteps[step], given["ids"][rows], given["masks"][rows // PROMPTS])

    def loss_of(rng: np.random.Generator, _: float) -> torch.Tensor:
        rows = torch.from_numpy(rng.integers(len(given["ids"]), size=BATCH)).to(DEVICE)
        step = torch.arange(BATCH, device=DEVICE) % len(turns)
        before, after, turn = given["paths"][rows, step].float(), given["paths"][rows, step + 1].float(), turns[step]
        return functional.mse_loss(velocity(before, step, rows), (after - turn.cos() * before) / turn.sin())

    def preview() -> torch.Tensor:
        rows, vae = torch.arange(4, device=DEVICE) * (PROMPTS + 1), student.models.vae
        z = given["paths"][rows, 0].float()
        for step, turn in enumerate(turns):
            z = turn.cos() * z + turn.sin() * velocity(z, torch.full_like(rows, step), rows)
        return vae.decode(torch.cat([given["paths"][rows, -1], z]) / vae.config.scaling_factor).sample

    adapter = torch.nn.ParameterList(weight for weight in unet.parameters() if weight.requires_grad)
    fit("few-steps", adapter, loss_of, STEPS, 3e-3, preview)
    return {name: weight.half().cpu().contiguous() for name, weight in get_peft_model_state_dict(unet).items()}
