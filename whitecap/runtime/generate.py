"""The method `generate`: a new photo for an existing mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from whitecap.arrays import CELL, Floats, Photo, Size
from whitecap.bundle import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sample import Record, Sample, TurnedDown
from whitecap.datasets.sources import Source
from whitecap.engines.networks import Networks
from whitecap.progress import Progress
from whitecap.recipes.schema import GenerateRecipe
from whitecap.runtime import aas
from whitecap.runtime.autoencoder import NotFiniteError, decode, to_photo
from whitecap.runtime.check.checker import Checker
from whitecap.runtime.condition import paint_condition
from whitecap.runtime.denoiser import Denoiser
from whitecap.runtime.layout import DRAWN_ROLES, Layout, lay_out, nearest_in_aspect
from whitecap.runtime.method import Advance, Task
from whitecap.runtime.noise import Draw, generator, normal
from whitecap.runtime.palette import colour_for
from whitecap.runtime.prompts import check_longest_prompt, check_recipe_prompts, prompt_for
from whitecap.runtime.schedulers import Solver, schedule
from whitecap.runtime.settings import Settings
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
    def __init__(
        self, bundle: Bundle, recipe: GenerateRecipe, dataset: Dataset, sizes: list[Size], settings: Settings
    ) -> None:
        self.classes = dataset.ready_classes()
        self._manifest, self._recipe, self._sizes = bundle.manifest, recipe, sizes
        self._tokenizer = Tokenizer(bundle.folder / TEXT_TOKENIZER)
        self._steps = schedule(bundle.manifest.noise_schedule, recipe.sampler.solver, recipe.sampler.steps)
        self._admitted: set[frozenset[int]] = set()
        check_recipe_prompts(recipe, self._tokenizer)
        self._checker = (
            Checker(bundle, self.classes, dataset, recipe.check, recipe.check.obstacles) if settings.filter else None
        )
        self.judges = self._checker.judges() if self._checker else {}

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

    def start(self, networks: Networks, progress: Progress) -> list[str]:
        self._networks = networks
        if self._checker:
            self._checker.start(networks, progress)
        self._negative = self._embed(self._recipe.prompt.negative)
        return ["condition_encoder", *self._manifest.denoiser, "vae_decoder"]

    def make(self, tasks: Sequence[Task], advance: Advance) -> list[Sample]:
        """A sample that the check rejects is drawn again with a new seed, up to the recipe's limit."""
        samples = self._attempt(tasks, advance)
        for attempt in range(1, self._recipe.check.attempts):
            rows = [row for row, sample in enumerate(samples) if sample.status == "rejected" and sample.turned_down]
            again = self._attempt([replace(tasks[row], attempt=attempt) for row in rows], lambda _: None)
            for row, sample in zip(rows, again, strict=True):
                samples[row] = _after(samples[row], sample)
        return samples

    def _attempt(self, tasks: Sequence[Task], advance: Advance) -> list[Sample]:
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
        layout = brief.layout
        details: Record = {"styles": brief.styles, "objects": layout.objects}
        details |= {"s": [_rounded(one.s, row) for one in states], "cod": [_rounded(one.cod, row) for one in states]}
        sample = brief.task.sample(prompt=brief.prompt, details=details, condition=brief.condition)
        try:
            image = layout.compose(to_photo(decode(self._networks, states[-1].z[row])))
            checked = self._checker(image, layout.label, layout.drawn) if self._checker else None
        except NotFiniteError as error:
            return replace(sample, status="failed", reason=str(error))
        if checked is None:
            return replace(sample, image=image, mask=layout.label)
        sample = replace(sample, scores=checked.scores())
        if checked.fault:
            turned_down = TurnedDown(image, layout.label, checked.fault)
            return replace(sample, status="rejected", reason=checked.fault, turned_down=(turned_down,))
        return replace(sample, image=image, mask=checked.applied_to(layout.label, self.classes.ignore_id))


def _after(rejected: Sample, sample: Sample) -> Sample:
    """`sample`, with the history of the attempts before it."""
    last = {key: value for key, value in rejected.record().items() if key in ("seed", "prompt", "styles", "reason")}
    details = sample.details | {"earlier": [*rejected.details.get("earlier", []), last]}
    return replace(sample, details=details, turned_down=rejected.turned_down + sample.turned_down)


def _rounded(values: Floats | None, row: int) -> float | None:
    return None if values is None else round(float(values[row]), 5)
