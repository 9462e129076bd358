"""The method `generate`: a new photo for an existing mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whitecap.arrays import CELL, Floats, Photo, Size
from whitecap.bundle import Bundle
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sample import Sample
from whitecap.datasets.sources import Source
from whitecap.engines.networks import Networks
from whitecap.recipes.schema import GenerateRecipe
from whitecap.runtime import aas
from whitecap.runtime.autoencoder import NotFiniteError, decode, to_photo
from whitecap.runtime.condition import paint_condition
from whitecap.runtime.denoiser import Denoiser
from whitecap.runtime.layout import DRAWN_ROLES, Layout, lay_out, nearest_in_aspect
from whitecap.runtime.method import Advance, Task
from whitecap.runtime.noise import Draw, generator, normal
from whitecap.runtime.palette import colour_for
from whitecap.runtime.prompts import check_longest_prompt, check_recipe_prompts, prompt_for
from whitecap.runtime.schedulers import Solver, schedule
from whitecap.runtime.tokenizer import TEXT_TOKENIZER, Tokenizer


@dataclass(frozen=True)
class Brief:
    """Everything about one sample that is settled before the networks run."""

    task: Task
    layout: Layout
    condition: Photo
    prompt: str
    styles: list[str]


class Generator:
    def __init__(self, bundle: Bundle, recipe: GenerateRecipe, classes: ClassTable, sizes: list[Size]) -> None:
        self.classes = classes
        self._manifest, self._recipe, self._sizes = bundle.manifest, recipe, sizes
        self._tokenizer = Tokenizer(bundle.folder / TEXT_TOKENIZER)
        self._steps = schedule(bundle.manifest.noise_schedule, recipe.sampler.solver, recipe.sampler.steps)
        self._admitted: set[frozenset[int]] = set()
        check_recipe_prompts(recipe, self._tokenizer)

    def size_for(self, source: Size) -> Size:
        return nearest_in_aspect(source, self._sizes)

    def admit(self, source: Source, class_ids: frozenset[int]) -> None:
        drawn = [one for one in self.classes.with_role(*DRAWN_ROLES) if one.id in class_ids]
        if drawn and class_ids not in self._admitted:
            for one in drawn:
                for stand_in in one.ade20k or [None]:
                    colour_for(one, stand_in, self._manifest.palette)
            check_longest_prompt(drawn, self._recipe, self._tokenizer)
            self._admitted.add(class_ids)

    def start(self, networks: Networks) -> list[str]:
        self._networks = networks
        self._negative = self._embed(self._recipe.prompt.negative)
        return ["condition_encoder", *self._manifest.denoiser, "vae_decoder"]

    def make(self, tasks: Sequence[Task], advance: Advance) -> list[Sample]:
        briefs = [self._brief(task) for task in tasks]
        drawable = [brief for brief in briefs if brief]
        states = self._denoise(drawable, advance) if drawable else []
        made = (self._finish(brief, states, row) for row, brief in enumerate(drawable))
        return [
            next(made) if brief else task.skipped("the mask holds no class to draw")
            for task, brief in zip(tasks, briefs, strict=True)
        ]

    def _brief(self, task: Task) -> Brief | None:
        settings, size = self._recipe.condition, self.size_for(Size.of(task.mask))
        layout = lay_out(task.mask, task.photo, self.classes, size, settings.small_object_width)
        if not layout.drawn.any():
            return None
        rng = generator(task.seed, 0, Draw.STAND_INS)
        condition, things = paint_condition(layout.scene(), self.classes, settings, self._manifest.palette, rng)
        prompt, styles = prompt_for(things, self._recipe.prompt, generator(task.seed, 0, Draw.DESCRIPTORS))
        return Brief(task, layout, condition, prompt, styles)

    def _embed(self, prompt: str) -> Floats:
        embedding: Floats = self._networks("text_encoder", token_ids=self._tokenizer(prompt))["text_embedding"]
        return embedding

    def _denoise(self, briefs: list[Brief], advance: Advance) -> list[aas.State]:
        sampler, seeds = self._recipe.sampler, [brief.task.seed for brief in briefs]
        conditions = np.stack([brief.condition.transpose(2, 0, 1) for brief in briefs]) / np.float32(255)
        shape = 4, conditions.shape[2] // CELL, conditions.shape[3] // CELL
        hint = self._networks("condition_encoder", condition=conditions)
        states = []
        for state in aas.sample(
            Denoiser(self._networks, self._manifest.denoiser, **hint),
            z=np.stack([normal(seed, 0, Draw.LATENT, shape) for seed in seeds]),
            y_p=np.concatenate([self._embed(brief.prompt) for brief in briefs]),
            y_u=self._negative.repeat(len(briefs), axis=0),
            seeds=seeds,
            steps=self._steps,
            solver=Solver(self._manifest.noise_schedule, sampler.solver),
            w=sampler.guidance,
            c=self._recipe.annealing,
        ):
            states.append(state)
            advance(len(states) / (len(self._steps) + 1))
        return states

    def _finish(self, brief: Brief, states: list[aas.State], row: int) -> Sample:
        try:
            generated = to_photo(decode(self._networks, states[-1].z[row]))
        except NotFiniteError as error:
            return brief.task.sample(status="failed", reason=str(error), prompt=brief.prompt)
        details = {
            "styles": brief.styles,
            "objects": brief.layout.objects,
            "s": [_rounded(state.s, row) for state in states],
            "cod": [_rounded(state.cod, row) for state in states],
        }
        image, label = brief.layout.compose(generated), brief.layout.label
        return brief.task.sample(
            prompt=brief.prompt, details=details, image=image, mask=label, condition=brief.condition
        )


def _rounded(values: Floats | None, row: int) -> float | None:
    return None if values is None else round(float(values[row]), 5)
