"""A run's options, parsed once."""

from dataclasses import dataclass
from pathlib import Path

from whitecap.arrays import Size
from whitecap.bundle import Bundle
from whitecap.errors import WhitecapError
from whitecap.recipes import load_recipe, revise
from whitecap.recipes.schema import Recipe

PLANS = ("exact",)
LARGEST_BATCH = 64


@dataclass(frozen=True)
class Settings:
    count: int = 1
    limit: int | None = None
    seed: int = 0
    steps: int | None = None
    engine: str = "auto"
    plan: str = "exact"
    batch_size: int = 1
    size: str | None = None
    recipe: str | Path | None = None
    filter: bool = True
    keep_conditions: bool = False

    def __post_init__(self) -> None:
        for name in ("count", "limit", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise WhitecapError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")
        if self.batch_size > LARGEST_BATCH:
            raise WhitecapError(f"--batch-size must be at most {LARGEST_BATCH}, not {self.batch_size}.")
        if self.plan not in PLANS:
            raise WhitecapError(f"There is no plan '{self.plan}'. Choose from: {', '.join(PLANS)}.")

    def recipe_for(self, bundle: Bundle) -> Recipe:
        own = recipe = bundle.manifest.recipe
        if self.recipe is not None:
            recipe = load_recipe(self.recipe, over=own)
            if recipe.models not in (own.models, bundle.manifest.models):
                raise WhitecapError(f"The recipe {self.recipe} names other models, and those need a new export.")
            recipe = recipe.model_copy(update={"models": own.models})
        return recipe if self.steps is None else revise(recipe, {"sampler": {"steps": self.steps}}, "--steps")

    def sizes_for(self, bundle: Bundle, recipe: Recipe) -> list[Size]:
        sizes = [Size.parse(size) for size in ([self.size] if self.size else recipe.sizes)]
        built = bundle.built_sizes()
        if missing := [size for size in sizes if size not in built]:
            raise WhitecapError(
                f"The size {missing[0]} was not built. The bundle has {', '.join(map(str, built))}. "
                f"To add it: whitecap build {bundle.folder} --size {missing[0]}"
            )
        return sizes
