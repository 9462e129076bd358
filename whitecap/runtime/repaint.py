"""The method `repaint`: a new surface on the ground of an existing photo."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from whitecap.arrays import Floats, Mask, Photo, Region, Size
from whitecap.bundle import Bundle
from whitecap.datasets.classes import ClassTable, readable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sample import Record, Sample, TurnedDown
from whitecap.datasets.sources import Source
from whitecap.engines.networks import Networks
from whitecap.errors import WhitecapError
from whitecap.progress import Progress
from whitecap.recipes.schema import Landscape, RepaintRecipe, Surface
from whitecap.runtime.autoencoder import NotFiniteError
from whitecap.runtime.choice import Verdict
from whitecap.runtime.inpaint import Inpainting
from whitecap.runtime.jury import Jury
from whitecap.runtime.method import Advance, Task, part_of
from whitecap.runtime.noise import Draw, generator, normal
from whitecap.runtime.paste import Stencil
from whitecap.runtime.prompts import check_recipe_prompts
from whitecap.runtime.settings import Settings
from whitecap.runtime.tiles import Canvas
from whitecap.runtime.tokenizer import TEXT_TOKENIZER, Tokenizer

MOST_TURNED_DOWN = 2  # candidates of one sample that the report shows


@dataclass
class Candidate:
    index: int
    image: Photo
    verdict: Verdict

    def record(self, winner: "Candidate | None") -> Record:
        reason = None if self is winner else self.verdict.fault or "lower overlap"
        return {"index": self.index, **self.verdict.scores, "reason": reason}


def choose_ground(mask: Mask, table: ClassTable, surface: Surface, rng: np.random.Generator) -> list[str]:
    """A random subset of the ground classes present, enlarged until it covers enough. Empty if none can."""
    shares: dict[str, float] = {}
    for class_id, share in table.shares(mask).items():
        if (one := table[class_id]).role == "ground" and one.phrase != readable(surface.name):
            shares[one.phrase] = shares.get(one.phrase, 0) + share
    markings = [name for name in shares if "marking" in name or "crossing" in name]
    surfaces = [str(name) for name in rng.permutation([name for name in shares if name not in markings])]
    for count in range(rng.binomial(len(surfaces), 0.5) or 1, len(surfaces) + 1):
        chosen = surfaces[:count]
        if any("road" in one.ade20k for one in table if one.phrase in chosen):  # markings go with their surface
            chosen += markings
        if sum(shares[name] for name in chosen) >= surface.min_region:
            return sorted(chosen)
    return []


class Repainter:
    def __init__(
        self, bundle: Bundle, recipe: RepaintRecipe, dataset: Dataset, sizes: list[Size], settings: Settings
    ) -> None:
        if all(source.photo is None for source in dataset.sources):
            raise WhitecapError("Repainting needs photos, and only masks were found. Name the photos with --images.")
        name, classes = recipe.surface.name, dataset.ready_classes()
        self.classes = classes if classes.named(name) else classes.plus(name, "ground")
        self._surface = self.classes.named(name) or self.classes.classes[-1]
        self._manifest, self._recipe, self._sizes = bundle.manifest, recipe, sizes
        self._batch_size, self._tokenizer = settings.batch_size, Tokenizer(bundle.folder / TEXT_TOKENIZER)
        check_recipe_prompts(recipe, self._tokenizer)
        self._jury = Jury(bundle, recipe, dataset, self.classes, self._surface, settings.filter)
        self.judges = self._jury.judges

    def size_for(self, source: Size) -> Size:
        """The fewest tiles, then the least enlargement, then the smallest tile."""

        def cost(size: Size) -> tuple[int, float, int]:
            canvas = Canvas.fitting(source, size)
            tiles = -(-canvas.scaled.width // size.width) * -(-canvas.scaled.height // size.height)
            return tiles, -canvas.scale, size.width * size.height

        return min(self._sizes, key=cost)

    def admit(self, source: Source, class_ids: frozenset[int]) -> None:
        """Any labels will do."""

    def start(self, networks: Networks, progress: Progress) -> list[str]:
        def embed(section: Surface | Landscape) -> Floats:
            ids = map(self._tokenizer, (section.negative, section.prompt))
            return np.concatenate([networks("text_encoder", token_ids=one)["text_embedding"] for one in ids])

        self._networks = networks
        self._surface_text = embed(self._recipe.surface)
        if self._recipe.landscape:
            self._landscape_text = embed(self._recipe.landscape)
        networks.release("text_encoder")  # before the UNet is loaded
        self._jury.start(networks, progress)
        return ["vae_encoder", *self._manifest.denoiser, "vae_decoder"]

    def make(self, tasks: Sequence[Task], advance: Advance) -> list[Sample]:
        samples = []
        for done, task in enumerate(tasks):
            try:
                samples.append(self._make(task, part_of(advance, done, 1, len(tasks))))
            except NotFiniteError as error:
                samples.append(task.sample(status="failed", reason=str(error)))
        return samples

    def _make(self, task: Task, advance: Advance) -> Sample:
        surface = self._recipe.surface
        if task.photo is None:
            return task.sample(status="failed", reason=f"{task.source} has no photo to repaint.")
        ground = choose_ground(task.mask, self.classes, surface, generator(task.seed, 0, Draw.REGION))
        if not ground:
            return task.skipped(f"less than {surface.min_region:.0%} of the photo is ground")
        stencil = Stencil(np.isin(task.mask, [one.id for one in self.classes if one.phrase in ground]), surface.blend)
        candidates, winner = self._contest(task, task.photo, stencil, advance)
        details = {"ground": ground, "candidates": [candidate.record(winner) for candidate in candidates]}
        label = np.where(stencil.region, np.uint8(self._surface.id), task.mask)
        lost = [TurnedDown(one.image, label, one.verdict.fault) for one in candidates if one.verdict.fault]
        sample = task.sample(prompt=surface.prompt, details=details, turned_down=tuple(lost[:MOST_TURNED_DOWN]))
        if winner is None:
            faults = ", ".join(sorted({one.reason.partition(":")[0] for one in lost}))
            return replace(sample, status="rejected", reason=f"all {len(candidates)} candidates lost: {faults}")
        label = np.where(stencil.band | winner.verdict.doubtful, np.uint8(self.classes.ignore_id), label)
        return replace(sample, image=winner.image, mask=label, scores=winner.verdict.scores)

    def _contest(
        self, task: Task, photo: Photo, stencil: Stencil, advance: Advance
    ) -> tuple[list[Candidate], Candidate | None]:
        surface, inpainting = self._recipe.surface, self._inpainting(photo, stencil.region)
        vegetation = self.classes.where(task.mask, "vegetation") & (self._recipe.landscape is not None)
        trial = self._jury.trial(task.mask, photo, stencil.region, vegetation, inpainting.canvas.scale)
        at_once = surface.candidates if self.judges else 1  # without a judge, the first would win
        candidates: list[Candidate] = []
        for first in range(0, surface.max_candidates, at_once):
            indices = range(first, min(first + at_once, surface.max_candidates))
            for index, latent in zip(indices, self._latents(task, inpainting, indices, advance), strict=True):
                image = stencil.paste(photo, inpainting.photo(latent))
                candidates.append(Candidate(index, image, trial.filtered(image, stencil.region)))
            sound = [candidate for candidate in candidates if candidate.verdict.fault is None]
            for best in sorted(sound, key=lambda candidate: -candidate.verdict.scores.get("overlap", 0)):
                if vegetation.any():
                    best.image = self._landscape(task, best, vegetation)
                    best.verdict = trial.filtered(best.image, stencil.region | vegetation)
                best.verdict = trial.checked(best.image, best.verdict)
                if best.verdict.fault is None:
                    return candidates, best
        return candidates, None

    def _inpainting(self, photo: Photo, region: Region) -> Inpainting:
        return Inpainting(self._networks, self._manifest, photo, region, self.size_for(Size.of(photo)))

    def _latents(self, task: Task, inpainting: Inpainting, indices: range, advance: Advance) -> Iterator[Floats]:
        for done in range(0, len(indices), self._batch_size):
            batch = indices[done : done + self._batch_size]
            noise = np.stack([normal(task.seed, index, Draw.CANDIDATE, inpainting.latent_shape) for index in batch])
            report = part_of(advance, done, len(batch), len(indices))
            yield from inpainting.denoise(noise, self._surface_text, self._recipe.sampler, 1, report)

    def _landscape(self, task: Task, candidate: Candidate, vegetation: Region) -> Photo:
        assert self._recipe.landscape is not None
        inpainting, strength = self._inpainting(candidate.image, vegetation), self._recipe.landscape.strength
        noise = normal(task.seed, candidate.index, Draw.LANDSCAPE, inpainting.latent_shape)
        (latent,) = inpainting.denoise(
            noise[None], self._landscape_text, self._recipe.sampler, strength, lambda _: None
        )
        return Stencil(vegetation, self._recipe.surface.blend).paste(candidate.image, inpainting.photo(latent))
