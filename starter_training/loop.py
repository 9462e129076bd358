"""How every starter network is trained: the package's loop, with previews."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from PIL import Image

from whitecap.files import whole_file
from whitecap.progress import silent
from whitecap.training.loop import Checkpoints, RateSchedule, train

WORK = Path("work/starter")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # of the stages that learn from the finished starter
SAVE_EVERY = 250  # steps
WARM_UP = 50  # steps
COOL_DOWN = 0.4  # share of the steps, over which the rate falls to zero


def fit(
    name: str,
    model: torch.nn.Module,
    loss_of: Callable[[np.random.Generator, float], torch.Tensor],
    steps: int,
    rate: float,
    preview: Callable[[], torch.Tensor],
) -> None:
    """Minimise `loss_of(rng, share of steps done)`, from the last checkpoint if there is one."""

    def losses(wrapped: Any, step: int) -> list[torch.Tensor]:
        torch.manual_seed(step)
        return [loss_of(np.random.default_rng(step), step / steps)]

    @torch.no_grad()
    def validate(step: int) -> float:
        WORK.mkdir(parents=True, exist_ok=True)
        save_sheet(preview(), WORK / f"{name}.png")
        torch.manual_seed(0)
        loss = loss_of(np.random.default_rng(0), step / steps).item()
        print(f"{name}: step {step} of {steps}, loss {loss:.4f}", flush=True)
        return loss

    optimiser = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), weight_decay=0, fused=True)
    schedule = RateSchedule(steps, rate, WARM_UP / steps, COOL_DOWN)
    checkpoints = Checkpoints(WORK / f"{name}.pt", SAVE_EVERY, identity={})
    train(model, optimiser, losses, validate, schedule, checkpoints, Accelerator(device_placement=False), silent)


def stored(name: str, make: Callable[[], Any]) -> Any:
    """`make()`, kept on disk so that a resumed training does not wait for it again."""
    path = WORK / f"{name}.pt"
    if not path.exists():
        _save(make(), path)
    return torch.load(path, "cpu")


def _save(value: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as file:
        torch.save(value, file)


def to_tensor(photos: list[NDArray[np.uint8]]) -> torch.Tensor:
    """(H, W, 3) bytes to (N, 3, H, W) in -1..1."""
    return torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 127.5 - 1


def save_sheet(images: torch.Tensor, path: Path) -> None:
    rows = torch.cat([torch.cat(list(row), dim=2) for row in images.float().cpu().split(4)], dim=1)
    Image.fromarray(((rows.clamp(-1, 1) + 1) * 127.5).byte().permute(1, 2, 0).numpy()).save(path)
