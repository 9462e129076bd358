"""The method `generate`: a new photo for an existing mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from whitecap.arrays import CELL, Floats, Photo, Size
from whitecap.bundle.manifest import Bundle
from whitecap.bundle.palette import colour_for
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Rejected, Sample
from whitecap.engines.networks import Networks
from whitecap.progress import Progress
from whitecap.recipes.schema import GenerateRecipe
from whitecap.runtime.checks.checker import Checker
from whitecap.runtime.diffusion import aas
from whitecap.runtime.diffusion.denoiser import Denoiser
from whitecap.runtime.diffusion.noise import NoiseStream, generator, normal
from whitecap.runtime.diffusion.plans import Schedule
from whitecap.runtime.diffusion.text import TEXT_TOKENIZER, Tokenizer
from whitecap.runtime.diffusion.vae import NotFiniteError, decode, to_photo
from whitecap.runtime.generate.composite import DRAWN_ROLES, Composite, lay_out, nearest_in_aspect
from whitecap.runtime.generate.condition import paint_condition
from whitecap.runtime.generate.prompts import check_longest_prompt, check_recipe_prompts, prompt_for
from whitecap.runtime.job.settings import Settings
from whitecap.runtime.pipeline import Pace, Request

LEAST_DRAWN = 0.25  # of a mask; with only boats labelled, the nearest class to every pixel is a boat
DENOISING = 0.93  # roughly its share of a sample's time, for the progress bar


@dataclass(frozen=True)
class PreparedMask:
    """Everything about one sample that is settled before the networks run."""

    task: Request
    layout: Composite
    condition: Photo
    prompt: str
    styles: list[str]


class MarinePipeline:
    def __init__(
        self,
        bundle: Bundle,
        recipe: GenerateRecipe,
        dataset: Dataset,
        classes: ClassTable,
        sizes: list[Size],
        settings: Settings,
    ) -> None:
        self.classes = classes
        self._manifest, self._recipe, self._sizes = bundle.manifest, recipe, sizes
        self._tokenizer = Tokenizer(bundle.folder / TEXT_TOKENIZER)
        self._admitted: set[frozenset[int]] = set()
        check_recipe_prompts(recipe, self._tokenizer)
        self._checker = (
            Checker(bundle, self.classes, dataset, recipe.check, recipe.check.obstacles) if settings.filter else None
        )
        self.judges = self._checker.judges() if self._checker else {}

    def size_for(self, source: Size) -> Size:
        return nearest_in_aspect(source, self._sizes)

    def validate(self, class_ids: frozenset[int]) -> None:
        drawn = [one for one in self.classes.with_role(*DRAWN_ROLES) if one.id in class_ids]
        if drawn and class_ids not in self._admitted:
            for one in drawn:
                for ade20k_class in one.ade20k or [None]:
                    colour_for(one, ade20k_class, self._manifest.palette)
            check_longest_prompt(drawn, self._recipe, self._tokenizer)
            self._admitted.add(class_ids)

    def start(self, networks: Networks, progress: Progress) -> list[str]:
        self._networks = networks
        if self._checker:
            self._checker.start(networks, progress)
        self._negative = self._embed(self._recipe.prompt.negative)
        return ["condition_encoder", *self._manifest.denoiser]

    def prepare(self, task: Request) -> PreparedMask | Sample:
        settings, size = self._recipe.condition, self.size_for(Size.of(task.mask))
        layout = lay_out(task.mask, task.photo, self.classes, size, settings.small_object_width)
        if layout.drawn.mean() < LEAST_DRAWN:
            return task.skipped(f"under {LEAST_DRAWN:.0%} of the mask has a class to draw")
        return self._brief(task, layout)

    def make(self, batch: Sequence[PreparedMask], schedule: Schedule, pace: Pace) -> list[Sample]:
        """A sample that the check rejects is drawn again with a new seed, up to the recipe's limit."""
        samples = self._attempt(batch, schedule, pace)
        for attempt in range(1, self._recipe.check.attempts):
            rows = [row for row, sample in enumerate(samples) if sample.status == "rejected"]
            if not rows or not pace.may_retry():
                break
            again = [self._brief(replace(batch[row].task, attempt=attempt), batch[row].layout) for row in rows]
            for row, sample in zip(rows, self._attempt(again, schedule, pace.part(1, 0)), strict=True):
                samples[row] = _after(samples[row], sample)
        return samples

    def _attempt(self, briefs: Sequence[PreparedMask], schedule: Schedule, pace: Pace) -> list[Sample]:
        states, samples = self._denoise(briefs, schedule, pace.part(0, DENOISING)), []
        for row, brief in enumerate(briefs):
            samples.append(self._finish(brief, states, row, schedule.plan.small_decoder))
            pace.part(DENOISING, 1 - DENOISING).advance(len(samples) / len(briefs))
        return samples

    def _brief(self, task: Request, layout: Composite) -> PreparedMask:
        rng, palette = generator(task.seed, 0, NoiseStream.ADE20K_CLASSES), self._manifest.palette
        condition, things = paint_condition(layout.scene(), self.classes, self._recipe.condition, palette, rng)
        prompt, styles = prompt_for(things, self._recipe.prompt, generator(task.seed, 0, NoiseStream.DESCRIPTORS))
        return PreparedMask(task, layout, condition, prompt, styles)

    def _embed(self, prompt: str) -> Floats:
        embedding: Floats = self._networks("text_encoder", token_ids=self._tokenizer(prompt))["text_embedding"]
        return embedding

    def _denoise(self, briefs: Sequence[PreparedMask], schedule: Schedule, pace: Pace) -> list[aas.State]:
        conditions = np.stack([brief.condition.transpose(2, 0, 1) for brief in briefs]) / np.float32(255)
        hint = self._networks("condition_encoder", condition=conditions)
        denoiser = Denoiser(self._networks, self._manifest.denoiser, schedule.plan, **hint)
        seeds, shape = [brief.task.seed for brief in briefs], (4, *(side // CELL for side in conditions.shape[2:]))
        z = np.stack([normal(seed, 0, NoiseStream.LATENT, shape) for seed in seeds])
        y_p, y_u = np.concatenate([self._embed(brief.prompt) for brief in briefs]), self._negative.repeat(len(z), 0)
        states = []
        for state in aas.sample(denoiser, z, y_p, y_u, seeds, schedule, self._recipe.annealing):
            states.append(state)
            pace.advance(len(states) / len(schedule.steps))
        return states

    def _finish(self, brief: PreparedMask, states: list[aas.State], row: int, small_decoder: bool) -> Sample:
        layout = brief.layout
        details: Record = {"styles": brief.styles, "objects": layout.objects}
        details |= {"s": [_rounded(one.s, row) for one in states], "cod": [_rounded(one.cod, row) for one in states]}
        sample = brief.task.sample(prompt=brief.prompt, details=details, condition=brief.condition)
        try:
            image = layout.compose(to_photo(decode(self._networks, states[-1].z[row], small_decoder)))
            checked = self._checker(image, layout.label, layout.drawn) if self._checker else None
        except NotFiniteError as error:
            return replace(sample, status="failed", reason=str(error))
        if checked is None:
            return replace(sample, image=image, mask=layout.label)
        sample = replace(sample, scores=checked.scores())
        if checked.fault:
            rejected = Rejected(image, layout.label, checked.fault)
            return replace(sample, status="rejected", reason=checked.fault, rejected=(rejected,))
        return replace(sample, image=image, mask=checked.applied_to(layout.label, self.classes.ignore_id))


def _after(rejected: Sample, sample: Sample) -> Sample:
    """`sample`, with the history of the attempts before it."""
    last = {key: value for key, value in rejected.record().items() if key in ("seed", "prompt", "styles", "reason")}
    details = sample.details | {"earlier": [*rejected.details.get("earlier", []), last]}
    return replace(sample, details=details, rejected=rejected.rejected + sample.rejected)


def _rounded(values: Floats | None, row: int) -> float | None:
    return None if values is None else round(float(values[row]), 5)
