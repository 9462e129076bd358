"""The method `repaint`: a new surface on the ground of an existing photo."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from whitecap.arrays import Floats, Mask, Size
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import ClassTable, readable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sample import Rejected, Sample
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.imaging.blending import BlendMask
from whitecap.imaging.tiles import TileGrid
from whitecap.progress import Progress
from whitecap.recipes.schema import Landscape, RepaintRecipe, Surface
from whitecap.runtime.diffusion.noise import NoiseStream, generator
from whitecap.runtime.diffusion.plans import Schedule
from whitecap.runtime.diffusion.text import TEXT_TOKENIZER, Tokenizer
from whitecap.runtime.diffusion.vae import NotFiniteError
from whitecap.runtime.generate.prompts import check_recipe_prompts
from whitecap.runtime.job.settings import Settings
from whitecap.runtime.pipeline import Pace, Request
from whitecap.runtime.repaint.jury import Jury
from whitecap.runtime.repaint.selection import Contest, Job, Studio

MOST_TURNED_DOWN = 2  # candidates of one sample that the report shows


def choose_ground(mask: Mask, table: ClassTable, surface: Surface, rng: np.random.Generator) -> list[str]:
    """A random subset of the ground classes present, enlarged until it covers enough. Empty if none can."""
    shares: dict[str, float] = {}
    for class_id, share in table.shares(mask).items():
        if (one := table[class_id]).role == "ground" and one.phrase != readable(surface.name):
            shares[one.phrase] = shares.get(one.phrase, 0) + share
    markings = [name for name in shares if re.search("marking|mkgs|crossing", name)]
    surfaces = [str(name) for name in rng.permutation([name for name in shares if name not in markings])]
    for count in range(rng.binomial(len(surfaces), 0.5) or 1, len(surfaces) + 1):
        chosen = surfaces[:count]
        if any("road" in one.ade20k for one in table if one.phrase in chosen):  # markings go with their surface
            chosen += markings
        if sum(shares[name] for name in chosen) >= surface.min_region:
            return sorted(chosen)
    return []


class InpaintPipeline:
    def __init__(
        self,
        bundle: Bundle,
        recipe: RepaintRecipe,
        dataset: Dataset,
        classes: ClassTable,
        sizes: list[Size],
        settings: Settings,
    ) -> None:
        if all(source.photo is None for source in dataset.sources):
            raise WhitecapError("Repainting needs photos, and only masks were found. Name the photos with --images.")
        surface = classes.named(recipe.surface.name)
        assert surface is not None
        self.classes, self._surface = classes, surface
        self._manifest, self._recipe, self._sizes = bundle.manifest, recipe, sizes
        self._tokenizer = Tokenizer(bundle.folder / TEXT_TOKENIZER)
        check_recipe_prompts(recipe, self._tokenizer)
        self._jury = Jury(bundle, recipe, dataset, self.classes, self._surface, settings.filter)
        self.judges = self._jury.judges

    def size_for(self, source: Size) -> Size:
        """The fewest tiles, then the least enlargement, then the smallest tile."""

        def cost(size: Size) -> tuple[int, float, int]:
            grid = TileGrid.fitting(source, size)
            tiles = -(-grid.scaled.width // size.width) * -(-grid.scaled.height // size.height)
            return tiles, -grid.scale, size.width * size.height

        return min(self._sizes, key=cost)

    def validate(self, class_ids: frozenset[int]) -> None:
        """Any labels will do."""

    def start(self, networks: Networks, progress: Progress) -> list[str]:
        def embed(section: Surface | Landscape) -> Floats:
            ids = map(self._tokenizer, (section.negative, section.prompt))
            return np.concatenate([networks("text_encoder", token_ids=one)["text_embedding"] for one in ids])

        texts = [*map(embed, self._recipe.passes)]
        networks.release("text_encoder")  # before the UNet is loaded
        self._jury.start(networks, progress)
        self._studio = Studio(networks, self._manifest, self._recipe, texts, self._jury)
        return ["vae_encoder", *self._manifest.denoiser]

    def prepare(self, task: Request) -> Job | Sample:
        surface = self._recipe.surface
        if task.photo is None:
            return task.sample(status="failed", reason=f"{task.source} has no photo to repaint.")
        ground = choose_ground(task.mask, self.classes, surface, generator(task.seed, 0, NoiseStream.REGION))
        if not ground:
            return task.skipped(f"less than {surface.min_region:.0%} of the photo is ground")
        blend_mask = BlendMask(
            np.isin(task.mask, [one.id for one in self.classes if one.phrase in ground]), surface.blend
        )
        if not blend_mask.core.any():
            return task.skipped(f"the ground is too thin to hold any {surface.name} inside its blended edge")
        vegetation = self.classes.where(task.mask, "vegetation") & (self._recipe.landscape is not None)
        return Job(task, task.photo, ground, blend_mask, vegetation, self.size_for(Size.of(task.photo)))

    def make(self, batch: Sequence[Job], schedule: Schedule, pace: Pace) -> list[Sample]:
        return [self._make(job, schedule, pace.part(done, 1, len(batch))) for done, job in enumerate(batch)]

    def _make(self, job: Job, schedule: Schedule, pace: Pace) -> Sample:
        try:
            contest = Contest(self._studio, job, schedule)
            winner = contest.hold(pace)
        except NotFiniteError as error:
            return job.task.sample(status="failed", reason=str(error))
        candidates, label = (
            contest.candidates,
            np.where(job.blend_mask.region, np.uint8(self._surface.id), job.task.mask),
        )
        lost = [Rejected(one.image, label, one.verdict.fault) for one in candidates if one.verdict.fault]
        sample = job.task.sample(
            prompt=self._recipe.surface.prompt,
            details={"ground": job.ground, "candidates": [candidate.record(winner) for candidate in candidates]},
            rejected=tuple(lost[:MOST_TURNED_DOWN]),
        )
        if winner is None:
            faults = ", ".join(sorted({one.reason.partition(":")[0] for one in lost}))
            return replace(sample, status="rejected", reason=f"all {len(candidates)} candidates lost: {faults}")
        label = np.where(job.blend_mask.band | winner.verdict.doubtful, np.uint8(self.classes.ignore_id), label)
        if not (label[job.blend_mask.region] == self._surface.id).any():
            return replace(sample, status="rejected", reason=f"no pixel was confirmed as {self._surface.name}")
        return replace(sample, image=winner.image, mask=label, scores=winner.verdict.scores)
