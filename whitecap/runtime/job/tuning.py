"""What `tune` found, stored in the bundle. It holds for one recipe, set of sizes and engine, whatever the prompts."""

import hashlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from whitecap.bundle.manifest import TUNING_FOLDER
from whitecap.datasets.records import Record
from whitecap.datasets.run_file import with_prompts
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
    def stored_for(cls, maker: SampleMaker) -> "Tuning | None":
        """None if there is none. A run that names no plan then says why it uses `exact`."""
        path = next(filter(Path.exists, _paths(maker)), None)
        if path is None:
            if not maker.settings.plan and any((maker.bundle.folder / TUNING_FOLDER).glob("*.json")):
                log.warning(
                    "The bundle was tuned for another recipe, size or engine, so this run uses the plan exact. "
                    "`whitecap tune` with this run's options finds a faster one."
                )
            return None
        if (tuning := cls.read(path)) is None:
            log.warning("%s is damaged, so the default plan is exact. `whitecap tune` makes it again.", path)
        return tuning

    @classmethod
    def read(cls, path: Path) -> "Tuning | None":
        """None if the file is damaged."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            return None

    def store_for(self, maker: SampleMaker) -> Path:
        older, path = _paths(maker)
        path.parent.mkdir(exist_ok=True)
        for one in {path, older} if older.exists() else {path}:
            write_whole(one, self.model_dump_json(indent=1).encode())
        return path

    def best_batch_size(self, latency: float) -> int:
        """A larger one has to be clearly quicker for each sample, as it costs memory."""
        in_time = {size: seconds for size, seconds in self.batch_seconds.items() if seconds <= 0.8 * latency}
        return min(in_time, key=lambda size: in_time[size] / size**0.9, default=1)


def _paths(maker: SampleMaker) -> tuple[Path, Path]:
    """Earlier versions stored a tuning under the recipe's own prompts. Now the bundle's stand in for any."""
    recipe = maker.recipe.model_dump()
    return _path(maker, recipe), _path(maker, with_prompts(recipe, of=maker.bundle.manifest.recipe.model_dump()))


def _path(maker: SampleMaker, recipe: Record) -> Path:
    engine = maker.networks.engine
    sizes = maker.settings.named_sizes(maker.recipe)  # so that adding one with `build` keeps the tuning
    key = [maker.bundle.digest, recipe, sizes, engine.name, engine.device]
    return maker.bundle.folder / TUNING_FOLDER / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"
