"""A bundle, a dataset and settings, set up to make batches of samples. `run` and `tune` both use one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from whitecap.arrays import Photo
from whitecap.bundle.engines import build_missing, open_networks
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Sample, sample_name
from whitecap.datasets.stats import SourceStats
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.progress import Progress
from whitecap.recipes.schema import GenerateRecipe, Recipe, RepaintRecipe
from whitecap.runtime.diffusion.denoiser import key_spec
from whitecap.runtime.diffusion.noise import sample_seed
from whitecap.runtime.diffusion.plans import Plan
from whitecap.runtime.diffusion.vae import SMALL_DECODER, decoder_for
from whitecap.runtime.generate.pipeline import MarinePipeline
from whitecap.runtime.job.settings import Settings
from whitecap.runtime.pipeline import Pace, Pipeline, Request
from whitecap.runtime.repaint.pipeline import InpaintPipeline


@dataclass(frozen=True)
class Order:
    """One sample, read and prepared. `work` is already the sample where there is nothing to make."""

    survey: SourceStats
    work: Any
    photo: Photo | None = None


def output_classes(dataset: Dataset, recipe: Recipe, earlier: ClassTable | None) -> ClassTable:
    """The dataset's classes, and those that a run adds. A folder keeps the ids and colours that it gave those."""
    classes = dataset.ready_classes()
    if isinstance(recipe, RepaintRecipe):
        classes = classes.with_surface(recipe.surface.name, recipe.surface.id)
    given = {one.name: one for one in earlier.beyond(dataset.classes)} if earlier else {}
    added = classes.beyond(dataset.classes)
    return ClassTable(tuple(given.get(one.name, one) if one in added else one for one in classes))


class SampleMaker:
    def __init__(self, bundle: Bundle, dataset: Dataset, settings: Settings, earlier: ClassTable | None = None) -> None:
        """`earlier` is the class table of the output folder that a run goes on with."""
        self.bundle, self.settings = bundle, settings
        self.recipe = recipe = settings.recipe_for(bundle)
        self.sizes = settings.sizes_for(bundle, recipe)
        self.dataset, classes = dataset, output_classes(dataset, recipe, earlier)
        self._needed: list[str] = []  # the graphs, once the method has started
        self.method: Pipeline[Any] = (
            MarinePipeline(bundle, recipe, dataset, classes, self.sizes, settings)
            if isinstance(recipe, GenerateRecipe)
            else InpaintPipeline(bundle, recipe, dataset, classes, self.sizes, settings)
        )

    @cached_property
    def networks(self) -> Networks:
        return open_networks(self.bundle, self.settings.engine)

    def unsupported_reason(self, plan: Plan) -> str | None:
        """Why this bundle and engine cannot follow the plan, if they cannot."""
        graphs, engine = self.networks.graphs, self.networks.engine
        if plan.small_decoder and SMALL_DECODER not in graphs:
            return "needs a small decoder. Export with --decoder."
        if plan.pooled and not key_spec(graphs.values()):
            return "needs graphs that can pool their keys. Export the bundle again."
        if plan.int8 and not engine.has_int8:
            return f"needs INT8, which the {engine.name} engine lacks. Use tensorrt."
        return None

    def require(self, plan: Plan) -> None:
        if obstacle := self.unsupported_reason(plan):
            raise WhitecapError(f"The plan '{plan.name}' {obstacle}")

    def start(self, plan: Plan, batch_size: int, progress: Progress) -> None:
        """Builds and loads what `plan` needs. It can be called again, for another plan."""
        networks = self.networks
        build_missing(self.bundle, networks, self.sizes, batch_size, progress, int8=plan.int8)
        networks.use_int8_for(self.bundle.manifest.denoiser if plan.int8 else ())
        self._needed = self._needed or self.method.start(networks, progress)
        networks.load([*self._needed, decoder_for(plan.small_decoder)], progress)

    def order(self, survey: SourceStats, variant: int, seed: int) -> Order:
        """Safe on another thread. A source that cannot be read fails its sample and no other."""
        source = survey.source
        try:
            self.method.validate(survey.class_ids)
            task = Request(source.name, self.dataset.read_mask(source), self.dataset.read_photo(source), variant, seed)
            return Order(survey, self.method.prepare(task), task.photo)
        except WhitecapError as error:
            name, own_seed = sample_name(source.name, variant), sample_seed(seed, source.name, variant)
            return Order(survey, Sample(name, source.name, variant, own_seed, "failed", str(error)))

    def make(self, orders: Sequence[Order], plan: Plan, batch_size: int, pace: Pace) -> list[Sample]:
        start, batch = time.perf_counter(), [order.work for order in orders if not isinstance(order.work, Sample)]
        schedule = replace(
            plan.schedule(self.recipe.sampler, self.bundle.manifest.noise_schedule), batch_size=batch_size
        )
        made = iter(self.method.make(batch, schedule, pace) if batch else [])
        seconds = round((time.perf_counter() - start) / len(orders), 3)
        samples = [order.work if isinstance(order.work, Sample) else next(made) for order in orders]
        return [
            replace(sample, plan=plan.name, seconds=seconds, details=sample.details | self._facts(order.survey, sample))
            for order, sample in zip(orders, samples, strict=True)
        ]

    def _facts(self, survey: SourceStats, sample: Sample) -> Record:
        if sample.mask is None:
            return {"source_digest": survey.digest}
        classes, shares = self.method.classes, dict[str, list[float]]()
        for side, by_id in enumerate((survey.shares, classes.shares(sample.mask))):
            for class_id, share in by_id.items():
                pair = shares.setdefault(classes[class_id].name, [0, 0])
                pair[side] = round(pair[side] + share, 6)
        return {"shares": shares, "source_digest": survey.digest}
