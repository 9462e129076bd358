"""`finetune`: trains a ControlNet on a user's pairs, with the plain class list as the prompt."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import DDIMScheduler
from PIL import Image
from transformers.optimization import Adafactor

from whitecap.bundle.palette import PALETTE_FILE
from whitecap.checkpoints.diffusion import Diffusion, load_diffusion
from whitecap.checkpoints.hub import quieten_libraries
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.stats import SourceStats
from whitecap.errors import WhitecapError
from whitecap.files import partial_path, write_whole
from whitecap.progress import Progress
from whitecap.recipes.schema import GenerateRecipe, Models, Sampler
from whitecap.runtime.diffusion.vae import to_photo
from whitecap.training.loop import Checkpoints, RateSchedule, train
from whitecap.training.training_set import Batch, TrainingSet, usable_pairs

STATE_FILE = "training-state.pt"
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 32
PROMPT_DROPOUT = 0.2  # guidance needs the ControlNet to know the empty prompt too
WARM_UP, COOL_DOWN = 0.02, 0.3  # shares of the steps, over which the rate rises and falls
SAMPLE_PICTURES = 4


@dataclass(frozen=True)
class Training:
    steps: int
    batch_size: int
    learning_rate: float
    save_every: int
    low_memory: bool
    seed: int

    def __post_init__(self) -> None:
        if min(self.steps, self.batch_size, self.save_every, self.learning_rate, self.seed + 1) <= 0:
            raise WhitecapError(
                "Steps, batch size, learning rate and --save-every must be above 0, and the seed not below."
            )


def finetune_controlnet(
    recipe: GenerateRecipe, models: Models, dataset: Dataset, out: Path, training: Training, progress: Progress
) -> dict[int, float]:
    quieten_libraries()
    pairs = usable_pairs(dataset)
    checkpoints = Checkpoints(
        out / STATE_FILE, training.save_every, _identity(recipe, models, dataset, pairs, training)
    )
    if not checkpoints.stored():
        _require_empty(out)
    accelerator = Accelerator(mixed_precision=_mixed_precision())
    diffusion = load_diffusion(recipe.method, models)
    data = TrainingSet(pairs, dataset, recipe, diffusion, accelerator.device, progress)
    objective = DiffusionLoss(diffusion, data, training, accelerator)

    def validate(step: int) -> float:
        loss = objective.held_out_loss()
        if step > 0 and accelerator.is_main_process and np.isfinite(loss):
            (out / "samples").mkdir(parents=True, exist_ok=True)
            objective.sample_sheet(recipe.sampler).save(out / "samples" / f"step-{step:06d}.png")
        return loss

    controlnet = objective.controlnet
    if training.low_memory:  # Adafactor keeps no copy of the weights
        optimiser = Adafactor(
            controlnet.parameters(), training.learning_rate, scale_parameter=False, relative_step=False
        )
    else:
        optimiser = torch.optim.AdamW(controlnet.parameters(), training.learning_rate, fused=True)
    schedule = RateSchedule(training.steps, training.learning_rate, WARM_UP, COOL_DOWN)
    history = train(controlnet, optimiser, objective.losses, validate, schedule, checkpoints, accelerator, progress)
    if accelerator.is_main_process:
        # The palette first: weights without one would be taken to know ADE20K's colours.
        write_whole(out / PALETTE_FILE, data.palette.model_dump_json(indent=1).encode())
        controlnet.save_pretrained(out)
    accelerator.end_training()
    return history


class DiffusionLoss:
    """ControlNet's plain objective, through the frozen UNet."""

    def __init__(self, models: Diffusion, data: TrainingSet, training: Training, accelerator: Any) -> None:
        self._models = models
        self._data = data
        self._training = training
        self._accelerator = accelerator
        self._noising: Any = DDIMScheduler(**models.noise_schedule.model_dump(exclude_none=True), clip_sample=False)
        # The last pairs, as a block: neighbouring frames show one scene, so a random choice would leak.
        held_out = min(max(round(HELD_OUT_SHARE * len(data.pairs)), 1), MOST_HELD_OUT)
        self._first_held_out = len(data.pairs) - held_out

        self.controlnet: Any = models.controlnet
        self.controlnet.requires_grad_(True).train().to(accelerator.device, memory_format=torch.channels_last)
        half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(accelerator.mixed_precision, torch.float32)
        models.unet.to(accelerator.device, half, memory_format=torch.channels_last)
        if accelerator.device.type == "cuda":
            self.controlnet.enable_gradient_checkpointing()
            models.unet.enable_gradient_checkpointing()

    def losses(self, controlnet: Any, step: int) -> Iterator[torch.Tensor]:
        size = self._training.batch_size
        rng = np.random.default_rng([self._training.seed, step, self._accelerator.process_index])
        rows = rng.integers(self._first_held_out, size=size)
        levels = (np.arange(size) + rng.random(size)) / size  # spread over the noise range, for a steadier loss
        for part in np.array_split(np.arange(size), size if self._training.low_memory else 1):
            batch = self._data.batch(rows[part].tolist(), (rng.random(len(part)) < PROMPT_DROPOUT).tolist())
            yield self._loss(controlnet, batch, levels[part], rng) * len(part) / size

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """With the same noise every time."""
        rng, levels = np.random.default_rng(0), np.array([0.125, 0.375, 0.625, 0.875])
        rows = range(self._first_held_out, len(self._data.pairs))
        batches = (self._data.batch([row] * len(levels), [False] * len(levels)) for row in rows)
        return float(np.mean([self._loss(self.controlnet, batch, levels, rng).item() for batch in batches]))

    @torch.no_grad()
    def sample_sheet(self, sampler: Sampler) -> Image.Image:
        """A row for each of a few held-out pairs: its condition, its photo through the VAE, and a new picture."""
        rows = np.unique(np.linspace(self._first_held_out, len(self._data.pairs) - 1, SAMPLE_PICTURES).astype(int))
        vae, strips = self._models.vae.to(self._accelerator.device), []
        self._noising.set_timesteps(sampler.steps)
        for row in rows.tolist():
            batch = self._data.batch([row, row], [True, False])
            latent = _normal(np.random.default_rng(row), batch.latent[:1])
            for t in self._noising.timesteps:
                negative, positive = self._predict(self.controlnet, latent.repeat(2, 1, 1, 1), t, batch).chunk(2)
                latent = self._noising.step(negative.lerp(positive, sampler.guidance), t, latent).prev_sample
            pictures = [vae.decode(one / vae.config.scaling_factor).sample[0] for one in (batch.latent[:1], latent)]
            strips.append(torch.cat([2 * batch.condition[0] - 1, *pictures], dim=2))
        vae.cpu()
        return Image.fromarray(to_photo(torch.cat(strips, dim=1).cpu().numpy()))

    def _loss(self, controlnet: Any, batch: Batch, levels: Any, rng: np.random.Generator) -> torch.Tensor:
        schedule, noise = self._models.noise_schedule, _normal(rng, batch.latent)
        t = torch.from_numpy(levels * schedule.num_train_timesteps).long().to(noise.device)
        wanted = noise if schedule.prediction_type == "epsilon" else self._noising.get_velocity(batch.latent, noise, t)
        found = self._predict(controlnet, self._noising.add_noise(batch.latent, noise, t), t, batch)
        return ((found - wanted).square() * batch.weight).mean()

    def _predict(self, controlnet: Any, latent: torch.Tensor, t: torch.Tensor, batch: Batch) -> torch.Tensor:
        unet = self._models.unet
        with self._accelerator.autocast():
            skips, middle = controlnet(latent, t, batch.text, batch.condition, return_dict=False)
            prediction: torch.Tensor = unet(
                latent.to(unet.dtype),
                t,
                batch.text.to(unet.dtype),
                down_block_additional_residuals=[skip.to(unet.dtype) for skip in skips],
                mid_block_additional_residual=middle.to(unet.dtype),
            ).sample
        return prediction.float()


def _normal(rng: np.random.Generator, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like.device)


def _mixed_precision() -> str:
    if not torch.cuda.is_available():
        return "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _identity(
    recipe: GenerateRecipe, models: Models, dataset: Dataset, pairs: list[SourceStats], training: Training
) -> dict[str, Any]:
    digests = "".join(pair.source.digest() for pair in pairs)
    return asdict(training) | {
        "steps": None,
        "save_every": None,
        "models": models.model_dump_json(),
        "sizes": list(recipe.sizes),
        "classes": classes_csv(dataset.ready_classes()),
        "dataset": hashlib.sha256(digests.encode()).hexdigest(),
    }


def _require_empty(out: Path) -> None:
    ours = {"samples", partial_path(out / STATE_FILE).name}  # what a kill during the first save leaves
    if out.is_file() or any(path.name not in ours for path in out.glob("*")):
        raise WhitecapError(f"{out} holds other files. Choose a new or empty folder for the ControlNet.")
