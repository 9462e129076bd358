"""The way of one marine sample: split the mask, paint a condition, write a prompt, sample, composite and check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from whitecap.arrays import CELL, Floats, Photo, Size
from whitecap.bundle.graphs import CONTROLNET
from whitecap.bundle.manifest import Bundle
from whitecap.bundle.palette import colour_for
from whitecap.datasets.classes import DRAWN_ROLES, ClassTable
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Rejected, Sample
from whitecap.engines.networks import Networks
from whitecap.recipes.schema import GenerateRecipe
from whitecap.runtime.checks.checker import Checker
from whitecap.runtime.diffusion import aas
from whitecap.runtime.diffusion.denoiser import Denoiser, run_conditioner
from whitecap.runtime.diffusion.noise import NoiseStream, generator, normal
from whitecap.runtime.diffusion.plans import Schedule
from whitecap.runtime.diffusion.text import TEXT_TOKENIZER, Tokenizer, embed
from whitecap.runtime.diffusion.vae import NotFiniteError, decode, to_photo
from whitecap.runtime.generate.composite import Composite, nearest_in_aspect, split_mask
from whitecap.runtime.generate.condition import paint_condition
from whitecap.runtime.generate.prompts import check_longest_prompt, check_prompt_words, prompt_for
from whitecap.runtime.pipeline import Advance, Request, part_of

LEAST_DRAWN = 0.25  # of a mask; with only boats labelled, the nearest class to every pixel is a boat
DENOISING = 0.93  # roughly its share of a sample's time, for the progress bar


@dataclass(frozen=True)
class PreparedMask:
    request: Request
    composite: Composite


@dataclass(frozen=True)
class Conditioning:
    """What steers one attempt."""

    seed: int
    condition: Photo
    prompt: str
    styles: list[str]


class MarinePipeline:
    def __init__(
        self,
        bundle: Bundle,
        networks: Networks,
        recipe: GenerateRecipe,
        classes: ClassTable,
        sizes: list[Size],
        checker: Checker | None,
    ) -> None:
        self.attempts = recipe.check.attempts
        self._manifest = bundle.manifest
        self._networks = networks
        self._recipe = recipe
        self._classes = classes
        self._sizes = sizes
        self._checker = checker
        self._tokenizer = Tokenizer(bundle.folder / TEXT_TOKENIZER)
        self._validated: set[frozenset[int]] = set()
        check_prompt_words(recipe.prompt, self._tokenizer)

    def size_for(self, source: Size) -> Size:
        return nearest_in_aspect(source, self._sizes)

    def validate(self, class_ids: frozenset[int]) -> None:
        drawn = [one for one in self._classes.with_role(*DRAWN_ROLES) if one.id in class_ids]
        if drawn and class_ids not in self._validated:
            for one in drawn:
                for ade20k_class in one.ade20k or [None]:
                    colour_for(one, ade20k_class, self._manifest.palette)
            check_longest_prompt(drawn, self._recipe, self._tokenizer)
            self._validated.add(class_ids)

    def start(self) -> list[str]:
        _ = self._negative
        return [*CONTROLNET.once, *self._manifest.denoiser]

    def prepare(self, request: Request) -> PreparedMask | Sample:
        size = self.size_for(Size.of(request.mask))
        small_width = self._recipe.condition.small_object_width
        composite = split_mask(request.mask, request.photo, self._classes, size, small_width)
        if composite.drawn.mean() < LEAST_DRAWN:
            return request.skipped(f"under {LEAST_DRAWN:.0%} of the mask has a class to draw")
        return PreparedMask(request, composite)

    def attempt(self, batch: Sequence[PreparedMask], number: int, schedule: Schedule, advance: Advance) -> list[Sample]:
        conditionings = [self._conditioning(prepared, number) for prepared in batch]
        states = self._sample(conditionings, schedule, part_of(advance, 0, DENOISING))
        samples = []
        for row, (prepared, conditioning) in enumerate(zip(batch, conditionings, strict=True)):
            details = {"styles": conditioning.styles, "objects": prepared.composite.objects, **_trace(states, row)}
            sample = prepared.request.sample(
                number, prompt=conditioning.prompt, details=details, condition=conditioning.condition
            )
            samples.append(self._finish(sample, prepared.composite, states[-1].z[row], schedule))
            advance(DENOISING + (1 - DENOISING) * len(samples) / len(batch))
        return samples

    def after(self, rejected: Sample, sample: Sample) -> Sample:
        last = {key: value for key, value in rejected.record().items() if key in ("seed", "prompt", "styles", "reason")}
        earlier = [*rejected.details.get("earlier", []), last]
        return replace(sample, details=sample.details | {"earlier": earlier})

    def _conditioning(self, prepared: PreparedMask, attempt: int) -> Conditioning:
        seed = prepared.request.seed(attempt)
        rng = generator(seed, 0, NoiseStream.ADE20K_CLASSES)
        scene = prepared.composite.scene
        condition, drawn = paint_condition(scene, self._classes, self._recipe.condition, self._manifest.palette, rng)
        prompt, styles = prompt_for(drawn, self._recipe.prompt, generator(seed, 0, NoiseStream.DESCRIPTORS))
        return Conditioning(seed, condition, prompt, styles)

    def _sample(self, batch: Sequence[Conditioning], schedule: Schedule, advance: Advance) -> list[aas.State]:
        conditions = np.stack([one.condition.transpose(2, 0, 1) for one in batch]) / np.float32(255)
        hints = run_conditioner(self._networks, CONTROLNET, conditions)
        denoiser = Denoiser(self._networks, self._manifest.denoiser, schedule.plan, **hints)
        seeds = [one.seed for one in batch]
        latent_shape = 4, conditions.shape[2] // CELL, conditions.shape[3] // CELL
        z = np.stack([normal(seed, 0, NoiseStream.LATENT, latent_shape) for seed in seeds])
        y_p = embed(self._networks, self._tokenizer, [one.prompt for one in batch])
        y_u = self._negative.repeat(len(batch), axis=0)
        states = []
        for state in aas.sample(denoiser, z, y_p, y_u, seeds, schedule, self._recipe.annealing):
            states.append(state)
            advance(len(states) / len(schedule.steps))
        return states

    def _finish(self, sample: Sample, composite: Composite, latent: Floats, schedule: Schedule) -> Sample:
        label = composite.label
        try:
            image = composite.compose(to_photo(decode(self._networks, latent, schedule.plan.small_decoder)))
            if self._checker is None:
                return replace(sample, image=image, mask=label)
            result = self._checker.check(image, label, composite.drawn)
        except NotFiniteError as error:
            return sample.failed(str(error))
        sample = replace(sample, scores=result.scores())
        if result.fault:
            rejected = Rejected(image, label, result.fault)
            return replace(sample, status="rejected", reason=result.fault, rejected=(rejected,))
        return replace(sample, image=image, mask=result.applied_to(label, self._classes.ignore_id))

    @cached_property
    def _negative(self) -> Floats:
        return embed(self._networks, self._tokenizer, [self._recipe.prompt.negative])


def _trace(states: Sequence[aas.State], row: int) -> Record:
    """The controller's values at each step."""

    def rounded(values: Floats | None) -> float | None:
        return None if values is None else round(float(values[row]), 5)

    return {"s": [rounded(state.s) for state in states], "cod": [rounded(state.cod) for state in states]}
