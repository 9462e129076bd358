"""A run's options, parsed once."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from whitecap.arrays import Size
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.records import Record
from whitecap.datasets.run_file import with_prompts
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.progress import log
from whitecap.recipes import load_recipe, revise
from whitecap.recipes.schema import GenerateRecipe, Recipe
from whitecap.runtime.diffusion.plans import Plan, plan_named
from whitecap.runtime.job.weather_mix import parse_shares

LARGEST_BATCH = 64
SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Settings:
    count: int | None = None  # None is 1
    total: int | None = None  # kept samples, in place of a count
    limit: int | None = None
    seed: int = 0
    steps: int | None = None
    engine: str = "auto"
    plan: str | Plan | None = None  # None is the one that `tune` confirmed, or else `exact`
    budget: str | float | None = None  # "30m", or seconds
    latency: str | float | None = None
    batch_size: int | None = None  # None is the quickest that `tune` measured, or else 1
    size: str | tuple[int, int] | None = None
    recipe: str | Path | Mapping[str, Any] | None = None
    weather: str | Mapping[str, float] | None = None  # shares among the kept samples
    frames: Path | None = None  # a folder of unlabelled photos
    reference: Dataset | None = None  # real pairs to fit the check on; None is the dataset itself
    refit: bool = False
    shard: str = "1/1"
    layout: Literal["flat", "source"] = "flat"
    filter: bool = True
    keep_conditions: bool = False
    began: float = field(default_factory=time.monotonic)  # when the budget started

    def __post_init__(self) -> None:
        for name in ("count", "total", "limit", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise WhitecapError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")
        if (self.batch_size or 1) > LARGEST_BATCH:
            raise WhitecapError(f"--batch-size must be at most {LARGEST_BATCH}, not {self.batch_size}.")
        if self.count and self.total:
            raise WhitecapError("--count is for each source and --total is for all of them. Give only one.")
        if self.refit and not self.filter:
            raise WhitecapError("--refit fits the check again, so leave out --no-filter.")
        if self.frames and not self.filter:
            raise WhitecapError("--frames needs the check, whose head reads the frames. Leave out --no-filter.")
        if self.frames and self.layout == "source":
            raise WhitecapError("A frame has no place in the dataset's layout, so --frames needs --layout flat.")
        plan_named(self.plan or "exact")
        for duration in (self.budget, self.latency):
            seconds_in(duration)
        _ = self.asked_weathers

    @property
    def asked_weathers(self) -> dict[str, float]:
        return {} if self.weather is None else parse_shares(self.weather)

    @property
    def shard_of(self) -> tuple[int, int]:
        """This shard's number, and how many there are."""
        shard = re.fullmatch(r"(\d{1,6})/(\d{1,6})", self.shard.replace(" ", ""))
        if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
            raise WhitecapError(f"'{self.shard}' is not a shard. Shards count from 1: 1/4, 2/4, 3/4 and 4/4.")
        return int(shard[1]), int(shard[2])

    @property
    def own_total(self) -> int:
        """This shard's part of `total`."""
        number, count = self.shard_of
        return len(range(number - 1, self.total or 0, count))

    def share_of(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Shards take turns, so that each gets some of every recording."""
        number, count = self.shard_of
        return sources[: self.limit][number - 1 :: count]

    def recipe_for(self, bundle: Bundle, earlier: Record | None = None) -> Recipe:
        """An output folder of 0.2.0, whose settings are `earlier`, goes on without the recipes' new defaults."""
        own = recipe = bundle.manifest.recipe
        if self.recipe is not None:
            recipe = load_recipe(self.recipe, over=own)
            if recipe.models not in (own.models, bundle.manifest.models):
                raise WhitecapError(f"The recipe {self.recipe} names other models, and those need a new export.")
            recipe = recipe.model_copy(update={"models": own.models})
        if self.steps is not None:
            recipe = revise(recipe, {"sampler": {"steps": self.steps}}, "--steps")
        as_it_was = recipe.without_new_defaults()
        stored = earlier["recipe"] if earlier and bundle.manifest.format < 3 else None
        is_old = stored and stored == with_prompts(as_it_was.model_dump(mode="json"), of=stored)
        if is_old and as_it_was != recipe:
            log.warning("The output folder goes on with the recipe as it was in 0.2.0. A new folder gets today's.")
        return as_it_was if is_old else recipe

    def named_sizes(self, recipe: Recipe) -> list[Size]:
        return [Size.parse(size) for size in ([self.size] if self.size else recipe.sizes)]

    def sizes_for(self, bundle: Bundle, recipe: Recipe, earlier: Record | None = None) -> list[Size]:
        """Unless others are named, a new folder also gets the sizes that `build` added. It keeps to those."""
        sizes = self.named_sizes(recipe)
        if isinstance(recipe, GenerateRecipe) and recipe.composite and not self.size and sizes == bundle.default_sizes:
            stored = [Size.parse(size) for size in earlier.get("sizes", [])] if earlier else []
            sizes = stored if stored[: len(sizes)] == sizes else bundle.built_sizes()
        if bundle.added_sizes() is None:
            bundle.record_sizes(sizes)
        built = bundle.built_sizes()
        if missing := [size for size in sizes if size not in built]:
            raise WhitecapError(
                f"The size {missing[0]} was not built. The bundle has {', '.join(map(str, built))}. "
                f"To add it: whitecap build {bundle.folder} --size {missing[0]}"
            )
        return sizes


def seconds_in(duration: str | float | None) -> float:
    """`90s`, `30m` or `1h30m`. No duration is an endless one."""
    if duration is None:
        return math.inf
    seconds = duration
    if isinstance(duration, str):
        part = r"(\d+(?:\.\d+)?)\s*(ms|min|[smh])\s*"
        parts = re.findall(part, duration.lower()) if re.fullmatch(f"({part})+", duration.lower().strip()) else []
        seconds = sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
    if not float(seconds) > 0:
        raise WhitecapError(f"'{duration}' is not a length of time. Write it with its unit: 2s, 30m or 1h30m.")
    return float(seconds)
