"""What `tune` found, stored in the bundle. It holds for one bundle, recipe, set of sizes and engine."""

import hashlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from whitecap.bundle.manifest import TUNING_FOLDER
from whitecap.files import write_whole
from whitecap.progress import log
from whitecap.runtime.diffusion.plans import EXACT, Plan
from whitecap.runtime.job.maker import SampleMaker

Outcome = Literal["baseline", "confirmed", "passed", "not confirmed", "failed", "slower", "too few samples"]


class PlanResult(BaseModel):
    plan: Plan
    outcome: Outcome
    sources: int
    seconds: float | None  # for each kept sample
    changes: dict[str, tuple[float, float] | None]  # against exact: the mean, and the 95% margin
    limiting: str | None  # the measure that kept it from passing


class Tuning(BaseModel):
    results: list[PlanResult] = []
    plan: Plan = EXACT  # the fastest that was confirmed
    batch_seconds: dict[int, float] = {}  # for one batch of each size, on that plan
    notices: list[str] = []  # add-ons that could not be tried, and why

    @classmethod
    def stored_for(cls, maker: SampleMaker) -> "Tuning":
        path = _path(maker)
        tuning = cls.read(path) if path.exists() else cls()
        if tuning is None:
            log.warning("%s is damaged, so the default plan is exact. `whitecap tune` makes it again.", path)
        return tuning or cls()

    @classmethod
    def read(cls, path: Path) -> "Tuning | None":
        """None if the file is damaged."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            return None

    def store_for(self, maker: SampleMaker) -> Path:
        (path := _path(maker)).parent.mkdir(exist_ok=True)
        write_whole(path, self.model_dump_json(indent=1).encode())
        return path

    def best_batch_size(self, latency: float) -> int:
        """A larger one has to be clearly quicker for each sample, as it costs memory."""
        in_time = {size: seconds for size, seconds in self.batch_seconds.items() if seconds <= 0.8 * latency}
        return min(in_time, key=lambda size: in_time[size] / size**0.9, default=1)


def _path(maker: SampleMaker) -> Path:
    engine = maker.networks.engine
    sizes = maker.settings.named_sizes(maker.recipe)  # so that adding one with `build` keeps the tuning
    key = [maker.bundle.digest, maker.recipe.model_dump(), sizes, engine.name, engine.device]
    return maker.bundle.folder / TUNING_FOLDER / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"
