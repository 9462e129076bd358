"""One seeded, resumable training loop for every starter network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from whitecap.files import whole_file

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
    optimiser = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), weight_decay=0, fused=True)
    checkpoint, done, losses = WORK / f"{name}.pt", 0, []
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint, "cpu")
        model.load_state_dict(weights)
        optimiser.load_state_dict(moments)
    for step in range(done + 1, steps + 1):
        torch.manual_seed(step)
        decay = (1 - (step - 1) / steps) / COOL_DOWN
        optimiser.param_groups[0]["lr"] = rate * min(step / WARM_UP, 1.0, decay)
        loss = loss_of(np.random.default_rng(step), step / steps)
        optimiser.zero_grad()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimiser.step()
        else:
            print(f"{name}: step {step} has no finite gradient, and is skipped", flush=True)
        losses.append(loss.item())
        if step % SAVE_EVERY == 0 or step == steps:
            _save((step, model.state_dict(), optimiser.state_dict()), checkpoint)
            with torch.no_grad():
                save_sheet(preview(), WORK / f"{name}.png")
            print(f"{name}: step {step} of {steps}, loss {np.mean(losses):.4f}", flush=True)
            losses.clear()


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
